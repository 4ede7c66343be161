"""Which searches count as large."""

from typing import Any

from apitensor.pallas.gpu.plain.ring import can_specialise

_FEWEST_TOKENS = 256  # With fewer, reading the documents limits the speed.
_FEWEST_PRODUCTS = 2**25  # of a token and a row. With fewer, the start of these kernels costs more than they save.


def is_large(tokens: Any, rows: int) -> bool:
    """For ``tokens`` of the shape ``[count, width]``. TMA needs rows of whole vectors."""
    count, width = tokens.shape
    suits_tma = tokens.dtype.itemsize == 2 and width > 0 and width % 8 == 0
    return can_specialise() and suits_tma and count >= _FEWEST_TOKENS and count * rows >= _FEWEST_PRODUCTS
