"""`Array` as a Python object and inside JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import apitensor as xp


def overwrite_first(x):
    x[0] = 10 * x[1]
    return x


def sharded(function):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("a",))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "vjp": lambda f: lambda x: jax.vjp(f, x)[0],
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[0],
    "scan": lambda f: lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=1)[0],
    "fori_loop": lambda f: lambda x: lax.fori_loop(0, 1, lambda _, carry: f(carry), x),
    "cond": lambda f: lambda x: lax.cond(True, f, lambda x: x, x),
    "shard_map": sharded,
    "jit of shard_map": lambda f: jax.jit(sharded(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_write_to_an_argument_is_local_to_the_transformed_function(name):
    x = xp.asarray([1.0, 2.0])
    x[1] = 2
    result = TRANSFORMS[name](overwrite_first)(x)
    assert isinstance(result, xp.Array)
    result[1] = 3
    assert (result.tolist(), x.tolist()) == ([20, 3], [1, 2])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_array_made_inside_a_transformation_takes_traced_values(name):
    def fill(x):
        made = xp.zeros(2)
        made[0] = 1
        made[1] = x[1]
        made += x
        return made

    assert TRANSFORMS[name](fill)(xp.asarray([1.0, 2.0])).tolist() == [2, 4]


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("statement", ["outer[0] = x[1]", "outer += x"])
def test_a_traced_write_into_an_outer_array_raises_and_leaves_it_usable(name, statement):
    outer = xp.zeros(2)
    outer[1] = 4

    def leak(x):
        exec(statement, {"outer": outer, "x": x})
        return x

    with pytest.raises(RuntimeError, match="from outside the transformed function"):
        TRANSFORMS[name](leak)(xp.ones(2))
    outer[0] = 3
    assert outer.tolist() == [3, 4]


def test_a_concrete_write_into_an_outer_array_under_jit_raises_too():
    outer = xp.zeros(2)
    outer[1] = 4
    with pytest.raises(RuntimeError, match="from outside the transformed function"):
        jax.jit(lambda: outer.__setitem__(0, 1))()
    assert outer.tolist() == [0, 4]


def test_everything_works_with_jit_disabled():
    with jax.disable_jit():
        result = overwrite_first(xp.asarray([1.0, 2.0]))
        assert isinstance(jax.tree.leaves(xp.asarray([1]))[0], jax.Array)
    assert result.tolist() == [20, 2]


def test_grad_differentiates_through_writes():
    value, gradient = xp.value_and_grad(lambda x: xp.sum(overwrite_first(x) ** 2))(xp.asarray([1.0, 2.0]))
    assert (type(value), type(gradient)) == (xp.Array, xp.Array)
    assert (value.item(), gradient.tolist()) == (404, [0, 404])
    assert xp.grad(xp.grad(lambda x: x**3))(xp.asarray(2.0)).item() == 12


def test_grad_keeps_writes_to_every_argument_local():
    def loss(x, held, *, named):
        held["scale"][0] = x[0]
        named += 1
        return xp.sum(x * held["scale"]), named

    scale, named = xp.ones(2), xp.zeros(())
    gradient, aux = xp.grad(loss, has_aux=True)(xp.asarray([3.0, 4.0]), {"scale": scale}, named=named)
    assert (gradient.tolist(), aux.item(), scale.tolist(), named.item()) == ([6, 1], 1, [1, 1], 0)


def test_grad_of_jax_arrays_gives_jax_arrays():
    value, gradients = xp.value_and_grad(lambda a, b: a * b, argnums=(0, 1))(2.0, jnp.asarray(3.0))
    assert all(isinstance(part, jax.Array) for part in (value, *gradients))
    assert (value, *gradients) == (6, 3, 2)


def test_jax_refuses_an_array_where_the_manual_says_and_jnp_asarray_is_the_way_out():
    x = xp.asarray(1.0)
    for attempt in [
        lambda out: jax.grad(lambda x: out(x * x))(x),
        lambda out: lax.add(out(x), out(x)),
        lambda out: lax.while_loop(lambda x: out(x < 2), lambda x: x + 1, x),
        lambda out: lax.fori_loop(0, 1, lambda _, carry: out(x + carry), jnp.asarray(x)),
    ]:
        with pytest.raises((TypeError, ValueError)):
            attempt(lambda x: x)
        assert float(attempt(jnp.asarray)) == 2


def test_an_operator_gives_the_kind_of_a_jax_left_side_and_otherwise_an_array():
    x = xp.ones(2, dtype=xp.float32)
    assert isinstance(jnp.ones(2) + x, jax.Array)
    for result in (x + jnp.ones(2), np.ones(2, "float32") + x, np.float32(1) + x, x + np.ones(2, "float32")):
        assert isinstance(result, xp.Array)
        assert result.tolist() == [2, 2]
    assert (x == None) is False  # noqa: E711


def test_tree_functions_keep_the_structure():
    tree = {"w": xp.ones(2)}
    for mapped in (jax.tree.map(xp.zeros_like, tree), jax.tree.map(lambda leaf: leaf.astype("int8"), tree)):
        assert jax.tree.structure(mapped) == jax.tree.structure(tree)
    assert jax.eval_shape(lambda tree: tree["w"][None], tree).shape == (1, 2)
    assert jax.hessian(lambda x: jnp.asarray(xp.sum(x**2)))(tree["w"]).tolist() == [[2, 0], [0, 2]]


def test_habitual_methods_agree_with_numpy():
    data = np.arange(6, dtype="float32").reshape(2, 3)
    x = xp.asarray(data)
    calls = ["astype('int8')", "reshape(3, 2)", "reshape((-1,))", "reshape(6)", "sum(1)", "mean(axis=0, keepdims=True)"]
    for call in [*calls, "min()", "max(0)", "any()", "all(1)", "copy()"]:
        np.testing.assert_array_equal(np.asarray(eval(f"x.{call}")), eval(f"data.{call}"), strict=True)
    assert (len(x), x.nbytes, [row.tolist() for row in x]) == (2, 24, data.tolist())
    assert x.block_until_ready() is x
    assert (np.sum(x), np.mean(x), np.max(x), np.min(x), np.all(x), np.any(x)) == (15, 2.5, 5, 0, False, True)


def test_a_0d_array_is_a_python_number():
    x = xp.asarray(3)
    assert (x.item(), int(x), float(x), complex(x), bool(x), "abcd"[x], f"{x:03d}") == (3, 3, 3, 3, True, "d", "003")
    for misuse in (len, iter, hash):
        with pytest.raises(TypeError):
            misuse(x)


def test_jit_sees_the_same_operations_as_with_jax_numpy():
    def layer(space, x):
        hidden = space.tanh(x @ x.mT * 0.5)[:, 1:]
        return hidden - space.sum(hidden, axis=-1, keepdims=True)

    def cost(space, x):
        return jax.jit(lambda x: layer(space, x)).lower(x).compile().cost_analysis()

    assert cost(xp, xp.ones((8, 8))) == cost(jnp, jnp.ones((8, 8)))
