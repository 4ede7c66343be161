"""What a GPU would run, checked without one."""

import functools

import jax
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, optim
from apitensor.demo import training
from apitensor.demo.maxsim import MaxSim
from apitensor.demo.parallel import OneDevice
from apitensor.demo.paths import recorded_paths
from apitensor.demo.topk import TopK
from tests.support import KERNEL_PATH, kernels_in, lower_for_cuda

pytestmark = pytest.mark.kernels

BACKWARD = {"winners_row_gradient", "winners_y_gradient", "update"}
# Launches that belong to an operation of another name.
PART_OF = {"schedule": None, "prepass": None, "maxsim_sum": "maxsim", "sum": "reduce", "sum_chunks": "reduce"}
PART_OF |= {"maxsim_gradient": "winners_y_gradient"}


def test_on_a_gpu_the_kernels_run_and_the_path_lines_name_just_those(model, pairs, vocabulary):
    rng, optimizer = np.random.default_rng(0), optim.adam(0.01)
    params, batch = model.init(rng), next(training.endless_batches(model, pairs, vocabulary, rng))
    step, carry = OneDevice().jit(functools.partial(training.step, model, optimizer)), (params, optimizer.init(params))
    in_training = {TopK: {"match_topk", "reduce"}, MaxSim: {"maxsim"}}[type(model)] | {"broadcast", *BACKWARD}
    in_scoring = {"match_topk", "broadcast"} | in_training & {"reduce"}
    for function, first, expected in (step, carry, in_training), (model.score, params, in_scoring):
        with recorded_paths() as paths:
            text = lower_for_cuda(function, first, batch)
        assert {PART_OF.get(name, name) for name in kernels_in(text)} - {None} == expected
        assert {line.split(":")[0] for line in paths if line.endswith(": Pallas kernel")} == expected
        assert "manual_computation" not in text
        assert "all_reduce" not in text


# The interpreter is slow to compile. This model is the cheaper, and shares its backward kernels with the other.
@pytest.mark.parametrize("model", ["maxsim"], indirect=True)
def test_training_on_the_kernels_gives_the_losses_of_xla(model, pairs, vocabulary):
    def losses(path):
        rng = np.random.default_rng(0)
        params, batch = model.init(rng), next(training.endless_batches(model, pairs, vocabulary, rng))
        # The same batch each time, so that a wrong gradient or update shows in the next loss.
        with xp.implementation(path), jax.default_matmul_precision("highest"):
            updates = training.train(model, params, iter([batch] * 3), steps=3, devices=jax.devices()[:1])
            return [loss for _, loss in updates]

    with xp.implementation(KERNEL_PATH):
        nn.relu(xp.ones(1))  # The interpreter's first use changes JAX's cache key, and would cost a second compilation.
    expected = losses("xla")
    assert expected[2] < 0.95 * expected[0]
    np.testing.assert_allclose(losses(KERNEL_PATH), expected, rtol=1e-4)
