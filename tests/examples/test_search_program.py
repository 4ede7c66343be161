"""examples/search.py, with a tiny model in a folder. Its layer does nearly nothing, so a query finds its own words."""

import itertools
import json
import string

import numpy as np
import pytest
import safetensors.numpy

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cats", "dogs", "fish", "birds", "filler", "語", *string.punctuation]


def write_model(folder, seed=0, **config):
    rng, width = np.random.default_rng(seed), 32
    tables = {"word": (len(WORDS), 1), "position": (512, 0), "token_type": (2, 0)}
    weights = {f"embeddings.{x}_embeddings.weight": rng.normal(0, std, (n, width)) for x, (n, std) in tables.items()}
    dense = "attention.self.query attention.self.key attention.self.value attention.output.dense intermediate.dense"
    for name in (f"encoder.layer.0.{name}" for name in [*dense.split(), "output.dense"]):
        weights |= {f"{name}.weight": rng.normal(0, 1e-3, (width, width)), f"{name}.bias": np.zeros(width)}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        weights |= {f"{name}.LayerNorm.gamma": np.ones(width), f"{name}.LayerNorm.beta": np.zeros(width)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"},
    }
    tokenizer["model"] |= {"max_input_chars_per_word": 100, "vocab": {word: i for i, word in enumerate(WORDS)}}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file({f"bert.{name}": x for name, x in weights.items()}, folder / "model.safetensors")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")
    (tmp_path / "notes" / "pets").mkdir(parents=True)
    return tmp_path / "notes"


@pytest.fixture
def encoded():
    """The number of passages in each batch that has been encoded."""
    return []


@pytest.fixture
def search(example, notes, encoded, monkeypatch, capsys):
    """Runs the program. Gives the place of each passage that it shows, and all that it prints."""
    program, models = example("search"), {}
    load, encode = program.Retriever, program.Retriever.passages

    def counted(self, tokens):
        encoded.append(int(np.count_nonzero(tokens.lengths)))
        return encode(self, tokens)

    def run(query, *options):
        encoded.clear()
        monkeypatch.setattr("sys.argv", ["search.py", "notes", query, "--model", "model", *options])
        program.main()
        printed = capsys.readouterr()
        return [line.split()[0] for line in printed.out.splitlines() if line.startswith("notes")], "".join(printed)

    monkeypatch.setattr(load, "passages", counted)
    monkeypatch.setattr(program, "Retriever", lambda name: models.get(name) or models.setdefault(name, load(name)))
    return run


def test_only_what_has_changed_is_encoded_again(search, notes, encoded):
    (notes / "a.txt").write_text("\n\ncats \x1b[2J", "utf-8-sig")
    (notes / "pets" / "b").write_bytes(b"filler\r\n" * 300 + b"\r\ndogs")
    (notes / "image.png").write_bytes(b"\x89PNG dogs")
    (notes / "wide.txt").write_text("dogs", "utf-16-le")
    (notes / ".hidden").write_text("dogs")
    (notes / "blank").write_text(" \n")
    places, printed = search("cats")
    assert (places[0], sum(encoded)) == ("notes/a.txt:3", len(places))
    assert "Skipped, not UTF-8 text: image.png, wide.txt" in printed
    assert "\x1b[2J" not in printed
    places, printed = search("dogs", "-k", "1")
    assert (places, encoded, "Encoding" in printed) == (["notes/pets/b:285"], [], False)

    (notes / "a.txt").write_text("fish")
    (notes / "pets" / "b").unlink()
    assert (search("fish dogs")[0], encoded) == (["notes/a.txt:1"], [1])
    (notes / "a.txt").unlink()
    with pytest.raises(SystemExit, match="notes holds no text"):
        search("fish")


def test_a_stopped_run_goes_on_within_a_long_file(search, notes, encoded, example, monkeypatch):
    (notes / "long").write_text(("filler " * 100 + "\n\n") * 40 + "birds " * 100)
    cut = example("passages").cut

    def stopping(*arguments):
        yield from itertools.islice(cut(*arguments), 25)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped"):
        patch.setattr(example("passages"), "cut", stopping)
        search("birds")
    before = sum(encoded)
    places, _ = search("birds", "-k", "99")
    assert (before, sum(encoded), len(places), places[0]) == (20, 21, 41, "notes/long:81")


def test_each_model_has_its_own_index(search, notes, encoded, tmp_path):
    (notes / "a").write_text("cats")
    write_model(tmp_path / "other", seed=1)
    for model, batches in [("model", [1]), ("other", [1]), ("model", [])]:
        assert (search("cats", "--model", model)[0], encoded) == (["notes/a:1"], batches)
    with pytest.raises(SystemExit, match=r"was made with another model\. Delete that file"):
        search("cats", "--model", "other", "--index", "notes/.search-model.safetensors")


def test_what_cannot_be_searched_is_named(search, notes, tmp_path):
    with pytest.raises(SystemExit, match="notes holds no text"):
        search("cats")
    (notes / "a").write_text("cats")
    write_model(tmp_path / "other", model_type="gpt2")
    for arguments, message in [
        ([" "], "the query has 0 tokens"),
        (["cats " * 600], "the query has 600 tokens"),
        (["cats", "--model", "other"], "its model_type is 'gpt2'"),
        (["cats", "--index", "notes/a"], "notes/a is cut off or damaged.*--index"),
    ]:
        with pytest.raises(SystemExit, match=message):
            search(*arguments)
    assert (notes / "a").read_text() == "cats"


@pytest.mark.parametrize("text", ["cats, dogs. " * 500, "!" * 3000, "語 " * 900 + " " * 5000 + "fish"], ids=len)
def test_passages_are_short_and_hold_every_token(example, notes, text):
    _, tokenizer = example("bert").load("model")
    found = [tokens for *_, tokens in example("passages").cut(text, 0, tokenizer)]
    assert [token for tokens in found for token in tokens[1:-1]] == tokenizer.encode(text).ids[1:-1]
    assert 170 < max(map(len, found)) < 180
