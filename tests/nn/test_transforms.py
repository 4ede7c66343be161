"""JAX's transformations, and `fuse`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import print_saved_residuals
from numpy.testing import assert_allclose

import apitensor as xp
from apitensor import nn
from apitensor.slices import view
from tests.nn.reference import ACTIVATIONS, check_value_and_gradient, normal
from tests.support import assert_close

_, silu, silu_slope = ACTIVATIONS["silu"]
snake = nn.fuse(lambda x, a: x + xp.sin(a * x) ** 2 / a)


def biased_silu(x, bias):
    return nn.silu(x, bias=bias)


def test_nested_vmap_over_any_axis_with_shared_operands(path):
    function = jax.vmap(jax.vmap(biased_silu, (1, None)), (None, 1))
    check_value_and_gradient(function, lambda x, b: silu(x.swapaxes(0, 1) + b.T[:, None, None]), (3, 4, 5), (5, 2))


def test_gradients_for_each_example(path):
    x, bias = normal((6, 3, 5), (5,))
    gradients = jax.jit(jax.vmap(jax.grad(lambda *a: biased_silu(*a).sum(), 1), (0, None)))(x, bias)
    assert_close(gradients, silu_slope(x + bias).sum(1), 1e-5)


def test_forward_mode(path):
    x, bias, dx, dbias = normal((3, 5), (5,), (3, 5), (5,))
    assert_close(jax.jvp(biased_silu, (x, bias), (dx, dbias))[1], silu_slope(x + bias) * (dx + dbias), 1e-5)


def test_scan_checkpoint_and_disabled_jit(path):
    def twice(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(nn.silu)(x), None), x, length=2)[0]

    assert_allclose(jax.jit(jax.grad(twice))(0.5), silu_slope(silu(0.5)) * silu_slope(0.5), rtol=1e-5)
    with jax.disable_jit():
        assert_allclose(jax.grad(nn.silu)(0.5), silu_slope(0.5), rtol=1e-5)


def test_the_backward_pass_keeps_only_the_inputs(capsys):
    def loss(gates, c, bias):
        return sum(x.sum() for x in nn.lstm_gates(gates, c, bias=bias))

    gates, c, bias = jnp.ones((7, 12), jnp.bfloat16), jnp.ones((7, 3), jnp.bfloat16), jnp.ones(12, jnp.bfloat16)
    print_saved_residuals(loss, gates, c, bias)
    kept = sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert kept == ["bf16[1,12]", "bf16[7,12]", "bf16[7,3]"]


def test_fuse_broadcasts_and_differentiates(path):
    def reference(x, a):
        return x + np.sin(a * x) ** 2 / a

    check_value_and_gradient(lambda x, a: snake(x, a + 4), lambda x, a: reference(x, a + 4), (3, 70, 9), (70, 1))
    check_value_and_gradient(jax.vmap(lambda x: snake(x, 0.5)), lambda x: reference(x, 0.5), (4, 3))


def test_fuse_has_second_derivatives_and_forward_mode(path):
    x, a = 0.3, 2.0
    hessian = jax.jit(jax.hessian(snake, (0, 1)))(x, a)
    assert_allclose(hessian[0], [2 * a * np.cos(2 * a * x), 2 * x * np.cos(2 * a * x)], rtol=1e-5)
    assert_allclose(jax.jvp(snake, (x, a), (1.0, 0.0))[1], 1 + np.sin(2 * a * x), rtol=1e-5)


def test_fuse_with_captured_values_integers_and_several_results(path):
    def function(x, k):
        scaled, _, activated = nn.fuse(lambda x, n: (k * x * n, x > 0, nn.silu(x)))(x, jnp.arange(3))
        return scaled, activated

    check_value_and_gradient(function, lambda x, k: (k * x * np.arange(3), silu(x)), (2, 3), ())


def test_fuse_rounds_16_bit_floats_once_and_takes_windows(path):
    x, difference = jnp.full(2, 256, jnp.bfloat16), nn.fuse(lambda x, y: (x + y) - x)
    assert difference(x, 0.75).tolist() == [0.75, 0.75]
    assert difference(x, 0.75).dtype == jnp.bfloat16
    assert difference(view(x)[0], 0.75, out=view(x)[1:]).tolist() == [256, 0.75]


def test_fuse_keeps_a_custom_derivative(path):
    rounding = jax.custom_vjp(lambda x: jnp.round(x))
    rounding.defvjp(lambda x: (jnp.round(x), x), lambda x, cotangent: (cotangent * x,))
    assert jax.grad(lambda x: nn.fuse(rounding)(x).sum())(jnp.array([0.25, 1.5])).tolist() == [0.25, 1.5]


def test_an_activation_may_be_fused_with_constants_and_results_of_any_kind():
    two = jnp.asarray(2.0)
    doubled = jax.jit(lambda x: two * x)
    x, y = normal((3, 5), (3, 5))
    with xp.implementation("xla"):
        product, positive, same, one = nn.fuse(lambda x, y: (doubled(nn.silu(x)) * y, x > 0, y, 1.0))(x, y)
    assert_close(product, 2 * silu(x) * y, 1e-5)
    assert_allclose([positive, same, one], [x > 0, y, np.ones_like(x)], rtol=1e-7)


def test_under_grad_a_fused_function_takes_its_value_from_its_rule(path):
    """As JAX does. This rule is wrong, so that it shows."""
    function = jax.custom_jvp(lambda x: x + 1)
    function.defjvp(lambda primals, tangents: (jnp.abs(*primals), 3 * tangents[0]))
    assert nn.fuse(function)(jnp.float32(-2)) == -1
    assert jax.value_and_grad(nn.fuse(function))(-2.0) == jax.value_and_grad(function)(-2.0) == (2, 3)
