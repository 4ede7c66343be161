"""Files that do not hold what `like` does: other floats, 4 bits, and tensors that another tool added or took out."""

import enum
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import apitensor as xp
from apitensor import optim
from tests.saving.samples import assert_identical


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.safetensors"


def edit(file, change):
    """As another tool would: it changes the tensors and keeps the metadata."""
    with safetensors.safe_open(file, "numpy") as opened:
        notes = opened.metadata()
    safetensors.numpy.save_file(change(safetensors.numpy.load(file.read_bytes())), file, notes)


def test_a_tensor_that_another_tool_added_joins_a_dict_and_like_can_name_it(file):
    saved, added = {"a": {"w": np.ones(2)}, "step": 3}, np.int8([1, 2])
    xp.save(file, saved)
    edit(file, lambda tensors: tensors | {"a.lora": added})
    assert_identical(xp.load(file), saved | {"a.lora": xp.asarray(added)})
    nested = {"a": {"w": np.ones(2), "lora": added}, "step": 3}
    assert_identical(xp.load(file, like=nested), nested)
    assert_identical(xp.load(file, like=saved, partial=True), saved)
    with pytest.raises(ValueError, match=r"like lacks 'a\.lora'"):
        xp.load(file, like=saved)


@pytest.mark.parametrize("tree", [[np.ones(2)], {"extra": {"w": np.ones(2)}}, {1: np.ones(2)}])
def test_an_added_tensor_with_no_place_in_the_tree_is_refused(file, tree):
    xp.save(file, tree)
    edit(file, lambda tensors: tensors | {"extra": np.ones(1)})
    with pytest.raises(ValueError, match="holds the tensor 'extra', which was added"):
        xp.load(file)


def test_a_part_loads_though_another_tool_took_out_a_tensor_that_it_does_not_need(file):
    xp.save(file, tree := {"a": np.ones(2), "b": np.zeros(1)})
    edit(file, lambda tensors: {"a": tensors["a"]})
    assert_identical(xp.load(file, like={"a": np.ones(2)}, partial=True), {"a": np.ones(2)})
    with pytest.raises(ValueError, match="the file lacks 'b'"):
        xp.load(file, like=tree, partial=True)


def test_float4_has_its_first_element_in_the_low_bits(file):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + b"\x21\x43\xf7")
    w, expected = xp.load(file)["w"], [[0.5, 1, 1.5], [2, 6, -6]]
    assert (w.dtype, xp.astype(w, xp.float32).tolist()) == (jnp.float4_e2m1fn, expected)
    assert xp.load(file, like={"w": np.empty((2, 3))}, cast=True)["w"].tolist() == expected
    with pytest.raises(ValueError, match=r"'w' is float4_e2m1fn\[2, 3\]; its last axis must have an even size"):
        xp.save(file, {"w": w})
    xp.save(file, tree := {"w": xp.asarray(np.asarray(w).reshape(3, 2))})
    assert_identical(xp.load(file), tree)
    assert safetensors.deserialize(file.read_bytes()) == [("w", {"dtype": "F4", "shape": [3, 2], "data": b"!C\xf7"})]


class Part(str, enum.Enum):  # noqa: UP042 (unlike a `StrEnum`, it does not print as its value)
    ENCODER = "enc"


Depth = enum.IntEnum("Depth", "FIRST")


def test_an_enum_that_is_a_string_or_a_number_is_a_key_by_its_value(file):
    xp.save(file, tree := {Part.ENCODER: {Depth.FIRST: np.ones(1)}})
    assert [(key, type(key), list(inner)) for key, inner in xp.load(file).items()] == [("enc", str, [1])]
    assert list(safetensors.numpy.load_file(file)) == ["enc.1"]
    assert_identical(xp.load(file, like=tree), tree)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        *(("bfloat16", "float32"), ("float32", "bfloat16"), ("float64", "float16"), ("bfloat16", "float16")),
        *(("float8_e4m3fn", "float8_e5m2"), ("float16", "float64"), ("complex128", "complex64")),
    ],
)
def test_cast_rounds_floats_to_the_dtypes_of_like(file, stored, wanted):
    values = np.array([[0.1, -3.3, 400], [np.nan, 1e-3, -0.0]]).astype(stored)
    xp.save(file, {"w": values, "n": np.int8(1), "name": "x"})
    like = {"w": xp.asarray(np.zeros((2, 3), wanted)), "n": np.int8(0), "name": ""}
    expected = xp.asarray(values.astype(complex if "complex" in stored else float).astype(wanted))
    assert_identical(xp.load(file, like=like, cast=True), {"w": expected, "n": np.int8(1), "name": "x"})
    with pytest.raises(ValueError, match="which cast=True would convert"):
        xp.load(file, like=like)


def test_a_bfloat16_checkpoint_loads_into_packed_and_abstract_float32_parameters(file):
    safetensors.numpy.save_file({"a": np.array([1.5, 2], "bfloat16"), "b": np.float32([0.1])}, file)
    expected = {"a": jnp.float32([1.5, 2]), "b": jnp.float32([0.1])}
    assert_identical(xp.load(file, like=jax.eval_shape(lambda: expected), cast=True), expected)
    assert_identical(xp.load(file, like=optim.pack(expected), cast=True).unpack(), expected)


@pytest.mark.parametrize(
    ("stored", "like", "cause"),
    [
        (np.float32([np.inf, -7e4]), np.float16([0, 0]), "holds numbers beyond the range of float16"),
        (np.array([7e4], "bfloat16"), np.float16([0]), "holds numbers beyond the range of float16"),
        (np.array([1e300j]), np.complex64([0]), "holds numbers beyond the range of complex64"),
        (np.int32([1]), np.float32([0]), r"int32\[1\] in the file and float32\[1\] in like$"),
        (np.float32([1]), np.int32([0]), "in like$"),
        (np.complex64([1]), np.float32([0]), "in like$"),
        (np.float16([1, 2]), np.float32([0]), "in like$"),
        (np.float16([1]), None, "cast is True, but like is None"),
    ],
)
def test_cast_refuses_what_is_more_than_rounding(file, stored, like, cause):
    xp.save(file, stored)
    with pytest.raises(ValueError, match=cause):
        xp.load(file, like=like, cast=True)
