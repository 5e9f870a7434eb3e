# Wan 2.2 A14B in 4 to 8 steps, distilled or with a few-step LoRA. Steps are counted once, across both transformers.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: `few_step`, less its dense last step. Of 4 steps the low-noise transformer takes only 2, and both can be sparse.
sparsity: 0.7         # our default; LightX2V's 4-step config for this model goes to 0.9, with another method
dense_steps: 25%      # the high-noise transformer's first step of 4, which lays out the scene
dense_last_steps: 0   # make it 1 if fine detail suffers
dense_layers: 1
sink_frames: 1        # in image to video, the frame that holds the input image
