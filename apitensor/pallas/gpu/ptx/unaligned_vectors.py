"""Vectors that start at any element of a flat array. They move as aligned vectors, and are shifted in registers.

Pallas has no unaligned vector access, and the GPU has none either. Single elements would take up to 16 times as many
instructions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from apitensor._arithmetic import Index, all_of
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import inline_ptx
from apitensor.pallas.gpu.ptx.buffer import Buffer, Part
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.registers import where
from apitensor.pallas.gpu.ptx.shuffles import shuffle

SHORTEST_BYTES = 4  # of a vector that is shifted or may be cut short


def _shifted(first: jax.Array, second: jax.Array, shift: Index) -> jax.Array:
    """A funnel shift: each vector of ``first`` from element ``shift`` on, continued by that of ``second``."""
    if first.dtype == jnp.bool_:
        return convert(_shifted(convert(first, jnp.uint8), convert(second, jnp.uint8), shift), jnp.bool_)
    if interpreting():
        at = jnp.broadcast_to(jnp.arange(first.shape[2], dtype=jnp.int32) + shift, first.shape)
        return jnp.take_along_axis(jnp.concatenate([first, second], 2), at, 2, mode="clip")

    def text(out: list[str], first: list[str], second: list[str], bits: list[str]) -> str:
        per_word = 8 * max(4, result.dtype.itemsize)
        kind, words = f"b{per_word}", [*first, *second]
        lines = [f".reg .pred p; .reg .b32 bit; .reg .{kind} w<{len(words)}>;"]
        lines += (f"mov.{kind} w{i}, {word};" for i, word in enumerate(words))
        for distance in (len(out) >> n for n in range(1, len(out).bit_length())):
            lines.append(f"and.b32 bit, {bits[0]}, {distance * per_word}; setp.ne.u32 p, bit, 0;")
            lines += (f"selp.{kind} w{i}, w{i + distance}, w{i}, p;" for i in range(len(out) + distance))
        ending = "shf.r.wrap.b32 {}, w{}, w{}, {};" if result.dtype.itemsize < 4 else f"mov.{kind} {{}}, w{{}};"
        return " ".join([*lines, *(ending.format(word, i, i + 1, bits[0]) for i, word in enumerate(out))])

    result = Shape(first.shape, first.dtype)
    bits = jnp.asarray(shift).astype(jnp.int32) * (8 * first.dtype.itemsize)
    return inline_ptx(text, [first, second, bits], [result], times=len(first), pure=True)[0]


def start_load(
    source: Buffer,
    at: jax.Array,
    length: int,
    *,
    mask: jax.Array | None,
    part: Part,
    shift: int | None,
    may_end: bool = True,
) -> Callable[[], jax.Array]:
    """Start to load a vector of ``length`` elements from each position, and return a function that gives the vectors.

    Start several loads before finishing any, so that they overlap. Elements outside ``part`` hold anything. ``shift``
    is ``at % length`` if that is known. ``may_end=False`` promises that the array goes on for a vector after each one.
    """
    low, high = part or (0, length)
    shift = 0 if length == 1 else shift
    first, offset = (at & -length, (at & (length - 1)).astype(jnp.int32)) if shift is None else (at - shift, shift)
    mask = all_of(mask, None if part is None else jnp.asarray(low < high))

    whole = len(source) & -length if may_end else len(source)  # where the last aligned vector ends

    def load(at: jax.Array, is_needed: jax.Array | None) -> jax.Array:
        return source.load(at, mask=all_of(mask, is_needed, at < whole if whole < len(source) else None), length=length)

    vectors = load(first, None if part is None else jnp.asarray(offset + low < length))
    following = None if shift == 0 else load(first + length, jnp.asarray(offset + high > length))

    def finish() -> jax.Array:
        values = vectors if following is None else _shifted(vectors, following, offset)
        if whole == len(source):
            return values
        # The array's last few elements are loaded only now, since a branch between loads keeps them from overlapping.
        start = jnp.maximum(jnp.clip(whole - at, 0, length).astype(jnp.int32), low)
        return source.load_into(values, at, (start, high if mask is None else where(mask, high, 0)))

    return finish


def store_unaligned(
    out: Buffer, at: jax.Array, values: jax.Array, *, mask: jax.Array, ends: tuple[jax.Array, jax.Array] | None
) -> None:
    """Store vectors that follow each other in a row of ``out``, from any position.

    A thread stores the aligned vector that begins inside its own, and takes the rest of it from the next lane. So a
    lane must hold the vector after that of the lane before, and a warp's last lane only supplies it and is masked off.
    Near a row's ends, ``ends`` says whether each vector is the row's first, and how many elements remain from it on.
    """
    length = values.shape[2]
    head, part = (-at & (length - 1)).astype(jnp.int32), None
    if ends is not None:
        remaining = jnp.clip(ends[1], 0, 2 * length).astype(jnp.int32)
        out.store(at, value=values, mask=mask & ends[0], length=length, part=(0, jnp.minimum(head, remaining)))
        part = (0, remaining - head)
    vectors = _shifted(values, shuffle(values, "down", 1), head)
    out.store(at + head.astype(at.dtype), value=vectors, mask=mask, length=length, part=part)
