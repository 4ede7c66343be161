"""The optimisers. Their arguments have optax's names, order and defaults."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, SupportsIndex, TypeAlias, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

from apitensor._array.arguments.checks import check_choice
from apitensor._array.boundary import ArrayLike
from apitensor.optim import _rules
from apitensor.optim._hyperparameters import (
    as_decay,
    as_flag,
    as_mesh_axes,
    as_moment_bits,
    as_moment_dtype,
    as_number,
    as_seed,
)
from apitensor.optim._moments import Moments
from apitensor.optim._optimizer import Optimizer

Number: TypeAlias = float | ArrayLike
Schedule: TypeAlias = Callable[[jax.Array], Number]  # of the count of steps taken so far
MeshAxes: TypeAlias = Hashable | tuple[Hashable, ...] | None
Rounding: TypeAlias = Literal["residual", "stochastic"]

# optax.inject_hyperparams would put a Python int into its state as a traced array, and init must know the bits.
_FULL_BITS, _FIRST_SEED = np.int32(32), np.int32(0)
_FLAGS = ("nesterov", "eps_in_sqrt", "centered", "bias_correction", "skip_nonfinite", "maximize")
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
    norm_axes: MeshAxes = None,
    moment_bits: SupportsIndex = _FULL_BITS,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """Gradient descent, with momentum if that is given.

    ``trace = g + momentum * trace; x -= rate * trace``, or with ``nesterov``, ``x -= rate * (g + momentum * trace)``

    >>> opt = sgd(0.5, maximize=True)
    >>> opt.step(1.0, 2.0, opt.init(1.0))[0].item()
    2.0
    """
    return _make("sgd", _rules.Sgd, locals())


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
    norm_axes: MeshAxes = None,
    moment_bits: SupportsIndex = _FULL_BITS,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """RMSprop. Unlike in optax, ``eps`` is added outside the root by default.

    ``nu = decay * nu + (1 - decay) * g²; x -= rate * g / (sqrt(nu) + eps)``

    ``centered`` takes the square of the running mean off ``nu``. Where under 2⁻¹² of it is left, the state holds minus
    that rest, since a float32 ``nu`` would lose it. ``momentum`` acts on the change, rate included.

    >>> opt = rmsprop(1.0, decay=0.99, eps=0.01)
    >>> round(opt.step(0.0, 0.1, opt.init(0.0))[0].item(), 4)
    -5.0
    """
    return _make("rmsprop", _rules.RmsProp, locals())


def adagrad(
    learning_rate: Number | Schedule,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool = False,
    maximize: bool = False,
    norm_axes: MeshAxes = None,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """Adagrad.

    ``total += g²; x -= rate * g / sqrt(total + eps)``

    >>> opt = adagrad(1.0, initial_accumulator_value=9.0)
    >>> round(opt.step(0.0, 4.0, opt.init(0.0))[0].item(), 4)
    -0.8
    """
    return _make("adagrad", _rules.Adagrad, locals())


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
    norm_axes: MeshAxes = None,
    moment_bits: SupportsIndex = _FULL_BITS,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """Adam. At step t:

    ``mu = b1 * mu + (1 - b1) * g; nu = b2 * nu + (1 - b2) * g²``

    ``x -= rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)``

    >>> opt = adam(0.25)
    >>> round(opt.step(1.0, 3.0, opt.init(1.0))[0].item(), 4)
    0.75
    """
    return _make("adam", _rules.Adam, locals())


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
    norm_axes: MeshAxes = None,
    moment_bits: SupportsIndex = _FULL_BITS,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """`adam`, and ``x -= rate * weight_decay * x`` for the leaves that ``mask`` selects.

    ``mask`` is a tree of booleans (a prefix of the parameters will do), or a function of the parameters that gives one.

    >>> opt = adamw(0.5, weight_decay=0.5, mask={"w": True, "b": False})
    >>> params = {"w": 1.0, "b": 1.0}
    >>> params, _ = opt.step(params, {"w": 0.0, "b": 0.0}, opt.init(params))
    >>> params["w"].item(), params["b"].item()
    (0.75, 1.0)
    """
    return _make("adamw", _rules.Adam, locals())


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
    norm_axes: MeshAxes = None,
    moment_bits: SupportsIndex = _FULL_BITS,
    rounding: Rounding = "residual",
    seed: SupportsIndex = _FIRST_SEED,
) -> Optimizer:
    """Lion, with ``weight_decay`` and ``mask`` as in `adamw`.

    ``x -= rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * x); mu = b2 * mu + (1 - b2) * g``

    >>> opt = lion(0.25, weight_decay=0.0)
    >>> opt.step(1.0, -7.0, opt.init(1.0))[0].item()
    1.25
    """
    return _make("lion", _rules.Lion, locals())


def _make(function: str, kind: Any, arguments: Mapping[str, Any]) -> Optimizer:
    """The optimiser with a rule of this ``kind``, from all the ``arguments`` of its public function."""
    flags = {name: as_flag(function, name, value) for name, value in arguments.items() if name in _FLAGS}
    flags["momentum"] = arguments.get("momentum") is not None
    rule = kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind)})
    check_choice(function, "rounding", arguments["rounding"], get_args(Rounding))
    seed, is_stochastic = as_seed(function, arguments["seed"]), arguments["rounding"] == "stochastic"
    numbers, initial_values, dtypes = {}, {}, {}
    for name, value in arguments.items():
        if value is None and name in ("momentum", "clip_norm", *_DTYPES):
            continue
        if name in _DTYPES:
            dtypes[_DTYPES[name]] = as_moment_dtype(function, name, value)
        elif name in _INITIAL_VALUES:
            initial_values[_INITIAL_VALUES[name]] = as_number(function, name, value)
        elif name in _DECAYS:
            is_corrected = kind is _rules.Adam or flags.get("bias_correction", False)
            of_squares = "nu" in rule.moments and name in ("b2", "decay")
            numbers[name] = as_decay(function, name, value, is_corrected and name != "momentum", of_squares)
            numbers[f"1-{name}"] = 1 - numbers[name]  # In float32, 1 - 0.999 would have four right digits.
        elif name in _SCHEDULED and callable(value):
            numbers[name] = value
        elif name in (*_SCHEDULED, "eps", "eps_root", "clip_norm"):
            numbers[name] = as_number(function, name, value, most=math.inf if name == "clip_norm" else None)
    chosen_dtypes = [name for name in arguments if _DTYPES.get(name) in dtypes]
    bits = as_moment_bits(function, arguments.get("moment_bits", _FULL_BITS), rule, chosen_dtypes)
    return Optimizer(
        _name=function,
        _moments=Moments(rule.moments, dtypes, initial_values, bits, keeps_residual=not is_stochastic),
        _rule=rule,
        _numbers=numbers,
        _mask=arguments.get("mask"),
        _skip_nonfinite=flags["skip_nonfinite"],
        _maximize=flags["maximize"],
        _norm_axes=as_mesh_axes(function, arguments["norm_axes"]),
        _seed=seed if is_stochastic else None,
    )
