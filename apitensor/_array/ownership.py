"""Who may keep, read and reuse the buffer of an `Array`. No other module decides that.

A buffer is shared or owned. A shared one never changes, so anyone may read it or keep it, with no lock. An eager write
leaves an owned one, which nothing outside has seen, so the next write reuses it. It is read only by eager programs and
only under its array's lock, and an export makes it shared. A view has no buffer: all of this concerns its base.

While the body of `xp.loop` or its kin is traced, a base is carried: it is locked, and a tracer stands in for it.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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

# The traces of the bodies that are under way, in any thread.
_bodies: set[Any] = set()


class Retrace(BaseException):
    """A body must be traced again, with or without a tracer for a base. It is no error for a user to catch."""

    def __init__(self, base: "Handle", *, with_tracer: bool) -> None:
        self.base, self.with_tracer = base, with_tracer


class Carry(NamedTuple):
    thread: int  # that traces the body. Others wait for the lock, and see no tracer if they peek.
    buffer: Any  # that the base had outside the outermost body
    enclosing: tuple[Any, ...]  # the traces in which views of the base may have been made before the body
    is_guess: bool  # The body is not known to write to it.


class WriteState:
    """What an array needs once it has been written to, or if its buffer needs care."""

    __slots__ = ("carry", "dtype", "lock", "shape", "used", "value", "version")

    def __init__(self, value: Any) -> None:
        self.lock = threading.RLock()
        self.value = value  # always the present one
        self.shape, self.dtype = value.shape, value.dtype
        self.version = 0
        self.carry: Carry | None = None
        self.used: int | None = None  # of a result in a size bucket: how many elements come before the spare ones


class DerivedState(WriteState):
    """The state of a read-only base that is computed from `source`, and computed again after each write to that."""

    __slots__ = ("_compute", "_known", "source")

    def __init__(self, source: "Handle", compute: Callable[[], jax.Array]) -> None:
        self.source, self._compute = source, compute
        self.carry = None
        self._known: tuple[int | None, Any] = None, None
        self.lock, self.used = _state_of(base_of(source)).lock, None
        self.shape, self.dtype = self.value.shape, self.value.dtype

    @property
    def version(self) -> int:  # type: ignore[override]
        # The owner of lent memory may have written to it at any time.
        return next(_unique_versions) if is_lent(peek_buffer(self.source)) else version_of(base_of(self.source))

    @property
    def value(self) -> Any:  # type: ignore[override]
        with self.lock:
            if (version := self.version) != self._known[0]:
                self._known = version, self._compute()
            return self._known[1]


class Handle:
    """The state of an `Array`."""

    __slots__ = ("_exported", "_expression", "_is_result", "_state", "_trace", "_value", "_view")

    _value: Any  # a shared `jax.Array`, or whatever `jax.tree.map` put here; None if it is owned, lent or a view
    _view: View | None
    _state: WriteState | None
    _is_result: bool  # of a base: it was computed, not created or converted. See `is_scalar`.
    _expression: Any  # of some traced results, and else not set: see `expressions`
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
        if value is not None or (state := x._state) is None:
            return value
        value, carry = state.value, state.carry
        return value if carry is None or carry.thread == threading.get_ident() else carry.buffer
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
    base._state, base._value = DerivedState(source, compute), None


def source_of(base: Handle) -> Handle | None:
    """What `derive` noted, if anything."""
    return base._state.source if type(base._state) is DerivedState else None


def size_in_use(base: Handle) -> int | None:
    """What `mark_padded` noted, if anything."""
    return None if base._state is None else base._state.used


def share(base: Handle) -> Any:
    """The buffer, for someone who may keep it."""
    value = base._value
    if value is None and (state := base._state) is not None:
        with state.lock:
            value = state.value
            if state.carry is not None:
                _keep_from_caches(base, state.carry)
            elif not is_lent(value) and type(state) is WriteState:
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
    values, guarded = list(operands), None
    for place, x in enumerate(operands):
        if isinstance(x, Handle):
            values[place] = value = x._value
            if value is None and x._state is not None:
                if guarded is not None:
                    return _holding_all(operands, lambda values: execute(formula, values, options), ())
                guarded, state = place, x._state
    if guarded is None:
        return execute(formula, values, options)
    with state.lock:
        values[guarded] = state.value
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
    base, owns = operands[0], can_own(operands[0])
    values[0] = to_overwrite(name_of(formula), base, owns)
    sharding = values[0].sharding
    keep(name_of(formula), base, execute(formula, values, options, donate=owns), sharding, owns)


def can_own(base: Handle) -> bool:
    """Whether an eager write to `base`, which is held, should reuse its buffer."""
    state: Any = base._state
    return math.prod(state.shape) * state.dtype.itemsize >= SMALLEST_OWNED


def to_overwrite(name: str, base: Handle, donate: bool) -> jax.Array:
    """The elements of `base`, which is held, for an eager program that writes to it."""
    value = _state_of(base).value
    # The first write and the later ones share a program.
    return put(name, value, copy=True) if (donate and base._value is not None) or is_lent(value) else value


def keep(name: str, base: Handle, result: jax.Array, sharding: Any, owns: bool) -> None:
    """Give `base`, which is held, what an eager program made of it. If it `owns` that, nothing else may have it."""
    if result.sharding is not sharding and result.sharding != sharding:
        result = put(name, result, sharding)  # XLA replicates a result that keeps none of the old elements.
    state = _state_of(base)
    state.value, base._value = result, None if owns else result
    state.version += 1


def replace(base: Handle, value: jax.Array) -> None:
    """Give `base`, which is held and writable, a shared value."""
    state = _state_of(base)
    state.value, base._value = value, None if state.carry else value
    state.version += 1


def replace_if_unchanged(base: Handle, old: jax.Array, new: Handle) -> bool:
    """Give `base` the value of `new`, which was just made from `old`, unless that needs more thought."""
    state = base._state or _state_of(base)
    with state.lock:
        if unchanged := base._value is old and base._trace == new._trace:
            state.value = base._value = new._value
            state.version += 1
    return unchanged


@contextlib.contextmanager
def carrying(bases: Sequence[Handle], tracers: Sequence[jax.Array], outer: Any, guessed: int) -> Iterator[None]:
    """Let a body write to `bases`, which are held and writable in the `outer` trace. All is undone when it ends.

    It may only be going to read the first so many.
    """
    trace, saved = present_trace(), []
    try:
        _bodies.add(trace)
        for place, (base, tracer) in enumerate(zip(bases, tracers, strict=True)):
            state = _state_of(base)
            saved.append((base, base._value, base._trace, state, state.value, state.carry))
            buffer, enclosing = (state.carry.buffer, state.carry.enclosing) if state.carry else (state.value, ())
            state.carry, base._value = Carry(threading.get_ident(), buffer, (*enclosing, outer), place < guessed), None
            state.value, base._trace = tracer, trace
            state.version += 1
        yield
    finally:
        _bodies.discard(trace)
        for base, shared, made_in, state, value, former in saved:
            state.value, base._trace = value, made_in
            state.carry, base._value = former, shared
            state.version += 1


def _keep_from_caches(base: Handle, carry: Carry) -> None:
    """A jitted function that closes over a constant would keep its tracer, and fail when called after the body."""
    trace = present_trace()
    if carry.is_guess and trace not in _bodies and type(trace()) is type(base._trace()):
        raise Retrace(base, with_tracer=False)


def home_of(x: Handle) -> Any:
    """The trace in which to read a view: the one that made it, unless a body that began later carries its base."""
    base = base_of(x)
    while (source := source_of(base)) is not None:
        base = base_of(source)
    carry = base._state and base._state.carry
    if not carry or carry.thread != threading.get_ident() or x._trace not in carry.enclosing:
        return x._trace()
    _keep_from_caches(base, carry)
    return base._trace()


def is_writable_here(base: Handle) -> bool:
    """Whether a write to `base` would stay in the present transformation."""
    trace = present_trace()
    return base._trace == trace or (trace == OUTSIDE and not isinstance(peek_buffer(base), Tracer))


def check_writable(target: Handle | View) -> bool:
    """Raise if `target` is read-only, or a write would leave the transformation that makes it. Tell if it is eager."""
    view = target if isinstance(target, View) else target._view
    if view is not None and view.refusal:
        raise ValueError(f"this array is read-only, since {view.refusal}")
    base: Any = target if view is None else view.base
    trace = present_trace()
    if base._trace != trace and not is_writable_here(base):
        if trace in _bodies:
            raise Retrace(base, with_tracer=True)
        raise RuntimeError(
            "a transformed function cannot write into an Array from outside the transformed function, which includes "
            "an argument that jax.grad does not differentiate; pass the Array to a function under xp.jit, use "
            "xp.loop, xp.loop_while or xp.when in place of jax.lax's loops and cond, use xp.grad, or write into a "
            "copy made inside"
        )
    return trace == OUTSIDE and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
