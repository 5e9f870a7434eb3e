import pytest
import torch

from sparse_dit import SparseAttnProcessor
from sparse_dit.demo.pipeline import FRAMES, HEIGHT, PATCH, WEIGHTS, WIDTH, DemoPipeline, position_channel
from sparse_dit.demo.scenes import render
from sparse_dit.demo.vocabulary import VOCABULARY, complete_prompt

SMALL = {"num_frames": 2, "height": 72, "width": 96, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def pipe():
    pipe = DemoPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(pipe, *prompts, **options):
    return pipe(*prompts, generator=torch.Generator().manual_seed(0), output_type="latent", **options).frames


def test_it_is_large_enough_to_gain_from_sparsity_and_small_enough_to_ship(pipe):
    assert FRAMES * (HEIGHT // PATCH) * (WIDTH // PATCH) >= 8000
    assert pipe.transformer.config.attention_head_dim == 128
    assert sum(path.stat().st_size for path in WEIGHTS.iterdir()) <= 13_000_000


def test_the_clip_is_nearer_to_its_prompt_than_to_any_that_differs_by_a_word(pipe):
    prompt = "a yellow star circling over water"
    wanted = complete_prompt(prompt)
    clip = run(pipe, prompt, num_inference_steps=1)

    def error(scene):
        # The mean of a few drawings, since each has its own texture and offset.
        indices = torch.tensor([[words.index(scene[slot]) for slot, words in VOCABULARY.items()]] * 4)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return (render(indices, FRAMES, HEIGHT, WIDTH).mean(0) - clip).square().mean()

    others = [wanted | {slot: word} for slot, words in VOCABULARY.items() for word in words if word != wanted[slot]]
    assert error(wanted) < min(map(error, others))


def test_the_processor_follows_its_steps_and_guidance_and_leaves_no_trace(pipe):
    stock = run(pipe, guidance_scale=2, **SMALL)
    processor = SparseAttnProcessor(sparsity=0.3, sink_frames=0, min_tokens=0)
    pipe.set_attn_processor(processor)
    sparse = run(pipe, guidance_scale=2, **SMALL)
    processor.detach()
    assert (processor.stats().sparse_calls, processor.stats().dense_calls) == (10, 14)
    assert not torch.equal(sparse, stock) and torch.equal(run(pipe, guidance_scale=2, **SMALL), stock)


def test_a_negative_prompt_replaces_the_words_that_it_names(pipe):
    _, negative = pipe.encode_prompt("a red star over sand", "blue")
    assert torch.equal(negative, pipe.encode_prompt("a blue star over sand", None)[0])
    assert not pipe.encode_prompt("a red star", "")[1].any()


def test_every_patch_has_its_own_position_code():
    patches = torch.nn.functional.pixel_unshuffle(position_channel(3, 24, 30)[0].transpose(0, 1), PATCH)
    codes = patches.permute(0, 2, 3, 1).flatten(0, 2)
    assert len(codes) == 3 * 4 * 5 and torch.pdist(codes).min() > 1


@pytest.mark.parametrize("options", [{"height": 100}, {"width": 0}, {"num_frames": 300}, {"num_inference_steps": 0}])
def test_an_impossible_size_is_refused(pipe, options):
    with pytest.raises(ValueError, match="got"):
        pipe(**options)


def test_missing_weights_are_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="reinstall sparse-dit"):
        DemoPipeline.load(tmp_path / "absent")
