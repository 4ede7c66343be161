"""The layer's loads, stores and copies, against NumPy's indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor.pallas.gpu.epilogue import Epilogue, RowWriter
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import column_iota, reduce_rows, row_iota, strided_iota, thread_index
from apitensor.pallas.gpu.ptx.tiles import Tiles
from apitensor.pallas.gpu.reductions import SCAN_SCRATCH, block_scan
from apitensor.pallas.gpu.unaligned_tiles import Submatrix, UnalignedTiles

pytestmark = pytest.mark.kernels


def numbers(dtype, *shape):
    return np.random.default_rng(0).integers(1, 120, shape).astype(jnp.dtype(dtype))


def store_whole(out, fragment):
    out.store(row_iota(out.shape), column_iota(out.shape), value=fragment)


@pytest.mark.parametrize(
    ("dtype", "length"), [("int8", 1), ("int8", 16), ("bfloat16", 1), ("float16", 4), ("float32", 8)]
)
def test_masked_threads_load_zero_and_store_nothing(dtype, length):
    x = numbers(dtype, 200, length)

    def kernel(block, x, out):
        at = strided_iota(256)
        out.store(at, 0, value=x.load(199 - at, 0, mask=at < 150, length=length), mask=at < 200, length=length)

    expected = np.where(np.arange(200)[:, None] < 150, x[::-1], 0).astype(x.dtype)
    np.testing.assert_array_equal(jax.jit(lambda x: launch("test", kernel, [x], x, blocks=1))(x), expected)


@pytest.mark.parametrize("access", ["load", "store"])
@pytest.mark.parametrize(
    ("position", "length", "is_scalar"), [(8, 1, False), (-1, 1, False), (2, 4, False), (8, 1, True)]
)
def test_the_interpreter_refuses_a_stray_access(access, position, length, is_scalar):
    def kernel(block, x, out):
        at = position if is_scalar else thread_index() * 0 + position
        if access == "load":
            out.store(0, value=x.load(at, length=length).ravel()[0])
        else:
            out.store(0, value=x.load(0))
            out.store(at, value=1, length=length)

    with xp.implementation("interpret"), pytest.raises(Exception, match="outside an array, or a vector that is not"):
        np.asarray(jax.jit(lambda x: launch("test", kernel, [x], x, blocks=1))(np.ones(8, np.float32)))


def test_nested_vmaps_give_each_block_its_own_members():
    def kernel(block, a, b, out):
        out.store(block, value=a.load(block) * 1000 + b.load(0))

    a, b = numbers("int32", 2, 3), numbers("int32", 5, 2, 1)
    inner = jax.vmap(lambda a, b: launch("test", kernel, [a, b], a, blocks=3))
    np.testing.assert_array_equal(jax.jit(jax.vmap(inner, (None, 0)))(a, b), a * 1000 + b)


@pytest.mark.parametrize("axis", [None, 0])
def test_a_result_in_place_keeps_what_is_not_written(axis):
    def kernel(block, at, new, changed):
        new.store(0, value=changed.load(at.load(0)), mask=thread_index() == 0)
        sync_threads()
        changed.store(at.load(0), value=-1)

    x, at = numbers("int32", 2, 5), np.array([[1], [3]], np.int32)
    whole = x.copy() if axis == 0 else x[[0, 0]]
    run = jax.vmap(lambda x, at: launch("test", kernel, [at], [at, InPlace(x)], blocks=1), (axis, 0))
    new, changed = jax.jit(run)(x if axis == 0 else x[0], at)
    np.testing.assert_array_equal(new, np.take_along_axis(whole, at, 1))
    np.testing.assert_array_equal(changed, np.where(np.arange(5) == at, -1, whole))


def test_prefix_sums_and_reductions_along_rows():
    def kernel(block, x, fragment, sums, largest, scratch):
        (before, total), (_, rough) = block_scan(
            [x.load(thread_index()), x.load(thread_index()).astype(jnp.float32)], scratch
        )
        sums.store(thread_index(), value=before + total + rough.astype(jnp.int32))
        store_whole(largest, reduce_rows(jnp.max, fragment.load(row_iota((128, 16)), column_iota((128, 16)))))

    x, fragment = numbers("int32", 128), numbers("float32", 128, 16)
    fragment[70, 5] = np.nan
    options = {"blocks": 1, "scratch": [SCAN_SCRATCH]}
    sums, largest = jax.jit(lambda x, y: launch("test", kernel, [x, y], [x, y[:, :8]], **options))(x, fragment)
    np.testing.assert_array_equal(sums, np.cumsum(x) - x + 2 * x.sum())
    np.testing.assert_array_equal(largest, np.tile(fragment.max(1, keepdims=True), 8))


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 72), ("bfloat16", 100), ("float16", 7), ("float32", 33)])
@pytest.mark.parametrize("may_overrun", [False, True])
def test_tiles_take_rows_from_anywhere_and_the_epilogue_puts_them_back(dtype, width, may_overrun):
    x = numbers(dtype, 400, width)

    def kernel(block, x, out, tiles, epilogue):
        def rows(step):
            return 64 * step, len(out) - 64 * step

        pipeline = Pipeline(5, lambda step, stage: tiles.fetch(stage, x, 3 + rows(step)[0], rows(step)[1]), [tiles])
        jax.lax.fori_loop(
            0, 5, lambda step, _: epilogue.store_rows(out, *rows(step), 0, tiles[pipeline.wait(step)].read()), None
        )

    scratch = Tiles.of(x, stages=3, rows=64, width=128, may_overrun=may_overrun), Epilogue.of(x)
    result = jax.jit(lambda x: launch("test", kernel, [x], x[:301], blocks=1, scratch=scratch))(x)
    np.testing.assert_array_equal(result, x[3:304])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_submatrix_at_any_alignment_is_read_transposed_and_written(dtype):
    x = numbers(dtype, 5003)

    def kernel(block, x, numbers, flat, transposed, tiles, epilogue):
        matrix = Submatrix(*(numbers.load(i) for i in range(4)))
        stage = Pipeline(1, lambda _, stage: tiles.fetch(stage, x, matrix), [tiles]).wait(0)
        store_whole(transposed, tiles.read(stage, x, matrix, transposed=True))
        jax.lax.fori_loop(
            0,
            40,
            lambda i, _: flat.store(i * 128 + thread_index(), value=0, mask=i * 128 + thread_index() < 5003),
            None,
        )
        sync_threads()
        writer = RowWriter(epilogue, flat, matrix.start_of, matrix.rows, jnp.minimum(matrix.columns, 64))
        writer.write(0, tiles.read(stage, x, matrix))

    scratch = UnalignedTiles.of(x, stages=2, rows=64, columns=64), Epilogue.of(x)
    run = jax.jit(
        lambda x, at: launch("test", kernel, [x, at], [x, x[:4096].reshape(64, 64)], blocks=1, scratch=scratch)
    )
    for first, stride, rows, columns in [
        (0, 64, 64, 64),
        (3, 77, 70, 77),
        (5, 3, 9, 2),
        (4990, 13, 1, 13),
        (8, 17, 63, 9),
    ]:
        at = first + np.arange(min(rows, 64))[:, None] * stride + np.arange(min(columns, 64))
        flat, tile = np.zeros_like(x), np.zeros((64, 64), x.dtype)
        flat[at] = tile[: at.shape[0], : at.shape[1]] = x[at]
        for result, expected in zip(
            run(x, np.array([first, stride, rows, columns], np.int32)), (flat, tile.T), strict=True
        ):
            np.testing.assert_array_equal(result, expected)
