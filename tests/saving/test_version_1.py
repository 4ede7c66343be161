"""Every release must open the files of version 1, which are never written again. `FILE` holds `contents()`."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import optim, ragged
from tests.optim.reference import assert_trees_close
from tests.saving.samples import DTYPES, assert_identical

FILE = Path(__file__).with_name("version_1.safetensors")
TRAINING = FILE.with_name("version_1_training.safetensors")


def tree(w, b):
    return {"w": xp.asarray(np.array(w, "float32")), "b": [jnp.asarray(np.array(b, "bfloat16")), None]}


def contents():
    # Every number of this step is exact, so it is the same on any machine: the norm is 5 and nothing moves.
    adam = optim.adam(0.0, b1=0.5, b2=0.75, clip_norm=8.0)
    params, grads = tree([[1, 2], [3, 4]], [5]), tree([[1, 2], [2, 0]], [4])
    packed = optim.pack(params)
    return {
        "dtypes": {name: xp.asarray(np.array([[0, 1, 2], [3, 4, 120]]).astype(name)) for name in DTYPES},
        "complex": np.array([1 - 2j, complex(-0.0, np.inf)]),
        "kinds": (jnp.asarray(np.int8(1)), np.zeros((0, 2), "uint8"), np.float16(2), jnp.asarray(0.5)),
        "float8": np.array([0.5, -3], "float8_e4m3fn"),
        "key": jax.random.wrap_key_data(jnp.asarray(np.array([1, 2], "uint32")), impl="threefry2x32"),
        "values": [None, True, 2**70, 0.1, float("nan"), 1 - 2j, "naïve"],
        "keys": collections.OrderedDict([("a.b", np.int8(1)), ("a", {"b": np.int8(2)}), ((3, "c"), {4: ()})]),
        "ragged": ragged.Ragged(jnp.asarray(np.arange(5, dtype="int16")), [0, 2, 2, 4]),
        "packed": packed,
        "state": adam.step(params, grads, adam.init(params))[1],
        "packed_state": adam.step(packed, optim.pack(grads), adam.init(packed))[1],
    }


@pytest.mark.parametrize("with_like", [False, True])
def test_a_file_of_version_1_opens(with_like):
    with jax.enable_x64(False):
        expected = contents()
        if not with_like:  # This version does not say which moments belong to an `Array`.
            expected["state"] = jax.tree.map(jnp.asarray, expected["state"], is_leaf=lambda x: isinstance(x, xp.Array))
        assert_identical(xp.load(FILE, like=expected if with_like else None), expected)


RUNS = {
    "adamw": (optim.adamw(lambda count: 0.01 / (1 + count), weight_decay=0.1, clip_norm=1.0), False),
    "packed adamw": (optim.adamw(0.01, skip_nonfinite=True), True),
    "rmsprop": (optim.rmsprop(0.01, centered=True, momentum=0.5), False),
    "lion": (optim.lion(0.01, mu_dtype="bfloat16"), True),
    "adagrad": (optim.adagrad(0.01), False),
    "sgd": (optim.sgd(0.01), False),
}


def model(seed, packed):
    w, half = np.random.default_rng(seed).standard_normal((2, 2, 3), "float32")
    params = {"w": xp.asarray(w), "half": [jnp.asarray(half, "bfloat16"), None], "empty": jnp.zeros((0, 2))}
    return optim.pack(params) if packed else params


def trained(name, seeds, start=None):
    opt, packed = RUNS[name]
    params, state = start or (model(0, packed), opt.init(model(0, packed)))
    for seed in seeds:
        params, state = opt.step(params, model(seed, packed), state)
    return params, state


@pytest.mark.parametrize("name", RUNS)
def test_training_resumes_from_version_1(name):
    """For each run, release 0.1.0 saved what it had after the steps 1 to 3, and after 4 and 5."""
    like = {name: [trained(name, [])] * 2}
    for saved, expected in (xp.load(TRAINING)[name], xp.load(TRAINING, like=like, partial=True)[name]):
        assert saved[1].count == 3
        assert_trees_close(trained(name, [4, 5], saved), expected, 1e-6)
