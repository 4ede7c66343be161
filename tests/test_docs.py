"""Every example in the manual and in the docstrings runs, and prints what it shows."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import apitensor
from tests.support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if ">>>" in page.read_text("utf-8")
]
OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def modules_with_examples():
    names = (module.name for module in pkgutil.walk_packages(apitensor.__path__, "apitensor."))
    sources = {name: ROOT / f"{name.replace('.', '/')}.py" for name in names}
    return [name for name, source in sources.items() if source.exists() and ">>>" in source.read_text("utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_a_fresh_process(page, tmp_path):
    """There a page finds only what it has imported and set up itself."""
    (tmp_path / page.name).write_text(re.sub(r"^```.*$", "", page.read_text("utf-8"), flags=re.MULTILINE), "utf-8")
    options = ["-o", "ELLIPSIS", "-o", "NORMALIZE_WHITESPACE"]
    run_python("-X", "utf8", "-m", "doctest", *options, page.name, cwd=tmp_path)


@pytest.mark.parametrize("name", modules_with_examples())
def test_the_examples_of_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"jax": jax, "jnp": jnp, "xp": apitensor}
    results = doctest.testmod(importlib.import_module(name), extraglobs=usual, optionflags=OPTIONS)
    assert results.attempted
    assert not results.failed
