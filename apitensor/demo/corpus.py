"""(docstring, function body) pairs from Python source files.

A query is the first paragraph of a docstring, cut at 24 words. A body is cut at 128, and loses its docstrings, its
comments and its ``def`` line. Tests, installed packages, repeats and pairs with a side of under 3 words are left out. A
top-level module is held out if the CRC-32 of its name is a multiple of 5.
"""

import ast
import os
import re
import tokenize
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Words = tuple[str, ...]

FEWEST_WORDS = 3
LONGEST_QUERY = 24
LONGEST_BODY = 128
_HOLD_OUT_ONE_IN = 5
# idlelib is an application that many installations leave out, and it would be two fifths of the held-out pairs.
_SKIPPED_DIRECTORIES = {"test", "tests", "site-packages", "dist-packages", "idlelib"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


class Pair(NamedTuple):
    """One function. Its name often restates the docstring, so the ``def`` line is no part of the body."""

    module: str  # the top-level module or package
    name: str
    query: Words  # the docstring's first paragraph
    body: Words


def words_of(text: str) -> Words:
    """Lower-case words, with identifiers taken apart.

    >>> words_of("self.readHTTPHeader(max_size=10)")
    ('self', 'read', 'http', 'header', 'max', 'size', '10')
    """
    return tuple(word.lower() for word in _WORD.findall(text))


def read_pairs(root: Path) -> list[Pair]:
    """The documented functions under ``root``. No two share a query or a body, so each query has one right answer."""
    pairs: list[Pair] = []
    queries: set[Words] = set()
    bodies: set[Words] = set()
    for path in _source_files(root):
        for pair in _pairs_in(path, module=path.relative_to(root).parts[0].removesuffix(".py")):
            if pair.query not in queries and pair.body not in bodies:
                pairs.append(pair)
                queries.add(pair.query)
                bodies.add(pair.body)
    return pairs


def split_by_module(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The training pairs and the held-out ones. A module's name alone decides its side, in every process."""
    held_out = {pair.module for pair in pairs if zlib.crc32(pair.module.encode()) % _HOLD_OUT_ONE_IN == 0}
    return [pair for pair in pairs if pair.module not in held_out], [pair for pair in pairs if pair.module in held_out]


def _source_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, files in os.walk(root):
        subdirectories[:] = sorted(set(subdirectories) - _SKIPPED_DIRECTORIES)
        yield from (Path(directory, name) for name in sorted(files) if name.endswith(".py"))


def _statements(tree: ast.Module) -> list[ast.AST]:
    """What `ast.walk` gives, less the expressions, which are most of a tree and hold no definition."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:  # The list grows as it is read.
        for block in ("body", "handlers", "orelse", "finalbody", "cases"):
            nodes += getattr(node, block, ())
    return nodes


def _pairs_in(path: Path, module: str) -> Iterator[Pair]:
    try:
        with tokenize.open(path) as source, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):  # unreadable, not Python, or not in the encoding that it declares
        return
    # Every docstring goes before any body is read: a nested one is also part of the function around it.
    documented = []
    for node in _statements(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and (
            text := ast.get_docstring(node)
        ):
            del node.body[0]
            if not isinstance(node, ast.ClassDef):
                documented.append((node, text))
    for function, text in documented:
        query = words_of(re.split(r"\n\s*\n", text)[0])
        body = words_of("\n".join(map(ast.unparse, function.body)))  # which also drops the comments
        if min(len(query), len(body)) >= FEWEST_WORDS:
            yield Pair(module, function.name, query[:LONGEST_QUERY], body[:LONGEST_BODY])
