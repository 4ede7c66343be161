"""Whole programs in which kernels are fed by, and feed, XLA's own operations. Their sizes make "auto" take kernels."""

import functools
import random

import jax
import jax.numpy as jnp
from jax import lax

import apitensor as xp
from apitensor import nn, optim, ragged, slices
from apitensor.ragged import Ragged
from tests.gpu.cases import Case, eighths

_SPARE_ROWS = 130  # of the state, around the rows that a kernel takes
_MATCHED = 128  # columns. Wider ones would need cuBLAS, which cannot be compiled without that library.


def _cuts(rows, count):
    """Offsets of sequences of unequal lengths."""
    return (jnp.linspace(0, 1, count + 1) ** 2 * rows).astype(jnp.int32)


# Kernels: (x, a vector, a matrix that no step has changed) -> an array like x


def _gelu(x, vector, _):
    return nn.gelu(x, bias=vector[3 : 3 + x.shape[1]])


def _swiglu(x, vector, _):
    packed = optim.pack({"a": vector[:5], "bias": vector[: 2 * x.shape[1]]})
    return nn.swiglu(jnp.concatenate([x, x[::-1]], axis=1), bias=packed.unpack()["bias"]) / 2


def _norm_and_loss(x, vector, fixed):
    normed = nn.layer_norm(x, vector[3 : 3 + x.shape[1]], residual=fixed[5 : 5 + len(x)])
    losses = nn.cross_entropy(normed, jnp.arange(len(x)) % x.shape[1], reduction="none")
    return (normed + losses[:, None].astype(x.dtype) / 8) / 4


def _softmax(x, *_):
    return Ragged(x, _cuts(len(x), 2000)).softmax().values


def _pool(x, *_):
    r = Ragged(x, _cuts(len(x), 50))
    return (r.take(jnp.arange(50)[::-1], capacity=len(x)).values + r.broadcast(r.mean()).values) / 2


def _add_windows(x, *_):
    x = xp.asarray(x)
    x[5:, 1:] -= x[:-5, :-1]
    return jnp.asarray(x) / 2


def _fill_window(x, vector, _):
    return slices.fill(slices.view(x)[slices.span((vector[0] > 0) + 3, len(x) // 2), 1:], 0.5)


def _optimise(x, vector, fixed):
    opt, params = optim.sgd(0.25, momentum=0.9, clip_norm=1e5), [x, vector[1:]]
    return opt.step(params, [fixed[7 : 7 + len(x)], vector[:-1]], opt.init(params))[0][0]


def _match(x, vector, fixed):
    # An x's gradient would need cuBLAS too.
    left, right = Ragged(lax.stop_gradient(fixed[1:2049, :_MATCHED]), _cuts(2048, 300)), x[:, :_MATCHED]
    w = jnp.outer(vector[1 : 1 + _MATCHED], vector[2 : 2 + _MATCHED])[:, None] / 64
    entries = ragged.match_matrix(left, w, Ragged(right, _cuts(len(x), 300)), size=len(x) * 16).values
    return x.ravel().at[64 : 64 + len(entries)].set(entries).reshape(x.shape)


def _maxsim(x, _, fixed):
    # On exact data, so that the same rows win on both paths.
    queries, documents = fixed[3:1003, :_MATCHED], fixed[1:, :_MATCHED]
    scores = ragged.maxsim(Ragged(queries, _cuts(1000, 40)), Ragged(documents, _cuts(len(documents), 256)), empty=0)
    return x.at[1:41, :256].set((scores / 512).astype(x.dtype))


def _attend(x, *_):
    q, k, v = (Ragged(part.reshape(len(x), 2, 32), _cuts(len(x), 200)) for part in jnp.split(x[:, 8:200], 3, axis=1))
    return x.at[:, :64].set(ragged.attention(q, k, v, causal=True).values.reshape(len(x), 64))


KERNELS = {
    "attention": [_attend],
    "nn": [_gelu, _swiglu],
    "norms": [_norm_and_loss],
    "segments": [_softmax, _pool],
    "match": [_match],
    "maxsim": [_maxsim],
    "slices": [_add_windows, _fill_window],
    "optim": [_optimise],
}

# Feeds: (state, first row, rows) -> so many rows


def _slice(x, first, rows):
    return x[first : first + rows]


def _traced_slice(x, first, rows):
    return lax.dynamic_slice_in_dim(x, lax.optimization_barrier(first), rows)


def _flat_slice(x, first, rows):
    return x.ravel()[first : first + rows * x.shape[1]].reshape(rows, -1)


def _transposed(x, first, rows):
    return x[first : first + rows].reshape(-1, rows).T


def _joined(x, first, rows):
    return jnp.concatenate([x[first : first + 9], x[: rows - 9]])


# Sinks: (state, first row, new rows) -> state


def _update(x, first, new):
    return x.at[first : first + len(new)].set(new)


def _traced_update(x, first, new):
    return lax.dynamic_update_slice_in_dim(x, new, lax.optimization_barrier(first), 0)


def _flat_update(x, first, new):
    return x.ravel().at[first : first + new.size].set(new.ravel()).reshape(x.shape)


def _write(x, first, new):
    x = xp.asarray(x)
    x[first : first + len(new)] = new
    return jnp.asarray(x)


def _splice(x, first, new):
    return jnp.concatenate([x[:first], new.T.reshape(new.shape), x[first + len(new) :]])


# Control flow: (step, state, vector) -> state


def _once(step, x, _):
    return step(x)


def _scan(step, x, _):
    return lax.scan(lambda x, _: (step(x), None), x, length=2)[0]


def _cond(step, x, vector):
    return lax.cond(vector[0] < 2, step, jnp.negative, x)


def _checkpoint(step, x, _):
    return jax.checkpoint(step)(x)


_FEEDS = [_slice, _slice, _traced_slice, _flat_slice, _transposed, _joined]
_SINKS = [_update, _update, _traced_update, _flat_update, _write, _splice]
_FLOWS = [_once, _once, _scan, _cond, _checkpoint]


def _step(kernel, feed, source, sink, target, vector, fixed, x):
    return sink(x, target, kernel(feed(x, source, len(x) - _SPARE_ROWS), vector, fixed))


def random_program(seed, rows=16_384):
    """Its first kernel follows from the seed in turn, so that a few seeds meet them all. The state comes first."""
    rng, kernels = random.Random(seed), [(family, kernel) for family in KERNELS for kernel in KERNELS[family]]
    (family, first), width, differentiated = kernels[seed % len(kernels)], rng.choice([300, 512]), seed % 3 == 1
    places = functools.partial(rng.choice, [0, 1, 3, 64, 128])
    steps = [
        (rng.choice(_FLOWS), kernel, rng.choice(_FEEDS), places(), rng.choice(_SINKS), places())
        for kernel in (first, rng.choice(kernels)[1])
    ]

    def run(x, vector, fixed):
        for flow, *step in steps:
            x = flow(functools.partial(_step, *step, vector, fixed), x, vector)
        return x

    def with_gradient(x, vector, fixed):
        result, pull_back = jax.vjp(run, x, vector, fixed)
        return result, *pull_back(fixed)

    name = "-".join(part.__name__.strip("_") for step in steps for part in step if callable(part))
    state, vector = eighths(rows + _SPARE_ROWS, width, dtype="bfloat16"), eighths(2 * width + 9, dtype="bfloat16")
    function = with_gradient if differentiated else run
    return Case(family, f"{seed}-{name}{'-grad' * differentiated}", function, [state, vector, state], 0.03)


def _known_faults():
    """Each gave wrong numbers, or failed, while XLA could fuse slices into a launch."""

    def case(family, name, function, *shapes):
        return Case(family, name, function, [eighths(*shape, dtype="bfloat16") for shape in shapes], 0.03)

    def shifted_gelu(sink):
        return lambda x, bias: sink(x, 1, nn.gelu(x[:-1], bias=bias))

    def shifted_softmax(x):
        return _update(x, 64, Ragged(x[:400_000], _cuts(400_000, 40_000)).softmax().values)

    def sliced_gradient(params, grads):
        opt = optim.adam(0.1)
        return opt.step(params, grads[3:-4], opt.init(params))[0]

    return [
        case("nn", "gelu-shifted-by-a-row", shifted_gelu(_update), (65_537, 1024), (1024,)),
        case("nn", "gelu-written-to-an-array", shifted_gelu(_write), (65_537, 1024), (1024,)),
        case("nn", "sliced-bias", lambda x, vector: _gelu(x, vector, None), (4096, 1024), (2000,)),
        case("segments", "softmax-shifted-by-64-rows", shifted_softmax, (400_064, 128)),
        case("segments", "sum-of-sliced-rows", lambda x: Ragged(x[1:], _cuts(9000, 900)).sum(), (9001, 300)),
        case("optim", "sliced-gradient", sliced_gradient, (2**20,), (2**20 + 7,)),
    ]


PROGRAMS = [*_known_faults(), *map(random_program, range(30))]
