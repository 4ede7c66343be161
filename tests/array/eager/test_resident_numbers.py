"""A number that keeps coming moves to the device, which changes nothing but the time."""

import jax
import numpy as np

import apitensor as xp
from tests.sharding.support import with_several_devices
from tests.support import compilations

OFTEN = 20


def test_a_step_that_repeats_copies_nothing_from_the_host_and_compiles_once():
    x = xp.arange(4.0)

    def step():
        x[1:] = 0.375 * (x[:-1] + x[1:]) - x[1:] / 8

    step(), step()
    with compilations() as names:
        for _ in range(OFTEN):
            step()
    with jax.transfer_guard_host_to_device("disallow"):
        step()
    assert names == []


def test_numbers_that_are_equal_stay_apart():
    x, integers = xp.ones(1), xp.ones(1, dtype=xp.int32)
    for _ in range(OFTEN):
        results = x / 0.0, x / -0.0, x * 0, integers * 0
    assert [(y.item(), y.dtype.kind) for y in results] == [(np.inf, "f"), (-np.inf, "f"), (0, "f"), (0, "i")]


@with_several_devices
def test_a_number_leaves_the_device_of_a_result_alone():
    x, elsewhere = xp.ones(1), xp.ones(1, device=jax.devices()[1])
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        for _ in range(OFTEN):
            x * 0.625
    for _ in range(OFTEN):
        results = x * 0.625, elsewhere * 0.625
    assert [y.device for y in results] == [x.device, elsewhere.device]
    assert not jax.numpy.asarray(results[0]).committed
