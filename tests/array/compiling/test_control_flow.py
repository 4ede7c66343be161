"""`xp.loop`, `xp.loop_while` and `xp.when` do what Python's statements do."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp
from apitensor._array.ownership import SMALLEST_OWNED, peek_buffer

MODES = {"eager": lambda f: f, "xp.jit": xp.jit, "jax.jit": jax.jit, "disabled": jax.disable_jit()}
in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
TOP = 2**31 - 1


def indices_of(*bounds):
    seen, count = xp.zeros(6, dtype=xp.int32), xp.asarray(0)

    @xp.loop(*bounds)
    def _(i):
        seen[count] = i
        count[...] += 1

    return seen, count


@pytest.mark.usefixtures("x32")
def test_a_loop_takes_the_indices_of_range_with_concrete_or_traced_bounds():
    traced = xp.jit(indices_of)
    for bounds in [(1, 8, 3), (5, -2, -2), (3, 3, 1), (4, 0, 1), (TOP - 3, TOP, 2), (-TOP, TOP, 2**30)]:
        for seen, count in (indices_of(*bounds), traced(*bounds)):
            assert seen[: int(count)].tolist() == list(range(*bounds))
    assert int(traced(0, 5, 0)[1]) == 0


@pytest.mark.parametrize("mode", ["eager", "xp.jit", "jax.jit"])
def test_nested_bodies_are_traced_once_whatever_holds_their_arrays(mode):
    traces = []

    def program(x):
        state = types.SimpleNamespace(fields={"tail": x[1:]}, total=xp.zeros(()))

        def step(j):
            traces.append(None)
            state.total += x[j + 1]
            state.fields["tail"][j] += 1

        xp.loop(0, 2)(lambda _: xp.loop(0, 3)(lambda j: xp.when(j != 1)(lambda: step(j))))
        return x, state.total

    x, total = MODES[mode](program)(xp.arange(4.0))
    assert (x.tolist(), total.item(), len(traces)) == ([0, 3, 2, 5], 10, 1)


@in_every_mode
def test_exports_and_copies_keep_their_values_while_views_follow(mode):
    def program(x):
        exported, copied, view, octets = jnp.asarray(x), x.copy(), x[::-1], x.view(xp.uint8)
        jnp.asarray(view)  # which may be remembered

        @xp.loop(0, 2)
        def _(i):
            x[...] += copied + exported + jnp.asarray(view) + octets[0]

        return x, view, copied

    results = mode(program)(xp.asarray([1, 2], dtype=xp.int32))
    assert [x.tolist() for x in results] == [[22, 24], [24, 22], [1, 2]]


@in_every_mode
def test_a_while_loop_asks_before_each_step(mode):
    def collatz(n):
        steps = xp.asarray(0)

        @xp.loop_while(lambda: n != 1)
        def _():
            n[...] = xp.where(n % 2 == 0, n // 2, 3 * n + 1)
            steps[...] += 1

        return steps

    assert [mode(collatz)(xp.asarray(n)).item() for n in (1, 6)] == [0, 8]
    assert jax.vmap(collatz)(xp.asarray([1, 6, 27])).tolist() == [0, 8, 111]


def test_an_array_that_is_only_read_may_stay_concrete():
    x, size, picked = xp.zeros(4), xp.asarray(2), xp.asarray([False, False, True, True])

    @xp.loop(0, 3)
    def _(i):
        x[:size] += i
        x[picked] += xp.asarray([1.0, 2.0])

    assert x.tolist() == [3, 3, 3, 6]


@pytest.mark.parametrize("jit", [xp.jit, jax.jit])
def test_a_jitted_function_that_closes_over_a_constant_serves_before_in_and_after_loops(jit):
    x, ones, twos = xp.zeros(2), xp.ones(2), xp.full(3, 2.0)[1:]
    step = jit(lambda x: x + ones + jnp.asarray(twos))
    for _ in range(2):
        xp.loop(0, 2)(lambda _: xp.loop(0, 1)(lambda _: x.__setitem__(..., step(x) + ones + twos)))
    assert step(x).tolist() == [27, 27]


def test_integers_serve_jax_arrays_and_jax_loops():
    @xp.jit
    def program(x, table, n):
        xp.loop(0, n)(lambda i: x.__setitem__(i, table[i] + lax.fori_loop(i, n, lambda _, total: total + 10, 0)))

    program(x := xp.zeros(3), np.float32([1, 2, 3]), 2)
    assert x.tolist() == [21, 12, 0]


def test_an_eager_loop_works_in_place_and_exports_nothing():
    x, y = xp.zeros(SMALLEST_OWNED), xp.zeros(SMALLEST_OWNED)
    x[0] = y[0] = 1
    before = [peek_buffer(z).unsafe_buffer_pointer() for z in (x, y)]
    xp.loop(0, 3)(lambda i: x[1:].__setitem__(i, x[i] + y[0]))
    y[0] = 2
    assert x[:5].tolist() == [1, 2, 3, 4, 0]
    assert [peek_buffer(z).unsafe_buffer_pointer() for z in (x, y)] == before


def test_derivatives_pass_through_as_through_jax_loops():
    def power(x, construct):
        y = xp.ones(())
        construct(y)(lambda *_: y.__imul__(x))
        return jnp.asarray(y)

    assert jax.grad(power)(2.0, lambda y: xp.loop(0, 3)) == 12
    assert jax.grad(jax.grad(power))(2.0, lambda y: xp.loop(0, 3)) == 12
    assert jax.jacfwd(power)(2.0, lambda y: xp.loop_while(lambda: y < 10)) == 32
    branch = jax.vmap(jax.grad(lambda x: power(x, lambda y: xp.when(x > 0))))
    assert branch(jnp.array([-1.0, 1.0])).tolist() == [0, 1]


def test_a_variable_that_the_body_rebinds_is_refused_and_restored():
    u, v, total = first, second, _ = xp.zeros(2), xp.ones(2), 0.0

    def swap(_):
        nonlocal u, v
        u += 1
        u, v = v, u

    def add(i):
        nonlocal total
        total += v[i]

    for body, name in [(swap, "u"), (add, "total")]:
        with pytest.raises(TypeError, match=rf"binds '{name}' to another array.*s\[\.\.\.\] \+= value"):
            xp.loop(0, 2)(body)
    assert (u is first, v is second, total, u.tolist()) == (True, True, 0, [0, 0])


@pytest.mark.parametrize("jit", [xp.jit, jax.jit])
@pytest.mark.parametrize(
    ("program", "error", "remedy"),
    [
        (lambda x: 1 if x[0] > 0 else 2, jax.errors.TracerBoolConversionError, r"xp\.when.*xp\.loop_while"),
        (lambda x: range(x[0]), jax.errors.TracerIntegerConversionError, r"xp\.loop\(start"),
        (lambda x: xp.loop(0, 2)(range), jax.errors.TracerIntegerConversionError, r"xp\.loop\(start"),
        (lambda x: xp.loop(0, 2)(lambda k: x[k:]), IndexError, r"slices\.span.*a mask"),
        (lambda x: xp.loop(0, 2)(np.ones(2).__getitem__), jax.errors.TracerArrayConversionError, r"xp\.asarray"),
        (lambda x: xp.loop(0, 2)(lambda i: jnp.ones(2).__setitem__(i, 0)), TypeError, r"xp\.asarray"),
        (lambda x: len(x[x > 0]), TypeError, "assigned under the same mask"),
        (lambda x: lax.fori_loop(0, 2, lambda i, _: x.__setitem__(i, 0), None), RuntimeError, r"xp\.loop"),
        (lambda x: xp.loop(0, 2)(lambda _: jax.vmap(x.__iadd__)(x)), RuntimeError, "from outside"),
    ],
)
def test_what_cannot_be_traced_names_its_remedy(jit, program, error, remedy):
    with pytest.raises(error, match=remedy):
        jit(program)(xp.arange(3))


def test_the_remedy_is_named_for_jax_tracers_too():
    with pytest.raises(jax.errors.TracerIntegerConversionError, match=r"xp\.loop\(start"):
        xp.jit(lambda steps: range(steps))(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xp.loop(0, 2.0), TypeError, "stop is 2.0; it must be one integer"),
        (lambda: xp.loop(xp.arange(2), 2), TypeError, r"start is an array of shape \(2,\)"),
        (lambda: xp.loop(0, 2, 0), ValueError, "step is 0"),
        (lambda: xp.loop(0, 2**70), OverflowError, "loop"),
        (lambda: xp.loop(0, 2)(3), TypeError, "it must be a function"),
        (lambda: xp.loop_while(xp.asarray(True)), TypeError, "condition is of type Array; it must be a function"),
        (lambda: xp.loop_while(lambda: True)(lambda: None), ValueError, "would never end"),
        (lambda: xp.when(xp.ones(2) > 0), ValueError, r"shape \(2,\).*xp.any"),
        (lambda: xp.when(lambda: True), TypeError, "of type function"),
        (lambda: xp.jit(3), TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("jit", [xp.jit, jax.jit])
def test_a_body_cannot_write_past_the_border_of_jit(jit):
    x = xp.zeros(2)
    with pytest.raises(RuntimeError, match="from outside"):
        jit(lambda: xp.loop(0, 2)(lambda i: x.__setitem__(i, 1)))()
    np.testing.assert_array_equal(x, [0, 0])
