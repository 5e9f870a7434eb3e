# Skips more, pins no frame, and computes in 8 bits where the device can. The dense steps stay.
sparsity: 0.85
sink_frames: 0
early_sparsity: 0
precision: 8bit
skip_steps: 0
min_computed_steps: 6
