import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from contract import Contract, assert_matches, masked_attention, random_mask
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_dit import block_sparse_attention, sparse_attention
from sparse_dit.backends import load, x86
from sparse_dit.backends.portable import CPU_CHUNK_KEYS, PortableBackend
from sparse_dit.core import scoring
from sparse_dit.core.compensation import ABSENT, StandIns, add_first_order, attend_stand_ins, find_value_range, merge
from sparse_dit.core.ordering.clusters import Sorter
from sparse_dit.core.packing import take
from sparse_dit.core.stages import Stages

CAPABILITY = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(CAPABILITY not in ("AVX2", "AVX512"), reason="needs an x86 CPU with AVX2")


@pytest.fixture
def on_avx2(monkeypatch):
    return lambda: monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def inputs(heads=2, tokens=700, head_dim=64):
    query, key, value = torch.randn(3, 1, heads, tokens, head_dim, generator=torch.Generator().manual_seed(0))
    return query, key, value, random_mask(1, heads, tokens, tokens)


class TestKernel(Contract):
    backend, dtype = "torch", torch.float32


class TestKernelOnAvx2(TestKernel):
    @pytest.fixture(autouse=True)
    def narrow_vectors(self, on_avx2):
        on_avx2()


def test_float32_gathers_nothing(monkeypatch):
    monkeypatch.delattr(PortableBackend, "_attend_gathered")
    assert_matches(block_sparse_attention(*inputs()), masked_attention(*inputs())[0])


def test_without_openmp_the_back_end_gathers(monkeypatch):
    monkeypatch.setattr(x86, "_machine_suits", x86._machine_suits.__wrapped__)
    monkeypatch.setattr(x86, "start_threads", lambda: None)
    monkeypatch.setitem(sys.modules, "sparse_dit.backends.x86.launch", None)
    assert_matches(block_sparse_attention(*inputs()), masked_attention(*inputs())[0])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    queries=st.integers(1, 400),
    keys=st.integers(1, 400),
    head_dim=st.sampled_from([1, 6, 17]),
    block_shape=st.sampled_from([(128, 64), (256, 64), (128, 256)]),
    causal=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_lengths_head_size_and_mask(queries, keys, head_dim, block_shape, causal, seed):
    generator = torch.Generator().manual_seed(seed)
    query, key, value = (torch.randn(1, 2, tokens, head_dim, generator=generator) for tokens in (queries, keys, keys))
    blocks = math.ceil(queries / block_shape[0]), math.ceil(keys / block_shape[1])
    mask = torch.rand(1, 2, *blocks, generator=generator) < 0.6
    actual = load("torch").attend(query, key, value, mask, block_shape, 0.5, causal, return_lse=True)
    torch.testing.assert_close(actual, masked_attention(query, key, value, mask, block_shape, 0.5, causal))


def test_weights_are_exact_down_to_where_they_vanish():
    """With two keys, whose logits are 0 and x in base 2, the output is 2^x / (1 + 2^x)."""
    exponents = torch.cat([torch.linspace(-100, 0, 20_001), torch.tensor([-101.0, -200.0, -1e9, -1e30])])
    query, key = exponents.view(1, 1, -1, 1), torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    mask = torch.ones(1, 1, math.ceil(len(exponents) / 128), 1, dtype=torch.bool)
    output = block_sparse_attention(query, key, key, mask, scale=math.log(2)).flatten()
    torch.testing.assert_close(
        output[:-4].double(), (exponents[:-4].double() * math.log(2)).sigmoid(), rtol=5e-7, atol=0
    )
    assert not output[-4:].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
def test_a_number_that_is_not_finite_shows_in_just_the_outputs_that_use_it(spoiled, bad):
    *tensors, _ = inputs(heads=1, tokens=256)
    tensors[spoiled][0, 0, 200, 3] = bad
    output = block_sparse_attention(*tensors, torch.eye(2, dtype=torch.bool)[None, None])
    expected = masked_attention(*(tensor[:, :, :128] for tensor in tensors), torch.ones(1, 1, 1, 1, dtype=torch.bool))
    assert_matches(output[:, :, :128], expected[0])
    query, key, value = (tensor[:, :, 128:] for tensor in tensors)
    assert torch.equal(output[:, :, 128:].isfinite(), ((query @ key.mT / 8).softmax(-1) @ value).isfinite())


def test_threads_chunks_and_vector_widths_change_no_bit(monkeypatch, on_avx2):
    expected = block_sparse_attention(*inputs(heads=5), return_lse=True)
    monkeypatch.setattr("sparse_dit.backends.x86.launch.CHUNK_TOKENS", 1400)
    on_avx2()
    for threads in (1, 3, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        assert all(map(torch.equal, block_sparse_attention(*inputs(heads=5), return_lse=True), expected))


@pytest.mark.parametrize("bias_type", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("row_size", "groups"), [(128, 1), (128, 150), (256, 64)])
@pytest.mark.parametrize("scale", [0.2, 0.0, -0.1])
def test_stand_ins_match_their_definition(row_size, groups, bias_type, scale):
    from sparse_dit.backends.x86.launch import attend_at

    query, key, value, _ = (tensor[0] for tensor in inputs())
    bias = torch.randn(2, math.ceil(700 / row_size), groups, generator=torch.Generator().manual_seed(1)) * 3
    bias[bias < -1], bias[0, 1], bias[1, 0, :64] = ABSENT, ABSENT, ABSENT
    slope = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(2)) * scale / 8
    damping, narrow = torch.rand(2, 700, generator=torch.Generator().manual_seed(4)), find_value_range(value[:, :9])
    stand_ins = StandIns(value[:, :groups], key[:, :groups], bias.to(bias_type), slope, damping, row_size)
    kept = query[None], key[None], value[None], random_mask(1, 2, 700, 700, (row_size, 64)), (row_size, 64), scale
    places = torch.rand(2, 750, generator=torch.Generator().manual_seed(3)).argsort()[:, :700]
    spread, output = torch.zeros(2, 750, 2, 64).transpose(1, 2)
    spread.scatter_(1, places[..., None].expand_as(query), query)
    lse = attend_at(places, spread, key, value, output, kept[3][0], *kept[4:], stand_ins=stand_ins, value_range=narrow)
    actual = take(output, places)[None], lse[None]
    assert output.any(-1).sum() == places.numel()

    exact, exact_lse = masked_attention(*kept)
    skipped, skipped_lse = attend_stand_ins(query, stand_ins._replace(bias=stand_ins.bias.float()), scale)
    expected = merge(exact, exact_lse, add_first_order(skipped, query, stand_ins)[None], skipped_lse[None], narrow)
    torch.testing.assert_close(actual, (expected, exact_lse.logaddexp(skipped_lse)))


@pytest.mark.parametrize("settings", [{}, {"block_shape": "256x128"}, {"dense_frame_rows": True}], ids=str)
def test_a_whole_call_with_text_and_padding_matches_the_plain_stages(monkeypatch, settings):
    query, key, value = torch.randn(3, 2, 2, 3200, 32, generator=torch.Generator().manual_seed(0))
    options = {"video_start": 77, "lengths": [3200, 3100], "min_tokens": 0, "sparsity": 0.4, **settings}
    actual = sparse_attention(query, key, value, (12, 10, 25), **options)
    monkeypatch.setattr(load("torch"), "chunk_keys", CPU_CHUNK_KEYS)
    torch.testing.assert_close(actual, sparse_attention(query, key, value, (12, 10, 25), **options))


MEMORY_ORDERS = {"head-major": (0, 1, 2), "token-major": (1, 0, 2), "channel-major": (2, 0, 1)}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    count=st.integers(1, 300),
    head_dim=st.sampled_from([1, 6, 17, 128]),
    window_size=st.sampled_from([64, 256]),
    memory=st.sampled_from(list(MEMORY_ORDERS)),
    seed=st.integers(0, 1000),
)
def test_the_passes_give_torchs_results(count, head_dim, window_size, memory, seed):
    from sparse_dit.backends.x86 import passes

    generator = torch.Generator().manual_seed(seed)
    tokens = torch.empty_permuted((2, 200, head_dim), MEMORY_ORDERS[memory]).normal_(3, generator=generator)
    # The heads twice over, as the probes list them.
    index = torch.randint(200, (4, 3, count), generator=generator, dtype=torch.int32)
    expected = Stages().gather_windows(tokens, index.flatten(1), window_size)
    torch.testing.assert_close(passes.gather_windows(tokens, index.flatten(1), window_size), expected)
    weights = torch.rand(4, head_dim, generator=generator)
    squares = expected.variance + expected.mean.square(), (expected.tokens.square() * weights[:, None]).sum(-1)
    torch.testing.assert_close(passes.query_squares(tokens, index.flatten(1), window_size, weights), squares)
    directions = torch.randn(4, 3, 1, head_dim, generator=generator) / head_dim
    torch.testing.assert_close(
        passes.projections(tokens, index, directions), Sorter().projections(tokens, index, directions)
    )


def test_own_groups_are_raised_as_in_the_plain_stages():
    from sparse_dit.backends.x86.stages import raise_own_groups

    generator = torch.Generator().manual_seed(0)
    logits, least = torch.randn(2, 3, 64, 6, generator=generator).split([5, 1], -1)
    group = torch.randint(-1, 5, least.shape, generator=generator).float()
    assert torch.equal(raise_own_groups(logits.clone(), group, least), scoring.raise_own_groups(logits, group, least))


def test_threads_and_vector_widths_change_no_bit_of_a_pass(monkeypatch, on_avx2):
    from sparse_dit.backends.x86 import passes

    tokens, directions, *_ = (tensor[0] for tensor in inputs(head_dim=40))
    index = torch.arange(700).flip(0).expand(2, -1)

    def results():
        projections = passes.projections(tokens, index.unflatten(1, (7, 100)), directions[:, :7, None])
        return *passes.gather_windows(tokens, index, 64), projections

    expected = results()
    on_avx2()
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        assert all(map(torch.equal, results(), expected))


def test_calls_from_several_threads_at_once_do_not_mix():
    cases = [inputs(tokens=tokens) for tokens in (500, 600, 700, 800)] * 3
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda case: block_sparse_attention(*case), cases))
    assert all(torch.equal(output, block_sparse_attention(*case)) for output, case in zip(outputs, cases, strict=True))


def test_the_packed_sort_is_the_stable_one():
    from sparse_dit.backends.x86.stages import X86Sorter

    generator = torch.Generator().manual_seed(0)
    edges = torch.tensor([0.0, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38, math.inf, -math.inf])
    choices = torch.cat([edges, torch.randn(50, generator=generator)])
    projections = choices[torch.randint(len(choices), (2, 3, 1000), generator=generator)]
    assert torch.equal(X86Sorter().argsort(projections), projections.argsort(dim=-1, stable=True))


GUARDED = """
import ctypes, mmap, threading, torch
from sparse_dit import block_sparse_attention

def before_a_closed_page(tokens):
    size = tokens * 64 * 4
    stop = -size // mmap.PAGESIZE * -mmap.PAGESIZE
    memory = mmap.mmap(-1, stop + mmap.PAGESIZE)
    tensor = torch.frombuffer(memory, dtype=torch.float32, offset=stop - size, count=size // 4)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(tensor.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return tensor.fill_(1).view(1, 1, tokens, 64)

def serve(tokens):
    x = before_a_closed_page(tokens)
    blocks = -(-tokens // 128)
    print(round(block_sparse_attention(x, x, x, torch.ones(1, 1, blocks, blocks, dtype=torch.bool)).mean().item(), 3))

torch.set_num_threads(2)
for tokens in (1, 130, 256):
    serve(tokens)
threading.Thread(target=lambda: (threading.main_thread().join(), serve(300))).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="closes a page with mprotect")
def test_it_reads_nothing_past_its_inputs_and_serves_after_the_main_thread_ends():
    result = subprocess.run([sys.executable, "-c", GUARDED], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1.0"] * 4, result.stderr
