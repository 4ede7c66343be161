"""The kernels of `ragged.maxsim` and `ragged.maxsim_topk`."""
