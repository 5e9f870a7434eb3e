"""What holds on every back end, however odd the numbers or the lengths."""

import math
from typing import NamedTuple

import pytest
import torch
from ascend.fakes import A5
from scenes import clumped, error_of, hard_head

from sparse_dit import SparseConfig, backends, sparse_attention
from sparse_dit.backends.ascend.stages import TritonAscendStages
from sparse_dit.backends.portable import CPU_CHUNK_KEYS
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve

GPU = "cuda" if torch.cuda.is_available() else "cpu"
NOT_FINITE = (math.nan, math.inf, -math.inf)


class Path(NamedTuple):
    """One way through the stages and the kernels."""

    backend: str
    dtype: torch.dtype
    precision: str = "native"
    variant: str = ""

    @property
    def is_interpreted(self):
        return (self.backend == "triton" or self.variant == "moves") and GPU == "cpu"

    @property
    def rounding(self):
        """Bounds the relative error that the path's types add."""
        return 0.06 if self.precision == "8bit" else 1e-4 if self.dtype == torch.float32 else 0.02

    def inputs(self, tokens):
        return [x.to(GPU if self.backend == "triton" else "cpu", self.dtype) for x in tokens]

    def attend(self, inputs, layout, slot=None, **settings):
        config = SparseConfig(backend=self.backend, precision=self.precision, **settings)
        return engine.attend(*inputs, [layout], config, resolve(inputs[0], config), slots=[slot or Slot()]).output

    def planned(self, inputs, layout, **settings):
        """A slot with an order and a selection. The interpreter is slow to make them, so torch does."""
        slot = Slot()
        planner = Path("torch", self.dtype) if self.is_interpreted and self.backend == "triton" else self
        planner.attend(inputs, layout, slot, **settings)
        return slot


PATHS = [
    Path("reference", torch.float32),
    Path("torch", torch.float32),
    Path("torch", torch.float32, variant="gathered"),
    Path("torch", torch.bfloat16),
    Path("npu", torch.float16),
    Path("npu", torch.float16, variant="moves"),
    Path("npu", torch.bfloat16, "8bit"),
    Path("blitz", torch.bfloat16),
    Path("triton", torch.float16),
    Path("triton", torch.float16, "8bit"),
]
GPU_PATHS = [
    Path("triton", torch.float32),
    *(Path("triton", torch.bfloat16, bits, variant) for bits in ("native", "8bit") for variant in ("", "ada")),
]


@pytest.fixture(
    params=[*PATHS, *(pytest.param(path, marks=pytest.mark.cuda) for path in GPU_PATHS)],
    ids=lambda path: "-".join(filter(None, map(str, path))).replace("torch.", ""),
)
def path(request, monkeypatch):
    path = request.param
    if path.backend == "triton" or path.variant == "moves":
        pytest.importorskip("triton")
    if path.backend in backends.ASCEND:
        card = request.getfixturevalue("card")
        card.soc_version = A5 if path.precision == "8bit" else card.soc_version
    if path.variant == "gathered":
        monkeypatch.setattr(backends.load("torch"), "chunk_keys", CPU_CHUNK_KEYS)
    if path.variant == "moves":
        if GPU != "cpu":
            pytest.skip("the fake card takes CPU tensors, which only Triton's interpreter can read")
        monkeypatch.setattr(type(backends.load("npu")), "stages", lambda self, query: TritonAscendStages())
    if path.variant == "ada":
        monkeypatch.setattr("sparse_dit.backends.cuda.launch.capability", lambda device: (8, 9))
    return path


def distance(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_within_range(output, value):
    assert (output >= value.amin(2, keepdim=True)).all() and (output <= value.amax(2, keepdim=True)).all()


def test_each_channel_of_the_output_stays_within_that_channels_values(path):
    query, key, _ = hard_head("flat", (2, 20, 26), seed=0)
    # A step in the keys is where a straight line overshoots most. No channel's range holds zero or another's.
    inputs = path.inputs((12 * query, key, key.sign() + 3 * torch.arange(1, 65)))
    layout, settings = Layout(1040, (1, 1, 1030), padding=((1030, 1040),)), {"sparsity": 0.9}
    output = path.attend(inputs, layout, path.planned(inputs, layout, **settings), **settings)
    assert_within_range(output[:, :, :1030], inputs[2][:, :, :1030])
    assert not output[:, :, 1030:].any()


@pytest.mark.parametrize("settings", [{"sparsity": 0}, {"sparsity": 0.5, "method": "pooled"}], ids=["dense", "pooled"])
def test_rounding_to_8_bits_takes_no_output_out_of_range(settings):
    pytest.importorskip("triton")
    query, _, value = (x.to(GPU, torch.float16) for x in clumped(512, heads=1))
    output = sparse_attention(20 * query, query, value, backend="triton", precision="8bit", min_tokens=0, **settings)
    assert_within_range(output, value)


@pytest.mark.parametrize("every", [1, 50])
def test_a_very_sharp_query_gets_no_more_of_the_slope_than_one_key_could_give(path, every):
    query, key, value = clumped(1024, heads=1, clumps=8)
    query[:, :, ::every] *= 900
    inputs, layout = path.inputs((query, key, value)), Layout(1024)
    output = path.attend(inputs, layout, path.planned(inputs, layout))
    # Zeros would give 1. The mean of the right clump, with no slope at all, gives 0.71.
    assert error_of(output[:, :, ::every], inputs[0][:, :, ::every], *inputs[1:]) < 0.8


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.6, "budget": "row", "block_shape": (256, 128)}, {"method": "pooled", "top_p": 0.6}],
    ids=["clustered", "top_p", "pooled"],
)
def test_a_query_that_is_not_finite_counts_as_zero_for_all_the_others(path, settings, monkeypatch):
    settings = {name: value for name, value in settings.items() if name != "block_shape" or path.precision == "native"}
    if path.is_interpreted and "budget" in settings:
        pytest.skip("the interpreter is slow, and these settings change no kernel")
    monkeypatch.setattr("sparse_dit.methods.probing.PROBES", 2 if path.is_interpreted else 64)
    layout, settings = Layout(1100, (4, 16, 16), padding=((1070, 1100),)), {"sparsity": 0.5, **settings}
    query, key, value = clumped(1100, heads=1)
    for tokens in (query, key, value):
        tokens[:, :, 1070:] = math.nan
    # The first of a row, the last of the video and one of the text; and 40 others, so that samples meet some.
    spoiled = torch.zeros(1100, dtype=torch.bool)
    spoiled[[0, 1023, 1050]] = spoiled[7:1000:25] = True
    for number, token in enumerate(spoiled.nonzero().flatten().tolist()):
        query[0, 0, token, slice(None) if number % 2 else number] = NOT_FINITE[number % 3]
    found, expected = (
        path.attend(path.inputs((queries, key, value)), layout, **settings)[0, 0].cpu()
        for queries in (query, query.nan_to_num(0, 0, 0))
    )
    assert distance(found[~spoiled], expected[~spoiled]) < path.rounding / 10
    assert found[:1070][query[0, 0, :1070].isnan().any(1)].isnan().all()


@pytest.mark.parametrize(
    "settings", [{"budget": "layer"}, {"budget": "row"}, {"budget": "row", "top_p": 0.99}], ids=str
)
def test_a_branch_with_longer_text_attends_to_all_that_the_shared_selection_keeps(path, settings):
    if path.is_interpreted and settings != {"budget": "row"}:
        pytest.skip("the interpreter is slow, and these settings change no kernel")
    settings = {"sparsity": 0.3, "block_shape": (128, 128 if path.precision == "native" else 256), **settings}
    query, key, value = clumped(1270, heads=1)
    inputs, slot = path.inputs((query, key, value)), Slot()
    short, long = (Layout(1270, (1, 32, 32), padding=((1024 + text, 1270),)) for text in (10, 240))
    reference = Path("reference", torch.float32)
    reference.attend([x.float() for x in inputs], short, slot, **settings)
    shared = slot.selection
    found = path.attend(inputs, long, slot, **settings)
    assert slot.selection is shared
    assert distance(found, reference.attend([x.float() for x in inputs], long, slot, **settings)) < path.rounding


@pytest.mark.parametrize("method", ["clustered", "pooled"])
@pytest.mark.parametrize(("grid", "exact"), [((3, 24, 32), 0), ((1, 48, 48), 2400)], ids=["short clip", "reference"])
def test_pins_and_exact_tokens_leave_a_row_the_keys_near_it(method, grid, exact):
    video, count = hard_head("positional", grid, seed=0), math.prod(grid)
    faint = 0.1 * torch.randn(3, 1, 1, exact, 64, generator=torch.Generator().manual_seed(1))
    query, key, value = (torch.cat(pair, 2) for pair in zip(video, faint, strict=True))
    output = sparse_attention(query, key, value, grid, method=method, min_tokens=0)
    unpinned = sparse_attention(*video, grid, sink_frames=0, method=method, min_tokens=0)
    assert error_of(output[:, :, :count], video[0], key, value) < 1.41 * error_of(unpinned, *video)
