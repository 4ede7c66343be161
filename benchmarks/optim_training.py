"""Whether moments of 8 bits train as those of 32 do, and stochastic rounding as a residual does.

Every model learns from Python's standard library.
"""

import argparse
import collections
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor import optim
from apitensor.demo import __main__ as demo
from apitensor.demo.corpus import words_of
from benchmarks.models import optim_transformer as transformer

SEEDS, BITS = (0, 1, 2), (32, 8)
# The dtype of the transformer's parameters, and the optimiser's options.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"{bits} bits": ("float32", {"moment_bits": bits}) for bits in BITS},
    **{f"8 bits, bfloat16, {x}": ("bfloat16", {"moment_bits": 8, "rounding": x}) for x in ("residual", "stochastic")},
}
_LAYERS, _STEPS, _WARM_UP, _RATE, _HELD_OUT_BATCHES = 2, 2000, 100, 1e-3, 32


def _passages() -> np.ndarray:
    """Runs of words, shuffled. The rarest words share the last number."""
    words = [
        word
        for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
        if not {"site-packages", "test"} & set(path.parts)
        for word in words_of(path.read_text("utf-8", "replace"))
    ]
    last, length = transformer.VOCABULARY - 1, transformer.LENGTH + 1
    numbers = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(last))}
    tokens = np.array([numbers.get(word, last) for word in words[: len(words) // length * length]], np.int32)
    return np.random.default_rng(0).permutation(tokens.reshape(-1, length))


def _trainer(options: dict[str, Any]) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def rate(count: jax.Array) -> jax.Array:
        return _RATE * jnp.minimum((count + 1) / _WARM_UP, 1 - count / _STEPS)

    opt = optim.adamw(rate, weight_decay=0.1, clip_norm=1.0, **options)
    loss = functools.partial(transformer.loss, dtype="bfloat16")

    def step(carry: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(carry[0], batch)
        return opt.step(carry[0], grads, carry[1]), value

    @jax.jit
    def train(params: Any, batches: jax.Array, held_out: jax.Array) -> tuple[jax.Array, jax.Array]:
        (params, _), losses = lax.scan(step, (params, opt.init(params)), batches)
        return losses[-_STEPS // 10 :].mean(), lax.map(functools.partial(loss, params), held_out).mean()

    return train


def _train_transformers() -> None:
    held_out, passages = np.split(_passages(), [_HELD_OUT_BATCHES * transformer.BATCH])
    held_out = held_out.reshape(_HELD_OUT_BATCHES, transformer.BATCH, -1)
    for name, (dtype, options) in VARIANTS.items():
        train = _trainer(options)
        for seed in SEEDS:
            batches = np.random.default_rng(seed).choice(passages, (_STEPS, transformer.BATCH))
            params = jax.tree.map(functools.partial(jnp.asarray, dtype=dtype), transformer.parameters(_LAYERS, seed))
            losses = train(params, batches, held_out)
            print(
                f"{name}, seed {seed}: loss {losses[0]:.4f} in the last tenth, {losses[1]:.4f} held out",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optim_training", description=__doc__)
    parser.add_argument("model", choices=["transformer", *demo.MODELS])
    model = parser.parse_args().model
    if model == "transformer":
        return _train_transformers()
    for bits in BITS:
        for seed in SEEDS:
            print(f"{bits} bits, seed {seed}:")
            with mock.patch.object(optim, "adam", functools.partial(optim.adam, moment_bits=bits)):
                demo.main(["--model", model, "--seed", str(seed)])


if __name__ == "__main__":
    main()
