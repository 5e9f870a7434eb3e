"""8 bits on the Ascend 950: the FP8 mode of `cann_ops_transformer.block_sparse_attention`.

It takes E4M3 queries, keys and values, with a scale for each block. As on a GPU, keys and values first lose a centre,
and queries and keys are turned by a Hadamard matrix. Tensors are [batch, heads, tokens, head_dim].
"""

import torch
from torch import Tensor

from sparse_dit.backends.ascend.adapter import AscendBackend
from sparse_dit.backends.hadamard import hadamard
from sparse_dit.core.blocks import block_means, count_blocks, split_blocks, stretch
from sparse_dit.core.memory import head_slices, within_memory
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import repeat_heads
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import finite, for_estimates

BLOCK_SHAPE = 128, 256
"""The smallest that the operator takes in FP8. Larger blocks are cut up into these."""
FP8_MAX = 448.0


class Fp8Backend(AscendBackend):
    precision = "8bit"
    block_shape = BLOCK_SHAPE
    chips = ("A5",)
    source = "cann_ops_transformer", "block_sparse_attention"
    installation = "Install the cann_ops_transformer extension of https://gitcode.com/cann/ops-transformer"

    def __init__(self, native: AscendBackend) -> None:
        self._native, self.name, self.fused_stand_ins = native, native.name, native.fused_stand_ins

    def native(self) -> AscendBackend:
        return self._native

    def limit(self, query: Tensor, block_shape: BlockShape, causal: bool, return_lse: bool) -> str | None:
        if block_shape[1] < BLOCK_SHAPE[1]:
            return "it needs blocks of 256 keys or more, not {}x{}".format(*block_shape)
        return self._native.limit(query, block_shape, causal, return_lse)

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.shape[2] < key.shape[2]:
            # For a call's few exact rows, rounding every key again would cost more than it saves.
            return self._native.dense(query, key, value, scale)
        heads, output = query.shape[1], torch.empty_like(query)
        key, value = repeat_heads(key, heads), repeat_heads(value, heads)
        blocks = count_blocks(query.shape[2], BLOCK_SHAPE[0]), count_blocks(key.shape[2], BLOCK_SHAPE[1])

        def attend_in_chunks() -> None:
            for own in head_slices(heads, query.shape[2], query.device, Stages.attention_chunk_tokens):
                inputs = query[:, own], key[:, own], value[:, own]
                every_block = query.new_ones(*inputs[0].shape[:2], *blocks, dtype=torch.bool)
                output[:, own] = self.attend_selected(*inputs, every_block, BLOCK_SHAPE, scale, False, None)[0]

        within_memory(attend_in_chunks, query[0], key[0])
        return output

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
        (query_size, key_size), (_, heads, queries, head_dim) = BLOCK_SHAPE, query.shape
        if block_shape[1] < key_size:
            return self._native.launch(query, key, value, mask, block_shape, scale, causal, return_lse)
        mask = stretch(stretch(mask, block_shape[0] // query_size, 2), block_shape[1] // key_size)
        mask = mask[:, :, : count_blocks(queries, query_size), : count_blocks(key.shape[2], key_size)]
        wide_query, wide_key, wide_value = map(for_estimates, (query, key, value))
        turn = hadamard(head_dim, wide_query.dtype, query.device)
        key_centre, value_centre = _centre(wide_key), _centre(wide_value)
        small_query, query_scales = _to_fp8(wide_query @ turn, query_size)
        small_key, key_scales = _to_fp8((wide_key - key_centre) @ turn, key_size)
        small_value, value_scales = _to_fp8(wide_value - value_centre, key_size)
        output, lse = self.operator()(
            small_query,
            small_key,
            small_value,
            mask.to(torch.int8).contiguous(),
            list(BLOCK_SHAPE),
            q_input_layout="BNSD",
            kv_input_layout="BNSD",
            num_key_value_heads=key.shape[1],
            # The turn multiplies every product by the head size.
            scale_value=scale / head_dim,
            inner_precise=4,
            return_softmax_lse=return_lse,
            quant_mode=1,
            q_dequant_scale=query_scales,
            k_dequant_scale=key_scales,
            v_dequant_scale=value_scales,
            attention_out_dtype=query.dtype,
        )
        # Rounding can carry an output past the values.
        low, high = (repeat_heads(bound[:, :, None], heads) for bound in (value.amin(2), value.amax(2)))
        output = output.add_(repeat_heads(value_centre, heads).to(output.dtype)).clamp_(low, high)
        if not return_lse:
            return output, None
        centre_logit = wide_query.float() @ repeat_heads(key_centre, heads).float().mT
        return output, (lse + scale * centre_logit)[..., 0]


def _centre(tokens: Tensor) -> Tensor:
    """[batch, heads, 1, head_dim]: the mean, or as much of it as takes no block's mean further from zero."""
    means = block_means(tokens, BLOCK_SHAPE[1])
    low, high = (means - means.abs()).amax(2, keepdim=True), (means + means.abs()).amin(2, keepdim=True)
    return means.mean(2, keepdim=True).clamp(low, high).to(tokens.dtype)


def _to_fp8(tokens: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """The tokens, which are overwritten, in E4M3; and their float32 scales [batch, heads, blocks, 1].

    A token that is not finite has no say in its block's scale.
    """
    largest = finite(torch.linalg.vector_norm(tokens, torch.inf, dim=-1, keepdim=True).float())
    # Rounded as the tokens' type will have it, so that the operator undoes exactly this factor.
    factors = (FP8_MAX / split_blocks(largest, block_size).amax(-2).clamp(min=1e-30)).to(tokens.dtype)
    tokens *= stretch(factors, block_size, 2)[:, :, : tokens.shape[2]]
    return tokens.contiguous().to(torch.float8_e4m3fn), factors.float().reciprocal().contiguous()
