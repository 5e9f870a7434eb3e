# CogVideoX 1.0 and 1.5. Version 1.0 has only 17,550 video tokens, so expect less gain there.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the CogVideoX 1.5 script of Sparse VideoGen (Xi et al., arXiv 2502.01776), a different method.
sparsity: 0.7      # our default; they keep 25% of the pairs on the longer clips of 1.5
dense_steps: 20%   # theirs
dense_layers: 1    # their 2.5% of 42 layers
