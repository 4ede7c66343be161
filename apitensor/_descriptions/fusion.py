"""What a fused elementwise operation shares with its kernel."""

from typing import NamedTuple

from apitensor._array.dtypes import DType

SINES = frozenset({"sin", "cos", "tan"})


class Port(NamedTuple):
    """An operand or a result, with as many axes as the operation.

    Along an axis where it has size 1, an operand is broadcast and a result is summed. Its last axis may hold several
    `parts` side by side, each of this `shape` and each an argument or result of the elementwise function.
    """

    shape: tuple[int, ...]
    dtype: DType
    parts: int = 1

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.parts * self.shape[-1])


class Fusion(NamedTuple):
    name: str
    shape: tuple[int, ...]  # never ()
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
