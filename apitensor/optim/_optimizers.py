"""The optimisers. Their arguments have optax's names, order and defaults."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.typing import DTypeLike

from apitensor._array.boundary import ArrayLike
from apitensor.optim import _rules
from apitensor.optim._checks import as_flag, as_moment_dtype, as_number
from apitensor.optim._optimizer import Optimizer

Number: TypeAlias = float | ArrayLike
Schedule: TypeAlias = Callable[[jax.Array], Number]  # of the count of steps taken so far

_DECAYS = ("b1", "b2", "decay", "momentum")
_SCHEDULED = ("learning_rate", "weight_decay")
# For the arguments that concern one moment: which.
_INITIAL_VALUES = {"initial_scale": "nu", "initial_accumulator_value": "sum_of_squares"}
_DTYPES = {"accumulator_dtype": "trace", "mu_dtype": "mu"}


def sgd(
    learning_rate: Number | Schedule,
    momentum: Number | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """Gradient descent, with momentum if that is given.

    ``trace = g + momentum * trace; x -= rate * trace``, or with ``nesterov``, ``x -= rate * (g + momentum * trace)``

    >>> opt = sgd(0.5, maximize=True)
    >>> opt.step(1.0, 2.0, opt.init(1.0))[0].item()
    2.0
    """
    rule = _rules.Sgd(momentum is not None, as_flag("sgd", "nesterov", nesterov))
    arguments = {"learning_rate": learning_rate, "momentum": momentum, "accumulator_dtype": accumulator_dtype}
    return _make("sgd", rule, arguments, clip_norm, skip_nonfinite, maximize)


def rmsprop(
    learning_rate: Number | Schedule,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: Number | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """RMSprop. Unlike in optax, ``eps`` is added outside the root by default.

    ``nu = decay * nu + (1 - decay) * g²; x -= rate * g / (sqrt(nu) + eps)``

    ``centered`` takes the square of the running mean off ``nu``. ``momentum`` acts on the change, rate included.

    >>> opt = rmsprop(1.0, decay=0.99, eps=0.01)
    >>> round(opt.step(0.0, 0.1, opt.init(0.0))[0].item(), 4)
    -5.0
    """
    flags = {"eps_in_sqrt": eps_in_sqrt, "centered": centered, "nesterov": nesterov, "bias_correction": bias_correction}
    rule = _rules.RmsProp(momentum=momentum is not None, **{x: as_flag("rmsprop", x, flags[x]) for x in flags})
    arguments = {"learning_rate": learning_rate, "decay": decay, "eps": eps, "momentum": momentum}
    return _make("rmsprop", rule, arguments | {"initial_scale": initial_scale}, clip_norm, skip_nonfinite, maximize)


def adagrad(
    learning_rate: Number | Schedule,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """Adagrad.

    ``total += g²; x -= rate * g / sqrt(total + eps)``

    >>> opt = adagrad(1.0, initial_accumulator_value=9.0)
    >>> round(opt.step(0.0, 4.0, opt.init(0.0))[0].item(), 4)
    -0.8
    """
    arguments = {"learning_rate": learning_rate, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
    return _make("adagrad", _rules.Adagrad(), arguments, clip_norm, skip_nonfinite, maximize)


def adam(
    learning_rate: Number | Schedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """Adam. At step t:

    ``mu = b1 * mu + (1 - b1) * g; nu = b2 * nu + (1 - b2) * g²``

    ``x -= rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)``

    >>> opt = adam(0.25)
    >>> round(opt.step(1.0, 3.0, opt.init(1.0))[0].item(), 4)
    0.75
    """
    rule = _rules.Adam(as_flag("adam", "nesterov", nesterov))
    arguments = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return _make("adam", rule, arguments | {"mu_dtype": mu_dtype}, clip_norm, skip_nonfinite, maximize)


def adamw(
    learning_rate: Number | Schedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Number | Schedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """`adam`, and ``x -= rate * weight_decay * x`` for the leaves that ``mask`` selects.

    ``mask`` is a tree of booleans (a prefix of the parameters will do), or a function of the parameters that gives one.

    >>> opt = adamw(0.5, weight_decay=0.5, mask={"w": True, "b": False})
    >>> params = {"w": 1.0, "b": 1.0}
    >>> params, _ = opt.step(params, {"w": 0.0, "b": 0.0}, opt.init(params))
    >>> params["w"].item(), params["b"].item()
    (0.75, 1.0)
    """
    rule = _rules.Adam(as_flag("adamw", "nesterov", nesterov))
    arguments = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    arguments |= {"mu_dtype": mu_dtype, "weight_decay": weight_decay}  # type: ignore[dict-item]
    return _make("adamw", rule, arguments, clip_norm, skip_nonfinite, maximize, mask)


def lion(
    learning_rate: Number | Schedule,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Number | Schedule = 1e-3,
    mask: Any = None,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
) -> Optimizer:
    """Lion, with ``weight_decay`` and ``mask`` as in `adamw`.

    ``x -= rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * x); mu = b2 * mu + (1 - b2) * g``

    >>> opt = lion(0.25, weight_decay=0.0)
    >>> opt.step(1.0, -7.0, opt.init(1.0))[0].item()
    1.25
    """
    arguments = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "mu_dtype": mu_dtype, "weight_decay": weight_decay}
    return _make("lion", _rules.Lion(), arguments, clip_norm, skip_nonfinite, maximize, mask)


def _make(
    function: str,
    rule: _rules.Rule,
    arguments: dict[str, Any],
    clip_norm: Any,
    skip_nonfinite: bool,
    maximize: bool,
    mask: Any = None,
) -> Optimizer:
    numbers, initial_values, dtypes = {}, {}, {}
    for name, value in arguments.items():
        if value is None and (name == "momentum" or name in _DTYPES):
            continue
        if name in _DTYPES:
            dtypes[_DTYPES[name]] = as_moment_dtype(function, name, value)
        elif name in _INITIAL_VALUES:
            initial_values[_INITIAL_VALUES[name]] = as_number(function, name, value)
        elif name in _DECAYS:
            numbers[name] = as_number(function, name, value, most=1)
            is_corrected = isinstance(rule, _rules.Adam) or getattr(rule, "bias_correction", False)
            if is_corrected and name != "momentum" and isinstance(numbers[name], float) and numbers[name] == 1:
                raise ValueError(f"{function}: {name} is 1.0; it must be below 1, or the bias correction divides by 0")
            numbers[f"1-{name}"] = 1 - numbers[name]  # In float32, 1 - 0.999 would have four right digits.
        else:
            numbers[name] = value if name in _SCHEDULED and callable(value) else as_number(function, name, value)
    if clip_norm is not None:
        numbers["clip_norm"] = as_number(function, "clip_norm", clip_norm, most=math.inf)
    flags = as_flag(function, "skip_nonfinite", skip_nonfinite), as_flag(function, "maximize", maximize)
    return Optimizer(function, rule, numbers, initial_values, dtypes, mask, *flags)
