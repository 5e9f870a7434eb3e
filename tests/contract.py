"""What `block_sparse_attention` promises. Every back end runs this suite, by a subclass of `Contract`."""

import itertools
import math

import pytest
import torch

from sparse_dit import block_sparse_attention

BLOCK_SHAPES = list(itertools.product((128, 256, 512, 1024), repeat=2))
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def masked_attention(query, key, value, mask, block_shape=(128, 128), scale=None, causal=False):
    """Float32 attention under a full token mask, sharing no code with the product. Returns (output, lse)."""
    query, key, value = (x.float().cpu() for x in (query, key, value))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    allowed = mask.cpu().repeat_interleave(block_shape[0], 2).repeat_interleave(block_shape[1], 3)
    allowed = allowed[:, :, : query.shape[2], : key.shape[2]]
    if causal:
        allowed = allowed.tril()
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    logits = logits.masked_fill(~allowed, -math.inf)
    return logits.softmax(-1).nan_to_num() @ value, logits.logsumexp(-1)


def assert_matches(actual, expected):
    """The bf16 bounds are the product's promise; fp16 has 3 more bits, and fp32 is held to 1e-4."""
    tighter = {torch.bfloat16: 1, torch.float16: 2**-3, torch.float32: 2**-7}[actual.dtype]
    assert actual.shape == expected.shape
    error = (actual.float().cpu() - expected).abs()
    assert (error <= tighter * 2**-6 * expected.abs().clamp(min=1)).all(), error.max()
    assert error.mean() <= tighter * 2**-7
    assert error.norm() <= tighter * 1e-2 * expected.norm()


def random_mask(batch, heads, query_tokens, key_tokens, block_shape=(128, 128), seed=0):
    """Rows of different widths, none of them empty."""
    shape = (batch, heads, math.ceil(query_tokens / block_shape[0]), math.ceil(key_tokens / block_shape[1]))
    draw = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return (draw < 0.4) | (draw == draw.amin(-1, keepdim=True))


def sabi_of(mask, dtype=torch.int32, descending=False):
    rows = [sorted(row.nonzero().flatten().tolist(), reverse=descending) for row in mask.flatten(0, 2)]
    width = max(map(len, rows))
    padding = 65535 if dtype == torch.uint16 else -1
    return torch.tensor([row + [padding] * (width - len(row)) for row in rows]).view(*mask.shape[:3], width).to(dtype)


class Contract:
    backend: str
    device = "cpu"
    dtype = torch.bfloat16
    precision = "native"
    lse_tolerance = 2e-3

    def assert_matches(self, actual, expected):
        assert_matches(actual, expected)

    def refusal(self, dtype, head_dim, block_shape, causal, return_lse):
        """A pattern of the error that this back end must raise for such a call, or None if it must serve it."""
        return None

    def inputs(self, batch=1, heads=2, query_tokens=384, key_tokens=None, head_dim=128, key_heads=None, dtype=None):
        generator = torch.Generator().manual_seed(0)
        key_shape = (batch, key_heads or heads, key_tokens or query_tokens, head_dim)
        shapes = (batch, heads, query_tokens, head_dim), key_shape, key_shape
        return [torch.randn(shape, generator=generator).to(self.device, dtype or self.dtype) for shape in shapes]

    def check(self, query, key, value, mask=None, blocks=None, block_shape=(128, 128), **options):
        """Compare with masked attention, with and without the log-sum-exp, or see the refusal."""
        if mask is None:
            mask = random_mask(*query.shape[:3], key.shape[2], block_shape)
        arguments = query, key, value, (mask if blocks is None else blocks).to(self.device), block_shape
        expected, expected_lse = masked_attention(query, key, value, mask, block_shape, **options)
        for return_lse in (False, True):
            refusal = self.refusal(query.dtype, query.shape[-1], block_shape, options.get("causal", False), return_lse)
            if refusal:
                with pytest.raises(ValueError, match=refusal):
                    block_sparse_attention(
                        *arguments, return_lse=return_lse, backend=self.backend, precision=self.precision, **options
                    )
                continue
            output = block_sparse_attention(
                *arguments, return_lse=return_lse, backend=self.backend, precision=self.precision, **options
            )
            if return_lse:
                output, lse = output
                torch.testing.assert_close(lse.cpu(), expected_lse, atol=self.lse_tolerance, rtol=1e-4)
            assert (output.dtype, output.device) == (query.dtype, query.device)
            self.assert_matches(output, expected)
            assert (output.cpu()[expected_lse.isinf()] == 0).all()

    @pytest.mark.parametrize("block_shape", BLOCK_SHAPES, ids=str)
    def test_every_block_shape_on_ragged_unequal_lengths(self, block_shape):
        lengths = {"query_tokens": block_shape[0] + 77, "key_tokens": 2 * block_shape[1] + 45}
        mask = torch.tensor([[[[True, False, True], [False, True, False]]]])
        self.check(*self.inputs(heads=1, **lengths), mask, block_shape=block_shape)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("head_dim", [64, 128])
    def test_dtypes_and_head_sizes(self, dtype, head_dim):
        self.check(*self.inputs(query_tokens=300, key_tokens=700, head_dim=head_dim, dtype=dtype))

    def test_an_unusual_head_size(self):
        self.check(*self.inputs(head_dim=80))

    @pytest.mark.parametrize(("query_tokens", "key_tokens"), [(1, 1), (1, 257), (129, 129), (257, 60), (256, 512)])
    def test_awkward_lengths(self, query_tokens, key_tokens):
        self.check(*self.inputs(query_tokens=query_tokens, key_tokens=key_tokens))

    def test_a_row_that_keeps_only_a_block_of_one_token(self):
        self.check(*self.inputs(heads=1, query_tokens=128, key_tokens=257), torch.tensor([[[[False, False, True]]]]))

    def test_each_sample_and_head_has_its_own_blocks(self):
        self.check(*self.inputs(batch=3, query_tokens=200, key_tokens=500))

    @pytest.mark.parametrize("key_heads", [1, 2])
    def test_grouped_query_heads(self, key_heads):
        self.check(*self.inputs(batch=2, heads=4, key_heads=key_heads, query_tokens=130, key_tokens=384))

    def test_views_of_a_fused_projection(self):
        fused = torch.stack(self.inputs(batch=2, query_tokens=260), dim=1).permute(0, 3, 1, 2, 4).contiguous()
        self.check(*fused.permute(2, 0, 3, 1, 4))

    def test_strided_channels_and_unaligned_storage(self):
        query, key, value = self.inputs(head_dim=256, query_tokens=260)
        self.check(query[..., ::2], key[..., 1:129], value[..., :128].mT.contiguous().mT)

    def test_keys_expanded_over_the_batch(self):
        query, key, value = self.inputs(batch=2, query_tokens=260)
        self.check(query, key[:1].expand_as(key), value[:1].expand_as(value))

    def test_memory_beyond_the_inputs_is_never_used(self):
        padded = self.inputs()
        for tensor in padded:
            tensor[:, :, 300:] = math.nan
        self.check(*(tensor[:, :, :300] for tensor in padded), torch.ones(1, 2, 3, 3, dtype=torch.bool))

    def test_skipped_blocks_leave_no_trace(self):
        query, key, value = self.inputs(heads=1, query_tokens=256)
        key[:, :, 128:], value[:, :, 128:] = 100, 1e4
        self.check(query, key, value, torch.tensor([[[[True, False], [True, False]]]]))

    @pytest.mark.parametrize("block_shape", [(128, 128), (256, 128), (128, 512)], ids=str)
    @pytest.mark.parametrize(("query_tokens", "key_tokens"), [(600, 600), (300, 650), (650, 300)])
    def test_causal(self, block_shape, query_tokens, key_tokens):
        self.check(*self.inputs(query_tokens=query_tokens, key_tokens=key_tokens), block_shape=block_shape, causal=True)

    def test_causal_queries_before_their_rows_only_block_see_nothing(self):
        mask = torch.tensor([[[[False, True, False], [False, False, True]]]])
        self.check(*self.inputs(heads=1), mask, block_shape=(256, 128), causal=True)

    def test_empty_and_full_rows(self):
        mask = random_mask(1, 2, 384, 384)
        mask[0, 0, 1], mask[0, 1, 2], mask[0, 1, 0] = False, False, True
        self.check(*self.inputs(), mask)

    def test_nothing_kept_at_all(self):
        mask = torch.zeros(1, 2, 3, 3, dtype=torch.bool)
        self.check(*self.inputs(), mask)
        self.check(*self.inputs(), mask, sabi_of(mask))

    @pytest.mark.parametrize("dtype", [torch.uint16, torch.int16, torch.int32, torch.int64], ids=str)
    def test_a_sabi_of_any_type_and_order(self, dtype):
        mask = random_mask(1, 2, 256, 640)
        self.check(*self.inputs(query_tokens=256, key_tokens=640), mask, sabi_of(mask, dtype, descending=True))

    def test_one_selection_for_all_samples_and_heads(self):
        mask = random_mask(1, 1, 256, 256)
        self.check(*self.inputs(batch=2, query_tokens=256), mask.expand(2, 2, 2, 2), mask)

    @pytest.mark.parametrize("scale", [0.02, 0.0, -0.1])
    def test_scale(self, scale):
        self.check(*self.inputs(query_tokens=200, key_tokens=300), scale=scale)

    def test_large_logits(self):
        query, key, value = self.inputs()
        self.check(query * 4, key * 4, value)

    def test_autocast_casts_as_sdpa_does(self):
        query, key, value = self.inputs(dtype=torch.float32)
        mask = random_mask(1, 2, 384, 384).to(self.device)
        with torch.autocast(self.device, torch.bfloat16):
            output = block_sparse_attention(query, key, value.bfloat16(), mask, backend=self.backend)
        assert output.dtype == torch.bfloat16
        assert_matches(output, masked_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), mask)[0])

    def test_inputs_are_left_as_they_were(self):
        arguments = [*self.inputs(query_tokens=200), random_mask(1, 2, 200, 200).to(self.device)]
        before = [tensor.clone() for tensor in arguments]
        block_sparse_attention(*arguments, backend=self.backend)
        assert all(map(torch.equal, arguments, before))
