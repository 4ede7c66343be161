"""The eleven activations. Each is ``f(x + bias)``, of x's dtype, and takes ``out`` as `slices.apply` does."""

from typing import Any

from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import SCALAR_RANKS
from apitensor.nn import _formulas
from apitensor.nn._call import Destination, Input, call, checked, checked_bias, elementwise


def _activate(
    name: str, formula: _formulas.ScalarFormula, x: Any, bias: Any, out: Any, *parameters: Any, integers: bool = False
) -> ArrayLike:
    x = checked(name, "x", x, integers=integers)
    biases = [] if bias is None else [checked_bias(name, bias, x)]
    function = elementwise(_formulas.for_inputs(formula, x), biases=len(biases))
    return call(name, function, (x, *biases, *parameters), out=out)


def _checked_alpha(name: str, alpha: Any) -> Any:
    if type(alpha) in SCALAR_RANKS and not isinstance(alpha, complex):
        return float(alpha)
    alpha = checked(name, "alpha", alpha, integers=True)
    if alpha.shape:
        raise ValueError(f"{name}: alpha has shape {alpha.shape}; it must be a scalar")
    return alpha


def gelu_formula(name: str, approximate: bool) -> _formulas.ScalarFormula:
    if not isinstance(approximate, bool):
        raise TypeError(f"{name}: approximate is {approximate!r}; it must be True or False")
    return _formulas.tanh_gelu if approximate else _formulas.gelu


def relu(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``max(x, 0)``, with slope 0 at 0. It also takes integers.

    >>> import apitensor as xp
    >>> relu(xp.asarray([-1, 2])).tolist()
    [0, 2]
    """
    return _activate("relu", _formulas.relu, x, bias, out, integers=True)


def relu6(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``min(max(x, 0), 6)``, with slope 0 at both corners. It also takes integers.

    >>> import apitensor as xp
    >>> relu6(xp.asarray([-1, 2, 7])).tolist()
    [0, 2, 6]
    """
    return _activate("relu6", _formulas.relu6, x, bias, out, integers=True)


def leaky_relu(
    x: Input, *, bias: Input | None = None, out: Destination | None = None, alpha: Input = 0.01
) -> ArrayLike:
    """``x`` where it is positive, else ``alpha * x``. ``alpha`` may be traced, and learned.

    >>> import apitensor as xp
    >>> leaky_relu(xp.asarray([-100.0, 2.0])).tolist()
    [-1.0, 2.0]
    """
    return _activate("leaky_relu", _formulas.leaky_relu, x, bias, out, _checked_alpha("leaky_relu", alpha))


def squared_relu(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``max(x, 0) ** 2``

    >>> import apitensor as xp
    >>> squared_relu(xp.asarray([-1.0, 3.0])).tolist()
    [0.0, 9.0]
    """
    return _activate("squared_relu", _formulas.squared_relu, x, bias, out)


def elu(x: Input, *, bias: Input | None = None, out: Destination | None = None, alpha: Input = 1.0) -> ArrayLike:
    """``x`` where it is positive, else ``alpha * (exp(x) - 1)``. ``alpha`` may be traced, and learned.

    >>> import apitensor as xp
    >>> elu(xp.asarray([-100.0, 2.0])).tolist()
    [-1.0, 2.0]
    """
    return _activate("elu", _formulas.elu, x, bias, out, _checked_alpha("elu", alpha))


def sigmoid(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``1 / (1 + exp(-x))``

    >>> import apitensor as xp
    >>> sigmoid(xp.asarray([0.0, 100.0])).tolist()
    [0.5, 1.0]
    """
    return _activate("sigmoid", _formulas.sigmoid, x, bias, out)


def tanh(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """The hyperbolic tangent.

    >>> import apitensor as xp
    >>> tanh(xp.asarray([0.0, -100.0])).tolist()
    [0.0, -1.0]
    """
    return _activate("tanh", _formulas.tanh, x, bias, out)


def gelu(
    x: Input, *, bias: Input | None = None, out: Destination | None = None, approximate: bool = False
) -> ArrayLike:
    """``x * Φ(x)``, where Φ is the normal distribution function; with ``approximate``, the usual tanh form.

    It is exact by default, as in PyTorch and unlike ``jax.nn.gelu``.

    >>> import apitensor as xp
    >>> gelu(xp.asarray([-xp.inf, 10.0])).tolist()
    [0.0, 10.0]
    """
    return _activate("gelu", gelu_formula("gelu", approximate), x, bias, out)


def silu(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``x * sigmoid(x)``

    >>> import apitensor as xp
    >>> silu(xp.asarray([-xp.inf, 100.0])).tolist()
    [0.0, 100.0]
    """
    return _activate("silu", _formulas.silu, x, bias, out)


def mish(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``x * tanh(softplus(x))``

    >>> import apitensor as xp
    >>> mish(xp.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """
    return _activate("mish", _formulas.mish, x, bias, out)


def softplus(x: Input, *, bias: Input | None = None, out: Destination | None = None) -> ArrayLike:
    """``log(1 + exp(x))``

    >>> import apitensor as xp
    >>> softplus(xp.asarray([-xp.inf, 100.0])).tolist()
    [0.0, 100.0]
    """
    return _activate("softplus", _formulas.softplus, x, bias, out)
