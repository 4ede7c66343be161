"""The GPU kernels, in a folder for each family, and in `gpu` what they share. They are private.

Pallas is slow to import, and older JAX lacks parts of it, so a family imports a kernel in the function that lowers it.
"""
