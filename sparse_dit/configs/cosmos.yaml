# Cosmos, text to world and video to world.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the scripts of Sparse VideoGen (Xi et al., arXiv 2502.01776), a different method of sparse attention.
sparsity: 0.75     # they keep 25% of the pairs
dense_steps: 30%   # theirs
dense_layers: 1    # they leave the first 3% of the layers dense
