"""The optimisers inside flax, equinox, optax and Orbax."""

import importlib
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import apitensor as xp
from apitensor import optim
from tests.optim.reference import assert_trees_close, by_step, by_update, random_tree, run
from tests.support import KERNEL_PATH

SHAPES = {"a": (3,), "b": (3,), "w": (64, 64)}
PARAMS, GRADS = jax.device_put((random_tree(SHAPES), random_tree(SHAPES, seed=1)))
X = np.float32([[1, 2, 3], [-1, 0, 2]])

# These libraries lag behind JAX's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|orbax)")


def library(name):
    """On the oldest JAX all of them import, so only a later one may skip."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if jax.__version_info__ < (0, 12):
            return importlib.import_module(name)
        return pytest.importorskip(name, exc_type=ImportError)


def after_a_step(opt, params=PARAMS, grads=GRADS):
    return opt.step(params, grads, opt.init(params))


def test_the_moments_are_those_of_optax():
    _, state = after_a_step(optim.adam(0.1))
    theirs, _ = optax.adam(0.1).update(GRADS, optax.adam(0.1).init(PARAMS))[1]
    assert_trees_close((state.count, state.mu, state.nu), tuple(theirs))


def test_an_nnx_optimizer_trains_as_with_optax():
    nnx = library("flax.nnx")

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

    def trained(tx):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0), kernel_init=jax.nn.initializers.ones)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for call in (step, nnx.jit(step)):
            call(model, optimizer)
        return model.kernel[...], model.bias[...]

    options = {"learning_rate": 0.1, "weight_decay": 0.5, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}
    assert_trees_close(trained(optim.adamw(**options)), trained(optax.adamw(**options)))


@pytest.mark.parametrize("jitted", [False, True])
def test_an_nnx_model_trains_with_the_arrays_that_load_gives(jitted, tmp_path):
    nnx = library("flax.nnx")
    xp.save(tmp_path / "model", {"kernel": xp.ones((3, 2)), "bias": xp.zeros(2)})

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(jnp.asarray(model(X)) ** 2))(model))

    def trained(tx, convert):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        nnx.update(model, {name: convert(x) for name, x in xp.load(tmp_path / "model").items()})
        optimizer = nnx.Optimizer(model, optax.chain(optax.clip(9), tx), wrt=nnx.Param)
        for _ in range(3):
            (nnx.jit(step) if jitted else step)(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_trees_close(trained(optim.adam(0.1), xp.asarray), trained(optax.adam(0.1), jnp.asarray))


def test_an_nnx_optimizer_takes_8_bit_moments_and_16_bit_parameters():
    nnx = library("flax.nnx")
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0), kernel_init=jax.nn.initializers.ones, param_dtype=jnp.bfloat16)
    optimizer = nnx.Optimizer(model, optim.adam(0.25, moment_bits=8), wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    np.testing.assert_array_equal(model.kernel[...], 0.75)
    assert optimizer.opt_state.mu["kernel"][...].dtype == np.uint8


def test_a_linen_model_with_boxed_parameters_trains_as_with_optax():
    linen, train_state = library("flax.linen"), library("flax.training.train_state")
    model = linen.Dense(2, kernel_init=linen.with_partitioning(jax.nn.initializers.ones, (None, "model")))

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: jnp.sum(model.apply(p, X) ** 2))(state.params))

    ours, theirs = (
        step(step(train_state.TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx)))
        for tx in (optim.adam(0.1), optax.adam(0.1))
    )
    assert_trees_close(ours.params, theirs.params)
    assert linen.get_partition_spec(ours).opt_state.mu["params"]["kernel"] == jax.P(None, "model")


def test_an_equinox_model_trains_as_with_optax():
    def trained(opt):
        @eqx.filter_jit
        def step(model, state):
            updates, state = opt.update(eqx.filter_grad(lambda model: model(X[0]).sum())(model), state, arrays(model))
            return eqx.apply_updates(model, updates), state

        return arrays(step(*step(model, opt.init(arrays(model))))[0])

    model, arrays = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), lambda x: eqx.filter(x, eqx.is_array)
    expected = trained(optax.adam(0.1))
    assert_trees_close(trained(optim.adam(0.1)), expected)

    opt = optim.sgd(1.0)  # The model may also be given whole.
    updates, _ = opt.update(arrays(model), opt.init(arrays(model)), model)
    assert not eqx.apply_updates(model, updates).layers[0].weight.any()


@pytest.mark.parametrize("form", [lambda x: x, optim.pack, lambda x: jax.tree.map(xp.asarray, x)])
def test_flax_serialises_a_train_state(form):
    serialization, train_state = library("flax.serialization"), library("flax.training.train_state")
    opt = optim.adam(0.1, moment_bits=8)
    fresh = train_state.TrainState(0, None, form(PARAMS), opt, opt.init(form(PARAMS)))
    params, state = after_a_step(opt, form(PARAMS), form(GRADS))
    restored = serialization.from_bytes(fresh, serialization.to_bytes(fresh.replace(params=params, opt_state=state)))
    assert_trees_close((restored.params, restored.opt_state), (params, state), 0)
    assert_trees_close(
        opt.step(restored.params, form(GRADS), restored.opt_state), opt.step(params, form(GRADS), state), 0
    )


@pytest.mark.parametrize("imports", ["apitensor as xp, flax.serialization", "flax.serialization, apitensor as xp"])
def test_flax_serialises_an_array_whichever_is_imported_first(imports):
    script = f"""import {imports}
x = flax.serialization.from_bytes(xp.zeros(2), flax.serialization.to_bytes(xp.ones(2)))
assert isinstance(x, xp.Array) and x.tolist() == [1, 1]"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.fixture
def through_orbax(tmp_path):
    def save_and_restore(tree, like):
        with library("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "checkpoint", tree, force=True)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "checkpoint", like)

    return save_and_restore


@pytest.fixture
def through_flax():
    serialization = library("flax.serialization")
    return lambda tree, like: serialization.from_bytes(like, serialization.to_bytes(tree))


@pytest.mark.parametrize("tool", ["through_orbax", "through_flax"])
@pytest.mark.parametrize("form", [lambda x: x, optim.pack], ids=["plain", "packed"])
def test_a_checkpoint_fits_only_the_parameters_that_it_was_made_for(request, tool, form):
    through, opt = request.getfixturevalue(tool), optim.sgd(0.1, momentum=0.9)
    params, state = after_a_step(opt, form(PARAMS), form(GRADS))
    assert_trees_close(through((params, state), (form(PARAMS), opt.init(form(PARAMS)))), (params, state), 0)
    renamed = form({"z" if name == "a" else name: x for name, x in PARAMS.items()})
    reshaped = [optim.pack(PARAMS | {"a": jnp.ones(2), "b": jnp.ones(4)})] * (form is optim.pack)
    for other in (renamed, *reshaped):
        for saved, like in ((params, other), (state, opt.init(other))):
            with pytest.raises(ValueError, match="match"):
                through(saved, like)


@pytest.mark.kernels
def test_orbax_takes_a_state_from_the_kernels_to_xla(through_orbax):
    opt = optim.adam(0.1, moment_bits=8)
    with xp.implementation(KERNEL_PATH):
        _, state = after_a_step(opt)
    with xp.implementation("xla"):
        assert_trees_close(through_orbax(state, opt.init(PARAMS)), state, 0)


def test_a_state_can_be_pickled():
    _, state = after_a_step(optim.adam(0.1, moment_bits=8))
    assert_trees_close(pickle.loads(pickle.dumps(state)), state, 0)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_optax_tree_utils_find_the_fields_by_name(bits, dtype):
    opt = optax.chain(optax.clip(1.0), optim.adam(0.1, moment_bits=bits))
    state = opt.init(jax.tree.map(lambda x: x.astype(dtype), PARAMS))
    assert optax.tree_utils.tree_get(optax.tree_utils.tree_set(state, count=7), "count") == 7
    assert optax.tree_utils.tree_get(state, "mu") is state[1].mu
    names = {name: name for name in PARAMS}
    _, mapped = optax.tree_utils.tree_map_params(
        opt, lambda _, name: name, state, names, transform_non_params=lambda _: "other"
    )
    assert (mapped.count, mapped.mu, mapped.nu) == ("other", names, names)
    assert mapped.residual == (names if dtype == "bfloat16" else None)


def test_an_optimiser_is_called_as_those_of_optax_are():
    init, update = optim.sgd(0.5)
    assert update(updates=4.0, state=init(1.0), params=1.0, value=3.0, value_fn=abs)[0] == -2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt: optax.MultiSteps(opt, 2),
        lambda opt: optax.apply_if_finite(opt, 3),
        lambda opt: optax.partition({"on": opt, "off": optax.set_to_zero()}, {"a": "on", "b": "off", "w": "on"}),
    ],
    ids=["MultiSteps", "apply_if_finite", "partition"],
)
def test_the_wrappers_of_optax_take_an_optimiser(wrap):
    grads = random_tree(SHAPES, seed=1, steps=(4,))
    ours, theirs = (run(by_update, wrap(module.adamw(0.1)), PARAMS, grads)[0] for module in (optim, optax))
    assert_trees_close(ours, theirs)


def test_injected_hyperparameters_in_16_bits_are_refused_with_a_remedy_that_works():
    x, grads = jnp.ones((), jnp.bfloat16), np.ones(100, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"b2 has dtype bfloat16.*hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(optim.adam)(learning_rate=1e-3).init(x)
    opt = optax.inject_hyperparams(optim.adam, hyperparam_dtype=jnp.float32)(learning_rate=1e-3)
    assert run(by_update, opt, x, grads)[0] == jnp.bfloat16(0.9)


def test_injected_hyperparameters_with_8_bit_moments():
    grads = random_tree(SHAPES, seed=1, steps=(2,))
    with pytest.raises(TypeError, match='static_args="moment_bits"'):
        run(by_update, optax.inject_hyperparams(optim.sgd)(0.5, 0.5, moment_bits=8), PARAMS, grads)
    injected = optax.inject_hyperparams(optim.sgd, static_args="moment_bits")(0.5, 0.5, moment_bits=8)
    expected, _ = run(by_step, optim.sgd(0.5, 0.5, moment_bits=8), PARAMS, grads)
    assert_trees_close(run(by_update, injected, PARAMS, grads)[0], expected)
