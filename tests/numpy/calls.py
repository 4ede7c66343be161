"""Calls of every name that NumPy and `jax.numpy` share, as expressions in the arrays of `DATA`."""

import numpy as np

rng = np.random.default_rng(14)
DATA = {
    "m": rng.normal(size=(3, 4)),
    "t": rng.normal(size=(2, 4, 3)),
    "v": rng.normal(size=4),
    "u": rng.uniform(0.1, 0.9, size=4),
    "w": rng.normal(size=7),
    "s": rng.normal(size=(3, 3)),
    "i": np.array([4, 1, 1, 5, 0, 4, 3]),
    "j": np.array([2, -1, 2, 0]),
    "b": np.array([True, False, True, True]),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.5]),
    "gaps": np.array([[1.5, np.nan, -2, 7], [np.nan, np.nan, 3, 0.25], [4, np.nan, 1, 2]]),
    "z": np.array([0.5 + 1j, 1 - 2j, -3, 1 + 1j]),
    "big": np.array([2**60 + 1, 3, -(2**55) - 5]),
}


def calls(text):
    return [call.strip() for line in text.splitlines() for call in line.split(";") if call.strip()]


def each(names, *forms):
    return [form.replace("F", name) for name in names.split() for form in forms]


ELEMENTWISE = [
    *each("abs absolute acos arccos asin arcsin asinh arcsinh atan arctan atanh arctanh ceil cos cosh", "xp.F(u)"),
    *each("exp expm1 floor log log10 log1p log2 negative positive reciprocal sign signbit sin sinh sqrt", "xp.F(u)"),
    *each("square tan tanh trunc deg2rad radians rad2deg degrees i0 sinc spacing frexp", "xp.F(u)"),
    *each("acosh arccosh", "xp.F(u + 1)"),
    *each("cbrt exp2 fabs rint modf isfinite isinf isnan isneginf isposinf", "xp.F(odd)"),
    *each("conj conjugate real imag angle iscomplex isreal sort_complex", "xp.F(z)"),
    *each("add subtract multiply divide true_divide floor_divide remainder mod fmod divmod pow power", "xp.F(u, v)"),
    *each("float_power atan2 arctan2 copysign hypot logaddexp logaddexp2 nextafter", "xp.F(u, v)"),
    *each("equal not_equal less less_equal greater greater_equal maximum minimum fmax fmin heaviside", "xp.F(odd, v)"),
    *each("bitwise_and bitwise_or bitwise_xor gcd lcm fmod", "xp.F(big, 6)"),
    *each("left_shift right_shift bitwise_left_shift bitwise_right_shift", "xp.F(big, 2)"),
    *each("invert bitwise_not bitwise_invert bitwise_count", "xp.F(big)"),
    *each("logical_and logical_or logical_xor", "xp.F(b, v > 0)"),
    *calls("""
    xp.logical_not(b); xp.ldexp(v, j); xp.ldexp(v, 3); xp.float_power(j, 2); xp.angle(z, deg=True); xp.cbrt(i)
    xp.rint(i); xp.add(v, [0.1, 0.2, 0.3, 0.4]); xp.add(j, j, dtype='float64'); xp.round(m, 2); xp.around(m * 100, -1)
    xp.round(z, 1); xp.round(i * 5, -1); xp.round(big, -1)[1:2]; xp.round(i, 1); xp.clip(m, a_min=0, a_max=1)
    xp.clip(v, None, u); xp.nan_to_num(odd); xp.nan_to_num(odd, nan=np.inf, posinf=1); xp.nan_to_num(i)
    xp.isclose(v, v + 1e-7); xp.allclose(v, u); xp.array_equal(v, v); xp.array_equiv(m * 0 + v, v); xp.array_equiv(w, v)
    xp.astype(m, 'float32'); xp.add.outer(v, m); xp.subtract.outer(v, 2); xp.add.reduce(m); xp.multiply.reduce(m, None)
    xp.maximum.reduce(m, 1); xp.subtract.reduce(m, 1, initial=2); xp.logaddexp.reduce(t, (0, 2), keepdims=True)
    xp.logical_and.reduce(m > 0); xp.bitwise_and.reduce(i, where=i > 3); xp.hypot.reduce(m[:0]); xp.logical_or.reduce(j)
    xp.gcd.reduce(i * 6); xp.add.accumulate(m, 1); xp.minimum.accumulate(w); xp.divide.accumulate(m)
    xp.logical_xor.accumulate(b)
    """),
]
REDUCTIONS = [
    *each("sum prod mean std var max min amax amin ptp argmax argmin cumsum cumprod median average", "xp.F(m, 1)"),
    *each("all any count_nonzero", "xp.F(m > 0, 0)"),
    *each("nansum nanprod nancumsum nancumprod nanmax nanmin nanmean nanvar nanstd nanmedian", "xp.F(gaps, 0)"),
    *each("nanargmax nanargmin nanmean nanmax", "xp.F(gaps, 1, keepdims=True)", "xp.F(i)"),
    *each("sum prod max min", "xp.F(m, 1, initial=0.5, where=b)"),
    *each("mean var std", "xp.F(m, 1, where=b)"),
    *each(
        "lower higher nearest midpoint inverted_cdf averaged_inverted_cdf",
        "xp.quantile(i, [0, .25, .6, 1], method='F')",
    ),
    *each("closest_observation interpolated_inverted_cdf hazen weibull", "xp.quantile(i, [0, .25, .6, 1], method='F')"),
    *each("median_unbiased normal_unbiased", "xp.quantile(i, [0, .25, .6, 1], method='F')"),
    *calls("""
    xp.cumulative_sum(v, include_initial=True); xp.cumulative_prod(v); xp.cumsum(m); xp.max(m[:0], 0, initial=-1)
    xp.all(v > 0, where=~b); xp.std(m, ddof=1); xp.var(m, 0, mean=v[None]); xp.nanvar(gaps, 0, ddof=2); xp.nanstd(z)
    xp.mean(i, dtype='int64'); xp.sum([v, u], 0); xp.nanmin(gaps, 0, initial=2); xp.median(t, (0, 2), keepdims=True)
    xp.median(i[1:]); xp.median(odd); xp.median(odd[1:2]); xp.quantile(m, 0.3); xp.percentile(t, [[10, 90]], (0, 2))
    xp.quantile(gaps, u, 0, keepdims=True); xp.nanquantile(gaps, u, 0); xp.nanpercentile(gaps, 30, 1, method='lower')
    xp.average(m, 1, u, True); xp.average(t, (2, 1), m * m); xp.average(m, 0, returned=True); xp.average(j, weights=u)
    xp.cov(m); xp.cov(v, u, bias=True); xp.cov(m, rowvar=False); xp.cov(m, fweights=j + 2, aweights=u); xp.cov(z)
    xp.corrcoef(m); xp.corrcoef(z, v); xp.histogram(w); xp.histogram(w, 3, (-1, 1), True); xp.histogram(i, [0, 1, 5])
    xp.histogram(i, 2, weights=w); xp.histogram(i, 2, weights=i); xp.histogram(v[:1], 2); xp.histogram_bin_edges(m, 4)
    xp.histogram2d(v, u, (2, 3)); xp.histogramdd(m.T, 2, density=True, weights=u); xp.histogram2d(v, u, [-2, 0, 0.5, 2])
    xp.histogram(big, 2); xp.digitize(w, [-1, 0, 0.5]); xp.digitize(i, [4, 3, 1], True)
    """),
]
MATHEMATICS = [
    *each("full same valid", "xp.convolve(w, v, 'F')", "xp.correlate(z, w, 'F')"),
    *calls("""
    xp.convolve(big, [1, -1], 'same'); xp.correlate(i, j, 'same'); xp.convolve(j, i, 'same'); xp.diff(m, 2, 1)
    xp.ediff1d(m, 9, [1, 2]); xp.gradient(m); xp.gradient(i, 0.1, edge_order=2); xp.gradient(v[:2], 2.0)
    xp.gradient(m, u.cumsum(), axis=1, edge_order=2); xp.trapezoid(m, u); xp.trapezoid(m, dx=0.1, axis=0)
    xp.interp(w, [-1, 0, 0.3], [0.1, 2, -3]); xp.interp(w, u.cumsum(), z, -1, 7); xp.interp(w, v, u, period=1.5)
    xp.interp(odd, [0, 1], [1, 2]); xp.unwrap(w * 5); xp.unwrap(i, period=4); xp.unwrap(m * 9, 8, 0); xp.dot(m, v)
    xp.dot(t, m); xp.dot(v, v); xp.dot(2.0, m); xp.outer(m, v); xp.inner(m, m); xp.vdot(z, v + 1j); xp.matmul(m, v)
    xp.vecdot(z, m); xp.matvec(m, z); xp.vecmat(z, t); xp.tensordot(m, t[0], 1); xp.kron(m, v)
    xp.cross(m, s[0], axisa=0); xp.cross(s, s.T, axis=0); xp.trace(t, 1, 2, 1); xp.trace(s); xp.vander(j)
    xp.vander(j.astype('int8') * 50); xp.interp(u, [0, 1], odd[1:2].repeat(2)); xp.diff(v, append=[0.1])
    xp.vander(v, 2, True); xp.einsum('bij,ki->bkj', t, m, optimize=True); xp.einsum(m, [0, 1], v, [1])
    xp.einsum(t, [..., 1], [1, ...]); xp.einsum('i,i', j, j, dtype='float64'); xp.polyval(v, m); xp.polyval(big, 2)
    xp.polyadd(v, w); xp.polysub(j, i); xp.polymul(j, i); xp.polydiv(i, j); xp.polydiv(v, w); xp.polyder(i, 2)
    xp.polyint(j, 2, [1, 2]); xp.polyint(v); xp.poly(v); xp.poly(s); xp.sort(abs(xp.roots(v))); xp.polyfit(i, w, 2)
    xp.polyfit(v, m.T, 1, w=u, cov=True); xp.packbits(i > 1)
    xp.unpackbits(i.astype('uint8'), count=-3, bitorder='little')
    """),
]
SHAPES = [
    *each("atleast_1d atleast_2d atleast_3d", "xp.F(v)", "xp.F(m, t)"),
    *each("fliplr flipud rot90 transpose permute_dims matrix_transpose ravel copy diagonal diag tril triu", "xp.F(m)"),
    *each("stack concat concatenate hstack vstack dstack column_stack", "xp.F((v, u))", "xp.F(t)"),
    *each("zeros_like ones_like", "xp.F(m)", "xp.F(m, 'int8', shape=2)"),
    *calls("""
    xp.array(m, 'float32', ndmin=3); xp.asarray(m, 'float64'); xp.asarray(m.T, order='C'); xp.asarray(m.T, order='F')
    xp.asarray(m, order='F'); xp.full_like(m, v); xp.empty_like(m)[:0]; xp.triu(m, 1); xp.concatenate([m, m], 1)
    xp.concatenate(t, None, dtype='float32'); xp.concatenate((v, [1.0])); xp.stack([v, u], 1)
    xp.transpose(t, (1, 2, 0)); xp.ravel(t, 'F'); xp.ravel(m.T, 'F'); xp.ravel(m[:, ::2]); xp.reshape(t, (4, -1), 'F')
    xp.reshape(m.T, (2, 6), order='F'); xp.squeeze(m[None, :1]); xp.expand_dims(m, 1); xp.flip(m, 1); xp.roll(m, 1, 0)
    xp.moveaxis(t, 0, -1); xp.swapaxes(t, 0, -1); xp.rollaxis(t, 2); xp.rollaxis(t, 0, 3); xp.rot90(t, 2); xp.unstack(m)
    xp.rot90(t, -1, (2, 0)); xp.diagonal(t, 1, 2, 1); xp.diag(odd, -1); xp.diag(m, 1); xp.diagflat(m[:2, :2], 1)
    xp.broadcast_to(v, (2, 4)); xp.broadcast_arrays(m, v); xp.split(m, 2, 1); xp.split(w, [2, -2, 9])
    xp.array_split(w, 3); xp.hsplit(v, 2); xp.vsplit(m, [1]); xp.dsplit(t, 3); xp.block([[s, m], [w]])
    xp.block([v, 1.0]); xp.append(m, v); xp.append(m, [v], 0); xp.tile(v, reps=(2, 2)); xp.repeat(m, [1, 0, 2], 0)
    xp.resize(v, (3, 3)); xp.delete(m, 1, 0); xp.delete(m, slice(1, None, 2)); xp.delete(v, [True, False, True, True])
    xp.delete(v, []); xp.insert(m, 1, 9, 1); xp.insert(m, -1, v, 0); xp.insert(m, 1, s[0], 1)
    xp.insert(v, [3, 0, 3], s[0]); xp.insert(m, [1], s, 1); xp.pad(m, 1); xp.pad(i, 9, 'reflect')
    xp.pad(m, ((1, 0), (0, 2)), constant_values=((1, 2), (3, 4))); xp.pad(i, (2, 1), constant_values=7.0)
    xp.pad(m, 2, 'linear_ramp', end_values=5); xp.pad(v, 3, 'wrap'); xp.pad(m, 1, 'mean', stat_length=2)
    xp.take(m, [11, -1]); xp.take(m, i, 1, mode='wrap'); xp.take(v, j, mode='clip'); xp.take_along_axis(v, j, 0)
    xp.compress([0, 1], m, 0); xp.choose(j % 3, [v, 2, m]); xp.choose(j, [v, u], mode='clip')
    xp.select([m > 1, b], [v, 7], -1); xp.where(b, v, [0.1] * 4); xp.unravel_index(i, (2, 3)); xp.sort(m, None)
    xp.ravel_multi_index((j, j), (3, 3), 'wrap'); xp.argsort(i, kind='stable'); xp.partition(w, 2)[2]
    xp.isin(i, [1, 3]); xp.argpartition(m, 1, 0)[1]; xp.lexsort((w, i)); xp.searchsorted(xp.sort(w), v, 'right')
    xp.meshgrid(v, w); xp.meshgrid(v, w, u, sparse=True); xp.ix_(j, i); xp.linspace(v, u, 3, axis=1)
    xp.geomspace(u, 7, 3); xp.logspace(v, 1, 3); xp.r_[v, 0, u]; xp.c_[v, u]; xp.r_['0,2', v, u]; xp.r_['1,2,0', v, u]
    xp.apply_along_axis(xp.diag, 1, t); xp.apply_along_axis(xp.sum, 0, m); xp.apply_over_axes(xp.sum, t, [0, 2])
    xp.vectorize(lambda a, k: a * k + 1)(m, k=v); xp.vectorize(lambda a: (a.sum(), a[::-1]), signature='(n)->(),(n)')(m)
    xp.piecewise(v, [b], [1, 2]); xp.piecewise(w, [w < 0, w > 1], [lambda x: -x, 5, xp.exp])
    """),
]
LINALG = [
    *each(
        "det inv slogdet svdvals matrix_norm matrix_rank pinv cond norm vector_norm trace diagonal", "xp.linalg.F(s)"
    ),
    *each("matmul cross vecdot solve tensordot", "xp.linalg.F(s, s.T)"),
    *each("fft ifft rfft irfft hfft ihfft", "xp.fft.F(m, 6, 0)"),
    *each("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift", "xp.fft.F(m)"),
    *calls("""
    xp.linalg.cholesky(s @ s.T); xp.linalg.eigh(s, 'U')[0]; xp.linalg.eigvalsh(s, UPLO='U')
    xp.linalg.matrix_power(s, 2); xp.sort(abs(xp.linalg.eig(s)[0])); xp.sort(abs(xp.linalg.eigvals(s)))
    abs(xp.linalg.qr(m, 'r')); xp.linalg.outer(v, u); xp.linalg.svd(m, False)[1]; xp.linalg.svd(m, compute_uv=False)
    xp.linalg.matrix_rank(m, 1.0); xp.linalg.matrix_rank(v); xp.linalg.pinv(m, 0.5); xp.linalg.norm(v, 1)
    xp.linalg.norm(t); xp.linalg.norm(t, 1, (2, 0), True); xp.linalg.norm(m, axis=1); xp.linalg.cond(s, 1)
    xp.linalg.cond(s * 0); xp.linalg.lstsq(m.T, v); xp.linalg.lstsq(m, s, rcond=-1); xp.linalg.multi_dot([s, m, v])
    xp.linalg.tensorinv(s[:, None], 2); xp.linalg.tensorsolve(s, s[0]); xp.linalg.matrix_transpose(t)
    """),
]
# These have no array among their arguments, or take only its shape.
CREATION = [
    *each("bartlett blackman hamming hanning identity tri tril_indices triu_indices diag_indices", "xp.F(4)"),
    *each("tril_indices_from triu_indices_from diag_indices_from", "xp.F(np.eye(3))"),
    *calls("""
    xp.zeros((2, 3), 'int8'); xp.ones((2, 3), float, 'F'); xp.empty(0, int); xp.ndarray((0, 2), 'int8')
    xp.full(2, [1, 2], float); xp.eye(2, M=3, k=1); xp.tri(2, 3, -1, bool); xp.arange(1, 7, 2, float); xp.linspace(0, 1)
    xp.linspace(0, 1, 4, False, True); xp.logspace(0, 3, 4, base=2); xp.geomspace(-1, -1000, 4); xp.kaiser(5, 2.5)
    xp.indices((2, 3)); xp.indices((2, 3), sparse=True); xp.mgrid[0:2, 0:1:3j]; xp.mgrid[1:4]; xp.ogrid[:2, 1:2:0.5]
    xp.r_[1:4, 0.5, 0:1:3j]; xp.c_[1:3, 3:5]; xp.mask_indices(3, xp.triu, 1)
    xp.fromfunction(lambda a, b: a * 2 + b, (2, 3)); xp.fromiter(range(3), float); xp.frombuffer(b'abcd', 'int16')
    xp.fromstring('1, 2', sep=','); xp.fft.fftfreq(4, 0.1); xp.fft.rfftfreq(5, 2); xp.tril_indices(3, -1, 2)
    """),
]
METHODS = calls("""
    m.argmax(); m.argmin(0, keepdims=True); t.transpose(); t.transpose(0, 2, 1); t.transpose((2, 0, 1)); m.T.ravel()
    m.ravel(); m.flatten(); m.copy('F'); m.flatten('F'); m[None, :, :1].squeeze(); m[:1, :1].squeeze(1); m.std()
    m.prod(0); m.view(); m.var(1, ddof=1, keepdims=True); m.clip(-0.5, 0.5); i.clip(max=2.5); m.view(float)
    m.view('int16'); z.view(float); odd.view(complex); m.astype(dtype='float32'); z.real; m.imag; z.conj()
    z.conjugate(); m.cumsum(1); v.cumprod(); w.argsort(); w.argpartition(1)[1]; m.dot(v); m.diagonal(1); s.trace()
    m.swapaxes(0, 1); m.take([1], 1); v.repeat(2); m.round(1); m.reshape(2, 6, order='F'); (j % 2).choose([v, u])
    m.compress([1, 0], 0); u.cumsum().searchsorted(1.0); m.T.flat[2:7]; divmod(m, 0.5); divmod(7, i + 1); round(v[0], 1)
    np.std(m, 0); np.argmax(m); np.clip(m, 0, None); np.cumsum(m, 1); np.reshape(m, (2, 6)); np.take(v, j)
    np.round(m, 1); np.argsort(w); np.sum(m, where=b)
""")
WRITES = calls("""
    xp.add(v, u, v); xp.multiply(v, 2, out=m); xp.sqrt(u, out=m[1], where=b); xp.add(w[1:], w[:-1], out=w[1:])
    xp.divmod(u, 0.25, out=(v, None)); xp.less(v, u, out=b); xp.sum(m, 0, out=v); xp.mean(m, 0, None, u)
    xp.cumsum(v, out=v); xp.matmul(s, m, out=m); xp.dot(m.T, s[0], v); xp.outer(s[0], v, m)
    xp.einsum('ij->j', m, out=v); xp.clip(m, 0, 1, m); xp.take(w, j, out=v); xp.concatenate([v, s[0]], out=w)
    xp.round(v, 1, v); xp.nanmax(gaps, 0, v); xp.isposinf(odd, b); m.max(0, out=v); xp.add.reduce(m, out=v)
    xp.nan_to_num(odd[1:], copy=False); xp.copyto(m, v); xp.copyto(m, 0, where=b); xp.copyto(j, v * 3, 'unsafe')
    xp.put(m.T, [1, -2, 5], [7, 8]); xp.put(v, 9, 1.0, 'clip'); m.put(j[:2], v[:2]); m[1].fill(2)
    xp.put_along_axis(m, j[:3, None], 0, 1); xp.put_along_axis(m, i[:2], v[:2], None); xp.place(m, m > 0, [7, 8])
    i.fill(2.0); xp.fill_diagonal(m, 0); xp.fill_diagonal(m.T, v)
    xp.fill_diagonal(m.reshape(6, 2), [1, 2, 3], wrap=True); m.sort(); m.T[1:].sort(0); w.partition(range(7))
    m.T.flat.__setitem__(slice(1, None, 5), 3); xp.add.at(v, j, u); xp.add.at(m, (j, j), 1)
    xp.subtract.at(m.T, j, s[0]); xp.add.at(big, [0, 0], 1); xp.multiply.at(m, (slice(1, 3), j), u)
    xp.maximum.at(v, j, u); xp.negative.at(v, j); xp.divide.at(v, j, u); xp.bitwise_xor.at(i, j, 3)
    xp.add.at(w, 2, 1.5); v.__setitem__(b, xp.round(xp.sinc(v[b]), 2) + xp.cbrt(xp.ldexp(xp.float_power(v[b], 2), 1)))
    odd.__setitem__(b, xp.nan_to_num(odd[b], posinf=1, neginf=2) * xp.isclose(v[b], v[b]))
""")
# The shape or the dtype of these depends on the data.
EAGER = [
    *each("nonzero where flatnonzero argwhere", "xp.F(m > 0)"),
    *each("unique unique_counts bincount", "xp.F(i)"),
    *each("union1d intersect1d setdiff1d setxor1d", "xp.F(i, j)"),
    *calls("""
    xp.sort(xp.unique_values(i)); xp.unique_all(i).counts; xp.unique_inverse(i).inverse_indices.max()
    xp.unique(gaps, True, True, True); xp.unique(gaps, equal_nan=False); xp.unique(m > 0, True, True, True, 1)
    xp.unique(v[:0], return_counts=True); (m > 0).nonzero(); xp.intersect1d(i, j + 2, return_indices=True)
    xp.setdiff1d(w, v, True); xp.bincount(i, minlength=9); xp.bincount(i, w); xp.bincount(i, i); xp.extract(m > 0, m)
    xp.compress(b, m, 1); xp.trim_zeros(j); xp.trim_zeros(j[::-1], 'b'); xp.ix_(b, j); xp.histogram(w, 'auto')
    xp.sort(xp.roots(xp.append(xp.poly(v), 0))).real; xp.poly(xp.concat([z, z.conj()])); xp.polymul(j[::-1], i)
    xp.polydiv(xp.polymul(j, i), j); xp.linalg.lstsq(m.T * 0, v); xp.from_dlpack(v) + 0
    xp.vectorize(lambda a: a if a > 0 else 0.1)(m)
    """),
]
# These give no array.
QUESTIONS = [
    *each("shape ndim size iscomplexobj isrealobj iterable isscalar", "xp.F(m)", "xp.F(z[0])"),
    *each("bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 int_ uint float16", "xp.dtype(xp.F)"),
    *each("float32 float64 single double complex64 complex128 csingle cdouble object_", "xp.dtype(xp.F)"),
    *each("generic number integer signedinteger unsignedinteger inexact floating", "xp.issubdtype(m.dtype, xp.F)"),
    *each("complexfloating flexible character", "xp.issubdtype(z.dtype, xp.F)"),
    *calls("""
    xp.e; xp.pi; xp.inf; xp.euler_gamma; xp.newaxis; str(xp.nan); xp.s_[1:, 2]; xp.index_exp[1:]; xp.size(m, 1)
    m.itemsize; m.T.item(2); m.item(1, 2); xp.finfo('float32').tiny; xp.iinfo('int8').max
    xp.can_cast('float64', 'float32', 'same_kind'); xp.can_cast('int8', 'int16'); xp.promote_types('int8', 'uint8')
    xp.result_type(m, 1j); xp.isdtype(m.dtype, 'numeric'); xp.broadcast_shapes((2, 1), 3); isinstance(m, xp.ndarray)
    isinstance([1], xp.ndarray); isinstance(xp.add, xp.ufunc); (xp.add.nin, xp.add.identity)
    xp.einsum_path('ij,jk,k', s, m, v)[0]; m.T.tobytes(); round(v[0] * 100); len(m.flat); xp.isscalar(2.5)
    xp.array_str(m, precision=2); xp.array_repr(z)
    """),
]
if hasattr(np, "minmax"):  # from NumPy 2.6
    REDUCTIONS += ["xp.minmax(m, 1)", "xp.top_k(w, 2)"]
