"""Other projects' attention kernels, and the settings at which each is tried."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dit.tools.kernels.trained_inputs import Qkv, TrainedInputs


class Setting(NamedTuple):
    text: str
    attend: Callable[[TrainedInputs], Tensor]
    """The output for the inputs' `now`, as [1, heads, tokens, head_dim]."""
    sparsity: float | None = 0.0
    """What the setting aims at. None where the inputs decide."""
    in_boxes: bool = False
    """Whether it gets the tokens with each block a compact box of the video, rather than in raster order."""
    calls: int = 1
    """How many attention calls `attend` makes."""


class Peer(NamedTuple):
    name: str
    package: str
    settings: Callable[[Any, Sequence[float], int], Iterator[Setting]]
    """From the imported package, the sparsities, and the number of calls that one of our own orders serves."""


def _sage(package: Any, sparsities: Sequence[float], order_calls: int) -> Iterator[Setting]:
    """`sageattn` picks the kernel that its authors recommend for the card."""
    yield Setting("sageattn", lambda inputs: package.sageattn(*inputs.now))


def _sparge(package: Any, sparsities: Sequence[float], order_calls: int) -> Iterator[Setting]:
    """The function that its README recommends. Boxes take the place of the paper's Hilbert curve.

    `cdfthreshd` keeps a share of each row's attention rather than of its blocks, so that flat heads get more.
    """

    def attend(inputs: TrainedInputs, **options: float | None) -> Tensor:
        return package.spas_sage2_attn_meansim_topk_cuda(*inputs.now, **options)

    for in_boxes in (False, True):
        for sparsity in sparsities:
            yield Setting(f"topk={1 - sparsity:.3g}", functools.partial(attend, topk=1 - sparsity), sparsity, in_boxes)
        for share in (0.9, 0.98, 0.995):
            yield Setting(f"cdfthreshd={share}", functools.partial(attend, topk=None, cdfthreshd=share), None, in_boxes)


def _int8(package: Any, sparsities: Sequence[float], order_calls: int) -> Iterator[Setting]:
    yield Setting("int8_attention", lambda inputs: package.int8_attention(*inputs.now))


def _sol(package: Any, sparsities: Sequence[float], order_calls: int) -> Iterator[Setting]:
    """`tau` counts standard deviations of a row's scores, so a normal quantile skips about the share asked for."""

    def attend(inputs: TrainedInputs, **options: Any) -> Tensor:
        return package.sol_attn(*_for_sol(package, inputs.now), **options).transpose(1, 2)

    for in_boxes, extra_keys, sparsity in itertools.product((False, True), (0, 256), sparsities):
        tau = round(NormalDist().inv_cdf(sparsity), 2)
        text = f"tau={tau}, token_aug={extra_keys}"
        yield Setting(text, functools.partial(attend, tau=tau, token_aug=extra_keys), sparsity, in_boxes)


def _spark(package: Any, sparsities: Sequence[float], order_calls: int) -> Iterator[Setting]:
    """`sol_attn` on regrouped keys. Its CUDA back end can also hold an order, which then serves as long as ours."""

    def fresh(inputs: TrainedInputs, ratio: float) -> Tensor:
        return package.sol_attn(*_for_sol(package, inputs.now), topk_ratio=ratio, key_order_from=0).transpose(1, 2)

    def held(inputs: TrainedInputs, ratio: float) -> Tensor:
        order = package.backends.cuda.sol_key_order(*_for_sol(package, inputs.earlier)[:2])
        for _ in range(order_calls):
            output = package.backends.cuda.sol_attn(*_for_sol(package, inputs.now), topk_ratio=ratio, order=order)
        return output.transpose(1, 2)

    for (attend, kind, calls), sparsity in itertools.product(
        ((fresh, "fresh", 1), (held, "held", order_calls)), sparsities
    ):
        text = f"topk_ratio={1 - sparsity:.3g}, {kind} order"
        yield Setting(text, functools.partial(attend, ratio=1 - sparsity), sparsity, calls=calls)


def _for_sol(package: Any, inputs: Qkv) -> list[Tensor]:
    """As [1, tokens, heads, head_dim]. Without its kernel `sol_attn` runs a slow reference, unfair to time."""
    if not package.sol_attn_is_available(inputs[0].device, inputs[0].shape[-1]):
        raise RuntimeError(f"its compiled kernel does not serve {inputs[0].device}")
    return [tokens.transpose(1, 2) for tokens in inputs]


PEERS = (
    Peer("SageAttention", "sageattention", _sage),
    Peer("int8_attention", "comfy_kitchen", _int8),
    Peer("SpargeAttn", "spas_sage_attn", _sparge),
    Peer("Sol-Attn", "comfy_kitchen", _sol),
    Peer("Spark-Attn", "comfy_kitchen", _spark),
)
