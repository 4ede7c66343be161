"""The standard's linear algebra extension, with NumPy's further names."""

from apitensor._numpy.linalg import *  # noqa: F403
from apitensor._numpy.linalg import __all__ as __all__
