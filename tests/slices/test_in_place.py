"""What is changed, what is left alone, and when the destination's buffer is reused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp
from apitensor import slices
from apitensor._array.ownership import peek_buffer
from apitensor._compat import CPU_FUSES_ACROSS_BARRIERS
from apitensor.slices import span, view
from tests.support import KERNEL_PATH, ON_GPU, kernels_in, lower_for_cuda

SIDE = 1024
SQUARE = jax.ShapeDtypeStruct((SIDE, SIDE), "float32")


def address(x):
    return peek_buffer(x).unsafe_buffer_pointer()


def temporary_bytes(function, *arguments):
    return jax.jit(function, donate_argnums=0).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_an_array_is_updated_and_other_kinds_are_left_alone(path):
    handle, plain, host = xp.zeros(3), jnp.zeros(3), np.zeros(3, np.float32)
    assert slices.fill(view(handle)[1:], 1) is handle
    results = [slices.fill(view(x)[1:], 1) for x in (plain, host)]
    assert all(isinstance(x, jax.Array) for x in results)
    assert [x.tolist() for x in (handle, *results)] == [[0, 1, 1]] * 3
    assert plain.tolist() == host.tolist() == [0, 0, 0]
    assert isinstance(slices.copy(handle, out=plain), xp.Array)


def test_a_window_reads_its_array_at_the_call():
    x = xp.zeros(3)
    window = view(x)[1:]
    x[2] = 5
    assert slices.copy(window).tolist() == [0, 5]


def test_eager_writes_reuse_the_buffer_even_between_reads(path):
    x, y = xp.zeros(4096), xp.zeros(4096)
    addresses = set()
    for step in range(4):
        slices.add(view(x)[step : step + 8], view(y)[:8], out=view(x)[step : step + 8])
        slices.add(view(x)[:8], 1, out=view(y)[:8])
        addresses.add((address(x), address(y)))
    assert len(addresses) == 1


def test_what_was_exported_survives_a_write(path):
    x = slices.fill(xp.zeros(4096), 1)
    exported, copied = jnp.asarray(x), slices.copy(x)
    slices.fill(x, 2)
    slices.fill(x, 3)
    assert exported.tolist() == copied.tolist() == [1] * 4096


def test_new_positions_and_values_compile_nothing(caplog):
    x = xp.zeros((8, 8))
    slices.add(view(x)[0, 1:4], 0.5, out=view(x)[1, span(0, 3)])
    slices.add(view(x)[0, 1:4], 0.5, out=view(x)[1, span(0, 3)])
    with jax.log_compiles():
        slices.add(view(x)[1, 0:3], 1.5, out=view(x)[-1, span(5, 3)])
    assert "Compiling" not in caplog.text
    assert x[7, 5:].tolist() == [2, 2, 2]


def accumulate(c, row):
    window = view(c)[row, 1:-1]
    return slices.add(window, 1.0, out=window)


@pytest.mark.parametrize(
    "loop",
    [
        lambda c: lax.fori_loop(0, 5, lambda row, c: accumulate(c, row), c),
        lambda c: lax.scan(lambda c, row: (accumulate(c, row), None), c, jnp.arange(5))[0],
        lambda c: lax.fori_loop(0, 5, lambda row, c: slices.fill(view(c)[span(row, 2)], 1), c),
    ],
    ids=["fori_loop", "scan", "span"],
)
def test_a_loop_never_copies_its_destination(loop):
    with xp.implementation("pallas" if ON_GPU else "xla"):
        assert temporary_bytes(loop, SQUARE) < 4 * SIDE * SIDE / 50


def test_sweeps_of_a_stencil_never_copy_their_windows():
    def sweep(u, into):
        windows = view(u)[1:-1], view(u)[:-2], view(u)[2:]
        return slices.apply(lambda a, b, c: a + b * c, *windows, out=view(into)[1:-1])

    def there_and_back(_, grids):
        other = sweep(*grids)
        return sweep(other, grids[0]), other

    with xp.implementation("pallas" if ON_GPU else "xla"):
        needed = temporary_bytes(lambda grids: lax.fori_loop(0, 5, there_and_back, grids), (SQUARE, SQUARE))
    # The oldest JAX could overwrite a write's sources, so there each of the two sweeps stores its result first.
    stored_results = 2 * (CPU_FUSES_ACROSS_BARRIERS and not ON_GPU)
    assert needed < 4 * SIDE * SIDE * (stored_results + 1 / 50)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("source", "target", "launches"),
    [
        (np.s_[:512], np.s_[:512], 1),
        (np.s_[:512], np.s_[512:], 1),
        (np.s_[::2], np.s_[1::2], 1),
        (np.s_[:, :-513:-1], np.s_[:, :512], 1),
        (np.s_[:512], np.s_[511:-1], 2),
        (np.s_[511::-1], np.s_[:512], 2),
        (np.s_[0], np.s_[:512], 2),
    ],
)
def test_only_windows_that_can_overlap_take_a_temporary(source, target, launches):
    def add(x):
        return slices.add(view(x)[source], view(x)[source], out=view(x)[target])

    text = lower_for_cuda(add, SQUARE)
    assert kernels_in(text) == ["slices_apply"] * launches
    assert text.count("stablehlo.output_operand_alias<") == 1
    if ON_GPU:
        assert temporary_bytes(add, SQUARE) <= (launches - 1) * 4 * 512 * SIDE + 1024


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (2**31 + 2**20,)), ("float32", (2**15 + 16, 2**16))])
def test_a_window_past_element_two_to_the_31(dtype, shape):
    start, values = shape[0] - 9, jnp.arange(1, 9, dtype=dtype).reshape(-1, *[1] * (len(shape) - 1))

    def write(x, start):
        return slices.add(view(x)[span(start, 8)], values, out=view(x)[span(start, 8)])

    with xp.implementation(KERNEL_PATH):
        x = write(xp.zeros(shape, dtype=dtype), start)
        x = jax.jit(write, donate_argnums=0)(jnp.asarray(x), np.uint32(start))
        x = jax.jit(lambda x: write(x, start), donate_argnums=0)(x)
    tail = np.asarray(jax.jit(lambda x: lax.slice_in_dim(x, start - 1, None))(x)).reshape(10, -1)
    assert (tail == np.array([0, *range(3, 27, 3), 0])[:, None]).all()
    assert int(jax.jit(jnp.count_nonzero)(x)) == 8 * tail.shape[1]
