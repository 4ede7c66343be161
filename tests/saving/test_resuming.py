"""Optimiser state in a file: by parameter path, packed or not, and exact enough to resume from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import apitensor as xp
from apitensor import optim
from tests.saving.samples import assert_identical

ADAMW = optim.adamw(lambda count: 0.1 / (1 + count), weight_decay=0.1, clip_norm=1.0)


def parameters(seed=0):
    random = np.random.default_rng(seed)

    def normal(dtype, *shape):
        return jnp.asarray(random.normal(size=shape).astype(dtype))

    return {
        "layers": [{"w": normal("float32", 3, 4), "b": xp.asarray(normal("float32", 4))}, None],
        "half": normal("bfloat16", 5),
        "empty": normal("float32", 0, 2),
    }


def train(step, params, state, seeds):
    for seed in seeds:
        grads = optim.pack(parameters(seed)) if hasattr(params, "unpack") else parameters(seed)
        params, state = step(params, grads, state)
    return params, state


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_resumed_training_gives_the_same_bits(tmp_path, packed):
    def start():
        params = optim.pack(parameters()) if packed else parameters()
        return params, ADAMW.init(params)

    step = jax.jit(ADAMW.step, donate_argnums=(0, 2))
    unbroken = train(step, *start(), [1, 2, 3, 4])
    xp.save(tmp_path / "run", train(step, *start(), [1, 2]))
    for like in (None, start(), jax.eval_shape(start)):
        assert_identical(train(step, *xp.load(tmp_path / "run", like=like), [3, 4]), unbroken)


def test_moments_are_stored_under_their_parameters_paths(tmp_path):
    params, grads = ({"a": jnp.asarray(a), "b": [jnp.asarray(b)]} for a, b in [([0.0, 0.0], 0.0), ([2.0, 4.0], 8.0)])
    adam = optim.adam(0.1, b1=0.5, b2=0.75)
    xp.save(tmp_path / "state", adam.step(params, grads, adam.init(params))[1])
    stored = {name: x.tolist() for name, x in safetensors.numpy.load_file(tmp_path / "state").items()}
    # After one step, mu = (1 − b1) g and nu = (1 − b2) g².
    assert stored == {"count": 1, "skipped": 0, "mu.a": [1, 2], "mu.b.0": 4, "nu.a": [1, 4], "nu.b.0": 16}


def test_state_moves_between_packed_and_plain_parameters(tmp_path):
    params, state = train(ADAMW.step, parameters(), ADAMW.init(parameters()), [1])
    xp.save(tmp_path / "plain", state)
    packed = xp.load(tmp_path / "plain", like=ADAMW.init(optim.pack(params)))
    assert_identical(packed.mu.unpack(), state.mu)
    xp.save(tmp_path / "packed", packed)
    assert_identical(xp.load(tmp_path / "packed", like=state), state)


@pytest.mark.parametrize(
    "optimizer",
    [optim.sgd(0.1), optim.adagrad(0.1), optim.lion(0.1, mu_dtype="bfloat16", skip_nonfinite=True)],
    ids=repr,
)
def test_the_state_of_any_optimiser_comes_back(tmp_path, optimizer):
    params = {**parameters(), "steps": jnp.int32(1), "wide": xp.asarray(np.ones(2)), "key": jax.random.key(0)}
    state = optimizer.init(params)
    xp.save(tmp_path / "state", state)
    assert_identical(xp.load(tmp_path / "state"), state)


def test_a_stack_of_models_and_states_comes_back(tmp_path):
    models = [optim.pack(parameters(seed)) for seed in (1, 2)]
    runs = [train(ADAMW.step, model, ADAMW.init(model), [3 + i]) for i, model in enumerate(models)]
    stacked = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *runs)
    xp.save(tmp_path / "stack", stacked)
    assert_identical(xp.load(tmp_path / "stack"), stacked)
    assert safetensors.numpy.load_file(tmp_path / "stack")["1.mu.layers.0.w"].shape == (2, 3, 4)


def test_the_state_of_another_optimiser_is_refused(tmp_path):
    params = {"w": jnp.ones(2)}
    xp.save(tmp_path / "state", optim.lion(0.1).init(params))
    with pytest.raises(ValueError, match=r"does not fit like: the file lacks 'nu\.w'$"):
        xp.load(tmp_path / "state", like=optim.adam(0.1).init(params))
