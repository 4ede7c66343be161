"""Elementwise operations on windows of arrays, in place and with no copy of the windows."""

from apitensor._array.indexing.keys import span
from apitensor.slices._operations import add, apply, copy, fill, multiply
from apitensor.slices._window import Window, view

__all__ = ["Window", "add", "apply", "copy", "fill", "multiply", "span", "view"]
