"""Slice operations against XLA and PyTorch: windows of large arrays, two uses inside a compiled loop, and eager calls.

The destination is donated to XLA as it is to apitensor, and PyTorch writes in place. Results are checked on a sample of
rows, inside the window and on both sides of it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import apitensor as xp
from apitensor import slices
from apitensor.slices import span, view
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import Case, Contender, relative_error, to_float64, to_torch, torch_on_this_device
from benchmarks.measuring.timing import ON_GPU

TOLERANCE = {"bfloat16": 4e-3, "float32": 1e-6}


class Geometry(NamedTuple):
    side: int
    rows: int
    columns: int


REGULAR = Geometry(16384, 8192, 8000) if ON_GPU else Geometry(4096, 2048, 1960)
AWKWARD = Geometry(16381, 8191, 7993)
CACHE = (64, 4096, 8, 128) if ON_GPU else (64, 512, 8, 128)
TOKENS, GRID, SWEEPS = 128, REGULAR.rows, 8


class Workload(NamedTuple):
    """``windows`` holds the array and corner of the destination, which is in array 0, and then of each source."""

    operation: str
    windows: tuple[tuple[int, int, int], ...]
    row_step: int = 1
    traced: bool = False


_ODD = ((0, 3, 1), (1, 2, 3), (2, 6, 6))
WORKLOADS = {
    "add, aligned": Workload("add", ((0, 16, 256), (1, 0, 64), (2, 8, 128))),
    "add, odd offsets": Workload("add", _ODD),
    "add, traced offsets": Workload("add", _ODD, traced=True),
    "add, every second row": Workload("add", ((0, 0, 256), (1, 0, 64), (2, 0, 128)), row_step=2),
    "accumulate, odd offsets": Workload("add", ((0, 3, 1), (0, 3, 1), (1, 2, 3))),
    "copy within an array, aligned": Workload("copy", ((0, 16, -64), (0, 0, 64))),
    "copy within an array, odd offsets": Workload("copy", ((0, 3, -7), (0, 2, 3))),
    "fill, aligned": Workload("fill", ((0, 16, 256),)),
    "fill, odd offsets": Workload("fill", ((0, 3, 1),)),
}
FILL_VALUE = 2.5
_VALUES: dict[str, Callable[..., Any]] = {"add": lambda a, b: a + b, "copy": lambda a: a, "fill": lambda: FILL_VALUE}


def random(shape: tuple[int, ...], dtype: str, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


@functools.lru_cache(maxsize=1)
def _arrays(side: int, dtype: str) -> list[jax.Array]:
    return [random((side, side), dtype, seed) for seed in range(3)]


def _window_contenders(workload: Workload, geometry: Geometry, dtype: str) -> Iterator[Contender]:
    (side, rows, columns), step, operation = geometry, workload.row_step, workload.operation
    owners = [owner for owner, _, _ in workload.windows]
    corners = [(row, column if column >= 0 else side - columns + column) for _, row, column in workload.windows]
    indices = [np.s_[row : row + rows * step : step, column : column + columns] for row, column in corners]
    arrays = _arrays(side, dtype)[: max(owners) + 1]

    sample = np.array([0, 1, rows // 2, rows - 1])
    written, *read = (row + step * sample for row, _ in corners)
    neighbours = np.array([written[0] - 1, written[0] + 1, written[-1] + 1]) % side
    checked = np.append(written, np.setdiff1d(neighbours, np.arange(side)[indices[0][0]]))
    expected = to_float64(arrays[0][checked])
    values = (
        to_float64(arrays[n][at])[:, index[1]] for n, at, index in zip(owners[1:], read, indices[1:], strict=True)
    )
    expected[: len(sample), indices[0][1]] = _VALUES[operation](*values)

    def error(result: Any) -> float:
        return relative_error(result[checked], expected)

    def ours(*arguments: Any) -> jax.Array:
        *arrays, starts = arguments
        out, *sources = (
            view(arrays[owner])[span(row, rows, step), span(column, columns)]
            for owner, (row, column) in zip(owners, starts or corners, strict=True)
        )
        return slices.fill(out, FILL_VALUE) if operation == "fill" else getattr(slices, operation)(*sources, out=out)

    def plain(c: jax.Array, a: jax.Array) -> jax.Array:
        target = xp.asarray(c)
        target[indices[0]] += xp.asarray(a)[indices[2]]
        return jnp.asarray(target)

    def indexed(*arrays: jax.Array) -> jax.Array:
        sources = (arrays[owner][index] for owner, index in zip(owners[1:], indices[1:], strict=True))
        return arrays[0].at[indices[0]].set(_VALUES[operation](*sources))

    def sliced(*arguments: Any) -> jax.Array:
        *arrays, starts = arguments
        target, *others = starts or corners
        sources = (lax.dynamic_slice(arrays[n], at, (rows, columns)) for n, at in zip(owners[1:], others, strict=True))
        return lax.dynamic_update_slice(
            arrays[0], jnp.full((rows, columns), _VALUES[operation](*sources), dtype), target
        )

    def in_torch(*arrays: Any) -> Any:
        out, *sources = (arrays[owner][index] for owner, index in zip(owners, indices, strict=True))
        if operation == "add":
            torch.add(*sources, out=out)
        else:
            getattr(out, f"{operation}_")(*sources or [FILL_VALUE])
        return arrays[0]

    starts = jax.tree.map(jnp.int32, corners) if workload.traced else None
    yield Contender("apitensor", ours, (*arrays, starts), error, donate=1)
    if workload.windows[0] in workload.windows[1:]:
        yield Contender("apitensor, c[w] += a[w]", plain, arrays, error, donate=1)
    if geometry == AWKWARD:  # These are read against apitensor's own rate on the regular workload.
        return
    if not workload.traced:
        yield Contender("XLA .at[].set", indexed, arrays, error, donate=1)
    if step == 1:
        yield Contender("XLA dynamic slices", sliced, (*arrays, starts), error, donate=1)
    if torch := torch_on_this_device():
        yield Contender("PyTorch", in_torch, to_torch(arrays), error, kind="torch")


def _append_contenders(dtype: str) -> Iterator[Contender]:
    cache, tokens = random(CACHE, dtype), random((TOKENS, CACHE[0], *CACHE[2:]), dtype, 1)
    positions = np.random.default_rng(0).integers(1, CACHE[1] - TOKENS - 1, CACHE[0])
    around = np.s_[-1, positions[-1] - 1 : positions[-1] + TOKENS + 1]
    expected = to_float64(cache[around])
    expected[1:-1] = to_float64(tokens[:, -1])

    def decoding(name: str, append: Callable[..., jax.Array]) -> Contender:
        def decode(cache: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
            return lax.fori_loop(0, TOKENS, lambda step, cache: append(cache, tokens[step], positions + step), cache)

        arguments = (cache, tokens, jnp.asarray(positions))
        return Contender(name, decode, arguments, lambda result: relative_error(result[around], expected), donate=1)

    ours = jax.vmap(lambda cache, token, position: slices.copy(token, out=view(cache)[position]))
    yield decoding("apitensor", ours)
    if ON_GPU:
        yield decoding("apitensor, kernel", through_the_kernels(ours))
    yield decoding("XLA scatter", lambda cache, token, at: cache.at[jnp.arange(len(at)), at].set(token))
    yield decoding("XLA dynamic slices", jax.vmap(functools.partial(lax.dynamic_update_index_in_dim, axis=0)))


def through_the_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with xp.implementation("pallas"):
            return function(*arguments)

    return run


_INTERIOR = np.s_[1:-1, 1:-1]
_POINTS = (_INTERIOR, np.s_[:-2, 1:-1], np.s_[2:, 1:-1], np.s_[1:-1, :-2], np.s_[1:-1, 2:])


def _diffuse(centre: Any, north: Any, south: Any, west: Any, east: Any) -> Any:
    return 0.5 * centre + 0.125 * (north + south + west + east)


def _stencil_contenders(dtype: str) -> Iterator[Contender]:
    grid = random((GRID, GRID), dtype)
    expected = to_float64(grid[: SWEEPS + 8])
    for _ in range(SWEEPS):
        expected[_INTERIOR] = _diffuse(*(expected[point] for point in _POINTS))

    def sweeping(name: str, sweep: Callable[..., jax.Array]) -> Contender:
        def there_and_back(_: Any, grids: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            other = sweep(*grids)
            return sweep(other, grids[0]), other

        def run(*grids: jax.Array) -> Any:
            return lax.fori_loop(0, SWEEPS // 2, there_and_back, grids)

        return Contender(name, run, (grid, grid), lambda result: relative_error(result[0][:8], expected[:8]), donate=2)

    def interior(u: jax.Array) -> jax.Array:
        return _diffuse(*(u[point] for point in _POINTS))

    def padded(u: jax.Array, _: jax.Array) -> jax.Array:
        inside = jnp.pad(jnp.ones((GRID - 2, GRID - 2), bool), 1)
        return lax.optimization_barrier(jnp.where(inside, jnp.pad(interior(u), 1), u))

    def ours(u: jax.Array, into: jax.Array) -> jax.Array:
        return slices.apply(_diffuse, *(view(u)[point] for point in _POINTS), out=view(into)[_INTERIOR])

    yield sweeping("apitensor", ours)
    yield sweeping("XLA .at[].set", lambda u, into: into.at[_INTERIOR].set(interior(u)))
    yield sweeping("XLA dynamic slices", lambda u, into: lax.dynamic_update_slice(into, interior(u), (1, 1)))
    yield sweeping("XLA pad and select", padded)


def _eager_contenders() -> Iterator[Contender]:
    large, patch, corner = random((REGULAR.side,) * 2, "float32"), random((16, 16), "float32", 1), np.s_[5:21, 7:23]

    def error(result: Any) -> float:
        return relative_error(result[corner], to_float64(patch))

    handle = xp.asarray(large, copy=True)

    def ours() -> None:
        """Gives the harness nothing to wait for: that would export the array, and the next write would copy it."""
        slices.copy(patch, out=view(handle)[corner]).block_until_ready()

    yield Contender("apitensor", ours, (), lambda _: error(handle), "host")
    yield Contender("jax.numpy", lambda: large.at[corner].set(patch).block_until_ready(), (), error, "host")


def cases() -> Iterator[Case]:
    for dtype in ("float32", "bfloat16") if ON_GPU else ("float32",):
        itemsize, tolerance = jnp.dtype(dtype).itemsize, TOLERANCE[dtype]
        for geometry in (REGULAR, AWKWARD) if ON_GPU else (REGULAR,):
            for name, workload in WORKLOADS.items():
                yield Case(
                    f"{name}{' (awkward)' * (geometry == AWKWARD)}, {dtype}",
                    functools.partial(_window_contenders, workload, geometry, dtype),
                    tolerance,
                    bytes=len(workload.windows) * geometry.rows * geometry.columns * itemsize,
                )
        yield Case(f"{TOKENS} appends to a cache, {dtype}", functools.partial(_append_contenders, dtype), 0)
        stencil, moved = functools.partial(_stencil_contenders, dtype), 2 * SWEEPS * (GRID - 2) ** 2 * itemsize
        yield Case(f"{SWEEPS} sweeps of a stencil, {dtype}", stencil, SWEEPS * tolerance, bytes=moved)
    if ON_GPU:
        geometry = Geometry(*held_out("slices", range(11_000, 16_000), range(4000, 10_000), range(4000, 10_000)))
        contenders = functools.partial(_window_contenders, WORKLOADS["accumulate, odd offsets"], geometry, "bfloat16")
        yield Case(f"accumulate, {HELD_OUT}", contenders, TOLERANCE["bfloat16"], 6 * geometry.rows * geometry.columns)
    yield Case("eager 16×16 write, float32", _eager_contenders, 0)
