"""A batch for the match benchmarks: its ragged and padded forms, and what float64 makes of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from benchmarks.inputs.workloads import MatchWorkload
from benchmarks.measuring.harness import relative_error, to_float64

_CHECKED_PAIRS = 12


class MatchBatch:
    def __init__(self, workload: MatchWorkload, dtype: str) -> None:
        self.x_lengths, self.y_lengths, width, self.channels = workload
        self.x_offsets, self.y_offsets = (np.cumsum([0, *n]) for n in workload[:2])
        self.entry_offsets = np.cumsum([0, *(self.channels * self.x_lengths * self.y_lengths)])
        self.size = int(self.entry_offsets[-1])
        shapes = [(self.x_offsets[-1], width), (width, self.channels, width), (self.y_offsets[-1], width), (self.size,)]

        @jax.jit
        def draw(keys: jax.Array) -> list[jax.Array]:
            return [jax.random.normal(key, shape).astype(dtype) for key, shape in zip(keys, shapes, strict=True)]

        x, w, y, self.cotangent = draw(jax.random.split(jax.random.key(0, impl="rbg"), 4))
        self.x, self.w, self.y = ragged.Ragged(x, self.x_offsets), w / width, ragged.Ragged(y, self.y_offsets)
        self.checked = np.linspace(0, len(self.x) - 1, _CHECKED_PAIRS).astype(int).tolist()

    @functools.cached_property
    def _on_host(self) -> list[np.ndarray]:
        return [np.asarray(a) for a in (self.x.values, self.w, self.y.values, self.cotangent)]

    def pair(self, index: int) -> list[np.ndarray]:
        """x, w, y and the cotangent of one pair, in float64."""
        x, w, y, cotangent = self._on_host
        parts = (self.x_rows(x, index), w, self.y_rows(y, index), self.block(cotangent, index))
        return [to_float64(part) for part in parts]

    def x_rows(self, values: np.ndarray, index: int) -> np.ndarray:
        return values[self.x_offsets[index] : self.x_offsets[index + 1]]

    def y_rows(self, values: np.ndarray, index: int) -> np.ndarray:
        return values[self.y_offsets[index] : self.y_offsets[index + 1]]

    def block(self, values: np.ndarray, index: int) -> np.ndarray:
        entries = values[self.entry_offsets[index] : self.entry_offsets[index + 1]]
        return entries.reshape(self.channels, self.x_lengths[index], self.y_lengths[index])

    def matrices(self, index: int) -> np.ndarray:
        x, w, y, _ = self.pair(index)
        return x @ w.swapaxes(0, 1) @ y.T

    @functools.cached_property
    def _w_gradient(self) -> np.ndarray:
        pairs = map(self.pair, range(len(self.x)))
        return sum(x.T @ (cotangent @ y) for x, _, y, cotangent in pairs).swapaxes(0, 1)

    def forward_error(self, matrices_of: Callable[[int], Any]) -> float:
        return max(relative_error(matrices_of(index), self.matrices(index)) for index in self.checked)

    def gradient_error(self, dx_of: Callable[[int], Any], dw: Any, dy_of: Callable[[int], Any]) -> float:
        errors = [relative_error(dw, self._w_gradient)]
        for index in self.checked:
            x, w, y, cotangent = self.pair(index)
            errors.append(relative_error(dx_of(index), (cotangent @ y @ w.transpose(1, 2, 0)).sum(0)))
            errors.append(relative_error(dy_of(index), (cotangent.swapaxes(1, 2) @ (x @ w.swapaxes(0, 1))).sum(0)))
        return max(errors)


class Buckets:
    """The pairs in padded groups. A group's matrices are [pair, (row, T), column], which needs no transpose."""

    def __init__(self, batch: MatchBatch, x_widths: np.ndarray, y_widths: np.ndarray) -> None:
        self.batch = batch
        self.widths, group = np.unique(np.stack([x_widths, y_widths], 1), axis=0, return_inverse=True)
        self.members = [np.flatnonzero(group == index) for index in range(len(self.widths))]
        self.xs, self.ys, self.cotangents = [], [], []
        x, _, y, cotangent = batch._on_host
        for members, (rows, columns) in zip(self.members, self.widths, strict=True):
            self.xs.append(_pad([batch.x_rows(x, i) for i in members], (rows, x.shape[1])))
            self.ys.append(_pad([batch.y_rows(y, i) for i in members], (columns, y.shape[1])))
            blocks = [batch.block(cotangent, i).swapaxes(0, 1) for i in members]
            self.cotangents.append(_pad(blocks, (rows, batch.channels, columns), (-1, columns)))

    @classmethod
    def to_longest(cls, batch: MatchBatch) -> "Buckets":
        # Rounded up to a multiple of 8, which the matrix libraries need for their fastest kernels.
        return cls(batch, *(np.full(len(n), -(-n.max() // 8) * 8) for n in (batch.x_lengths, batch.y_lengths)))

    @classmethod
    def to_powers_of_two(cls, batch: MatchBatch) -> "Buckets":
        return cls(
            batch, *(np.maximum(8, 2 ** np.ceil(np.log2(n)).astype(int)) for n in (batch.x_lengths, batch.y_lengths))
        )

    def _member(self, groups: Sequence[Any], index: int) -> np.ndarray:
        (group,) = [g for g, members in enumerate(self.members) if index in members]
        return to_float64(groups[group][int(np.searchsorted(self.members[group], index))])

    def forward_error(self, groups: Sequence[Any]) -> float:
        def matrices_of(index: int) -> np.ndarray:
            padded = self._member(groups, index)
            padded = padded.reshape(-1, self.batch.channels, padded.shape[1]).swapaxes(0, 1)
            return padded[:, : self.batch.x_lengths[index], : self.batch.y_lengths[index]]

        return self.batch.forward_error(matrices_of)

    def gradient_error(self, gradients: Sequence[Any]) -> float:
        dxs, dw, dys = gradients
        return self.batch.gradient_error(
            lambda index: self._member(dxs, index)[: self.batch.x_lengths[index]],
            dw,
            lambda index: self._member(dys, index)[: self.batch.y_lengths[index]],
        )


def _pad(parts: list[np.ndarray], shape: tuple[int, ...], final_shape: tuple[int, ...] | None = None) -> jax.Array:
    padded = np.zeros((len(parts), *shape), parts[0].dtype)
    for slot, part in zip(padded, parts, strict=True):
        slot[tuple(map(slice, part.shape))] = part
    return jnp.asarray(padded.reshape(len(parts), *(final_shape or shape)))
