"""Every Mosaic kernel compiles for the card that ``--card`` names, which shows bad PTX and too much shared memory."""

import jax
import pytest

import apitensor as xp
from apitensor import ragged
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


def test_maths(compile_kernels):
    from tests.mosaic.functions import in_a_kernel

    assert compile_kernels(in_a_kernel, ((128,), "float32")) == 1
