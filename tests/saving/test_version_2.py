"""Every release must open whole the files of version 2 that release 0.1.0 wrote. `FILE` holds `contents()`."""

import enum
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import optim, ragged
from tests.optim.reference import assert_trees_close
from tests.saving import test_version_1 as version_1
from tests.saving.samples import assert_identical

FILE = Path(__file__).with_name("version_2.safetensors")
TRAINING = FILE.with_name("version_2_training.safetensors")
ENUMS = FILE.with_name("version_2_enums.safetensors")
Part, Depth = enum.StrEnum("Part", {"ENCODER": "enc"}), enum.IntEnum("Depth", "FIRST")
BY_ENUMS = {Part.ENCODER: {Depth.FIRST: np.ones(1)}}


def contents():
    """What version 1 could hold, and every node that is new. Each number is exact, so the same on any machine."""
    rows = ragged.Ragged(jnp.asarray(np.float32([[1, -1, 1, 1], [-1, 1, -1, 1], [1, 1, 1, -1]])), [0, 2, 3])
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), optim.pack(version_1.tree([[1, 2], [3, 4]], [5])))
    quantized = {bits: ragged.quantize(rows * (2 ** (bits - 1) - 1 or 1), bits=bits) for bits in (8, 4, 1)}
    narrow = optim.lion(0.1, moment_bits=8).init({"w": jnp.ones(4096, "float32")})
    return version_1.contents() | {"stacked": stacked, "quantized": quantized, "narrow": narrow}


@pytest.mark.parametrize("with_like", [False, True])
def test_a_file_of_version_2_opens(with_like):
    with jax.enable_x64(False):
        expected = contents()
        assert_identical(xp.load(FILE, like=expected if with_like else None), expected)


@pytest.mark.parametrize("name", version_1.RUNS)
def test_training_resumes_from_version_2(name):
    """For each run, the file has what there was after the steps 1 to 3, and after 4 and 5."""
    like = {name: [version_1.trained(name, [])] * 2}
    for saved, expected in (xp.load(TRAINING)[name], xp.load(TRAINING, like=like, partial=True)[name]):
        assert saved[1].count == 3
        assert_trees_close(version_1.trained(name, [4, 5], saved), expected, 1e-6)


def narrow_steps(seeds, start=None):
    opt, params = optim.rmsprop(0.01, centered=True, moment_bits=8), jnp.zeros(4096, "float32")
    params, state = start or (params, opt.init(params))
    for seed in seeds:
        params, state = opt.step(params, np.random.default_rng(seed).standard_normal(4096, "float32"), state)
    return params, state


def test_training_resumes_from_moments_of_8_bits():
    """The file has the state after the steps 1 to 3, and what step 4 then did to the first 64 of some zeros."""
    state, expected = xp.load(TRAINING)["narrow"]
    assert_trees_close(narrow_steps([4], (jnp.zeros(4096, "float32"), state))[0][:64], expected, 1e-6)


def test_keys_that_were_stored_by_the_names_of_their_enums_still_fit():
    assert_identical(xp.load(ENUMS, like=BY_ENUMS), BY_ENUMS)
    assert_identical(xp.load(ENUMS), {"ENCODER": {"FIRST": np.ones(1)}})
