"""Windows as addresses in flattened arrays, over as few axes as possible, and what is known of their alignment."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from apitensor._arithmetic import strides_of
from apitensor._descriptions.windows import Placement, Plan, Run


class Start(NamedTuple):
    """A part of an address that is known only when the kernel runs: a traced first position times its stride."""

    run: Run
    side: int
    stride: int

    @property
    def key(self) -> Hashable:
        """Equal for two starts that have the same value whenever both are inside their arrays."""
        return self.run.start, self.run.origin == "index" and self.side


@dataclasses.dataclass(frozen=True)
class Address:
    """An element is at ``offset``, plus the starts, plus its coordinates times ``strides``."""

    array: int
    offset: int
    starts: tuple[Start, ...]
    strides: tuple[int, ...]


class Layout(NamedTuple):
    shape: tuple[int, ...]  # never ()
    axes: tuple[int, ...]  # the axis of the plan's space in which each of these ends
    addresses: tuple[Address, ...]


def lay_out(plan: Plan, windows: Sequence[Placement], shapes: Sequence[tuple[int, ...]]) -> Layout:
    """Drop the axes of size 1, and merge neighbours through which every window runs without a gap."""
    bounded = {run.along for window in windows for run in window.runs if run.may_leave}
    addresses = [_address(window, shapes[window.array], len(plan.shape)) for window in windows]
    sizes: dict[int, int] = {}
    for axis in range(-len(plan.shape), 0):
        size, outer = plan.shape[axis], max(sizes, default=None)
        if size == 1:
            continue
        free = outer is not None and not bounded & {outer, axis}
        if outer is not None and free and all(x.strides[outer] == x.strides[axis] * size for x in addresses):
            size *= sizes.pop(outer)
        sizes[axis] = size
    merged = (dataclasses.replace(x, strides=tuple(x.strides[axis] for axis in sizes) or (0,)) for x in addresses)
    return Layout(tuple(sizes.values()) or (1,), tuple(sizes) or (0,), tuple(merged))


def _address(window: Placement, shape: tuple[int, ...], rank: int) -> Address:
    offset, starts, strides = 0, [], [0] * rank
    for run, side, stride in zip(window.runs, shape, strides_of(shape), strict=True):
        if run.origin == "fixed":
            offset += run.start * stride
        else:
            starts.append(Start(run, side, stride))
        if run.along is not None:
            strides[run.along] = run.step * stride
    return Address(window.array, offset, tuple(starts), tuple(strides))


def known_shift(address: Address, other: Address | None, period: int) -> int | None:
    """How far a row of ``address`` starts after that of ``other``, or after 0, modulo ``period``, if that is fixed."""
    offset, factors = 0, dict[Hashable, int]()
    for sign, x in ((1, address), (-1, other)):
        if x is not None:
            offset += sign * x.offset
            for key, stride in (*enumerate(x.strides[:-1]), *((start.key, start.stride) for start in x.starts)):
                factors[key] = factors.get(key, 0) + sign * stride
    return None if any(factor % period for factor in factors.values()) else offset % period
