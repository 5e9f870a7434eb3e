# Mochi 1. Its default 19 frames are only 6,360 tokens; the gain comes with long clips (163 frames: 44,520).
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: our defaults. No published setting for this model was used.
sparsity: 0.7
dense_steps: 20%
dense_layers: 1
