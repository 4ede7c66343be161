"""Editing within sequences and `maxsim_topk`, with a batch for each row of devices."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from apitensor import ragged
from tests.sharding.support import MODES, ROWS, run


@pytest.mark.parametrize("mode", MODES)
def test_each_device_edits_and_searches_its_own_batch(mode):
    values = np.random.default_rng(0).integers(-9, 10, (ROWS, 8, 4)).astype("float32")
    offsets = np.array([[0, 2 + i % 3, 7] for i in range(ROWS)], "int32")

    def edit(values, offsets):
        r = ragged.Ragged(values, offsets)
        edited = ragged.concat([r[:, 1:], r.filter(r.positions == 0)], axis=1)
        return edited[:, -1], edited.argmax(), ragged.maxsim_topk(r, edited, 1)[0]

    found, exchanges = run(mode, jax.vmap(edit), (values, offsets), (P("rows"),) * 2, (P("rows"),) * 3)
    for rows, own, last, places, best in zip(values, offsets, *found, strict=True):
        sequences = np.split(rows, own[1:])[:-1]
        assert last.tolist() == [x[0].tolist() for x in sequences]
        assert places.tolist() == [np.roll(x, -1, 0).argmax(0).tolist() for x in sequences]
        assert best.tolist() == [[max((x @ y.T).max(1).sum() for y in sequences)] for x in sequences]
    assert not exchanges
