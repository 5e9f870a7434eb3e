# HunyuanVideo 1.5. Its text and image tokens always stay exact.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: our defaults. No published setting for this model was used.
sparsity: 0.7
dense_steps: 20%
dense_layers: 1
