"""What Pallas has no operation for, in inline PTX or MLIR. Each module opens by naming the gap that it fills.

A block is one warpgroup of 128 threads here. It holds its values in the layouts of `registers`, and reaches memory
through a `Buffer`. Whatever is PTX has a twin in plain JAX, which ``"interpret"`` runs in its place.

| word | means |
|---|---|
| vector | adjacent elements that one thread moves in one access; its ``length`` is their number |
| strided array | vectors dealt out to the threads in turn, as in Mosaic's ``WG_STRIDED`` layout |
| fragment | a matrix in the layout of wgmma's accumulator |
| piece | some columns of an operand that is too wide for one tile. On the summed axis, this is a k-tile |
| strip | 128 bytes of each row of a tile, which is the width of the swizzle |
| member | one of the calls that a ``vmap`` maps over |
"""
