"""The standard's Fourier transform extension, with NumPy's further names."""

from apitensor._numpy.fft import *  # noqa: F403
from apitensor._numpy.fft import __all__ as __all__
