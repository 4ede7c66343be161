"""Batches of sequences of different lengths, and the matching of one against another, with no padding in memory."""

from apitensor.ragged._attention.functions import attention
from apitensor.ragged._batches import batches
from apitensor.ragged._concat import concat
from apitensor.ragged._index import stored as _stored  # noqa: F401 (it registers the stored form)
from apitensor.ragged._index.index import Index
from apitensor.ragged._match.functions import match_matrix, match_size
from apitensor.ragged._match.matches import Matches
from apitensor.ragged._maxsim.functions import maxsim, maxsim_topk
from apitensor.ragged._quantized.quantized import Quantized, quantize
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._topk.functions import match_topk, topk_mean

__all__ = [
    "Index",
    "Matches",
    "Quantized",
    "Ragged",
    "attention",
    "batches",
    "concat",
    "match_matrix",
    "match_size",
    "match_topk",
    "maxsim",
    "maxsim_topk",
    "quantize",
    "topk_mean",
]
