"""An `Index` in a file."""

import numpy as np
import pytest
import safetensors.numpy

import apitensor as xp
from apitensor.ragged import Index, Ragged


def index_of(ids, **options):
    """Document i is i rows of i + 1."""
    index, lengths = Index(4, **options), np.arange(len(ids))
    index.add(Ragged.from_lengths(np.repeat(lengths + np.float32(1), 4 * lengths).reshape(-1, 4), lengths), ids)
    return index


@pytest.mark.parametrize("ids", [[], ["a"], ["", "日本語", "a\0", "\udcff😀", "7", "\n"], [2**63 - 1, -(2**63), 0]])
def test_ids_come_back_as_they_were(ids, tmp_path):
    xp.save(tmp_path / "file", {"index": index_of(ids, bits=1), "model": "name"})
    loaded = xp.load(tmp_path / "file")
    assert (list(loaded["index"]), loaded["index"].bits, loaded["model"]) == (ids, 1, "name")
    assert [loaded["index"][name].tolist() for name in ids] == [[[i + 1] * 4] * i for i in range(len(ids))]
    assert xp.load(tmp_path / "file", like={"model": ""}, partial=True) == {"model": "name"}


def test_the_file_is_as_the_manual_says_and_holds_nothing_of_a_deleted_document(tmp_path):
    index = index_of(["é", *"bcdefghijklmnopqrstu"], bits=None)
    index.delete(["b"])
    xp.save(tmp_path / "file", index)
    tensors = safetensors.numpy.load_file(tmp_path / "file")
    assert sorted(tensors) == ["0.values", "id_lengths", "id_text", "lengths"]
    assert (tensors["id_text"].tobytes().decode(), set(tensors["id_lengths"])) == ("écdefghijklmnopqrstu", {1})
    assert tensors["lengths"].tolist() == [0, *range(2, 21)]
    assert tensors["0.values"][:, 0].tolist() == [i + 1 for i in range(2, 21) for _ in range(i)]


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        (lambda: index_of([1, 2]), lambda: Index(4, bits=4), "not those of width=4 and bits=4"),
        (lambda: index_of([1, 2], bits=None), lambda: Index(5, bits=None), "not those of width=5"),
        (lambda: {"w": np.ones(2)}, lambda: Index(4), "holds no such Index: it lacks 'ids'"),
        (lambda: index_of([1, 2]), lambda: np.ones(2), "does not fit like"),
    ],
)
def test_a_file_that_does_not_fit_names_the_cause(saved, like, message, tmp_path):
    xp.save(tmp_path / "file", saved())
    with pytest.raises(ValueError, match=message):
        xp.load(tmp_path / "file", like=like())
