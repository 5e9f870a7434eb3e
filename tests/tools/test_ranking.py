import pytest

from sparse_dit.tools.accuracy.ranking import fastest_meeting, most_speedup, time_left, work_left


def row(label, skipped, clip_seconds):
    seconds = sum(clip_seconds) / len(clip_seconds)
    speed = {"seconds": seconds, "clip_seconds": clip_seconds, "speedup": 10 / seconds}
    work = {"most_speedup": 1 / (1 - skipped), "calls_computed": 100 * (1 - skipped), "ran_sparse": skipped > 0}
    work |= {"forecast_share": 0, "time_left": 1 - skipped / 2}
    return {"label": label, "worst_psnr_db": 40, **speed, **work}


@pytest.mark.parametrize(
    ("milder", "bolder", "winner", "by_time"),
    [
        ([9, 9], [7, 7], "bolder", True),
        ([8, 8.1], [10, 10.2], "milder", True),
        ([8, 8], [8.2, 8.3], "bolder", False),
        ([8, 8], [7, 14], "bolder", False),
        ([8, 8], [9, 16], "bolder", False),
        ([8], [12], "bolder", False),
        ([4, 4], [8, 8], "bolder", False),
    ],
)
def test_times_decide_only_when_they_are_steady_and_possible(milder, bolder, winner, by_time):
    rows = [row("milder", 0.25, milder), row("bolder", 0.5, bolder), row("dense", 0, [9.5] * len(milder))]
    best, timed = fastest_meeting(rows, 30)
    assert (best["label"], timed) == (winner, by_time)


def test_8_bits_and_a_slow_masked_kernel_raise_what_is_possible():
    work = work_left({"run_sparsity": 0.5, "precision": "8bit"})
    assert most_speedup(work, {"call_s": 3, "best_call_s": 2}) == 6


@pytest.mark.parametrize(("attention_s", "winner"), [(0.04, "steps"), (0.09, "attention")])
def test_skipped_steps_are_weighed_against_skipped_attention_by_its_share_of_the_time(attention_s, winner):
    stats = {
        "attention": {"sparse_calls": 100, "dense_calls": 0, "run_sparsity": 0.8},
        "steps": {"sparse_calls": 0, "dense_calls": 50, "computed_passes": 5, "forecast_passes": 5},
    }
    rows = [row("attention", 0.8, [7]), row("steps", 0.5, [7]) | {"ran_sparse": False, "forecast_share": 0.5}]
    rows = [each | {"time_left": time_left(stats[each["label"]], attention_s, 10)} for each in rows]
    assert fastest_meeting(rows, 30)[0]["label"] == winner
