"""Programs as people write them for NumPy. They run unchanged on apitensor, CuPy and PyTorch."""

from collections.abc import Callable
from typing import Any


def diffusion(u: Any, v: Any) -> None:
    """Two Jacobi sweeps, there and back."""
    for source, target in ((u, v), (v, u)):
        target[1:-1, 1:-1] = 0.25 * (source[:-2, 1:-1] + source[2:, 1:-1] + source[1:-1, :-2] + source[1:-1, 2:])


def wave(height: Any, speed: Any) -> None:
    """A leapfrog step in three dimensions."""
    inner, less, more = slice(1, -1), slice(None, -2), slice(2, None)
    neighbours = height[less, inner, inner] + height[more, inner, inner] + height[inner, less, inner]
    neighbours = neighbours + height[inner, more, inner] + height[inner, inner, less] + height[inner, inner, more]
    speed[inner, inner, inner] += 0.1 * (neighbours - 6 * height[inner, inner, inner])
    height[inner, inner, inner] += speed[inner, inner, inner]


def shallow_water(h: Any, u: Any, v: Any) -> None:
    """A step of the linear equations on a staggered grid with walls."""
    u[:, 1:] -= 0.1 * (h[:, 1:] - h[:, :-1])
    v[1:] -= 0.1 * (h[1:] - h[:-1])
    u[:, 0] = 0
    v[0] = 0
    h[:-1, :-1] -= 0.1 * (u[:-1, 1:] - u[:-1, :-1] + v[1:, :-1] - v[:-1, :-1])


def lu(a: Any) -> None:
    """Gaussian elimination without pivoting."""
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]


# The shape of each program's float32 arrays, and the passes over one of them that a step must make.
STENCILS: dict[Callable[..., None], tuple[tuple[int, ...], int]] = {
    diffusion: ((8192, 8192), 4),
    wave: ((400, 400, 400), 6),
    shallow_water: ((8192, 8192), 9),
}
