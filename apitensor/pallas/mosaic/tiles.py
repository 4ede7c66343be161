"""Rows of an array in shared memory, as products read them, and a ring that fetches them ahead of their use.

A tile is cut into strips of 128 bytes, within which the 16-byte vectors of row r are permuted by r modulo 8.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor.pallas.arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.mosaic.assembly import constants
from apitensor.pallas.mosaic.cards import card, interpreting
from apitensor.pallas.mosaic.memory import Arrivals, Buffer, Shared, await_copies, end_copies, keep_rolled, synchronise
from apitensor.pallas.mosaic.registers import VECTOR_BYTES, column_numbers, lanes_over, row_numbers, where

STRIP_BYTES = 128
DEPTH = 16  # A product takes a multiple of this along the axis that it sums.
FEWEST_LATE_SLOTS = 3

# The row of an array for each row of a tile, or the first of consecutive ones.
Rows = Index | Callable[[jax.Array], jax.Array]


def static(**options: Any) -> Any:
    """For a field of scratch memory that `launch` leaves as it is."""
    return dataclasses.field(metadata={"static": True}, **options)


def repeat(count: int, step: Callable[[Any], None]) -> None:
    step(0) if count == 1 else pl.loop(0, count)(step)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Scratch memory with a tile of ``rows`` × ``width`` in each of its slots."""

    memory: Any
    arrivals: Any  # None unless TMA fills it
    slots: int = static()
    rows: int = static()
    width: int = static()

    @classmethod
    def of(cls, *sources: Any, slots: int, rows: int, width: int, may_overrun: bool = False) -> "Tiles":
        """With ``may_overrun``, only whole consecutive rows are fetched, and those past the count may hold anything."""
        dtype = sources[0].dtype
        strip = STRIP_BYTES // dtype.itemsize
        strips = ceil_div(width, strip)
        suits_tma = all(
            len(x) >= rows and x.shape[1] >= strip and x.shape[1] * dtype.itemsize % VECTOR_BYTES == 0 for x in sources
        )
        arrivals = Arrivals(slots, strips) if may_overrun and suits_tma and card().is_hopper else None
        return cls(Shared((slots, strips, rows, strip), dtype, True), arrivals, slots, rows, round_up(width, DEPTH))

    @property
    def strip(self) -> int:
        return STRIP_BYTES // self.memory.dtype.itemsize

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.strip)

    def __getitem__(self, slot: Index) -> "Tile":
        return Tile(self, slot, self.width)

    def position(self, slot: Index, row: Any, column: Any) -> jax.Array:
        strip, within = div_rem(column, self.strip)
        swizzled = within ^ ((row & 7) * (VECTOR_BYTES // self.memory.dtype.itemsize))
        return ((slot * self.strips + strip) * self.rows + row) * self.strip + swizzled

    def fetch(
        self, slot: Index, source: Buffer, rows: Rows, count: Index, piece: Index = 0, *, piece_width: int | None = None
    ) -> None:
        """Start to copy ``count`` rows, and of those a piece as wide as a tile, or ``piece_width``. The rest is 0."""
        if self.arrivals is not None:
            assert not callable(rows)
            if not interpreting():
                return self._fetch_by_tma(slot, source, rows, piece * self.width)
            count = len(source) - rows
        width = piece_width or self.width
        first, length = piece * width, source.longest(source.shape[1], width)
        is_whole = source.shape[1] % width == 0 and width == self.strips * self.strip
        end = None if is_whole else jnp.minimum(width, source.shape[1] - first)
        # Short vectors are so many that they go in a loop.
        together = self.rows if length * source.dtype.itemsize >= 8 else DEPTH

        def copy_rows(group: Index) -> None:
            row, vector = lanes_over(together, self.strip // length)
            row += group * together
            at, filled = rows(row) if callable(rows) else rows + row, where(row < count, length, 0)
            for strip in range(self.strips):
                column = vector * length + strip * self.strip
                inside = filled if end is None else where(column < end, filled, 0)
                to = self.position(slot, row, vector * length) + strip * self.rows * self.strip
                self.memory.copy(to, source, at, first + column, count=inside, length=length)

        repeat(self.rows // together, copy_rows)

    def _fetch_by_tma(self, slot: Index, source: Any, row: Index, column: Index) -> None:
        for strip in range(self.strips):
            # What lies outside the array comes as zeros. Pallas allows that only for a start that it does not know.
            columns = pl.ds(pl.multiple_of(column + constants([strip * self.strip], ()), DEPTH), self.strip)
            window = source.ref.at[source.member, pl.ds(row, self.rows), columns]
            plgpu.copy_gmem_to_smem(window, self.memory.ref.at[slot, strip], self.arrivals.at[slot])

    def await_tma(self, slot: Index) -> None:
        if not interpreting():
            plgpu.barrier_wait(self.arrivals.at[slot])


class Tile(NamedTuple):
    tiles: Tiles
    slot: Index
    width: int
    is_transposed: bool = False

    @property
    def T(self) -> "Tile":
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.tiles.rows, self.width
        return (width, rows) if self.is_transposed else (rows, width)

    @property
    def dtype(self) -> jnp.dtype:
        return self.tiles.memory.dtype

    def cut_to(self, width: int) -> "Tile":
        return self._replace(width=round_up(width, DEPTH))

    def position(self, row: Any, column: Any) -> jax.Array:
        return self.tiles.position(self.slot, *((column, row) if self.is_transposed else (row, column)))

    def read(self) -> jax.Array:
        """As a fragment."""
        positions = self.position(row_numbers(self.shape), column_numbers(self.shape))
        return self.tiles.memory.load(positions, length=1 if self.is_transposed else 2)


class Ring:
    """Runs ``fetch(step, slot)`` for the steps in order, ahead of their use. Each step must be taken, once.

    ``filled`` is the `Tiles` and `Patches` that a step fills. ``first`` fetches whatever else the first step needs. A
    ring that may be ``late`` leaves each later fetch to `meanwhile`, if two others are then in flight.

    Late rings can follow each other with no pause. ``link`` is then the number of steps that the earlier ones
    took, and that of the next, whose first steps this one fetches as if they were its own. It needs one step at least.
    """

    def __init__(
        self,
        steps: Index,
        fetch: Callable[[Any, Any], None],
        filled: Sequence[Any],
        first: Callable[[], None] | None = None,
        *,
        late: bool = False,
        link: tuple[Index, Index] | None = None,
    ) -> None:
        self._steps, self._slots, (self._before, self._further) = steps, filled[0].slots, link or (0, 0)
        self._by_tma = [x for x in filled if isinstance(x, Tiles) and x.arrivals is not None]
        self._has_plain_copies = len(self._by_tma) < len(filled)
        self._is_late = late and self._slots >= FEWEST_LATE_SLOTS
        self._fetch = fetch

        @pl.when(self._before == 0)
        def _() -> None:
            synchronise()  # The last user of the slots may still be reading.
            if first is not None:
                pl.when(steps > 0)(first)
            if self._is_late:
                self._fetch_from(0, self._slots - 1, steps)
            if self._is_late and first is not None and not self._has_plain_copies:
                await_copies(0)

    def _slot(self, step: Index) -> Index:
        return div_rem(self._before + step, self._slots)[1]

    def _fetch_from(self, first: Index, end: Index, steps: Index) -> None:
        """A group of copies for each, even if it is past the ``steps``."""

        @pl.loop(first, end)
        def _(step: jax.Array) -> None:
            keep_rolled()
            pl.when(step < steps)(lambda: self._fetch(step, self._slot(step)))
            end_copies()

    def take(self, step: Any) -> Any:
        """The slot that holds this step's data. That of the step before is given up."""
        if not self._is_late:
            # The first step fills every slot, and each later one the slot that all threads have now left.
            pl.when(step > 0)(lambda: await_copies(self._slots - 2) if self._has_plain_copies else synchronise())
            self._fetch_from(jnp.where(step > 0, step + (self._slots - 1), 0), step + self._slots, self._steps)
            pl.when(step == 0)(lambda: await_copies(self._slots - 1))
        elif self._has_plain_copies:
            await_copies(self._slots - 2)
        for tiles in self._by_tma:
            tiles.await_tma(self._slot(step))
        return self._slot(step)

    def meanwhile(self, step: Any) -> Callable[[], None] | None:
        """For the step's product."""

        def refill() -> None:
            if not self._has_plain_copies:
                synchronise()
            first = step + (self._slots - 1)
            if not isinstance(self._further, int):  # The ring before went no further than this one's last step.
                first = jnp.where(step > 0, first, jnp.minimum(first, self._steps))
            self._fetch_from(first, step + self._slots, self._steps + self._further)

        return refill if self._is_late else None
