"""The Array API standard on JAX, writes included."""

# The hundreds of names here would each take a line.
# ruff: noqa: I001
# fmt: off
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

# The data types are JAX's scalar types. NumPy's dtype objects would not do: `np.dtype("float64") == None` is true.
from jax.numpy import (
    bfloat16, bool, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32,
    uint64,
)
# These ask an array only for its shape or dtype, or take none.
from numpy import (
    character, complexfloating, dtype, euler_gamma, flexible, floating, generic, index_exp, inexact, integer,
    iscomplexobj, isrealobj, iterable, ndim, newaxis, number, object_, s_, shape, signedinteger, size, unsignedinteger,
)

from apitensor import fft, linalg
from apitensor._array.array import Array
from apitensor._array.autodiff import grad, value_and_grad
from apitensor._array.compiling.control_flow import loop, loop_while, when
from apitensor._array.compiling.jit import jit
from apitensor._numpy.creation import (
    array, asarray, bartlett, blackman, copy, diag, diagflat, empty, empty_like, frombuffer, fromfile, fromiter,
    fromstring, full, full_like, hamming, hanning, identity, kaiser, ones, ones_like, tri, zeros, zeros_like,
)
from apitensor._numpy.data_types import (
    bool_, can_cast, cdouble, csingle, double, int_, isscalar, issubdtype, ndarray, promote_types, single, uint,
)
from apitensor._numpy.elementwise import (
    abs, absolute, acos, acosh, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh, atan,
    atan2, atanh, bitwise_and, bitwise_count, bitwise_invert, bitwise_left_shift, bitwise_not, bitwise_or,
    bitwise_right_shift, bitwise_xor, cbrt, ceil, conj, conjugate, copysign, cos, cosh, deg2rad, degrees, divide,
    divmod, equal, exp, exp2, expm1, fabs, float_power, floor, floor_divide, fmax, fmin, fmod, frexp, gcd, greater,
    greater_equal, heaviside, hypot, invert, isfinite, isinf, isnan, lcm, ldexp, left_shift, less, less_equal, log,
    log1p, log2, log10, logaddexp, logaddexp2, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mod,
    modf, multiply, negative, nextafter, not_equal, positive, pow, power, rad2deg, radians, reciprocal, remainder,
    right_shift, rint, sign, signbit, sin, sinh, spacing, sqrt, square, subtract, tan, tanh, true_divide, trunc,
)
from apitensor._numpy.functional import apply_along_axis, apply_over_axes, piecewise, vectorize
from apitensor._numpy.grids import (
    c_, diag_indices, diag_indices_from, fromfunction, geomspace, indices, ix_, linspace, logspace, mask_indices,
    meshgrid, mgrid, ogrid, r_, tril_indices, tril_indices_from, triu_indices, triu_indices_from,
)
from apitensor._numpy.histograms import digitize, histogram, histogram2d, histogram_bin_edges, histogramdd
from apitensor._numpy.indexing import choose, compress, extract, ravel_multi_index, select, take, unravel_index
from apitensor._numpy.joining import (
    append, block, column_stack, concat, concatenate, delete, dstack, hstack, insert, repeat, resize, stack, tile,
    vstack,
)
from apitensor._numpy.logic import allclose, array_equal, array_equiv, isclose
from apitensor._numpy.manipulation import (
    array_split, atleast_1d, atleast_2d, atleast_3d, diagonal, dsplit, fliplr, flipud, hsplit, permute_dims, ravel,
    reshape, rollaxis, rot90, split, squeeze, swapaxes, transpose, trim_zeros, vsplit,
)
from apitensor._numpy.mathematics import (
    around, clip, convolve, correlate, diff, ediff1d, gradient, imag, interp, nan_to_num, real, round, unwrap,
)
from apitensor._numpy.moments import mean, nanmean, nanstd, nanvar, std, var
from apitensor._numpy.padding import pad
from apitensor._numpy.polynomials import poly, polyder, polydiv, polyint, polymul, polyval, roots, vander
from apitensor._numpy.products import (
    cross, dot, einsum, einsum_path, inner, matmul, matvec, outer, trace, vdot, vecdot, vecmat,
)
from apitensor._numpy.quantiles import nanmedian, nanpercentile, nanquantile, percentile, quantile
from apitensor._numpy.reductions import (
    all, amax, amin, any, argmax, argmin, cumprod, cumsum, cumulative_prod, cumulative_sum, max, min, minmax, nanargmax,
    nanargmin, nancumprod, nancumsum, nanmax, nanmin, nanprod, nansum, prod, ptp, sum,
)
from apitensor._numpy.sets import intersect1d, isin, setdiff1d, setxor1d, union1d, unique
from apitensor._numpy.sorting import (
    argpartition, argsort, argwhere, flatnonzero, lexsort, partition, searchsorted, sort, where,
)
from apitensor._numpy.statistics import average, bincount, corrcoef, cov, median
from apitensor._numpy.table import (
    angle, broadcast_arrays, broadcast_to, count_nonzero, expand_dims, flip, i0, iscomplex, isneginf, isposinf, isreal,
    kron, matrix_transpose, moveaxis, nonzero, packbits, polyadd, polyfit, polysub, roll, sinc, sort_complex,
    take_along_axis, tensordot, top_k, trapezoid, tril, triu, unique_all, unique_counts, unique_inverse, unique_values,
    unpackbits, unstack,
)
from apitensor._numpy.text import array_repr, array_str
from apitensor._numpy.ufuncs import ufunc
from apitensor._numpy.writing import copyto, fill_diagonal, place, put, put_along_axis
from apitensor._primitive.implementation import implementation
from apitensor._printing.printing import format_array, printoptions
from apitensor._saving.saving import load, save
from apitensor._standard.creation import arange, eye
from apitensor._standard.data_types import astype, finfo, iinfo, isdtype, result_type
from apitensor._standard.dlpack import from_dlpack
from apitensor._standard.inspection import __array_namespace_info__
from apitensor._standard.manipulation import broadcast_shapes

from apitensor._array.methods import register as _register
from apitensor._array.missing_names import missing_from_namespace as _missing
from apitensor._interop import einops as _einops, flax as _flax  # noqa: F401 (they register `Array`)
from apitensor._numpy.writing import flat_view as _flat_view
from apitensor._printing.printing import array_repr as _array_repr
from apitensor._standard.data_types import reinterpret as _reinterpret
from apitensor._standard.in_place import in_place as _in_place
from apitensor._standard.in_place import store_through_slices as _store_through_slices

if not _typing.TYPE_CHECKING:  # A type checker would then let any name pass.
    __getattr__ = _missing

__version__ = "0.2.0"
__array_api_version__ = "2025.12"

__all__ = [
    "Array", "__array_api_version__", "__array_namespace_info__", "__version__", "abs", "absolute", "acos", "acosh",
    "add", "all", "allclose", "amax", "amin", "angle", "any", "append", "apply_along_axis", "apply_over_axes", "arange",
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argpartition",
    "argsort", "argwhere", "around", "array", "array_equal", "array_equiv", "array_repr", "array_split", "array_str",
    "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d", "average",
    "bartlett", "bfloat16", "bincount", "bitwise_and", "bitwise_count", "bitwise_invert", "bitwise_left_shift",
    "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "blackman", "block", "bool", "bool_",
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "c_", "can_cast", "cbrt", "cdouble", "ceil", "character",
    "choose", "clip", "column_stack", "complex64", "complex128", "complexfloating", "compress", "concat", "concatenate",
    "conj", "conjugate", "convolve", "copy", "copysign", "copyto", "corrcoef", "correlate", "cos", "cosh",
    "count_nonzero", "cov", "cross", "csingle", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "deg2rad",
    "degrees", "delete", "diag", "diag_indices", "diag_indices_from", "diagflat", "diagonal", "diff", "digitize",
    "divide", "divmod", "dot", "double", "dsplit", "dstack", "dtype", "e", "ediff1d", "einsum", "einsum_path", "empty",
    "empty_like", "equal", "euler_gamma", "exp", "exp2", "expand_dims", "expm1", "extract", "eye", "fabs", "fft",
    "fill_diagonal", "finfo", "flatnonzero", "flexible", "flip", "fliplr", "flipud", "float16", "float32", "float64",
    "float_power", "floating", "floor", "floor_divide", "fmax", "fmin", "fmod", "format_array", "frexp", "from_dlpack",
    "frombuffer", "fromfile", "fromfunction", "fromiter", "fromstring", "full", "full_like", "gcd", "generic",
    "geomspace", "grad", "gradient", "greater", "greater_equal", "hamming", "hanning", "heaviside", "histogram",
    "histogram2d", "histogram_bin_edges", "histogramdd", "hsplit", "hstack", "hypot", "i0", "identity", "iinfo", "imag",
    "implementation", "index_exp", "indices", "inexact", "inf", "inner", "insert", "int8", "int16", "int32", "int64",
    "int_", "integer", "interp", "intersect1d", "invert", "isclose", "iscomplex", "iscomplexobj", "isdtype", "isfinite",
    "isin", "isinf", "isnan", "isneginf", "isposinf", "isreal", "isrealobj", "isscalar", "issubdtype", "iterable",
    "ix_", "jit", "kaiser", "kron", "lcm", "ldexp", "left_shift", "less", "less_equal", "lexsort", "linalg", "linspace",
    "load", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logspace", "loop", "loop_while", "mask_indices", "matmul", "matrix_transpose", "matvec", "max",
    "maximum", "mean", "median", "meshgrid", "mgrid", "min", "minimum", "minmax", "mod", "modf", "moveaxis", "multiply",
    "nan", "nan_to_num", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian",
    "nanmin", "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "ndarray", "ndim", "negative",
    "newaxis", "nextafter", "nonzero", "not_equal", "number", "object_", "ogrid", "ones", "ones_like", "outer",
    "packbits", "pad", "partition", "percentile", "permute_dims", "pi", "piecewise", "place", "poly", "polyadd",
    "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "positive", "pow", "power",
    "printoptions", "prod", "promote_types", "ptp", "put", "put_along_axis", "quantile", "r_", "rad2deg", "radians",
    "ravel", "ravel_multi_index", "real", "reciprocal", "remainder", "repeat", "reshape", "resize", "result_type",
    "right_shift", "rint", "roll", "rollaxis", "roots", "rot90", "round", "s_", "save", "searchsorted", "select",
    "setdiff1d", "setxor1d", "shape", "sign", "signbit", "signedinteger", "sin", "sinc", "single", "sinh", "size",
    "sort", "sort_complex", "spacing", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum",
    "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "top_k", "trace", "transpose",
    "trapezoid", "tri", "tril", "tril_indices", "tril_indices_from", "trim_zeros", "triu", "triu_indices",
    "triu_indices_from", "true_divide", "trunc", "ufunc", "uint", "uint8", "uint16", "uint32", "uint64", "union1d",
    "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unpackbits", "unravel_index",
    "unsignedinteger", "unstack", "unwrap", "value_and_grad", "vander", "var", "vdot", "vecdot", "vecmat", "vectorize",
    "vsplit", "vstack", "when", "where", "zeros", "zeros_like",
]
# fmt: on

# An operator has no use for a ufunc's further arguments, so it skips the step that looks at them.
_register(**{_name: globals()[_name] for _name in __all__})
_register(**{_name: _value._function for _name, _value in globals().items() if isinstance(_value, ufunc)})
_register(
    module=_sys.modules[__name__],
    array_repr=_array_repr,
    flat_view=_flat_view,
    in_place=_in_place,
    store_through_slices=_store_through_slices,
    reinterpret=_reinterpret,
)
