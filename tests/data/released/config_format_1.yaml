format_version: 1
sparsity: 0.8
method: pooled
top_p: 0.95
dense_steps: 25%
dense_last_steps: 1
dense_layers: 2
sink_frames: 1
recent_frames: 1
dense_frame_rows: true
block_shape: 128x512
min_tokens: 4096
backend: torch
generation:
  model: demo
  prompt: a red ball
  seed: 0
