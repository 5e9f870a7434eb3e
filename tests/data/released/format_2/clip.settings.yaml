format_version: 2
sparsity: 0.5
method: null
top_p: null
dense_steps: 20%
dense_last_steps: 0
dense_layers: 1
sink_frames: 1
recent_frames: 0
dense_frame_rows: false
block_shape: null
min_tokens: 0
backend: auto
budget: layer
early_sparsity: 0.3
precision: native
generation:
  model: null
  prompt: a yellow star circling over water
  negative_prompt: null
  image: null
  height: 72
  width: 96
  frames: 4
  steps: 2
  guidance: 1.0
  seed: 0
  dtype: float32
