"""match_matrix under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ragged.reference import Batch, flat, gradients, match, matrices, random_batch
from tests.support import assert_close, not_interpreted

SIZE = 100
BATCHES = [
    random_batch(seed, *lengths, capacities=(9, 10))
    for seed, lengths in enumerate([([3, 4], [5, 2]), ([0, 8], [1, 6]), ([2, 2], [9, 0])])
]
BATCH = BATCHES[0]


def values(*operands):
    return match(*operands, size=SIZE).values


def expected_values(batch):
    return flat(matrices(batch), SIZE)


def stacked(field, axis=0):
    return jnp.stack([batch.on_device("float32")[field] for batch in BATCHES], axis)


def test_vmap_gives_each_member_its_own_offsets_and_sums_the_gradient_of_a_shared_w(path):
    members = [batch._replace(w=BATCH.w) for batch in BATCHES]

    def mapped(x, w):
        return jax.vmap(values, (2, None, 0, 0, 1))(x, w, stacked(2), stacked(3), stacked(4, axis=1))

    result, pull_back = jax.vjp(jax.jit(mapped), stacked(0, axis=2), jnp.asarray(BATCH.w, "float32"))
    assert_close(result, [expected_values(member) for member in members], 1e-5)
    dx, dw = pull_back(jnp.ones_like(result))
    expected = [gradients(member, np.ones(SIZE)) for member in members]
    assert_close(dx, np.stack([g[0] for g in expected], axis=2), 1e-5)
    assert_close(dw, sum(g[1] for g in expected), 1e-5)


def test_nested_vmaps_of_a_gradient_map_different_operands(path):
    x, _, y, *offsets = BATCH.on_device("float32")
    slope = jax.grad(lambda y, w, scale: values(scale * x, w, y, *offsets).sum())
    result = jax.jit(jax.vmap(jax.vmap(slope, (None, 0, None)), (None, None, 0)))(y, stacked(1), jnp.array([1.0, -2.0]))
    expected = np.stack([gradients(BATCH._replace(w=other.w), np.ones(SIZE))[2] for other in BATCHES])
    assert_close(result, [expected, -2 * expected], 1e-5)


@pytest.mark.not_interpreted
def test_the_gradient_of_a_shared_y_sums_over_a_vmap(path):
    x, _, y, *offsets = BATCH.on_device("float32")
    result = jax.grad(lambda y: jax.vmap(lambda w: values(x, w, y, *offsets))(stacked(1)).sum())(y)
    assert_close(result, sum(gradients(BATCH._replace(w=other.w), np.ones(SIZE))[2] for other in BATCHES), 1e-5)


def test_vmap_over_no_members(path):
    x, w, y, *offsets = BATCH.on_device("float32")
    assert jax.vmap(lambda w: values(x, w, y, *offsets))(w[None][:0]).shape == (0, SIZE)


@pytest.mark.not_interpreted
def test_jvp_is_the_sum_over_the_operands(path):
    direction = random_batch(9, [3, 4], [5, 2], capacities=(9, 10))
    *primals, x_offsets, y_offsets = BATCH.on_device("float32")
    _, tangent = jax.jvp(lambda *a: values(*a, x_offsets, y_offsets), primals, list(direction.on_device("float32")[:3]))
    terms = [expected_values(BATCH._replace(**{name: getattr(direction, name)})) for name in "xwy"]
    assert_close(tangent, sum(terms), 1e-5)


@pytest.mark.parametrize("outer", ["forward", not_interpreted("reverse")])
def test_second_derivatives_agree_with_differences_of_the_numpy_gradient(path, outer):
    *primals, x_offsets, y_offsets = BATCH.on_device("float32")
    direction = [np.nan_to_num(a) for a in random_batch(9, [3, 4], [5, 2], capacities=(9, 10))[:3]]

    def numpy_gradient(step):
        moved = Batch(*(a + step * d for a, d in zip(BATCH[:3], direction, strict=True)), *BATCH[3:])
        return gradients(moved, np.cos(expected_values(moved)))

    slope = jax.grad(lambda a: match(*a, x_offsets, y_offsets, size=SIZE, activation=jnp.sin).values.sum())
    vector = [jnp.asarray(d, "float32") for d in direction]
    if outer == "forward":
        result = jax.jit(lambda a: jax.jvp(slope, (a,), (vector,))[1])(primals)
    else:
        result = jax.jit(lambda a: jax.vjp(slope, a)[1](vector)[0])(primals)
    for product, after, before in zip(result, numpy_gradient(1e-6), numpy_gradient(-1e-6), strict=True):
        assert_close(product, (after - before) / 2e-6, 1e-5)


def test_the_transpose_of_the_gradient_is_the_tangent(path):
    direction = random_batch(9, [3, 4], [5, 2], capacities=(9, 10))
    *primals, x_offsets, y_offsets = BATCH.on_device("float32")
    result, pull_back = jax.vjp(lambda *a: values(*a, x_offsets, y_offsets), *primals)
    (tangent,) = jax.linear_transpose(pull_back, result)(direction.on_device("float32")[:3])
    terms = [expected_values(BATCH._replace(**{name: getattr(direction, name)})) for name in "xwy"]
    assert_close(tangent, sum(terms), 1e-5)


def test_scan_and_checkpoint(path):
    @jax.checkpoint
    def add_batch(w, total, batch):
        x, y, x_offsets, y_offsets = batch
        return total + values(x, w, y, x_offsets, y_offsets).sum(), None

    def loss(w):
        return jax.lax.scan(lambda *a: add_batch(w, *a), 0.0, [stacked(field) for field in (0, 2, 3, 4)])[0]

    expected = sum(gradients(batch._replace(w=BATCH.w), np.ones(SIZE))[1] for batch in BATCHES)
    assert_close(jax.grad(loss)(jnp.asarray(BATCH.w, "float32")), expected, 1e-5)


def test_with_jit_disabled(path):
    with jax.disable_jit():
        assert_close(values(*BATCH.on_device("float32")), expected_values(BATCH), 1e-5)


def test_offsets_known_at_compile_time_need_no_size():
    result = jax.jit(lambda *a: match(*a, BATCH.x_offsets, BATCH.y_offsets).values)(*BATCH.on_device("float32")[:3])
    assert_close(result, flat(matrices(BATCH), BATCH.size), 1e-5)


def test_one_long_sequence_among_short_ones_needs_no_padded_memory():
    pairs, longest = 4000, 2000
    rows, size = 2 * pairs + longest, 2 * (4 * pairs + longest**2)
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(rows, 8), (8, 2, 8), (rows, 8)]]
    offsets = jax.ShapeDtypeStruct((pairs + 2,), "int32")
    slope = jax.grad(lambda *a: (match(*a, size=size).values ** 2).sum(), (0, 1, 2))
    assert jax.jit(slope).lower(*shapes, offsets, offsets).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * size


@pytest.mark.parametrize("kept", [1, 2])
def test_a_gradient_is_right_where_the_program_drops_the_others(path, kept):
    *operands, x_offsets, y_offsets = BATCH.on_device("float32")
    slopes = jax.grad(lambda *a: values(*a, x_offsets, y_offsets).sum(), (0, 1, 2))
    assert_close(jax.jit(lambda *a: slopes(*a)[kept])(*operands), gradients(BATCH, np.ones(SIZE))[kept], 1e-5)


def test_a_gradient_whose_fellows_were_dropped_can_be_differentiated():
    x, w, y, *offsets = BATCH.on_device("float32")
    slopes = jax.grad(lambda *a: values(*a, *offsets).sum(), (0, 1, 2))
    of_w = jax.grad(jax.checkpoint(lambda w: jnp.square(slopes(x, w, y)[2]).sum()))
    # That sum is quadratic in w, so a central difference is exact.
    direction = np.random.default_rng(0).normal(size=w.shape)
    ends = [np.square(gradients(BATCH._replace(w=BATCH.w + s * direction), np.ones(SIZE))[2]).sum() for s in (1, -1)]
    assert_close(np.vdot(jax.jit(of_w)(w), direction), (ends[0] - ends[1]) / 2, 1e-4)
