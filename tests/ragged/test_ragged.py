import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import apitensor as xp
from apitensor.ragged import Ragged

PADDED = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
LENGTHS = np.array([2, 0, 3])
MASK = np.arange(4) < LENGTHS[:, None]
SEQUENCES = [PADDED[i, :n] for i, n in enumerate(LENGTHS)]


def as_lists(sequences):
    return [sequence.tolist() for sequence in sequences]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, xp.asarray])
@pytest.mark.parametrize(
    "make",
    [
        lambda convert: Ragged(convert(PADDED[MASK]), convert(np.array([0, 2, 2, 5]))),
        lambda convert: Ragged.from_list(map(convert, SEQUENCES)),
        lambda convert: Ragged.from_lengths(convert(PADDED[MASK]), convert(LENGTHS)),
        lambda convert: Ragged.from_padded(convert(PADDED), convert(LENGTHS)),
        lambda convert: Ragged.from_mask(convert(PADDED), convert(MASK)),
    ],
)
def test_every_constructor_gives_the_sequences_in_the_kind_that_came(make, convert):
    r = make(convert)
    assert (as_lists(r), len(r), r.values.shape) == (as_lists(SEQUENCES), 3, (5, 2))
    assert (r.offsets.tolist(), r.lengths.tolist()) == ([0, 2, 2, 5], [2, 0, 3])
    assert r.to_padded(4, fill=-1).tolist() == np.where(MASK[:, :, None], PADDED, -1).tolist()
    kind = xp.Array if convert is xp.asarray else jax.Array
    assert all(isinstance(x, kind) for x in (r.values, r.offsets, r.lengths, r[-1], r.to_padded(3), r.map(abs).values))


def test_traced_lengths_and_masks_default_to_the_padded_capacity():
    holes = np.array([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]], bool)
    for r, keep in [
        (jax.jit(Ragged.from_padded)(PADDED, LENGTHS), MASK),
        (jax.jit(Ragged.from_mask)(PADDED, holes), holes),
    ]:
        assert r.values.tolist() == [*PADDED[keep].tolist(), *[[0, 0]] * 7]
        assert r.offsets.tolist() == [0, 2, 2, 5]
    assert as_lists(jax.jit(Ragged.from_lengths)(PADDED[MASK], LENGTHS)) == as_lists(SEQUENCES)


def test_one_program_serves_every_batch_of_a_capacity():
    traces = []
    total = jax.jit(lambda r: traces.append(r) or r.to_padded(4).sum((1, 2)))
    for batch in (SEQUENCES, [PADDED[0], PADDED[1, :1], PADDED[2, :2]]):
        assert total(Ragged.from_list(batch, capacity=8)).tolist() == [sequence.sum() for sequence in batch]
    assert len(traces) == 1


def test_padding_reaches_neither_value_nor_gradient():
    padded = jnp.where(MASK[:, :, None], PADDED, jnp.nan)
    value, slope = jax.value_and_grad(lambda p: Ragged.from_padded(p, LENGTHS, capacity=9).to_padded(5).sum())(padded)
    assert value == PADDED[MASK].sum()
    assert slope[:, :, 0].tolist() == MASK.tolist()


@pytest.mark.parametrize("spare", [np.nan, 0.0])
@pytest.mark.parametrize("rows", [2, 0])
def test_map_keeps_spare_rows_from_values_and_from_the_gradient_of_parameters(spare, rows):
    real = np.array([2.0, 4.0])[:rows]

    def loss(values, scale):
        return Ragged(values, [0, rows]).map(lambda v: scale * jnp.log(v)).values.sum()

    value, (slope, scale_slope) = jax.value_and_grad(loss, (0, 1))(jnp.array([*real, spare]), 3.0)
    np.testing.assert_allclose([value, scale_slope], [3 * np.log(real).sum(), np.log(real).sum()], rtol=1e-6)
    assert slope.tolist() == [*(3 / real), 0]


def test_map_embeds_token_ids():
    table = xp.reshape(xp.arange(6.0), (3, 2))
    embedded = Ragged(jnp.array([2, 0, 99]), [0, 1, 2]).map(lambda ids: xp.take(table, ids, axis=0))
    assert isinstance(embedded.values, xp.Array)
    assert embedded.values.tolist() == [[4, 5], [0, 1], [0, 0]]


def test_a_later_write_to_the_given_array_changes_nothing():
    values = xp.zeros(2)
    r = Ragged(values, [0, 2])
    values[0] = 1
    assert r.values.tolist() == [0, 0]


def test_64_bit_arrays_are_kept():
    exact = xp.asarray([2**40 + 1], dtype=xp.int64)
    r = Ragged.from_list([exact, exact], capacity=3).map(lambda v: v + 1)
    assert r.to_padded(2).tolist() == [[2**40 + 2, 0]] * 2


def test_empty_batches():
    assert Ragged(np.zeros((0, 2)), [0]).to_padded(3).shape == (0, 3, 2)
    assert Ragged.from_padded(np.zeros((2, 0, 3)), [0, 0], capacity=1).values.tolist() == [[0, 0, 0]]
    assert Ragged.from_lengths(np.zeros(0), []).map(jnp.exp).offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Ragged(PADDED, []), ValueError, "offsets is empty"),
        (lambda: Ragged(PADDED, [[0, 1]]), ValueError, "offsets has shape"),
        (lambda: Ragged(jnp.ones(()), [0]), ValueError, "values has shape"),
        (lambda: Ragged.from_list([]), ValueError, "arrays is empty"),
        (lambda: Ragged.from_list([PADDED[0], PADDED]), ValueError, r"arrays\[1\] has rows of shape \(4, 2\)"),
        (lambda: Ragged.from_list(SEQUENCES, capacity=4), ValueError, "capacity is 4; it must be at least 5"),
        (lambda: Ragged.from_lengths(PADDED, [2, 2]), ValueError, "add up to 4, past the capacity of 3"),
        (lambda: Ragged.from_lengths(PADDED, [2, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: Ragged.from_padded(PADDED, [1, 5, 1]), ValueError, r"lengths\[1\] is 5; it must be from 0 to 4"),
        (lambda: Ragged.from_padded(PADDED, [1, 1]), ValueError, "lengths has 2 entries"),
        (lambda: Ragged.from_padded(PADDED, LENGTHS, capacity=4), ValueError, "capacity is 4"),
        (lambda: Ragged.from_mask(PADDED, MASK.astype(int)), TypeError, "must be bool"),
        (lambda: Ragged.from_mask(PADDED, MASK.T), ValueError, "mask has shape"),
        (lambda: Ragged.from_list(SEQUENCES).to_padded(2), ValueError, "width is 2; it must be at least 3"),
        (lambda: Ragged(np.arange(2), [0, 2]).to_padded(2, fill=0.5), TypeError, "fill"),
        (lambda: Ragged.from_list(SEQUENCES).map(jnp.sum), ValueError, "must keep the 5 rows"),
        (lambda: Ragged.from_list(SEQUENCES)[3], IndexError, "index 3 is out of range for 3"),
        (lambda: jax.jit(lambda r: r[0])(Ragged.from_list(SEQUENCES)), TypeError, "offsets are traced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda n: Ragged.from_padded(PADDED, n).values, [1, 5, 1], "negative or above 4"),
        (lambda n: Ragged.from_padded(PADDED, n, capacity=4).values, LENGTHS, "more than the capacity of 4"),
        (lambda m: Ragged.from_mask(PADDED, m, capacity=4).values, MASK, "more than the capacity of 4"),
        (lambda n: Ragged.from_lengths(PADDED, n).to_padded(3), [2, -1], "negative or above 3"),
        (lambda n: Ragged.from_padded(PADDED, n).to_padded(2), LENGTHS, "longer than the width of 2"),
        (lambda n: Ragged.from_padded(PADDED.astype("int32"), n).map(jnp.sin).values, [1, 5, 1], "negative or above"),
    ],
)
def test_bad_traced_sizes_give_nan_and_a_report(function, argument, cause):
    error, result = jax.jit(checkify.checkify(function))(np.asarray(argument))
    assert np.isnan(result).all()
    assert cause in error.get()
