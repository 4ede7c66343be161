"""Optimiser steps against optax, PyTorch, bitsandbytes and jax-triton, in float32, with parameters and state donated.

"loop" cases run many steps in one program and give the device's time for them all. "call" cases give the wall time of
one jitted call, which the host limits for all but packed trees. "training" cases include the gradient.
"""

import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax

from apitensor import optim
from benchmarks.inputs.optim_data import CLIP_NORM, EPS, MOMENTUM, RATE, TREES, WEIGHT_DECAY, descend, model
from benchmarks.measuring.harness import (
    Case,
    Contender,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models import optim_transformer as transformer

TOLERANCE = 1e-3
TOLERANCE_IN_8_BITS = 0.09  # from one code to the next
REGULAR_TREES = ["gpt2", "resnet50", "adapters"]

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "adamw": {"eps": EPS, "weight_decay": WEIGHT_DECAY},
    "sgd": {"momentum": MOMENTUM},
    "rmsprop": {"eps": EPS, "eps_in_sqrt": False},
}
_PASSES = {"adamw": 7, "sgd": 5, "rmsprop": 5}  # over the elements: the gradient, and the rest in and out
_BYTES_IN_8_BITS = 3 * 4 + 4 * 33 / 32  # the same, with a byte for each moment and a scale for 32 of them


class Method(NamedTuple):
    name: str
    init: Callable[[Any], Any]
    step: Callable[[Any, Any, Any], tuple[Any, Any]]  # (params, state, grads) -> (params, state)
    pack: Callable[[Any], Any] = lambda tree: tree
    unpack: Callable[[Any], Any] = lambda tree: tree


def methods(rule: str, clip: bool, moment_bits: int = 32) -> Iterator[Method]:
    ours = getattr(optim, rule)(
        RATE, **_ARGUMENTS[rule], clip_norm=CLIP_NORM if clip else None, moment_bits=moment_bits
    )
    plain = Method("apitensor", ours.init, lambda params, state, grads: ours.step(params, grads, state))
    yield plain
    yield plain._replace(name="apitensor packed", pack=optim.pack, unpack=lambda packed: packed.unpack())
    if moment_bits == 32 and (optax := installed("optax")):
        theirs = getattr(optax, rule)(RATE, **_ARGUMENTS[rule])
        theirs = optax.chain(optax.clip_by_global_norm(CLIP_NORM), theirs) if clip else theirs

        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = theirs.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        yield Method("optax", theirs.init, step)


def _elements(tree: str) -> int:
    return sum(map(math.prod, TREES[tree]))


def steps(tree: str) -> int:
    """Enough for a loop to take about 10 ms."""
    return 10 * math.ceil(1e8 / _elements(tree))


def _arguments(method: Method, tree: str) -> tuple[Any, Any, Any]:
    params = method.pack(model(tree).params)
    return params, method.init(params), method.pack(model(tree).grads)


def in_a_loop(method: Method, tree: str, rule: str, clip: bool) -> Contender:
    def body(_: Any, carry: Any) -> Any:
        params, state, grads = carry
        grads = lax.optimization_barrier(grads)  # or the norm would be taken once, before the loop
        return *method.step(params, state, grads), grads

    def error(result: Any) -> float:
        return model(tree).error(rule, clip, steps(tree), method.unpack(result[0]))

    return Contender(
        method.name, lambda *x: lax.fori_loop(0, steps(tree), body, x), _arguments(method, tree), error, donate=3
    )


def call_by_call(method: Method, tree: str, rule: str, clip: bool) -> Contender:
    params, state, grads = _arguments(method, tree)
    step, carry = jax.jit(method.step, donate_argnums=(0, 1)), [jax.device_put(params, may_alias=False), state]

    def call() -> Any:
        carry[:] = step(*carry, grads)
        return carry[0]

    return Contender(method.name, call, (), lambda x: model(tree).error(rule, clip, 1, method.unpack(x)), kind="host")


def _pytorch(torch: Any, tree: str, clip: bool) -> Contender:
    params = to_torch(model(tree).params)
    for parameter, gradient in zip(params, to_torch(model(tree).grads), strict=True):
        parameter.grad = gradient
    optimizer = torch.optim.AdamW(params, RATE, **_ARGUMENTS["adamw"], fused=True)
    pending = types.SimpleNamespace(block_until_ready=torch.cuda.synchronize if ON_GPU else lambda: None)

    def call() -> Any:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()
        return pending

    return Contender("PyTorch fused", call, (), lambda _: model(tree).error("adamw", clip, 1, params), kind="host")


def _bitsandbytes(torch: Any, library: Any, tree: str) -> Contender:
    """In its best form: all leaves in one, and without `step`, which waits for the device."""
    x, x_gradient = (torch.cat([x.ravel() for x in to_torch(side)]) for side in (model(tree).params, model(tree).grads))
    x.grad, optimizer = x_gradient, library.optim.AdamW8bit([x], RATE, **_ARGUMENTS["adamw"])
    (group,) = optimizer.param_groups
    optimizer.init_state(group, x, 0, 0)

    def loop() -> None:
        for _ in range(steps(tree)):
            optimizer.update_step(group, x, 0, 0)

    def error(_: None) -> float:
        return model(tree).error("adamw", False, steps(tree), x.split([*map(math.prod, TREES[tree])]))

    return Contender("bitsandbytes", loop, (), error, kind="torch")


def _training(method: Method, layers: int, dtype: str) -> Contender:
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        grads = jax.grad(lambda params: transformer.loss(method.unpack(params), tokens, dtype))(params)
        return *method.step(params, state, grads), method.unpack(grads)["last"]["gain"]

    def error(result: Any) -> float:
        """That of the change in one leaf, given its gradient."""
        before, gradient = to_float64(params["last"]["gain"]), to_float64(result[2])
        after = to_float64(method.unpack(result[0])["last"]["gain"])
        return relative_error(after - before, descend("adamw", before, gradient, 1) - before)

    params = transformer.parameters(layers)
    packed = method.pack(params)
    return Contender(method.name, step, (packed, method.init(packed), transformer.tokens()), error, donate=2)


def _loops(tree: str, rule: str, clip: bool) -> Iterator[Contender]:
    for method in methods(rule, clip):
        yield in_a_loop(method, tree, rule, clip)
    if (rule, clip) == ("adamw", False) and tree in REGULAR_TREES and installed("jax_triton"):
        from benchmarks.peers import optim_triton

        yield in_a_loop(Method("jax-triton", optim_triton.init, optim_triton.step), tree, rule, clip)


def _loops_in_8_bits(tree: str) -> Iterator[Contender]:
    for method in methods("adamw", False, moment_bits=8):
        yield in_a_loop(method, tree, "adamw", False)
    if (torch := torch_on_this_device()) and (library := installed("bitsandbytes")):
        yield _bitsandbytes(torch, library, tree)


def _loops_in_bfloat16(tree: str, moment_bits: int) -> Iterator[Contender]:
    """Rounding adds noise to each element, so the error is that of the mean change along the expected one."""
    params, grads = jax.tree.map(lambda x: x.astype("bfloat16"), (model(tree).params, model(tree).grads))
    before, gradient = to_float64(params[1]), to_float64(grads[1])
    expected = descend("adamw", before, gradient, steps(tree)) - before

    def error(result: Any) -> float:
        return abs(float(((to_float64(result[0][1]) - before) * expected).sum() / (expected**2).sum()) - 1)

    for rounding in "stochastic", "residual":
        opt = optim.adamw(RATE, **_ARGUMENTS["adamw"], moment_bits=moment_bits, rounding=rounding)

        def body(_: Any, carry: Any, opt: Any = opt) -> Any:
            return *opt.step(carry[0], carry[2], carry[1]), carry[2]

        def loop(*carry: Any, body: Any = body) -> Any:
            return lax.fori_loop(0, steps(tree), body, carry)

        yield Contender(f"apitensor, {rounding}", loop, (params, opt.init(params), grads), error, donate=3)


def _calls(tree: str, rule: str, clip: bool) -> Iterator[Contender]:
    for method in methods(rule, clip):
        yield call_by_call(method, tree, rule, clip)
    if rule == "adamw" and (torch := torch_on_this_device()):
        yield _pytorch(torch, tree, clip)


def _training_steps(layers: int, dtype: str) -> Iterator[Contender]:
    for method in methods("adamw", False):
        yield _training(method, layers, dtype)


def cases() -> Iterator[Case]:
    for tree in TREES:
        for rule, clip in [("adamw", False), ("adamw", True), ("sgd", False), ("rmsprop", False)]:
            if tree not in REGULAR_TREES and rule != "adamw":
                continue
            name = f"{tree}, {rule}{' with clipping' * clip}"
            moved = 4 * _elements(tree) * (_PASSES[rule] + clip)
            if ON_GPU:
                yield Case(
                    f"{name}, loop of {steps(tree)}",
                    functools.partial(_loops, tree, rule, clip),
                    TOLERANCE,
                    steps(tree) * moved,
                )
            if (rule == "adamw" or not ON_GPU) and tree in REGULAR_TREES:
                yield Case(f"{name}, call", functools.partial(_calls, tree, rule, clip), TOLERANCE, moved)
        if ON_GPU and tree in REGULAR_TREES:
            name, moved = (
                f"{tree}, adamw in 8 bits, loop of {steps(tree)}",
                steps(tree) * _elements(tree) * _BYTES_IN_8_BITS,
            )
            yield Case(name, functools.partial(_loops_in_8_bits, tree), TOLERANCE_IN_8_BITS, round(moved))
    for bits in (32, 8) if ON_GPU else ():
        name = f"gpt2 in bfloat16, adamw in {bits} bits, loop of {steps('gpt2')}"
        yield Case(name, functools.partial(_loops_in_bfloat16, "gpt2", bits), TOLERANCE_IN_8_BITS)
    # XLA gathers a packed gradient in another way once the leaves are many.
    for layers, dtype in [(4, "float32"), (4, "bfloat16"), (12, "bfloat16")] if ON_GPU else [(2, "float32")]:
        yield Case(f"training {layers} layers, {dtype}", functools.partial(_training_steps, layers, dtype), TOLERANCE)
