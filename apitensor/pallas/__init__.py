"""The GPU kernels. Private: reach them through ``apitensor.ragged`` and the other families.

Pallas is slow to import, and older JAX lacks parts of it, so a family imports a kernel in the function that lowers it.
"""
