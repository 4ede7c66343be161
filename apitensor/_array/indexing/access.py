"""Running a formula on arrays and views as one program, which reads each view itself."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import find_top_trace, set_current_trace
from jax.sharding import AbstractMesh

from apitensor._array import ownership
from apitensor._array.dtypes import WIDE
from apitensor._array.eager.host_copies import copied_if_rare
from apitensor._array.execution import Formula, call_wide, execute
from apitensor._array.host_memory import is_lent
from apitensor._array.indexing import read_write
from apitensor._array.indexing.layouts import on_operands, pack_eagerly, pack_traced
from apitensor._array.indexing.strides import simplified
from apitensor._array.indexing.views import Layer, View, layers_of, may_overlap, narrowed
from apitensor._array.ownership import Handle, is_eager, peek_buffer, share

# Among more operands than this, views are read one by one: a program for all of them would be slow to compile.
_MOST_FUSED = 8


def view_of(x: Any) -> View:
    """An array of any kind as a view, be it of all of itself."""
    if type(x) is View:
        return x
    return (isinstance(x, Handle) and x._view) or View(x)


def taken(x: Any, layer: Layer) -> View:
    """What `layer` takes from an array of any kind."""
    return narrowed(x._view, layer) if isinstance(x, Handle) and x._view is not None else View(x, (layer,))


def _simplest(x: Any) -> Any:
    view = x._view if isinstance(x, Handle) else x
    return simplified(view) if type(view) is View else x


def check_alive(operands: Sequence[Any]) -> None:
    for view in map(view_of, operands):
        value = peek_buffer(view.base)
        if view.layers and isinstance(value, jax.Array) and not isinstance(value, Tracer) and value.is_deleted():
            raise RuntimeError(
                "this array, or the one that it is a view of, was donated or deleted, and a base takes its views with "
                "it; call copy() on a view that must outlive its base"
            ) from None


def _compute_eagerly(formula: Formula, operands: Sequence[Any], options: dict[str, Any], takes_views: bool) -> Any:
    layout, packed = pack_eagerly(operands)
    if layout or takes_views:
        formula = on_operands(formula, layout, takes_views, False)
    try:
        return ownership.reading(formula, packed, options)
    except (RuntimeError, ValueError):
        check_alive(operands)
        raise


def compute(formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """`execute` for operands that may also be an `Array` or a `View`."""
    if is_eager():
        if len(operands) > _MOST_FUSED:
            operands = [read_now(view) if (view := view_of(x)).layers else x for x in operands]
        return _compute_eagerly(formula, operands, options, False)
    return execute(formula, [read_now(x) if type(x) is View else export(x) for x in operands], options)


def compute_on_views(formula: Formula, operands: Sequence[Any], options: dict[str, Any], *, fixed: bool = False) -> Any:
    """`compute` for a formula that takes a `View` for each operand. With `fixed`, a transformation sees the starts."""
    operands = list(map(_simplest, operands))
    if is_eager():
        return _compute_eagerly(formula, operands, options, True)
    layout, packed = pack_traced([_for_transformation(view_of(x)) for x in operands], fixed)
    return execute(on_operands(formula, layout, True), list(map(export, packed)), options)


def store(
    formula: Formula,
    target: Handle | View,
    operands: Sequence[Any],
    options: dict[str, Any],
    *,
    fixed: bool = False,
    any_sharding: bool = False,
) -> None:
    """Replace the base of `target` by ``formula(target, *operands, **options)``, where each is a `View`."""
    base = target.base if isinstance(target, View) else ownership.base_of(target)
    operands = list(map(_simplest, (target, *operands)))
    if eager := ownership.check_writable(target):
        layout, packed = pack_eagerly(operands)
        if len(packed) <= len(operands) and any(_clashes(x, operands[0]) for x in operands[1:]):
            layout, packed = pack_eagerly([read_now(view_of(x)) if _clashes(x, operands[0]) else x for x in operands])
    else:
        views = [view if view.base is base else _for_transformation(view) for view in map(view_of, operands)]
        layout, packed = pack_traced(views, fixed)
    try:
        ownership.writing(packed, on_operands(formula, layout, True, any_sharding), options, eager)
    except (RuntimeError, ValueError):
        check_alive(operands)
        raise


def _clashes(x: Any, target: Any) -> bool:
    """Whether two views take one base in different shapes. XLA may then copy all of it to write to one of them."""
    a, b = view_of(x), view_of(target)
    return a.base is b.base and layers_of(a)[0].frame.source != layers_of(b)[0].frame.source


def overlaps(target: Any, operands: Sequence[Any]) -> bool:
    """Whether `store` may find an element of its target at another place in an operand."""
    view = view_of(target)
    return any(x.base is view.base and may_overlap(simplified(x), simplified(view)) for x in map(view_of, operands))


def _is_concrete(view: View) -> bool:
    return not isinstance(peek_buffer(view.base), Tracer) and not view.may_leave


def _for_transformation(view: View) -> View:
    """A traced program keeps its concrete operands, and should keep only the part that it needs."""
    is_part = isinstance(view.base, Handle) and view.size < view.base.size
    return View(read_now(view)) if is_part and _is_concrete(view) else view


def _view(x: jax.Array) -> jax.Array:
    return x


def read_now(view: View) -> jax.Array:
    """The elements of a view in an array of their own, which but for a broadcast is concrete wherever the view is."""
    if is_eager():
        copied = copied_if_rare(view) if view.shape else None
        return _compute_eagerly(_view, [view], {}, False) if copied is None else copied
    if _is_concrete(view) and view.size <= view.base.size:  # A broadcast would become a large constant.
        return _read_outside(view)
    value = export(view.base)
    if value.dtype in WIDE and not jax.enable_x64.value:
        return call_wide("a view", _view, value, [layer.starts for layer in view.layers])
    # Static slices batch and differentiate best.
    return read_write.read(View(value if isinstance(value, Tracer) else jnp.asarray(value), view.layers, view.part))


def _read_outside(view: View) -> jax.Array:
    no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))  # or `shard_map` would claim the call
    with jax.core.eval_context(), jax.disable_jit(False), no_mesh:
        return _compute_eagerly(_view, [view], {}, False)


def _read_where_made(view: View, trace: Any) -> jax.Array:
    """JAX may flatten the result of a function when it has already left that function's trace."""
    if trace is not None and trace is find_top_trace(()):
        return read_now(view)
    if _is_concrete(view):
        return _read_outside(view)
    mesh = jax.sharding.use_abstract_mesh(jax.typeof(peek_buffer(view.base)).sharding.mesh)
    with set_current_trace(trace or find_top_trace(())), mesh:
        return read_now(view)


def computed_where_made(formula: Formula, x: Handle, options: dict[str, Any]) -> jax.Array:
    """`compute` in the transformation that made `x`, so that the result may be kept for as long as `x` is."""
    with set_current_trace(ownership.home_of(x) or find_top_trace(())):
        return compute(formula, [x], options)


def export(x: Any) -> Any:
    """The elements of an `Array`, for someone who may keep them: no write reaches them. Anything else as it is."""
    if not isinstance(x, Handle):
        return x
    if (view := x._view) is None:
        return share(x)
    # A view that is passed to a jitted function again and again is read once, unless that function donates it.
    version, known = ownership.version_of(view.base), x._exported
    if known is not None and known[0] == version and not known[1].is_deleted():
        return known[1]
    value = _read_where_made(view, ownership.home_of(x))
    x._exported = None if isinstance(value, Tracer) or is_lent(peek_buffer(x)) else (version, value)
    return value
