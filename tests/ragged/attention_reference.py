"""Problems for `attention`, and their answers from NumPy and from JAX's dense attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor import ragged
from apitensor.ragged import Ragged
from tests.support import ON_GPU

_SPARE_ROWS = 3


@dataclasses.dataclass
class Problem:
    q: jax.Array
    k: jax.Array
    v: jax.Array
    cotangent: jax.Array
    query_offsets: np.ndarray
    key_offsets: np.ndarray
    options: dict

    @classmethod
    def draw(cls, query_lengths, key_lengths, heads, width, dtype, masks_keys=False, **options):
        rng = np.random.default_rng(0)
        offsets = [np.r_[0, np.cumsum(lengths)].astype(np.int32) for lengths in (query_lengths, key_lengths)]
        shapes = [(side[-1] + _SPARE_ROWS, count, width) for side, count in zip(offsets, heads, strict=True)]
        arrays = [jnp.asarray(rng.normal(size=shapes[side]).astype(jnp.dtype(dtype))) for side in (0, 1, 1, 0)]
        return cls(*arrays, *offsets, options | ({"key_mask": rng.random(shapes[1][0]) < 0.7} if masks_keys else {}))

    @property
    def dtype(self):
        return self.q.dtype

    @property
    def scale(self):
        return self.options.get("scale", self.q.shape[2] ** -0.5)

    def attend(self, q, k, v, **options):
        """With offsets that are traced, inside `jit`."""
        offsets = jax.lax.optimization_barrier((self.query_offsets, self.key_offsets, self.key_offsets))
        return ragged.attention(*map(Ragged, (q, k, v), offsets), **self.options, **options).values

    def compiled(self, attend=None):
        """A function of q, k, v and the cotangent, which gives the result and the three gradients."""

        def run(q, k, v, cotangent):
            result, pull_back = jax.vjp(attend or self.attend, q, k, v)
            return result, *pull_back(cotangent)

        return jax.jit(run)

    def run(self, attend=None):
        return self.compiled(attend)(self.q, self.k, self.v, self.cotangent)

    def allowed(self):
        """``[queries, keys]``, from the definition."""
        allowed, (left, right) = np.zeros((len(self.q), len(self.k)), bool), self.options.get("window", (None, None))
        bounds = (self.query_offsets[:-1], self.query_offsets[1:], self.key_offsets[:-1], self.key_offsets[1:])
        for query_start, query_end, key_start, key_end in zip(*bounds, strict=True):
            n, m = query_end - query_start, key_end - key_start
            ahead = np.arange(m) - (np.arange(n) + m - n)[:, None]
            inside = (ahead >= -(np.inf if left is None else left)) & (ahead <= (np.inf if right is None else right))
            allowed[query_start:query_end, key_start:key_end] = inside & ~(
                self.options.get("causal", False) & (ahead > 0)
            )
        return allowed & self.options.get("key_mask", True)

    def attend_densely(self, q, k, v, scale=None):
        allowed, (k, v) = self.allowed(), (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
        logits = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") * (self.scale if scale is None else scale)
        weights = jax.nn.softmax(jnp.where(allowed, logits, -1e30)) * allowed
        return jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")


def in_float64(problem):
    """The result and the three gradients."""
    q, k, v, cotangent = (np.float64(x).swapaxes(0, 1) for x in (problem.q, problem.k, problem.v, problem.cotangent))
    group, allowed = len(q) // len(k), problem.allowed()
    k, v = k.repeat(group, 0), v.repeat(group, 0)
    logits = np.where(allowed, q @ k.mT * problem.scale, -1e300)
    weights = np.exp(logits - logits.max(2, keepdims=True)) * allowed
    weights /= np.maximum(weights.sum(2, keepdims=True), 1)
    slopes = weights * (cotangent @ v.mT)
    slopes = (slopes - weights * slopes.sum(2, keepdims=True)) * problem.scale
    of_keys = (x.reshape(-1, group, *x.shape[1:]).sum(1) for x in (slopes.mT @ q, weights.mT @ cotangent))
    return [x.swapaxes(0, 1) for x in (weights @ v, slopes @ k, *of_keys)]


def dense_attention(problem):
    """The same from `jax.nn.dot_product_attention`, in the problem's dtype."""
    if problem.dtype == "float16" and not ON_GPU and jax.__version_info__ < (0, 12):
        pytest.skip("this JAX's own attention refuses float16 on a CPU")
    allowed = problem.allowed()

    def attend(q, k, v):
        with jax.default_matmul_precision(problem.options.get("precision")):
            result = jax.nn.dot_product_attention(q, k, v, mask=allowed, scale=problem.scale)
        return jnp.where(allowed.any(1)[:, None, None], result, 0)

    return problem.run(attend)
