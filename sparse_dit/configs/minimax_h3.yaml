# MiniMax H3. Its text and audio tokens always stay exact.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the defaults of SGLang's SubBlock back end, a different method of sparse attention.
sparsity: 0.75     # theirs
dense_steps: 10    # theirs; a count, so use `few_step` with a distilled model
dense_layers: 0    # theirs
