"""The kernels of `ragged.match_matrix`."""
