import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    """Imports a module of examples/, which finds the others as a script there does."""
    for package in ("huggingface_hub", "tokenizers"):
        pytest.importorskip(package, reason=f"needs {package}, from the `examples` extra")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module
