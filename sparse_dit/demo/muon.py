"""Muon (Jordan et al., 2024), with updates scaled to AdamW's size (Liu et al., "Muon is Scalable for LLM Training").

`torch.optim.Muon` works on one matrix at a time. On a model this small, launching its kernels would take about as
long as the forward and backward passes, so here all the matrices of one shape go through together.
"""

import torch

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon:
    def __init__(self, matrices: list[torch.Tensor], weight_decay: float) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        self._groups = [[matrix for matrix in matrices if matrix.shape == shape] for shape in shapes]
        self._momenta = [group[0].new_zeros(len(group), *group[0].shape) for group in self._groups]
        self._weight_decay = weight_decay

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            update = orthogonalise(gradient.lerp(momentum, _MOMENTUM)).contiguous()
            torch._foreach_mul_(group, 1 - learning_rate * self._weight_decay)
            torch._foreach_add_(group, update.unbind(), alpha=-0.2 * learning_rate * max(group[0].shape) ** 0.5)


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """`[count, rows, columns]` with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    result = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(5):
        gram = result @ result.mT
        result = linear * result + (cubic * gram + quintic * (gram @ gram)) @ result
    return result.to(matrices.dtype)
