# `fast` with sparse early steps. For drafts, and for models that `sparse-dit accuracy` shows can take it.
sparsity: 0.85
sink_frames: 0
early_sparsity: 0.6
precision: 8bit
skip_steps: 0
min_computed_steps: 6
