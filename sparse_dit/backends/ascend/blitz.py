"""The `blitz` back end: `torch_bsa.blitz_sparse_attention`, from CANN's ops-transformer.

The operator drops its sabi without a word, and attends to every key, unless it has one sample, a key head for each
query head, and length lists that equal the tensors' lengths. Every call here is put in that form.
"""

import functools
import inspect
import logging
from typing import Any

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.adapter import AscendBackend
from sparse_dit.core.blocks import UINT16_PADDING, count_blocks, to_sabi
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import repeat_heads
from sparse_dit.text.errors import InputError

logger = logging.getLogger("sparse_dit")

QUERY_TILE = 128
VECTOR_CORES = (40, 48, 50)
"""Of the A2 and A3 chips: two for each of 20, 24 or 25 AI cores."""
HIGH_PRECISION = 10
"""The `sparse_mode` that gives fp16 the tiling of bf16. In mode 0 its key tile overruns an array in the kernel."""


class BlitzBackend(AscendBackend):
    name = "blitz"
    block_shape = (128, 512)
    source = "torch_bsa", "blitz_sparse_attention"
    installation = (
        "It has no wheel: build and install experimental/attention/blitz_sparse_attention of "
        "https://gitcode.com/cann/ops-transformer, then its torch_interface"
    )

    def operator(self) -> Any:
        # The extension links against torch_npu's library, which has to be loaded first.
        runtime.module("torch_npu")
        return super().operator()

    @property
    def is_old_build(self) -> bool:
        """The first build has fixed blocks and no log-sum-exp."""
        operator = self.operator()
        if operator is None or "block_shape" in (operator.__doc__ or ""):
            return False
        try:
            return "block_shape" not in inspect.signature(operator).parameters
        except ValueError:
            # A pybind11 function has its signature only in its docstring.
            return True

    @property
    def has_lse(self) -> bool:  # type: ignore[override]
        return not self.is_old_build

    def limit(self, query: Tensor, block_shape: BlockShape, causal: bool, return_lse: bool) -> str | None:
        _, heads, _, head_dim = query.shape
        if head_dim >= 200:
            return f"it misreads the sabi at a head size of 200 or more, and this one is {head_dim}"
        if heads > 256:
            return f"it takes at most 256 heads, not {heads}"
        if causal:
            return "it cannot combine a causal mask with a sabi"
        if block_shape != self.block_shape and self.is_old_build:
            return "this old build takes only 128x512 blocks, not {}x{} (rebuild it for more)".format(*block_shape)
        if return_lse and self.is_old_build:
            return (
                "this old build returns no log-sum-exp (LSE), which return_lse and method='clustered' need "
                "(rebuild it from current sources)"
            )
        return None

    def launch(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        _, heads, tokens, head_dim = query.shape
        if mask.shape[3] > UINT16_PADDING:
            raise InputError(f"a uint16 sabi cannot name {mask.shape[3]} key blocks: use a larger block_shape")
        if head_dim != 128:
            _warn_untested(head_dim)
        query, mask = _avoid_split_tiles(query, mask, block_shape[0])
        operator = self.operator()
        options = {} if self.is_old_build else {"softmax_lse_flag": return_lse, "block_shape": list(block_shape)}

        outputs, lses = [], []
        for sample in range(len(query)):
            one = slice(sample, sample + 1)
            result = operator(
                query[one].contiguous(),
                repeat_heads(key[one], heads).contiguous(),
                repeat_heads(value[one], heads).contiguous(),
                sabi=_uint16_sabi(mask[one]),
                actual_seq_lengths=[query.shape[2]],
                actual_seq_lengths_kv=[key.shape[2]],
                num_heads=heads,
                num_key_value_heads=heads,
                scale_value=scale,
                input_layout="BNSD",
                sparse_mode=HIGH_PRECISION if query.dtype == torch.float16 else 0,
                **options,
            )
            output, lse = (result, None) if isinstance(result, Tensor) else result
            outputs.append(output)
            lses.append(lse)
        return _joined(outputs, tokens), _joined(lses, tokens) if return_lse else None


def _uint16_sabi(mask: Tensor) -> Tensor:
    """Ascending and of full width, as upstream tests it. The cast comes last: the card cannot compute in uint16."""
    sabi = to_sabi(mask)
    # Whether a cast of -1 wraps or saturates is not documented.
    return torch.where(sabi < 0, UINT16_PADDING, sabi).contiguous().to(torch.uint16)


def _avoid_split_tiles(query: Tensor, mask: Tensor, query_size: int) -> tuple[Tensor, Tensor]:
    """With exactly one query tile for each vector core, the operator halves its tiles and misreads the sabi's rows.

    Spare queries take the call off that count.
    """
    _, heads, tokens, _ = query.shape
    padded = tokens
    while heads * count_blocks(padded, QUERY_TILE) in VECTOR_CORES:
        padded += QUERY_TILE
    if padded == tokens:
        return query, mask
    spare_rows = mask[:, :, -1:].expand(-1, -1, count_blocks(padded, query_size) - mask.shape[2], -1)
    return torch.nn.functional.pad(query, (0, 0, 0, padded - tokens)), torch.cat([mask, spare_rows], dim=2)


def _joined(samples: list[Any], tokens: int) -> Tensor:
    return (samples[0] if len(samples) == 1 else torch.cat(samples))[:, :, :tokens]


@functools.cache
def _warn_untested(head_dim: int) -> None:
    logger.warning(
        "Blitz is tested by its authors only at a head size of 128. Check yours: sparse-dit doctor --head-dim %d",
        head_dim,
    )
