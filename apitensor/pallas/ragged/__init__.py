"""The kernels of `apitensor.ragged`, with a folder for each operation."""
