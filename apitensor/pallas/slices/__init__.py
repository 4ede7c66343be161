"""The kernel of `apitensor.slices`."""
