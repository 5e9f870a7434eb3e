"""Huawei's attention operators on the CPU, written from their documented contracts.

Each computes real attention. What the operator rejects raises here too, and what it gets wrong without a word is wrong
here too: the dropped sabi, the unwritten empty row (NaN), the default scale. Behaviour that nobody has established
raises, so that no adapter comes to depend on it. On meta tensors they check the call and compute nothing.
"""

import functools
import math
import types
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

A2, A3, A5 = 223, 251, 260
HALF = (torch.bfloat16, torch.float16)
INT_MAX = 2147483647
FIAS, FUSION = "npu_fused_infer_attention_score", "npu_fusion_attention"
FP8_OPERATOR = "block_sparse_attention"
SPARSE_OPERATORS = {
    "npu": "npu_block_sparse_attention",
    "blitz": "blitz_sparse_attention",
    "mindie": "ada_block_sparse_attention",
}
MINDIE_SCHEMA = (
    "ada_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_mask, Tensor sparse_count_table, "
    "str input_layout='BNSD', int sparse_size=128, int num_heads=1, int num_key_value_heads=1, float scale_value=1, "
    "bool causal=True, int inner_precise=1, int pre_tokens=214748647, int next_tokens=0, "
    "int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None) -> Tensor"
)


class Recorded(NamedTuple):
    operator: str
    query_tokens: int
    key_tokens: int


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_tensors(query, key, value, heads, key_heads, layout, dtypes=HALF):
    require(layout == "BNSD", f"the tensors are BNSD, and the layout says {layout}")
    require(query.dtype == key.dtype == value.dtype and query.dtype in dtypes, f"unsupported dtype {query.dtype}")
    require(all(x.ndim == 4 and x.is_contiguous() for x in (query, key, value)), "the inputs must be contiguous")
    require(key.shape == value.shape and query.shape[::3] == key.shape[::3], "the shapes do not match")
    require((heads, key_heads) == (query.shape[1], key.shape[1]), "the head counts do not match the tensors")
    require(heads <= 256 and heads % key_heads == 0, "unsupported head counts")


def attention(query, key, value, scale, rows=None, block_shape=None, causal=False):
    """(output, lse). `rows[sample][head][row]` lists key blocks; None is every key, and [] leaves the row unwritten."""
    output = torch.full(query.shape, math.nan, device=query.device)
    lse = torch.full(query.shape[:3], 1e12, device=query.device)
    if query.is_meta:
        return output.to(query.dtype), lse
    query_size, key_size = block_shape or (512, None)
    every_key = torch.arange(key.shape[2])
    key_blocks = every_key.split(key_size or len(every_key))
    for sample in range(query.shape[0]):
        for head in range(query.shape[1]):
            keys, values = (x[sample, head * key.shape[1] // query.shape[1]].float() for x in (key, value))
            listed = rows[sample][head] if rows and head < len(rows[sample]) else []
            for row, queries in enumerate(torch.arange(query.shape[2]).split(query_size)):
                blocks = listed[row] if row < len(listed) else None
                if blocks == []:
                    continue
                seen = every_key if blocks is None else torch.cat([key_blocks[block] for block in blocks])
                logits = query[sample, head, queries].float() @ keys[seen].T * scale
                if causal and blocks[-1] == row:
                    logits[seen > queries[:, None]] = -math.inf
                output[sample, head, queries] = logits.softmax(-1) @ values[seen]
                lse[sample, head, queries] = logits.logsumexp(-1)
    return output.to(query.dtype), lse


def map_rows(function, table):
    return None if table.is_meta else [[list(map(function, head)) for head in sample] for sample in table.tolist()]


def kept_blocks(row):
    require(set(row) <= {0, 1}, "a block mask holds only 0 and 1")
    return [block for block, kept in enumerate(row) if kept]


def block_grid(query, key, block_shape):
    return (*query.shape[:2], math.ceil(query.shape[2] / block_shape[0]), math.ceil(key.shape[2] / block_shape[1]))


def dequantised(tokens, scales, block_size):
    shape = (*tokens.shape[:2], math.ceil(tokens.shape[2] / block_size), 1)
    require(scales is not None and scales.shape == shape, "each block needs a scale")
    require(scales.dtype == torch.float32 and scales.is_contiguous(), "scales must be contiguous float32")
    return tokens.float() * scales.repeat_interleave(block_size, 2)[:, :, : tokens.shape[2]]


def operator(method):
    """Record the call, and hide its inner torch operations, as a kernel's are."""

    @functools.wraps(method)
    def call(self, query, key, *args, **kwargs):
        axis = 1 if kwargs.get("input_layout") == "BSND" else 2
        self.calls.append(Recorded(method.__name__.removeprefix("old_"), query.shape[axis], key.shape[axis]))
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            return method(self, query, key, *args, **kwargs)

    return call


class Card:
    """The operators of one card, and the calls that they have had."""

    def __init__(self):
        self.soc_version, self.vector_cores = A2, 48
        self.has_newer_kernel = False
        """On an A5 it also has the float32 softmax, and key blocks in multiples of 16."""
        self.calls = []
        self.empty_rows = 0
        """How many were sent. On a card each risks a later fault."""
        self.torch_npu, self.torch_bsa = types.ModuleType("torch_npu"), types.ModuleType("torch_bsa")
        self.torch_npu.npu = types.SimpleNamespace(get_soc_version=lambda: self.soc_version)
        for name in (FIAS, FUSION, SPARSE_OPERATORS["npu"]):
            setattr(self.torch_npu, name, getattr(self, name))
        self.install_blitz(self.blitz_sparse_attention)
        self.cann_ops_transformer = types.ModuleType("cann_ops_transformer")
        self.cann_ops_transformer.block_sparse_attention = self.block_sparse_attention

    def install_blitz(self, function):
        self.torch_bsa.blitz_sparse_attention = Pybind(function)

    def operators(self):
        return [call.operator for call in self.calls]

    def _sparse(self, query, key, value, scale, rows, block_shape, causal=False):
        self.empty_rows += sum(row == [] for sample in rows or () for head in sample for row in head)
        return attention(query, key, value, scale, rows, block_shape, causal)

    @operator
    def blitz_sparse_attention(
        self, query, key, value, atten_mask=None, sabi=None, actual_seq_lengths=None, actual_seq_lengths_kv=None,
        num_heads=1, scale_value=1.0, pre_tokens=2147473647, next_tokens=0, input_layout="BSH", num_key_value_heads=0,
        sparse_mode=0, softmax_lse_flag=False, block_shape=(128, 128),
    ):  # fmt: skip
        """Takes a block_shape, and returns the output and its log-sum-exp."""
        check_tensors(query, key, value, num_heads, num_key_value_heads or num_heads, input_layout)
        batch, heads, tokens, head_dim = query.shape
        require(self.soc_version != A5, "there is no kernel for this chip")
        require(head_dim <= 512, "the head size is above 512")
        require(len(block_shape) == 2 and set(block_shape) <= {128, 256, 512, 1024}, "unsupported block_shape")
        require(atten_mask is None and sparse_mode in (0, 10), "a token mask does not combine with a sabi")
        require(query.dtype != torch.float16 or sparse_mode == 10, "fp16 overruns an array in mode 0")
        require(sabi is None or (sabi.dtype == torch.uint16 and sabi.is_contiguous()), "sabi must be contiguous uint16")

        given = [(actual_seq_lengths, tokens), (actual_seq_lengths_kv, key.shape[2])]
        require(all(lengths is None or len(lengths) == batch for lengths, _ in given), "one length for each sample")
        is_padded = any(lengths is not None and min(lengths) < full for lengths, full in given)
        takes_shortcut = (
            actual_seq_lengths is actual_seq_lengths_kv is None
            and (head_dim, key.shape[2], softmax_lse_flag) == (128, tokens, False)
            and tokens >= 8192
            and heads * math.ceil(tokens / 256) >= self.vector_cores
        )
        rows = None
        if not (sabi is None or batch > 1 or key.shape[1] != heads or is_padded or takes_shortcut):
            columns = block_grid(query, key, block_shape)[3]

            def read(row):
                blocks = row[: next((i for i, block in enumerate(row) if block >= columns), len(row))]
                require(blocks == sorted(blocks), "a sabi's rows must ascend")
                return blocks

            rows = map_rows(read, (sabi if sabi.ndim == 4 else sabi[None]).to(torch.int32))
        if head_dim >= 200 or heads * math.ceil(tokens / 128) == self.vector_cores:
            block_shape = block_shape[0] // 2, block_shape[1]
        output, lse = self._sparse(query, key, value, scale_value, rows, block_shape)
        return output, lse if softmax_lse_flag else lse.new_empty(0)

    def old_blitz_sparse_attention(self, query, key, value, *args, **kwargs):
        """Fixed blocks, and one tensor back."""
        if len(args) > 11 or {"softmax_lse_flag", "block_shape"} & set(kwargs):
            raise TypeError("blitz_sparse_attention(): incompatible function arguments")
        return self.blitz_sparse_attention(query, key, value, *args, **kwargs, block_shape=(128, 512))[0]

    @operator
    def npu_block_sparse_attention(
        self, query, key, value, block_sparse_mask, block_shape, *, q_input_layout="TND", kv_input_layout="TND",
        num_key_value_heads=1, scale_value=0.0, inner_precise=1, actual_seq_lengths=None, actual_seq_lengths_kv=None,
        softmax_lse_flag=0,
    ):  # fmt: skip
        check_tensors(query, key, value, query.shape[1], num_key_value_heads, q_input_layout)
        require(kv_input_layout == q_input_layout, "the layouts differ")
        require(query.shape[3] in (64, 128), "the head size must be 64 or 128")
        precisions, multiple = (0,) if query.dtype == torch.bfloat16 else (0, 1), 128
        if self.soc_version == A5:
            precisions, multiple = ((0, 4), 16) if self.has_newer_kernel else ((4,), 128)
        require(inner_precise in precisions, f"inner_precise {inner_precise} is not supported here")
        require(type(softmax_lse_flag) is int and softmax_lse_flag in (0, 1), "softmax_lse_flag is the int 0 or 1")
        require(block_shape[1] % multiple == 0, f"the key block must be a multiple of {multiple}")
        full = [query.shape[2]] * len(query), [key.shape[2]] * len(query)
        require((actual_seq_lengths, actual_seq_lengths_kv) in ((None, None), full), "pass both lengths or neither")
        mask = block_sparse_mask
        require(mask.dtype == torch.int8 and mask.is_contiguous(), "the mask must be contiguous int8")
        require(mask.shape == block_grid(query, key, block_shape), "the mask has the wrong shape")
        output, lse = self._sparse(query, key, value, scale_value, map_rows(kept_blocks, mask), block_shape)
        return output, (lse if softmax_lse_flag else torch.full_like(lse, math.nan))[..., None]

    @operator
    def block_sparse_attention(
        self, query, key, value, block_sparse_mask, block_shape, *, q_input_layout="TND", kv_input_layout="TND",
        num_key_value_heads=1, scale_value=1.0, inner_precise=1, return_softmax_lse=False, quant_mode=0,
        q_dequant_scale=None, k_dequant_scale=None, v_dequant_scale=None, attention_out_dtype=None,
    ):  # fmt: skip
        """Its FP8 mode alone. A card also rounds the softmax's weights, which this does not."""
        require(quant_mode == 1 and self.soc_version == A5, "only the 950 has FP8")
        check_tensors(query, key, value, query.shape[1], num_key_value_heads, q_input_layout, (torch.float8_e4m3fn,))
        require(kv_input_layout == q_input_layout and query.shape[3] in (64, 128), "unsupported layout or head size")
        require(inner_precise == 4 and attention_out_dtype in HALF, "unsupported precision")
        require(list(block_shape) in ([128, 256], [128, 512]), "the blocks must be those of the scales")
        mask = block_sparse_mask
        require(mask.dtype == torch.int8 and mask.is_contiguous(), "the mask must be contiguous int8")
        require(mask.shape == block_grid(query, key, block_shape), "the mask has the wrong shape")
        query = dequantised(query, q_dequant_scale, block_shape[0])
        key, value = (
            dequantised(key, k_dequant_scale, block_shape[1]),
            dequantised(value, v_dequant_scale, block_shape[1]),
        )
        output, lse = self._sparse(query, key, value, scale_value, map_rows(kept_blocks, mask), block_shape)
        return output.to(attention_out_dtype), lse[..., None] if return_softmax_lse else lse.new_empty(0)

    @operator
    def ada_block_sparse_attention(
        self, query, key, value, sparse_mask, sparse_count_table, input_layout="BNSD", sparse_size=128, num_heads=1,
        num_key_value_heads=1, scale_value=1.0, causal=True, inner_precise=1, pre_tokens=214748647, next_tokens=0,
        actual_seq_lengths=None, actual_seq_lengths_kv=None,
    ):  # fmt: skip
        check_tensors(query, key, value, num_heads, num_key_value_heads, input_layout)
        require(self.soc_version != A5, "there is no kernel for this chip")
        require(sparse_size == 128 and num_heads == num_key_value_heads, "not established")
        *grid, columns = block_grid(query, key, (128, 128))
        require(sparse_mask.dtype == torch.int8 and sparse_count_table.dtype == torch.int32, "wrong table dtypes")
        require(sparse_mask.is_contiguous() and sparse_count_table.is_contiguous(), "the tables must be contiguous")
        require(sparse_mask.shape == (*grid, math.ceil(columns / 32) * 32), "the mask has the wrong shape")
        require(sparse_count_table.shape == tuple(grid), "the count table has the wrong shape")
        if not query.is_meta:
            require(sparse_mask[..., :columns].sum(-1).equal(sparse_count_table.long()), "the counts do not match")
        output, _ = self._sparse(query, key, value, scale_value, map_rows(kept_blocks, sparse_mask), (128, 128), causal)
        return output

    @operator
    def npu_fused_infer_attention_score(
        self, query, key, value, *, atten_mask=None, num_heads=1, scale=1.0, pre_tokens=INT_MAX, next_tokens=INT_MAX,
        input_layout="BSH", num_key_value_heads=0, sparse_mode=0, softmax_lse_flag=False,
    ):  # fmt: skip
        if input_layout == "BSND":
            require(all(x.is_contiguous() for x in (query, key, value)), "the inputs must be contiguous")
            require(num_heads * query.shape[3] < 65_535, "too wide for BSND")
            query, key, value = (x.transpose(1, 2).contiguous() for x in (query, key, value))
        check_tensors(
            query, key, value, num_heads, num_key_value_heads or num_heads, input_layout.replace("BSND", "BNSD")
        )
        require(query.shape[3] % 16 == 0, "the head size must be a multiple of 16")
        require(atten_mask is None and sparse_mode == 0, "a tokens x tokens mask does not fit at video lengths")
        require(query.shape[3] <= 512 and num_heads <= 64 * key.shape[1], "beyond the limits of FIAS")
        output, lse = attention(query, key, value, scale)
        output = output.transpose(1, 2).contiguous() if input_layout == "BSND" else output
        return output, lse[..., None] if softmax_lse_flag else lse.new_empty(0)

    @operator
    def npu_fusion_attention(
        self, query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0,
        keep_prob=1.0, pre_tockens=INT_MAX, next_tockens=INT_MAX,
    ):  # fmt: skip
        check_tensors(query, key, value, head_num, key.shape[1], input_layout, (*HALF, torch.float32))
        require(atten_mask is None, "a tokens x tokens mask does not fit at video lengths")
        require(query.shape[3] <= 768 and keep_prob == 1, "beyond the limits of npu_fusion_attention")
        if pse is None:
            output, lse = attention(query, key, value, scale)
        else:
            require(pse.dtype == query.dtype and pse.is_contiguous(), "pse must be contiguous, in the query's dtype")
            require(pse.shape == (*query.shape[:2], 1, key.shape[2]), "pse must be [batch, heads, 1, keys]")
            require(key.shape[1] == 1, "not established")
            # The bias is added before the scale.
            logits = (query.float() @ key.float().mT + pse) * scale
            output, lse = (logits.softmax(-1) @ value.float()).to(query.dtype), logits.logsumexp(-1)
        # How the log-sum-exp is split between the maximum and the sum is the operator's own affair.
        peak = lse[..., None].repeat(1, 1, 1, 8) - 1
        return output, peak, torch.full_like(peak, math.e), lse.new_empty(0), 0, 0, 0


class Pybind:
    """Like a pybind11 function, it has a docstring and no signature to inspect."""

    def __init__(self, function):
        self.function, self.__doc__ = function, function.__doc__

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    @property
    def __signature__(self):
        raise ValueError("no signature found for builtin")
