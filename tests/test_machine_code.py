"""Every Mosaic kernel compiles for the card that ``--card`` names, which shows bad PTX and too much shared memory."""

import jax
import jax.numpy as jnp
import pytest

import apitensor as xp
from apitensor import nn, optim, ragged, slices
from tests.cards import compile_for


@pytest.fixture
def compile_kernels(request):
    """Compiles a function of shapes, and gives its number of launches."""
    if not (card := request.config.getoption("card")):
        pytest.skip("needs --card")

    def run(function, *shapes):
        with xp.implementation("pallas"):
            arguments = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
            return (
                compile_for(tuple(map(int, card.split("."))), function, *arguments).as_text().count('"mosaic_gpu_v2"')
            )

    return run


# Whole vectors and a long x; vectors of two elements, and pieces too many to keep; exact products.
@pytest.mark.parametrize(
    ("dtype", "width", "pairs", "precision"),
    [
        ("bfloat16", 128, 10, None),
        ("float16", 1022, 2000, None),
        ("float32", 300, 10, None),
        ("float32", 7, 10, "highest"),
    ],
)
def test_ragged(compile_kernels, dtype, width, pairs, precision):
    def loss(x, w, y, x_offsets, y_offsets):
        x, y = ragged.Ragged(x, x_offsets), ragged.Ragged(y, y_offsets)
        matches = ragged.match_matrix(x, w, y, size=90_001, precision=precision)
        pooled = ragged.topk_mean(matches, (1, 3)), ragged.match_topk(x, w, y, (16,), precision=precision)
        return sum(result.values.sum() for result in pooled) + ragged.maxsim(x, y, precision=precision).sum()

    # Only x's gradient is the library's product, which cannot be compiled without the library.
    shapes = [
        ((5000, width), dtype),
        ((width, 3, width), dtype),
        ((9000, width), dtype),
        *[((pairs + 1,), "int32")] * 2,
    ]
    assert compile_kernels(jax.value_and_grad(loss, (1, 2)), *shapes) >= 11


def test_segments(compile_kernels):
    def loss(values, flags, offsets, ids):
        r = ragged.Ragged(values, offsets)
        counts = ragged.Ragged(flags, offsets).take(ids, capacity=30).sum()
        return (r.take(ids, capacity=10**6).softmax().max() * counts).sum()

    shapes = ((999, 72), "bfloat16"), ((30, 1), "bool"), ((20,), "int32"), ((9000,), "int32")
    assert compile_kernels(jax.value_and_grad(loss), *shapes) >= 15


# Each width of code; rows that are widened, in pieces and element by element; exact products.
@pytest.mark.parametrize(
    ("dtype", "stored", "width", "precision"),
    [
        ("bfloat16", 8, 128, None),
        ("float16", 4, 300, None),
        ("float32", 1, 96, "highest"),
        ("float32", "bfloat16", 301, None),
    ],
)
def test_search(compile_kernels, dtype, stored, width, precision):
    def loss(x, y, x_offsets, y_offsets, ids):
        x, y = ragged.Ragged(x, x_offsets), ragged.Ragged(y, y_offsets)
        y = y if stored == "bfloat16" else ragged.quantize(y, bits=stored)
        return ragged.maxsim(x, y, candidates=ids, precision=precision).sum(), (x, y)

    def run(*operands):
        slopes, sides = jax.grad(loss, (0, 1), has_aux=True)(*operands)
        return slopes, ragged.maxsim_topk(*sides, 10, precision=precision)

    shapes = ((300, width), dtype), ((9000, width), "bfloat16"), ((10,), "int32"), ((901,), "int32"), ((9, 50), "int32")
    assert compile_kernels(run, *shapes) >= 5


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32", "int64", "float64"])
def test_slices(compile_kernels, dtype):
    def run(a, c, i):
        out, moved = slices.view(c)[slices.span(i, 300), 3:2003], slices.view(a)[i, slices.span(i, 2000)]
        c = slices.apply(lambda *x: jnp.maximum(x[0] * x[1], x[2]), out, moved, slices.view(a)[:300, :1], out=out)
        return slices.fill(slices.view(c)[1:, 5:], True), slices.copy(moved), slices.copy(slices.view(a)[:, ::-2])

    with jax.enable_x64(dtype.endswith("64")):
        assert compile_kernels(run, *[((511, 2049), dtype)] * 2, ((), "int32")) == 4


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 2**20 + 1), ("float32", 999), ("float64", 999)])
def test_nn(compile_kernels, dtype, rows):
    def loss(gates, c, bias):
        h, c = nn.lstm_gates(gates, c, bias=bias)
        c = nn.fuse(lambda x, a, b: a * jnp.sin(x) + jax.lax.erf(b))(c, h[:, :1], bias[0])
        return nn.mse(nn.gelu(c, bias=bias[:515]), nn.softplus(h)).sum()

    with jax.enable_x64(dtype.endswith("64")):
        shapes = ((rows, 4 * 515), dtype), ((rows, 515), dtype), ((4 * 515,), dtype)
        assert compile_kernels(jax.value_and_grad(loss, (0, 1, 2)), *shapes) == 10


@pytest.mark.parametrize(
    ("dtype", "shapes", "options"),
    [
        ("float32", [(64, 64 + n % 3) for n in range(124)], {"mask": [True, False] * 62}),  # the most for one launch
        ("bfloat16", [(2**31 + 5,), (3,)], {"skip_nonfinite": True}),
        ("float16", [(4099,), (64, 128)], {"moment_bits": 8, "skip_nonfinite": True}),
    ],
)
def test_optim(compile_kernels, dtype, shapes, options):
    opt = optim.adamw(0.1, clip_norm=1.0, **options)

    def step(*params):
        return opt.step(list(params), list(params), opt.init(list(params)))

    assert compile_kernels(step, *((shape, dtype) for shape in shapes)) == 2


def test_maths(compile_kernels):
    from tests.pallas.gpu.functions import in_a_kernel

    assert compile_kernels(in_a_kernel, ((128,), "float32")) == 1
