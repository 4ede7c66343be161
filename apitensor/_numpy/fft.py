"""NumPy's Fourier transforms: the standard's, which here take lists too, and those over two axes."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from apitensor._array.execution import named
from apitensor._numpy.wrapping import Data, taking_lists, variant
from apitensor._standard import fft as standard
from apitensor._standard.fft import Norm, along_axes, along_axis, fftfreq, rfftfreq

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

_P = ParamSpec("_P")


def _public(template: Callable[Concatenate[str, _P], Any], name: str, doc: str) -> Callable[_P, Any]:
    return taking_lists(variant(template, name, doc), module="apitensor.fft")


fft = _public(along_axis, "fft", "The discrete Fourier transform along `axis`, of `x` cut or padded to length `n`.")
ifft = _public(along_axis, "ifft", "The inverse of `fft`.")
rfft = _public(along_axis, "rfft", "`fft` of real input, without the negative frequencies.")
irfft = _public(along_axis, "irfft", "The inverse of `rfft`. `n` is the length of the result, by default even.")
hfft = _public(along_axis, "hfft", "`fft` of a Hermitian signal, from its first half. It is real, of length `n`.")
ihfft = _public(along_axis, "ihfft", "The inverse of `hfft`.")
fftn = _public(along_axes, "fftn", "`fft` along each of `axes`, with lengths `s`.")
ifftn = _public(along_axes, "ifftn", "The inverse of `fftn`.")
rfftn = _public(along_axes, "rfftn", "`fftn` of real input, without the negative frequencies of the last of `axes`.")
irfftn = _public(along_axes, "irfftn", "The inverse of `rfftn`. `s` gives the lengths of the result.")
fftshift = taking_lists(standard.fftshift, module="apitensor.fft")
ifftshift = taking_lists(standard.ifftshift, module="apitensor.fft")


def _over_two_axes(transform: Callable[..., Any]) -> Callable[..., Any]:
    def planar(
        a: Data, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm | None = None
    ) -> Any:
        return transform(a, s, axes, norm)

    return named(planar, f"{transform.__name__[:-1]}2", f"`{transform.__name__}`, by default over the last two axes.")


fft2, ifft2, rfft2, irfft2 = map(_over_two_axes, (fftn, ifftn, rfftn, irfftn))
