"""What matmul kernels in plain Pallas are built from: tiles, their matmuls, a pipeline and a tile scheduler."""
