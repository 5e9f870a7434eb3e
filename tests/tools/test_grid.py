import pytest

from sparse_dit.config import SparseConfig
from sparse_dit.tools.measuring.grid import expand, labels, parse_axes


def test_every_combination_once_on_top_of_the_base():
    axes = parse_axes(["sparsity=0.5, 80%,0.8", "Block-Shape=128x512,none"])
    configs = expand(SparseConfig(dense_layers=3), axes)
    assert {config.dense_layers for config in configs} == {3}
    assert list(labels(dict.fromkeys(configs)).values()) == [
        "sparsity=0.5 block_shape=128x512",
        "sparsity=0.5 block_shape=auto",
        "sparsity=0.8 block_shape=128x512",
        "sparsity=0.8 block_shape=auto",
    ]


def test_bounds_beside_a_fixed_sparsity():
    configs = expand(SparseConfig(sparsity=0.9), parse_axes(["max-error=none,2%"]))
    assert list(labels(dict.fromkeys(configs)).values()) == [f"sparsity=0.9 max_error={e}" for e in ("none", 0.02)]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["sparsity"], "SETTING=VALUE,VALUE"),
        (["sparsity=0.5", "sparsity=0.6"], "twice"),
        (["sparsty=0.5"], "did you mean sparsity"),
        (["sparsity=50,70"], "did you mean 0.5"),
        (["block_shape=(128,512)"], "128x128,128x512"),
    ],
)
def test_mistakes(specs, message):
    with pytest.raises(ValueError, match=message):
        expand(SparseConfig(), parse_axes(specs))
