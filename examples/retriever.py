"""Queries and passages as a unit vector for each token, ready for late interaction.

A ColBERT checkpoint, which has a projection after its encoder, gets the input that it was trained on (Khattab and
Zaharia, 2020): a marker after [CLS], queries filled up with [MASK], and no vectors for a passage's punctuation. Any
other BERT gives its last hidden states.
"""

import string

import bert
import jax
import jax.numpy as jnp

from apitensor import nn, ragged
from apitensor.ragged import Ragged

_PROJECTION = "linear.weight"
_QUERY_MARKER, _PASSAGE_MARKER = "[unused0]", "[unused1]"
_QUERY_LENGTH = 32


class Retriever:
    def __init__(self, model: str) -> None:
        # Attention's kernels take 16 bits, which a CPU is slower with.
        self.encoder, self.tokenizer = bert.load(model, jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
        self.is_colbert = _PROJECTION in self.encoder.weights
        self.width = len(self.encoder.weights[_PROJECTION if self.is_colbert else "embeddings.LayerNorm.weight"])
        self._compiled_passages = jax.jit(self._passages)

    def passages(self, tokens: Ragged) -> Ragged:
        """``tokens`` start with [CLS] and end with [SEP]. An empty sequence stays empty."""
        return self._compiled_passages(self.encoder, tokens)

    def query(self, text: str) -> Ragged:
        tokens = self.tokenizer.encode(text).ids
        if not 2 < len(tokens) < self.encoder.max_length:
            raise ValueError(f"the query has {len(tokens) - 2} tokens; it must have 1 to {self.encoder.max_length - 3}")
        return jax.jit(self._query)(self.encoder, Ragged.from_list([tokens]))

    def _passages(self, encoder: bert.Bert, tokens: Ragged) -> Ragged:
        if not self.is_colbert:
            return encoder(tokens).map(nn.normalize)
        tokens = self._marked(tokens, _PASSAGE_MARKER)
        punctuation = jnp.array([*map(self.tokenizer.token_to_id, string.punctuation)])
        return _projected(encoder, tokens).filter(~jnp.isin(tokens.values, punctuation))

    def _query(self, encoder: bert.Bert, tokens: Ragged) -> Ragged:
        if not self.is_colbert:
            return encoder(tokens).map(nn.normalize)
        tokens = self._marked(tokens, _QUERY_MARKER)
        masks = [self.tokenizer.token_to_id("[MASK]")] * max(_QUERY_LENGTH - tokens.capacity, 0)
        expanded = ragged.concat([tokens, Ragged.from_list([masks])], axis=1)
        return _projected(encoder, expanded, expanded.with_values(expanded.positions < tokens.capacity))

    def _marked(self, tokens: Ragged, marker: str) -> Ragged:
        parts = [tokens[:, :1], 0 * tokens[:, :1] + self.tokenizer.token_to_id(marker), tokens[:, 1:]]
        return ragged.concat(parts, axis=1, capacity=tokens.capacity + len(tokens))


def _projected(encoder: bert.Bert, tokens: Ragged, key_mask: Ragged | None = None) -> Ragged:
    return (encoder(tokens, key_mask) @ encoder.weights[_PROJECTION].T).map(nn.normalize)
