"""What `block_sparse_attention` refuses. `contract.py` has what it computes."""

import pytest
import torch

from sparse_dit import block_sparse_attention

TOKENS = torch.zeros(1, 2, 256, 64)
MASK = torch.ones(1, 2, 2, 2, dtype=torch.bool)


def sabi(*row, dtype=torch.int32):
    return torch.tensor(row).expand(1, 2, 2, -1).to(dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": TOKENS[0]}, r"\[batch, heads, tokens, head_dim\]"),
        ({"key": TOKENS[:, :, :0]}, "non-empty"),
        ({"key": TOKENS.half()}, "cast all three"),
        (dict.fromkeys(("query", "key", "value"), TOKENS.double()), "cast all three"),
        ({"value": TOKENS[:, :, :100]}, "key and value must match"),
        ({"query": torch.zeros(1, 3, 256, 64)}, "3 query heads cannot share 2"),
        ({"key": TOKENS.to("meta")}, "one device"),
        ({"query": TOKENS.clone().requires_grad_()}, "no backward pass"),
        ({"blocks": MASK.float()}, "bool mask"),
        ({"blocks": MASK.to(torch.uint8)}, "bool mask"),
        ({"blocks": MASK[:, :, :1]}, r"need \[1, 2, 2, 2\]"),
        ({"blocks": sabi(0, 2)}, "names block 2"),
        ({"blocks": sabi(0, 65535)}, "padding is -1"),
        ({"blocks": sabi(0, -2)}, "names block -2"),
        ({"blocks": sabi(65535, 1, dtype=torch.uint16)}, "after its padding"),
        ({"blocks": sabi(1, 1)}, "twice"),
        ({"block_shape": (64, 128)}, "block_shape"),
        ({"block_shape": None}, "block_shape"),
        ({"scale": float("nan")}, "finite"),
        ({"backend": "flash"}, "backend"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(**{"query": TOKENS, "key": TOKENS, "value": TOKENS, "blocks": MASK, **changes})


def test_blocks_must_be_a_tensor():
    with pytest.raises(TypeError, match="pass a tensor"):
        block_sparse_attention(TOKENS, TOKENS, TOKENS, [[0]])
