"""`attention` against NumPy in float64, sequence by sequence."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor import ragged
from apitensor._compat import INTERPRETS_PLAIN_PALLAS
from apitensor.ragged import Ragged
from tests.ragged.attention_reference import Problem, dense_attention, in_float64
from tests.support import ON_GPU, compilations, kernels_in, lower_for_cuda

on_a_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.fixture
def path(path):
    if path == "interpret" and not INTERPRETS_PLAIN_PALLAS:
        pytest.skip("this JAX cannot interpret plain Pallas")
    return path


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual).astype(np.float64) - expected)


def assert_as_accurate_as_jax(problem):
    """In the result and in each gradient, within twice the error of `jax.nn.dot_product_attention`.

    Where a query sees one key, that softmax has a gradient of exactly 0, and ours a rounding error of float32.
    """
    results = problem.run()
    for actual, expected, peer in zip(results, in_float64(problem), dense_attention(problem), strict=True):
        assert actual.dtype == problem.dtype
        assert distance(actual, expected) <= 2 * distance(peer, expected) + 2**-21 * np.linalg.norm(expected)
    return results


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("dtype", "heads", "width", "options"),
    [
        ("bfloat16", (2, 2), 64, {}),
        ("float16", (2, 1), 32, {"causal": True}),
        ("bfloat16", (1, 1), 80, {"window": (70, 3)}),
        ("float16", (1, 1), 256, {"window": (None, 0), "masks_keys": True}),
        on_a_gpu("float16", (6, 6), 96, {"window": (0, None)}),
        on_a_gpu("bfloat16", (6, 3), 128, {"causal": True, "window": (5, 9), "masks_keys": True}),
        on_a_gpu("bfloat16", (3, 1), 192, {}),
        on_a_gpu("bfloat16", (3, 3), 16, {}),
    ],
)
def test_short_sequences_of_unequal_lengths(path, dtype, heads, width, options):
    lengths = [3, 0, 1, 70, 5, 2], [5, 4, 1, 90, 0, 1]
    assert_as_accurate_as_jax(Problem.draw(*lengths, heads, width, dtype, **options))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("width", "options"),
    [(96, {"causal": True}), *(on_a_gpu(width, {"window": (300, 140)}) for width in (64, 80, 128, 256))],
)
def test_long_sequences_which_take_several_warpgroups(path, width, options):
    lengths = ([700, 1, 1500], [600, 300, 1500]) if ON_GPU else ([200], [530])
    assert_as_accurate_as_jax(Problem.draw(*lengths, (1 + ON_GPU, 1), width, "bfloat16", **options))


@pytest.mark.parametrize("seed", range(4))
def test_any_lengths_and_masks_in_float32(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, rng.choice([3, 40, 400], (2, 5)))
    window = [None if rng.random() < 0.4 else int(rng.integers(0, 50)) for _ in "lr"]
    options = {"causal": bool(seed % 2), "window": window, "masks_keys": seed % 3 == 0, "precision": "highest"}
    assert_as_accurate_as_jax(Problem.draw(*lengths, (4, 2), 7, "float32", **options))


@pytest.mark.parametrize("scale", [-1e3, 1e12])
@pytest.mark.every_case
def test_large_logits_give_each_query_its_best_key(path, scale):
    problem = Problem.draw([40, 3], [70, 9], (1, 1), 16, "bfloat16", scale=scale)
    (result, *_, dv), (expected, *_, expected_dv) = problem.run(), in_float64(problem)
    np.testing.assert_allclose(np.float64(result), expected, atol=0.02, rtol=0.01)
    np.testing.assert_allclose(np.float64(dv), expected_dv, atol=0.02, rtol=0.01)


def test_a_query_with_no_allowed_key_gives_0_and_passes_no_gradient(path):
    problem = Problem.draw([4, 9], [140, 70], (1, 1), 16, "bfloat16")
    problem.options["key_mask"] = (np.arange(len(problem.k)) >= 130) & (np.arange(len(problem.k)) < 140)
    result, dq, dk, dv = assert_as_accurate_as_jax(problem)
    assert not any(np.any(x) for x in (result[4:], dq[4:], dk[:130], dk[140:], dv[:130], dv[140:]))


@pytest.mark.parametrize("lengths", [[5, 7, 50], on_a_gpu([800, 7, 900])], ids=["short", "long"])
@pytest.mark.every_case
@pytest.mark.filterwarnings("ignore:invalid value")  # from NumPy, in Pallas's interpreter
def test_what_is_not_finite_stays_in_its_own_sequence(path, lengths):
    problem, middle = Problem.draw(lengths, lengths, (1, 1), 128, "bfloat16"), slice(lengths[0], sum(lengths[:2]))
    run, clean = problem.compiled(), [problem.q, problem.k, problem.v, problem.cotangent]
    expected = run(*clean)
    for which, value in enumerate([np.inf, np.nan, -np.inf, np.nan]):
        spoilt = [x.at[sum(lengths) :].set(value) for x in clean]
        spoilt[which] = spoilt[which].at[middle.start + 2, 0, 3].set(value)
        for actual, wanted, depends in zip(run(*spoilt), expected, [which < 3, True, True, which != 2], strict=True):
            np.testing.assert_allclose(*(np.delete(np.float32(x), middle, 0) for x in (actual, wanted)), atol=2e-2)
            assert not (depends and np.isfinite(actual[middle]).all())


def test_a_masked_key_may_hold_anything(path):
    problem = Problem.draw([9], [30], (1, 1), 16, "bfloat16", masks_keys=True)
    run, is_allowed = problem.compiled(), problem.options["key_mask"][:, None, None]
    k, v = (jnp.where(is_allowed, x, jnp.nan) for x in (problem.k, problem.v))
    clean = run(problem.q, problem.k, problem.v, problem.cotangent)
    for actual, expected in zip(run(problem.q, k, v, problem.cotangent), clean, strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=2e-2, equal_nan=False)


@pytest.mark.every_case
@pytest.mark.parametrize("layout", ["split", "interleaved", "unaligned"])
def test_heads_cut_from_one_projection(path, layout):
    problem = Problem.draw([5, 70], [5, 70], (2, 2), 16, "bfloat16")
    parts = [problem.q, problem.k, problem.v]
    flat = jnp.concatenate([x.reshape(len(x), -1) for x in parts], axis=1)
    fused, cut = {
        "split": (flat, lambda x: jnp.split(x, 3, axis=1)),
        "interleaved": (jnp.stack(parts, axis=2), lambda x: [x[:, :, i] for i in range(3)]),
        "unaligned": (jnp.pad(flat, ((0, 0), (3, 0))), lambda x: jnp.split(x[:, 3:], 3, axis=1)),
    }[layout]

    @jax.jit
    def run(fused):
        result, pull_back = jax.vjp(lambda x: problem.attend(*(y.reshape(-1, 2, 16) for y in cut(x))), fused)
        return result, *cut(*pull_back(problem.cotangent))

    for actual, expected in zip(run(fused), in_float64(problem), strict=True):
        assert distance(actual.reshape(expected.shape), expected) < 0.005 * np.linalg.norm(expected)


def test_vmap_gives_each_member_its_own_offsets(path):
    problems = [Problem.draw(lengths, [4, 6], (1, 1), 16, "float16") for lengths in ([3, 8], [10, 1])]
    first = problems[0]

    def run(q, offsets):
        def attend(q, k, v):
            return ragged.attention(Ragged(q, offsets), *(Ragged(x, first.key_offsets) for x in (k, v))).values

        result, pull_back = jax.vjp(attend, q, first.k, first.v)
        return result, *pull_back(first.cotangent)

    results = jax.jit(jax.vmap(run))(jnp.stack([x.q for x in problems]), jnp.stack([x.query_offsets for x in problems]))
    for member, problem in enumerate(problems):
        for actual, expected in zip(results, in_float64(problem), strict=True):
            np.testing.assert_allclose(np.float64(actual[member]), expected, atol=1e-2)


def test_bad_traced_offsets_make_everything_nan(path):
    x, good = jnp.ones((8, 1, 16), jnp.bfloat16), jnp.array([0, 3, 6])

    @jax.jit
    def run(*offsets):
        result, pull_back = jax.vjp(lambda *x: ragged.attention(*map(Ragged, x, offsets)).values, x, x, x)
        return result, *pull_back(x)

    for side, offsets in itertools.product(range(3), [[1, 3, 6], [0, 5, 2], [0, 3, 2**31 - 1], [0, -(2**31), 6]]):
        assert all(jnp.isnan(x).all() for x in run(*(jnp.array(offsets) if i == side else good for i in range(3))))


@pytest.mark.gpu
def test_a_hundred_thousand_rows_beside_thousands_of_short_sequences_repeat_bit_for_bit(path):
    lengths = [*[1, 0, 13] * 1000, 100_000, 5]
    problem = Problem.draw(lengths, lengths, (2, 1), 64, "bfloat16", causal=True)
    run, arrays = problem.compiled(), (problem.q, problem.k, problem.v, problem.cotangent)
    results, last = run(*arrays), sum(lengths[:-1]) - 1
    assert all(jnp.array_equal(*pair) for pair in zip(results, run(*arrays), strict=True))
    q, k, v = (np.float64(x[last + 1 - 100_000 : last + 1, 0]) for x in arrays[:3])
    weights = np.exp(k @ q[-1] / 8)
    assert distance(results[0][last, 0], weights @ v / weights.sum()) < 0.01 * np.linalg.norm(
        weights @ v / weights.sum()
    )


def test_memory_follows_the_rows():
    def temporaries(rows):
        x, offsets = jax.ShapeDtypeStruct((rows, 4, 32), "float32"), jax.ShapeDtypeStruct((rows // 64,), "int32")
        loss = jax.grad(lambda x, offsets: ragged.attention(*[Ragged(x, offsets)] * 3).values.sum())
        return jax.jit(loss).lower(x, offsets).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**20) < 11 * temporaries(2**20 // 10)


def test_derivatives_of_the_first_and_second_order_with_a_learned_scale():
    with jax.enable_x64(True):
        problem = Problem.draw([3, 0, 40], [5, 2, 35], (2, 1), 3, "float64", window=(20, 4), masks_keys=True)
        arrays, rng = (problem.q, problem.k, problem.v), np.random.default_rng(1)
        direction = (*(jnp.asarray(rng.normal(size=x.shape)) for x in arrays), jnp.float64(0.7))

        def derivatives(attend, *point):
            gradient = jax.grad(lambda *x: jnp.sum(jnp.sin(attend(*x)) * problem.cotangent), range(4))
            along = jax.grad(lambda *x: sum(map(jnp.vdot, gradient(*x), direction)), range(4))
            return jax.tree.leaves([*(jax.jvp(f, point, direction) for f in (attend, gradient)), along(*point)])

        ours = jax.jit(functools.partial(derivatives, lambda *x: problem.attend(*x[:3], scale=x[3])))
        dense = jax.jit(functools.partial(derivatives, problem.attend_densely))
        for scale in map(jnp.float64, [0.3, 0.0, -2.0]):
            for actual, expected in zip(ours(*arrays, scale), dense(*arrays, scale), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def test_second_derivatives_pass_through_the_kernels(path):
    problem = Problem.draw([3, 9], [5, 7], (1, 1), 16, "float16")

    def curvature(attend, q, k):
        slope = jax.grad(lambda k: jnp.sum(attend(q, k, problem.v.astype(k.dtype)) * problem.cotangent))
        return jax.grad(lambda k: jnp.sum(slope(k) ** 2))(k)

    expected = curvature(problem.attend_densely, *(x.astype("float32") for x in (problem.q, problem.k)))
    actual = jax.jit(functools.partial(curvature, problem.attend))(problem.q, problem.k)
    assert distance(actual, np.float64(expected)) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("rows", "keys", "count"), [(0, 0, 0), (0, 3, 1), (3, 0, 1), (3, 3, 0)])
def test_nothing_to_attend_to_gives_zeros(rows, keys, count):
    q, k = (Ragged(jnp.ones((n, 2, 4)), [0, n][: count + 1]) for n in (rows, keys))
    np.testing.assert_array_equal(ragged.attention(q, k, k).values, np.zeros((rows, 2, 4), "float32"), strict=True)


def test_an_eager_loop_over_new_sizes_compiles_a_few_programs():
    with compilations() as programs:
        for rows in range(33, 60):
            x = Ragged(np.ones((rows, 1, 2), "float32"), [0, 4, rows])
            assert np.allclose(ragged.attention(x, x, x, scale=0.5).values, 1)
    assert len(programs) <= 3


def _sequences(shape=(6, 4, 8), offsets=(0, 2, 6), dtype="float32"):
    return Ragged(np.ones(shape, dtype), list(offsets))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": np.ones((6, 4, 8))}, TypeError, "q is of type ndarray; it must be a Ragged"),
        ({"q": _sequences((6, 32))}, ValueError, r"q.values has shape \(6, 32\)"),
        ({"k": _sequences(offsets=(0, 6))}, ValueError, "k holds 1 sequences and q holds 2"),
        ({"v": _sequences(offsets=(0, 6))}, ValueError, "v holds 1 sequences and k holds 2"),
        ({"v": _sequences(offsets=(0, 3, 6))}, ValueError, "v's offsets hold 3 at index 1, and k's hold 2"),
        ({"k": _sequences((6, 4, 7))}, ValueError, "k has width 7 and q has width 8"),
        ({"v": _sequences((6, 4, 7))}, ValueError, r"v.values has shape \(6, 4, 7\)"),
        ({"k": _sequences((6, 3, 8))}, ValueError, "k has 3 heads; their number must divide q's 4"),
        ({"v": _sequences(dtype="int32")}, TypeError, "v has dtype int32"),
        ({"window": (3, -1)}, ValueError, r"window\[1\] is -1"),
        ({"window": 3}, TypeError, r"window is 3; it must be None or a pair"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"key_mask": np.ones(6, "int32")}, TypeError, "key_mask has dtype int32; it must be bool"),
        ({"key_mask": np.ones(5, bool)}, ValueError, r"key_mask has shape \(5,\)"),
        ({"key_mask": _sequences((6,), (0, 1, 6), bool)}, ValueError, "key_mask's offsets hold 1 at index 1"),
        ({"scale": np.ones(2)}, ValueError, r"scale has shape \(2,\)"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=f"attention: {message}"):
        ragged.attention(**dict.fromkeys("qkv", _sequences()) | arguments)


@pytest.mark.kernels
def test_the_layers_of_a_model_share_one_lowering_of_each_kernel():
    def layers(x):
        for _ in range(3):
            x = ragged.attention(*[Ragged(x, [0, 9])] * 3).values
        return x.sum()

    assert len(kernels_in(lower_for_cuda(jax.grad(layers), jnp.ones((9, 1, 16), "bfloat16")))) == 3
