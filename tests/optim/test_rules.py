"""Every rule and option against optax."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest
from jax import lax

from apitensor import optim
from tests.optim.reference import assert_trees_close, by_step, by_update, random_tree, run

RULES = ["sgd", "rmsprop", "adagrad", "adam", "adamw", "lion"]
SHAPES = {"w": (4, 8), "b": (32,)}
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=(200,))
SCHEDULE = optax.linear_schedule(0.02, 0.001, 150)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


CASES = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9, "learning_rate": SCHEDULE}),
    "nesterov": ("sgd", {"momentum": 0.8, "nesterov": True, "maximize": True, "clip_norm": 8.0}),
    "rmsprop": ("rmsprop", {"eps": 0.1, "momentum": 0.5, "learning_rate": SCHEDULE}),
    "rmsprop-eps-inside": ("rmsprop", {"eps": 0.1, "eps_in_sqrt": True, "initial_scale": 0.5, "decay": 0.95}),
    "rmsprop-centred": (
        "rmsprop",
        {"eps": 0.1, "eps_in_sqrt": True, "centered": True, "bias_correction": True, "momentum": 0.7, "nesterov": True},
    ),
    "adagrad": ("adagrad", {"initial_accumulator_value": 0.3, "eps": 0.2}),
    "adam": ("adam", {}),
    "nadam": ("adam", {"b1": 0.8, "b2": 0.9, "eps": 0.1, "eps_root": 0.2, "nesterov": True}),
    "adamw": ("adamw", {"weight_decay": lambda count: 0.002 * count, "mask": matrices, "maximize": True}),
    "lion": ("lion", {"b1": 0.8, "weight_decay": 0.3, "mask": {"w": False, "b": True}}),
}


def ours(case):
    rule, options = CASES[case]
    return getattr(optim, rule)(**{"learning_rate": 0.01} | options)


@functools.cache
def expected(case):
    rule, options = CASES[case]
    options = {"learning_rate": 0.01} | ({"eps_in_sqrt": False} if rule == "rmsprop" else {}) | options
    before = [optax.scale(-1 if options.pop("maximize", False) else 1)]
    before.append(optax.clip_by_global_norm(options.pop("clip_norm", np.inf)))
    return run(by_update, optax.chain(*before, getattr(optax, rule)(**options)), PARAMS, GRADS)[0]


@pytest.mark.parametrize("case", CASES)
def test_200_steps_agree_with_optax(case, path):
    params, state = run(by_step, ours(case), PARAMS, GRADS)
    assert_trees_close(params, expected(case))
    assert (state.count, state.skipped) == (200, 0)


@pytest.mark.parametrize("case", CASES)
def test_200_updates_inside_a_chain_agree_with_optax(case):
    assert_trees_close(run(by_update, optax.chain(optax.identity(), ours(case)), PARAMS, GRADS)[0], expected(case))


@pytest.mark.parametrize("case", ["rmsprop", "adamw"])
def test_a_flax_train_state_agrees_with_optax(case):
    train_state = pytest.importorskip("flax.training.train_state")
    state = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=ours(case))
    state, _ = lax.scan(lambda state, grads: (state.apply_gradients(grads=grads), None), state, GRADS)
    assert_trees_close(state.params, expected(case))


@pytest.mark.parametrize("rule", RULES)
def test_arguments_and_defaults_are_those_of_optax(rule):
    def defaults(function):
        return [(name, x.kind, x.default) for name, x in inspect.signature(function).parameters.items()]

    theirs = [(*x[:2], False) if x[0] == "eps_in_sqrt" else x for x in defaults(getattr(optax, rule))]
    added = {"clip_norm": None, "skip_nonfinite": False, "maximize": False, "norm_axes": None}
    added |= {"moment_bits": 32} if rule != "adagrad" else {}
    added |= {"rounding": "residual", "seed": 0}
    assert defaults(getattr(optim, rule)) == theirs + [(x, inspect.Parameter.KEYWORD_ONLY, added[x]) for x in added]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_minimises_a_quadratic(rule):
    opt = getattr(optim, rule)(lambda count: (1.0 if rule == "adagrad" else 0.1) * 0.985**count)
    minimum, curvature = np.float32([1, -2, 0.5]), np.float32([1, 3, 8])

    def step(_, carry):
        x, state = carry
        return opt.step(x, curvature * (x - minimum), state)

    start = np.zeros(3, np.float32)
    x, _ = jax.jit(lambda: lax.fori_loop(0, 600, step, (start, opt.init(start))))()
    np.testing.assert_allclose(x, minimum, atol=1e-2)


@pytest.mark.parametrize(("rule", "argument"), [("sgd", "accumulator_dtype"), ("adam", "mu_dtype")])
def test_a_moment_can_be_kept_in_16_bits(rule, argument, path):
    decay = {"momentum" if rule == "sgd" else "b1": 0.75}  # exact in bfloat16, in which optax multiplies by it
    grads = jax.tree.map(lambda g: g[:20], GRADS)
    params, state = run(by_step, getattr(optim, rule)(0.01, **decay, **{argument: "bfloat16"}), PARAMS, grads)
    assert_trees_close(params, run(by_update, getattr(optax, rule)(0.01, **decay), PARAMS, grads)[0], 2e-3)
    assert [leaf.size for leaf in jax.tree.leaves(state) if leaf.dtype == "bfloat16"] == [32, 32]


def test_optax_can_inject_the_hyperparameters():
    injected = optax.inject_hyperparams(optim.adam)(learning_rate=0.01)
    assert_trees_close(run(by_update, injected, PARAMS, GRADS)[0], expected("adam"))
