"""The text files of a folder, cut into passages."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_MOST_TOKENS, _MOST_CHARACTERS = 179, 1000  # With its marker, ColBERTv2 was trained on 180 tokens.
_BREAKS = "\n\n", ". ", "\n", " "  # where a passage may end, the best first
_FIRST_READ = 8192  # characters, in which nearly any binary file gives itself away


class Passage(NamedTuple):
    """Its id says all of this, so an index needs no other record of what it holds."""

    file: str  # from the folder on
    digest: str  # of the file's text
    start: int
    end: int

    @property
    def id(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_id(cls, id: str) -> "Passage":
        return cls(*json.loads(id))


def read(path: Path) -> tuple[str, str]:
    """The text and its digest. A file that is not UTF-8 text raises `UnicodeError`."""
    with path.open(encoding="utf-8-sig") as stream:
        if "\0" in (text := stream.read(_FIRST_READ)):
            raise UnicodeError
        text = (text + stream.read()).rstrip()
    return text, hashlib.sha256(text.encode()).hexdigest()[:16]


def text_files(folder: Path, skip: Callable[[str, str], None]) -> Iterator[tuple[str, str, int]]:
    """The name, the digest and the length of each, hidden ones aside. ``skip`` is told of any other file, and why."""

    def unreadable(error: OSError) -> None:
        skip(os.path.relpath(error.filename or folder, folder), str(error.strerror))

    for parent, folders, files in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            name = path.relative_to(folder).as_posix()
            try:
                if path.is_file():
                    text, digest = read(path)
                    yield name, digest, len(text)
            except UnicodeError:
                skip(name, "not UTF-8 text")
            except OSError as error:
                unreadable(error)


def cut(text: str, start: int, tokenizer: Any) -> Iterator[tuple[int, int, list[int]]]:
    """The start, the end and the tokens of each passage from ``start`` on. No token is left out."""
    while start < len(text):
        end = _break_before(text, start, start + _MOST_CHARACTERS)
        while len(tokens := tokenizer.encode(text[start:end]).ids) > _MOST_TOKENS:
            end = _break_before(text, start, start + (end - start) * _MOST_TOKENS // len(tokens))
        if len(tokens) > 2:  # [CLS] and [SEP]
            yield start, end, tokens
        start = end


def _break_before(text: str, start: int, limit: int) -> int:
    earliest = start + (limit - start) // 3
    ends = (at + len(mark) for mark in _BREAKS if (at := text.rfind(mark, earliest, limit)) >= 0)
    return len(text) if limit >= len(text) else next(ends, limit)
