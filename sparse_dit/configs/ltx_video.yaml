# LTX-Video. Its default size is only 7,392 tokens; the gain comes with larger or longer clips.
# For the distilled checkpoints use `few_step`.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: our defaults. No published setting for this model was used.
sparsity: 0.7
dense_steps: 20%
dense_layers: 1
