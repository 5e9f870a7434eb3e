"""Skipped steps: where they fall, what is returned for them, and when none is skipped."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_dit import SparseAttention, SparseConfig
from sparse_dit.cache.forecast import MEMORY, History, Step
from sparse_dit.config import make_config
from sparse_dit.runtime.schedule import Schedule

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def shifted(total, shift=5.0):
    return tuple(shift * t / (1 + (shift - 1) * t) for t in (1 - index / total for index in range(total + 1)))


def computed(schedule):
    return [index for index in range(schedule.total) if index not in schedule.skipped]


@pytest.mark.parametrize(
    ("written", "parsed"),
    [(25, 25), ("25", 25), (0.5, "50%"), ("66 %", "66%"), ([4, -2], (4, -2)), ("4-6, 9", (4, 5, 6, 9)), ("[7]", (7,))],
)
def test_skip_steps_is_a_count_a_share_or_a_list(written, parsed):
    config = SparseConfig(skip_steps=written)
    assert config.skip_steps == parsed and SparseConfig.from_dict(config.to_dict()) == config


@pytest.mark.parametrize("written", ["100%", 1.0, -3, 2.5, "0,5", "9-4", True, "half"])
def test_unclear_skip_steps_are_refused(written):
    with pytest.raises(ValueError, match="skip_steps"):
        SparseConfig(skip_steps=written)


@quick
@given(total=st.integers(1, 80), asked=st.integers(1, 90), shift=st.floats(1, 17), handover=st.integers(0, 80))
def test_any_schedule_skips_what_is_asked_if_it_can_and_keeps_each_transformers_ends(total, asked, shift, handover):
    schedule = Schedule(SparseConfig(skip_steps=asked), total, shifted(total, shift), handover % total)
    ends = {0, 1, total - 1, *(handover % total + offset for offset in (-1, 0, 1))} & set(range(total))
    assert ends <= set(computed(schedule))
    assert len(computed(schedule)) == min(max(total - asked, 6, len(ends)), total)
    assert set(schedule.renewals()) | schedule.oldest_steps <= set(computed(schedule))


@pytest.mark.parametrize(("name", "count"), [("faithful", 25), ("balanced", 17), ("draft", 14)])
def test_the_named_configs_spend_a_third_of_their_steps_or_more_on_an_unbroken_opening(name, count):
    schedule = Schedule(make_config(name), 50, shifted(50))
    assert len(computed(schedule)) == count and min(schedule.skipped) >= count / 3
    assert computed(Schedule(make_config(name), 50)) == computed(schedule)


def test_listed_steps_are_skipped_but_for_the_ends_and_those_that_the_run_lacks():
    assert Schedule(SparseConfig(skip_steps=[1, 3, 4, -1, -2, 30]), 8).skipped == {3, 4, 6}


def sample(attention, velocity, total=50, sigmas=True, steps=None):
    """Euler's method from x = 1 on `velocity(x, sigma)`."""
    levels, x = shifted(total), torch.ones(3, dtype=torch.float64)
    with attention.run():
        for index in steps or range(total):
            attention.set_step(index, total, sigmas=levels if sigmas else None)
            found = attention.forecast(lambda x=x, index=index: velocity(x, levels[index]).float())
            x = x + (levels[index + 1] - levels[index]) * found
    return x


def towards_a_gaussian(x, sigma):
    """The exact velocity for data of mean 2 and deviation 0.5."""
    clean = 2 + (1 - sigma) * 0.25 * (x - 2 * (1 - sigma)) / ((1 - sigma) ** 2 * 0.25 + sigma**2)
    return (x - clean) / sigma


def test_repaying_brings_the_latent_far_closer_than_the_forecast_alone(monkeypatch):
    exact = sample(SparseAttention(), towards_a_gaussian)
    repaid = sample(SparseAttention(skip_steps=25), towards_a_gaussian)
    record = History.record
    monkeypatch.setattr(History, "record", lambda self, step, velocity, repay: record(self, step, velocity, False))
    unpaid = sample(SparseAttention(skip_steps=25), towards_a_gaussian)
    assert (repaid - exact).abs().max() < 0.5 * (unpaid - exact).abs().max()


@quick
@given(skipped=st.sets(st.integers(2, 18)), shift=st.floats(1, 17))
def test_each_step_leaves_the_latent_at_its_mean_given_every_computed_output(skipped, shift):
    """The filter against its definition: a Gaussian process, conditioned on the whole past at once."""
    steps = [Step(level, then - level) for level, then in itertools.pairwise(shifted(20, shift))]
    times, sizes = torch.tensor([(step.time, step.size) for step in steps], dtype=torch.float64).T
    middles, rises = (times[1:] + times[:-1]) / 2, times.diff() * torch.ones(20, 19).tril(-1)
    covariance = rises @ (-(middles[:, None] - middles).abs() / MEMORY).exp() @ rises.T
    outputs, history, latent, seen = torch.randn(20, generator=torch.Generator().manual_seed(0)), History(), 0, []
    for index, (step, output) in enumerate(zip(steps, outputs, strict=True)):
        used = history.forecast(step) if index in skipped else history.record(step, output, repay=True)
        latent += step.size * float(output if used is None else used)
        seen += [index] * (index > 0 and index not in skipped)
        changes = torch.linalg.solve(covariance[seen][:, seen], (outputs[seen] - outputs[0]).double())
        means = outputs[0] + covariance[:, seen] @ changes
        assert latent == pytest.approx(float((sizes * means)[: index + 1].sum()), abs=1e-4)
        assert (used is None) == skipped.isdisjoint({index - 2, index - 1, index})


def test_a_skipped_step_computes_nothing_and_the_stats_count_both_kinds():
    attention, seen = SparseAttention(skip_steps=33), []
    sample(attention, lambda x, sigma: seen.append(sigma) or x)
    assert seen == [shifted(50)[index] for index in computed(Schedule(attention.config, 50))]
    assert (attention.stats().computed_passes, attention.stats().forecast_passes) == (17, 33)
    assert "17 computed, 33 forecast" in str(attention.stats())


def test_without_noise_levels_a_forecast_follows_a_fading_slope_and_nothing_is_repaid():
    outputs = []
    with SparseAttention(skip_steps=[20, 21]).run() as attention:
        for index in range(40):
            attention.set_step(index, 40)
            outputs.append(float(attention.forecast(lambda index=index: torch.tensor(10.0 * index))))
    last, first, second, *after = outputs[19:]
    assert 5 < second - first < first - last < 10 and after == list(range(220, 400, 10))


def test_branches_forecast_apart_add_up_to_the_forecast_of_their_guided_sum():
    attention, levels = SparseAttention(skip_steps=10), shifted(20)
    with attention.run():
        for index in range(20):
            attention.set_step(index, 20, sigmas=torch.tensor(levels))
            wanted, unwanted = torch.randn(2, 7, generator=torch.Generator().manual_seed(index))
            parts = {"wanted": wanted, "unwanted": unwanted, "guided": unwanted + 5 * (wanted - unwanted)}
            found = {name: attention.forecast(lambda part=part: part, branch=name) for name, part in parts.items()}
            guided = found["unwanted"] + 5 * (found["wanted"] - found["unwanted"])
            torch.testing.assert_close(guided, found["guided"], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("form", [tuple, list])
def test_several_outputs_keep_their_form_and_types_and_are_copied(form):
    attention, video, sound = SparseAttention(skip_steps=[2]), torch.ones(2, 3).bfloat16(), torch.ones(5)
    with attention.run():
        for index in range(4):
            attention.set_step(index, 4, sigmas=shifted(4))
            found = attention.forecast(lambda: form([video.clone(), None, sound.clone()]))
            assert type(found) is form and found[1] is None
            assert torch.equal(found[0], video) and found[0].dtype == video.dtype and torch.equal(found[2], sound)
            found[2].fill_(torch.nan)


def test_nothing_comes_in_from_a_cancelled_run_or_another_shape():
    attention = SparseAttention(skip_steps=25)
    sample(attention, lambda x, sigma: x + 100, steps=range(24))
    expected = sample(SparseAttention(skip_steps=25), towards_a_gaussian, steps=range(24, 50))
    assert torch.equal(sample(attention, towards_a_gaussian, steps=range(24, 50)), expected)

    with pytest.warns(UserWarning, match="no pass was forecast"), SparseAttention(skip_steps=[3]).run() as attention:
        for index, size in enumerate([2, 2, 3, 3, 3]):
            attention.set_step(index, 5)
            assert len(attention.forecast(lambda size=size: torch.ones(size))) == size


def test_outside_a_run_skipping_is_refused_before_anything_is_computed():
    """Nothing there would show where a cancelled request stopped and another took up at the next step."""
    attention = SparseAttention(skip_steps=25)
    sample(attention, towards_a_gaussian)
    attention.set_step(0, 50)
    with pytest.raises(RuntimeError, match=r"inside `with attention.run\(\):`"):
        attention.forecast(pytest.fail)

    attention = SparseAttention()
    attention.set_step(0, 50)
    assert attention.forecast(lambda: "computed") == "computed"


def test_requests_that_take_turns_in_runs_of_their_own_give_their_solo_results():
    def stream(attention, start):
        levels, x = shifted(20), torch.full((3,), start)
        with attention.run():
            for index in range(20):
                attention.set_step(index, 20, sigmas=levels)
                velocity = attention.forecast(lambda x=x, index=index: towards_a_gaussian(x, levels[index]))
                x = x + (levels[index + 1] - levels[index]) * velocity
                yield x

    attention = SparseAttention(skip_steps=10)
    together = list(zip(stream(attention, 1.0), stream(attention, -1.0), strict=True))[-1]
    assert all(torch.equal(together[n], list(stream(attention, start))[-1]) for n, start in enumerate((1.0, -1.0)))


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (list(itertools.chain.from_iterable(zip(range(20), range(20), strict=True))), "more than once in a step"),
        ([0, 1, 2, 1, *range(2, 20)], "goes back"),
    ],
)
def test_a_sampler_that_cannot_be_forecast_computes_every_step_and_says_why(steps, reason):
    attention = SparseAttention(skip_steps=10)
    with pytest.warns(UserWarning, match=reason):
        found = sample(attention, towards_a_gaussian, 20, steps=steps)
    assert torch.equal(found, sample(SparseAttention(), towards_a_gaussian, 20, steps=steps))
    assert attention.stats().forecast_passes == 0 and reason in attention.stats().notes[0]


@pytest.mark.parametrize(("name", "total"), [("faithful", 20), ("balanced", 8), ("draft", 4)])
def test_a_run_too_short_to_gain_skips_nothing_and_says_so(name, total):
    attention = SparseAttention(name)
    with pytest.warns(UserWarning, match="too short to gain"):
        sample(attention, towards_a_gaussian, total)
    assert attention.stats().computed_passes == total


def test_a_run_that_never_calls_forecast_hears_that_nothing_was_skipped():
    attention = SparseAttention(skip_steps=10)
    with pytest.warns(UserWarning, match="no pass was forecast"), attention.run():
        for index in range(20):
            attention.set_step(index, 20)


@pytest.mark.parametrize(
    ("sigmas", "message"),
    [([1, 0.5, 0.1], "need 4"), ([1000, 500, 100, 0], "not its timesteps"), ([0, 0.1, 0.5, 1], "fall"), (5, "numbers")],
)
def test_noise_levels_that_are_no_flows_are_refused(sigmas, message):
    with pytest.raises(ValueError, match=message):
        SparseAttention().set_step(0, 3, sigmas=sigmas)


def test_a_host_can_ask_which_steps_are_skipped():
    attention, sigmas, ran = SparseAttention(skip_steps="50%"), shifted(20), []
    with attention.run():
        for index in range(20):
            attention.set_step(index, 20, sigmas)
            attention.forecast(lambda index=index: ran.append(index) or torch.ones(1))
    assert attention.skipped_steps(20, sigmas) == sorted(set(range(20)) - set(ran)) != []
    staged = attention.skipped_steps(20, sigmas, handover=12)
    assert len(staged) == 10 and not {11, 12, 13} & set(staged)
    with pytest.raises(ValueError, match="0 <= index < total"):
        attention.skipped_steps(20, handover=20)
