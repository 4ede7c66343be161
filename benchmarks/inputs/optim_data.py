"""Parameter trees for the optimiser benchmarks, and what float64 makes of them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import relative_error

RATE, WEIGHT_DECAY, MOMENTUM, CLIP_NORM = 1e-2, 0.1, 0.9, 1.0
EPS = 1e-4  # About the size of a clipped gradient. With a far smaller one, Adam's result would not show the clipping.

_SAMPLES_PER_LEAF = 64


def gpt2(width: int = 768, layers: int = 12) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + feed_forward) * layers, *norm]


def _resnet50() -> list[tuple[int, ...]]:
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            kernels += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            kernels += [(1, 1, channels, 4 * width)] * (block == 0)
            channels = 4 * width
    return [*(shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])), (2048, 1000), (1000,)]


TREES = {"gpt2": gpt2(), "resnet50": _resnet50(), "adapters": [(4096, 8), (8, 4096)] * 224}
TREES[HELD_OUT] = gpt2(*held_out("optim", range(256, 641, 64), range(4, 13)))
TREES["resnet50 (awkward)"] = [(math.prod(shape) - 3,) for shape in TREES["resnet50"]]


def descend(rule: str, x: np.ndarray, g: np.ndarray, steps: int) -> np.ndarray:
    """``x`` after ``steps`` steps with the same gradient."""
    first, second = np.zeros_like(x), np.zeros_like(x)
    for step in range(1, steps + 1):
        if rule == "sgd":
            first = direction = g + MOMENTUM * first
        elif rule == "rmsprop":
            second = 0.9 * second + 0.1 * g**2
            direction = g / (np.sqrt(second) + EPS)
        else:
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
            direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + EPS) + WEIGHT_DECAY * x
        x = x - RATE * direction
    return x


def _samples(leaves: Sequence[Any]) -> np.ndarray:
    """Elements from all over each leaf, its first and last included."""
    flat = (np.asarray(x.detach().cpu() if hasattr(x, "detach") else x).reshape(-1) for x in leaves)
    return np.concatenate([x[np.linspace(0, len(x) - 1, _SAMPLES_PER_LEAF).astype(int)] for x in flat]).astype(float)


class Model:
    """Random float32 parameters and gradients for one of `TREES`."""

    def __init__(self, name: str) -> None:
        rng = np.random.default_rng(0)
        block = rng.standard_normal(2**20 + 7, np.float32)
        pool = np.resize(block, len(block) + max(map(math.prod, TREES[name])))
        params, grads = (
            [pool[rng.integers(len(block)) :][: math.prod(shape)].reshape(shape) for shape in TREES[name]]
            for _ in range(2)
        )
        self.params, self.grads = jax.device_put((params, grads))
        self._x, self._g = _samples(params), _samples(grads)
        self._norm = math.sqrt(sum(np.einsum("i,i", g.ravel(), g.ravel(), dtype=float) for g in grads))

    def error(self, rule: str, clip: bool, steps: int, params: Sequence[Any]) -> float:
        """That of the change which ``steps`` steps made."""
        g = self._g * (min(1, CLIP_NORM / self._norm) if clip else 1)
        return relative_error(_samples(params) - self._x, descend(rule, self._x, g, steps) - self._x)


model = functools.lru_cache(maxsize=1)(Model)
