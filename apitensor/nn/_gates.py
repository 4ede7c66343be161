"""Gated linear units, and the gates of an LSTM."""

import functools
from typing import Any

from apitensor._array.boundary import ArrayLike
from apitensor.nn import _formulas
from apitensor.nn._activations import gelu_formula
from apitensor.nn._call import Input, call, checked, checked_bias, elementwise


def swiglu(gate: Input, up: Input | None = None, *, bias: Input | None = None) -> ArrayLike:
    """``silu(gate) * up``

    With one argument its last axis is ``gate | up``, and ``bias`` is added before the split. With two, ``bias`` is
    either the same ``gate | up`` or as long as the gate, and then added to that alone.

    >>> import apitensor as xp
    >>> swiglu(xp.asarray([100.0, 0.0, 2.0, 3.0])).tolist()
    [200.0, 0.0]
    """
    return _gated_unit("swiglu", _formulas.silu, _inputs("swiglu", gate, up), bias)


def geglu(gate: Input, up: Input | None = None, *, bias: Input | None = None, approximate: bool = False) -> ArrayLike:
    """``gelu(gate) * up``, with the arguments of `swiglu`.

    >>> import apitensor as xp
    >>> geglu(xp.asarray([10.0]), xp.asarray([3.0])).tolist()
    [30.0]
    """
    return _gated_unit("geglu", gelu_formula("geglu", approximate), _inputs("geglu", gate, up), bias)


def lstm_gates(gates: Input, c: Input, *, bias: Input | None = None) -> tuple[ArrayLike, ArrayLike]:
    """The new ``(h, c)`` of an LSTM, where the last axis of ``gates + bias`` is ``i | f | g | o``.

    ``c = sigmoid(f) * c + sigmoid(i) * tanh(g)``, and ``h = sigmoid(o) * tanh(c)``

    >>> import apitensor as xp
    >>> h, c = lstm_gates(xp.zeros(4), xp.asarray([100.0]))
    >>> h.tolist(), c.tolist()
    ([0.5], [50.0])
    """
    gates, c = checked("lstm_gates", "gates", gates), checked("lstm_gates", "c", c)
    if not (gates.shape and c.shape and gates.shape[-1] == 4 * c.shape[-1]):
        raise ValueError(
            f"lstm_gates: gates has shape {gates.shape} and c has shape {c.shape}; "
            "the last axis of gates is i | f | g | o, so it must be 4 times as long as that of c"
        )
    biases = [] if bias is None else [checked_bias("lstm_gates", bias, gates)]
    function = elementwise(_formulas.lstm, inputs=5, biases=4 * len(biases))
    return call("lstm_gates", function, (gates, c, *biases), parts=[4, 1] + [4] * len(biases))


def _inputs(name: str, gate: Any, up: Any) -> list[Any]:
    gate = checked(name, "gate", gate)
    if up is not None:
        return [gate, checked(name, "up", up)]
    if not gate.shape or gate.shape[-1] % 2:
        raise ValueError(f"{name}: gate has shape {gate.shape}; with no up its last axis is gate | up, so must be even")
    return [gate]


@functools.cache
def _times_up(activation: _formulas.ScalarFormula) -> _formulas.ScalarFormula:
    return lambda gate, up: activation(gate) * up


def _gated_unit(name: str, activation: _formulas.ScalarFormula, inputs: list[Any], bias: Any) -> ArrayLike:
    activation = _formulas.for_inputs(activation, *inputs)
    gate, parts, biases = inputs[0], [2] if len(inputs) == 1 else [1, 1], 0
    if bias is not None:
        width = gate.shape[-1] // parts[0] if gate.shape else 0
        bias = checked_bias(name, bias, gate, [2 * width] if len(inputs) == 1 else [width, 2 * width])
        biases = 1 if bias.shape == (width,) else 2
        inputs, parts = [*inputs, bias], [*parts, biases]
    function = elementwise(_times_up(activation), inputs=2, biases=biases)
    return call(name, function, inputs, parts=parts if 2 in parts else None)
