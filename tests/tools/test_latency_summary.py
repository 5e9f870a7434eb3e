import pytest

from sparse_dit.config import SparseConfig
from sparse_dit.tools.latency.summary import schedule, summarise
from sparse_dit.tools.measuring.baseline import Baseline

# Ten calls of 0.6 s: attention is 6 s of a 10 s step.
BASELINE = Baseline("cudnn", (1, 2, 1024, 64), calls_per_step=10, call_s=0.6, best_call_s=0.6, trials_s={})


def run(step_s, sparse_steps=(), decode_s=8.0, planned_steps=5):
    return {
        "encode_s": 2.0,
        "step_s": step_s,
        "decode_s": decode_s,
        "planned_steps": planned_steps,
        "sparse_steps": list(sparse_steps),
        "ordering_steps": list(sparse_steps)[:1],
        "peak_memory_bytes": 1,
        "stats": {"method": "clustered"},
    }


def test_whole_clips():
    runs = {"dense": [run([seconds] * 5) for seconds in (9, 10, 14)], "sparse": [run([10, 8, 4, 4, 4], [1, 2, 3, 4])]}
    summary = summarise(runs, BASELINE, SparseConfig(), project_steps=50)
    assert summary["dense"]["total"] == {"median_s": 60, "spread": 25 / 60, "samples_s": [55, 60, 80]}
    assert summary["speedup"] == pytest.approx(
        {"total": 60 / 40, "denoising": 50 / 30, "sparse_step": 2, "ordering_step": 1.25, "reusing_step": 2.5}
    )
    assert summary["attention_share"] == pytest.approx({"step": 0.6, "total": 0.5})
    assert summary["ceiling"] == pytest.approx({"step": 2.5, "total": 2})
    projection = summary["projection"]
    assert (projection["dense_s"], projection["sparse_s"]) == (10 + 500, 10 + 10 * 10 + 4 * 8 + 36 * 4)


def test_one_timed_sparse_step_is_charged_to_every_sparse_step_and_a_slow_mask_is_discounted():
    runs = {"dense": [run([10], (), None, 10)], "sparse": [run([4], [0], None, 10)]}
    masked = Baseline(**{**vars(BASELINE), "best_call_s": 0.4})
    summary = summarise(runs, masked, SparseConfig(), project_steps=None)
    assert "total" not in summary["speedup"]
    assert (summary["projection"]["covers"], summary["projection"]["sparse_s"]) == ("denoising", 2 * 10 + 8 * 4)
    assert summary["step_speedup_over_best"] == pytest.approx(8 / 4)


def test_a_share_above_one_gives_no_ceiling():
    runs = {"dense": [run([5], (), None)], "sparse": [run([4], [0], None)]}
    assert summarise(runs, BASELINE, SparseConfig(), None)["ceiling"] == {"step": None}


@pytest.mark.parametrize(
    ("total", "handover", "orders"), [(4, None, [1]), (4, 2, [1, 2]), (4, 1, [1]), (40, 15, [8, 15, 23, 31, 39])]
)
def test_a_second_transformer_makes_its_own_first_order(total, handover, orders):
    assert schedule(SparseConfig(), "clustered", total, handover)[1] == orders
