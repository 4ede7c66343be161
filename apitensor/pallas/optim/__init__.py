"""The kernels of `apitensor.optim`."""
