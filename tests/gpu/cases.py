"""Calls that between them launch every kernel, in its main variants.

They are lowered for their fingerprints, compiled for GPUs that are not here, and on a GPU compared with the XLA path.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, optim, ragged, slices
from apitensor.ragged import Ragged


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    draw: Callable  # (rng, shape) -> NumPy values


def eighths(*shape, dtype):
    """Their products are exact, so both paths meet the same ties."""
    return Argument(shape, dtype, lambda rng, shape: rng.integers(-8, 9, shape) / 8)


def integers(*shape, below, dtype="int32"):
    return Argument(shape, dtype, lambda rng, shape: rng.integers(0, below, shape))


def offsets(count, rows):
    """Of sequences of random lengths that leave some rows spare."""
    return Argument((count + 1,), "int32", lambda rng, _: np.r_[0, np.sort(rng.integers(0, rows, count))])


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    name: str
    function: Callable
    arguments: Sequence[Argument]
    tolerance: float = 1e-2  # of each result's norm

    @property
    def shapes(self):
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.arguments]

    def drawn(self):
        rng = np.random.default_rng(0)
        return [jnp.asarray(np.asarray(x.draw(rng, x.shape)).astype(jnp.dtype(x.dtype))) for x in self.arguments]

    def results_of(self, program):
        with self.on("auto"):
            return [np.asarray(x).astype(np.float64) for x in jax.tree.leaves(program(*self.drawn()))]

    @contextlib.contextmanager
    def on(self, implementation):
        with xp.implementation(implementation), jax.enable_x64(any(x.dtype.endswith("64") for x in self.arguments)):
            yield


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def with_gradients(function, *moving):
    """The results, and the gradients of a sum that weighs their elements unequally."""

    def weighed(*arguments):
        results = function(*arguments)
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum(jnp.sum(x.ravel().astype("float32") * (jnp.arange(x.size) % 5 - 1.5)) for x in floats), results

    return jax.grad(weighed, moving, has_aux=True)


def _attention(dtype, heads, key_heads, width, sequences, masks_keys=False, **options):
    def run(fused, is_allowed, bounds):
        parts = jnp.split(fused, [heads * width, (heads + key_heads) * width], axis=1)
        q, k, v = (Ragged(x.reshape(len(x), -1, width), bounds) for x in parts)
        return ragged.attention(q, k, v, key_mask=is_allowed if masks_keys else None, **options).values

    arrays = eighths(2001, (heads + 2 * key_heads) * width, dtype=dtype), integers(2001, below=3, dtype="bool")
    return Case("attention", f"attention-{dtype}-{width}", with_gradients(run, 0), [*arrays, offsets(sequences, 2001)])


def _match(dtype, width, pairs, precision=None):
    def run(x, w, y, x_offsets, y_offsets):
        x, y = Ragged(x, x_offsets), Ragged(y, y_offsets)
        matches = ragged.match_matrix(x, w / 8, y, size=4_000_001, precision=precision)
        pooled = ragged.topk_mean(matches, (1, 3)), ragged.match_topk(x, w / 8, y, (16,), precision=precision)
        fixed = jax.lax.stop_gradient((x, w / 8, y))  # which takes the kernel that keeps no winners
        return matches.values, *(x.values for x in (*pooled, ragged.match_topk(*fixed, (1, 5), precision=precision)))

    arrays = eighths(2000, width, dtype=dtype), eighths(width, 3, width, dtype=dtype), eighths(3000, width, dtype=dtype)
    # x's gradient is cuBLAS's, which cannot be compiled without that library.
    function = with_gradients(run, 1, 2)
    return Case(
        "match", f"match-{dtype}-{width}", function, [*arrays, offsets(pairs, 2000), offsets(pairs, 3000)], 0.03
    )


def _many_pairs():
    def run(x, w, y, x_offsets, y_offsets):
        return ragged.match_matrix(Ragged(x, x_offsets), w, Ragged(y, y_offsets), size=400_000).values

    arrays = [eighths(*shape, dtype="bfloat16") for shape in [(60_000, 16), (16, 1, 16), (60_000, 16)]]
    return Case("match", "match-many-pairs", run, [*arrays, *[offsets(20_000, 60_000)] * 2])


def _maxsim(dtype, width, precision=None):
    def run(x, y, x_offsets, y_offsets):
        x, y = Ragged(x, x_offsets), Ragged(y, y_offsets)
        paired = Ragged(y.values, y_offsets[: len(x) + 1])
        scores = ragged.maxsim(x, y, empty=0, precision=precision)
        return scores, ragged.maxsim(x, paired, paired=True, empty=0, precision=precision)

    arrays = eighths(700, width, dtype=dtype), eighths(9000, width, dtype=dtype), offsets(20, 700), offsets(90, 9000)
    return Case("maxsim", f"maxsim-{dtype}-{width}", with_gradients(run, 0, 1), arrays)


def _large_maxsim(dtype, tokens, width, bits=None, count=300):
    def run(x, y, x_offsets, y_offsets):
        documents = ragged.quantize(Ragged(y, y_offsets), bits=bits) if bits else Ragged(y, y_offsets)
        return ragged.maxsim(Ragged(x, x_offsets), documents, empty=0)

    arrays = eighths(tokens, width, dtype=dtype), eighths(50_001, width, dtype=dtype)
    arrays += offsets(20, tokens), offsets(count, 50_001)
    gradients = with_gradients(run, *((0,) if bits else (0, 1)))
    return Case("maxsim", f"maxsim-large-{dtype}-{width}", lambda *x: (run(*x), gradients(*x)), arrays)


def _search(dtype, stored, width, precision=None):
    def sides(x, y, x_offsets, y_offsets):
        documents = Ragged(y, y_offsets)
        return Ragged(x, x_offsets), documents if stored == "bfloat16" else ragged.quantize(documents, bits=stored)

    def scores(*operands):
        return ragged.maxsim(*sides(*operands[:4]), candidates=operands[4], empty=0, precision=precision)

    def run(*operands):
        best, _ = ragged.maxsim_topk(*sides(*operands[:4]), 10, precision=precision)
        return with_gradients(scores, *((0, 1) if stored == "bfloat16" else (0,)))(*operands), best

    arrays = eighths(300, width, dtype=dtype), eighths(9000, width, dtype="bfloat16"), offsets(9, 300)
    arrays += offsets(900, 9000), integers(9, 50, below=900)
    # A kernel rounds the queries before they meet codes, so of two rows that all but tie another may win.
    return Case("search", f"search-{dtype}-{stored}", run, arrays, 0.03)


def _segments(dtype, width, count):
    def run(values, flags, bounds, ids):
        r = Ragged(values, bounds)
        taken = r.take(ids, capacity=100_000)
        floats = r.sum(), r.mean(), r.max(empty=0), r.min(empty=0), r.softmax().values, r.log_softmax().values
        edited = r.filter(flags[:, 0]).values, ragged.concat([r[:, 1:3], r], axis=1).values
        return *floats, taken.values, *edited, Ragged(flags, bounds).sum(), r.segment_ids, r.positions

    arrays = eighths(20_000, width, dtype=dtype), integers(20_000, 1, below=2, dtype="bool"), offsets(count, 20_000)
    arrays += (integers(count // 2, below=count),)
    return Case("segments", f"segments-{dtype}-{width}", with_gradients(run, 0), arrays)


def _slices(dtype):
    def run(a, c, i):
        out, moved = slices.view(c)[slices.span(i, 300), 3:2003], slices.view(a)[i, slices.span(i, 2000)]
        c = slices.apply(lambda *x: jnp.maximum(x[0] * x[1], x[2]), out, moved, slices.view(a)[:300, :1], out=out)
        stencil = (slices.view(a)[row : row + 509, row : row + 2047] for row in range(3))
        d = slices.apply(lambda *x: jnp.maximum(x[0] * x[1], x[2]), *stencil, out=slices.view(c)[1:-1, 1:-1])
        return d, slices.fill(slices.view(c)[1:, 5:9], True), slices.copy(moved), slices.copy(slices.view(a)[:, ::-2])

    arrays = [integers(511, 2049, below=2 if dtype == "bool" else 12, dtype=dtype)] * 2
    return Case("slices", f"slices-{dtype}", run, [*arrays, integers(below=40)], 0)


def _nn(dtype, rows, width):
    def run(gates, c, bias):
        h, c = nn.lstm_gates(gates, c, bias=bias)
        c = nn.fuse(lambda x, a, b: a * jnp.sin(x) + jax.lax.erf(b))(c, h[:, :1], bias[0])
        return nn.mse(nn.gelu(c, bias=bias[:width]), nn.softplus(h)), nn.swiglu(gates)

    arrays = eighths(rows, 4 * width, dtype=dtype), eighths(rows, width, dtype=dtype), eighths(4 * width, dtype=dtype)
    return Case("nn", f"nn-{dtype}", with_gradients(run, 0, 1, 2), arrays)


def _norms(dtype, rows, width, classes):
    def run(x, scale, logits, labels):
        normed, total = nn.layer_norm(x, scale, scale[::-1], residual=x[::-1], return_sum=True)
        norms = normed, total, nn.rms_norm(x[:, ::-1], scale), nn.normalize(x[::-1] + 1)
        by_row = nn.cross_entropy(4 * logits, labels, reduction="none")
        return *norms, by_row, nn.cross_entropy(logits, labels, ignore=3, smoothing=0.1, reduction="sum")

    arrays = eighths(rows, width, dtype=dtype), eighths(width, dtype=dtype), eighths(40, classes, dtype=dtype)
    return Case("norms", f"norms-{dtype}", with_gradients(run, 0, 1, 2), [*arrays, integers(40, below=classes)])


def _optim(dtype, shapes, **options):
    opt = optim.adamw(0.1, clip_norm=1.0, **options)

    def run(*params):
        first, state = opt.step(list(params), list(params), opt.init(list(params)))
        return opt.step(first, [x - 0.25 for x in params], state)[0], state.grad_norm

    return Case(
        "optim",
        f"optim-{dtype}{'-stochastic' * ('rounding' in options)}",
        run,
        [eighths(*shape, dtype=dtype) for shape in shapes],
    )


CASES = [
    # Several warpgroups; several heads for a block; narrow strips; results in parts, and the least shared memory.
    _attention("bfloat16", 2, 1, 128, 3, causal=True),
    _attention("bfloat16", 4, 4, 64, 40),
    _attention("float16", 3, 1, 80, 40, masks_keys=True),
    _attention("float16", 1, 1, 256, 3, window=(200, 10)),
    # A long x; a short one; vectors of two elements, and pieces too many to keep; TF32; exact products.
    _match("bfloat16", 128, 10),
    _match("bfloat16", 64, 500),
    _match("float16", 1022, 2000),
    _match("float32", 300, 10),
    _match("float32", 7, 10, "highest"),
    _many_pairs(),
    _maxsim("bfloat16", 128),
    _maxsim("float16", 1022),
    _maxsim("float32", 300),
    # Three consumers, with the queries' gradient; rows in pieces, for two and for four; tokens that stream; codes.
    _large_maxsim("bfloat16", 2301, 128, count=1500),
    _large_maxsim("float16", 1100, 200),
    _large_maxsim("float32", 1000, 128),
    _large_maxsim("bfloat16", 700, 392),
    _large_maxsim("bfloat16", 1000, 96, bits=8),
    # Each width of code; rows that are widened, in pieces and element by element; exact products.
    _search("bfloat16", 8, 128),
    _search("float16", 4, 300),
    _search("bfloat16", 1, 256),
    _search("float32", 1, 96, "highest"),
    _search("float32", "bfloat16", 301),
    _segments("bfloat16", 72, 10),
    _segments("float32", 301, 3000),
    *map(_slices, ["bool", "uint8", "bfloat16", "float32", "int64", "float64"]),
    _nn("bfloat16", 4099, 512),
    _nn("float32", 999, 515),
    _nn("float64", 999, 515),
    # Rows in two warps, and logits past shared memory; short rows; rows in pieces, and unaligned.
    _norms("bfloat16", 2051, 2000, 70_001),
    _norms("float32", 9001, 100, 1000),
    _norms("float16", 301, 2051, 7),
    _optim("float32", [(64, 64 + n % 3) for n in range(124)], mask=[True, False] * 62),  # the most for one launch
    _optim("bfloat16", [(100_005,), (3,)], skip_nonfinite=True),
    _optim("float16", [(4099,), (64, 128)], moment_bits=8, skip_nonfinite=True),
    _optim("bfloat16", [(4099,), (64, 128)], moment_bits=8, rounding="stochastic"),
]
