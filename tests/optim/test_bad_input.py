"""Errors name the argument and the leaf, and leave everything usable."""

import re

import jax
import numpy as np
import pytest

from apitensor import optim

ONES = np.ones(3, np.float32)
PARAMS = {"layer": {"w": ONES, "b": ONES[:2]}}


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


@pytest.mark.parametrize(
    ("rule", "options", "kind", "text"),
    [
        ("sgd", {"learning_rate": -0.1}, ValueError, "sgd: learning_rate is -0.1; it must be finite and at least 0"),
        ("sgd", {"learning_rate": np.nan}, ValueError, "learning_rate is nan"),
        ("sgd", {"learning_rate": ONES}, ValueError, "learning_rate has shape (3,)"),
        ("sgd", {"learning_rate": "0.1"}, TypeError, "learning_rate is '0.1'; it must be a real number"),
        ("sgd", {"learning_rate": None}, TypeError, "learning_rate is None"),
        ("sgd", {"momentum": 1.5}, ValueError, "momentum is 1.5; it must be from 0 to 1"),
        ("sgd", {"nesterov": "yes"}, TypeError, "nesterov is 'yes'"),
        ("rmsprop", {"decay": -0.1}, ValueError, "decay is -0.1"),
        ("adagrad", {"initial_accumulator_value": -1}, ValueError, "initial_accumulator_value is -1"),
        ("adam", {"b2": 1.001}, ValueError, "b2 is 1.001"),
        ("adamw", {"b1": 1}, ValueError, "b1 is 1.0; it must be below 1"),
        ("rmsprop", {"decay": 1, "bias_correction": True}, ValueError, "decay is 1.0; it must be below 1"),
        ("adam", {"eps": -1}, ValueError, "eps is -1"),
        ("adam", {"mu_dtype": "int8"}, TypeError, "mu_dtype is 'int8'"),
        ("adam", {"mu_dtype": "float64"}, TypeError, "needs jax_enable_x64"),
        ("adamw", {"weight_decay": -1}, ValueError, "weight_decay is -1"),
        ("lion", {"clip_norm": -1}, ValueError, "clip_norm is -1"),
        ("adam", {"moment_bits": 16}, ValueError, "moment_bits is 16; it must be 8 or 32"),
        ("sgd", {"moment_bits": 8}, ValueError, "moment_bits is 8, but momentum is None"),
        ("lion", {"moment_bits": 8, "mu_dtype": "bfloat16"}, ValueError, "moment_bits is 8, and mu_dtype is given too"),
        ("adam", {"norm_axes": 0}, TypeError, "norm_axes is 0"),
    ],
)
def test_a_bad_hyperparameter_is_refused_when_the_optimiser_is_made(rule, options, kind, text):
    with raises(kind, text):
        getattr(optim, rule)(**{"learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    ("layer", "kind", "text"),
    [
        ({"w": ONES}, ValueError, "grads['layer']['b'] is missing"),
        (PARAMS["layer"] | {"c": ONES}, ValueError, "grads['layer']['c'] is one leaf too many"),
        ({"w": ONES, "b": ONES}, ValueError, "grads['layer']['b'] is float32 of shape (3,); its parameter is float32"),
        ({"w": ONES, "b": None}, ValueError, "grads['layer']['b'] is None"),
        ({"w": ONES, "b": np.int32([1, 2])}, TypeError, "grads['layer']['b'] has dtype int32"),
        ({"w": ONES, "b": "one"}, TypeError, "grads['layer']['b'] is of type str"),
        (optim.pack, ValueError, "packed in another way"),
    ],
)
def test_gradients_that_do_not_fit_are_named_and_nothing_is_lost(layer, kind, text):
    opt, params = optim.sgd(1.0, momentum=0.5), jax.device_put(PARAMS, may_alias=False)
    state, grads = opt.init(params), {"layer": layer(PARAMS["layer"]) if callable(layer) else layer}
    with raises(kind, text):
        opt.update(grads, state)
    with raises(kind, text):
        jax.jit(lambda params, state: opt.step(params, grads, state), donate_argnums=(0, 1))(params, state)
    assert opt.step(params, PARAMS, state)[0]["layer"]["b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        ({"w": ONES}, "params['layer']['b'] is one leaf too many"),
        (
            {"w": ONES, "b": ONES},
            "params['layer']['b'] is float32 of shape (2,), so this optimiser needs trace float32[2] for it; "
            "state holds trace float32[3]",
        ),
        ({"w": ONES, "b": np.float16([1, 2])}, "state holds trace float32[2], residual float32[2]"),
    ],
)
def test_a_state_for_other_parameters_is_refused(layer, text):
    opt = optim.sgd(1.0, momentum=0.5)
    with raises(ValueError, text):
        opt.step(PARAMS, PARAMS, opt.init({"layer": layer}))


def test_a_leaf_inside_a_packed_tree_is_named():
    opt, params = optim.sgd(1.0), optim.pack(PARAMS)
    with raises(ValueError, "grads['layer']['b'] has shape (3,), not (2,)"):
        opt.step(params, optim.pack({"layer": {"w": ONES[:2], "b": ONES}}), opt.init(params))


def test_a_state_of_another_kind_is_refused():
    opt, state = optim.adam(1.0), optim.sgd(1.0, momentum=0.5).init(PARAMS)
    with raises(ValueError, "state holds trace, residual; this optimiser needs mu, nu, residual"):
        opt.step(PARAMS, PARAMS, state)
    with raises(ValueError, "state.count has shape (1,)"):
        opt.step(PARAMS, PARAMS, jax.tree.map(lambda x: np.asarray(x)[None], state))
    with raises(TypeError, "adam.step: state is of type dict"):
        opt.step(PARAMS, state, PARAMS)


@pytest.mark.parametrize(
    ("mask", "kind", "text"),
    [
        ({"layer": {"w": True}}, ValueError, "mask has nothing for params['layer']['b']"),
        ({"layer": True, "head": True}, ValueError, "mask has ['head'], which params lacks"),
        (lambda params: jax.tree.map(lambda x: x > 0, params), TypeError, "mask['layer']['b'] is array("),
    ],
)
def test_a_mask_that_does_not_fit_is_refused_by_init(mask, kind, text):
    with raises(kind, text):
        optim.adamw(1.0, mask=mask).init(PARAMS)


def test_other_misuse():
    opt = optim.sgd(1.0, momentum=0.5)
    with raises(TypeError, "params['z'] has dtype complex64"):
        opt.init({"z": 1j})
    with raises(ValueError, "sgd.step: learning_rate is -1.0"):
        opt.step(PARAMS, PARAMS, opt.init(PARAMS), learning_rate=-1)
    with raises(ValueError, "sgd.step: learning_rate is inf; it must be finite"):
        opt.step(PARAMS, PARAMS, opt.init(PARAMS), learning_rate=np.inf)
    with raises(ValueError, "the value of the schedule learning_rate has shape (3,)"):
        optim.sgd(lambda count: ONES, momentum=0.5).step(PARAMS, PARAMS, opt.init(PARAMS))
    with raises(ValueError, "params is None; weight decay needs the parameters"):
        optim.lion(1.0).update(PARAMS, optim.lion(1.0).init(PARAMS))
    with raises(TypeError, "pack: params[0] has dtype float0"):
        optim.pack([np.zeros(2, jax.dtypes.float0)])
    with raises(ValueError, "its last axis must have size 5"):
        jax.tree.map(lambda x: np.asarray(x)[1:], optim.pack(PARAMS)).unpack()
