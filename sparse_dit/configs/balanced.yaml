# For models of 30 steps or more: a third of the steps computed, in 8 bits where the device can.
sparsity: 0.7
sink_frames: 0
early_sparsity: 0
precision: 8bit
skip_steps: 66%
min_computed_steps: 15
