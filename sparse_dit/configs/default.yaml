# For any model: what you get with no config at all.
# `default`, `fast` and `turbo` set the same keys, so each can follow a model's config and keep its dense steps and layers.
sparsity: 0.7
sink_frames: 1
early_sparsity: 0
precision: native
