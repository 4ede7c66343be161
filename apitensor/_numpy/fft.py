"""NumPy's Fourier transforms: the standard's, which here take lists too, and those over two axes."""

from collections.abc import Callable, Sequence
from typing import Any

from apitensor._array.execution import named
from apitensor._numpy.wrapping import Data, taking_lists
from apitensor._standard import fft as standard
from apitensor._standard.fft import Norm, fftfreq, rfftfreq

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

fft = taking_lists(standard.fft, module="apitensor.fft")
ifft = taking_lists(standard.ifft, module="apitensor.fft")
rfft = taking_lists(standard.rfft, module="apitensor.fft")
irfft = taking_lists(standard.irfft, module="apitensor.fft")
hfft = taking_lists(standard.hfft, module="apitensor.fft")
ihfft = taking_lists(standard.ihfft, module="apitensor.fft")
fftn = taking_lists(standard.fftn, module="apitensor.fft")
ifftn = taking_lists(standard.ifftn, module="apitensor.fft")
rfftn = taking_lists(standard.rfftn, module="apitensor.fft")
irfftn = taking_lists(standard.irfftn, module="apitensor.fft")
fftshift = taking_lists(standard.fftshift, module="apitensor.fft")
ifftshift = taking_lists(standard.ifftshift, module="apitensor.fft")


def _over_two_axes(transform: Callable[..., Any]) -> Callable[..., Any]:
    def planar(
        a: Data, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm | None = None
    ) -> Any:
        return transform(a, s, axes, norm)

    return named(planar, f"{transform.__name__[:-1]}2", f"`{transform.__name__}`, by default over the last two axes.")


fft2, ifft2, rfft2, irfft2 = map(_over_two_axes, (fftn, ifftn, rfftn, irfftn))
