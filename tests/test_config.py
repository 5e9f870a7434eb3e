import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_dit.config import BACKENDS, BLOCK_SIZES, METHODS, PRECISIONS, SparseConfig

ROOT = Path(__file__).parents[1]
NAMES = [setting.name for setting in dataclasses.fields(SparseConfig)]
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return SparseConfig.from_yaml(tmp_path / "config.yaml")

    return load


def test_defaults():
    defaults = [0.7, None, None, "20%", 0, 1, 1, 0, False, None, None, "auto", "layer", 0, "native", 0, 6, None]
    assert list(SparseConfig().to_dict().values()) == defaults


def test_an_explicit_method_differs_from_the_default():
    assert SparseConfig(method="clustered") != SparseConfig()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_error": 0}, "above 0"),
        ({"max_error": 3}, "did you mean 0.03"),
        ({"max_error": 0.03, "method": "pooled"}, "needs method='clustered'"),
    ],
)
def test_a_bound_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        SparseConfig(**settings)


def test_importing_needs_no_torch():
    code = "import sys, sparse_dit.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        ("sparsity", ["80%", "80 %", "8e-1", ".8", " 0.80 ", np.float32(0.8)], 0.8),
        ("method", ["Pooled", " POOLED"], "pooled"),
        ("top_p", ["None", "null", ""], None),
        ("top_p", [1, "100%"], 1.0),
        ("max_error", [0.03, "3%", "3e-2"], 0.03),
        ("max_error", ["none", ""], None),
        ("dense_steps", [0.25, "25%", "0.25", "25.0 %"], "25%"),
        ("dense_steps", [4, "4", 4.0, np.int64(4)], 4),
        ("dense_last_steps", ["0%", 0.0], 0),
        ("dense_frame_rows", [True, "Yes", "on", 1], True),
        ("block_shape", ["128x512", "128 X 512", "128\u00d7512", "(128, 512)", [128, 512], ("128", "512")], (128, 512)),
        ("block_shape", [256, "256"], (256, 256)),
        ("min_tokens", ["16,384", "16_384", "16 384", "1.6384e4"], 16384),
        ("dense_layers", [3, "3", 3.0, " 3 "], 3),
        ("dense_layers", [[], "[]", 0], 0),
        ("dense_layers", [[3], "[3]", "3-3", "3,", np.array([3]).tolist()], (3,)),
        ("dense_layers", [[0, -1], (-1, 0), {0, -1}, "0,-1", "[0, -1]", "0 -1", ["0", "-1"]], (0, -1)),
        ("dense_layers", ["0-2,38", "0, 1, 2, 38", "38; 0 - 2", "0\u20132, 38", ["0-2", 38, 1]], (0, 1, 2, 38)),
        ("dense_layers", ["-2--1", range(-2, 0)], (-2, -1)),
        ("budget", ["Row"], "row"),
        ("early_sparsity", ["50%", 0.5], 0.5),
        ("precision", ["8bit", "8-bit", "8 Bits", 8], "8bit"),
    ],
)
def test_spellings_are_normalised(key, spellings, expected):
    for spelling in spellings:
        value = getattr(SparseConfig(**{key: spelling}), key)
        assert (value, type(value)) == (expected, type(expected)), spelling


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_as_people_write_it(load, encoding):
    text = "---\r\n# é\r\nSparsity:\t80%\r\nblock-shape: 128x512\r\nmethod: Pooled \r\ndense steps: 010\r\n---\r\n"
    assert load(text, encoding) == SparseConfig(sparsity=0.8, block_shape=(128, 512), method="pooled", dense_steps=10)


def test_a_file_of_comments_gives_the_defaults(load):
    assert load("# nothing yet\n") == SparseConfig()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sparsity: 70", "sparsity must be at least 0 and below 1, got 70; did you mean 0.7?"),
        ("sparsity: 0,7", "did you mean 0.7?"),
        ("sparsity: 1", "below 1"),
        ("sparsity: 0.99999999999999999999", "below 1"),
        ("sparsity: -0.1", "at least 0"),
        ("sparsity: .nan", "sparsity must be a number"),
        ("sparsity: false", "sparsity must be a number"),
        ("sparsity:", "sparsity must be a number"),
        ("top_p: 0", "top_p must be above 0"),
        ("top_p: 90", "did you mean 0.9?"),
        ("dense_steps: 1.0", "write 1 for one step or 100% for all"),
        ("dense_steps: 2.5", "dense_steps must be a whole number of steps"),
        ("dense_steps: 200%", "dense_steps must be"),
        ("dense_steps: 1:30", "dense_steps must be"),
        ("dense_layers: yes", "dense_layers must be a whole number"),
        ("dense_layers: 100%", "dense_layers must be a whole number"),
        ("dense_layers: -1", "such as [0, -1] or 0-3,38; got -1"),
        ("dense_layers:", "dense_layers must be a whole number"),
        ("dense_layers: [0, 1.5]", "or a list of layers"),
        ("dense_layers: [true]", "or a list of layers"),
        ("dense_layers: [[0, 3]]", "or a list of layers"),
        ("dense_layers: 0-99999999999", "or a list of layers"),
        ("dense_layers: 3-0", "the range 3-0 must rise"),
        ("dense_layers: 30--1", "both ends counted alike"),
        ("budget: rows", "did you mean row?"),
        ("early_sparsity: 50", "did you mean 0.5?"),
        ("precision: fp8", "precision must be one of native, 8bit"),
        ('precision: "\\UFFFFFFFF"', "not plain YAML"),
        ("min_tokens: 16.000", "write 16 or 16000"),
        ("dense_frame_rows: 2", "true or false"),
        ("block_shape: 64x128", "each one of 128, 256, 512, 1024"),
        ("backend: tritn", "did you mean triton?"),
        ("sparsety: 0.5", "unknown setting 'sparsety'; did you mean sparsity?"),
        ("zzz: 1", "the settings are sparsity, method"),
        ("sparsity: 0.5\nsparsity: 0.6", "line 2: sparsity is already set on line 1"),
        ("block_shape: 128\nblock-shape: 256", "block_shape is already set"),
        ("", "is empty"),
        ("sparsity = 0.5", "such as `sparsity: 0.7`"),
        ("sparsity: 0.5\n  method: pooled", "line 2"),
        ("sparsity: 0.5\n---\nsparsity: 0.6", "2 YAML documents"),
        ("generation:\n  seed: 1\n  sparsity: 0.5", "sparsity has no effect under generation"),
        ("format_version: 4\nnew_setting: 1", "upgrade sparse-dit"),
        ("sparsity: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        pytest.param("sparsity: " + "[" * 600, "write one `key: value` on each line", id="deep"),
        pytest.param("#" * (2**20 + 1), "larger than the limit", id="large"),
    ],
)
def test_mistakes_get_one_line_with_the_fix(load, text, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        load(text)
    assert "config.yaml" in str(error.value)
    assert "\n" not in str(error.value)


NESTED_ALIASES = "[&a0 [1], " + ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)) + "]"
ENDLESS = {
    "nested aliases": f"generation:\n  device: {NESTED_ALIASES}",
    "an alias inside itself": "generation:\n  device: &a [*a]",
    "aliases of a long text": f"generation:\n  device: [&a {'x' * 100_000}{', *a' * 5000}]",
    "a long list": f"dense_layers: [{'1,' * 400_000}]",
    "many documents": "---\n" * 200_000,
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_a_file_that_stands_for_endless_data_is_refused(load, kind):
    with pytest.raises(ValueError, match="more than 10,000 values"):
        load(ENDLESS[kind])


def test_a_plain_alias_works(load):
    assert load("dense_steps: &n 2\ndense_last_steps: *n") == SparseConfig(dense_steps=2, dense_last_steps=2)


@pytest.mark.parametrize("key", NAMES)
def test_a_long_value_is_refused_by_name_in_a_short_line(key):
    for value in ("1" * 300_000 + "x", "1" + ",000" * 20_000 + "0", "1" + " " * 300_000 + "?"):
        with pytest.raises(ValueError, match=key) as error:
            SparseConfig(**{key: value})
        assert len(str(error.value)) < 200


@quick
@given(st.sampled_from(NAMES), st.none() | st.booleans() | st.floats() | st.text() | st.lists(st.integers()))
def test_any_value_is_either_kept_stably_or_refused_by_name(key, value):
    try:
        config = SparseConfig(**{key: value})
    except ValueError as error:
        assert key in str(error)
    else:
        assert config.replace() == config


@quick
@given(
    st.builds(
        SparseConfig,
        sparsity=st.floats(0, 1, exclude_max=True),
        method=st.sampled_from([None, *METHODS]),
        top_p=st.none() | st.floats(0.01, 1),
        dense_steps=st.integers(0, 99) | st.floats(0.001, 0.999),
        dense_frame_rows=st.booleans(),
        block_shape=st.none() | st.tuples(st.sampled_from(BLOCK_SIZES), st.sampled_from(BLOCK_SIZES)),
        backend=st.sampled_from(BACKENDS),
        dense_layers=st.integers(0, 99) | st.lists(st.integers(-99, 99)),
        early_sparsity=st.floats(0, 1, exclude_max=True),
        precision=st.sampled_from(PRECISIONS),
    )
)
def test_round_trips(tmp_path_factory, config):
    path = tmp_path_factory.mktemp("config") / "new" / "saved.yaml"
    config.to_yaml(path, generation={"prompt": "a: 'b'\n# c", "seed": 3})
    assert path.read_text().startswith("format_version: 3\n")
    assert SparseConfig.from_yaml(path) == config
    assert SparseConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_a_file_in_format_1_opens():
    assert SparseConfig.from_yaml(ROOT / "tests" / "data" / "released" / "config_format_1.yaml") == SparseConfig(
        0.8, "pooled", 0.95, "25%", 1, 2, 1, 1, True, (128, 512), 4096, "torch"
    )


def test_replace_checks_names_and_values():
    assert SparseConfig(dense_layers=3).replace(sparsity="50%") == SparseConfig(sparsity=0.5, dense_layers=3)
    with pytest.raises(ValueError, match="did you mean dense_steps"):
        SparseConfig().replace(dense_step=2)


def dense_steps(total, **settings):
    config = SparseConfig(**settings)
    return [index for index in range(total) if config.is_dense_step(index, total)]


def test_shares_round_up_without_float_error():
    for percent in range(1, 100):
        for total in (4, 50, 100):
            assert len(dense_steps(total, dense_steps=percent / 100)) == -(-percent * total // 100)
    assert len(dense_steps(10, dense_steps=0.1 + 0.2)) == 3


def test_dense_steps_at_both_ends():
    assert dense_steps(8, dense_steps=2, dense_last_steps="10%") == [0, 1, 7]
    assert dense_steps(3, dense_steps=9) == [0, 1, 2]
    assert dense_steps(3, dense_steps=0) == []


@pytest.mark.parametrize(("value", "dense"), [(0, []), (2, [0, 1]), ([2], [2]), ("0,-1", [0, 5]), ("1-3", [1, 2, 3])])
def test_dense_layers(value, dense):
    config = SparseConfig(dense_layers=value)
    config.check_dense_layers(6)
    assert [layer for layer in range(6) if config.is_dense_layer(layer, 6)] == dense


@pytest.mark.parametrize("layer", [6, -7])
def test_a_listed_layer_must_exist(layer):
    with pytest.raises(ValueError, match=f"lists layer {layer}, and this transformer has layers 0 to 5"):
        SparseConfig(dense_layers=[0, layer]).check_dense_layers(6)


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in NAMES if f"| `{name}` |" not in manual] == []
