"""Activations, gates, norms and losses: each is one kernel forward and one backward, and accurate at the extremes."""

from apitensor.nn._activations import (
    elu,
    gelu,
    leaky_relu,
    mish,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    squared_relu,
    tanh,
)
from apitensor.nn._derivatives import dmax, dmin, dmse, dsigmoid, dtanh, mse
from apitensor.nn._fuse import fuse
from apitensor.nn._gates import geglu, lstm_gates, swiglu
from apitensor.nn._losses import cross_entropy, linear_cross_entropy
from apitensor.nn._norms import layer_norm, normalize, rms_norm

__all__ = [
    "cross_entropy",
    "dmax",
    "dmin",
    "dmse",
    "dsigmoid",
    "dtanh",
    "elu",
    "fuse",
    "geglu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "lstm_gates",
    "mish",
    "mse",
    "normalize",
    "relu",
    "relu6",
    "rms_norm",
    "sigmoid",
    "silu",
    "softplus",
    "squared_relu",
    "swiglu",
    "tanh",
]
