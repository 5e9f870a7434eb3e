import itertools

import pytest
import torch

from sparse_dit.demo.scenes import random_scenes, render
from sparse_dit.demo.vocabulary import VOCABULARY


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def draw(*prompts):
    scenes = [[words.index(word) for word, words in zip(p.split(), VOCABULARY.values(), strict=True)] for p in prompts]
    return render(torch.tensor(scenes), 4, 48, 60)


def is_red(clip):
    return (clip[0] > 0.2) & (clip[1] < -0.5)


def test_any_scene_is_in_range():
    clips = render(random_scenes(64, torch.device("cpu")), 2, 24, 30)
    assert clips.shape == (64, 3, 2, 24, 30) and clips.abs().max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("motion", "rows", "columns"), [("right", 0, 1), ("left", 0, -1), ("up", -1, 0), ("down", 1, 0)]
)
def test_the_shape_goes_where_the_word_says(motion, rows, columns):
    first, *_, last = (frame.nonzero().float().mean(0) for frame in is_red(draw(f"red ball {motion} grass")[0]))
    assert ((last - first) / 10).trunc().sign().tolist() == [rows, columns]


def test_the_shapes_differ():
    masks = []
    for shape in VOCABULARY["shape"]:
        torch.manual_seed(0)
        masks.append(is_red(draw(f"red {shape} right grass")[0]))
    assert all((one ^ other).sum() > 0.08 * one.sum() for one, other in itertools.combinations(masks, 2))


@pytest.mark.parametrize("background", VOCABULARY["background"])
def test_a_texture_is_new_in_each_clip_and_lasts_from_frame_to_frame(background):
    one, other = draw(*[f"red ball right {background}"] * 2)[..., :10, :]
    assert (one[:, 0] - other[:, 0]).std() > (one[:, 0] - one[:, 1]).std()
