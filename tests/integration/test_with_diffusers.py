"""Living with the rest of diffusers, in either order of set-up."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch
from diffusers import hooks
from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.transformers import transformer_wan
from tiny_pipes import TEXT_DIM, WIDTH, run

from integration.harness import attach, bare_wan, build, first_pass, make_processor, needs, sparse_result

both_orders = pytest.mark.parametrize("ours_first", [False, True], ids=["ours last", "ours first"])


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 8


def lora(pipe, kwargs):
    weights = {}
    for block in range(2):
        weights[f"transformer.blocks.{block}.attn1.to_q.lora_A.weight"] = seeded(4, WIDTH)
        weights[f"transformer.blocks.{block}.attn1.to_q.lora_B.weight"] = seeded(WIDTH, 4)
    pipe.load_lora_weights(weights)


def fuse(pipe, kwargs):
    pipe.transformer.fuse_qkv_projections()


def flux_ip_adapter(pipe, kwargs):
    projection = {"proj.weight": seeded(4 * TEXT_DIM, 16), "proj.bias": seeded(4 * TEXT_DIM)}
    projection |= {"norm.weight": torch.ones(TEXT_DIM), "norm.bias": torch.zeros(TEXT_DIM)}
    adapter = {f"0.to_{kind}_ip.weight": seeded(WIDTH, TEXT_DIM) for kind in "kv"}
    adapter |= {f"0.to_{kind}_ip.bias": seeded(WIDTH) for kind in "kv"}
    pipe.transformer._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": adapter}])
    pipe.set_ip_adapter_scale(0.6)
    kwargs["ip_adapter_image_embeds"] = kwargs["negative_ip_adapter_image_embeds"] = [seeded(1, 1, 16)]


def model_offload(pipe, kwargs):
    pipe.enable_model_cpu_offload(device="cpu")


def group_offload(pipe, kwargs):
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def layerwise_casting(pipe, kwargs):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def math_backend(pipe, kwargs):
    pipe.transformer.set_attention_backend("_native_math")


def first_block_cache(pipe, kwargs):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e-6))


def attention_broadcast(pipe, kwargs):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    )
    pipe.transformer.enable_cache(config)


def faster_cache(pipe, kwargs):
    config = diffusers.FasterCacheConfig(
        spatial_attention_timestep_skip_range=(-1, 0),
        unconditional_batch_skip_range=2,
        unconditional_batch_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
        attention_weight_callback=lambda _: 0.5,
        tensor_format="BFCHW",
    )
    pipe.transformer.enable_cache(config)


def taylor_seer(pipe, kwargs):
    pipe.transformer.enable_cache(diffusers.TaylorSeerCacheConfig(cache_interval=2, disable_cache_before_step=2))


def mag_cache(pipe, kwargs):
    pipe.transformer.enable_cache(
        diffusers.MagCacheConfig(mag_ratios=[1.0] * 3, num_inference_steps=3, max_skip_steps=1)
    )


@pytest.mark.parametrize(
    ("name", "set_up"),
    [
        ("wan_t2v", lora),
        ("wan_t2v", fuse),
        ("cogvideox", fuse),
        ("flux", flux_ip_adapter),
        ("hunyuan_video", model_offload),
        pytest.param("hunyuan_video", group_offload, marks=needs(0, 37)),
        ("hunyuan_video", layerwise_casting),
        ("flux", math_backend),
        ("flux", first_block_cache),
        ("cogvideox", attention_broadcast),
        ("cogvideox", faster_cache),
        pytest.param("flux", taylor_seer, marks=needs(0, 36)),
        pytest.param("flux", mag_cache, marks=needs(0, 37)),
    ],
)
def test_either_order_gives_one_sparse_result_and_detach_keeps_the_other_tool(name, set_up):
    results = {}
    for order in ("stock", "ours first", "ours last"):
        pipe, kwargs = build(name)
        kwargs["num_inference_steps"] = 3
        processor = make_processor(dense_layers=0)
        if order == "ours first":
            pipe.set_attn_processor(processor)
        set_up(pipe, kwargs)
        if order == "ours last":
            pipe.set_attn_processor(processor)
        results[order] = run(pipe, kwargs)
        assert order == "stock" or processor.stats().sparse_calls > 0
        assert set(processor.stats().dense_reasons) <= {"dense step"}
        if order == "ours first":
            processor.detach()
            assert torch.equal(run(pipe, kwargs), results["stock"])
    assert torch.equal(results["ours first"], results["ours last"])
    assert not torch.equal(results["ours first"], results["stock"])


def test_steps_that_a_cache_skips_do_not_shift_the_dense_ones():
    pipe, kwargs = build("cogvideox")
    attention_broadcast(pipe, kwargs)
    processor = attach(pipe, dense_steps=2, dense_layers=0)
    run(pipe, kwargs)
    assert (processor.stats().dense_reasons, processor.stats().sparse_calls) == ({"dense step": 2}, 2)


def test_sd3s_ip_adapter_processor_is_sparse_only_in_its_self_attention():
    pipe, kwargs = build("sd3")
    arguments, attn = first_pass(pipe, kwargs), pipe.transformer.transformer_blocks[1].attn
    adapter = attention_processor.SD3IPAdapterJointAttnProcessor2_0(WIDTH, 16, attn.inner_dim // attn.heads, 8)
    attn.set_processor(adapter)
    extra = {"ip_hidden_states": seeded(2, 4, 16), "temb": seeded(2, 8)}
    attn.register_forward_pre_hook(lambda _, args, named: (args, named | extra), with_kwargs=True)
    processor = attach(pipe, dense_steps=0)
    with torch.no_grad():
        adapted = pipe.transformer(**arguments)[0]
        adapter.scale = 0
        assert not torch.equal(pipe.transformer(**arguments)[0], adapted)
    assert (processor.stats().sparse_calls, processor.stats().dense_reasons) == (2, {"dense layer": 4})


def test_an_ip_adapter_keeps_its_weights_and_can_be_unloaded():
    pipe, kwargs = build("flux")
    flux_ip_adapter(pipe, dict(kwargs))
    keys = list(pipe.transformer.state_dict())
    attach(pipe)
    assert list(pipe.transformer.state_dict()) == keys
    pipe.unload_ip_adapter()
    assert torch.equal(run(pipe, kwargs), sparse_result("flux")[0])


def test_unfusing_after_detach_brings_back_stock_processors():
    pipe, kwargs = build("cogvideox")
    classes = [type(processor) for processor in pipe.transformer.attn_processors.values()]
    processor = attach(pipe)
    fuse(pipe, kwargs)
    processor.detach()
    pipe.transformer.unfuse_qkv_projections()
    assert [type(processor) for processor in pipe.transformer.attn_processors.values()] == classes


@both_orders
def test_dense_calls_go_to_a_back_end_that_never_calls_sdpa(ours_first, monkeypatch):
    seen = []

    def by_hand(query, key, value, **options):
        seen.append(key.shape[1])
        return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", query, key).div(8).softmax(-1), value)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, by_hand)
    pipe, kwargs = build("wan_t2v")
    processor = make_processor()
    steps = [lambda: pipe.set_attn_processor(processor), lambda: math_backend(pipe, kwargs)]
    for step in steps if ours_first else reversed(steps):
        step()
    run(pipe, kwargs, num_inference_steps=2)
    assert (seen.count(720), processor.stats().dense_calls, processor.stats().sparse_calls) == (6, 6, 2)


def test_a_users_subclass_of_the_processor_composes():
    class Doubled(transformer_wan.WanAttnProcessor):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, rotary_emb=None):
            return 2 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)

    model, call = bare_wan()
    processor = make_processor(dense_steps=0)
    processor.attach(model)
    plain = call()
    model.blocks[1].attn1.set_processor(Doubled())
    assert not torch.equal(call(), plain)
    assert processor.stats().sparse_calls == 2
    processor.detach()
    assert type(model.blocks[1].attn1.processor) is Doubled


@needs(0, 38)
def test_attention_computed_outside_the_processor_is_reported():
    from diffusers.models.transformers import transformer_flux2

    pipe, kwargs = build("flux2")
    arguments = first_pass(pipe, kwargs) | {"kv_cache_mode": "extract", "num_ref_tokens": 24}
    pipe.transformer.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    pipe.transformer.single_transformer_blocks[0].attn.set_processor(
        transformer_flux2.Flux2KVParallelSelfAttnProcessor()
    )
    processor = attach(pipe, dense_steps=0)
    with torch.no_grad(), pytest.warns(UserWarning, match="no plain self-attention call"):
        pipe.transformer(**arguments)
    assert (processor.stats().sparse_calls, processor.stats().dense_calls) == (0, 2)


@needs(0, 36)
def test_perturbed_attention_still_skips_the_scores():
    pipe, kwargs = build("qwen_image")
    config = hooks.LayerSkipConfig([1], "transformer_blocks", False, skip_attention_scores=True, skip_ff=False)
    processor = attach(pipe)
    hooks.apply_layer_skip(pipe.transformer, config)
    skipped = run(pipe, kwargs, num_inference_steps=2)
    processor.detach()
    assert torch.equal(run(pipe, kwargs, num_inference_steps=2), skipped)


@needs(0, 38)
def test_ltx2s_perturbed_layer_is_not_taken_for_a_missed_call():
    from diffusers.models.transformers.transformer_ltx2 import LTX2PerturbedAttnProcessor

    pipe, kwargs = build("ltx2")
    block = pipe.transformer.transformer_blocks[1]
    block.perturbed_attn = True
    for attn in (block.attn1, block.audio_attn1):
        attn.set_processor(LTX2PerturbedAttnProcessor())
    processor = attach(pipe, dense_steps=0)
    run(pipe, kwargs, num_inference_steps=2, height=256, width=256)
    assert (processor.stats().sparse_calls, processor.stats().dense_reasons) == (4, {"dense layer": 6})


def test_a_peft_wrapper_is_looked_through():
    model, call = bare_wan()
    wrapper = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    processor = make_processor(dense_steps=0)
    processor.attach(wrapper)
    assert torch.equal(call(transformer=wrapper), call())
    assert processor.stats().sparse_calls == 2


def test_a_checkpointed_block_is_dense_even_where_attention_itself_is_frozen():
    pipe, kwargs = build("wan_t2v")
    model, arguments = pipe.transformer.requires_grad_(False), first_pass(pipe, kwargs)
    weight = model.blocks[1].ffn.net[2].weight.requires_grad_()
    model.enable_gradient_checkpointing()
    (stock,) = torch.autograd.grad(model(**arguments)[0].square().sum(), weight)
    attach(pipe, dense_steps=0)
    with pytest.warns(UserWarning, match="runs dense"):
        assert torch.equal(torch.autograd.grad(model(**arguments)[0].square().sum(), weight)[0], stock)


def test_autocast_reaches_the_sparse_call(sparse_calls):
    model, call = bare_wan()
    with torch.autocast("cpu", torch.bfloat16):
        stock = call()
        processor = make_processor(dense_steps=1)
        processor.attach(model)
        processor.set_step(0, 2)
        assert torch.equal(call(), stock)
        processor.set_step(1, 2)
        assert call().dtype == stock.dtype
    assert [(call.query.dtype, call.value.dtype) for call in sparse_calls] == [(torch.bfloat16, torch.bfloat16)]


def test_inference_mode():
    pipe, kwargs = build("hunyuan_video")
    with torch.inference_mode():
        attach(pipe)
        latents = run(pipe, kwargs)
    assert torch.equal(latents, sparse_result("hunyuan_video")[0])


def test_a_call_that_needs_gradients_is_dense_with_stock_gradients():
    pipe, kwargs = build("wan_t2v")
    arguments, weight = first_pass(pipe, kwargs), pipe.transformer.blocks[1].attn1.to_k.weight
    (stock,) = torch.autograd.grad(pipe.transformer(**arguments)[0].sum(), weight)
    processor = attach(pipe, dense_steps=0, dense_layers=0)
    with pytest.warns(UserWarning, match="no_grad"):
        assert torch.equal(torch.autograd.grad(pipe.transformer(**arguments)[0].sum(), weight)[0], stock)
    assert processor.stats().dense_reasons == {"the call needs gradients": 2}


@both_orders
def test_a_from_pipe_sibling_is_sparse_too(ours_first):
    pipe, kwargs = build("wan_t2v")
    processor = make_processor()
    if ours_first:
        pipe.set_attn_processor(processor)
    sibling = diffusers.WanPipeline.from_pipe(pipe)
    sibling.set_progress_bar_config(disable=True)
    if not ours_first:
        pipe.set_attn_processor(processor)
    expected, stats = sparse_result("wan_t2v")
    for each in (sibling, pipe, sibling):
        assert torch.equal(run(each, kwargs), expected)
        assert processor.stats() == stats


def test_save_pretrained_writes_the_stock_pipeline(tmp_path):
    def saved(folder):
        pipe.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    pipe, _ = build("hunyuan_video")
    stock = saved(tmp_path / "stock")
    attach(pipe)
    assert saved(tmp_path / "sparse") == stock


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_sparse_on_its_own(duplicate):
    pipe, kwargs = build("flux")
    stock = run(pipe, kwargs)
    processor = attach(pipe)
    expected = run(pipe, kwargs)
    stats, twin = processor.stats(), duplicate(pipe)
    processor.detach()
    assert torch.equal(run(twin, kwargs), expected)
    run(twin, kwargs, num_inference_steps=2)
    assert processor.stats() == stats
    attach(twin).detach()
    assert torch.equal(run(twin, kwargs), stock)
    assert "progress_bar" not in vars(twin)
