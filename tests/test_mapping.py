"""Each row of the table in docs/mapping.md: its call must do what the operation means in NumPy."""

import ast
import doctest
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, optim, ragged, slices

PAGE = (Path(__file__).parent.parent / "docs" / "mapping.md").read_text("utf-8")
HEADING = "| operation | apitensor |\n|---|---|\n"

# Exact in float32. There are ties, halves, the threshold 0.5, and values in the domain of each function.
INPUTS = {
    "x": np.array([[-3.5, -0.75, 0.5, 0.5], [0.25, 2.5, 1.25, -0.25], [6.5, -1.5, 0.75, 1.5]]),
    "y": np.array([[1.5, -0.75, 2, -1], [3, 0.25, 1.25, -2], [0.5, 4, -0.5, 2.5]]),
    "z": np.arange(12.0).reshape(3, 4) + 100,
    "row": np.array([4, -0.5, 1.5, 2]),
    "column": np.array([0.5, -1, 2]),
    "t": np.arange(720.0).reshape(2, 3, 6, 4, 5),
    "w": np.arange(32.0).reshape(4, 2, 4) % 7 - 3,
}

# What a call means in NumPy, unless that is the same text with `np` for `xp`.
MEANINGS = {
    "x[xp.unravel_index(6, x.shape)] = 7": "x.flat[6] = 7",
    "[math.prod(t.shape[i + 1 :]) for i in range(t.ndim)]": "[s // t.itemsize for s in t.strides]",
    "t.shape[0], t.shape[1], t.shape[2], t.shape[-2], t.shape[-1]": "t.shape",
    "x[..., :, None] * y[..., None, :]": 'np.einsum("bi,bj->bij", x, y)',
    "x.T @ y / len(x)": 'np.einsum("bi,bj->bij", x, y).mean(0)',
    "xp.square(x - y)": "(x - y) ** 2",
    "xp.allclose(x, x), xp.allclose(x, y)": "True, False",
    "xp.argsort(x, axis=1, descending=True)": "np.argsort(-x, axis=1, stable=True)",
    "(x + y).block_until_ready()": "x + y",
    'xp.asarray(np.eye(2, dtype="float32"), device=x.device)': "np.eye(2)",
    'xp.save("x.safetensors", x); xp.load("x.safetensors")': "x",
    "np.array(x)": "x",
    "slices.copy(x, out=z)": "z[...] = x",
    "slices.fill(z, 2)": "z[...] = 2",
    "xp.f(x, row)": "[np.f(x[i], row) for i in range(3)]",
    "xp.f(x, column[:, None])": "[np.f(x[i], column[i]) for i in range(3)]",
    "nn.dmax(x, 0.5)": "1.0 * (x > 0.5)",
    "nn.dmin(x, 0.5)": "1.0 * (x < 0.5)",
    "nn.mse(x, y)": "((x - y) ** 2).mean(0) / 2",
    "nn.dmse(x, y)": "x - y",
    "nn.sigmoid(x, out=z)": "z[...] = 1 / (1 + np.exp(-x))",
    "nn.dsigmoid(x, out=z)": "z[...] = 1 / (2 + 2 * np.cosh(x))",
    "nn.dtanh(x, out=z)": "z[...] = 1 - np.tanh(x) ** 2",
    "slices.fill(z[1:, 2], 7)": "z[1:, 2] = 7",
    "slices.copy(x[:2, 1], out=z[1:, 2])": "z[1:, 2] = x[:2, 1]",
    "slices.add(x[:2, 1], y[1:, 3], out=z[1:, 0])": "z[1:, 0] = x[:2, 1] + y[1:, 3]",
    "slices.multiply(x[:2, 1], y[1:, 3], out=z[1:, 0])": "z[1:, 0] = x[:2, 1] * y[1:, 3]",
    "nn.sigmoid(x[0], out=z[1])": "z[1] = 1 / (1 + np.exp(-x[0]))",
    "nn.dsigmoid(x[0], out=z[1])": "z[1] = 1 / (2 + 2 * np.cosh(x[0]))",
    "nn.tanh(x[0], out=z[1])": "z[1] = np.tanh(x[0])",
    "nn.dtanh(x[0], out=z[1])": "z[1] = 1 - np.tanh(x[0]) ** 2",
    "opt = optim.sgd(0.1, maximize=True); x, state = opt.step(x, y, opt.init(x))": "x += 0.1 * y",
    (
        "opt = optim.rmsprop(0.1, 0.9, 0.01, initial_scale=2, maximize=True); x, state = opt.step(x, y, opt.init(x))"
    ): "cache = 0.9 * 2 + 0.1 * y**2; x += 0.1 * y / (np.sqrt(cache) + 0.01)",
    "ragged.match_matrix(xs, w, ys).values": (
        'np.concat([np.einsum("ih,htk,jk->tij", a, w, b).ravel() for a, b in zip(xs, ys)])'
    ),
    "ragged.match_matrix(xs, w, ys).offsets": "np.cumsum([0] + [w.shape[1] * len(a) * len(b) for a, b in zip(xs, ys)])",
    "xp.tensordot(xs.values, w, axes=1)": 'np.einsum("ih,htk->itk", x, w)',
    "xp.broadcast_to(row, x.shape)[2, 1]": "row[1]",
    "t.mT.copy()": "np.swapaxes(t, -1, -2).copy()",
    'np.from_dlpack(x, device="cpu")': "x",
    "xp.format_array(column)": '"xp.Array([ 0.5, -1. ,  2. ], shape=(3,), dtype=float32, device=...)"',
    'xp.format_array(column, style="python")': "str(column.tolist())",
    'xp.format_array(column, style="matlab")': '"single([0.5, -1, 2])"',
    'with xp.printoptions(style="python"): z = str(column)': "z = str(column.tolist())",
    'with jax.named_scope("my_range"): z = x + y': "z = x + y",
    "slices.apply(jax.lax.cbrt, x)": "np.cbrt(x)",
    "slices.apply(jax.lax.erf, x)": "np.vectorize(math.erf)(x)",
    "slices.apply(jax.lax.round, x)": "np.sign(x) * np.floor(abs(x) + 0.5)",
    "nn.relu(x), nn.relu6(x)": "np.maximum(x, 0), np.clip(x, 0, 6)",
    "nn.leaky_relu(x, alpha=0.1)": "np.where(x > 0, x, 0.1 * x)",
    "nn.elu(x, alpha=0.5)": "np.where(x > 0, x, 0.5 * np.expm1(x))",
    "0.5 * nn.elu(x / 0.5)": "np.where(x > 0, x, 0.5 * np.expm1(x / 0.5))",
    "slices.apply(jax.nn.selu, x)": "1.050701 * np.where(x > 0, x, 1.673263 * np.expm1(x))",
    "nn.gelu(x)": "x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2",
    "nn.sigmoid(x), nn.softplus(x)": "1 / (1 + np.exp(-x)), np.log1p(np.exp(x))",
    "nn.mish(x)": "x * np.tanh(np.log1p(np.exp(x)))",
    "nn.relu6(x + 3) / 6": "np.clip(x / 6 + 0.5, 0, 1)",
    "x * nn.relu6(x + 3) / 6": "x * np.clip(x / 6 + 0.5, 0, 1)",
    "slices.apply(xp.f, x, out=z)": "np.f(x, out=z)",
    "slices.apply(xp.f, x, out=x)": "np.f(x, out=x)",
    "nn.relu(x, out=x)": "np.maximum(x, 0, out=x)",
    "slices.apply(lambda v: xp.clip(v, -1, 1), x, out=z)": "np.clip(x, -1, 1, out=z)",
    "x.T.copy()": "np.ascontiguousarray(x.T)",
    'x.to_device(jax.devices("cpu")[0])': "x",
}


def rows():
    for line in PAGE.split(HEADING)[1].split("\n\n")[0].splitlines():
        operation, call = (cell.strip() for cell in line.split("|")[1:-1])
        if not (call := call.strip("`")):
            continue  # a library's heading
        meaning = MEANINGS.get(call, call.replace("xp.", "np."))
        names = [name.rstrip("_") for name in re.findall(r"`(\w+)`", operation)]
        for name in names if re.search(r"\.f\b", call) else [""]:
            cells = (re.sub(r"\.f\b", f".{name}", cell) for cell in (call, meaning))
            yield pytest.param(*cells, id=f"{operation.replace('`', '')[:40]} {name}".strip())


def run(code, names):
    """The value of the last expression, if the code ends in one, and what the inputs are afterwards."""
    *statements, last = ast.parse(code).body
    is_expression = isinstance(last, ast.Expr)
    exec(ast.unparse(ast.Module(statements if is_expression else [*statements, last], [])), names)
    return eval(ast.unparse(last), names) if is_expression else None, tuple(names[name] for name in INPUTS)


def numpy_names():
    x, y = INPUTS["x"], INPUTS["y"]
    inputs = {name: value.copy() for name, value in INPUTS.items()}
    return {"np": np, "math": math, **inputs, "xs": [x[:2], x[2:]], "ys": [y[:1], y[1:]]}


def apitensor_names():
    inputs = {name: xp.asarray(value.astype("float32")) for name, value in INPUTS.items()}
    batches = {"xs": ragged.Ragged(inputs["x"], [0, 2, 3]), "ys": ragged.Ragged(inputs["y"], [0, 1, 3])}
    modules = {"xp": xp, "nn": nn, "optim": optim, "ragged": ragged, "slices": slices, "jax": jax}
    return {"np": np, "math": math, **modules, **inputs, **batches}


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        for part, wanted in zip(actual, expected, strict=True):
            assert_same(part, wanted)
    elif isinstance(expected, str):
        assert doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS), actual
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("call", "meaning"), list(rows()))
def test_the_call_does_what_numpy_does(call, meaning, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with np.errstate(invalid="ignore"):
        expected, expected_inputs = run(meaning, numpy_names())
    with jax.default_matmul_precision("highest"):
        actual, inputs = run(call, apitensor_names())
    assert_same(inputs, expected_inputs)
    if expected is None:
        assert not all(map(np.array_equal, expected_inputs, INPUTS.values())), (
            "the row neither gives nor changes anything"
        )
    else:
        assert_same(actual, expected)


def test_the_profiler_range_reaches_the_compiled_program():
    (call,) = (row.values[0] for row in rows() if "named_scope" in row.values[0])
    names = apitensor_names()
    program = jax.jit(lambda x: run(call, names | {"x": x})[1]).lower(names["x"])
    assert "my_range/" in program.as_text(debug_info=True)
