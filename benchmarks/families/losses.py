"""The mean cross-entropy with its gradients, against XLA, torch.compile and Liger, and a language model's whole step.

The gradient of the last rows is checked.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from apitensor import nn
from benchmarks.families.slices import random
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import (
    Case,
    Contender,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models import language_model
from benchmarks.models.language_model import plain_cross_entropy
from benchmarks.models.nn_blocks import DTYPE

_ROWS = 16_384 if ON_GPU else 512
_HELD_OUT = held_out("losses", range(20_000, 100_000), range(512, 1537, 128))
# By the number of classes.
_WIDTHS = {50_257: 768, 128_256: 2048, _HELD_OUT[0]: _HELD_OUT[1]} if ON_GPU else {50_257: 64}
_TOLERANCE, _CHECKED_ROWS = 1e-2 if ON_GPU else 2e-5, 8


def _labels(rows: int, classes: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(0, classes, rows, np.int32))


def _last_slopes(logits: np.ndarray, labels: jax.Array) -> np.ndarray:
    is_label = np.arange(logits.shape[1]) == np.asarray(labels)[-_CHECKED_ROWS:, None]
    return (special.softmax(logits, axis=1) - is_label) / len(labels)


def _error_from(expected: np.ndarray) -> Callable[[Any], float]:
    return lambda results: relative_error(results[1][0][-_CHECKED_ROWS:], expected)


def _in_torch(name: str, loss: Callable[..., Any], arguments: Any, error: Callable[[Any], float]) -> Contender:
    def with_gradients(*tensors: Any) -> Any:
        moving = [x.detach().requires_grad_() for x in tensors[:-1]]
        value = loss(*moving, tensors[-1])
        return value, installed("torch").autograd.grad(value, moving)

    *tensors, labels = to_torch(arguments)
    return Contender(name, with_gradients, [*tensors, labels.long()], error, kind="torch")


def _liger() -> Any:
    return installed("liger_kernel") and installed("liger_kernel.transformers.functional")


def _of_logits(rows: int, classes: int) -> Iterator[Contender]:
    arguments = logits, labels = [2 * random((rows, classes), DTYPE), _labels(rows, classes)]
    error = _error_from(_last_slopes(to_float64(logits[-_CHECKED_ROWS:]), labels))
    for name, loss in ("apitensor", nn.cross_entropy), ("XLA", plain_cross_entropy):
        yield Contender(name, jax.value_and_grad(loss, (0,)), arguments, error)
    if ON_GPU and (torch := torch_on_this_device()):
        compiled = torch.compile(lambda x, labels: torch.nn.functional.cross_entropy(x.float(), labels), dynamic=False)
        yield _in_torch("torch.compile", compiled, arguments, error)
        if liger := _liger():
            yield _in_torch("Liger", liger.liger_cross_entropy, arguments, error)


def _of_a_linear_layer(classes: int, width: int) -> Iterator[Contender]:
    x, w = random((_ROWS, width), DTYPE), random((classes, width), DTYPE, 1) * (2 / math.sqrt(width))
    arguments, wide = [x, w, labels := _labels(_ROWS, classes)], to_float64(w)
    error = _error_from(_last_slopes(to_float64(x[-_CHECKED_ROWS:]) @ wide.T, labels) @ wide)
    losses: dict[str, Callable[..., Any]] = {
        "apitensor": nn.linear_cross_entropy,
        "apitensor, all logits": lambda x, w, labels: nn.cross_entropy(x @ w.T, labels),
        "XLA": lambda x, w, labels: plain_cross_entropy(x @ w.T, labels),
    }
    for name, loss in losses.items():
        yield Contender(name, jax.value_and_grad(loss, (0, 1)), arguments, error)
    if ON_GPU and (torch := torch_on_this_device()):
        cross_entropy = torch.nn.functional.cross_entropy
        compiled = torch.compile(lambda x, w, labels: cross_entropy((x @ w.T).float(), labels), dynamic=False)
        yield _in_torch("torch.compile", compiled, arguments, error)
        if liger := _liger():
            fused = functools.partial(liger.liger_fused_linear_cross_entropy, accum_dtype=torch.float32)
            yield _in_torch("Liger", fused, arguments, error)
            like_ours = functools.partial(fused, chunk_mem_const=math.ceil(4096 * classes / (_ROWS * width)))
            yield _in_torch("Liger, large chunks", like_ours, arguments, error)


def cases() -> Iterator[Case]:
    for classes, width in _WIDTHS.items():
        rows, size = _ROWS // 2, HELD_OUT if classes == _HELD_OUT[0] else f"{classes} classes"
        contenders, moved = functools.partial(_of_logits, rows, classes), 2 * rows * classes * jnp.dtype(DTYPE).itemsize
        yield Case(f"cross_entropy, {size}", contenders, _TOLERANCE, bytes=moved)
        contenders = functools.partial(_of_a_linear_layer, classes, width)
        yield Case(f"linear_cross_entropy, {size}", contenders, _TOLERANCE, flops=6 * _ROWS * classes * width)
    yield Case("a language model's step", language_model.contenders, 3 * _TOLERANCE)
