"""The operands of late interaction, as the primitives, the kernels and the XLA path all take them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._descriptions.pairs import PairShape

PADDING = -1  # the id that names no document


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Search:
    """Arrays, their shapes, or their buffers in a kernel."""

    queries: Any  # [capacity, width]
    documents: Any  # rows of floats, or with `bits`, of packed codes
    query_offsets: Any
    document_offsets: Any
    scales: Any = None  # of each row of codes
    candidates: Any = None  # [queries, ids]; without them, every query meets every document
    bits: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def query_count(self) -> int:
        return len(self.query_offsets) - 1

    @property
    def document_count(self) -> int:
        return len(self.document_offsets) - 1

    @property
    def documents_per_query(self) -> int:
        """How many documents each query meets."""
        return self.document_count if self.candidates is None else self.candidates.shape[1]

    @property
    def shape(self) -> PairShape:
        return PairShape(1, len(self.queries), len(self.documents), None)

    @property
    def common_dtype(self) -> jnp.dtype:
        """The dtype that the queries and the documents promote to. Codes count as the dtype of their scales."""
        return jnp.promote_types(self.queries.dtype, (self.scales if self.bits else self.documents).dtype)

    @property
    def is_plain(self) -> bool:
        """Whether every query meets every document, and in the documents' own dtype."""
        return self.candidates is None and self.queries.dtype == self.documents.dtype

    def offsets_and_capacities(self, arrays: "Search") -> list[tuple[Any, int]]:
        """Both offsets, each with its capacity. That comes from ``arrays``, as an empty array's buffer has a row."""
        return [(self.query_offsets, len(arrays.queries)), (self.document_offsets, len(arrays.documents))]

    def replace(self, **changes: Any) -> "Search":
        return dataclasses.replace(self, **changes)


class Mentions(NamedTuple):
    """Where each document is named among the candidates."""

    query_offsets: Any
    places: Any  # in the flattened candidates, by document
    offsets: Any  # of each document's places
