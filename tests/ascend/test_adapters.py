"""What the adapters do beyond the contract suite: finding the operators, and steering clear of their traps."""

import contextlib
import sys
import types

import pytest
import torch
from ascend.fakes import A3, A5, FIAS, FUSION, SPARSE_OPERATORS, Card
from contract import assert_matches, masked_attention, random_mask

from sparse_dit import SparseConfig, backends, block_sparse_attention, sparse_attention
from sparse_dit.backends.ascend import runtime, stages
from sparse_dit.core.backend import Backend
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_value_range
from sparse_dit.core.layout import Layout
from sparse_dit.core.ordering.order import Order
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve


def inputs(heads=2, tokens=300, head_dim=64, dtype=torch.bfloat16, key_heads=None, key_tokens=None):
    generator = torch.Generator().manual_seed(0)
    key_shape = (1, key_heads or heads, key_tokens or tokens, head_dim)
    shapes = (1, heads, tokens, head_dim), key_shape, key_shape
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def check(backend, query, key, value, block_shape=(128, 128)):
    mask = random_mask(*query.shape[:3], key.shape[2], block_shape)
    output = block_sparse_attention(query, key, value, mask, block_shape, backend=backend)
    assert_matches(output, masked_attention(query, key, value, mask, block_shape)[0])


def dense(query, key, value):
    return masked_attention(query, key, value, torch.ones(1, 1, 1, 1, dtype=torch.bool), (4096, 4096))[0]


@pytest.fixture
def bare_machine(monkeypatch):
    if hasattr(torch, "npu"):
        pytest.skip("the real torch_npu is loaded")
    monkeypatch.setattr(runtime, "_import_failures", {})


@pytest.mark.parametrize(
    ("backend", "advice"),
    [
        ("npu", "torch_npu is not installed.*CANN 9"),
        ("blitz", "torch_bsa is not installed.*ops-transformer"),
        ("mindie", "mindiesd is not installed.*pip install mindiesd"),
    ],
)
def test_a_missing_back_end_raises_with_the_way_to_install_it(bare_machine, backend, advice):
    with pytest.raises(RuntimeError, match=advice):
        check(backend, *inputs())


def test_a_package_that_cannot_load_says_why(bare_machine, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise OSError('libhccl.so: cannot open shared object file\\nand more')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"torch_npu fails to import \(OSError: libhccl.so: .* file\)"):
        check("npu", *inputs())


def test_an_older_torch_npu_is_told_from_a_missing_one(card):
    del card.torch_npu.npu_block_sparse_attention
    with pytest.raises(RuntimeError, match=r"this torch_npu has no npu_block_sparse_attention.*CANN 9"):
        check("npu", *inputs())


@pytest.mark.parametrize("backend", ["npu", "blitz"])
def test_the_modules_are_looked_up_at_each_call(bare_machine, monkeypatch, backend):
    assert backends.load(backend).missing()
    cards = Card(), Card()
    for card in cards:
        monkeypatch.setitem(sys.modules, "torch_npu", card.torch_npu)
        monkeypatch.setitem(sys.modules, "torch_bsa", card.torch_bsa)
        check(backend, *inputs())
    assert [card.operators() for card in cards] == [[SPARSE_OPERATORS[backend]]] * 2


@pytest.mark.parametrize("backend", backends.ASCEND)
def test_a_torch_npu_that_does_not_name_its_chip_is_enough(card, backend):
    del card.torch_npu.npu
    check(backend, *inputs())


@pytest.mark.parametrize("backend", backends.ASCEND)
def test_chips(card, backend):
    card.soc_version = A3
    check(backend, *inputs())
    for card.soc_version, name in [(200, "SoC version 200")] + [(A5, "A5")] * (backend != "npu"):
        with pytest.raises(ValueError, match=f"this one is {name}"):
            check(backend, *inputs())


@pytest.mark.parametrize("backend", backends.ASCEND)
def test_host_tensors_never_reach_a_real_card(card, monkeypatch, backend):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ValueError, match="on cpu, not on an NPU"):
        check(backend, *inputs())
    with pytest.raises(ValueError, match="on cpu, not on an NPU"):
        backends.load(backend).dense(*inputs(), 1.0)
    assert not card.calls


@pytest.mark.parametrize("backend", ["blitz", "mindie"])
def test_an_operator_launches_on_its_tensors_card(card, monkeypatch, backend):
    @contextlib.contextmanager
    def on_device(tensor):
        before = len(card.calls)
        yield
        guarded.extend(card.calls[before:])

    guarded = []
    monkeypatch.setattr("sparse_dit.backends.ascend.adapter.on_device", on_device)
    check(backend, *inputs())
    sparse_attention(*inputs(tokens=1024), method="pooled", backend=backend, min_tokens=0, block_shape=128)
    assert len(guarded) == 2 and guarded == card.calls


def test_the_triton_passes_launch_on_their_tensors_card_with_a_program_for_each_vector_core(card, monkeypatch):
    pytest.importorskip("triton")
    from sparse_dit.backends.triton.jit import Kernel

    class OnSecondCard(torch.Tensor):
        device = types.SimpleNamespace(type="npu", index=1)

    @contextlib.contextmanager
    def device(target):
        current.append(target.index)
        yield
        current.pop()

    current, launches = [0], []
    monkeypatch.setattr(torch, "get_device_module", lambda name: types.SimpleNamespace(device=device))
    monkeypatch.setattr(Kernel, "__getitem__", lambda self, grid: lambda **_: launches.append((current[-1], *grid)))
    card.torch_npu.npu.get_device_properties = lambda device: types.SimpleNamespace(vector_core_num=40)
    tokens, index = torch.zeros(2, 2048, 64).as_subclass(OnSecondCard), torch.zeros(2, 2048, dtype=torch.int32)
    layout, lse = Layout(2048), index.float()
    call = Call(*[tokens] * 4, layout, layout, make_budget(layout, 2048, SparseConfig(), (128, 128)), None, 1.0)
    stages.TritonMoves().gather_groups(tokens, index, slice(0, 2048))
    stages.TritonMoves().merge_and_scatter(
        call, Order(index, index), tokens, lse, tokens, lse, find_value_range(tokens)
    )
    assert launches == [(1, 40)] * 2


def test_a_triton_that_cannot_be_imported_leaves_the_passes_to_torch(card, tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("raise OSError('libtriton.so cannot be loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("sparse_dit.backends.ascend.adapter.why_not_triton", stages.why_not_triton.__wrapped__)
    route = resolve(inputs()[0], SparseConfig(backend="npu"))
    assert route.method == "clustered"
    assert "by torch: triton fails to import (OSError: libtriton.so" in route.notes[0]


class TestBlitz:
    @pytest.mark.parametrize(("vector_cores", "heads", "tiles"), [(48, 12, 4), (40, 8, 5), (48, 8, 5), (50, 2, 24)])
    @pytest.mark.parametrize("query_size", [128, 512])
    def test_one_tile_for_each_vector_core(self, card, vector_cores, heads, tiles, query_size):
        card.vector_cores = vector_cores
        check("blitz", *inputs(heads, tiles * 128 - 9, 16, key_tokens=400), (query_size, 128))

    def test_a_long_square_call_keeps_its_sabi(self, card):
        card.vector_cores = 32
        query, key, value = inputs(heads=1, tokens=8192, head_dim=128)
        mask = torch.arange(16).expand(1, 1, 64, 16) == 3
        output = block_sparse_attention(query, key, value, mask, (128, 512), backend="blitz")
        assert_matches(output[:, :, :128], dense(query[:, :, :128], key[:, :, 1536:2048], value[:, :, 1536:2048]))

    @pytest.mark.parametrize(("shape", "reason"), [({"head_dim": 256}, "200 or more"), ({"heads": 257}, "256 heads")])
    def test_sizes_that_it_gets_wrong_are_refused(self, card, shape, reason):
        with pytest.raises(ValueError, match=reason):
            check("blitz", *inputs(tokens=8, **shape))

    def test_a_block_that_would_read_as_padding_is_refused(self, card):
        query, key, value = (x.to("meta") for x in inputs(heads=1, tokens=1))
        key = value = key.expand(-1, -1, 65536 * 128, -1)
        with pytest.raises(ValueError, match="65536 key blocks"):
            block_sparse_attention(query, key, value, torch.ones(1, 1, 1, 65536, dtype=torch.bool), backend="blitz")

    def test_a_python_function_is_judged_by_its_signature(self, card):
        card.torch_bsa.blitz_sparse_attention = lambda *args, block_shape, **kwargs: None
        assert backends.load("blitz").has_lse
        card.torch_bsa.blitz_sparse_attention = lambda *args, sabi: None
        assert not backends.load("blitz").has_lse

    def test_it_needs_no_torch_npu_for_its_exact_rows(self, card, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
        assert_matches(backends.load("blitz").dense(*inputs(), 64**-0.5), dense(*inputs()))


@pytest.mark.parametrize(("backend", "block_shape"), [("blitz", (128, 512)), ("mindie", (128, 128))])
def test_without_a_log_sum_exp_the_default_is_pooled_and_clustered_is_refused(old_blitz, backend, block_shape):
    route = resolve(inputs()[0], SparseConfig(backend=backend))
    assert (route.method, route.block_shape) == ("pooled", block_shape)
    assert "log-sum-exp" in route.notes[0]
    with pytest.raises(ValueError, match="no log-sum-exp"):
        sparse_attention(*inputs(), method="clustered", backend=backend)


class TestDense:
    @pytest.mark.parametrize(
        ("shape", "operators"),
        [
            ({}, [FIAS]),
            ({"dtype": torch.float16, "key_heads": 1, "key_tokens": 77}, [FIAS]),
            ({"dtype": torch.float32}, [FUSION]),
            ({"head_dim": 640}, [FUSION]),
            ({"heads": 65, "key_heads": 1, "tokens": 4}, [FUSION]),
            ({"head_dim": 1024}, []),
            ({"heads": 257, "tokens": 4}, []),
        ],
        ids=str,
    )
    def test_each_input_goes_to_an_operator_that_takes_it(self, card, shape, operators):
        strided = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(**shape)]
        assert_matches(backends.load("npu").dense(*strided, strided[0].shape[3] ** -0.5), dense(*strided))
        assert card.operators() == operators

    def test_padded_keys_are_dropped_and_not_masked(self, card):
        query, key, value = inputs()
        key[:, :, 280:] = torch.nan
        layout = Layout(300, (1, 16, 16), padding=((280, 300),))
        output = engine.attend_dense(query, key, value, [layout], backends.dense_backend("blitz", query))
        assert_matches(output[:, :, :280], dense(*(x[:, :, :280] for x in (query, key, value))))
        assert card.calls == [(FIAS, 280, 280)]

    @pytest.mark.parametrize("backend", backends.ASCEND)
    def test_no_sparsity_means_fias(self, card, backend):
        assert_matches(sparse_attention(*inputs(), sparsity=0, backend=backend), dense(*inputs()))
        assert card.operators() == [FIAS]

    @pytest.mark.parametrize("name", ["auto", "torch", "reference"])
    def test_on_an_npu_every_back_end_has_fias_and_elsewhere_the_model_keeps_its_own(self, card, name):
        class OnNpu(torch.Tensor):
            device = types.SimpleNamespace(type="npu")

        def fias(*tensors, **options):
            return card.npu_fused_infer_attention_score(*(x.as_subclass(torch.Tensor) for x in tensors), **options)

        setattr(card.torch_npu, FIAS, fias)
        query, key, value = inputs()
        assert backends.dense_backend(name, query) is None
        backend = backends.dense_backend(name, query.as_subclass(OnNpu))
        assert isinstance(backend, Backend)
        assert_matches(backend.dense(query.as_subclass(OnNpu), key, value, 64**-0.5), dense(query, key, value))
        assert card.operators() == [FIAS]
