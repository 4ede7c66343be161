"""`Optimizer`: the checks of a call, and then one program for the whole step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.array import never_scalar
from apitensor._array.boundary import unwrap, wrap_like
from apitensor._array.execution import is_traced, keeping_width
from apitensor._primitive.sharding import varying_axes
from apitensor.optim._checks import Flat, check_state, flatten_alike, parameter_array, trained_leaves
from apitensor.optim._hyperparameters import as_number, as_scalar
from apitensor.optim._mask import Decayed, decayed_elements
from apitensor.optim._moments import Moments
from apitensor.optim._norm import spanned_axes
from apitensor.optim._rules import Rule
from apitensor.optim._state import RESIDUAL, State, holds_scales, make_state, trees_of
from apitensor.optim._step import Options, optimizer_step, widest
from apitensor.optim._trees import TRAINABLE, flatten


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """What `sgd`, `adam` and the others return. It also serves as an optax transformation."""

    _name: str
    _rule: Rule
    _numbers: Mapping[str, Any]  # floats, traced scalars and schedules
    _moments: Moments
    _mask: Any
    _skip_nonfinite: bool
    _maximize: bool
    _norm_axes: tuple[Hashable, ...] | None
    _seed: Any  # None unless it rounds stochastically
    _masks: dict[Hashable, tuple[Decayed, ...]] = dataclasses.field(default_factory=dict)  # by structure and shapes
    _filled_fields: set[str] = dataclasses.field(default_factory=set)  # of the states that `init` has made

    def __repr__(self) -> str:
        return f"<apitensor.optim.{self._name}>"

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        """As in optax, ``init, update = opt``."""
        return iter((self.init, self.update))

    def init(self, params: Any) -> State:
        """The state before the first step."""
        function = f"{self._name}.init"
        if self._moments.bits is None:
            raise TypeError(
                f"{function}: moment_bits is traced; it must be 8 or 32, so give optax.inject_hyperparams "
                'static_args="moment_bits"'
            )
        leaves, structure = flatten(params)
        arrays = [parameter_array(function, structure, i, leaf) for i, leaf in enumerate(leaves)]
        trained = {i: x for i, x in enumerate(arrays) if x is not None and x.dtype in TRAINABLE}
        if trained:
            self._decayed(function, params)  # A bad mask is refused here, not at the first step.
        kept = {i: self._moments.initial(x) for i, x in trained.items()}
        (fields,), filled = self._moments.possible_fields(), set().union(*kept.values())
        # When flax.nnx writes a new state back, it takes an `Array` in that for a container.
        like = arrays if type(params).__module__.startswith("flax.nnx") else leaves
        trees = {name: _tree(structure, like, {i: x[name] for i, x in kept.items() if name in x}) for name in fields}
        self._filled_fields.update(filled)
        if type(params).__module__.startswith("optax.tree_utils"):
            # tree_map_params finds the trees of a state by calling init on a marker, which cannot tell us a dtype.
            filled, trees = self._filled_fields, {name: 0 if holds_scales(name) else params for name in fields}
        if RESIDUAL not in filled:
            trees[RESIDUAL] = None
        return make_state(self._initial_counters(list(trained.values())), trees)

    def step(
        self, params: Any, grads: Any, state: State, *, learning_rate: Any = None, rate_factor: Any = None
    ) -> tuple[Any, State]:
        """The parameters and the state after one step.

        For this step, ``learning_rate`` replaces the optimiser's rate, and ``rate_factor`` multiplies it. The arguments
        stay valid. Under ``jit``, donate ``params`` and ``state`` to have them updated in place.
        """
        rates = {"learning_rate": learning_rate, "rate_factor": rate_factor}
        flat, results, state = self._run(f"{self._name}.step", params, grads, state, rates, as_update=False)
        leaves = flat.params or [None]
        return _tree(flat.structure, leaves, dict(enumerate(map(unwrap, leaves))) | results), state

    def update(
        self,
        updates: Any,
        state: State,
        params: Any = None,
        *,
        learning_rate: Any = None,
        rate_factor: Any = None,
        **extra_args: Any,
    ) -> tuple[Any, State]:
        """From the gradients ``updates``: what to add to the parameters, and the new state, as in optax.

        ``params`` is needed for weight decay and for 16-bit parameters. The rates are as in `step`, and ``extra_args``
        are those that other transformations of optax take, which are ignored.
        """
        rates = {"learning_rate": learning_rate, "rate_factor": rate_factor}
        flat, results, state = self._run(f"{self._name}.update", params, updates, state, rates, as_update=True)
        leaves = flat.grads if flat.params is None else flat.params
        for i, leaf in enumerate(leaves):
            if i not in results and (hasattr(leaf, "dtype") or isinstance(leaf, int)):
                results[i] = _no_change(unwrap(leaf))
        return _tree(flat.structure, leaves, results), state

    def _run(
        self, function: str, params: Any, grads: Any, state: State, rates: Mapping[str, Any], *, as_update: bool
    ) -> tuple[Flat, dict[int, jax.Array], State]:
        """The flattened arguments, the result for each leaf that is trained by its place, and the new state."""
        check_state(function, state, self._moments)
        flat = flatten_alike(function, grads, params, state)
        trained = dict(trained_leaves(function, flat, self._moments, as_update=as_update))
        if params is None and trained and (not as_update or "weight_decay" in self._numbers):
            raise ValueError(
                f"{function}: params is None; {'weight decay' if as_update else 'it'} needs the parameters"
            )
        if params is None and trained and self._seed is not None:
            raise ValueError(f"{function}: params is None; stochastic rounding needs the parameters")
        leaves, counters = list(trained.values()), (unwrap(state.count), unwrap(state.skipped))
        given = {**self._numbers, **{name: x for name, x in rates.items() if x is not None}}
        numbers = {name: _at_step(function, name, x, counters[0]) for name, x in given.items()}
        decayed = self._decayed(function, params) if trained else ()
        arrays = jax.tree.leaves(leaves)
        options = Options(
            rule=self._rule,
            decayed=tuple(decayed[i] if decayed else True for i in trained),
            norm_axes=spanned_axes(function, self._norm_axes, [x.gradient for x in leaves]) if self._has_norm else (),
            skip_nonfinite=self._skip_nonfinite,
            maximize=self._maximize,
            as_update=as_update,
            # Writing over an argument that cannot have been donated would only make XLA copy it first.
            in_place=is_traced((arrays, counters)),
        )
        step = functools.partial(optimizer_step, options, numbers, counters, leaves, self._seed)
        new_counters, results, kept = keeping_width(function, lambda *_: step(), *arrays)
        trees = trees_of(state) | {
            name: _tree(flat.structure, old, {i: x[name] for i, x in zip(trained, kept, strict=True) if name in x})
            for name, old in flat.kept.items()
        }
        return flat, dict(zip(trained, results, strict=True)), make_state(new_counters, trees)

    @property
    def _has_norm(self) -> bool:
        return self._skip_nonfinite or "clip_norm" in self._numbers

    def _decayed(self, function: str, params: Any) -> tuple[Decayed, ...]:
        """For each leaf, or nothing if there is no mask."""
        if self._mask is None:
            return ()
        leaves, structure = flatten(params)
        key = structure, tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
        if key not in self._masks:
            self._masks[key] = decayed_elements(function, self._mask, params)
        return self._masks[key]

    def _initial_counters(self, trained: Sequence[jax.Array]) -> list[Any]:
        """Inside `shard_map` they vary from the start as a step will make them vary, which a loop's carry needs."""
        apart = tuple(frozenset().union(*map(varying_axes, trained)) - set(self._norm_axes or ()))

        def zero(dtype: Any, varies: bool) -> jax.Array:
            with jax.enable_x64(True):
                return (
                    lax.pcast(jnp.zeros((), dtype), apart, to="varying") if varies and apart else jnp.zeros((), dtype)
                )

        norm = zero(widest(trained), True) if self._has_norm else None
        return [zero(jnp.int32, self._skip_nonfinite), zero(jnp.int32, self._skip_nonfinite), norm]


def _tree(structure: Any, like: Sequence[Any], arrays: Mapping[int, Any]) -> Any:
    """A tree with these arrays at their places, each of the kind of its counterpart in ``like``, and None elsewhere."""
    leaves = (never_scalar(wrap_like(arrays[i], like[i])) if i in arrays else None for i in range(structure.num_leaves))
    return structure.unflatten(leaves)


def _at_step(function: str, argument: str, value: Any, count: jax.Array) -> Any:
    if callable(value):
        argument, value = f"the value of the schedule {argument}", value(count)
    value = as_scalar(function, argument, value)
    most = math.inf if argument == "clip_norm" else None
    return as_number(function, argument, value, most) if isinstance(value, float) else value


def _no_change(x: Any) -> jax.Array:
    """For a parameter that is not trained or, if that is not given, for its gradient, whose float0 cannot be added."""
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    with jax.enable_x64(True):
        return jnp.zeros(jnp.shape(x), bool if dtype == jax.dtypes.float0 else dtype)
