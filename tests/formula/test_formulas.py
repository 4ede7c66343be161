"""A caller's elementwise function is never taken for another, and compiles once however often it is made anew."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, ragged, slices
from tests.support import compilations

X = np.array([-2, 3], "float32")


def matched(function, x):
    """Each element is a sequence of its own, and is matched with a 1."""
    x, ones = ragged.Ragged(x[:, None], [0, 1, 2]), ragged.Ragged(np.ones((2, 1), "float32"), [0, 1, 2])
    return function(x, np.ones((1, 1, 1), "float32"), ones)


def fuse(fn, x):
    return nn.fuse(fn)(x)


def match_matrix(fn, x):
    return matched(functools.partial(ragged.match_matrix, activation=fn), x).values


def match_topk(fn, x):
    return matched(functools.partial(ragged.match_topk, ks=(1,), activation=fn), x).values[:, 0]


USERS = [fuse, slices.apply, match_matrix, match_topk]


def slopes(function):
    return lambda x: jax.vjp(function, x)[1](np.ones_like(X))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def reversed_gradient(x, k):
    return x


reversed_gradient.defvjp(lambda x, k: (x, None), lambda k, _, cotangent: (-k * cotangent,))


def with_slope(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, _, x: tangent * slope(x))
    return identity


@pytest.mark.parametrize("use", USERS)
def test_a_custom_gradient_is_not_taken_for_an_earlier_one(use):
    def slope(k):
        return jax.jit(slopes(functools.partial(use, lambda x: reversed_gradient(x, k))))(X).tolist()

    assert [slope(1), slope(2)] == [[-1, -1], [-2, -2]]


@pytest.mark.parametrize("number", [float, jnp.float32])
def test_what_a_rule_captures_tells_functions_apart(number):
    def slope(k):
        function = with_slope(lambda x: k)
        assert fuse(function, X).tolist() == X.tolist()
        return slopes(functools.partial(fuse, function))(X).tolist()

    assert [slope(number(k)) for k in (1, 2, 1)] == [[1, 1], [2, 2], [1, 1]]


def test_functions_that_differ_only_in_the_second_derivative_are_told_apart():
    def curvature(k):
        return slopes(slopes(functools.partial(fuse, with_slope(with_slope(lambda x: k)))))(X).tolist()

    assert [curvature(1.0), curvature(2.0)] == [[1, 1], [2, 2]]


def test_a_rule_that_fails_does_not_matter_until_it_is_used():
    function = with_slope(lambda x: 1 / 0)
    assert jax.jit(functools.partial(fuse, function))(X).tolist() == X.tolist()
    with pytest.raises(ZeroDivisionError):
        slopes(functools.partial(fuse, function))(X)


@pytest.mark.parametrize("use", USERS)
def test_what_a_jitted_helper_captures_tells_functions_apart(use):
    def scaled(k):
        helper = jax.jit(lambda x: k * x)
        return use(lambda x: helper(x), X).tolist()

    assert [scaled(jnp.float32(k)) for k in (1, 2)] == [[-2, 3], [-4, 6]]


@pytest.mark.parametrize("use", USERS)
def test_a_function_that_is_made_anew_with_other_numbers_compiles_once(use):
    use(functools.partial(nn.leaky_relu, alpha=0.125), X)
    with compilations() as compiled:
        results = [use(functools.partial(nn.leaky_relu, alpha=alpha), X).tolist() for alpha in (0.0, 0.5, 2)]
    assert (results, compiled) == ([[0, 3], [-1, 3], [-4, 3]], [])


def test_an_eager_gradient_through_a_custom_rule_and_a_changing_number_compiles_once():
    def slope(scale):
        return slopes(functools.partial(fuse, lambda x: scale * jax.nn.relu(x)))(X).tolist()

    slope(0.25)
    with compilations() as compiled:
        assert [slope(0.5), slope(3.0)] == [[0, 0.5], [0, 3]]
    assert compiled == []


def test_captured_integers_and_64_bit_numbers_keep_their_value():
    def shifted(x, step):
        return slices.apply(lambda v: v + step, xp.asarray(x)).tolist()

    assert [shifted(np.int32([1]), 2**30), shifted(np.float64([0]), 0.1)] == [[2**30 + 1], [0.1]]
    with compilations() as compiled:
        assert [shifted(np.int32([1]), -7), shifted(np.float64([0]), 1e300)] == [[-6], [1e300]]
    assert compiled == []
