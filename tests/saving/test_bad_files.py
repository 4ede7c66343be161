"""Saves that fail leave the old file whole, and files that cannot be loaded are named with the cause."""

import json
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import apitensor as xp
from apitensor import optim
from apitensor._saving.tensor_file import TensorFile
from tests.saving.samples import assert_identical

OLD = {"w": np.ones((2, 3), "float32"), "step": 1}


@pytest.fixture
def file(tmp_path):
    xp.save(tmp_path / "old.safetensors", OLD)
    return tmp_path / "old.safetensors"


def assert_untouched(file):
    assert list(file.parent.iterdir()) == [file]
    assert_identical(xp.load(file), OLD)


def refused(file, cause):
    return pytest.raises(ValueError, match=re.escape(f"load: {file} {cause}"))


def test_a_save_that_runs_out_of_room_leaves_the_old_file(file):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=re.escape(f"save: {file} could not be written")):
            xp.save(file, np.ones(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_untouched(file)


def test_a_save_that_is_killed_leaves_the_old_file(file):
    pytest.importorskip("resource")
    script = """
import resource, signal, sys
import numpy, apitensor
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The system now kills the process when a file reaches the limit.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
apitensor.save(sys.argv[1], numpy.ones(1 << 20))
"""
    assert subprocess.run([sys.executable, "-c", script, file]).returncode == -signal.SIGXFSZ
    assert_identical(xp.load(file), OLD)


def test_a_save_keeps_links_and_permissions(file, tmp_path):
    (tmp_path / "ordinary").touch()
    assert file.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    file.chmod(0o640)
    (tmp_path / "latest").symlink_to(file)
    xp.save(str(tmp_path / "latest"), 2)
    assert ((tmp_path / "latest").is_symlink(), xp.load(file), stat.S_IMODE(file.stat().st_mode)) == (True, 2, 0o640)


def deleted():
    x = jnp.asarray(np.ones(1, "int8"))
    x.delete()
    return x


@pytest.mark.parametrize(
    ("leaf", "error", "message"),
    [
        (lambda: len, TypeError, "'a.0' is of type builtin_function_or_method; a leaf must be an array"),
        (lambda: jax.ShapeDtypeStruct((), "int8"), TypeError, "'a.0' is of type ShapeDtypeStruct"),
        (lambda: np.ma.masked_equal([1], 1), TypeError, "'a.0' is of type MaskedArray"),
        (lambda: np.array([None]), TypeError, "'a.0' has dtype object"),
        (lambda: np.ones(1, jnp.int4), TypeError, "'a.0' has dtype int4"),
        (lambda: {frozenset(): 1}, TypeError, "has the key frozenset()"),
        (lambda: jax.tree.map(np.sum, optim.pack([jnp.ones(2)])), ValueError, "under 'a.0' has shape ()"),
        (deleted, ValueError, "'a.0' has been deleted or donated"),
    ],
)
def test_a_leaf_that_cannot_be_saved_is_named(file, leaf, error, message):
    with pytest.raises(error, match=re.escape(message)):
        xp.save(file, {"a": [leaf()]})
    assert_untouched(file)


def test_a_traced_array_cannot_be_saved(file):
    with pytest.raises(TypeError, match="save: tree is traced"):
        jax.jit(lambda x: xp.save(file, x)).trace(xp.ones(1))
    assert_untouched(file)


def test_a_bad_path_is_named(file):
    with pytest.raises(TypeError, match="save: path is of type dict"):
        xp.save(OLD, file)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        xp.save(file.parent / "absent" / "file", OLD)
    with pytest.raises(OSError, match="is no regular file"):
        xp.save(file.parent, OLD)
    for path in (file.parent / "absent", file.parent):
        with pytest.raises(OSError, match=re.escape(str(path))):
            xp.load(path)
    assert_untouched(file)


def test_a_file_that_is_cut_off_anywhere_is_refused(file):
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        with refused(file, f"is cut off or damaged, at {size} bytes"):
            xp.load(file)


def test_no_flipped_bit_changes_what_is_loaded(file):
    whole, refusals = file.read_bytes(), []
    for position, byte in enumerate(whole):
        for bit in {0, position % 8}:
            file.write_bytes(whole[:position] + bytes([byte ^ 1 << bit]) + whole[position + 1 :])
            try:
                loaded = xp.load(file)
            except ValueError as error:
                refusals.append(str(error))
            else:
                assert_identical(loaded, OLD)
    assert all(refusal.startswith(f"load: {file} ") for refusal in refusals)
    assert refusals[-1] == f"load: {file} is damaged: the data of 'w' does not match its checksum"


def before_each_tensor(monkeypatch, action):
    read = TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda *arguments: (action(), read(*arguments)))


def test_a_file_that_is_replaced_during_a_load_gives_one_checkpoint(file, monkeypatch):
    old, new = ({dtype: np.full(4, value, dtype) for dtype in ("float32", "float8_e4m3fn")} for value in (1, 2))
    xp.save(file, old)
    before_each_tensor(monkeypatch, lambda: xp.save(file, new))
    assert_identical(xp.load(file), old)


def test_a_file_that_is_written_over_during_a_load_is_refused(file, monkeypatch):
    safetensors.numpy.save_file({"w": np.ones(4)}, file)
    os.utime(file, (0, 0))
    before_each_tensor(monkeypatch, lambda: file.write_bytes(safetensors.numpy.save({"w": np.zeros(4)})))
    with refused(file, "was written over while it was being read"):
        xp.load(file)


def test_a_pointer_that_git_left_for_the_data_is_named(file):
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n")
    with refused(file, "is a Git LFS pointer"):
        xp.load(file)


@pytest.mark.parametrize(
    "write",
    [lambda stream: np.savez(stream, **OLD), lambda stream: np.save(stream, OLD["w"]), lambda s: pickle.dump(OLD, s)],
    ids=["npz", "npy", "pickle"],
)
def test_a_file_of_another_format_is_refused(file, write):
    with file.open("wb") as stream:
        write(stream)
    with refused(file, "is not a safetensors file"):
        xp.load(file)


def test_a_dtype_that_cannot_be_loaded_is_named(file):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with refused(file, "holds 'w' as F6_E2M3; only BOOL, "):
        xp.load(file)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":2', '"version":3', "has format version 3; this release reads 1 to 2"),
        ('{"version"', "{version", "has damaged 'apitensor' metadata"),
        ('"type":"dict"', '"type":"collections.Counter"', "holds a container of type 'collections.Counter', which"),
        ('"python":"int"', '"python":"print"', "has damaged 'apitensor' metadata (KeyError: 'print')"),
        ('"tensor":"w"', '"tensor":"v"', "lacks the tensor 'v'"),
        ('"float32"', '"complex128"', "holds 'w' as float32[2, 3], but its metadata says complex128"),
    ],
)
def test_metadata_that_this_release_cannot_follow_is_refused(file, old, new, cause):
    with safetensors.safe_open(file, "numpy") as opened:
        text = opened.metadata()["apitensor"].rpartition(',"crc32":')[0].replace(old, new)
    safetensors.numpy.save_file({"w": OLD["w"]}, file, {"apitensor": f'{text},"crc32":{zlib.crc32(text.encode())}}}'})
    with refused(file, cause):
        xp.load(file)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"w": np.ones((3, 2), "float32")}, "'w' is float32[2, 3] in the file and float32[3, 2] in like"),
        ({"w": np.ones((2, 3), "float16")}, "'w' is float32[2, 3] in the file and float16[2, 3] in like"),
        ({"w": 0.0}, "'w' is float32[2, 3] in the file and a Python float in like"),
        ({"step": np.int8(0)}, "'step' is a Python int in the file and int8[] in like"),
        ({"step": ""}, "'step' is a Python int in the file and a Python str in like"),
        ({"w": None}, "like lacks 'w', which partial=True would leave out"),
        ({"b": [0] * 5}, "the file lacks 'b.0'; the file lacks 'b.1'; the file lacks 'b.2'; and 2 more"),
    ],
)
def test_a_like_that_does_not_fit_is_refused(file, changes, cause):
    with refused(file, f"does not fit like: {cause}"):
        xp.load(file, like=OLD | changes)


def test_like_may_hold_only_what_could_be_saved(file):
    with pytest.raises(TypeError, match="load: like has a leaf of type object at 'w'"):
        xp.load(file, like=OLD | {"w": object()})
