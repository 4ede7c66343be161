"""The layer's loads, stores and copies, against NumPy's indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor.pallas.mosaic.exchange import SCRATCH, pick, running_sums
from apitensor.pallas.mosaic.launch import InPlace, launch
from apitensor.pallas.mosaic.memory import synchronise
from apitensor.pallas.mosaic.outbox import Outbox
from apitensor.pallas.mosaic.patches import Patches, Window
from apitensor.pallas.mosaic.registers import across_rows, column_numbers, lanes, row_numbers
from apitensor.pallas.mosaic.tiles import Ring, Tiles

pytestmark = pytest.mark.kernels


def numbers(dtype, *shape):
    return np.random.default_rng(0).integers(1, 120, shape).astype(jnp.dtype(dtype))


def store_whole(out, fragment):
    out.store(row_numbers(out.shape), column_numbers(out.shape), value=fragment)


@pytest.mark.parametrize(
    ("dtype", "length"), [("int8", 1), ("int8", 16), ("bfloat16", 1), ("float16", 4), ("float32", 8)]
)
def test_masked_lanes_load_zero_and_store_nothing(dtype, length):
    x = numbers(dtype, 200, length)

    def kernel(block, x, out):
        at = lanes(256)
        out.store(at, 0, value=x.load(199 - at, 0, mask=at < 150, length=length), mask=at < 200, length=length)

    expected = np.where(np.arange(200)[:, None] < 150, x[::-1], 0).astype(x.dtype)
    np.testing.assert_array_equal(jax.jit(lambda x: launch("test", kernel, [x], x, blocks=1))(x), expected)


@pytest.mark.parametrize(("position", "length"), [(8, 1), (-1, 1), (2, 4)])
def test_the_interpreter_refuses_a_stray_access(twin, position, length):
    if twin != "interpret":
        pytest.skip("a card does not check")

    def kernel(block, x, out):
        out.store(0, value=x.load(lanes() * 0 + position, length=length)[0, 0, 0])

    with pytest.raises(Exception, match="outside an array, or a vector that is not aligned"):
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
        new.store(0, value=changed.load(at.load(0)), mask=lanes() == 0)
        synchronise()
        changed.store(at.load(0), value=-1)

    x, at = numbers("int32", 2, 5), np.array([[1], [3]], np.int32)
    whole = x.copy() if axis == 0 else x[[0, 0]]
    run = jax.vmap(lambda x, at: launch("test", kernel, [at], [at, InPlace(x)], blocks=1), (axis, 0))
    new, changed = jax.jit(run)(x if axis == 0 else x[0], at)
    np.testing.assert_array_equal(new, np.take_along_axis(whole, at, 1))
    np.testing.assert_array_equal(changed, np.where(np.arange(5) == at, -1, whole))


def test_running_sums_and_reductions_along_rows():
    def kernel(block, x, fragment, sums, largest, scratch):
        (before, total), (_, rough) = running_sums([x.load(lanes()), x.load(lanes()).astype(jnp.float32)], scratch)
        (picked,) = pick([before], lanes() == 77, scratch)
        sums.store(lanes(), value=before + total + rough.astype(jnp.int32) + picked)
        store_whole(largest, across_rows(jnp.max, fragment.load(row_numbers((128, 16)), column_numbers((128, 16)))))

    x, fragment = numbers("int32", 128), numbers("float32", 128, 16)
    fragment[70, 5] = np.nan
    options = {"blocks": 1, "scratch": [SCRATCH]}
    sums, largest = jax.jit(lambda x, y: launch("test", kernel, [x, y], [x, y[:, :8]], **options))(x, fragment)
    np.testing.assert_array_equal(sums, np.cumsum(x) - x + 2 * x.sum() + x[:77].sum())
    np.testing.assert_array_equal(largest, np.tile(fragment.max(1, keepdims=True), 8))


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 72), ("bfloat16", 100), ("float16", 7), ("float32", 33)])
@pytest.mark.parametrize("may_overrun", [False, True])
def test_tiles_take_rows_from_anywhere_and_the_outbox_puts_them_back(dtype, width, may_overrun):
    x = numbers(dtype, 400, width)

    def kernel(block, x, out, tiles, outbox):
        def rows(step):
            return 64 * step, len(out) - 64 * step

        ring = Ring(5, lambda step, slot: tiles.fetch(slot, x, 3 + rows(step)[0], rows(step)[1]), [tiles])
        jax.lax.fori_loop(
            0, 5, lambda step, _: outbox.store_rows(out, *rows(step), 0, tiles[ring.take(step)].read()), None
        )

    scratch = Tiles.of(x, slots=3, rows=64, width=128, may_overrun=may_overrun), Outbox.of(x)
    result = jax.jit(lambda x: launch("test", kernel, [x], x[:301], blocks=1, scratch=scratch))(x)
    np.testing.assert_array_equal(result, x[3:304])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_window_at_any_alignment_is_read_transposed_and_written(dtype):
    x = numbers(dtype, 5003)

    def kernel(block, x, numbers, flat, transposed, patches, outbox):
        window = Window(*(numbers.load(i) for i in range(4)))
        slot = Ring(1, lambda _, slot: patches.fetch(slot, x, window), [patches]).take(0)
        store_whole(transposed, patches.read(slot, x, window, transposed=True))
        jax.lax.fori_loop(
            0, 40, lambda i, _: flat.store(i * 128 + lanes(), value=0, mask=i * 128 + lanes() < 5003), None
        )
        synchronise()
        writer = outbox.open(flat, window.start_of, window.rows, jnp.minimum(window.columns, 64))
        writer.write(0, patches.read(slot, x, window))

    scratch = Patches.of(x, slots=2, rows=64, columns=64), Outbox.of(x)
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
        flat, patch = np.zeros_like(x), np.zeros((64, 64), x.dtype)
        flat[at] = patch[: at.shape[0], : at.shape[1]] = x[at]
        for result, expected in zip(
            run(x, np.array([first, stride, rows, columns], np.int32)), (flat, patch.T), strict=True
        ):
            np.testing.assert_array_equal(result, expected)
