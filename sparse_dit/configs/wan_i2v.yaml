# Wan 2.1, image to video.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the scripts of Sparse VideoGen (Xi et al., arXiv 2502.01776), a different method of sparse attention.
sparsity: 0.7      # they keep 30% of the pairs
dense_steps: 35%   # theirs at 720p; at 480p they use 20%
dense_layers: 1    # they leave the first 3% of the layers dense
sink_frames: 1     # our default, and here the frame that holds the input image
