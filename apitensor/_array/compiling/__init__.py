"""NumPy programs, compiled: `jit` that writes to its arguments, and loops and branches that write."""
