"""What the kernels share: the launch, pipelines, matmuls, the tile scheduler, reductions and the interpreter.

No file here holds PTX. What Pallas has no operation for is in `ptx`, whose docstring also explains the words that the
kernels built on it use.
"""
