"""The tensor cores' instructions on a `Tile`: ``wgmma`` for Hopper, and ``ldmatrix`` with ``mma`` for the other GPUs.

Pallas has no ``mma`` for float32 (TF32), and no float32 ``wgmma`` whose left side is in registers. Its two operations
also keep their accumulators in different layouts. Here both leave a fragment, so one kernel serves every GPU.
Nor has it sparse matmuls whose metadata is in registers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import div_rem
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import braced, inline_ptx, per_thread
from apitensor.pallas.gpu.ptx.registers import FRAGMENT_ROWS, MMA_N, VECTOR_BYTES, WARP, thread_index
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Tile

BYTE_PAIRS = jnp.dtype(jnp.int16)  # stands for int8 operands, packed in twos along the summed axis

_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32", "int16": "s8"}
_STEP_BYTES = 32  # of the summed axis in one instruction
_GROUP_BYTES = 8 * SWIZZLE_BYTES
_DESCRIPTOR_HIGH = _GROUP_BYTES >> 4 | 1 << 30  # the bytes to the next 8 rows, and the swizzle
_WAIT = "wgmma.wait_group.sync.aligned 0;"


def paired_column(row: Any, dtype: Any) -> Any:
    """The column of a fragment that `matmul` multiplies by this row of a transposed tile.

    It is the same number, except in float32: TF32 takes a thread's two adjacent columns for k = 0 and k = 4.
    """
    return (row & -MMA_N) + (row & 3) * 2 + (row >> 2 & 1) if dtype == jnp.float32 else row


def acc_dtype(dtype: Any) -> jnp.dtype:
    return jnp.dtype(jnp.int32 if dtype == BYTE_PAIRS else jnp.float32)


def _offset(tile: Tile, row: int, column: int) -> int:
    """The bytes from the start of the tile to an element, before the swizzle."""
    row, column = (column, row) if tile.is_transposed else (row, column)
    strip, within = divmod(column * tile.dtype.itemsize, SWIZZLE_BYTES)
    return (strip * tile.tiles.rows + row) * SWIZZLE_BYTES + within


def _registers_of(registers: Sequence[str], shape: tuple[int, ...], top: int, left: int, width: int) -> Sequence[str]:
    """The registers of a fragment that hold 64 rows from ``top``, and ``width`` columns from ``left``."""
    per_8_columns = len(registers) * 4 // per_thread(shape)
    first = (top // FRAGMENT_ROWS * shape[1] + left) // MMA_N * per_8_columns
    return registers[first : first + width // MMA_N * per_8_columns]


def _a_operand(registers: Sequence[str], left: jax.Array, top: int, k: int) -> list[str]:
    """The registers of the left fragment that one instruction takes, in the order in which it takes them."""
    part = _registers_of(registers, left.shape, top, k, _STEP_BYTES // left.dtype.itemsize)
    return [part[i] for i in ((0, 2, 1, 3) if left.dtype == jnp.float32 else range(4))]


def _acc_type(kind: str) -> str:
    return "s32" if kind == "s8" else "f32"


def _moves(sums: Sequence[str], acc: Sequence[str]) -> Iterator[str]:
    return (f"mov.b32 {to}, {value};" for to, value in zip(sums, acc, strict=False))


def _descriptor(tile: Tile) -> jax.Array:
    """The low word of wgmma's matrix descriptor: the address, and the bytes to the next strip."""
    address = tile.tiles.memory.address(tile.position(0, 0))
    return (address >> 4 & 0x3FFF) + (tile.tiles.rows * SWIZZLE_BYTES >> 4 << 16)


def _describe(name: str, start: Sequence[str], offset: int) -> str:
    return f"add.u32 low, {start[0]}, {offset >> 4}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"


def wgmma(left: Any, right: Tile, acc: jax.Array | None, overlap: Callable[[], None] | None) -> jax.Array:
    """``acc + left @ right``. It calls ``overlap`` between the start of the matmul and the wait for it."""
    (rows, depth), columns, kind = left.shape, right.shape[1], _TYPES[right.dtype.name]
    step, in_smem = _STEP_BYTES // right.dtype.itemsize, isinstance(left, Tile)
    if kind == "tf32" and not in_smem:
        # TF32 ignores these bits, so this only copies. ptxas serialises a wgmma that reads an earlier one's registers.
        shape = Shape(left.shape, left.dtype)
        (left,) = inline_ptx(
            lambda to, x: f"and.b32 {to[0]}, {x[0]}, -8192;", [left], [shape], times=per_thread(left.shape), pure=True
        )
    transposes = [left.is_transposed] if in_smem else []
    flags = "".join(f", {flag:d}" for flag in [*transposes, not right.is_transposed])
    options = {"s8": "", "tf32": ", 1, 1"}.get(kind, f", 1, 1{flags}")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{step << (kind == 's8')}.{_acc_type(kind)}.{kind}.{kind}"

    def text(sums: list[str], lefts: list[str], rights: list[str], acc: Sequence[str] = ()) -> str:
        lines = [".reg .b32 low; .reg .b64 a, b;", *_moves(sums, acc), "wgmma.fence.sync.aligned;"]
        for top, k in itertools.product(range(0, rows, FRAGMENT_ROWS), range(0, depth, step)):
            lines.append(_describe("b", rights, _offset(right, k, 0)))
            if in_smem:
                lines.append(_describe("a", lefts, _offset(left, top, k)))
            factors = "a" if in_smem else braced(_a_operand(lefts, left, top, k))
            into = braced(_registers_of(sums, (rows, columns), top, 0, columns))
            lines.append(f"{instruction} {into}, {factors}, b, {bool(k or acc):d}{options};")
        return " ".join([*lines, "wgmma.commit_group.sync.aligned;", *[_WAIT] * (overlap is None)])

    operands = [_descriptor(left) if in_smem else left, _descriptor(right), *([] if acc is None else [acc])]
    result = Shape((rows, columns), acc_dtype(right.dtype))
    (sums,) = inline_ptx(text, operands, [result])
    if overlap is None:
        return sums
    overlap()
    return inline_ptx(lambda done, sums: " ".join([_WAIT, *_moves(done, sums)]), [sums], [result])[0]


def mma(left: Any, right: Tile, acc: jax.Array | None) -> jax.Array:
    """``acc + left @ right``. Each warp multiplies its own 16 of every 64 rows, so the result has wgmma's layout."""
    (rows, depth), columns, kind = left.shape, right.shape[1], _TYPES[right.dtype.name]
    step, vector = _STEP_BYTES // right.dtype.itemsize, VECTOR_BYTES // right.dtype.itemsize
    in_smem, acc_type = isinstance(left, Tile), _acc_type(kind)
    tops, by_element = range(0, rows, FRAGMENT_ROWS), kind == "tf32" and not right.is_transposed
    instruction = f"mma.sync.aligned.m16n8k{step << (kind == 's8')}.row.col.{acc_type}.{kind}.{kind}.{acc_type}"

    def at(tile: Tile, start: Sequence[str], row: int, column: int) -> tuple[str, str]:
        whole, within = divmod(_offset(tile, row, column), SWIZZLE_BYTES)
        return f"xor.b32 at, {start[0]}, {within};", f"[at+{whole * SWIZZLE_BYTES}]"

    def load_matrices(names: Sequence[str], swizzle: str, address: str, option: str = "") -> str:
        return f"{swizzle} ldmatrix.sync.aligned.m8n8.x4{option}.shared.b16 {braced(names)}, {address};"

    def load_right(even: Sequence[str], odd: Sequence[str], k: int, first: int) -> Iterator[str]:
        """Load 16 columns of ``right`` into the registers b0 to b3."""
        if not by_element:
            option = "" if right.is_transposed else ".trans"
            yield load_matrices(["b0", "b1", "b2", "b3"], *at(right, even, k, first), option)
        for i in range(4 * by_element):
            yield "{} ld.shared.b32 b{i}, {};".format(*at(right, odd if i % 2 else even, k, first + i // 2 * 8), i=i)

    def text(sums: list[str], lefts: list[str], even: list[str], odd: list[str], acc: Sequence[str] = ()) -> str:
        lines = [f".reg .b32 at, a<{4 * len(tops)}>, b<4>;", *_moves(sums, acc or ["0"] * len(sums))]
        for k in range(0, depth, step):
            if in_smem:
                factors: Any = [[f"a{4 * piece + i}" for i in range(4)] for piece in range(len(tops))]
                lines += (load_matrices(a, *at(left, lefts, top, k)) for a, top in zip(factors, tops, strict=True))
            else:
                factors = [_a_operand(lefts, left, top, k) for top in tops]
            for first in range(0, columns, 16):
                lines += load_right(even, odd, k, first)
                for (a, top), half in itertools.product(zip(factors, tops, strict=True), (0, 1)):
                    into = braced(_registers_of(sums, (rows, columns), top, first + 8 * half, 8))
                    lines.append(f"{instruction} {into}, {braced(a)}, {{b{2 * half}, b{2 * half + 1}}}, {into};")
        return " ".join(lines)

    warp, lane = div_rem(thread_index(), WARP)
    if by_element:  # A thread's two adjacent columns stand for k = 0 and k = 4, so `right` is read to match.
        places = [(2 * (lane & 3) + odd, lane >> 2) for odd in (0, 1)]
    elif right.is_transposed:  # For ldmatrix, each lane points to a row of one of four 8 × 8 matrices.
        places = [((lane >> 3 & 1) * vector, (lane >> 4) * 8 + (lane & 7))] * 2
    else:
        places = [(lane & 15, (lane >> 4) * vector)] * 2
    starts = [right.tiles.memory.address(right.position(*place)) for place in places]
    first = left.tiles.memory.address(left.position(warp * 16 + (lane & 15), (lane >> 4) * vector)) if in_smem else left
    operands = [first, *starts, *([] if acc is None else [acc])]
    return inline_ptx(text, operands, [Shape((rows, columns), acc_dtype(right.dtype))])[0]


def sum_of_chosen(words: jax.Array, right: Tile, acc: jax.Array | None) -> jax.Array:
    """``acc`` plus a matmul in which each bit of the left side chooses one of the two bytes of an element of ``right``.

    It is a sparse matmul of ones, with the bits as its metadata. ``words`` has a step for each 64 rows of ``right``,
    which is transposed. Of the four lanes that share two rows of the result, the even ones hold words of the upper row.
    The rows of ``right`` are in the order (step, even or odd bit, first or second pair of lanes, pair of bits).
    """
    columns, on_hopper = right.shape[1], current_gpu().is_hopper
    if interpreting():
        bits = (words >> lax.broadcasted_iota(jnp.int32, (1, 1, 32), 2) & 1).reshape(-1, 4, 8, 2, 2, 16, 2)
        bits = bits.transpose(1, 4, 2, 0, 6, 3, 5).reshape(FRAGMENT_ROWS, -1)
        pairs = lax.bitcast_convert_type(right.T.read(), jnp.int8).astype(jnp.int32)
        return (0 if acc is None else acc) + (1 - bits) @ pairs[..., 0].T + bits @ pairs[..., 1].T

    def text(sums: list[str], words: list[str], start: list[str], acc: Sequence[str] = ()) -> str:
        lines = [f".reg .b32 low, a<4>, b<4>, chosen<{2 * len(words)}>; .reg .b64 b;"]
        # The top bits of an address are 0. Given constants, ptxas would set the four registers anew for each matmul.
        lines += (f"shr.u32 a{i}, {start[0]}, {31 - i}; add.u32 a{i}, a{i}, 0x01010101;" for i in range(4))
        lines += _moves(sums, acc or ["0"] * len(sums) * (not on_hopper))
        for step in range(2 * len(words)):
            # Of every four bytes, the metadata names the first or the second, and then the third or the fourth.
            lines.append(f"shr.u32 low, {words[step // 2]}, {step % 2};")
            lines.append(f"lop3.b32 chosen{step}, low, 0x55555555, 0x88888888, 0xEA;")  # (a & b) | c
        offsets, ones = [_offset(right, 32 * step, 0) for step in range(2 * len(words))], "{a0, a1, a2, a3}"
        if on_hopper:
            lines.append("wgmma.fence.sync.aligned;")
            for step, offset in enumerate(offsets):
                instruction = f"wgmma.mma_async.sp.sync.aligned.m64n{columns}k64.s32.s8.s8 {braced(sums)}, {ones}, b"
                lines += _describe("b", start, offset), f"{instruction}, chosen{step}, 0, {bool(step or acc):d};"
            return " ".join([*lines, "wgmma.commit_group.sync.aligned;", _WAIT])
        instruction = "mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32"
        for (step, offset), first in itertools.product(enumerate(offsets), range(0, columns, MMA_N)):
            (whole, within), into = divmod(offset, SWIZZLE_BYTES), braced(sums[first // 2 : first // 2 + 4])
            lines.append(f"xor.b32 low, {start[0]}, {within}; ldmatrix.sync.aligned.m8n8.x4.shared.b16")
            lines.append(f"{{b0, b1, b2, b3}}, [low+{(whole + first) * SWIZZLE_BYTES}];")
            lines.append(f"{instruction} {into}, {ones}, {{b0, b1, b2, b3}}, {into}, chosen{step}, 0;")
        return " ".join(lines)

    lane = thread_index() & (WARP - 1)  # For ldmatrix, each points to a row of one of four 8 × 8 matrices.
    start = _descriptor(right) if on_hopper else right.tiles.memory.address(right.position(lane & -8, lane & 7))
    operands = [words, start, *([] if acc is None else [acc])]
    return inline_ptx(text, operands, [Shape((FRAGMENT_ROWS, columns), jnp.int32)])[0]
