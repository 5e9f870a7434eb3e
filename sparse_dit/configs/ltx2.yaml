# LTX-2. Only the video's self-attention is sparse; audio stays exact.
# Its default size is only 6,144 tokens; the gain comes with larger or longer clips.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: our defaults. No published setting for this model was used.
sparsity: 0.7
dense_steps: 20%
dense_layers: 1
