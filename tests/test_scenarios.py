"""However requests follow one another or overlap, each gives what it would alone, in every host."""

import functools
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import (
    LOOKING_AHEAD,
    SCENARIOS,
    Request,
    Server,
    in_sequence,
    through_sparse_attention,
    through_the_processor,
)

from sparse_dit.runtime import engine

HOSTS = through_the_processor, through_sparse_attention
each_host = pytest.mark.parametrize("host", HOSTS, ids=["processor", "SparseAttention"])
either_way = pytest.mark.parametrize("declared", [True, False], ids=["in run()", "set_step alone"])


@functools.cache
def alone(host, declared, request, early_sparsity=0):
    server = Server(host, declared, early_sparsity=early_sparsity)
    return server.take_turns(*in_sequence(request))[0], server.sparse.stats()


def assert_each_is_as_alone(host, declared, requests, turns, early_sparsity=0):
    found = Server(host, declared, early_sparsity=early_sparsity).take_turns(requests, turns)
    expected = [alone(host, declared, request, early_sparsity)[0] for request in requests]
    assert list(map(torch.equal, found, expected)) == [True] * len(requests)


@each_host
@either_way
@pytest.mark.parametrize("name", SCENARIOS)
def test_each_request_gives_its_solo_result(host, declared, name):
    assert_each_is_as_alone(host, declared, *SCENARIOS[name])


@st.composite
def scenarios(draw):
    requests = []
    for seed in range(draw(st.integers(2, 3))):
        total = draw(st.sampled_from([4, 6]))
        first = draw(st.sampled_from([0, 0, 2]))
        steps = tuple(range(first, draw(st.integers(first + 1, total))))
        requests.append(Request(seed, steps, total, draw(st.sampled_from([(1,), (1, 0)]))))
    # Each round, every request that has arrived makes a step, in any order.
    arrivals, turns = [draw(st.integers(0, 4)) for _ in requests], []
    for now in range(10):
        busy = [n for n, request in enumerate(requests) if arrivals[n] <= now < arrivals[n] + len(request.steps)]
        turns += draw(st.permutations(busy))
    return requests, turns


@each_host
@either_way
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(scenario=scenarios(), early_sparsity=st.sampled_from([0, 0.3]))
def test_drawn_requests_give_their_solo_results(host, declared, scenario, early_sparsity):
    assert_each_is_as_alone(host, declared, *scenario, early_sparsity)


@pytest.mark.parametrize(("host", "declared"), [(HOSTS[0], True), (HOSTS[0], False), (HOSTS[1], True)])
def test_another_prompt_that_resumes_from_the_same_seed_gets_its_own_blocks(host, declared):
    assert_each_is_as_alone(host, declared, *in_sequence(Request(0, (1, 2)), Request(0, (3, 4), prompts=(2, 3))))


@each_host
@either_way
@pytest.mark.parametrize("negative", [(), (0,)], ids=["unguided", "guided"])
def test_two_prompts_from_one_seed_in_lockstep_get_their_own_blocks(host, declared, negative):
    requests = [Request(0, prompts=(prompt, *negative)) for prompt in (1, 2)]
    assert_each_is_as_alone(host, declared, requests, [0, 1] * 6)


@each_host
@either_way
def test_a_window_gives_what_it_would_without_the_others(host, declared):
    together, _ = alone(host, declared, Request(0, windows=3))
    assert torch.equal(together[:1], alone(host, declared, Request(0))[0])


@each_host
@either_way
def test_steps_that_go_back_are_one_run(host, declared):
    stats = alone(host, declared, Request(0, LOOKING_AHEAD, 5, (1,)))[1]
    assert stats.sparse_calls + stats.dense_calls == 2 * len(LOOKING_AHEAD)


@each_host
@either_way
def test_naming_the_step_before_each_pass_changes_nothing(host, declared):
    once, each_pass = (alone(host, declared, replace(Request(0), names_each_pass=n), 0.3) for n in (False, True))
    assert torch.equal(once[0], each_pass[0])
    # The processor's `set_step(0, ...)` is documented to start a new run, and so new stats.
    assert once[1] == each_pass[1] or (host, declared) == (through_the_processor, False)


@pytest.fixture
def slots(monkeypatch):
    """Weak references to the slots of every sparse call."""
    seen, attend = [], engine.attend

    def record(*args):
        seen.extend(map(weakref.ref, args[-1]))
        return attend(*args)

    monkeypatch.setattr(engine, "attend", record)
    gc.disable()
    yield seen
    gc.enable()


@each_host
@pytest.mark.parametrize("steps", [(0, 0, 1, 1, 2, 2, 3), (0, 1, 2), (3,), (0, 1, 2, "error")])
def test_leaving_a_run_frees_all_that_it_holds_and_keeps_its_stats(host, steps, slots):
    server = Server(host, declared=True)
    stream = server.serve(Request(0, steps, 4))
    try:
        list(stream)
    except ValueError:
        assert "error" in steps
    assert slots and not any(slot() for slot in slots)
    assert server.sparse.stats().sparse_calls == len(slots)


@each_host
@either_way
def test_a_whole_run_orders_once_for_both_branches_and_frees_that(host, declared, slots):
    server, held = Server(host, declared), []
    for _ in server.serve(Request(0)):
        held.append(len({id(slot()) for slot in slots if slot()}))
    assert held[:5] == [0, 0, 2, 2, 2] and not any(slot() for slot in slots)


@each_host
def test_windows_that_move_at_every_step_do_not_pile_up(host, slots):
    server = Server(host, declared=False, dense_steps=0)
    for index in range(9):
        list(server.serve(Request(index, (index,), 100, (1,), windows=2)))
    assert len({id(slot()) for slot in slots if slot()}) <= 2 * (3 * 2 + 4)


@each_host
@pytest.mark.parametrize("steps", [(0, 1, 2, 3), (0, 1)])
def test_a_run_too_short_to_gain_says_so_when_it_is_left(host, steps):
    with pytest.warns(UserWarning, match="no call of the run was sparse: fewer than min_tokens"):
        list(Server(host, declared=True, min_tokens=None).serve(Request(0, steps, 4)))
