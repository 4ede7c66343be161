"""A small transformer whose whole training step is timed. Parameters are float32, and products run in ``dtype``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measuring.timing import ON_GPU

WIDTH, VOCABULARY, BATCH, LENGTH = (512, 8192, 8, 256) if ON_GPU else (128, 512, 4, 64)
_HEAD_WIDTH = 64


def parameters(layers: int, seed: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return 0.02 * rng.standard_normal((rows, columns), np.float32)

    def dense(rows: int, columns: int) -> dict[str, np.ndarray]:
        return {"w": matrix(rows, columns), "b": np.zeros(columns, np.float32)}

    def norm() -> dict[str, np.ndarray]:
        return {"gain": np.ones(WIDTH, np.float32), "shift": np.zeros(WIDTH, np.float32)}

    def layer() -> dict[str, Any]:
        attention = {"before_attention": norm(), "qkv": dense(WIDTH, 3 * WIDTH), "mix": dense(WIDTH, WIDTH)}
        return attention | {"before_up": norm(), "up": dense(WIDTH, 4 * WIDTH), "down": dense(4 * WIDTH, WIDTH)}

    embeddings = {"tokens": matrix(VOCABULARY, WIDTH), "positions": matrix(LENGTH, WIDTH)}
    return jax.device_put(embeddings | {"layers": [layer() for _ in range(layers)], "last": norm()})


def tokens() -> jax.Array:
    return jnp.asarray(np.random.default_rng(1).integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32))


def _dense(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ p["w"] + p["b"]


def _norm(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * p["gain"] + p["shift"]


def loss(params: dict[str, Any], tokens: jax.Array, dtype: str) -> jax.Array:
    params = jax.tree.map(lambda p: p.astype(dtype), params)
    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for p in params["layers"]:
        heads = _dense(p["qkv"], _norm(p["before_attention"], x)).reshape(BATCH, LENGTH, -1, _HEAD_WIDTH)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += _dense(p["mix"], attended.reshape(x.shape))
        x += _dense(p["down"], jax.nn.gelu(_dense(p["up"], _norm(p["before_up"], x))))
    scores = jax.nn.log_softmax((_norm(params["last"], x) @ params["tokens"].T).astype(jnp.float32))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()
