"""Calls into SciPy, scikit-learn and array-api-extra, as expressions in the arrays of `DATA`."""

import array_api_extra as xpx
import numpy as np
from scipy import cluster, fft, integrate, signal, special, stats
from sklearn import config_context, metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_validate
from sklearn.preprocessing import MinMaxScaler, StandardScaler

LIBRARIES = {
    **{"xpx": xpx, "stats": stats, "special": special, "fft": fft, "signal": signal, "cluster": cluster},
    **{"integrate": integrate, "metrics": metrics, "PCA": PCA, "Ridge": Ridge, "MinMaxScaler": MinMaxScaler},
    **{"StandardScaler": StandardScaler, "LinearDiscriminantAnalysis": LinearDiscriminantAnalysis},
    **{"np": np, "cross_validate": cross_validate},
}

rng = np.random.default_rng(7)
DATA = {
    "a": rng.normal(size=24),
    "b": rng.normal(size=24),
    "p": rng.uniform(0.1, 0.9, size=24),
    "X": rng.normal(size=(24, 3)),
    "labels": np.arange(24) % 3,
    "guesses": rng.integers(0, 3, size=24),
}

SCIPY = [
    "stats.zscore(a)",
    "stats.gmean(p)",
    "stats.hmean(p)",
    "stats.skew(a)",
    "stats.kurtosis(a)",
    "stats.moment(a, order=3)",
    "stats.sem(a)",
    "stats.variation(p)",
    "stats.entropy(p)",
    "stats.tmean(a, (-1, 1))",
    "stats.circmean(a)",
    "stats.ttest_ind(a, b)[:2]",
    "stats.pearsonr(a, b)[:2]",
    "special.logsumexp(a)",
    "special.softmax(a)",
    "special.log_softmax(a)",
    "special.erf(a)",
    "special.expit(a)",
    "special.gammaln(p)",
    "special.xlogy(a, p)",
    "fft.fft(a)",
    "fft.irfft(fft.rfft(a))",
    "fft.fftn(X)",
    "fft.dct(a)",
    "fft.fftshift(a)",
    "signal.fftconvolve(a, b)",
    "signal.convolve(a, b[:5])",
    "signal.oaconvolve(X.T.reshape((72,)), b[:3])",
    "signal.hilbert(a)",
    "signal.detrend(a)",
    "signal.resample(a, 12)",
    "cluster.vq.whiten(X)",
    "cluster.vq.vq(X, X[:3, :])",
    "integrate.trapezoid(a, dx=0.5)",
    "integrate.cumulative_trapezoid(a)",
    "integrate.tanhsinh(lambda x: np.e ** (-x * x), 0 * a[0], np.inf).integral",
]
SCIKIT_LEARN = [
    "PCA(2, svd_solver='full').fit_transform(X)",
    "Ridge(solver='svd').fit(X, a).predict(X)",
    "LinearDiscriminantAnalysis().fit(X, labels).predict_proba(X)",
    "a[0] + cross_validate(Ridge(solver='svd'), X, a, cv=2)['test_score'].sum().item()",
    "MinMaxScaler().fit_transform(X)",
    "StandardScaler().fit_transform(X)",
    "metrics.accuracy_score(labels, guesses)",
    "metrics.f1_score(labels, guesses, average=None)",
    "metrics.r2_score(a, b)",
    "metrics.mean_squared_error(X, X * X, multioutput='raw_values')",
    "metrics.mean_absolute_error(a, b)",
    "metrics.pairwise.cosine_similarity(X)",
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
