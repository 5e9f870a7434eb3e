import re
from pathlib import Path

import pytest

from sparse_dit.config import SparseConfig, config_names, layer_configs, make_config, read_config

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", config_names())
def test_a_named_config_leaves_both_dense_and_sparse_steps(name):
    steps = 4 if "few_step" in name else 30
    assert 0 < len(make_config(name).sparse_steps(steps)) < steps


def test_default_is_what_no_config_gives():
    assert make_config("default") == make_config(None) == SparseConfig()


def test_the_general_configs_replace_one_another_and_keep_a_models_steps():
    general = ["default", "fast", "turbo", "faithful", "balanced", "draft"]
    for first in general:
        assert [layer_configs([first, then]) for then in general] == [make_config(then) for then in general]
    assert layer_configs(["wan22", "fast"]) == make_config("fast", dense_steps="27.5%")


def test_the_later_config_wins_only_for_what_it_sets(tmp_path):
    (tmp_path / "mine.yaml").write_text("sparsity: 0.7\nDense-Layers: [0, -1]")
    assert layer_configs(["turbo", tmp_path / "mine.yaml"]) == make_config("turbo", sparsity=0.7, dense_layers=[0, -1])
    assert layer_configs([str(tmp_path / "mine.yaml"), "turbo"]) == make_config("turbo", dense_layers=[0, -1])


@pytest.mark.parametrize("release", ["", "format_2"])
@pytest.mark.parametrize("earlier", config_names())
def test_a_file_that_an_earlier_release_saved_inherits_nothing(release, earlier):
    saved = ROOT / "tests" / "data" / "released" / release / "clip.settings.yaml"
    assert layer_configs([earlier, saved]) == SparseConfig.from_yaml(saved)


def test_a_file_that_names_an_old_format_but_few_settings_changes_only_those(tmp_path):
    (tmp_path / "mine.yaml").write_text("format_version: 1\nsparsity: 0.5")
    assert layer_configs(["turbo", tmp_path / "mine.yaml"]) == make_config("turbo", sparsity=0.5)


def test_a_name_is_spelled_as_freely_as_a_key():
    assert make_config("Few-Step") == make_config("few_step") != SparseConfig()


def test_a_file_hides_a_name_and_a_folder_does_not(tmp_path, monkeypatch):
    wan22 = make_config("wan22")
    monkeypatch.chdir(tmp_path)
    Path("fast").write_text("sparsity: 0.1")
    Path("wan22").mkdir()
    assert (make_config("fast"), make_config("wan22")) == (SparseConfig(sparsity=0.1), wan22)


def test_a_saved_file_gives_its_generation_record():
    assert (
        read_config(ROOT / "tests" / "data" / "released" / "config_format_1.yaml").generation["prompt"] == "a red ball"
    )
    assert read_config("fast").generation is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("fats", "there is no file 'fats', and no config of that name; did you mean fast?"),
        ("elsewhere/wan.yaml", "did you mean wan?"),
        ("zzz", "the names are default, fast, turbo, faithful, balanced, draft, cogvideox"),
        (Path("fast"), "there is no file 'fast'"),
    ],
)
def test_an_unknown_config_gets_the_nearest_name(source, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_config(source)


def test_a_number_is_not_a_config():
    with pytest.raises(TypeError, match=re.escape("as in sparsity=0.7")):
        make_config(0.7)


def test_the_files_of_the_checkout_are_links_to_the_named_configs():
    files = sorted((ROOT / "configs").glob("*.yaml"))
    assert [path.stem for path in files] == sorted(config_names())
    for path in files:
        assert path.resolve().parent == (ROOT / "sparse_dit" / "configs").resolve()
        assert SparseConfig.from_yaml(path) == make_config(path.stem)
