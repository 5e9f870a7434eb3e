# For drafts on models of 30 steps or more: `turbo`, with fewer than a third of the steps computed.
sparsity: 0.85
sink_frames: 0
early_sparsity: 0.6
precision: 8bit
skip_steps: 72%
min_computed_steps: 12
