# Wan 2.2: A14B and TI2V-5B. Steps are counted once, across both transformers.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the A14B script of Radial Attention (Li et al., arXiv 2506.19852), a different method of sparse attention.
sparsity: 0.7       # our default
dense_steps: 27.5%  # their 11 of 40
dense_layers: 1     # theirs
