"""The figures as text."""

import jax

from benchmarks.measuring.harness import Ceilings, Result

_COLUMNS = ("µs", "host µs", "rate", "ceiling", "temp MB", "compile s", "error", "vs ours")


def heading(device: str, ceilings: Ceilings) -> str:
    rates = f"{_rate(ceilings.bytes_per_second, False)} and {_rate(ceilings.flops_per_second, True)}"
    return f"{device}, JAX {jax.__version__}; ceilings {rates}\n{_line('', _COLUMNS)}"


def table(title: str, results: list[Result]) -> str:
    lines = [title]
    for result in results:
        cells = (
            f"{result.seconds * 1e6:.1f}",
            f"{result.host_seconds * 1e6:.0f}",
            _rate(result.rate, result.in_flops) if result.rate else "",
            f"{result.share_of_ceiling:.0%}" if result.rate else "",
            "" if result.temporary_bytes is None else f"{result.temporary_bytes / 1e6:.1f}",
            "" if result.compile_seconds is None else f"{result.compile_seconds:.1f}",
            f"{result.error:.0e}" if result.right else f"WRONG {result.error:.0e}",
            f"{result.seconds / results[0].seconds:.2f}×",
        )
        lines.append(_line(f"  {result.contender}", cells))
    return "\n".join(lines)


def _rate(per_second: float, in_flops: bool) -> str:
    return f"{per_second / 1e12:.3g} TFLOP/s" if in_flops else f"{per_second / 1e9:.4g} GB/s"


def _line(label: str, cells: tuple[str, ...]) -> str:
    return f"{label:<27}" + "".join(f"{cell:>{13 if i == 2 else 10}}" for i, cell in enumerate(cells))
