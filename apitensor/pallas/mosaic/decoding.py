"""Packed codes as 16-bit floats, two at a time and with no conversion: their bits are put into a constant's."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor.pallas.arithmetic import div_rem
from apitensor.pallas.codes import WORD_BITS, code_at
from apitensor.pallas.mosaic.assembly import THREADS, Shape, assemble
from apitensor.pallas.mosaic.cards import interpreting

_AND_XOR = 0x6A  # (a & b) ^ c, as lop3 names it


def decoded_place(position: Any, bits: int) -> Any:
    """Which code of a vector of words `decode` puts at this position: each word's two halves are interleaved."""
    count = WORD_BITS // bits
    word, within = div_rem(position, count)
    return word * count + (within >> 1) + (within & 1) * (count // 2)


def decode(words: jax.Array, bits: int, dtype: Any) -> jax.Array:
    """Lanes of words as lanes of their codes, in bfloat16 or float16."""
    count, dtype = WORD_BITS // bits, jnp.dtype(dtype)
    result = Shape((len(words), THREADS, words.shape[2] * count), dtype)
    if interpreting():
        word, place = np.divmod(decoded_place(np.arange(result.shape[2], dtype=np.int32), bits), count)
        return code_at(words[..., word], place[None, None], bits).astype(dtype)

    def twice(number: float) -> int:
        return int(np.asarray(number, dtype).view(np.uint16)) * 0x10001

    fma, whole = f"fma.rn.{'bf16' if dtype == jnp.bfloat16 else 'f16'}x2", 2 ** jnp.finfo(dtype).nmant
    half, sign = 2 ** (bits - 1), 0x10001 << (bits - 1)

    def pair(out: str, word: str, place: int) -> Iterator[str]:
        if bits == 1:
            yield f"shl.b32 x, {word}, {15 - place}; lop3.b32 {out}, x, 0x80008000, {twice(1)}, {_AND_XOR};"
            return
        yield f"shr.u32 x, {word}, {place * bits};"
        if half < whole:  # The last bit of `whole` counts 1, so this is whole + half + the code.
            yield f"lop3.b32 x, x, {2 * sign - 0x10001}, {twice(whole) | sign}, {_AND_XOR};"
            yield f"mov.b32 y, {twice(whole + half)};"
        else:  # The sign does not fit, and doubles what is taken off instead.
            yield f"lop3.b32 y, x, {sign}, {twice(whole)}, {_AND_XOR};"
            yield f"lop3.b32 x, x, {sign - 0x10001}, {twice(whole)}, {_AND_XOR};"
        yield f"{fma} {out}, y, minus, x;"

    def text(pairs: list[str], word: list[str]) -> str:
        lines = (line for place, out in enumerate(pairs) for line in pair(out, word[0], place))
        return " ".join([f".reg .b32 x, y, minus; mov.b32 minus, {twice(-1)};", *lines])

    return assemble(text, [words], [result], times=len(words) * words.shape[2])[0]
