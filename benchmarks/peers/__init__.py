"""Kernels that are written only to be compared with."""
