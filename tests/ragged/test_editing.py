"""Taking, joining, shifting and combining sequences, against lists of NumPy arrays."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged
from apitensor.ragged._offsets import grouped
from tests.ragged.test_segments import SHORT, WITH_LONG, batch
from tests.support import assert_close


def sample(lengths=(2, 0, 3, 1), row=(2,), seed=0, spare=3):
    """A Ragged with NaN in its spare rows, and its sequences."""
    values, offsets = batch(lengths, row, spare=spare, seed=seed)
    return Ragged(values.astype("float32"), offsets), [values[a:b] for a, b in itertools.pairwise(offsets)]


def assert_holds(r, sequences, capacity=None, tolerance=0):
    rows = np.concatenate(sequences)
    assert r.lengths.tolist() == [len(x) for x in sequences]
    spare = np.zeros(((capacity or len(rows)) - len(rows), *rows.shape[1:]))
    assert_close(r.values, np.concatenate([rows, spare]), tolerance)


def test_segment_ids_and_positions():
    r, _ = sample(spare=2)
    for numbers in (lambda r: (r.segment_ids, r.positions), jax.jit(lambda r: (r.segment_ids, r.positions))):
        assert [x.tolist() for x in numbers(r)] == [[0, 0, 2, 2, 2, 3, 4, 4], [0, 1, 0, 1, 2, 0, 0, 0]]
    assert r.capacity == 8


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        (slice(1, None), [1, 2, 3]),
        (slice(None, None, -2), [3, 1]),
        ([2, 3, 2], [2, 3, 2]),
        (xp.asarray([3, 0]), [3, 0]),
        (jnp.array([True, False, False, True]), [0, 3]),
        ([False, True, True, False], [1, 2]),
    ],
)
def test_indexing(index, ids):
    r, sequences = sample()
    assert_holds(r[index], [sequences[i] for i in ids])


@pytest.mark.parametrize("count", [300, 12_000])
def test_few_ids_and_many_are_grouped_as_by_a_stable_sort(count):
    ids = np.random.default_rng(0).integers(-1, 60, count, np.int32)
    places, offsets = jax.jit(grouped, static_argnums=1)(ids, 50)
    expected = [np.flatnonzero(ids == i).tolist() for i in range(50)]
    assert [x.tolist() for x in np.split(np.asarray(places), offsets[1:])[:-1]] == expected


def test_nothing_can_be_selected():
    r, _ = sample()
    assert [(len(x), x.values.shape) for x in (r[:0], r[[]], r[:0][:])] == [(0, (0, 2))] * 3


@pytest.mark.parametrize(("lengths", "row", "dtype"), [(WITH_LONG, (3, 8), "bfloat16"), (SHORT, (), "float32")])
def test_take_with_traced_ids_sums_the_gradients_of_repeats(path, lengths, row, dtype):
    values, offsets = batch(lengths, row, dtype)
    ids = np.array([4, -1, 1, 4, 0, np.argmax(lengths), 4, 2], np.int32)
    spans = [np.arange(*((0, 0) if i == -1 else offsets[i : i + 2])) for i in ids]
    rows = np.concatenate(spans)
    cotangent = batch([len(rows)], row, dtype, spare=70, seed=1)[0]

    @jax.jit
    def both(values, offsets, ids, cotangent):
        def take(values):
            taken = Ragged(values, offsets).take(ids, capacity=len(cotangent))
            return taken.values, taken

        _, pull_back, taken = jax.vjp(take, values, has_aux=True)
        return taken, *pull_back(cotangent)

    taken, gradient = both(jnp.asarray(values, dtype), offsets, ids, jnp.asarray(cotangent, dtype))
    assert_holds(taken, [values[span] for span in spans], len(cotangent))
    expected = np.zeros(values.shape)
    np.add.at(expected, rows, cotangent[: len(rows)])
    assert_close(gradient, expected, 2**-8 if dtype == "bfloat16" else 1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_padding_of_a_search_takes_no_document(transform):
    documents, sequences = sample()
    _, ids = ragged.maxsim_topk(documents[:1], documents, 3, mask=[False, True, True, False])
    take = transform(lambda documents, ids: documents.take(ids, capacity=4))
    assert_holds(take(documents, ids[0]), [sequences[2], sequences[1], sequences[1]], 4)
    assert take(ragged.quantize(documents), ids[0]).lengths.tolist() == [3, 0, 0]


def test_padding_can_be_taken_from_no_sequences(path):
    taken = jax.jit(lambda r, ids: r.take(ids, capacity=2))(Ragged(jnp.ones((3, 2)), [0]), jnp.full(2, -1))
    assert_holds(taken, [np.zeros((0, 2))] * 2, 2)


@pytest.mark.parametrize("dtype", ["bool", "int16"])
def test_padding_and_back(path, dtype):
    rng = np.random.default_rng(0)
    padded, mask = rng.integers(0, 3, (5, 70, 3)).astype(dtype), rng.random((5, 70)) < [[0], [0.1], [1], [0.5], [0.9]]
    actual = jax.jit(lambda *x: Ragged.from_mask(*x).to_padded(71, fill=True))(padded, mask)
    expected = [np.pad(x[m], [(0, 71 - m.sum()), (0, 0)], constant_values=1) for x, m in zip(padded, mask, strict=True)]
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_to_padded_takes_the_longest_length_by_default():
    assert Ragged(np.arange(4), [0, 1, 3]).to_padded().tolist() == [[0, 0], [1, 2]]


def test_from_list_cuts_and_converts():
    r = Ragged.from_list([np.arange(5.0), jnp.arange(3), np.zeros(0)], max_length=2, dtype=xp.bfloat16)
    assert (r.values.dtype, [x.tolist() for x in r]) == ("bfloat16", [[0, 1], [0, 1], []])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_part_with_no_rows_has_no_say_in_the_dtype(transform):
    def build(ids):
        listed = [Ragged.from_list([ids, jnp.array([]), np.array([])], dtype=dtype) for dtype in (None, "int32")]
        return *listed, ragged.concat([Ragged.from_list([ids]), Ragged.from_list([jnp.array([])])])

    for r in transform(build)(jnp.array([16777217, 5])):
        assert (r.values.dtype, r.values.tolist()) == ("int32", [16777217, 5])
    assert Ragged.from_list([jnp.zeros(0, "int8")]).values.dtype == "int8"


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_concat_drops_spare_rows(transform):
    (a, first), (b, second) = sample(), sample([0, 4], seed=1)
    assert_holds(transform(lambda a, b: ragged.concat([a, b, a], capacity=17))(a, b), first + second + first, 17)
    gradient = jax.grad(lambda x: transform(ragged.concat)([a.with_values(x), b, a.with_values(x)]).values.sum())
    assert gradient(a.values)[:, 0].tolist() == [2] * 6 + [0] * 3


def test_a_document_added_after_spare_rows_gets_its_score():
    index = ragged.concat([Ragged.from_list([jnp.eye(2)], capacity=5), Ragged.from_list([jnp.full((1, 2), 6.0)])])
    assert ragged.maxsim(Ragged.from_list([jnp.eye(2)]), index).tolist() == [[2, 12]]


@pytest.mark.parametrize("n", [0, 1, -2, 2**40])
def test_shift(n):
    r, sequences = sample()
    expected = [np.array([x[i - n] if 0 <= i - n < len(x) else [7, 7] for i in range(len(x))]) for x in sequences]
    assert_holds(jax.jit(lambda r: r.shift(n, fill=7))(r), [x.reshape(-1, 2) for x in expected], r.capacity)


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_operators(operation):
    (r, left), (s, right), row = sample(), sample(row=(), seed=1, spare=1), np.float32([2, 3])
    assert_holds(operation(r, s), [operation(x, y[:, None]) for x, y in zip(left, right, strict=True)], 9, 1e-6)
    assert_holds(operation(row, r), [operation(row, x) for x in left], 9, 1e-6)
    assert_holds(operation(r, 2), [operation(x, 2) for x in left], 9, 1e-6)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_comparisons_are_elementwise_and_exact(compare):
    left, right = np.int32([1, 2**24 + 1, 2**24, 1]), np.float32([2, 2**24, 2**24, 1])
    r, s = Ragged(left, [0, 1, 3]), Ragged(right, [0, 1, 3])

    def results(r, s):
        return compare(r, s), compare(r, 2.0**24 + 1), compare(np.int32(1), r)

    expected = compare(left.astype(float), right), compare(left.astype(float), 2.0**24 + 1), compare(1, left)
    for function in (results, jax.jit(results)):
        assert [x.values.tolist() for x in function(r, s)] == [[*x[:3].tolist(), False] for x in expected]


def test_comparisons_make_masks():
    r = Ragged(jnp.array([1, 2, 3, 4, 9]), [0, 1, 4])
    assert (r * (r != 1)).values.tolist() == [0, 2, 3, 4, 0]
    assert (r * ((r > 1) & ~(r == 3) | (r < 0) ^ False)).values.tolist() == [0, 2, 0, 4, 0]
    assert (bool(r), bool(r[:0]), r in {r}) == (True, False, True)


def test_an_in_place_operator_on_a_part_works_or_changes_nothing():
    r = Ragged(xp.ones((2, 1)), [0, 2])
    index, m = ragged.quantize(r, bits=1), ragged.match_matrix(r, xp.ones((1, 1, 1)), r)
    r.values *= 2
    index.scales *= 3
    m.values += 3
    assert (r[0].tolist(), index[0].tolist(), m.values.tolist()) == ([[2]] * 2, [[3]] * 2, [4] * 4)
    plain = Ragged(jnp.ones(2), [0, 2])
    with pytest.raises(AttributeError, match="with_values"):
        plain.values *= 2
    with pytest.raises(ValueError, match="read-only"):
        r.offsets *= 2
    assert (plain.values.tolist(), r.offsets.tolist()) == ([1, 1], [0, 2])


def test_operators_keep_the_kind_and_a_narrow_dtype():
    r, sequences = sample()
    w = np.arange(6.0).reshape(2, 3)
    product = -(r @ xp.asarray(w, dtype=xp.float32))
    assert_holds(product, [-x @ w for x in sequences], 9, 1e-3)
    assert all(isinstance(x.values, xp.Array) for x in (product, xp.ones(2) * r))
    assert (r.astype(xp.bfloat16) * 2.5).values.dtype == "bfloat16"


def test_spare_rows_reach_no_gradient_of_an_operator():
    (r, left), (s, right) = sample(), sample(seed=1)
    gradient = jax.grad(lambda w: ((r * w / s) @ w).sum().sum())(jnp.ones(2))
    assert_close(gradient, 2 * (np.concatenate(left) / np.concatenate(right)).sum(0), 1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r[[0, 4]], IndexError, r"ids\[1\] is 4, which is out of range for 4"),
        (lambda r: r.take([-2]), IndexError, r"ids\[0\] is -2"),
        (lambda r: r[[0, -1]], IndexError, r"an id is -1.*take\(ids\).*ids % 4"),
        (lambda r: r[xp.asarray([-2])], IndexError, "an id is -2"),
        (lambda r: r[jnp.array([0, -1])[1]], IndexError, "an id is -1"),
        (lambda r: ragged.quantize(r)[np.array([-1])], IndexError, "an id is -1"),
        (lambda r: ragged.quantize(r)[np.int32(-1)], IndexError, "an id is -1"),
        (lambda r: r - r.mean(), ValueError, r"shape \(4, 2\), with more axes.*broadcast.*map"),
        (lambda r: r / xp.linalg.vector_norm(r.values, axis=1, keepdims=True), ValueError, "broadcast.*map"),
        (lambda r: r.positions > (r @ jnp.ones(2)), ValueError, "broadcast.*map"),
        (lambda r: bool(r == r), ValueError, "no one truth value"),
        (lambda r: r & r, TypeError, "booleans or integers"),
        (lambda r: r[[True]], IndexError, "the mask has shape"),
        (lambda r: r[[0.0]], TypeError, "must hold integers"),
        (lambda r: r.take([2, 2], capacity=5), ValueError, "capacity is 5; it must be at least 6"),
        (lambda r: jax.jit(r.take)(jnp.zeros(1, int)), TypeError, "capacity must be given"),
        (jax.jit(lambda r: r[1:]), TypeError, "use take"),
        (jax.jit(lambda r: r.to_padded()), TypeError, "width must be given"),
        (lambda r: ragged.concat([]), ValueError, "parts is empty"),
        (lambda r: ragged.concat([r, r.values]), TypeError, r"parts\[1\] is of type"),
        (lambda r: ragged.concat([r, r @ jnp.ones(2)]), ValueError, r"parts\[1\] has rows of shape \(\)"),
        (lambda r: r + r[::-1], ValueError, "hold 1 at index 1, and the Ragged's hold 2"),
        (lambda r: r + r[1:], ValueError, "holds 3 sequences and the Ragged holds 4"),
        (lambda r: r * jnp.ones(4), ValueError, "must broadcast against one row"),
        (lambda r: r @ jnp.ones((3, 3)), ValueError, "w has shape"),
        (lambda r: r + "a", TypeError, "unsupported operand"),
        (lambda r: r.with_values(jnp.ones(6)), ValueError, "must have 9 rows"),
        (lambda r: r.shift(0.5), TypeError, "n is 0.5"),
        (lambda r: Ragged.from_list([np.array([300])], dtype="int8"), OverflowError, "300"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(sample()[0])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda r, n: r.take(n[None] + 1, capacity=9), "an id is out of range"),
        (lambda r, n: r.take(n[None] - 5, capacity=9), "an id is out of range"),
        (lambda r, n: r.take(jnp.full(2, n - 1), capacity=5), "more than the capacity of 5"),
        (lambda r, n: ragged.concat([r, r], capacity=11), "more than the capacity of 11"),
        (lambda r, n: r + Ragged(r.values, r.offsets.at[1].set(n - 2)), "offsets differ"),
        (lambda r, n: Ragged(r.values, r.offsets.at[1].set(n)).shift(1), "offsets fall"),
    ],
)
def test_bad_traced_arguments_give_nan_and_a_report(function, cause):
    error, result = jax.jit(checkify.checkify(function))(sample()[0], 3)
    assert np.isnan(result.values).all()
    assert cause in error.get()
