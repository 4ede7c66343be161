"""Which searches count as large."""

from typing import Any

from apitensor.pallas.gpu.plain.ring import can_specialise
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES

_FEWEST_TOKENS = 256  # With fewer, reading the documents limits the speed.
_FEWEST_PRODUCTS = 2**25  # of a token and a row. With fewer, the start of these kernels costs more than they save.


def is_large(tokens: Any, rows: int) -> bool:
    """For ``tokens`` of the shape ``[count, width]``. TMA needs rows of whole vectors."""
    count, width = tokens.shape
    suits_tma = width > 0 and width * tokens.dtype.itemsize % VECTOR_BYTES == 0
    return can_specialise() and suits_tma and count >= _FEWEST_TOKENS and count * rows >= _FEWEST_PRODUCTS
