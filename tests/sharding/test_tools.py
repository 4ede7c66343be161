"""Printing, saving and loading of sharded arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import optim
from tests.saving.samples import assert_identical
from tests.sharding.support import MODES, mesh_for, place


@pytest.fixture(params=MODES[:2])
def mode(request):
    return request.param


def test_a_sharded_array_prints_as_a_whole_one(mode):
    mesh = mesh_for(mode)
    # Rows 0 to 2 of the corners lie on several devices.
    for shape, spec in [((8, 500), jax.P(("rows", "columns"))), ((40, 50), jax.P(None, "columns"))]:
        data = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        x = xp.asarray(data, device=jax.NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            assert repr(x).startswith("xp.Array(" + np.array2string(data, 100, separator=", ", prefix="xp.Array("))
        assert repr(x).endswith(f"device={x.device if mesh.size > 1 else 'gpu:0'})")


def test_a_file_loads_onto_the_devices_of_like(mode, tmp_path):
    file, mesh = tmp_path / "file", mesh_for(mode)
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P(None, "columns")))
    data = np.arange(16, dtype="float32").reshape(4, 4)
    keys = jax.random.split(jax.random.key(0), 4)

    def tree(sharding):
        return [
            jax.device_put(data, sharding),
            xp.asarray(data.astype("complex128"), device=sharding),
            jax.device_put(keys, rows),
            jax.device_put(data, jax.devices()[-1]),
            jnp.asarray(data),
        ]

    xp.save(file, tree(rows))
    like = tree(columns)
    loaded = xp.load(file, like=like)
    assert_identical(loaded, like)
    for leaf, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(like), strict=True):
        assert (leaf.sharding, leaf.committed) == (wanted.sharding, wanted.committed)
    assert {leaf.device for leaf in jax.tree.leaves(xp.load(file))} == {jax.devices()[0]}

    xp.save(file, data)
    assert xp.load(file, like=jax.ShapeDtypeStruct((4, 4), "float32", sharding=rows)).sharding == rows
    if mesh.explicit_axes:
        with jax.set_mesh(mesh):
            abstract = jax.eval_shape(lambda: jnp.zeros((4, 4), out_sharding=columns.spec))
            assert xp.load(file, like=abstract).sharding == columns


def test_state_saved_from_one_device_resumes_sharded(mode, tmp_path):
    params = {"w": np.arange(32, dtype="float32").reshape(8, 4), "b": np.ones(4, "float32")}
    momentum = optim.sgd(0.125, momentum=0.5)
    _, state = momentum.step(params, params, momentum.init(params))
    xp.save(tmp_path / "file", state)
    sharded = place(mode, params, {"w": jax.P("rows"), "b": jax.P()})
    like = momentum.init(sharded)
    loaded = xp.load(tmp_path / "file", like=like)
    assert [x.sharding for x in jax.tree.leaves(loaded)] == [x.sharding for x in jax.tree.leaves(like)]
    for name, x in momentum.step(sharded, sharded, loaded)[0].items():
        np.testing.assert_array_equal(x, params[name] * (1 - 0.125 * 1.5))
