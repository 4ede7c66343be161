"""Under `xp.jit`, a function does to its arguments what it does to NumPy's."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from apitensor._array.ownership import SMALLEST_OWNED, peek_buffer
from tests.support import compilations

LARGE = SMALLEST_OWNED  # elements, so that writes reuse the buffer


@xp.jit
def bump(x, by=1):
    x[:2] += by


def address(x):
    return peek_buffer(x.block_until_ready()).unsafe_buffer_pointer()


def test_a_write_reuses_the_buffer_and_never_changes_an_export():
    x = xp.zeros(LARGE)
    earlier = jnp.asarray(x)
    bump(x)
    owned = address(x)
    bump(x[1:])
    xp.jit(xp.sum)(x)  # Reading is no export.
    xp.jit(lambda x: x.__setitem__(..., 2 * xp.flip(x)))(x)
    assert address(x) == owned
    later = np.asarray(x)
    bump(x)
    assert (earlier.sum(), later[-3:].tolist(), later[0], x[0].item()) == (0, [2, 4, 2], 0, 1)


def test_what_a_call_returns_or_copies_has_a_buffer_of_its_own():
    @xp.jit
    def copy(x, y):
        x[...] = y
        return jnp.asarray(x), jnp.asarray(y), x.copy()

    x, y = xp.zeros(LARGE), xp.zeros(LARGE)
    bump(y)
    results = copy(x, y)
    bump(x, 5), bump(y, 7)
    assert [float(z[0]) for z in (*results, x, y)] == [1, 1, 1, 6, 8]


def test_two_arrays_on_one_jax_array_stay_apart():
    shared = jnp.zeros(LARGE)
    x, y = xp.asarray(shared), xp.asarray(shared)
    xp.jit(lambda x, y: (bump(x), bump(y, 2)))(x, y)
    assert (x[0].item(), y[0].item(), shared[0]) == (1, 2, 0)


def test_a_loop_over_rows_traces_and_compiles_once():
    x, traces = xp.zeros((5, 3)), []
    fill = xp.jit(lambda row, value: traces.append(row.__setitem__(slice(1, None), value)))
    with compilations() as names:
        for i, row in enumerate(x):
            fill(row, i)
    assert (len(traces), len(names), x.tolist()) == (1, 1, [[0, i, i] for i in range(5)])


def test_results_alias_as_they_did_inside():
    @xp.jit
    def parts(x, y, i):
        new = x + 1
        return x, y, x[i], new, new.T

    x, y = xp.zeros((3, 2)), jnp.ones(2)
    same, other, row, new, turned = parts(x, y, -1)
    row[...], turned[0] = 4, 5
    assert same is x
    assert other is y
    assert (x.tolist(), new.tolist()) == ([[0, 0], [0, 0], [4, 4]], [[5, 1]] * 3)
    assert np.isnan(parts(x, y, 3)[2]).all()  # as any traced index that is out of range


def test_bits_in_another_dtype_follow_their_array_in_and_out():
    @xp.jit
    def write(x, octets):
        x[0] = 258
        return octets[:2].copy(), x.view(xp.uint16)

    x = xp.zeros(2, dtype=xp.uint32)
    seen, halves = write(x, x.view(xp.uint8))
    x[1] = 3
    assert (seen.tolist(), halves.tolist()) == ([2, 1], [258, 0, 3, 0])


def test_scalars_and_arrays_with_no_axes_keep_their_kinds():
    @xp.jit
    def add(x):
        x += 1
        return 2 * x

    array, scalar = xp.asarray(1.0), xp.ones(1).sum()
    result = alias = add(array)
    add(scalar)
    result += 1
    assert (array.item(), scalar.item(), alias.item(), result.item()) == (2, 1, 4, 5)


@pytest.mark.parametrize("wide", [False, True])
def test_a_number_gives_arrays_that_take_writes_and_widens_none(wide):
    @xp.jit
    def scaled(dt, n, x):
        y = -dt / n**2 * x
        y[0] = 0
        return y

    with jax.enable_x64(wide):
        result = scaled(2.0, 2, xp.ones(2, dtype=xp.float16))
    np.testing.assert_array_equal(np.asarray(result), np.float16([0, -0.5]), strict=True)


def test_writes_reach_arrays_in_containers_keywords_and_methods():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        fields: dict

        @xp.jit
        def step(self, *, rows):
            self.fields["u"] += 1
            rows.values[0] = 7

    state, rows = State({"u": xp.zeros(2)}), ragged.Ragged.from_lengths(xp.zeros(3), [1, 2])
    state.step(rows=rows)
    assert (state.fields["u"].tolist(), rows.values.tolist()) == ([1, 1], [7, 0, 0])


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": "n"}, {"static_argnums": [-1]}])
def test_static_arguments_are_taken_as_by_jax(static):
    @xp.jit(**static)
    def head(x, n):
        return x[: int(n)], xp.asarray(n)

    assert [head(xp.ones(3), n)[1].dtype.kind for n in (1, 1.0, True)] == ["i", "f", "b"]
    if static != {"static_argnums": [-1]}:
        assert head(xp.ones(3), n=2)[0].shape == (2,)
    with pytest.raises(ValueError, match="of type list; it must be hashable"):
        head(xp.ones(3), [1])


def _fail_on_the_host(x):
    return jax.pure_callback(lambda _: 1 / 0, jax.ShapeDtypeStruct((), "float32"), jnp.asarray(x[0]))


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (lambda x, frozen: x[LARGE], IndexError),
        (lambda x, frozen: bump(frozen), ValueError),
        (lambda x, frozen: "a result that is no array", TypeError),
        (lambda x, frozen: _fail_on_the_host(x), Exception),
    ],
)
def test_a_call_that_raises_changes_nothing(failure, error):
    x = xp.zeros(LARGE)
    bump(x)
    with pytest.raises(error):
        xp.jit(lambda x, frozen: (bump(x), failure(x, frozen)))(x, xp.broadcast_to(x, (2, LARGE)))
    assert x[:3].tolist() == [1, 1, 0]


def test_a_nan_that_jax_is_asked_to_find_changes_nothing():
    x = xp.zeros(LARGE)
    bump(x)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        xp.jit(lambda x: x.__itruediv__(x))(x)
    assert x[:3].tolist() == [1, 1, 0]


def test_a_write_to_an_array_that_is_no_argument_is_refused():
    x, y = xp.zeros(2), xp.zeros(2)
    for transformed in (xp.jit(lambda y: (bump(y), bump(x))), jax.vmap(lambda y: bump(x, y))):
        with pytest.raises(RuntimeError, match=r"pass the Array to a function under xp\.jit"):
            transformed(y)
    assert x.tolist() == y.tolist() == [0, 0]


@pytest.mark.usefixtures("x32")
def test_64_bits_are_never_narrowed():
    x = xp.asarray(np.array([2**40, 1]))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        bump(x)
    with jax.enable_x64(True):
        bump(x)
    assert x.tolist() == [2**40 + 1, 2]


def test_it_works_where_nothing_is_staged():
    def total(x):
        bump(x[1:], x[0])
        return xp.sum(x * x)

    x = xp.asarray([1.0, 2.0, 3.0])
    assert xp.grad(total)(x).tolist() == [16, 6, 8]
    assert jax.vmap(total)(x[None]).tolist() == [26]
    with jax.disable_jit():
        assert (total(x).item(), x.tolist()) == (26, [1, 3, 4])


def test_memory_that_was_lent_is_left_alone():
    host = np.asarray(jnp.zeros(LARGE, device=jax.devices("cpu")[0]))
    x = xp.asarray(host, device=jax.devices("cpu")[0], copy=False)
    bump(x)
    assert (host[0], x[0].item()) == (0, 1)


def test_each_call_and_each_loop_is_one_step_to_other_threads():
    x = xp.zeros(LARGE)

    def work(turn):
        if turn % 20 == 0:
            xp.loop(0, 1)(lambda _: bump(x))
        else:
            (bump if turn % 2 else xp.Array.__iadd__)(x[:2], 1)
        return np.asarray(x[:2]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert all(first == second for first, second in pool.map(work, range(100)))
    assert x[:3].tolist() == [100, 100, 0]
