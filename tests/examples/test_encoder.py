"""The encoder against the hub's ONNX export of the same model, which was traced from its PyTorch implementation."""

import string

import jax
import numpy as np
import pytest

from apitensor import ragged

TEXTS = ["Ragged batches need no padding, at all!", "A", "naïve café 日本語, " * 20]


@pytest.fixture(scope="module")
def reference():
    """The last hidden states of one sequence, of whose tokens the first so many are attended to."""
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime, to run the reference")
    hub = pytest.importorskip("huggingface_hub", reason="needs huggingface_hub, from the `examples` extra")
    session = runtime.InferenceSession(downloaded(hub.hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def run(tokens, attended=None):
        ids, mask = np.array([tokens]), np.arange(len(tokens))[None] < (attended or len(tokens))
        return session.run(None, {"input_ids": ids, "attention_mask": 1 * mask, "token_type_ids": 0 * ids})[0][0]

    return run


def downloaded(load, model, *arguments):
    try:
        return load(model, *arguments)
    except OSError as error:
        pytest.skip(f"{model} could not be downloaded, as when there is no network: {error}")


@pytest.fixture
def model(example, reference):
    with jax.default_matmul_precision("highest"):
        yield downloaded(example("bert").load, "sentence-transformers/all-MiniLM-L6-v2")


def tokenized(tokenizer):
    tokens = [tokenizer.encode(text).ids for text in TEXTS]
    ((batch, _),) = ragged.batches(tokens, capacity=192, count=4)
    return tokens, batch


def test_the_hidden_states_are_those_of_the_hubs_model(model, reference):
    encoder, tokenizer = model
    tokens, batch = tokenized(tokenizer)
    assert (len(tokens[1]), len(tokens[2])) == (3, 122)  # The hub's tokenizer file asks for padding to 128.
    states = jax.jit(lambda encoder, batch: encoder(batch))(encoder, batch)
    for found, own in zip(states, tokens, strict=False):
        np.testing.assert_allclose(found, reference(own), rtol=0, atol=1e-4)


def test_a_model_with_a_projection_gets_the_input_of_colbert(example, model, reference, monkeypatch):
    encoder, tokenizer = model
    projection = encoder.weights["linear.weight"] = np.random.default_rng(0).standard_normal((16, 384), "float32")
    monkeypatch.setattr(example("bert"), "load", lambda *_: model)
    retriever, (tokens, batch) = example("retriever").Retriever("it"), tokenized(tokenizer)

    def check(found, states):
        expected = states @ projection.T
        np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1)[:, None], rtol=0, atol=1e-4)

    passages = retriever.passages(batch)
    for found, (first, *rest) in zip(passages, tokens, strict=False):
        marked = [first, 2, *rest]
        check(found, reference(marked)[[tokenizer.id_to_token(x) not in set(string.punctuation) for x in marked]])
    assert len(passages[3]) == 0
    query = [tokens[0][0], 1, *tokens[0][1:]]
    check(retriever.query(TEXTS[0])[0], reference(query + [103] * (32 - len(query)), len(query)))
