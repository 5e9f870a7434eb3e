# Distilled models and LoRAs that take 4 to 8 steps. Few steps follow a mistake to repair it, so both ends stay dense.
# None of these values has been measured on such a model: check them with `sparse-dit accuracy --config`.
# Source: the scripts of Radial Attention (Li et al., arXiv 2506.19852), a different method of sparse attention.
sparsity: 0.7         # our default
dense_steps: 25%      # their 1 of 4 with LightX2V, and 2 of 8 with FusionX
dense_last_steps: 1   # suggested by a user of Radial Attention, against artefacts with LightX2V
dense_layers: 1       # theirs
