"""The norm inside `shard_map`, and moments of 8 bits on a mesh."""

import jax
import numpy as np
import pytest
from jax import P

from apitensor import optim
from tests.optim.reference import assert_trees_close, random_tree
from tests.sharding.support import MODES, assert_sharded, collectives, mesh_for, place, with_several_devices
from tests.support import KERNEL_PATH

pytestmark = with_several_devices

SPECS = {"split": P("columns"), "shared": P()}


def step_on_shards(grads, check_vma=True, **options):
    opt = optim.sgd(1.0, maximize=True, **options)

    def step(grads):
        zeros = jax.tree.map(jax.numpy.zeros_like, grads)
        return opt.step(zeros, grads, opt.init(zeros))[0]

    specs, grads = {name: SPECS[name] for name in grads}, {name: np.float32(x) for name, x in grads.items()}
    mapped = jax.shard_map(step, mesh=mesh_for("shard_map"), in_specs=(specs,), out_specs=specs, check_vma=check_vma)
    return {name: pytest.approx(x.tolist()) for name, x in jax.jit(mapped)(place("shard_map", grads, specs)).items()}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"skip_nonfinite": True}])
def test_a_norm_of_gradients_that_differ_between_devices_needs_its_axes(option, check_vma):
    with pytest.raises(ValueError, match=r"give norm_axes=\(.*'columns'.*or norm_axes=\(\)"):
        step_on_shards({"split": [3, 4]}, check_vma, **option)


def test_the_norm_spans_the_axes_that_are_named(path):
    assert step_on_shards({"split": [3, 4]}, clip_norm=1, norm_axes="columns") == {"split": [0.6, 0.8]}


def test_a_leaf_that_the_devices_share_counts_once():
    clipped = step_on_shards({"split": [3e30, 4e30], "shared": [12e30]}, clip_norm=13, norm_axes=("rows", "columns"))
    assert clipped == {"split": [3, 4], "shared": [12]}
    assert step_on_shards({"shared": [3, 4]}, clip_norm=1) == {"shared": [0.6, 0.8]}


def test_all_shards_skip_together():
    assert step_on_shards({"split": [3, np.nan]}, skip_nonfinite=True, norm_axes="columns") == {"split": [0, 0]}
    assert step_on_shards({"split": [3, np.nan]}, skip_nonfinite=True, norm_axes=()) == {"split": [3, 0]}


def test_an_axis_that_the_mesh_lacks_is_refused():
    with pytest.raises(ValueError, match="norm_axes names 'model'"):
        step_on_shards({"split": [3, 4]}, clip_norm=1, norm_axes="model")


def step_in_8_bits(mode, shapes, specs):
    """The new parameters and state, which are those of one device, and the exchanges."""
    opt, params, grads = optim.lion(0.1, moment_bits=8), random_tree(shapes), random_tree(shapes, seed=1)
    sharded = place(mode, (params, grads), (specs,) * 2)
    step, state = opt.step, opt.init(sharded[0])
    if mode == "shard_map":
        kept = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, state)
        step = jax.shard_map(step, mesh=mesh_for(mode), in_specs=(specs, specs, kept), out_specs=(specs, kept))
    compiled = jax.jit(step).lower(*sharded, state).compile()
    new, new_state = compiled(*sharded, state)
    expected, expected_state = opt.step(params, grads, opt.init(params))
    assert_trees_close(new, expected, 1e-6)
    assert_trees_close(new_state, expected_state, 0)
    for spec, *arrays in zip(specs, new, state.mu, new_state.mu, strict=True):
        assert_sharded(arrays, mesh_for(mode), spec)
    return new_state, collectives(compiled)


@pytest.mark.parametrize(
    ("mode", "path"),
    [*((mode, "xla") for mode in MODES), pytest.param("automatic", KERNEL_PATH, marks=pytest.mark.kernels)],
    indirect=["path"],
)
def test_8_bit_moments_are_sharded_as_their_parameters_and_keep_their_bits(mode, path):
    specs = [P("rows", "columns"), P("rows")]
    state, exchanges = step_in_8_bits(mode, [(64, 128), (1024, 8)], specs)
    assert not exchanges
    for scales, spec in zip(state.mu_scales, specs, strict=True):
        assert_sharded(scales, mesh_for(mode), spec)


@pytest.mark.parametrize("mode", MODES[:2])
def test_shards_may_cut_the_blocks_that_share_a_scale(mode):
    step_in_8_bits(mode, [(64, 96), (4100,)], [P(None, "rows"), P("rows")])
