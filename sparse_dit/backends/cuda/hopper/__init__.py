"""Block-sparse attention for Hopper, in Gluon. It computes what `flash.py` does, in bf16, fp16 or 8 bits.

The schedule is FlashAttention-3's (arXiv 2407.08608). One block stays on each multiprocessor. Its loader warp claims
tiles of 128 queries, head after head so that a head's keys stay in L2, and streams their keys and values through rings
of shared memory. Two warp groups, the workers, take 64 of the queries each, so that one's softmax runs while the tensor
cores multiply for the other.
"""
