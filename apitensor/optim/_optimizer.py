"""`Optimizer`: the checks of a call, and then one program for the whole step."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.boundary import unwrap, wrap_like
from apitensor._array.dtypes import working_dtype
from apitensor._array.execution import execute, is_traced, keeping_width
from apitensor._primitive.sharding import full_like
from apitensor.optim._checks import as_number, as_scalar, check_grads, check_params, parameter_arrays
from apitensor.optim._formula import moment_names
from apitensor.optim._layout import Bank, Layout, State, lay_out
from apitensor.optim._mask import Ranges, decayed_ranges, in_ranges
from apitensor.optim._rules import Rule
from apitensor.optim._step import Options, optimizer_step
from apitensor.optim._trees import flatten, is_leaf, paths


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """What `sgd`, `adam` and the others return. It holds no state, and also serves as an optax transformation."""

    _name: str
    _rule: Rule
    _numbers: Mapping[str, Any]  # floats, traced scalars and schedules
    _initial_values: Mapping[str, Any]  # of the moments that do not start at 0
    _moment_dtypes: Mapping[str, jnp.dtype]  # of those that were given one
    _mask: Any
    _skip_nonfinite: bool
    _maximize: bool

    def __repr__(self) -> str:
        return f"<apitensor.optim.{self._name}>"

    def init(self, params: Any) -> State:
        """The state before the first step."""
        function = f"{self._name}.init"
        leaves, structure = flatten(params)
        arrays = parameter_arrays(function, leaves, structure)
        layout = lay_out(structure, arrays)
        self._decayed(function, params, layout)  # A bad mask is refused here, not at the first step.
        options = {
            "layout": layout,
            "moments": tuple(tuple(self._moments(bank).items()) for bank in layout.banks),
            "with_norm": self._skip_nonfinite or "clip_norm" in self._numbers,
            "filled": tuple(self._initial_values),
            "dtype": layout.widest,
        }
        firsts = [arrays[bank.members[0]] for bank in layout.banks]
        return execute(_initial_state, [*firsts, *self._initial_values.values()], options)

    def step(self, params: Any, grads: Any, state: State, *, learning_rate: Any = None) -> tuple[Any, State]:
        """The parameters and the state after one step. ``learning_rate`` replaces the optimiser's for this step.

        The arguments stay valid. Under ``jit``, donate ``params`` and ``state`` to have them updated in place.
        """
        function = f"{self._name}.step"
        state = self._checked_state(function, state)
        leaves, arrays = check_params(function, params, state.layout)
        results, state = self._run(function, params, arrays, grads, state, learning_rate, as_update=False)
        new = [wrap_like(results[i] if i in results else unwrap(leaf), leaf) for i, leaf in enumerate(leaves)]
        return state.layout.structure.unflatten(new), state

    def update(self, grads: Any, state: State, params: Any = None) -> tuple[Any, State]:
        """What to add to the parameters, and the new state, as in optax.

        ``params`` is needed for weight decay, and to keep small updates of 16-bit parameters from being lost.
        """
        function = f"{self._name}.update"
        state = self._checked_state(function, state)
        layout = state.layout
        if params is None and "weight_decay" in self._numbers and layout.banks:
            raise ValueError(f"{function}: params is None; weight decay needs the parameters")
        leaves, arrays = (flatten(grads)[0], None) if params is None else check_params(function, params, layout)
        results, state = self._run(function, params, arrays, grads, state, None, as_update=True)
        updates = [
            None if shape is None else wrap_like(results[i] if i in results else _no_change(shape, dtype), leaf)
            for i, (leaf, shape, dtype) in enumerate(zip(leaves, layout.shapes, layout.dtypes, strict=True))
        ]
        return layout.structure.unflatten(updates), state

    def _run(
        self,
        function: str,
        params: Any,
        arrays: Sequence[Any] | None,
        grads: Any,
        state: State,
        learning_rate: Any,
        *,
        as_update: bool,
    ) -> tuple[dict[int, jax.Array], State]:
        """The result for each leaf that is trained, by its place in the tree, and the new state."""
        layout = state.layout
        _, gradients = check_grads(function, grads, layout)
        given = {} if learning_rate is None else {"learning_rate": learning_rate}
        numbers = {name: _at_step(function, name, x, state.count) for name, x in {**self._numbers, **given}.items()}
        members = [i for bank in layout.banks for i in bank.members]
        leaves = [gradients[i] for i in members] + ([] if arrays is None else [arrays[i] for i in members])
        # Writing over an argument that cannot have been donated would only make XLA copy it first.
        in_place = is_traced((leaves, state))
        decayed = self._decayed(function, params, layout)
        options = Options(self._rule, decayed, self._skip_nonfinite, self._maximize, as_update, in_place)
        results, state = keeping_width(function, functools.partial(optimizer_step, options, numbers, state), *leaves)
        return dict(zip(members, results, strict=True)), state

    def _decayed(self, function: str, params: Any, layout: Layout) -> tuple[Ranges, ...]:
        if "weight_decay" not in self._numbers or not layout.banks:
            return ((),) * len(layout.shapes)
        if self._mask is None:
            return tuple(((0, math.prod(shape or ())),) for shape in layout.shapes)
        if layout not in self._masks:
            self._masks[layout] = decayed_ranges(function, self._mask, params)
        return self._masks[layout]

    @functools.cached_property
    def _masks(self) -> dict[Layout, tuple[Ranges, ...]]:
        return {}

    def _moments(self, bank: Bank) -> dict[str, jnp.dtype]:
        working = working_dtype(bank.dtype)
        return {name: self._moment_dtypes.get(name, working) for name in moment_names(self._rule, bank.dtype)}

    def _checked_state(self, function: str, state: Any) -> State:
        if not isinstance(state, State):
            raise TypeError(f"{function}: state is of type {type(state).__name__}; it must be what init or a step gave")
        state = jax.tree.map(unwrap, state, is_leaf=is_leaf)
        for name in ("count", "skipped"):
            if (shape := jnp.shape(getattr(state, name))) != ():
                raise ValueError(f"{function}: state.{name} has shape {shape}; it must be one number, or use vmap")
        for bank, moments in zip(state.layout.banks, state.moments, strict=True):
            given = {name: f"{x.dtype}{list(x.shape)}" for name, x in moments.items()}
            wanted = {name: f"{dtype}{list(bank.shape)}" for name, dtype in self._moments(bank).items()}
            if given != wanted:
                path = paths(state.layout.structure)[bank.members[0]]
                raise ValueError(
                    f"{function}: for params{path} and the leaves stored with it, state holds {given}; "
                    f"this optimiser needs {wanted}"
                )
        return state


def _at_step(function: str, argument: str, value: Any, count: jax.Array) -> Any:
    if callable(value):
        argument, value = f"the value of the schedule {argument}", value(count)
    value = as_scalar(function, argument, value)
    most = math.inf if argument == "clip_norm" else None
    return as_number(function, argument, value, most) if isinstance(value, float) else value


def _no_change(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    with jax.enable_x64(True):
        return jnp.zeros(shape, dtype)


def _initial_state(
    *operands: Any, filled: Sequence[str], layout: Layout, moments: Sequence[Any], with_norm: bool, dtype: jnp.dtype
) -> State:
    """The operands are a leaf of each bank, which decides the devices, and the values of the ``filled`` moments."""
    initial = dict(zip(filled, operands[len(layout.banks) :], strict=True))

    def buffer(bank: Bank, leaf: jax.Array, name: str, dtype: jnp.dtype) -> jax.Array:
        if bank.is_sharded:
            return full_like(leaf, initial.get(name, 0), dtype)
        full = jnp.full_like(leaf, initial.get(name, 0), dtype, bank.shape)
        if name not in initial or len(bank.members) == 1:
            return full
        # The padding stays 0, as it is in a state that was loaded.
        sizes = (math.prod(layout.shapes[i] or ()) for i in bank.members)
        spans = tuple((start, start + size) for start, size in zip(bank.offsets, sizes, strict=True))
        return jnp.where(in_ranges(spans, full), full, 0)

    buffers = tuple(
        {name: buffer(bank, leaf, name, kind) for name, kind in names}
        for bank, leaf, names in zip(layout.banks, operands, moments, strict=False)
    )
    count, skipped = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    return State(count, skipped, jnp.zeros((), dtype) if with_norm else None, buffers, layout)
