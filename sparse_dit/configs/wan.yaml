# Wan 2.1, text to video, 1.3B and 14B. Also a starting point for VACE and video to video.
# These are the defaults, so it also serves as cogvideox, hunyuan_video_15, ltx2, ltx_video, mochi and skyreels_v2.
# None of these values has been measured on the trained model: check them with `sparse-dit accuracy --config`.
# Source: the scripts of Sparse VideoGen (Xi et al., arXiv 2502.01776), a different method of sparse attention.
sparsity: 0.7      # they keep 30% of the pairs
dense_steps: 20%   # theirs at 720p
dense_layers: 1    # they leave the first 3% of the layers dense
