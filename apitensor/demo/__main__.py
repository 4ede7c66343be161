"""Read the standard library, train a model, and rank held-out functions."""

import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from apitensor.demo import ranking, training
from apitensor.demo.arguments import MODELS, parse_arguments
from apitensor.demo.batches import Packer
from apitensor.demo.corpus import Pair, Words, read_pairs, split_by_module
from apitensor.demo.maxsim import MaxSim
from apitensor.demo.model import Model, Params
from apitensor.demo.paths import recorded_paths
from apitensor.demo.search import print_best


def run(root: Path, *, model_name: str, steps: int, seed: int, plot: Path | None, search: Words | None) -> None:
    # Imported late, so that parse_arguments can say that it is missing.
    from tqdm import tqdm  # type: ignore[import-untyped]

    print(f"Reading {root}", flush=True)
    pairs = read_pairs(root)
    training_pairs, held_out = split_by_module(pairs)
    if min(len(training_pairs), len(held_out)) < ranking.CANDIDATES:
        sys.exit(f"{root} holds only {len(pairs)} documented functions; the demo needs a Python with its .py files")
    print(f"Training on {_describe(training_pairs)}; holding out {_describe(held_out)}", flush=True)

    # Held-out words get an embedding too. Training never reaches it, so it stays random.
    words = sorted({word for pair in pairs for word in pair.query + pair.body})
    vocabulary = {word: number for number, word in enumerate(words)}
    query = tuple(word for word in search or () if word in vocabulary)
    if search and not query:
        sys.exit(f"--search: no function has any of the words {' '.join(search)!r}")
    init_rng, training_rng, ranking_rng = np.random.default_rng(seed).spawn(3)
    model = MODELS[model_name](words, training_pairs)
    untrained = trained = model.init(init_rng)

    devices = jax.local_devices()
    batches = training.endless_batches(model, training_pairs, vocabulary, training_rng)
    evaluation = ranking.Evaluation(model, held_out, vocabulary, ranking_rng)
    with recorded_paths() as paths:
        updates = training.train(model, untrained, batches, steps=steps, devices=devices)
        progress = tqdm(updates, model_name, steps, unit="step", mininterval=0.1 if sys.stderr.isatty() else 10)
        for trained, loss in progress:  # noqa: B007 (the last one is kept)
            progress.set_postfix_str(f"loss {loss:.2f}", refresh=False)
        # Ranking is brief, so one device does it. Both go there, so that one program serves both.
        trained, untrained = jax.device_put((trained, untrained), devices[0])
        scores = {"trained": evaluation.model_scores(trained), "untrained": evaluation.model_scores(untrained)}
    print(f"Device: {len(devices)} x {devices[0].device_kind} (JAX {jax.__version__})", *paths, sep="\n  ")

    print(f"Held-out mean reciprocal rank, each function among {ranking.CANDIDATES} (higher is better):")
    for name, table in (scores | {"BM25": evaluation.bm25_scores()}).items():
        print(f"  {name:<10} {ranking.mean_reciprocal_rank(table):.3f}")

    if query:
        assert isinstance(model, MaxSim)
        print_best(model, trained, pairs, vocabulary, query)
    if plot:
        _plot_one_pair(plot, model, trained, held_out, vocabulary)
        print(f"Wrote {plot}")


def _describe(pairs: Sequence[Pair]) -> str:
    return f"{len(pairs):,} functions from {len({pair.module for pair in pairs})} modules"


def _plot_one_pair(
    path: Path, model: Model, params: Params, pairs: Sequence[Pair], vocabulary: Mapping[str, int]
) -> None:
    from apitensor.demo.plot import save_plot

    # A small pair that shares many words makes a picture that can be read.
    pair = max(pairs, key=lambda p: (len(p.query) <= 12 and len(p.body) <= 36, len(set(p.query) & set(p.body))))
    (batch,) = Packer([pair], vocabulary, candidates=1, contests=1).pack([np.array([0])])
    # Closed over, the offsets stay concrete, so the matrix needs no `size`.
    matches = jax.jit(lambda params: model.match(params, batch))(params)
    save_plot(path, pair, np.asarray(matches[0]))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    root = Path(sysconfig.get_path("stdlib"))
    run(
        root,
        model_name=arguments.model,
        steps=arguments.steps,
        seed=arguments.seed,
        plot=arguments.plot,
        search=arguments.search,
    )


if __name__ == "__main__":
    main()
