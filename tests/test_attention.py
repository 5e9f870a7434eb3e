"""`sparse_attention`, and what both methods promise of one call."""

import pytest
import torch
from contract import assert_matches, masked_attention
from scenes import clumped, error_of
from torch.nn.functional import scaled_dot_product_attention

from sparse_dit import SparseConfig, backends, block_sparse_attention, sparse_attention
from sparse_dit.core.layout import Layout
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve

both_methods = pytest.mark.parametrize("method", ["pooled", "clustered"])


def attend(inputs, layouts, **settings):
    config = SparseConfig(**settings)
    return engine.attend(*inputs, layouts, config, resolve(inputs[0], config))


def test_pooled_is_masked_attention_on_the_pins_and_the_best_pooled_blocks():
    query, key, value = clumped(2560)
    scores = query.unflatten(2, (20, 128)).mean(3) @ key.unflatten(2, (20, 128)).mean(3).mT
    scores[..., [0, 1, 19]] = torch.inf
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(3 + 6).indices, True)
    output = sparse_attention(query, key, value, grid=(10, 16, 16), sparsity=0.7, method="pooled", min_tokens=0)
    assert_matches(output, masked_attention(query, key, value, mask)[0])


@both_methods
@pytest.mark.parametrize("block_shape", [(128, 128), (256, 512), (1024, 128)], ids=str)
def test_torch_and_reference_agree(method, block_shape):
    inputs, settings = clumped(2700), {"method": method, "block_shape": block_shape, "sparsity": 0.5, "min_tokens": 0}
    outputs = [sparse_attention(*inputs, (9, 15, 20), backend=name, **settings) for name in ("torch", "reference")]
    assert_matches(*outputs)


@both_methods
@pytest.mark.parametrize(
    ("layout", "exact", "padded"),
    [
        (Layout(2200, (8, 16, 16), padding=((2100, 2200),)), slice(2048, 2100), slice(2100, 2200)),
        (Layout(2200, (8, 16, 16), 152, padding=((40, 152),)), slice(0, 40), slice(40, 152)),
    ],
)
def test_text_is_exact_and_padding_is_never_read(method, layout, exact, padded):
    query, key, value = clumped(2200)
    real = torch.ones(2200, dtype=torch.bool)
    real[padded] = False
    dense = scaled_dot_product_attention(query, key[:, :, real], value[:, :, real])
    for tokens in (query, key, value):
        tokens[:, :, padded] = torch.nan
    result = attend((query, key, value), [layout], method=method, sparsity=0.5)
    assert result.output.isfinite().all()
    assert_matches(result.output[:, :, exact], dense[:, :, exact])
    assert result.total_pairs == 2 * real.sum() ** 2
    assert result.kept_pairs / result.total_pairs == pytest.approx(0.5, abs=64 / 2100)


@both_methods
@pytest.mark.parametrize(("settings", "token"), [({}, 5), ({}, 2559), ({"recent_frames": 1}, 2310)])
def test_a_pinned_key_is_exact_for_every_query(method, settings, token):
    query, key, value = clumped(2560, heads=1)
    # One key draws all the attention, in a block whose mean draws none.
    query[..., 0], key[..., token // 128 * 128 :, 0][..., :128] = 8, -30
    key[..., token, 0] = 40
    output = sparse_attention(query, key, value, (10, 16, 16), method=method, min_tokens=0, **settings)
    torch.testing.assert_close(output, value[:, :, token, None].expand_as(output), atol=1e-3, rtol=0)


@both_methods
def test_dense_frame_rows_see_every_key(method):
    inputs = clumped(2560)
    settings = {"method": method, "sparsity": 0.5, "recent_frames": 1, "dense_frame_rows": True, "min_tokens": 0}
    error = (sparse_attention(*inputs, (10, 16, 16), **settings) - scaled_dot_product_attention(*inputs)).abs()
    assert error[:, :, :256].max() < 1e-5 and error[:, :, -256:].max() < 1e-5
    assert error[:, :, 256:-256].max() > 1e-3


@both_methods
def test_top_p_lowers_the_work_and_sparsity_caps_it(method):
    inputs, layouts = clumped(2048), [Layout(2048)]
    pairs = [attend(inputs, layouts, method=method, sparsity=0.5, top_p=p).kept_pairs for p in (0.1, 0.4, 1.0, None)]
    assert pairs[0] < pairs[1] < pairs[2] == pairs[3] == 2048**2


@both_methods
def test_top_p_alone_skips_blocks(method):
    inputs = clumped(2048)
    result = attend(inputs, [Layout(2048)], method=method, sparsity=0, top_p=0.9)
    assert result.kept_pairs < result.total_pairs
    assert torch.equal(sparse_attention(*inputs, method=method, sparsity=0, top_p=0.9, min_tokens=0), result.output)


def test_both_functions_run_inside_a_compiled_one():
    def both(query, key, value):
        mask = torch.eye(9, dtype=torch.bool)[None, None]
        return sparse_attention(2 * query, key, value, min_tokens=0) + block_sparse_attention(query, key, value, mask)

    inputs = clumped(1100)
    assert torch.equal(torch.compile(both, backend="eager")(*inputs), both(*inputs))


@both_methods
def test_a_sample_does_not_depend_on_its_neighbours(method):
    inputs = clumped(1100, batch=3)
    together = sparse_attention(*inputs, method=method, min_tokens=0)
    assert torch.equal(together[1:2], sparse_attention(*(x[1:2] for x in inputs), method=method, min_tokens=0))


@both_methods
def test_grouped_heads_and_unequal_lengths(method):
    query, key, value = clumped(1500, heads=4)
    query, key, value = query[:, :, :333], key[:, ::2], value[:, ::2]
    output = sparse_attention(query, key, value, method=method, min_tokens=0, scale=0.1)
    repeated = (x.repeat_interleave(2, 1) for x in (key, value))
    assert output.shape == query.shape
    assert_matches(output, sparse_attention(query, *repeated, method=method, min_tokens=0, scale=0.1))


@both_methods
def test_autocast_changes_only_the_inputs_dtype(method):
    inputs = clumped(1100)
    with torch.autocast("cpu", torch.bfloat16):
        output = sparse_attention(*inputs, method=method, min_tokens=0)
    assert torch.equal(output, sparse_attention(*(x.bfloat16() for x in inputs), method=method, min_tokens=0))


@both_methods
@pytest.mark.parametrize("tokens", [1, 128, 129])
def test_a_sequence_with_nothing_to_skip_is_exact(method, tokens):
    inputs = clumped(tokens)
    assert error_of(sparse_attention(*inputs, method=method, min_tokens=0), *inputs) < 1e-6


def test_pins_beyond_the_budget_come_on_top_of_it():
    result = attend(clumped(1280), [Layout(1280, (2, 20, 32))], sparsity=0.777)
    assert result.kept_pairs / result.total_pairs == (5 + 1 + 2) / 10


def test_a_short_sequence_runs_dense_and_says_so():
    inputs = clumped(500)
    with pytest.warns(UserWarning, match="500 tokens run dense"):
        assert torch.equal(sparse_attention(*inputs), scaled_dot_product_attention(*inputs))


def test_the_break_even_falls_as_more_calls_share_the_first_order():
    query = torch.empty(1, 12, 1, 128)
    for backend in map(backends.load, ("torch", "triton")):
        one_call, four_steps, many_steps, no_order = (backend.break_even(query, calls) for calls in (1, 3, 40, None))
        assert one_call > four_steps > many_steps > no_order
    routes = [resolve(query, SparseConfig(min_tokens=given), 40) for given in (None, 5)]
    assert [route.min_tokens for route in routes] == [backends.load("torch").break_even(query, 40), 5]


def test_sparsity_zero_is_sdpa():
    inputs = clumped(500)
    assert torch.equal(sparse_attention(*inputs, sparsity=0, min_tokens=0), scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": (2, 16, 17)}, "does not match"),
        ({"grid": (16, 32)}, "three whole numbers"),
        ({"grid": (2.0, 16, 16)}, "three whole numbers"),
        ({"grid": (-2, -16, 16)}, "above 0"),
        ({"sink_frames": 2}, "pass grid="),
        ({"dense_steps": 2}, "SparseAttnProcessor"),
        ({"sparsity": 70}, "0.7"),
        ({"sparsty": 0.5}, "sparsity"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sparse_attention(*clumped(512), **arguments)
