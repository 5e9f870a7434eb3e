"""Each family's token layout, checked against where the model itself puts a changed latent."""

import math
import sys
from types import SimpleNamespace

import diffusers
import pytest
import torch
from PIL import Image
from tiny_pipes import FAMILIES, GRIDS, HEADS, TEXT_DIM, TEXT_LEN, motif_transformer, run

from integration.harness import attach, build, first_pass, make_processor, needs
from sparse_dit import backends
from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Layout
from sparse_dit.hosts.diffusers import geometry, routing
from sparse_dit.hosts.diffusers.geometry import Geometry
from sparse_dit.runtime.padding import read_padding

SPARSE_FAMILIES = [name for name in FAMILIES if name != "skyreels_v2_diffusion_forcing"]


def one_pass(model, arguments, **settings):
    processor = make_processor(**{"sparsity": 0.5, "method": "pooled", "dense_steps": 0, "dense_layers": 0, **settings})
    processor.attach(model)
    with torch.no_grad():
        model(**arguments)
    processor.detach()
    return processor.stats()


def nudge(name, latents, grid, place, references=0):
    """Change the latents of the video token at (frame, row, column)."""
    frame, row, column = place
    if name == "z_image":
        return list(nudge("", torch.stack(latents), grid, place))
    latents = latents.clone()
    if latents.ndim == 3:
        latents[:, (frame * grid[1] + row) * grid[2] + column] += 1
    elif latents.ndim == 4:
        latents[:, :, 2 * row, 2 * column] += 1
    else:
        channels = 2 if name.startswith(("cogvideox", "consisid")) else 4 if name == "kandinsky5" else 1
        video = latents.movedim(channels, 1)
        steps = [size // count for size, count in zip(video.shape[2:], (grid[0] + references, *grid[1:]), strict=True)]
        video[:, :, (frame + references) * steps[0], row * steps[1], column * steps[2]] += 1
    return latents


@pytest.mark.skipif(torch.__version__ < "2.11", reason="before torch 2.11 every call goes through the operator")
@pytest.mark.parametrize("name", SPARSE_FAMILIES)
def test_compiled_code_judges_a_call_short_by_its_real_heads_and_length(name, sparse_calls, monkeypatch):
    pipe, kwargs = build(name)
    arguments = first_pass(pipe, kwargs)
    layers = one_pass(pipe.transformer, arguments, sparsity=0.3).sparse_calls
    heads = {(call.query.shape[1], call.query.shape[3]) for call in sparse_calls}
    lengths = [call.query.shape[2] for call in sparse_calls]
    monkeypatch.setattr(routing, "is_dynamo_compiling", lambda: True)

    def judged_short(below):
        def least_break_even(query):
            assert {(query.shape[1], query.shape[3])} == heads
            return below

        monkeypatch.setattr(backends, "least_break_even", least_break_even)
        reasons = one_pass(pipe.transformer, arguments, min_tokens=None).dense_reasons
        return reasons.get(f"fewer than min_tokens (at least {below}) tokens", 0)

    assert (judged_short(min(lengths)), judged_short(max(lengths) + TEXT_LEN + 1)) == (0, layers)


@pytest.mark.parametrize("name", SPARSE_FAMILIES)
def test_video_lies_where_the_layout_says_and_the_rest_is_exact(name, sparse_calls, monkeypatch):
    pipe, kwargs = build(name, small=False)
    arguments = first_pass(pipe, kwargs)
    # Z-Image's refiner would spread a change over the picture before the first layer saw it.
    pipe.transformer.noise_refiner = torch.nn.ModuleList()
    references = {"wan_vace": 1, "wan_animate": 1}.get(name, 0)
    grid = (GRIDS[name][0] - references, *GRIDS[name][1:])
    place = (grid[0] // 2, 2, 3)
    stats = one_pass(pipe.transformer, arguments)
    calls = sparse_calls.copy()
    assert stats.dense_calls == 0
    assert all(layout.grid == grid for call in calls for layout in call.layouts)

    sparse_calls.clear()
    latents = "x" if name == "z_image" else "hidden_states"
    one_pass(pipe.transformer, arguments | {latents: nudge(name, arguments[latents], grid, place, references)})
    first, layout = calls[0], calls[0].layouts[0]
    changed = (sparse_calls[0].value[0] != first.value[0]).any(-1).any(0).nonzero().flatten().tolist()
    assert changed == [layout.video_start + (place[0] * grid[1] + place[1]) * grid[2] + place[2]]

    stock = stock_self_attention(pipe.transformer, arguments, first.query, monkeypatch)
    video = slice(layout.video_start, layout.video_start + math.prod(grid))
    exact = torch.ones(layout.tokens, dtype=torch.bool)
    exact[video] = False
    for start, stop in layout.padding:
        exact[start:stop] = False
    output, mask = stock
    assert layout.packed_tokens == (layout.tokens if mask is None else int(mask[0, 0, 0].sum()))
    torch.testing.assert_close(first.output[0, :, exact], output[0, :, exact])
    assert not torch.allclose(first.output[0, :, video], output[0, :, video], atol=1e-4)


def stock_self_attention(model, arguments, query, monkeypatch):
    """The output and mask of the stock model's SDPA call with this query."""
    sdpa, found = torch.nn.functional.scaled_dot_product_attention, []

    def record(*args, **kwargs):
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        output = sdpa(*args, **kwargs)
        if torch.equal(given["query"], query):
            found.append((output, given.get("attn_mask")))
        return output

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
        model(**arguments)
    return found[0]


@pytest.mark.parametrize("method", ["pooled", "clustered"])
@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("hunyuan_video", "encoder_attention_mask"),
        ("mochi", "encoder_attention_mask"),
        ("motif", "encoder_attention_mask"),
        pytest.param("qwen_image", "encoder_hidden_states_mask", marks=needs(0, 37)),
    ],
)
def test_padded_text_has_no_effect(name, mask, method):
    pipe, kwargs = build(name)
    arguments = first_pass(pipe, kwargs)
    text = arguments["encoder_hidden_states"]
    other = torch.where(arguments[mask].bool()[..., None], text, 50 * torch.randn_like(text))
    processor = make_processor(method=method, dense_steps=0, dense_layers=0)
    processor.attach(pipe.transformer)
    with torch.no_grad():
        outputs = [pipe.transformer(**arguments | {"encoder_hidden_states": states})[0] for states in (text, other)]
    assert processor.stats().dense_calls == 0
    assert torch.equal(*outputs)


def test_tokens_beyond_the_grid_run_dense_and_say_why():
    pipe, kwargs = build("wan_t2v")
    arguments = first_pass(pipe, kwargs)

    def add_reference(attn, args):
        return torch.cat([args[0], args[0][:, :40]], dim=1), None, None, None

    layer = pipe.transformer.blocks[1].attn1
    layer.register_forward_pre_hook(add_reference)
    layer.register_forward_hook(lambda attn, args, output: output[:, :-40])
    with pytest.warns(UserWarning, match="usual token layout"):
        stats = one_pass(pipe.transformer, arguments, sparsity=0.3)
    assert (stats.sparse_calls, stats.dense_reasons) == (1, {"the sequence is not the model's usual token layout": 1})


@pytest.mark.parametrize("kind", ["additive", "hides image tokens", "differs by query"])
def test_other_masks_run_dense_as_stock(kind):
    pipe, kwargs = build("flux")
    arguments = first_pass(pipe, kwargs)
    tokens = TEXT_LEN + arguments["hidden_states"].shape[1]
    mask = {
        "additive": torch.linspace(-1, 0, tokens).view(1, 1, 1, -1),
        "hides image tokens": (torch.arange(tokens) % 100 != 50).view(1, 1, 1, -1),
        "differs by query": torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril(),
    }[kind]
    arguments["joint_attention_kwargs"] = {"attention_mask": mask}
    processor = make_processor(dense_steps=0, dense_layers=0)
    with torch.no_grad():
        stock = pipe.transformer(**arguments)[0]
        processor.attach(pipe.transformer)
        with pytest.warns(UserWarning, match="not plain padding"):
            assert torch.equal(pipe.transformer(**arguments)[0], stock)
    assert processor.stats().dense_reasons == {"the attention mask is not plain padding": 2}


def test_padding_spans_of_each_row():
    mask = torch.tensor([[0, 1, 1, 0, 0, 1], [1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]], dtype=torch.bool)[:, None, None]
    assert read_padding(mask, 3, 6, square=False).spans == [((0, 1), (3, 5)), (), ((4, 6),)]
    assert read_padding(mask[:1], 2, 6, square=False).spans == [((0, 1), (3, 5))] * 2
    assert read_padding(mask.expand(3, HEADS, 1, 6), 3, 6, square=False) is None


def coordinates(times, height, width):
    return torch.cartesian_prod(torch.tensor(times).float(), torch.arange(height).float(), torch.arange(width).float())


def packed(tokens, **arguments):
    return {"hidden_states": torch.empty(1, tokens, 1), "encoder_hidden_states": torch.empty(1, 7, 1), **arguments}


def test_flux_references_are_outside_the_grid():
    image, reference = coordinates([0], 4, 6), coordinates([1], 8, 3)
    after, before = torch.cat([image, reference]), torch.cat([reference, image])[None]
    assert geometry.flux(None, packed(48, img_ids=after)) == Geometry((1, 4, 6), 7, 24)
    assert geometry.flux(None, packed(48, img_ids=before)) == Geometry((1, 4, 6), 31, 0)
    assert geometry.flux(None, packed(24, img_ids=image.flip(0))) is None


def test_qwen_edit_references_follow_the_grid():
    arguments = packed(24 + 9, img_shapes=[[(1, 4, 6), (1, 3, 3)]])
    assert geometry.qwen_image(None, arguments) == Geometry((1, 4, 6), 7, 9)


@pytest.mark.parametrize("condition_times", [[], [0], [2], [1, 2], [0, 1, 2]])
def test_ltx_condition_frames_precede_the_grid(condition_times):
    both = coordinates([*condition_times, 0, 1, 2], 4, 6)
    arguments = packed(len(both), video_coords=both.T[None])
    assert geometry.ltx(None, arguments) == Geometry((3, 4, 6), before=24 * len(condition_times))


def ltx_vae():
    widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
    depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
    return diffusers.AutoencoderKLLTXVideo(latent_channels=8, **widths, **depths)


def test_the_ltx_condition_pipeline_keeps_its_extra_frame_exact(sparse_calls):
    pipe, kwargs = build("ltx")
    pipe = diffusers.LTXConditionPipeline(**pipe.components | {"vae": ltx_vae()})
    attach(pipe)
    run(pipe, kwargs, num_inference_steps=2, image=[Image.new("RGB", (512, 384))], frame_index=[16])
    assert [call.layouts for call in sparse_calls] == [[Layout(1920, (9, 12, 16), video_start=192)] * 2]


def test_ltx2_keyframes_follow_the_grid_when_only_coordinates_are_given():
    both = coordinates([0, 1, 2, 1], 4, 6).T[None, :, :, None].expand(1, 3, -1, 2)
    assert geometry.ltx2(None, packed(96, video_coords=both)) == Geometry((3, 4, 6), after=24)


def test_minimax_keyframes_are_outside_the_grid():
    text, keyframe, audio = torch.zeros(5, 3), coordinates([-1], 4, 6), torch.zeros(9, 3)
    positions = torch.cat([text, keyframe, audio, coordinates([0, 1, 2], 4, 6)])
    indices = torch.cat([torch.arange(5, 29), torch.arange(38, 110)])
    arguments = {"position_ids": positions, "video_indices": indices}
    assert geometry.minimax_h3(None, arguments) == Geometry((3, 4, 6), before=38)


def test_vace_without_references_is_all_video():
    pipe, kwargs = build("wan_vace")
    arguments = first_pass(pipe, kwargs | {"reference_images": None})
    assert geometry.wan_vace(pipe.transformer.config, arguments) == Geometry((5, 12, 12))


@pytest.mark.parametrize("extra_times", [[-1], [0, 1], [0, 1, 2], [0, 1, -1]])
def test_ltxs_long_video_pipeline_puts_its_extra_frames_behind_the_window(extra_times):
    both = coordinates([0, 1, 2, *extra_times], 4, 6)
    arguments = packed(len(both), video_coords=both.T[None], num_frames=1, height=1, width=1)
    assert geometry.ltx(None, arguments) == Geometry((3, 4, 6), after=24 * len(extra_times))


def test_the_ltx_long_video_pipeline_is_sparse_in_every_window(sparse_calls):
    base, kwargs = build("ltx")
    if not hasattr(diffusers, "LTXI2VLongMultiPromptPipeline"):
        pytest.skip("needs a later diffusers")
    pipe = diffusers.LTXI2VLongMultiPromptPipeline(**base.components | {"vae": ltx_vae()})
    pipe.set_progress_bar_config(disable=True)
    pipe.encode_prompt = lambda **_: (kwargs["prompt_embeds"], kwargs["prompt_attention_mask"], None, None)
    processor = attach(pipe)
    pipe(prompt="a", height=384, width=512, num_frames=129, num_inference_steps=3, output_type="latent")
    layouts = [call.layouts[0] for call in sparse_calls]
    assert [(layout.video_start, layout.tokens > layout.video_tokens) for layout in layouts] == [(0, False), (0, True)]
    assert processor.stats().sparse_calls == 2


def test_qwens_layers_are_frames_of_one_grid():
    arguments = packed(3 * 24 + 24, img_shapes=[[(1, 4, 6)] * 4])
    assert geometry.qwen_image(SimpleNamespace(use_layer3d_rope=True), arguments) == Geometry((3, 4, 6), 7, 24)
    assert geometry.qwen_image(SimpleNamespace(use_layer3d_rope=False), arguments) == Geometry((1, 4, 6), 7, 72)


def test_visualclozes_rows_are_all_image():
    alike, unlike = coordinates([1, 2], 4, 6), torch.cat([coordinates([1], 4, 6), coordinates([2], 3, 5)])
    assert geometry.flux(None, packed(48, img_ids=alike)) == Geometry((2, 4, 6), 7)
    assert geometry.flux(None, packed(39, img_ids=unlike)) == Geometry((1, 1, 39), 7)


def test_motifs_decoder_blocks_take_both_versions_of_the_video_as_frames(sparse_calls):
    pipe, kwargs = build("motif")
    arguments = first_pass(pipe, kwargs)
    model = motif_transformer(num_single_layers=2, num_decoder_layers=1)
    stats = one_pass(model, arguments, min_tokens=1000)
    assert stats.dense_reasons == {"fewer than min_tokens (1000) tokens": 2}
    assert [call.layouts for call in sparse_calls] == [[Layout(1440, (10, 12, 12))]]
    assert stats.achieved_sparsity == pytest.approx(0.5, abs=0.05)


def test_a_z_image_edit_finds_the_picture_behind_each_rows_captions_and_references(sparse_calls):
    model = build("z_image")[0].transformer
    if not hasattr(model, "patchify_and_embed_omni"):
        pytest.skip("needs a later diffusers")
    model.noise_refiner = torch.nn.ModuleList()
    reference, picture = torch.randn(4, 1, 10, 14), torch.randn(4, 1, 72, 88)
    captions = [[torch.randn(length, TEXT_DIM), torch.randn(3, TEXT_DIM)] for length in (40, 5)]
    arguments = {
        "t": torch.ones(2),
        "cap_feats": captions,
        "siglip_feats": [None] * 2,
        "image_noise_mask": [[0, 1]] * 2,
    }
    for latents in (picture, nudge("z_image", [picture], (1, 36, 44), (0, 0, 0))[0]):
        one_pass(model, arguments | {"x": [[reference, latents]] * 2})
    changed = (sparse_calls[0].value != sparse_calls[2].value).any(-1).any(1).nonzero()[:, 1].tolist()
    assert changed == [layout.video_start for layout in sparse_calls[0].layouts] == [160, 128]


def test_history_stays_exact_at_another_resolution_than_the_chunk(sparse_calls):
    pipe, kwargs = build("helios")
    arguments = first_pass(pipe, kwargs)
    one_pass(pipe.transformer, arguments | {"hidden_states": torch.randn(1, 16, 5, 48, 48)})
    assert sparse_calls[0].layouts[0] == Layout(360 + 5 * 576, (5, 24, 24), video_start=2 * 144 + 36 + 4 * 9)


@pytest.mark.parametrize("method", ["pooled", "clustered"])
@pytest.mark.parametrize("sparsity", [0.3, 0.01])
def test_chromas_mask_of_numbers_weighs_its_padding_as_stock_does(method, sparsity, sparse_calls, monkeypatch):
    pipe, kwargs = build("chroma")
    arguments = first_pass(pipe, kwargs | {"prompt_attention_mask": kwargs["prompt_attention_mask"].float()})
    # With every block kept, nothing but the padding's weight could differ from stock.
    monkeypatch.setattr(Budget, "skips_nothing", False)
    stats = one_pass(pipe.transformer, arguments, method=method, sparsity=sparsity)
    call = sparse_calls[0]
    expected, _ = stock_self_attention(pipe.transformer, arguments, call.query, monkeypatch)
    assert stats.dense_calls == 0 and call.layouts[0].padding
    exact = slice(None) if sparsity == 0.01 else slice(TEXT_LEN)
    torch.testing.assert_close(call.output[:, :, exact], expected[:, :, exact])
    true_error = float((call.output - expected)[:, :, TEXT_LEN:].norm() / expected[:, :, TEXT_LEN:].norm())
    assert stats.layer_errors[0] == pytest.approx(true_error, rel=0.2, abs=1e-5)


def test_kandinskys_own_block_mask_goes_to_its_own_attention(monkeypatch):
    pipe, kwargs = build("kandinsky5")
    arguments = first_pass(pipe, kwargs | {"height": 128, "width": 128})
    module, masks = sys.modules[type(pipe.transformer).__module__], []

    def dispatch(query, key, value, attn_mask, **_):
        masks.append(type(attn_mask).__name__)
        return query

    monkeypatch.setattr(module, "dispatch_attention_fn", dispatch)
    arguments["sparse_params"] = {"to_fractal": True, "sta_mask": torch.ones(1, 1, 5, 5, dtype=torch.bool), "P": 0.9}
    with pytest.warns(UserWarning, match="a block mask of its own"):
        assert one_pass(pipe.transformer, arguments).sparse_calls == 0
    assert masks.count("BlockMask") == 2
