"""Estimate each method's speed-up on an Ascend 910B2, by tracing its calls. It needs no card, and measures none."""

import argparse

from sparse_dit import SparseConfig
from sparse_dit.config import METHODS
from sparse_dit.tools.kernels.ascend_costs import speedup, trace_calls
from sparse_dit.tools.kernels.shapes import parse_shape
from sparse_dit.tools.output.tables import text_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", default=["wan-1.3b", "wan-14b"], help="as for `sparse-dit kernels`")
    parser.add_argument("--sparsity", default="0.7")
    args = parser.parse_args()
    rows = [["shape", "method", "first ms", "renewal ms", "steady ms", "operations", "x query", "50 steps", "4 steps"]]
    for shape in map(parse_shape, args.shape):
        for method in METHODS:
            config = SparseConfig(sparsity=args.sparsity, method=method)
            ledgers = trace_calls(shape, config)
            steady, query_bytes = ledgers["steady"], 2 * shape.heads * shape.tokens * shape.head_dim
            times = [f"{1000 * ledger.seconds:.1f}" for ledger in ledgers.values()]
            gains = [f"{speedup(shape, config, ledgers, steps):.2f}x" for steps in (50, 4)]
            rows.append(
                [str(shape), method, *times, str(steady.operations), f"{steady.bytes / query_bytes:.1f}", *gains]
            )
    print(text_table(rows))
    print("\nEstimates. `operations` and `x query` (bytes moved, over the query's) are those of a steady call.")


if __name__ == "__main__":
    main()
