"""Search the text files of a folder by meaning. The first run encodes them, and later runs only what has changed."""

import argparse
import collections
import hashlib
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import passages
from passages import Passage
from retriever import Retriever
from tqdm import tqdm

import apitensor as xp
from apitensor import ragged

_SECONDS_BETWEEN_SAVES = 60
_NAMED = 5  # of the files that were skipped for one reason


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="its UTF-8 files are searched, in subfolders too, unless hidden")
    parser.add_argument("query")
    parser.add_argument(
        "--model", default="colbert-ir/colbertv2.0", help="a BERT, on the hub or in a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--index", type=Path, metavar="FILE", help="default: a hidden file in the folder, for each model"
    )
    parser.add_argument("-k", type=int, default=5, help="the number of passages to show (default: %(default)s)")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if arguments.k < 1:
        parser.error(f"-k is {arguments.k}; it must be at least 1")
    model = re.sub(r"[^\w.]+", "-", arguments.model).strip("-.")
    arguments.index = arguments.index or arguments.folder / f".search-{model}.safetensors"
    return arguments


def find_files(folder: Path) -> dict[tuple[str, str], int]:
    """The length of each text, by its file and its digest."""
    skipped = collections.defaultdict(list)
    found = passages.text_files(folder, lambda name, reason: skipped[reason].append(name))
    lengths = {(name, digest): length for name, digest, length in found}
    for reason, names in skipped.items():
        more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
        print(printable(f"Skipped, {reason}: {', '.join(names[:_NAMED])}{more}"), file=sys.stderr)
    return lengths


def open_index(path: Path, retriever: Retriever) -> tuple[ragged.Index, Callable[[], None]]:
    """The saved index or a new one, and a function that saves it."""
    # Weights tell models apart where names do not. Every dtype that the encoder runs in rounds to the same bfloat16.
    weights = hashlib.sha256(
        np.asarray(retriever.encoder.layers["output.dense.weight"][-1].astype("bfloat16")).tobytes()
    )
    state = {"index": ragged.Index(retriever.width), "model": weights.hexdigest()}
    if path.exists():
        try:
            if xp.load(path, like={"model": ""}, partial=True)["model"] != state["model"]:
                raise ValueError(f"{path} was made with another model")
            state = xp.load(path, like=state)
        except ValueError as error:
            raise ValueError(f"{error}. Delete that file, or name another with --index") from None

    def save() -> None:
        try:
            xp.save(path, state)
        except OSError as error:
            raise OSError(f"{error}. Name another place for the index with --index") from None

    return state["index"], save


def update(
    index: ragged.Index, save: Callable[[], None], folder: Path, lengths: dict[tuple[str, str], int], model: Retriever
) -> None:
    """Passages are added in order, so a run that was stopped goes on after each file's last one."""
    held = [Passage.from_id(id) for id in index]
    index.delete(stale := [passage.id for passage in held if passage[:2] not in lengths])
    done = {passage[:2]: passage.end for passage in held}
    left = {file: length - done.get(file, 0) for file, length in lengths.items() if length > done.get(file, 0)}
    waiting: collections.deque[Passage] = collections.deque()

    def tokens() -> Iterator[list[int]]:
        for name, _ in left:
            text, digest = passages.read(folder / name)
            for start, end, ids in passages.cut(text, done.get((name, digest), 0), model.tokenizer):
                waiting.append(Passage(name, digest, start, end))
                yield ids

    capacity, saved_at, is_saved = 1024 if jax.default_backend() == "cpu" else 16_384, 0.0, not stale
    bar = tqdm(desc="Encoding", total=sum(left.values()), unit=" characters", unit_scale=True, disable=not left)
    try:
        for batch, places in ragged.batches(tokens(), capacity=capacity, count=capacity // 32):
            own, is_saved = [waiting.popleft() for _ in places[places >= 0]], False
            index.add(model.passages(batch)[: len(own)], [passage.id for passage in own])
            bar.update(sum(passage.end - passage.start for passage in own))
            if not saved_at or time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                is_saved = True  # If this fails, so would another try.
                save()
                saved_at = time.monotonic()
    finally:
        bar.close()
        if not is_saved:
            save()


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would take for a command."""
    return " ".join("".join(x if x.isprintable() else " " for x in text).split())


def show(folder: Path, passage: Passage, score: float) -> None:
    text, _ = passages.read(folder / passage.file)
    own = text[passage.start : passage.end]
    line = 1 + text.count("\n", 0, passage.end - len(own.lstrip()))
    print(printable(f"{folder / passage.file}:{line}"), f"(score {score:.1f})")
    print(textwrap.fill(printable(own), 100, initial_indent="    ", subsequent_indent="    "), end="\n\n")


def search(arguments: argparse.Namespace) -> None:
    lengths = find_files(arguments.folder)
    if not any(lengths.values()) and not arguments.index.exists():
        raise ValueError(f"{arguments.folder} holds no text")
    try:
        retriever = Retriever(arguments.model)
    except (OSError, ValueError) as error:
        raise ValueError(f"the model {arguments.model} could not be loaded: {error}") from None
    query, (index, save) = retriever.query(arguments.query), open_index(arguments.index, retriever)
    update(index, save, arguments.folder, lengths, retriever)
    if not len(index):
        raise ValueError(f"{arguments.folder} holds no text")
    (scores,), (ids,) = index.search(query, arguments.k)
    for score, id in zip(scores, ids, strict=True):
        show(arguments.folder, Passage.from_id(id), score)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # as the files are, whatever the locale
    try:
        search(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"search.py: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The next run goes on from here.")


if __name__ == "__main__":
    main()
