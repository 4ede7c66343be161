"""The layer on Pallas's Triton back end, which the kernels of `slices`, `nn` and `optim` stand on."""
