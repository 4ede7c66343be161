"""A BERT encoder on `Ragged`, with no padding anywhere, and its weights and tokenizer from the Hugging Face hub."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import apitensor as xp
from apitensor import nn, ragged
from apitensor.ragged import Ragged

_SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bert:
    """A pytree, so that it can be an argument of a jitted function. Weights keep the names of the checkpoint."""

    weights: dict[str, jax.Array]  # all but the layers'
    layers: dict[str, jax.Array]  # stacked, so that one layer is compiled for all
    heads: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(metadata={"static": True})

    @property
    def max_length(self) -> int:
        return len(self.weights["embeddings.position_embeddings.weight"])

    def __call__(self, tokens: Ragged, key_mask: Ragged | None = None) -> Ragged:
        """The last hidden state of each token. No token attends to those for which ``key_mask`` is false."""

        def embedded(table: str, ids: Any) -> jax.Array:
            return self.weights[f"embeddings.{table}_embeddings.weight"].at[ids].get(mode="fill")  # NaN past its end

        def layer(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
            def dense(name: str, x: jax.Array) -> jax.Array:
                return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

            q, k, v = (
                tokens.with_values(dense(f"attention.self.{name}", x).reshape(len(x), self.heads, -1))
                for name in ("query", "key", "value")
            )
            attended = ragged.attention(q, k, v, key_mask=key_mask).values.reshape(x.shape)
            x = self._norm(weights, "attention.output", dense("attention.output.dense", attended), x)
            return self._norm(
                weights, "output", dense("output.dense", nn.gelu(dense("intermediate.dense", x))), x
            ), None

        places = embedded("position", tokens.positions) + embedded("token_type", 0)
        x = self._norm(self.weights, "embeddings", embedded("word", tokens.values), places)
        return tokens.with_values(jax.lax.scan(layer, x, self.layers)[0])

    def _norm(self, weights: dict[str, jax.Array], name: str, x: jax.Array, residual: jax.Array) -> jax.Array:
        scale, offset = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return nn.layer_norm(x, scale, offset, residual=residual, eps=self.eps)


def load(model: str, dtype: Any = jnp.float32) -> tuple[Bert, Any]:
    """The encoder and its tokenizer. ``model`` is a name on the hub, or a folder with the same files."""

    def file(name: str) -> Path:
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    config = _SUPPORTED | json.loads(file("config.json").read_bytes())
    for key, supported in _SUPPORTED.items():
        if config[key] != supported:
            raise ValueError(f"its {key} is {config[key]!r}, and this encoder takes only {supported!r}")
    settings = json.loads(file("tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # as tokenizers 1.0 needs

    weights = {
        _usual_name(name): jnp.asarray(tensor, dtype) for name, tensor in xp.load(file("model.safetensors")).items()
    }
    prefixes = [f"encoder.layer.{number}." for number in range(config["num_hidden_layers"])]
    names = [name.removeprefix(prefixes[0]) for name in weights if name.startswith(prefixes[0])]
    layers = {name: jnp.stack([weights.pop(prefix + name) for prefix in prefixes]) for name in names}
    return Bert(weights, layers, config["num_attention_heads"], config["layer_norm_eps"]), tokenizer


def _usual_name(name: str) -> str:
    """A model with a head puts a prefix before the encoder's weights, and the first BERTs named a norm's otherwise."""
    return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
