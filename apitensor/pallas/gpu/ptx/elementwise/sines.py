"""A fast float32 sine and cosine, good to a relative 1e-6 for every argument.

Pallas offers libdevice's, which is slow, and the hardware's, which loses digits as the argument grows.

Both functions are ``±sin(rest)``, where range reduction leaves a rest within a quarter turn of 0. That takes long for
a huge argument, so the PTX tests for one with a single branch for every few elements.
"""

import math
import struct

PHASES = {"sin": 0.0, "cos": 0.5}  # in half turns

_LARGEST_USUAL = 2.0**15
# Their sum is π to 70 bits. All are positive, which keeps the sign of a zero.
_PI_PARTS = tuple(map(float.fromhex, ("0x1.921fb4p1", "0x1.4442dp-23", "0x1.846988p-47")))
# The first 203 bits of 1 / 2π, in parts of 29, so that each one's product with a float32 is exact in float64.
_TURNS_PER_RADIAN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC
_TURN_PARTS = tuple(math.ldexp((_TURNS_PER_RADIAN >> low) % 2**29, low - 203) for low in range(174, -1, -29))
# A minimax fit of sin(x) / x in x², highest power first. It is nudged so that the peak rounds to exactly 1.
_SINE = (2.60548e-06, -0.00019809474, 0.008333055, -0.16666658, 1.0)
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.


def _f32(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex()


def _f64(value: float) -> str:
    return "0d" + struct.pack(">d", value).hex()


def _reduce_usual(i: int, phase: float) -> list[str]:
    """Cody and Waite's range reduction. It sets the rest and the count of half turns."""
    unround = f"sub.rn.f32 t, count{i}, {_f32(_ROUNDER)}"
    if phase:
        counting = [
            f"fma.rn.f32 t, x{i}, {_f32(1 / math.pi)}, {_f32(phase)}",
            f"add.rn.f32 count{i}, t, {_f32(_ROUNDER)}",
            unround,
            f"sub.rn.f32 t, t, {_f32(phase)}",
        ]
    else:
        counting = [f"fma.rn.f32 count{i}, x{i}, {_f32(1 / math.pi)}, {_f32(_ROUNDER)}", unround]
    return [
        *counting,
        f"mov.b32 rest{i}, x{i}",
        *(f"fma.rn.f32 rest{i}, t, {_f32(-part)}, rest{i}" for part in _PI_PARTS),
    ]


def _reduce_huge(i: int, phase: float) -> list[str]:
    """Redo the reduction for a huge argument, in float64: add up the fractions of a turn from each part of 1 / 2π."""
    # A branch for each element keeps ptxas from interleaving them, which would take twice the registers.
    lines = [f"setp.gt.f32 huge, size{i}, {_f32(_LARGEST_USUAL)}", f"@!huge bra usual{i}"]
    lines += [f"cvt.f64.f32 wide, x{i}", f"mov.f64 halves, {_f64(phase)}"]
    for part in _TURN_PARTS:
        lines += [f"mul.rn.f64 turns, wide, {_f64(part)}", "cvt.rni.f64.f64 whole, turns"]
        lines += ["sub.rn.f64 turns, turns, whole", f"fma.rn.f64 halves, turns, {_f64(2)}, halves"]
    lines += ["cvt.rni.f64.f64 whole, halves", "sub.rn.f64 halves, halves, whole"]
    lines += [f"mul.rn.f64 halves, halves, {_f64(math.pi)}", f"cvt.rn.f32.f64 rest{i}, halves"]
    return [*lines, f"cvt.rni.s32.f64 count{i}, whole", f"usual{i}: mov.b32 t, t"]


def _sine_of_rest(i: int) -> list[str]:
    return [
        f"mad.lo.u32 rest{i}, count{i}, 0x80000000, rest{i}",  # An odd count flips the sign.
        f"mul.rn.f32 square, rest{i}, rest{i}",
        f"mov.f32 t, {_f32(_SINE[0])}",
        *(f"fma.rn.f32 t, t, square, {_f32(coefficient)}" for coefficient in _SINE[1:]),
        f"mul.rn.f32 ${i}, t, rest{i}",
    ]


def sines(count: int, phase: float) -> str:
    """PTX for ``sin(x + phase * π)``, with one of `PHASES`. It has ``count`` results, then as many operands."""
    each = range(count)
    lines = [f".reg .b32 t, square, {', '.join(f'{name}<{count}>' for name in ('x', 'size', 'count', 'rest'))}"]
    lines += [".reg .f64 wide, turns, whole, halves", ".reg .pred huge"]
    for i in each:
        lines += [f"mov.b32 x{i}, ${count + i}", f"abs.f32 size{i}, x{i}", *_reduce_usual(i, phase)]
    lines += ["mov.b32 t, size0", *(f"max.f32 t, t, size{i}" for i in each[1:])]
    lines += [f"setp.gt.f32 huge, t, {_f32(_LARGEST_USUAL)}", "@!huge bra reduced"]
    lines += [line for i in each for line in _reduce_huge(i, phase)]
    ending = [line for i in each for line in _sine_of_rest(i)]
    return f"{{ {'; '.join(lines)}; reduced: {'; '.join(ending)}; }}"
