"""Editing within each sequence, and the operators, against lists of NumPy arrays."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged, _size_buckets
from tests.ragged.test_editing import assert_holds, sample
from tests.support import assert_close, compilations, forget_sizes

LENGTHS = (3, 0, 1, 140, 2, 0)


def positive(r):
    return r.filter(r.values[:, 0] > 0)


# Each edit, and the same for one sequence.
EDITS = {
    "slice": (lambda r: r[:, 1:-1], lambda x: x[1:-1]),
    "filter": (positive, lambda x: x[x[:, 0] > 0]),
    "join": (lambda r: ragged.concat([r[:, -1:], r, r[:, :2]], axis=1), lambda x: np.concatenate([x[-1:], x, x[:2]])),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_and_its_gradient_with_traced_offsets(path, name):
    (edit, each), (r, sequences) = EDITS[name], sample(LENGTHS)
    capacity = r.capacity * (3 if name == "join" else 1)
    weights = np.random.default_rng(0).integers(-4, 5, (capacity, 2)).astype("float32")

    @jax.jit
    def edited_and_gradient(r):
        values, pull_back, offsets = jax.vjp(
            lambda x: tuple(jax.tree.leaves(edit(r.with_values(x)))), r.values, has_aux=True
        )
        return Ragged(values, offsets), *pull_back(weights)

    result, gradient = edited_and_gradient(r)
    assert_holds(result, [*map(each, sequences)], capacity)
    numbered = np.split(np.c_[r.values[:, 0], np.arange(r.capacity)], r.offsets[1:])[:-1]
    sources, expected = np.concatenate([*map(each, numbered)])[:, 1].astype(int), np.zeros(r.values.shape)
    np.add.at(expected, sources, weights[: len(sources)])
    assert_close(gradient, expected, 0)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_linear_and_maps(name):
    edit, each = EDITS[name]
    (a, first), (b, second) = sample((2, 0, 4)), sample((1, 5, 0), seed=1)
    mapped = jax.vmap(edit)(jax.tree.map(lambda *x: jnp.stack(x), a, b))
    for values, offsets, sequences in zip(mapped.values, mapped.offsets, (first, second), strict=True):
        assert_holds(Ragged(values, offsets), [*map(each, sequences)], len(values))

    def squares(x):
        assert len(edit(a.with_values(x))[2]) == len(each(first[2]))  # The offsets stay concrete.
        return (edit(a.with_values(x)) ** 2).sum().sum() / 2

    slope = jax.grad(squares)
    assert_close(jax.jvp(slope, (a.values,), (a.values,))[1], np.asarray(slope(a.values), float), 1e-6)


def test_slices_and_places_count_as_in_python():
    lists = [[1, 2, 3, 4], [], [5], [6, 7]]
    r, traced = Ragged.from_list(lists, capacity=9), jax.jit(lambda r, a, b: r[:, a:b])
    for a, b in itertools.product([None, 0, 1, 3, -1, -3, 10**12, -(10**12)], repeat=2):
        assert (r[:, a:b].tolist(), r[:, a:b].capacity) == ([x[a:b] for x in lists], 9)
    for a, b in itertools.product([0, 2, -1, -9], repeat=2):
        assert traced(r, a, b).tolist() == [x[a:b] for x in lists]
    assert (r[[0, 3], -2].tolist(), r[2:, 0].tolist(), r[0, 1:3].tolist(), r[3, -1]) == ([3, 6], [5, 6], [2, 3], 7)
    assert [(x.tolist(), x.capacity) for x in (r[:0][:, 1:], r[1:2][:, :1])] == [([], 0), ([[]], 0)]


def test_a_traced_sequence_with_no_such_place_gives_nan_for_itself_alone():
    r, sequences = sample((2, 0, 3))
    last, pull_back = jax.vjp(jax.jit(lambda x, offsets: Ragged(x, offsets)[:, -1]), r.values, r.offsets)
    assert_close(last, np.stack([sequences[0][-1], [np.nan] * 2, sequences[2][-1]]), 0)
    assert pull_back(jnp.ones((3, 2)))[0][:, 0].tolist() == [0, 1, 0, 0, 1, 0, 0, 0]
    assert "out of range" in checkify.checkify(jax.jit(lambda r: r[:, 0]))(r)[0].get()


def test_the_edits_of_colbert_and_of_a_cross_encoder():
    queries, documents = Ragged.from_list([[101, 7, 102], [101, 102]]), Ragged.from_list([[101, 8, 9, 102], [101, 102]])

    @jax.jit
    def edits(queries, documents):
        marked = ragged.concat([queries[:, :1], Ragged.from_list([[1]] * 2), queries[:, 1:]], axis=1)
        expanded = ragged.concat([marked, Ragged.from_list([[103] * 5] * 2)], axis=1)[:, :5]
        return expanded, documents.filter(documents != 9), ragged.concat([queries, documents[:, 1:]], axis=1)

    assert [x.tolist() for x in edits(queries, documents)] == [
        [[101, 1, 7, 102, 103], [101, 1, 102, 103, 103]],
        [[101, 8, 102], [101, 102]],
        [[101, 7, 102, 8, 9, 102], [101, 102, 102]],
    ]


def test_joining_promotes_and_keeps_the_kind_of_its_parts():
    a, b = Ragged(xp.asarray([1, 2], dtype=xp.int8), [0, 2, 2]), Ragged(np.array([2**40]), [0, 0, 1])
    joined = ragged.concat([a, Ragged.from_list([[], []]), b], axis=1, capacity=4)
    assert (type(joined.values), joined.dtype, joined.values.tolist()) == (xp.Array, xp.int64, [1, 2, 2**40, 0])
    assert {type(x) for x in (a[:1, 0], a[:, 1:].values, b.filter(xp.asarray([True])).values)} == {xp.Array}
    index = ragged.quantize(Ragged.from_list([[[1.0, -1.0]], []]), bits=1)
    assert ragged.concat([index, index], axis=1).dequantize().tolist() == [[[1, -1]] * 2, []]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "bool"])
def test_argmax_and_argmin_give_the_first_extreme(path, dtype):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(-3, 4, (length, 2, 2)).astype(jnp.dtype(dtype)) for length in LENGTHS]
    if dtype == "bfloat16":
        sequences[0][:, 0], sequences[3][[70, 90], 1] = -np.inf, np.nan
    found = jax.jit(lambda r: (r.argmax(), r.argmin()))(Ragged.from_list(sequences, capacity=150))
    for places, function in zip(found, (np.argmax, np.argmin), strict=True):
        expected = [function(x.astype(float), 0) if len(x) else np.full((2, 2), -1) for x in sequences]
        assert (places.dtype, places.tolist()) == ("int32", np.stack(expected).tolist())


@pytest.mark.parametrize("function", [operator.pow, operator.floordiv, operator.mod])
@pytest.mark.parametrize("other", [2, 5, 0.5])
def test_powers_quotients_and_remainders(function, other):
    r = abs(Ragged(jnp.array([-3, 2, 7, 0]), [0, 1, 3]))
    rows = np.array([3, 2, 7])
    for result, expected in [(function(r, other), function(rows, other)), (function(other, r), function(other, rows))]:
        assert result.dtype.kind == expected.dtype.kind
        assert_holds(result, np.split(expected, [1]), 4, 1e-6)
    assert_holds(function(r, r), np.split(function(rows, rows), [1]), 4)


def test_spare_rows_reach_no_gradient_of_a_power():
    r = Ragged(jnp.array([4.0, 0.0, jnp.nan]), [0, 1])
    slopes = jax.grad(lambda x, p: (r.with_values(x) ** p).sum()[0], (0, 1))(r.values, 0.5)
    assert_close(np.hstack(slopes), np.array([0.25, 0, 0, 2 * np.log(4)]), 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r[:, 0], IndexError, r"place 0 is out of range for sequence 1, which has 0 rows.*r\[:, 0:1\]"),
        (lambda r: r[:, -3], IndexError, "sequence 0, which has 2 rows"),
        (lambda r: r[:, ::2], ValueError, "step"),
        (lambda r: r[:, 0.5], TypeError, "place"),
        (lambda r: r[:, 0, 0], IndexError, "3 indices"),
        (lambda r: r.filter(r), TypeError, "must be bool"),
        (lambda r: r.filter(r > 0), ValueError, "one boolean for each row"),
        (lambda r: r.filter(np.ones(6, bool)), ValueError, r"it must be \(9,\)"),
        (lambda r: r.filter(Ragged(np.ones(6, bool), [0, 1, 2, 5, 6])), ValueError, "must be equal"),
        (lambda r: ragged.concat([r, r[1:]], axis=1), ValueError, "3 sequences"),
        (lambda r: ragged.concat([r, r], axis=1, capacity=11), ValueError, "at least 12"),
        (lambda r: ragged.concat([r, r], axis=2), ValueError, "axis is 2"),
        (lambda r: r.astype("int32") ** -1, ValueError, "holds integers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sample()[0])


@pytest.mark.parametrize("edit", [*(edit for edit, _ in EDITS.values()), lambda r: r[:, 0]])
def test_bad_traced_offsets_give_nan(edit):
    bad = Ragged.tree_unflatten(None, (jnp.ones((4, 2)), jnp.array([0, 3, 2])))
    error, result = checkify.checkify(jax.jit(edit))(bad)
    assert "fall" in error.get()
    assert np.isnan(getattr(result, "values", result)).all()


def test_traced_operands_that_do_not_fit_give_nan():
    r, keep = Ragged(jnp.ones(3), [0, 1, 3]), Ragged(jnp.ones(3, bool), [0, 2, 3])
    results = jax.jit(lambda r, keep: (r.filter(keep), ragged.concat([r, r], axis=1, capacity=5)))(r, keep)
    assert all(np.isnan(x.values).all() for x in results)


def test_eager_edits_compile_nothing_for_new_sizes(monkeypatch):
    forget_sizes()
    monkeypatch.setattr(_size_buckets._history, "first", 0)

    def check(lists, place):
        r = Ragged.from_list(lists)
        assert (r[:, place].tolist(), r.argmax().tolist()) == ([x[place] for x in lists], [*map(np.argmax, lists)])
        edited = ragged.concat([r.filter(r > 1), r[:, place:]], axis=1)
        assert edited.tolist() == [[y for y in x if y > 1] + x[place:] for x in lists]

    check([[1, 2, 3], [4, 1], [2, 2]], 0)
    with compilations() as compiled:
        check([[5], [1, 2], [3], [4, 6]], -1)
    assert compiled == []
