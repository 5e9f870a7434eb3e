"""Time the Ascend path of `clustered` on an NVIDIA GPU, which has about as many FLOPs to a byte as a 910B.

Our block-sparse kernel and torch's fused attention take the vendor operators' places. Everything else is the plain
torch that an NPU runs. The result is a proxy, not a measurement of any NPU.
"""

import argparse

import torch
from torch import Tensor

from sparse_dit import SparseConfig
from sparse_dit.backends.ascend.stages import AscendStages
from sparse_dit.backends.cuda import TritonBackend
from sparse_dit.core.stages import Stages
from sparse_dit.tools.kernels.runs import flat_to_sharp, sparse_calls
from sparse_dit.tools.kernels.shapes import parse_shape
from sparse_dit.tools.measuring.dense import fastest_dense
from sparse_dit.tools.measuring.timing import measure


class ProxyStages(AscendStages):
    def attend_with_bias(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        keys = (*query.shape[:2], *key.shape[2:])
        # The kernel wants each row of the bias aligned.
        bias = torch.nn.functional.pad(bias, (0, -keys[2] % 16))[..., : keys[2]].expand(*query.shape[:3], -1)
        attend = torch.ops.aten._scaled_dot_product_efficient_attention
        output, lse = attend(query, key.expand(keys), value.expand(keys), bias, True, scale=1.0)[:2]
        return output, lse


class ProxyBackend(TritonBackend):
    unit_size = None

    def stages(self, query: Tensor) -> Stages:
        return ProxyStages()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", default=["wan-1.3b", "wan-14b"], help="as for `sparse-dit kernels`")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    device = torch.device("cuda")
    for shape in map(parse_shape, args.shape):
        inputs = flat_to_sharp(shape, device, torch.bfloat16)
        name, dense = fastest_dense(*inputs)
        sparse_calls(inputs, shape.layout, SparseConfig(), ProxyBackend(), 2)[0]()
        run, calls = sparse_calls(inputs, shape.layout, SparseConfig(), ProxyBackend(), args.steps)
        sparse_s = measure(run, device, warmup=0, repeats=1).median_s / calls
        dense_s = measure(dense, device, repeats=1, calls=8).median_s
        print(f"{shape}: {dense_s / sparse_s:.2f}x of {name} ({dense_s * 1000:.1f} ms), over {calls} sparse calls")


if __name__ == "__main__":
    main()
