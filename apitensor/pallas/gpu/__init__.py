"""The layer that kernels are written on: the only code that knows PTX, cards or interpretation.

A block is one warpgroup. `registers` says how its values lie in its threads, `memory` moves them, and `launch` runs it.
`tiles`, `windows` and `product` build on those. Whatever is PTX has a twin in plain JAX, which ``"interpret"`` takes.
"""
