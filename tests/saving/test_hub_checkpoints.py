"""Checkpoints as model hubs ship them: in shards with an index, and with tied weights stored once."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import apitensor as xp
from tests.saving.samples import assert_identical

WEIGHTS = {"emb.weight": np.arange(6.0).reshape(3, 2), "h.0.bias": np.ones(2, "bfloat16"), "h.1.bias": np.int8([3])}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
WEIGHT_MAP = {"emb.weight": SHARDS[0], "h.0.bias": SHARDS[1], "h.1.bias": SHARDS[1]}
TIE = {"head.weight": "emb.weight"}


def checkpoint(folder, weight_map=WEIGHT_MAP, index_notes=None, shard_notes=None):
    for shard in SHARDS:
        tensors = {name: x for name, x in WEIGHTS.items() if WEIGHT_MAP[name] == shard}
        safetensors.numpy.save_file(tensors, folder / shard, {"format": "pt", **(shard_notes or {})})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 53, **(index_notes or {})}, "weight_map": weight_map}))
    return index


def on_host(loaded):
    return {name: np.asarray(x) for name, x in loaded.items()}


def test_an_index_loads_as_one_file_would(tmp_path):
    index = checkpoint(tmp_path)
    assert_identical(on_host(xp.load(index)), WEIGHTS)
    nested = {"emb": {"weight": WEIGHTS["emb.weight"]}, "h": [{"bias": WEIGHTS[f"h.{i}.bias"]} for i in (0, 1)]}
    assert_identical(xp.load(index, like=nested), nested)


def test_a_tensor_that_the_index_forgot_is_not_left_out(tmp_path):
    index = checkpoint(tmp_path, {"emb.weight": SHARDS[0], "h.0.bias": SHARDS[1]})
    assert_identical(on_host(xp.load(index)), WEIGHTS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_was_edited_on_windows_loads(tmp_path, encoding):
    index = checkpoint(tmp_path)
    index.write_text(json.dumps({"weight_map": WEIGHT_MAP}, indent=2), encoding, newline="\r\n")
    assert_identical(on_host(xp.load(index.rename(index.with_suffix(".JSON")))), WEIGHTS)


def test_the_files_may_be_links_as_in_a_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    index = checkpoint(blobs)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert_identical(on_host(xp.load(snapshot / index.name)), WEIGHTS)


def test_a_part_needs_only_its_own_shards(tmp_path):
    index, part = checkpoint(tmp_path), {"h.1.bias": WEIGHTS["h.1.bias"]}
    with pytest.raises(ValueError, match=r"like lacks 'emb\.weight' and 1 more, which partial=True would leave out"):
        xp.load(index, like=part)
    (tmp_path / SHARDS[0]).unlink()
    assert_identical(xp.load(index, like=part, partial=True), part)
    with pytest.raises(ValueError, match=r"the file lacks 'h\.2\.bias'"):
        xp.load(index, like={"h.2.bias": np.int8([0])}, partial=True)
    with pytest.raises(FileNotFoundError, match=f"lists the shard .*{SHARDS[0]}, which does not exist"):
        xp.load(index)


@pytest.mark.parametrize("noted_in", ["file", "index", "shard"])
def test_a_tied_weight_loads_under_either_name_or_both(tmp_path, noted_in):
    if noted_in == "file":
        safetensors.numpy.save_file(WEIGHTS, path := tmp_path / "model.safetensors", TIE)
    else:
        path = checkpoint(tmp_path, **{f"{noted_in}_notes": TIE})
    head = {"head.weight": WEIGHTS["emb.weight"]}
    loaded = xp.load(path)
    assert_identical(on_host(loaded), WEIGHTS | head)
    assert loaded["head.weight"] is loaded["emb.weight"]
    for like in (WEIGHTS, WEIGHTS | head, WEIGHTS | head | {"emb.weight": None}):
        assert_identical(xp.load(path, like=like), like)
    assert_identical(xp.load(path, like=head, partial=True), head)


def test_other_metadata_is_taken_for_no_tie(tmp_path):
    safetensors.numpy.save_file({"pt": np.ones(1), "w": np.zeros(1)}, tmp_path / "file", {"format": "pt", "w": "pt"})
    assert {name: x.tolist() for name, x in xp.load(tmp_path / "file").items()} == {"pt": [1], "w": [0]}


def test_a_shard_that_save_wrote_has_its_checksums_checked(tmp_path):
    index, shard = checkpoint(tmp_path), tmp_path / SHARDS[0]
    xp.save(shard, {"emb": {"weight": WEIGHTS["emb.weight"]}})
    assert_identical(on_host(xp.load(index)), WEIGHTS)
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match=re.escape(f"{shard} is damaged: the data of 'emb.weight'")):
        xp.load(index)


@pytest.mark.parametrize("shard", ["../outside", "a/../../outside", "..\\outside", "C:outside", "{outside}", "", 1])
def test_a_shard_may_not_lead_out_of_the_folder(tmp_path, shard):
    (tmp_path / "model").mkdir()
    safetensors.numpy.save_file(WEIGHTS, tmp_path / "outside")
    shard = str(tmp_path / "outside") if shard == "{outside}" else shard
    with pytest.raises(ValueError, match=re.escape(f"places 'emb.weight' in {shard!r}; a shard must be a file in")):
        xp.load(checkpoint(tmp_path / "model", WEIGHT_MAP | {"emb.weight": shard}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {', "index.json is not valid JSON"),
        ("[]", "index.json has no 'weight_map'"),
        (json.dumps({"weight_map": {"w": SHARDS[0]}}), f"{SHARDS[0]} lacks the tensor 'w', which model.safetensors"),
    ],
)
def test_an_index_that_cannot_be_followed_is_refused(tmp_path, text, cause):
    (index := checkpoint(tmp_path)).write_text(text)
    with pytest.raises(ValueError, match=re.escape(cause)):
        xp.load(index)


def test_a_part_loads_though_a_shard_lacks_a_tensor_that_it_does_not_need(tmp_path):
    index, part = checkpoint(tmp_path, WEIGHT_MAP | {"gone": SHARDS[1]}), {"h.1.bias": WEIGHTS["h.1.bias"]}
    assert_identical(xp.load(index, like=part, partial=True), part)
    with pytest.raises(ValueError, match="lacks the tensor 'gone'"):
        xp.load(index, like={"gone": np.ones(1)}, partial=True)


@pytest.mark.parametrize("shard", SHARDS)
def test_the_index_decides_a_tie_over_an_old_copy_in_a_shard(tmp_path, shard):
    index, head = checkpoint(tmp_path, index_notes=TIE), {"head.weight": WEIGHTS["emb.weight"]}
    tensors = {name: x for name, x in WEIGHTS.items() if WEIGHT_MAP[name] == shard}
    safetensors.numpy.save_file(tensors | {"head.weight": np.zeros((3, 2))}, tmp_path / shard)
    assert_identical(on_host(xp.load(index)), WEIGHTS | head)
    assert_identical(xp.load(index, like=WEIGHTS), WEIGHTS)
    assert_identical(xp.load(index, like=head, partial=True), head)
