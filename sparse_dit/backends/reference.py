"""The definition of the operator: softmax attention under a token mask. It skips no work."""

import torch
from torch import Tensor

from sparse_dit.core.backend import Backend
from sparse_dit.core.operator import BlockShape


class ReferenceBackend(Backend):
    name = "reference"

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool = False,
        return_lse: bool = False,
        width: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        query_size, key_size = block_shape
        head = torch.arange(query.shape[1], device=query.device) // (query.shape[1] // key.shape[1])
        key, value = key[:, head].float(), value[:, head].float()
        query_index = torch.arange(query.shape[2], device=query.device)
        key_index = torch.arange(key.shape[2], device=query.device)

        outputs, lses = [], []
        for row, rows in enumerate(query_index.split(query_size)):
            allowed = mask[:, :, row, None, key_index // key_size]
            if causal:
                allowed = allowed & (key_index <= rows[:, None])
            logits = torch.where(allowed, query[:, :, rows].float() @ key.mT * scale, -torch.inf)
            outputs.append(torch.where(allowed, logits.softmax(-1), 0.0) @ value)
            lses.append(logits.logsumexp(-1))
        return torch.cat(outputs, dim=2).to(query.dtype), torch.cat(lses, dim=2) if return_lse else None
