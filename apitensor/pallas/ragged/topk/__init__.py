"""The kernels of `ragged.topk_mean` and `ragged.match_topk`."""
