"""Calls into SciPy, scikit-learn and array-api-extra, as expressions in the arrays of `DATA`."""

import array_api_extra as xpx
import numpy as np
from scipy import integrate, signal, stats
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_validate
from sklearn.preprocessing import StandardScaler

LIBRARIES = {"np": np, "xpx": xpx, "stats": stats, "signal": signal, "integrate": integrate}
LIBRARIES |= {thing.__name__: thing for thing in (Ridge, cross_validate, StandardScaler)}

rng = np.random.default_rng(7)
DATA = {
    "a": rng.normal(size=24),
    "b": rng.normal(size=24),
    "X": rng.normal(size=(24, 3)),
    "labels": np.arange(24) % 3,
}

# The libraries' own tests cover the rest: see tests/standard/consumer_suites.py.
SCIPY = [
    "stats.zscore(a)",
    "signal.oaconvolve(X.T.reshape((72,)), b[:3])",
    "signal.resample(a, 12)",
    "signal.zpk2tf(*signal.tf2zpk(a[:4], b[:4]))",  # by `roots` and `convolve`, if the namespace has them
    "stats.false_discovery_control(1 / (1 + a * a))",  # by `put_along_axis`
    "integrate.tanhsinh(lambda x: np.e ** (-x * x), 0 * a[0], np.inf, maxlevel=3).integral",
]
SCIKIT_LEARN = [
    "a[0] + cross_validate(Ridge(solver='svd'), X, a, cv=2)['test_score'].sum().item()",
    "StandardScaler().fit_transform(X)",
]
ARRAY_API_EXTRA = [
    "xpx.at(a)[2:5].set(0.0, copy=True)",
    "xpx.at(a, a > 0).add(1.0, copy=True)",
    "xpx.apply_where(a > 0, a, lambda x: x * x, fill_value=0.0)",
    "xpx.atleast_nd(a, ndim=2)",
    "xpx.cov(X.T)",
    "xpx.create_diagonal(a[:3], offset=1)",
    "xpx.isclose(a, a + 1e-9)",
    "xpx.kron(a[:2], b[:3])",
    "xpx.one_hot(labels, 3)",
    "xpx.pad(a, 2)",
    "xpx.sinc(a)",
]


def evaluate(call, convert):
    """The parts of the result of `call`, on arrays made by `convert`."""
    with config_context(array_api_dispatch=True):
        result = eval(call, {**LIBRARIES, **{name: convert(array.copy()) for name, array in DATA.items()}})
    return result if isinstance(result, tuple) else (result,)
