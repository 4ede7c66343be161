"""The time to trace, lower and compile a step of AdamW with clipping, for a transformer with very many leaves."""

import argparse
import time

import jax

from benchmarks.families.optim import methods
from benchmarks.inputs.optim_data import gpt2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optim_compiling", description=__doc__)
    parser.add_argument("leaves", type=int)
    parser.add_argument("contender", choices=["apitensor", "optax"], help="one for each process, so nothing is cached")
    arguments = parser.parse_args()
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in gpt2(128, arguments.leaves)[: arguments.leaves]]
    (method,) = (method for method in methods("adamw", clip=True) if method.name == arguments.contender)
    state, start = jax.eval_shape(method.init, params), time.perf_counter()
    lowered = jax.jit(method.step, donate_argnums=(0, 1)).lower(params, state, params)
    lowering = time.perf_counter() - start
    lowered.compile()
    print(
        f"{jax.devices()[0].device_kind}, {arguments.leaves} leaves, {method.name}: "
        f"{time.perf_counter() - start:.1f} s, of which {lowering:.1f} to trace and lower"
    )


if __name__ == "__main__":
    main()
