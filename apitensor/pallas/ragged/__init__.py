"""The kernels of `apitensor.ragged`, and the shapes that they share with its XLA paths."""
