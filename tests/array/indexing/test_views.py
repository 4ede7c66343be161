"""What aliases, where aliasing ends, and what a view costs."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import gmres

import apitensor as xp
from apitensor._array.ownership import peek_buffer
from apitensor.slices import span
from tests.array.test_array import TRANSFORMS
from tests.sharding.support import mesh_for, with_several_devices
from tests.support import compilations

DATA = np.arange(24, dtype="float32").reshape(4, 6)


def halve(a):
    a *= 0.5


@pytest.mark.parametrize(
    "statement",
    [
        "for row in x: row /= xp.sum(row)",
        "inner = x[1:-1, 1:-1]; inner[...] = 1",
        "flat = xp.reshape(x, (-1,)); flat[3] = 0",
        "halve(x[:, 0])",
        "x[1][2] = 9; x.T[0, 3] += 1",
        "x[1, 2, ...][...] = 9",
        "x[0], x[1] = x[1], x[0]",
        "one = x[1, 2]; one += 1; x[0, 0] = one",
        "for one in x[0]: one += 1",
        "x[[0, 1]][0] = 9; x[x > 3][0] = 9",
        "xp.reshape(x.T, (-1,))[0] = 9; xp.reshape(x, (-1,), copy=True)[1] = 9",
        "xp.reshape(x[:, ::2], (-1,), copy=False)[4] = -1",
        "x[1:] **= 2; x[:1] **= 0.5; x[::2] //= 2; x[:, 1] %= 3",
        "x[:, :4] @= x[:, 2:]",
        "x[:4, :4] += x[:4, :4].T",
        "x[1:] += xp.arange(6, dtype=xp.int16); x[:1] -= np.full(6, 0.5)",
        "x[None][:0] = 9; x[2:2] += 1; xp.reshape(x[:0], (3, 0, 2))[1] = 9",
    ],
)
def test_a_write_goes_where_it_goes_in_numpy(statement):
    ours, theirs = xp.asarray(DATA), DATA.copy()
    for space, x in ((xp, ours), (np, theirs)):
        exec(statement, {"xp": space, "np": np, "x": x, "halve": halve})
    np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def test_reshape_is_a_view_exactly_where_numpys_is():
    rng, data = np.random.default_rng(0), np.zeros((4, 1, 6, 4))
    entries = [slice(None)] * 3 + [slice(None, None, 2), slice(None, None, -1), slice(1, 3), 0]
    x, refused = xp.asarray(data), 0
    for _ in range(400):
        key = (*(entries[choice] for choice in rng.integers(len(entries), size=4)), ...)
        axes = tuple(rng.permutation(data[key].ndim).tolist() if rng.random() < 0.3 else range(data[key].ndim))
        theirs, ours = data[key].transpose(axes), xp.permute_dims(x[key], axes)
        shape = (*(side for side in rng.choice([1, 2, 3, 4], 1).tolist() if theirs.size % side == 0), -1)
        if np.shares_memory(theirs.reshape(shape), data) or not theirs.size:
            assert xp.reshape(ours, shape, copy=False).shape == theirs.reshape(shape).shape
            continue
        refused += 1
        with pytest.raises(ValueError, match="copy is False"):
            xp.reshape(ours, shape, copy=False)
    assert 100 < refused < 300


def test_real_and_imag_and_the_diagonal_are_views():
    z, expected = xp.asarray(DATA + 1j), DATA + 1j
    for space, array in ((xp, z), (np, expected)):
        real, imag = space.real(array), space.imag(array.T)
        real[1] = -1
        imag[2, [0, 3]] = 7
        imag[1:] *= 2
        space.real(real)[0, 0] = 5
    np.testing.assert_array_equal(np.asarray(imag.astype("float32")), np.asarray(xp.imag(z.T)), strict=True)
    for offset in (1, -2):
        diagonal = xp.linalg.diagonal(z.T, offset=offset)
        z += 100
        expected += 100
        np.testing.assert_array_equal(np.asarray(diagonal), np.diagonal(expected.T, offset), strict=True)
    np.testing.assert_array_equal(np.asarray(z), expected, strict=True)
    with pytest.raises(ValueError, match="read-only, since it is the imaginary part of a real array"):
        xp.imag(xp.ones(2))[1:] += 1


def test_the_views_that_are_attributes_take_assignment_and_in_place_operators():
    z, row = xp.asarray(DATA + 1j), np.arange(DATA.shape[1], dtype=DATA.dtype)
    z.imag = row
    z.real *= 2
    z.T += 1
    z.mT.imag -= 3
    np.testing.assert_array_equal(np.asarray(z), 2 * DATA + 1 + 1j * (row - 3))


def test_a_traced_position_is_bounded_by_the_view_and_not_by_its_base():
    @jax.jit
    def use(x, i):
        inner = x[2:6]
        read = xp.concat([inner[i][None], inner[span(i, 2)], inner[span(i, 2)][::-1][xp.asarray([0])]])
        inner[span(i, 2)] += 100
        inner[i, ...] *= -1
        return read, x

    for i, read, written in [
        (3, [5, 5, np.nan, np.nan], [2, 3, 4, -105]),
        (-1, [5, np.nan, 2, 2], [102, 3, 4, -5]),
        (4, [np.nan] * 4, [2, 3, 4, 5]),
        (2**31 - 1, [np.nan] * 4, [2, 3, 4, 5]),
    ]:
        actual, x = use(xp.arange(8.0), i)
        np.testing.assert_array_equal(actual, read)
        assert x.tolist() == [0, 1, *written, 6, 7]


def test_an_operator_reads_nan_through_a_traced_index_out_of_range():
    @jax.jit
    def add(x, i):
        x[0] += x[i]
        return x

    np.testing.assert_array_equal(add(xp.ones((2, 2)), 2), [[np.nan, np.nan], [1, 1]])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_aliasing_ends_at_the_border_of_a_transformation(name):
    def function(x):
        x[:1] += 1
        return x[::-1]

    base = xp.asarray([1.0, 2.0, 3.0])
    result = TRANSFORMS[name](function)(base[1:])
    result[0] = 9
    assert (result.tolist(), base.tolist()) == ([9, 3], [1, 2, 3])


@pytest.mark.parametrize("outer", ["jit", "jvp", "vmap"])
@pytest.mark.parametrize("inner", ["jvp", "vjp", "scan", "shard_map"])
def test_a_traced_view_can_be_captured_and_returned_by_an_inner_transformation(outer, inner):
    def function(x):
        backwards = x[::-1]
        x[0] = 5
        return TRANSFORMS[inner](lambda y: (y + jax.jit(xp.positive)(backwards))[::-1])(x)

    assert TRANSFORMS[outer](function)(xp.asarray([1.0, 2.0])).tolist() == [7, 7]


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_view_can_be_an_auxiliary_result(transform):
    def function(x):
        return jnp.sum(x * x), [(2 * x)[1:], xp.arange(3)[1:]]

    def results(x):
        return jax.grad(function, has_aux=True)(x)[1], jax.jvp(function, (x,), (x,), has_aux=True)[2]

    assert [[x.tolist() for x in aux] for aux in transform(results)(xp.ones(2))] == [[[2], [1, 2]]] * 2


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_captured_view_stays_concrete_and_cannot_be_written_to(name):
    flags, outer = xp.asarray([False, False, True]), xp.zeros(3)
    mask, tail = flags[1:], outer[1:]
    assert TRANSFORMS[name](lambda x: x + x[mask])(xp.asarray([1.0, 2.0])).tolist() == [3, 4]
    for statement in ("tail[0] = 1", "tail += 1", "outer *= 2", "outer[1:] = tail"):
        with pytest.raises(RuntimeError, match="from outside the transformed function"):
            TRANSFORMS[name](lambda x, s=statement: exec(s, {"tail": tail, "outer": outer}) or x)(xp.ones(2))
    tail += 1
    assert outer.tolist() == [0, 1, 1]


def test_a_write_to_an_argument_that_jax_grad_does_not_differentiate_raises():
    def loss(w, x):
        x *= 2
        return jnp.sum(w * x)

    w, x = jnp.ones(2), xp.asarray([1.0, 2.0])
    with pytest.raises(RuntimeError, match=r"jax.grad does not differentiate.*xp.grad"):
        jax.grad(loss)(w, x)
    assert [xp.grad(loss)(w, x).tolist() for _ in range(2)] == [[2, 4]] * 2


def test_an_array_that_left_a_transformation_concrete_can_be_written_to():
    made = []
    jax.grad(lambda w: made.append(xp.zeros(2)) or w)(1.0)
    made[0] += 1
    assert made[0].tolist() == [1, 1]


def test_a_shift_is_right_when_a_reshape_follows():
    def shift(x):
        x = x + 1
        x[1:] = x[:-1]
        return x[None]

    np.testing.assert_array_equal(jax.jit(shift)(xp.asarray(DATA)), shift(DATA))


def test_a_linear_function_that_updates_windows_can_be_transposed():
    def laplacian(u):
        u = xp.asarray(u)
        result = 3 * u
        result[1:] -= u[:-1]
        result[:-1] -= 0.5 * u[1:]
        return jnp.asarray(result)

    matrix = 3 * np.eye(5) - np.eye(5, k=-1) - 0.5 * np.eye(5, k=1)
    gradient = jax.grad(lambda b: gmres(laplacian, b)[0][0])(jnp.ones(5))
    np.testing.assert_allclose(gradient, np.linalg.inv(matrix)[0], rtol=1e-4)


def test_rearranging_works_on_symbolic_shapes():
    def rearrange(x):
        return xp.reshape(xp.flip(xp.expand_dims(x.T, axis=0), axis=1), (-1,))

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), "float32")
    exported = jax.export.export(jax.jit(lambda x: jnp.asarray(rearrange(xp.asarray(x)))))(symbolic)
    np.testing.assert_array_equal(exported.call(DATA), DATA.T[::-1].ravel())


def test_a_donated_view_leaves_its_base_and_a_donated_base_takes_its_views():
    step, x = jax.jit(lambda x: x + 1, donate_argnums=0), xp.zeros((2, 2))
    row, whole = x[0], x[...]
    for _ in range(2):
        assert (step(row).tolist(), step(whole).shape) == ([1, 1], (2, 2))
    step(x)
    reads = row.tolist, lambda: row + 1, lambda: whole + 1, lambda: jax.jit(lambda: row + 1)()
    for use in (*reads, lambda: row.__iadd__(1)):
        with pytest.raises(RuntimeError, match="a base takes its views with it; call copy"):
            use()
    assert repr(row) == "xp.Array(<deleted>, shape=(2,), dtype=float32)"


def test_a_view_is_read_once_for_any_number_of_exports_between_writes():
    x = xp.zeros((2, 2))
    row = x[0]
    first = jnp.asarray(row)
    assert jnp.asarray(row) is first
    x[0, 0] = 1
    assert (first.tolist(), jnp.asarray(row).tolist()) == ([0, 0], [1, 0])


def test_a_base_is_freed_with_its_last_view_and_without_the_collector():
    x = xp.zeros((2, 2))
    row, base = x[0], weakref.ref(x)
    row += 1
    gc.disable()
    try:
        del x
        assert base() is not None
        del row
        assert base() is None
    finally:
        gc.enable()


def test_making_a_view_compiles_nothing_and_using_it_compiles_once():
    x = xp.ones((7, 9, 11))
    with compilations() as made:
        views = [xp.reshape(xp.flip(x[i].T, axis=0)[1:, None], (2, 5, 9)) for i in range(7)]
    with compilations() as used:
        for i, view in enumerate(views):
            view + 1
            x[i, 1:3] += view[0, :2, :1]
    assert (len(made), len(used)) == (0, 2)


WINDOWS = {
    "row": lambda x: x[3],
    "transpose": lambda x: x.T,
    "reshape": lambda x: xp.reshape(x, (-1,)),
    "split of a window": lambda x: xp.reshape(x[:, 64:], (512, 7, 64)),
    "rows of another length": lambda x: xp.reshape(xp.reshape(x, (-1,))[3 : 3 + 511**2], (511, 511)),
    "diagonal": lambda x: xp.einsum("ii->i", x),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_small_write_through_a_view_neither_copies_nor_rewrites_the_base(name):
    def write(x):
        view = WINDOWS[name](x)
        view[1:3] += 1
        view[np.array([0, 5])] = 2
        return x

    x = write(xp.zeros((512, 512)))
    address = peek_buffer(x).unsafe_buffer_pointer()
    assert peek_buffer(write(x)).unsafe_buffer_pointer() == address
    compiled = jax.jit(write, donate_argnums=0).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 20


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("row += xp.ones((2, 4096), dtype=xp.int8)", ValueError),
        ("row += xp.ones((1, 4096), dtype=xp.int8)", ValueError),
        ("row /= 2", TypeError),
        ("row += 0.5", TypeError),
        ("row += 300", OverflowError),
        ("row += xp.asarray(300)", OverflowError),
        ("row **= -1", ValueError),
        ("row[:2] = [1, 2, 3]", ValueError),
        ("row[4096] = 1", IndexError),
        ("row[[0, 4096]] = 1", IndexError),
    ],
)
def test_a_write_through_a_view_that_raises_changes_nothing(statement, error):
    x = xp.zeros((8, 4096), dtype=xp.int8)
    x[1] = 5  # from here on the buffer would be donated
    with pytest.raises(error):
        exec(statement, {"xp": xp, "row": x[1]})
    assert xp.sum(x, axis=1).tolist() == [0, 5 * 4096, *[0] * 6]


def test_a_view_of_64_bit_data_keeps_them():
    x = xp.asarray(np.array([[2**40, 1], [2, 3]]))
    x[0] += 2**40
    x.T[1] = x[:, 0]
    assert (x.T + 1).tolist() == [[2**41 + 1, 3], [2**41 + 1, 3]]


@with_several_devices
def test_a_view_tells_its_own_device_and_writes_through_it_on_explicit_axes():
    assert xp.ones((2, 2), device=jax.devices()[1]).T.device == jax.devices()[1]
    sharding = jax.NamedSharding(mesh_for("explicit"), jax.P("rows"))
    x, expected = xp.asarray(DATA, device=sharding), DATA.copy()
    assert x.T.device.spec == xp.zeros_like(x.T).device.spec == jax.P(None, "rows")
    for array in (x, expected):
        array[1:] += array[:-1]
        array.T[2] = 1
    assert x.device.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(x, expected)


def test_a_carry_is_updated_through_a_traced_row_without_a_copy():
    def sweep(x):
        def step(i, x):
            x[i][1:] += x[i - 1][:-1]
            return x

        return lax.fori_loop(1, 512, step, x)

    x = xp.ones((512, 512))
    compiled = jax.jit(sweep, donate_argnums=0).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 20
    assert compiled(x)[-1, :3].tolist() == [1, 2, 3]
