"""The matmul of tiles in each of its forms. Small integers make every one of them exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.mma import acc_dtype
from apitensor.pallas.gpu.ptx.registers import column_iota, row_iota
from apitensor.pallas.gpu.ptx.tiles import Tiles

pytestmark = pytest.mark.kernels

HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
FORMS = [("tile", "transposed"), ("tile", "tile"), ("transposed", "tile"), ("fragment", "tile")]


def multiply(a, b, left, right, precision):
    """``a @ b`` twice over, the second time added to the first."""

    def kernel(block, a, b, out, *scratch):
        def fetch(_, stage):
            for tiles, source in zip(scratch, (a, b), strict=True):
                tiles.fetch(stage, source, 0, len(source))

        stage = Pipeline(1, fetch, scratch).wait(0)
        forms = [
            {"tile": x[stage], "transposed": x[stage].T}.get(form)
            for x, form in zip(scratch, (left, right), strict=True)
        ]
        factors = scratch[0][stage].read() if left == "fragment" else forms[0], forms[1]
        acc = matmul(*factors, matmul(*factors, precision=precision), precision=precision, overlap=sync_threads)
        out.store(row_iota(out.shape), column_iota(out.shape), value=acc)

    stored = [x.T if form == "transposed" else x for x, form in ((a, left), (b, right))]
    scratch = [Tiles.of(x, stages=2, rows=len(x), width=x.shape[1], may_overrun=True) for x in stored]
    result = jax.ShapeDtypeStruct((len(a), b.shape[1]), acc_dtype(a.dtype))
    return jax.jit(lambda *arrays: launch("test", kernel, arrays, result, blocks=1, scratch=scratch))(*stored)


@pytest.mark.parametrize(
    ("dtype", "precision", "left", "right"),
    [(*kind, "fragment", "transposed") for kind in [("float16", None), ("float32", None), ("float32", HIGHEST)]]
    + [(*kind, *form) for kind in [("bfloat16", None), ("float32", None), ("float32", HIGHEST)] for form in FORMS],
)
def test_the_matmul_is_numpys(dtype, precision, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (128, 80)), rng.integers(-9, 9, (80, 128 if dtype != "float32" else 64))
    if precision:
        a += 2**13 * rng.integers(2, size=a.shape)  # TF32 would lose the low bits.
    result = multiply(a.astype(jnp.dtype(dtype)), b.astype(jnp.dtype(dtype)), left, right, precision)
    if (dtype, left, right) == ("float32", "fragment", "transposed"):
        a = a.reshape(128, -1, 4, 2).swapaxes(2, 3).reshape(a.shape)  # Of every 8 columns, the even ones come first.
    np.testing.assert_array_equal(result, 2 * a @ b)


def test_pairs_of_bytes_are_multiplied_as_integers():
    a, b = (np.random.default_rng(0).integers(-128, 128, (rows, 96), np.int8) for rows in (128, 64))
    result = multiply(a.view(np.int16), b.view(np.int16).T, "fragment", "transposed", None)
    np.testing.assert_array_equal(result, 2 * a.astype(int) @ b.T)
