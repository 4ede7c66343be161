"""Which leaves share a launch."""

from collections.abc import Hashable, Mapping

_MOST_BUFFERS = 496  # A launch takes 4 KB of arguments, and some of those are not leaves.


def in_launches(kinds: Mapping[int, Hashable], buffers_per_leaf: int) -> list[list[int]]:
    """The leaves, dealt out by kind, since launches that are alike compile once."""
    most, by_kind = _MOST_BUFFERS // buffers_per_leaf, {kind: list[int]() for kind in kinds.values()}
    for leaf, kind in kinds.items():
        by_kind[kind].append(leaf)
    count = -(-len(kinds) // most)
    left_over = [leaf for leaves in by_kind.values() for leaf in leaves[: len(leaves) % count]]
    if count <= 2 or len(left_over) > most:  # A further launch for them would save little, or not hold them.
        left_over = []
    dealt = [leaf for leaves in by_kind.values() for leaf in leaves if leaf not in left_over]
    return [dealt[first::count] for first in range(count)] + [left_over] * bool(left_over)
