# HunyuanVideo at 720p. Its text tokens always stay exact.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the scripts of Sparse VideoGen (Xi et al., arXiv 2502.01776), a different method of sparse attention.
sparsity: 0.75     # they keep 25% of the pairs
dense_steps: 10%   # theirs; Radial Attention (arXiv 2506.19852) is more cautious, with 12 of 50
dense_layers: 2    # their 3% of 60 layers, rounded up
