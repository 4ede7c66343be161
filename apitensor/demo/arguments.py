"""The command line. Whatever can be refused is refused here, before any work."""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

from apitensor.demo.corpus import Words, words_of
from apitensor.demo.maxsim import MaxSim
from apitensor.demo.model import Model
from apitensor.demo.topk import TopK

MODELS: dict[str, Callable[..., Model]] = {"topk": TopK, "maxsim": MaxSim}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m apitensor.demo",
        description="Train a model to match docstrings with function bodies, on this Python's standard library.",
        allow_abbrev=False,
    )
    count, seed = functools.partial(_integer, least=1), functools.partial(_integer, least=0)
    parser.add_argument("--model", choices=MODELS, help="the model to train (default: topk, or maxsim with --search)")
    parser.add_argument("--search", type=_words, metavar="WORDS", help="then print the five best functions for these")
    parser.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw one match matrix, as .png, .svg or .pdf")
    parser.add_argument("--steps", type=count, default=800, metavar="N", help="training steps (default: %(default)s)")
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="random seed (default: %(default)s)")
    arguments = parser.parse_args(argv)
    arguments.model = arguments.model or ("maxsim" if arguments.search else "topk")
    if arguments.search and arguments.model != "maxsim":
        parser.error("argument --search: it needs --model maxsim, which alone encodes a body without the query")
    needed = ["tqdm", "matplotlib"] if arguments.plot else ["tqdm"]
    if missing := [package for package in needed if importlib.util.find_spec(package) is None]:
        parser.exit(1, f"The demo needs {' and '.join(missing)}; install the demo extra, apitensor[demo]\n")
    return arguments


def _integer(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"got {text!r}; it must be an integer, {least} or more")
    return int(text)


def _words(text: str) -> Words:
    if not (words := words_of(text)):
        raise argparse.ArgumentTypeError(f"got {text!r}; it must hold a word")
    return words


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"got {text!r}; it must end in one of {', '.join(_PLOT_SUFFIXES)}")
    try:
        existed = path.exists()
        path.open("ab").close()  # Only trying tells for sure, and appending harms no file that is there.
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    if not existed:
        path.resolve().unlink()
    return path
