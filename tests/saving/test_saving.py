"""What `save` writes, `load` gives back."""

import collections
import dataclasses
import enum
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import apitensor as xp
from apitensor import optim, ragged
from apitensor._stored_form import STORED_FORMS, StoredForm
from tests.saving.samples import DTYPES, assert_identical, random_bits

Point = collections.namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


def assert_comes_back(file, tree):
    xp.save(file, tree)
    assert_identical(xp.load(file), tree)
    assert_identical(xp.load(file, like=tree), tree)


@pytest.mark.parametrize("saved_with_x64", [False, True])
@pytest.mark.parametrize("loaded_with_x64", [False, True])
def test_every_dtype_and_shape_keeps_its_bits(file, saved_with_x64, loaded_with_x64):
    dtypes = [*DTYPES, "float8_e4m3fn", "float8_e5m2"]
    data = {dtype: [random_bits(dtype, shape) for shape in [(), (0,), (2, 0, 3), (3, 50)]] for dtype in dtypes}
    with jax.enable_x64(saved_with_x64):
        xp.save(file, jax.tree.map(lambda x: xp.asarray(x, device=jax.devices()[0]), data))
    with jax.enable_x64(loaded_with_x64):
        assert_identical(jax.tree.map(np.asarray, xp.load(file), is_leaf=lambda x: isinstance(x, xp.Array)), data)


@pytest.mark.parametrize("make", [xp.asarray, jnp.asarray, np.asarray, np.float32, float])
def test_one_leaf_keeps_its_kind(file, make):
    assert_comes_back(file, make(np.float32(1.5)))


def test_numpy_views_and_other_byte_orders_are_saved_by_value(file):
    data = np.arange(12).reshape(3, 4)
    views = [data.T, data[::-1, ::2], np.broadcast_to(data[0], (2, 4)), (1j * data).T, data.astype(">c16")]
    xp.save(file, views)
    assert [x.tolist() for x in xp.load(file)] == [x.tolist() for x in views]


def test_containers_and_python_values_come_back(file):
    tree = {
        "nested": [(np.ones(1), None), [], (), {}],
        "keys": [{2: 1, 10: 2}, {("a", 0): 1}, {"": np.zeros(1), "ü/\n": 2}, collections.OrderedDict(b=1, a=2)],
        "values": [True, False, 2**100, -0.0, 0.1, float("nan"), complex(-0.0, float("inf")), "text", ""],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    assert_comes_back(file, tree)
    for nothing in (None, {}, []):
        assert_comes_back(file, nothing)


def test_paths_that_share_a_name_stay_apart(file):
    assert_comes_back(file, {"a.b": np.full(1, 1), "a": {"b": np.full(1, 2)}, "a.b#2": np.full(1, 3)})
    assert_comes_back(file, {"__metadata__": np.ones(1)})


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_random_keys_come_back(file, generator):
    key = jax.random.key(3, impl=generator)
    assert_comes_back(file, [key, jax.random.split(key, (3, 2))])


def test_an_array_made_from_python_numbers_still_promotes_like_one(file):
    assert_comes_back(file, [jnp.asarray(0.1), jnp.full((2,), 3), jnp.full((0,), 1j)])
    assert (xp.load(file)[0] * jnp.ones(1, "bfloat16")).dtype == "bfloat16"


def test_other_classes_come_back_through_like_and_else_as_dicts(file):
    tree = [Point(np.ones(2), 3), Layer(jnp.zeros(1), "first"), {Color.RED: 1}]
    xp.save(file, tree)
    assert_identical(xp.load(file, like=tree), tree)
    assert_identical(xp.load(file), [{"x": np.ones(2), "y": 3}, {"weight": jnp.zeros(1)}, {"RED": 1}])


def test_an_equinox_model_and_optax_state_come_back(file):
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    tree = model, optax.adam(0.1).init(model)
    xp.save(file, tree)
    assert_identical(xp.load(file, like=jax.eval_shape(lambda: tree)), tree)


def test_ragged_batches_come_back(file):
    batch = ragged.Ragged(xp.asarray(random_bits("float32", (5, 2))), [0, 2, 2, 4])
    assert_comes_back(file, [batch, jax.tree.map(lambda x: jnp.asarray(np.stack([x, x])), batch)])
    assert [len(sequence) for sequence in xp.load(file)[0]] == [2, 0, 2]


def test_packed_parameters_come_back_and_load_as_plain_ones(file):
    params = {
        "a": xp.asarray(random_bits("int64", (2, 3))),
        "b": [jnp.arange(2.0), None, jnp.zeros((0, 2)), jnp.float32(5)],
    }
    packed = optim.pack(params)
    assert_comes_back(file, packed)
    assert_identical(xp.load(file, like=params), params)
    xp.save(file, params)
    assert_identical(xp.load(file, like=packed), packed)


def test_like_chooses_the_kind_of_each_array(file):
    data = np.arange(3, dtype="int8")
    xp.save(file, [data] * 4)
    like = xp.asarray(0 * data), jnp.asarray(0 * data), 0 * data, jax.ShapeDtypeStruct((3,), "int8")
    assert_identical(xp.load(file, like=like), (xp.asarray(data), jnp.asarray(data), data, jnp.asarray(data)))
    assert [x.tolist() for x in like[:3]] == [[0, 0, 0]] * 3


def test_like_may_have_been_donated(file):
    x = jnp.asarray(np.arange(3, dtype="int8"))
    xp.save(file, x)
    x.delete()
    assert xp.load(file, like=x).tolist() == [0, 1, 2]


def test_a_python_number_and_a_0d_array_stand_for_each_other(file):
    xp.save(file, [jnp.int32(7), 8])
    assert_identical(xp.load(file, like=[0, jnp.asarray(0)]), [jnp.int32(7), 8])


def test_a_part_of_a_file_loads_and_the_rest_is_never_read(file):
    xp.save(file, {"params": {"w": np.arange(3.0)}, "state": np.ones(4, "int8"), "step": 7})
    file.write_bytes(file.read_bytes()[:-1] + b"?")  # The narrowest dtype comes last.
    like = {"params": {"w": np.empty(3)}, "step": 0}
    assert_identical(xp.load(file, like=like, partial=True), {"params": {"w": np.arange(3.0)}, "step": 7})
    with pytest.raises(ValueError, match="the data of 'state' does not match its checksum"):
        xp.load(file)
    with pytest.raises(ValueError, match=r"does not fit like: the file lacks 'b'$"):
        xp.load(file, like=like | {"b": 0}, partial=True)
    with pytest.raises(ValueError, match="partial is True, but like is None"):
        xp.load(file, partial=True)


def test_a_container_that_is_given_a_stored_form_comes_back_and_needs_no_new_version(file, monkeypatch):
    layer = Layer(jnp.zeros(1), "first")
    form = StoredForm(
        "layer",
        describe=lambda layer, describe: {"weight": describe(layer.weight), "name": layer.name},
        build=lambda node, build: Layer(build(node["weight"]), node["name"]),
    )
    with monkeypatch.context() as patch:
        patch.setitem(STORED_FORMS, Layer, form)
        assert_comes_back(file, layer)
    assert_identical(xp.load(file, like=layer), layer)


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
@pytest.mark.parametrize("prepare", [list, optim.pack])
def test_a_load_holds_the_data_once(file, dtype, prepare):
    tree = prepare([jnp.asarray(np.ones(2**20, dtype))] * 2)
    xp.save(file, tree)
    tracemalloc.start()
    try:
        loaded = xp.load(file, like=tree)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * file.stat().st_size
        if jax.default_backend() == "cpu":  # JAX's own memory is not traced, so it must have taken over NumPy's.
            assert tracemalloc.get_traced_memory()[0] > 0.9 * file.stat().st_size
    finally:
        tracemalloc.stop()
    assert_identical(loaded, tree)


def test_a_loaded_array_does_not_depend_on_the_file(file):
    xp.save(file, [xp.asarray(np.ones(4096, "int8")), np.ones(4096, "int8")])
    loaded = xp.load(file)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert all(np.asarray(x).all() for x in loaded)


def test_other_readers_see_tensors_named_as_in_pytorch(file):
    weight, z = random_bits("float32", (2, 3)), np.array([1 + 2j, 3 - 4j])
    xp.save(file, {"layers": [{"weight": xp.asarray(weight)}], "z": z, "step": 1})
    expected = {"layers.0.weight": weight, "z": np.array([[1.0, 2.0], [3.0, -4.0]])}
    assert_identical(safetensors.numpy.load_file(file), expected)


def test_another_writers_file_loads_as_a_dict_or_into_like(file):
    data = {f"model.{dtype}": random_bits(dtype, (2, 3)) for dtype in [*DTYPES[:-1], "float8_e4m3fn"]}
    safetensors.numpy.save_file(data, file, {"format": "pt"})
    loaded = xp.load(file)
    assert {type(x) for x in loaded.values()} == {xp.Array}
    assert_identical({name: np.asarray(x) for name, x in loaded.items()}, data)
    nested = {"model": {name.removeprefix("model."): x for name, x in data.items()}}
    assert_identical(xp.load(file, like=jax.tree.map(np.zeros_like, nested)), nested)


def test_files_pass_between_pytorch_and_apitensor(file):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    weights = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16().state_dict()
    weights["scale"] = torch.tensor([0.5, 3]).to(torch.float8_e4m3fn)
    save_file(weights, file)
    xp.save(file, loaded := xp.load(file))
    expected = {name: x.tolist() for name, x in weights.items()}
    assert {name: x.tolist() for name, x in loaded.items()} == expected
    assert {name: x.tolist() for name, x in load_file(file).items()} == expected


def test_equal_trees_give_equal_bytes(file, tmp_path):
    for path in (file, tmp_path / "again"):
        xp.save(path, {"b": np.ones(2), "a": [1, np.zeros(3)]})
    assert file.read_bytes() == (tmp_path / "again").read_bytes()
