"""Imports run down the table in docs/kernels.md, those inside functions too."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "apitensor"
TABLE = (ROOT / "docs" / "kernels.md").read_text("utf-8").split("## Where things are")[1].split("##")[0]
ROWS = [re.findall(r"`([\w/]+?)(?:/|\.py)`", line.split("|")[1]) for line in TABLE.splitlines() if line[:3] == "| `"]
DEPTHS = {tuple(folder.split("/")): depth for depth, row in enumerate(ROWS) for folder in row}
NAMESPACES = {"__init__", "fft", "linalg"}  # They only gather names from below.
UPWARD = {("slices/_xla.py", "apitensor.nn._fused.evaluate")}  # the one that the table names


def imports():
    """Each file of the package, with each name that it imports from the package."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
                yield from ((path.relative_to(PACKAGE), name) for name in names if name.startswith("apitensor"))


def layer(parts):
    return next((tuple(parts[:length]) for length in (2, 1) if tuple(parts[:length]) in DEPTHS), None)


def test_every_import_goes_to_a_lower_layer():
    wrong = set()
    for path, name in imports():
        parts = path.with_suffix("").parts
        if parts[0] not in {*NAMESPACES, "demo"}:
            own, other = layer(parts), layer(name.split(".")[1:])
            assert own, f"{path} is in no layer of the table"
            # `_saving/` stands beside `_printing/`, and so on: neither may import the other.
            if own != other and DEPTHS.get(other, -1) <= DEPTHS[own]:
                wrong.add((path.as_posix(), name))
    assert wrong == UPWARD


def test_no_type_comes_from_the_kernels():
    outside = [(path, name) for path, name in imports() if path.parts[0] != "pallas" and ".pallas." in name]
    assert outside
    assert [(path, name) for path, name in outside if name.rsplit(".")[-1][0].isupper()] == []
