"""Tracing and replaying an elementwise function, for XLA and the kernels alike."""
