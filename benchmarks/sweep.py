"""Time apitensor on some of the benchmark's cases, for every combination of values of its tuned constants.

    python -m benchmarks.sweep match "^search.*grad" "pallas.ragged.match.backward._SHORT=Tiling(64,32),Tiling(64,64)"

A value is a Python expression, with the names of the constant's module. Tune on the cases that are not held out, and
let those judge the choice.
"""

import argparse
import contextlib
import dataclasses
import importlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from benchmarks.measuring.harness import Case, Ceilings, Result, measure, measure_ceilings
from benchmarks.measuring.report import heading, table


def _settings(text: str) -> list[tuple[str, Any]]:
    """``path=a,b`` gives the path with each value."""
    path, _, values = text.partition("=")
    module, _, name = f"apitensor.{path}".rpartition(".")
    try:
        getattr(owner := importlib.import_module(module), name)
        return [(path, value) for value in eval(f"{values},", vars(owner))]
    except (ImportError, AttributeError, SyntaxError, NameError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a constant of apitensor with values: {error}") from None


def _results(case: Case, constants: Sequence[list[tuple[str, Any]]], ceilings: Ceilings) -> Iterator[Result]:
    ours = next(iter(case.contenders()))
    for settings in itertools.product(*constants):
        named = dataclasses.replace(ours, name=", ".join(repr(value) for _, value in settings))
        jax.clear_caches()  # or the kernel of the last setting would run again
        with contextlib.ExitStack() as stack:
            for path, value in settings:
                stack.enter_context(mock.patch(f"apitensor.{path}", value))
            yield from measure(dataclasses.replace(case, contenders=[named].copy), ceilings)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", metavar="FAMILY")
    parser.add_argument("only", type=re.compile, metavar="REGEX", help="the cases whose name matches")
    parser.add_argument("constants", type=_settings, nargs="+", metavar="CONSTANT=VALUE,...")
    arguments = parser.parse_args()
    family = importlib.import_module(f"benchmarks.families.{arguments.family}")
    if not (cases := [case for case in family.cases() if arguments.only.search(case.name)]):
        parser.error(f"no case matches {arguments.only.pattern!r}")
    print(heading(jax.devices()[0].device_kind, ceilings := measure_ceilings()))
    for case in cases:
        print(table(case.name, list(_results(case, arguments.constants, ceilings))), flush=True)


if __name__ == "__main__":
    main()
