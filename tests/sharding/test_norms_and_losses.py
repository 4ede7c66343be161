"""Norms and losses on sharded rows: right values, and no exchange but the sums that are due."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from apitensor import nn
from apitensor.nn import _loss_rules
from tests.nn import row_reference as reference
from tests.nn.row_reference import labels_for, normal
from tests.sharding.support import COLUMNS, MODES, ROWS, run
from tests.support import assert_close

BOTH, LEADING = P("rows", "columns"), (ROWS, 5 * COLUMNS)


def narrowed(*arrays):
    return tuple(x.astype("float32") for x in arrays)


@pytest.mark.parametrize("mode", MODES)
def test_a_norm_and_its_gradients(path, mode):
    x, cotangent, scale = normal(*LEADING, 6), normal(*LEADING, 6, seed=1), normal(6)

    def function(x, cotangent, scale):
        y, pull_back = jax.vjp(nn.layer_norm, x, scale)
        return y, *pull_back(cotangent)

    actual, exchanges = run(mode, function, narrowed(x, cotangent, scale), (BOTH, BOTH, P()), (BOTH, BOTH, P()))
    for result, expected in zip(actual, reference.norm("layer_norm", x, cotangent, scale), strict=False):
        assert_close(result, expected, 1e-5)
    assert set(exchanges) <= {"all-reduce"}


@pytest.mark.parametrize("mode", MODES)
def test_both_losses_and_their_gradients(path, mode, monkeypatch):
    monkeypatch.setattr(_loss_rules, "_rows_within", lambda *_: 2)
    x, w, labels = normal(*LEADING, 6), normal(9, 6), labels_for(*LEADING, classes=6)

    def loss(x, w, labels):
        total = nn.linear_cross_entropy(x, w, labels, reduction="sum") + nn.cross_entropy(x, labels, reduction="sum")
        return jax.lax.psum(total, ("rows", "columns")) if mode == "shard_map" else total

    with jax.default_matmul_precision("highest"):
        function, specs = jax.value_and_grad(loss, (0, 1)), (BOTH, P(), BOTH)
        actual, exchanges = run(mode, function, (*narrowed(x, w), labels), specs, (P(), (BOTH, P())))
    linear, plain = reference.linear_cross_entropy(x, w, 0, labels, 1), reference.cross_entropy(x, labels, 1)
    expected = (linear[0] + plain[0]).sum(), linear[1] + plain[1], linear[2]
    for result, wanted in zip(jax.tree.leaves(actual), expected, strict=True):
        assert_close(result, wanted, 1e-5)
    assert set(exchanges) <= {"all-reduce"}


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_mean_counts_the_labels_of_all_shards_and_has_second_derivatives(mode):
    x, w, labels = *narrowed(normal(*LEADING, 6), normal(9, 6)), labels_for(*LEADING, classes=9)

    def curvature(x, w, labels):
        gradient = jax.grad(lambda w: nn.linear_cross_entropy(nn.rms_norm(x), w, labels))
        return jax.jvp(gradient, [w], [w])

    with jax.default_matmul_precision("highest"):
        actual, exchanges = run(mode, curvature, (x, w, labels), (BOTH, P(), BOTH), (P(), P()))
    normed = reference.norm("rms_norm", x.astype(float), x)[0]
    below, at, above = (
        reference.linear_cross_entropy(normed, w * np.float64(f), 0, labels)[2] for f in (0.9999, 1, 1.0001)
    )
    assert_close(actual[0], at, 1e-5)
    assert_close(actual[1], (above - below) / 2e-4, 1e-5)
    assert set(exchanges) <= {"all-reduce"}
