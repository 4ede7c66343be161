"""The norms and the cross-entropy with their gradients, in NumPy's float64."""

import numpy as np
from scipy import special

from tests.support import rounded

TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-12}
DEFAULT_EPS = {"layer_norm": 1e-5, "rms_norm": 1e-6, "normalize": 1e-12}


def normal(*shape, dtype="float32", seed=0):
    return rounded(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def norm(name, x, cotangent, scale=1.0, offset=0.0, eps=None):
    """The result, and the gradients of x, the scale and the offset."""
    eps, pull, leading = DEFAULT_EPS[name] if eps is None else eps, cotangent * scale, tuple(range(x.ndim - 1))
    if name == "layer_norm":
        x, pull = x - x.mean(-1, keepdims=True), pull - pull.mean(-1, keepdims=True)
    if name == "normalize":
        size = np.maximum(length := np.linalg.norm(x, axis=-1, keepdims=True), eps)
        along = (pull * x / size).sum(-1, keepdims=True) * (length >= eps)
    else:
        size = np.sqrt((x * x).mean(-1, keepdims=True) + eps)
        along = (pull * x / size).mean(-1, keepdims=True)
    unit = x / size
    return unit * scale + offset, (pull - unit * along) / size, (cotangent * unit).sum(leading), cotangent.sum(leading)


def cross_entropy(logits, labels, weights=None, smoothing=0.0):
    """Each row's loss, and the gradient of their weighted sum, by default the mean. A negative label is ignored."""
    is_counted, classes = labels >= 0, logits.shape[-1]
    logs = special.log_softmax(np.where(is_counted[..., None], logits, 0), axis=-1)
    targets = (1 - smoothing) * (np.arange(classes) == labels[..., None]) + smoothing / classes
    losses = -(targets * np.where(targets > 0, logs, 0)).sum(-1) * is_counted
    weights = is_counted * (1 / max(is_counted.sum(), 1) if weights is None else weights)
    return losses, (np.exp(logs) - targets) * weights[..., None]


def linear_cross_entropy(x, w, bias, labels, weights=None, smoothing=0.0):
    """Each row's loss, and the gradients of x, w and the bias."""
    x = np.where(labels[..., None] >= 0, x, 0)
    losses, slopes = cross_entropy(x @ w.T + bias, labels, weights, smoothing)
    matrix = slopes.reshape(-1, len(w))
    return losses, slopes @ w, matrix.T @ x.reshape(len(matrix), -1), matrix.sum(0)


def labels_for(*shape, classes):
    """Every fourth is ignored. The first class and the last are among them."""
    labels = np.random.default_rng(shape).integers(0, classes, shape).astype(np.int32)
    labels.flat[1::4], labels.flat[0], labels.flat[-1] = -100, 0, classes - 1
    return labels
