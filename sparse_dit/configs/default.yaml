# For any model: what you get with no config at all.
# The six general configs set the same keys, so each can follow a model's config and keep its dense steps and layers.
sparsity: 0.7
sink_frames: 1
early_sparsity: 0
precision: native
skip_steps: 0
min_computed_steps: 6
