import pytest

from sparse_dit.config import SparseConfig, make_config
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.latency.steps import one_of_each, steps_by_kind
from sparse_dit.tools.latency.summary import summarise
from sparse_dit.tools.measuring.baseline import Baseline

# Ten calls of 0.6 s: attention is 6 s of a 10 s step.
BASELINE = Baseline("cudnn", (1, 2, 1024, 64), calls_per_step=10, call_s=0.6, best_call_s=0.6, trials_s={})


def run(step_s, sparse_steps=(), decode_s=8.0, planned_steps=5, **kinds):
    return {
        "encode_s": 2.0,
        "step_s": step_s,
        "decode_s": decode_s,
        "planned_steps": planned_steps,
        "sparse_steps": list(sparse_steps),
        "ordering_steps": list(sparse_steps)[:1],
        "peak_memory_bytes": 1,
        "stats": {"method": "clustered", "sparse_calls": 1},
        "early_steps": [],
        "forecast_steps": [],
        **kinds,
    }


def test_whole_clips():
    runs = {"dense": [run([seconds] * 5) for seconds in (9, 10, 14)], "sparse": [run([10, 8, 4, 4, 4], [1, 2, 3, 4])]}
    summary = summarise(runs, BASELINE, Schedule(SparseConfig(), 50))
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
    summary = summarise(runs, masked, Schedule(SparseConfig(), 10))
    assert "total" not in summary["speedup"]
    assert (summary["projection"]["covers"], summary["projection"]["sparse_s"]) == ("denoising", 2 * 10 + 8 * 4)
    assert summary["step_speedup_over_best"] == pytest.approx(8 / 4)


def test_a_share_above_one_gives_no_ceiling():
    runs = {"dense": [run([5], (), None)], "sparse": [run([4], [0], None)]}
    assert summarise(runs, BASELINE, None)["ceiling"] == {"step": None}


@pytest.mark.parametrize(
    ("total", "handover", "orders"), [(4, None, [1]), (4, 2, [1, 2]), (4, 1, [1]), (40, 15, [8, 15, 23, 31, 39])]
)
def test_a_second_transformer_makes_its_own_first_order(total, handover, orders):
    assert steps_by_kind(Schedule(SparseConfig(), total, handover=handover), "clustered")["ordering_steps"] == orders


def test_each_kind_of_step_is_charged_what_it_took():
    # Early: 0 (orders), 1, 2, 3. Sparse: 4 (orders), 5, 12 (orders), 19 (orders). The other 12 are forecast.
    config = SparseConfig(early_sparsity=0.5, skip_steps=[*range(6, 12), *range(13, 19)])
    kinds = {"early_steps": [0, 1], "ordering_steps": [0], "forecast_steps": [4]}
    runs = {"dense": [run([10], (), None)], "sparse": [run([8, 6, 4, 4, 0.25], [2, 3], None, **kinds)]}
    projection = summarise(runs, BASELINE, Schedule(config, 20))["projection"]
    assert [projection[f"{kind}_steps"] for kind in ("early", "sparse", "ordering", "forecast")] == [4, 4, 4, 12]
    assert projection["sparse_s"] == 8 + 3 * 6 + 3 * (4 + 2) + 4 + 12 * 0.25


@pytest.mark.parametrize(
    ("settings", "kinds", "expected"),
    [
        ({"precision": "8bit"}, {"ordering_steps": [2]}, 2 + 10 * 7 + 4 * 5 + 36 * 4),
        ({"early_sparsity": 0.5}, {"early_steps": [0, 1], "ordering_steps": [0]}, 1 + 5 * 2 + 10 * 7 + 40 * 4),
    ],
)
def test_the_checks_in_the_first_step_of_a_kind_are_charged_once(settings, kinds, expected):
    runs = {"dense": [run([10], (), None)], "sparse": [run([9, 7, 5, 4], [2, 3], None, **kinds)]}
    assert summarise(runs, BASELINE, Schedule(SparseConfig(**settings), 50))["projection"]["sparse_s"] == expected


def test_no_forecast_is_projected_where_the_timed_run_made_none():
    runs = {"dense": [run([10], (), None)], "sparse": [run([4], [0], None)]}
    projection = summarise(runs, BASELINE, Schedule(SparseConfig(skip_steps=20), 50))["projection"]
    assert (projection["forecast_steps"], projection["sparse_s"]) == (0, 10 * 10 + 40 * 4)


@pytest.mark.parametrize(
    ("name", "count", "handover", "dense_steps", "forecast"),
    [("faithful", 1, None, 0, 2), ("balanced", 2, None, 2, 4), ("draft", 2, None, 2, 4), ("balanced", 2, 4, 2, 6)],
)
def test_a_short_trial_ends_on_its_first_forecast(name, count, handover, dense_steps, forecast):
    real = Schedule(make_config(name), 50, handover=handover)
    config, steps = one_of_each(real, count)
    skipped = Schedule(config, 50, handover=handover).skipped
    assert (config.dense_steps, min(skipped), steps) == (dense_steps, forecast, forecast + 1)
    assert len(skipped) == len(real.skipped)
