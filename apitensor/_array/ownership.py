"""Who may keep, read and reuse the buffer of an `Array`. No other module decides that.

A buffer is shared or owned. A shared one never changes, so anyone may read it or keep it, with no lock. An eager write
leaves an owned one, which nothing outside has seen, so the next write reuses it. It is read only by eager programs and
only under its array's lock, and an export makes it shared. A view has no buffer: all of this concerns its base.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.core import Tracer

from apitensor._array.dtypes import DType
from apitensor._array.execution import Formula, execute, name_of, put
from apitensor._array.host_memory import is_lent
from apitensor._array.indexing.views import View
from apitensor._array.staging import OUTSIDE, present_trace

# A smaller buffer is never owned: copying it in each write costs less than guarding it in each read.
SMALLEST_OWNED = 1 << 14

_making_state = threading.Lock()
_unique_versions = itertools.count(-1, -1)


class WriteState:
    """What an array needs once it has been written to, or if its buffer needs care."""

    __slots__ = ("dtype", "lock", "shape", "used", "value", "version")

    def __init__(self, value: Any) -> None:
        self.lock = threading.RLock()
        self.value = value  # always the present one
        self.shape, self.dtype = value.shape, value.dtype
        self.version = 0
        self.used: int | None = None  # of a result in a size bucket: how many elements come before the spare ones


class DerivedState(WriteState):
    """The state of a read-only base that is computed from `source`, and computed again after each write to that."""

    __slots__ = ("_compute", "_known", "source")

    def __init__(self, source: "Handle", compute: Callable[[], jax.Array]) -> None:
        self.source, self._compute = source, compute
        self._known: tuple[int | None, Any] = None, None
        self.lock, self.used = _state_of(source).lock, None
        self.shape, self.dtype = self.value.shape, self.value.dtype

    @property
    def version(self) -> int:  # type: ignore[override]
        # The owner of lent memory may have written to it at any time.
        return next(_unique_versions) if is_lent(peek_buffer(self.source)) else version_of(self.source)

    @property
    def value(self) -> Any:  # type: ignore[override]
        with self.lock:
            if (version := self.version) != self._known[0]:
                self._known = version, self._compute()
            return self._known[1]


class Handle:
    """The state of an `Array`."""

    __slots__ = ("_exported", "_is_result", "_state", "_trace", "_value", "_view")

    _value: Any  # a shared `jax.Array`, or whatever `jax.tree.map` put here; None if it is owned, lent or a view
    _view: View | None
    _state: WriteState | None
    _is_result: bool  # of a base: it was computed, not created or converted. See `is_scalar`.
    _trace: Any  # the transformation that it was made in
    _exported: tuple[int, jax.Array] | None  # of a view: its last export, and its base's version then

    @property
    def dtype(self) -> DType:
        """The data type of the elements."""
        value = self._value
        return (value if value is not None else self._view or self._state).dtype  # type: ignore[union-attr]

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        value = self._value
        return (value if value is not None else self._view or self._state).shape  # type: ignore[union-attr]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def is_eager() -> bool:
    """Whether a call runs its compiled program at once. Only then is it sure to keep no hold on its operands."""
    return present_trace() == OUTSIDE and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def base_of(x: Handle) -> Handle:
    return x if x._view is None else x._view.base


def is_scalar(x: Handle) -> bool:
    """Whether NumPy would have a scalar here and no 0-d array, so that `x += 1` must leave other names for it alone."""
    return not x.shape and (base := base_of(x))._is_result and not base.shape


def peek_buffer(x: Any) -> Any:
    """The buffer behind an array or view, to tell its kind, dtype and device by. It may be reused at any moment."""
    if isinstance(x, Handle):
        x = base_of(x)
        value = x._value
        return value if value is not None or x._state is None else x._state.value
    return x


def version_of(base: Handle) -> int:
    """A number that every write changes."""
    return 0 if base._state is None else base._state.version


def _state_of(base: Handle) -> WriteState:
    if base._state is None:
        with _making_state:
            base._state = base._state or WriteState(base._value)
    return base._state


def mark_padded(base: Handle, used: int) -> None:
    """Note that only the first `used` elements of a flat result are real. Users get a view of those."""
    _state_of(base).used = used


def derive(base: Handle, source: Handle, compute: Callable[[], jax.Array]) -> None:
    """Have a new `base` hold ``compute()``, which reads `source`, as of the last write to that."""
    base._state, base._value = DerivedState(base_of(source), compute), None


def size_in_use(base: Handle) -> int | None:
    """What `mark_padded` noted, if anything."""
    return None if base._state is None else base._state.used


def share(base: Handle) -> Any:
    """The buffer, for someone who may keep it."""
    value = base._value
    if value is None and (state := base._state) is not None:
        with state.lock:
            value = state.value
            if not is_lent(value) and type(state) is WriteState:
                base._value = value
    return value


def guard(base: Handle) -> None:
    """If a new handle is on lent memory, keep it from the calls that take `_value` and do not wait."""
    if is_lent(base._value):
        base._state, base._value = WriteState(base._value), None


def inspecting(x: Any, action: Callable[[Any], Any]) -> Any:
    """``action(buffer)`` for the buffer behind an array of any kind, which no write reuses meanwhile."""
    if not isinstance(x, Handle):
        return action(x)
    base = base_of(x)
    value = base._value
    if value is not None or base._state is None:
        return action(value)
    with base._state.lock:
        return action(base._state.value)


def holding(bases: Iterable[Handle], action: Callable[..., Any], *arguments: Any) -> Any:
    """``action(*arguments)``, while no other thread can write to `bases`."""
    locks, taken = [_state_of(base).lock for base in bases], []
    locks.sort(key=id)  # One order for all threads rules out a deadlock.
    try:
        for lock in locks:
            lock.acquire()
            taken.append(lock)
        return action(*arguments)
    finally:
        for lock in taken:
            lock.release()


def reading(formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """`execute` in eager code, with its buffer for each base among `operands`."""
    values = list(operands)
    for place, x in enumerate(operands):
        if isinstance(x, Handle):
            values[place] = value = x._value
            if value is None and x._state is not None:
                return _holding_all(operands, lambda values: execute(formula, values, options), ())
    return execute(formula, values, options)


def _holding_all(operands: Sequence[Any], run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    bases = [x for x in operands if isinstance(x, Handle)]
    if len(bases) > 1:
        return holding(bases, lambda: run(_present(operands), *arguments))
    with _state_of(bases[0]).lock:
        return run(_present(operands), *arguments)


def _present(operands: Sequence[Any]) -> list[Any]:
    return [x._state.value if isinstance(x, Handle) else x for x in operands]  # type: ignore[union-attr]


def writing(operands: Sequence[Any], formula: Formula, options: dict[str, Any], eager: bool) -> None:
    """Give the first of `operands`, a base that comes only once, the result of `formula`."""
    _holding_all(operands, _write_eagerly if eager else _write_traced, (operands, formula, options))


def _write_traced(_: list[Any], operands: Sequence[Any], formula: Formula, options: dict[str, Any]) -> None:
    replace(operands[0], execute(formula, [share(x) if isinstance(x, Handle) else x for x in operands], options))


def _write_eagerly(values: list[Any], operands: Sequence[Any], formula: Formula, options: dict[str, Any]) -> None:
    base, state = operands[0], operands[0]._state
    owns = math.prod(state.shape) * state.dtype.itemsize >= SMALLEST_OWNED
    if (owns and base._value is not None) or is_lent(values[0]):
        values[0] = put(name_of(formula), values[0], copy=True)  # The first write and the later ones share a program.
    sharding = values[0].sharding
    result = execute(formula, values, options, donate=owns)
    if result.sharding is not sharding and result.sharding != sharding:
        result = put(name_of(formula), result, sharding)  # XLA replicates a result that keeps none of the old elements.
    state.value, base._value = result, None if owns else result
    state.version += 1


def replace(base: Handle, value: jax.Array) -> None:
    """Give `base`, which is held and writable, a shared value."""
    state = _state_of(base)
    state.value = base._value = value
    state.version += 1


def replace_if_unchanged(base: Handle, old: jax.Array, new: Handle) -> bool:
    """Give `base` the value of `new`, which was just made from `old`, unless that needs more thought."""
    state = base._state or _state_of(base)
    with state.lock:
        if unchanged := base._value is old and base._trace == new._trace:
            state.value = base._value = new._value
            state.version += 1
    return unchanged


def check_writable(target: Handle | View) -> bool:
    """Raise if `target` is read-only, or a write would leave the transformation that makes it. Tell if it is eager."""
    view = target if isinstance(target, View) else target._view
    if view is not None and view.refusal:
        raise ValueError(f"this array is read-only, since {view.refusal}")
    base: Any = target if view is None else view.base
    trace = present_trace()
    outside = trace == OUTSIDE
    if base._trace != trace and (not outside or isinstance(peek_buffer(base), Tracer)):
        raise RuntimeError(
            "a transformed function cannot write into an Array from outside the transformed function, which includes "
            "an argument that jax.grad does not differentiate; pass the Array in and return it, use xp.grad, "
            "or write into a copy made inside"
        )
    return outside and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
