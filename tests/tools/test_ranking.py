import pytest

from sparse_dit.tools.accuracy.ranking import fastest_meeting, most_speedup, work_left


def row(label, skipped, clip_seconds):
    seconds = sum(clip_seconds) / len(clip_seconds)
    speed = {"seconds": seconds, "clip_seconds": clip_seconds, "speedup": 10 / seconds}
    work = {"most_speedup": 1 / (1 - skipped), "calls_computed": 100 * (1 - skipped), "ran_sparse": skipped > 0}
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
