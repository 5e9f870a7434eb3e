# SkyReels-V2, which has Wan's architecture. Diffusion forcing with causal blocks runs dense, because of its mask.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: our defaults. No published setting for this model was used.
sparsity: 0.7
dense_steps: 20%
dense_layers: 1
