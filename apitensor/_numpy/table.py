"""The names that need no code of their own: those that are right in `jax.numpy` or in the standard."""

import jax.numpy as jnp

from apitensor._numpy.wrapping import Data, Floating, Promoted, by_element, from_jax, taking_lists
from apitensor._standard import creation, indexing, linear_algebra, manipulation, searching, sets, sorting

angle = by_element(from_jax(jnp.angle, z=Floating, deg=False))
i0 = by_element(from_jax(jnp.i0, x=Floating))
iscomplex = by_element(from_jax(jnp.iscomplex, x=Data))
isneginf = by_element(from_jax(jnp.isneginf, x=Data, out=None))
isposinf = by_element(from_jax(jnp.isposinf, x=Data, out=None))
isreal = by_element(from_jax(jnp.isreal, x=Data))
kron = from_jax(jnp.kron, a=Promoted, b=Promoted)
packbits = from_jax(jnp.packbits, a=Data, axis=None, bitorder="big")
polyadd = from_jax(jnp.polyadd, a1=Promoted, a2=Promoted)
polyfit = from_jax(jnp.polyfit, x=Floating, y=Floating, deg=int, rcond=None, full=False, w=(Floating, None), cov=False)
polysub = from_jax(jnp.polysub, a1=Promoted, a2=Promoted)
sinc = by_element(from_jax(jnp.sinc, x=Floating))
sort_complex = from_jax(jnp.sort_complex, a=Floating)
trapezoid = from_jax(jnp.trapezoid, y=Floating, x=(Floating, None), dx=(Floating, 1.0), axis=-1)
unpackbits = from_jax(jnp.unpackbits, a=Data, axis=None, count=None, bitorder="big")

broadcast_arrays = taking_lists(manipulation.broadcast_arrays, None)
broadcast_to = taking_lists(manipulation.broadcast_to)
count_nonzero = taking_lists(searching.count_nonzero)
expand_dims = taking_lists(manipulation.expand_dims)
flip = taking_lists(manipulation.flip)
matrix_transpose = taking_lists(linear_algebra.matrix_transpose)
moveaxis = taking_lists(manipulation.moveaxis)
nonzero = taking_lists(searching.nonzero)
roll = taking_lists(manipulation.roll)
take_along_axis = taking_lists(indexing.take_along_axis, 2)
tensordot = taking_lists(linear_algebra.tensordot, 2)
top_k = taking_lists(sorting.top_k)
tril = taking_lists(creation.tril)
triu = taking_lists(creation.triu)
unique_all = taking_lists(sets.unique_all)
unique_counts = taking_lists(sets.unique_counts)
unique_inverse = taking_lists(sets.unique_inverse)
unique_values = taking_lists(sets.unique_values)
unstack = taking_lists(manipulation.unstack)
