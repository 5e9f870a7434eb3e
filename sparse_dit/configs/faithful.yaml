# For models of 30 steps or more: half the steps forecast, and half of attention skipped in the later ones.
sparsity: 0.5
sink_frames: 1
early_sparsity: 0
precision: native
skip_steps: 50%
min_computed_steps: 20
