"""The contract suite through each adapter: on the fakes, and on a real card where there is one."""

import pytest
import torch
from ascend.fakes import A5
from contract import Contract

from sparse_dit import backends


class AscendContract(Contract):
    def refusal(self, dtype, head_dim, block_shape, causal, return_lse):
        return (
            "bfloat16 or float16" if dtype == torch.float32 else self.limit(head_dim, block_shape, causal, return_lse)
        )


class StockContract(AscendContract):
    backend = "npu"

    def limit(self, head_dim, block_shape, causal, return_lse):
        if head_dim not in (64, 128):
            return "head size of 64 or 128"
        return "causal" if causal else None


class BlitzContract(AscendContract):
    backend = "blitz"

    def limit(self, head_dim, block_shape, causal, return_lse):
        return "causal" if causal else None


class MindieContract(AscendContract):
    backend = "mindie"

    def limit(self, head_dim, block_shape, causal, return_lse):
        if head_dim not in (64, 128):
            return "head size of 64 or 128"
        if block_shape != (128, 128):
            return "only 128x128"
        return "log-sum-exp" if return_lse else None


class OnStandIns:
    @pytest.fixture(autouse=True)
    def no_empty_row_is_sent(self, card):
        yield
        assert card.empty_rows == 0


class TestStock(OnStandIns, StockContract):
    pass


class TestStockOnA5(OnStandIns, StockContract):
    @pytest.fixture(autouse=True)
    def chip(self, card):
        card.soc_version = A5


class TestBlitz(OnStandIns, BlitzContract):
    pass


class TestMindie(OnStandIns, MindieContract):
    pass


@pytest.mark.usefixtures("old_blitz")
class TestOldBlitz(OnStandIns, BlitzContract):
    def limit(self, head_dim, block_shape, causal, return_lse):
        if causal:
            return "causal"
        if block_shape != (128, 512):
            return "old build takes only 128x512"
        return "old build returns no log-sum-exp" if return_lse else None

    def check(self, query, key, value, mask=None, blocks=None, block_shape=(128, 128), **options):
        """The suite's usual blocks are refused, so its cases also run at the one shape that this build has."""
        super().check(query, key, value, mask, blocks, block_shape, **options)
        if mask is None:
            super().check(query, key, value, block_shape=(128, 512), **options)

    def test_autocast_casts_as_sdpa_does(self):
        with pytest.raises(ValueError, match="only 128x512"):
            super().test_autocast_casts_as_sdpa_does()

    def test_inputs_are_left_as_they_were(self):
        with pytest.raises(ValueError, match="only 128x512"):
            super().test_inputs_are_left_as_they_were()

    def test_an_empty_row(self):
        mask = torch.tensor([[[[False, True], [False, False]]]])
        self.check(*self.inputs(heads=1, query_tokens=200, key_tokens=600), mask, block_shape=(128, 512))


class OnCard:
    device = "npu"

    @pytest.fixture(autouse=True)
    def installed(self):
        backend = backends.load(self.backend)
        query = torch.empty(1, 1, 128, 128, dtype=self.dtype, device=self.device)
        if reason := backend.missing() or backend.refusal(query, (128, 128)):
            pytest.skip(reason)


@pytest.mark.npu
class TestStockOnCard(OnCard, StockContract):
    pass


@pytest.mark.npu
class TestBlitzOnCard(OnCard, BlitzContract):
    pass


@pytest.mark.npu
class TestMindieOnCard(OnCard, MindieContract):
    pass


@pytest.mark.npu
class TestTorchOnCard(OnCard, Contract):
    backend = "torch"
