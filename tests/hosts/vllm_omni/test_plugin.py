"""The plug-in in a worker of vLLM-Omni, where that is installed, and in a fake of it."""

import collections
import functools
import gc
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from hosts.vllm_omni.serving import Worker, logged, switched_on
from scenarios import GRID, SCENARIOS, SETTINGS, TOKENS, Request, in_sequence

from sparse_dit import SparseAttention
from sparse_dit.config import make_config
from sparse_dit.hosts.vllm_omni import VARIABLE, register
from sparse_dit.runtime import engine

ROOT = Path(__file__).parents[3]
MODELS = "wan", "wan_two_stages", "wan_vace", "minimax_h3"
SHORT, LONG = Request(0, (0, 1, 2), 3), Request(0, tuple(range(12)), 12)
SKIPPING = {"skip_steps": 2, "min_computed_steps": 0}

# Wan runs each request from its first step, with no other in between. Neither pipeline has windows.
IN_SEQUENCE = ["one after another", "cancelled, then run again", "cancelled, then another prompt", "first stages only"]
STEP_BY_STEP = [name for name in SCENARIOS if name != "windows"]

worker_of = functools.cache(Worker)


@pytest.fixture
def sparse_calls(monkeypatch):
    """The layouts of each sparse call, and weak references to what it holds for the next step."""
    seen, attend = [], engine.attend

    def record(*arguments):
        seen.append((arguments[3], list(map(weakref.ref, arguments[-1]))))
        return attend(*arguments)

    monkeypatch.setattr(engine, "attend", record)
    gc.disable()
    yield seen
    gc.enable()


def held(sparse_calls):
    return len({id(slot()) for _, slots in sparse_calls for slot in slots if slot()})


def test_the_entry_point_imports_nothing_heavy_until_a_config_is_named():
    entry = 'sparse_dit = "sparse_dit.hosts.vllm_omni:register"'
    assert f'[project.entry-points."vllm_omni.general_plugins"]\n{entry}' in (ROOT / "pyproject.toml").read_text()
    program = (
        f"import os, sys; os.environ.pop({VARIABLE!r}, None); before = set(sys.modules); "
        "from sparse_dit.hosts.vllm_omni import register; register(); "
        "assert {name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names == {'sparse_dit'}"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_switched_on_it_needs_no_package_that_the_server_lacks():
    program = (
        "import sys, numpy, torch._dynamo, yaml, unittest.mock; before = set(sys.modules); "
        "host = 'vllm_omni.diffusion.forward_context', 'vllm_omni.diffusion.worker.diffusion_model_runner'; "
        "sys.modules |= dict.fromkeys(host, unittest.mock.Mock()); import sparse_dit.hosts.vllm_omni.loading; "
        "added = {name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names; "
        "assert added <= {'sparse_dit', 'torch', 'vllm_omni'}, added"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_it_is_off_until_a_config_is_named(host):
    stock = host.DiffusionModelRunner.load_model
    with switched_on(host, " "):
        assert host.DiffusionModelRunner.load_model is stock


def test_configs_are_layered_and_registering_twice_attaches_once(host):
    with switched_on(host, "wan22, fast"), logged() as records:
        register()
        host.load("wan")
    (record,) = records
    assert (
        "dense_steps='27.5%'" in record.getMessage()
        and f"sparsity={make_config('fast').sparsity}" in record.getMessage()
    )


def test_a_misspelt_config_stops_the_server(host):
    with pytest.raises(ValueError, match=f"{VARIABLE}=balansed.*balanced"), switched_on(host, "balansed"):
        pass


@pytest.mark.parametrize("model", MODELS)
def test_sparsity_0_is_stock_bit_for_bit(host, model):
    worker = Worker(host, model, sparsity=0)
    assert torch.equal(worker.generate(SHORT), worker_of(host, model, stock=True).generate(SHORT))
    assert worker.stats.dense_calls and not worker.stats.sparse_calls


@pytest.mark.parametrize(("model", "layers", "passes"), list(zip(MODELS, (2, 2, 3, 2), (2, 2, 2, 1), strict=True)))
def test_each_family_goes_sparse_after_its_dense_step_on_the_right_grid(host, model, layers, passes, sparse_calls):
    worker = worker_of(host, model)
    sparse, dense = worker.generate(SHORT), worker_of(host, model, stock=True).generate(SHORT)
    assert worker.stats.sparse_calls == 2 * passes * layers and worker.stats.dense_reasons == {
        "dense step": passes * layers
    }
    assert {layout.grid for layouts, _ in sparse_calls for layout in layouts} == {GRID}
    assert 0 < (sparse.float() - dense).norm() < 0.1 * dense.float().norm()
    assert not held(sparse_calls)


def test_guidance_branches_and_steps_share_one_order_for_each_layer(host, sparse_calls):
    worker_of(host, "wan").generate(SHORT)
    assert len(sparse_calls) == 8 and len({id(slot) for _, slots in sparse_calls for slot in slots}) == 2


def test_text_and_a_reference_video_stay_exact_and_padding_is_dropped(host, sparse_calls):
    for reference in (False, True):
        worker_of(host, "minimax_h3").generate(SHORT, reference=reference)
    (plain,), (referring,) = sparse_calls[0][0], sparse_calls[-1][0]
    assert referring.video_start == plain.video_start + 32 > 32 and referring.grid == GRID
    assert referring.padding == ((referring.video_start + TOKENS, 704),)


@functools.cache
def wan_alone(host, request, **settings):
    return Worker(host, "wan", **settings).serve(request)


@pytest.mark.parametrize("settings", [{}, SKIPPING], ids=["sparse", "skipping too"])
@pytest.mark.parametrize("name", IN_SEQUENCE)
def test_each_wan_request_gives_its_solo_result(host, name, settings, sparse_calls):
    for request in SCENARIOS[name][0]:
        assert torch.equal(worker_of(host, "wan", **settings).serve(request), wan_alone(host, request, **settings))
        assert sparse_calls and not held(sparse_calls)


@pytest.mark.usefixtures("batch_invariant_layers")
def test_requests_in_one_batch_give_their_solo_results(host):
    worker, requests = worker_of(host, "wan", **SKIPPING), (Request(0), Request(1, prompts=(2, 0)))
    alone = torch.cat([wan_alone(host, request, **SKIPPING) for request in requests])
    torch.testing.assert_close(worker.generate(*requests), alone, atol=1e-4, rtol=0)


@functools.cache
def h3_alone(host, request):
    return Worker(host, "minimax_h3").take_turns(*in_sequence(request))[0]


@pytest.mark.parametrize("name", STEP_BY_STEP)
def test_each_request_under_step_execution_gives_its_solo_result(host, name, sparse_calls):
    requests, turns = SCENARIOS[name]
    found = worker_of(host, "minimax_h3").take_turns(requests, turns)
    assert [torch.equal(each, h3_alone(host, request)) for each, request in zip(found, requests, strict=True)] == [
        True
    ] * len(found)
    assert sparse_calls and not held(sparse_calls)


def test_requests_at_different_steps_share_a_turn_and_each_is_reported_once(host, sparse_calls):
    worker, requests = worker_of(host, "minimax_h3"), (Request(0), Request(1, (0, 1, 2), 3))
    first, second = map(worker.start, requests)
    with logged() as records:
        for states in [(first,)] * 2 + [(first, second)] * 3:
            worker.step(*states)
        assert held(sparse_calls) == 2
        worker.step(first)
    assert [(each.request, each.stats.sparse_calls) for each in records] == [("seed 1", 4), ("seed 0", 8)]
    assert not held(sparse_calls)
    assert torch.equal(first.latents, h3_alone(host, requests[0]))
    assert torch.equal(second.latents, h3_alone(host, requests[1]))


@pytest.mark.parametrize("model", ["wan", "wan_two_stages"])
def test_the_scheduler_gets_the_forecast_of_the_guided_velocity(host, model):
    """Guidance is linear, so forecasting its branches apart must give that."""
    settings = {"sparsity": 0, "skip_steps": 4, "min_computed_steps": 0}
    worker, passes, given = Worker(host, model, **settings), collections.defaultdict(list), []
    pipeline, step = worker.pipeline, worker.pipeline.scheduler_step_maybe_with_cfg
    pipeline.scheduler_step_maybe_with_cfg = lambda velocity, *rest: given.append(velocity) or step(velocity, *rest)
    for each in filter(None, (pipeline.transformer, pipeline.transformer_2)):
        each.register_forward_hook(lambda each, _, output: passes[len(given)].append((each, output[0])))
    worker.generate(LONG, grid=(2, 4, 4))
    assert len(passes) == 8 and (worker.stats.computed_passes, worker.stats.forecast_passes) == (16, 8)
    handover = next((index for index in passes if passes[index][0][0] is pipeline.transformer_2), None)
    assert (handover is None) == (model == "wan")

    def guided(index):
        (_, wanted), (_, unwanted) = passes[index]
        return (2 * wanted - unwanted).reshape(given[0].shape)

    with SparseAttention(**settings).run() as attention:
        for index, velocity in enumerate(given):
            attention.set_step(index, 12, pipeline.scheduler.sigmas, handover)
            expected = attention.forecast(functools.partial(guided, index), branch=index >= (handover or 0))
            torch.testing.assert_close(velocity, expected, atol=1e-4, rtol=1e-4)


def test_the_warm_up_runs_as_stock_with_no_warning(host):
    worker, request = worker_of(host, "wan", **SKIPPING), Request(0, (0,), 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sparse_dit")
        found = worker.generate(request, warm_up=True)
    assert worker.stats is None and torch.equal(found, worker_of(host, "wan", stock=True).generate(request))


def attach_again(host, model, change, **settings):
    """The messages logged by attaching to a pipeline that `change` has altered."""
    from sparse_dit.hosts.vllm_omni.attachment import attach

    worker = Worker(host, model, stock=True)
    change(worker.pipeline)
    with logged() as records:
        attach(worker.pipeline, worker.pipeline.od_config, make_config(**SETTINGS | settings))
    return worker, " ".join(record.getMessage() for record in records)


@pytest.mark.parametrize(
    ("model", "part", "name", "value", "reason"),
    [
        ("minimax_h3", "", "training", False, "noise levels differ"),
        ("wan", "", "is_dmd", True, "distilled"),
        ("wan", "od_config", "cache_backend", "cache_dit", "cache_dit"),
        ("wan", "od_config.parallel_config", "pipeline_parallel_size", 2, "pipeline parallelism"),
    ],
)
def test_skip_steps_is_refused_with_the_reason_where_it_is_not_sound(
    host, monkeypatch, model, part, name, value, reason
):
    def change(pipeline):
        monkeypatch.setattr(functools.reduce(getattr, filter(None, part.split(".")), pipeline), name, value, False)

    with pytest.raises(ValueError, match=f"cannot skip steps, because .*{reason}"):
        attach_again(host, model, change, **SKIPPING)


def test_the_servers_own_sparse_attention_is_refused(host):
    def change(pipeline):
        pipeline.get_submodule("transformer.blocks.0.attn1.attn").attn_backend = type(
            "Backend", (), {"get_name": lambda: "RAINFUSION_ATTN"}
        )

    with pytest.raises(ValueError, match="cannot go with RAINFUSION_ATTN"):
        attach_again(host, "wan", change)


def test_a_dense_layer_that_the_model_lacks_stops_the_server(host):
    with pytest.raises(ValueError, match="dense_layers lists layer 7"):
        Worker(host, "wan", dense_layers=[7])


@pytest.mark.parametrize("degree", ["ring_degree", "allgather_degree"])
def test_where_no_rank_has_the_whole_sequence_only_steps_are_skipped(host, monkeypatch, degree):
    def change(pipeline):
        monkeypatch.setattr(pipeline.od_config.parallel_config, degree, 2)

    worker, said = attach_again(host, "wan", change, **SKIPPING)
    monkeypatch.undo()
    worker.generate(Request(0))
    assert "Use Ulysses" in said and (worker.stats.sparse_calls, worker.stats.forecast_passes) == (0, 4)


def test_an_unknown_pipeline_runs_as_stock_and_says_why(host):
    def change(pipeline):
        pipeline.__class__ = type("WanWithMySampler", (type(pipeline),), {})

    worker, said = attach_again(host, "wan", change, **SKIPPING)
    assert "WanWithMySampler runs as stock, because" in said
    assert torch.equal(worker.generate(SHORT), worker_of(host, "wan", stock=True).generate(SHORT))


def test_compiled_blocks_share_their_graphs_across_layers_steps_and_requests(host):
    worker, graphs = Worker(host, "wan"), []
    torch.compiler.reset()
    blocks = worker.pipeline.transformer.blocks

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    counts = []
    for block in blocks:
        block.forward = torch.compile(block.forward, backend=compiler, dynamic=True)
        # As stock too, the first block would otherwise be traced apart, for the strides of its input.
        block.register_forward_pre_hook(
            lambda _, inputs: (inputs[0].clone(memory_format=torch.contiguous_format), *inputs[1:])
        )
        block.register_forward_hook(lambda *_: counts.append(len(graphs)))
    found = [worker.serve(Request(seed)) for seed in (0, 1)]
    torch.compiler.reset()
    # What follows attention may be traced once more, since the sparse output lies otherwise in memory than the dense.
    assert counts[0] and set(counts[:8]) == {counts[0]} and set(counts[8:]) == {counts[8]}
    assert torch.equal(found[1], wan_alone(host, Request(1)))
