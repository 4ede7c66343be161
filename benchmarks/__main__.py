"""Time apitensor beside every peer that is installed, with results checked against float64."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

# PyTorch shares the GPU, so JAX must not claim most of it at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import families
from benchmarks.measuring import report
from benchmarks.measuring.harness import measure, measure_ceilings
from benchmarks.page import OURS


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(families.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument(
        "--portable", action="store_true", help="run the kernels in their form for other GPUs than Hopper"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.families if name not in known]:
        parser.error(f"there is no family {unknown[0]!r}; choose from {', '.join(known)}")

    with contextlib.ExitStack() as stack:
        if arguments.portable:
            from apitensor.pallas.gpu.devices import pretend

            stack.enter_context(pretend((8, 0)))
        rows = _run(arguments.families or known, arguments)
    if not rows:
        parser.error(f"no case matches {arguments.only.pattern!r}")
    return 0 if all(row["right"] for row in rows if row["contender"].startswith(OURS)) else 1


def _run(names: list[str], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    ceilings = measure_ceilings()
    device, rows = jax.devices()[0].device_kind, []
    record = {"device": device, "jax": jax.__version__, "ceilings": dataclasses.asdict(ceilings), "rows": rows}
    print(report.heading(device, ceilings), flush=True)
    for family in names:
        for case in importlib.import_module(f"benchmarks.families.{family}").cases():
            if not arguments.only.search(case.name):
                continue
            results = measure(case, ceilings)
            print(report.table(f"{family}: {case.name}", results), flush=True)
            rows += [{"family": family, "case": case.name, **dataclasses.asdict(result)} for result in results]
            if arguments.json:
                arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    return rows


if __name__ == "__main__":
    sys.exit(main())
