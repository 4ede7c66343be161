"""Size buckets, which keep an eager loop over ever new sizes from compiling a program for each.

A program for a bucket serves all sizes up to the bucket's, at the price of a copy or a gather in each call. A size that
keeps coming should not pay that for ever, so it gets its own program once it has paid as much as compiling one takes.

Which sizes have come decides only how fast a call is. Whatever could change a bit of a result, such as the order of a
sum, must follow from the shapes alone.
"""

import functools
from collections.abc import Hashable

# Moving this many bytes through the host takes about as long as compiling a program.
WORTH_A_COMPILATION = 2**28
_MOST_KINDS = 2048


def bucket_of(size: int, smallest: int = 1, factor: int = 2) -> int:
    """The first of ``smallest``, ``factor`` times that, and so on, that holds ``size``."""
    while smallest < size:
        smallest *= factor
    return smallest


@functools.lru_cache(maxsize=_MOST_KINDS)
def _records(history: "SizeHistory", kind: Hashable) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
    """The sizes that have their own programs and those that have not, oldest first, with what each has paid."""
    return {}, {}


class SizeHistory:
    """The sizes that have come, for each kind of call.

    The ``first`` few of a kind get their own programs at once, since a size that never changes is among them. Any other
    does within ``calls`` calls. It tracks ``most`` sizes of a kind, so one that comes only now and then is forgotten.
    """

    def __init__(self, *, first: int, calls: int, most: int) -> None:
        self.first, self._least_cost, self._most = first, WORTH_A_COMPILATION // calls, most

    def is_rare(self, kind: Hashable, size: Hashable, cost: int = 0) -> bool:
        """Count a call, and tell whether it should do without its own program. That takes as long as ``cost`` bytes."""
        compiled, paid = _records(self, kind)
        if size in compiled:
            return False
        total = paid.pop(size, 0) + max(cost, self._least_cost)
        is_rare = len(compiled) >= self.first and total <= WORTH_A_COMPILATION
        record = paid if is_rare else compiled
        if len(record) >= self._most:
            record.pop(list(record)[0], None)  # noqa: RUF015 (unlike an iterator, a list is safe from other threads)
        record[size] = total
        return is_rare
