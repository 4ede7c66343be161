"""A pipeline with warp specialisation: the last warpgroup, the producer, fills a ring of stages for the others."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import div_rem
from apitensor.pallas.gpu.devices import current_gpu, most_warpgroups, why_no_plain_kernels
from apitensor.pallas.gpu.launch import WARPGROUP

# For `launch`. Every access to shared memory is ordered by the ring's barriers.
COMPILER_PARAMS: dict[str, Any] = {
    "lowering_semantics": plgpu.LoweringSemantics.Lane,
    "unsafe_no_auto_barriers": True,
    "reduction_scratch_bytes": 0,
}
MOST_CONSUMERS = 4  # More would have too few registers.
_REGISTERS = 512  # of an SM, for one thread of each warpgroup
_PRODUCER_REGISTERS, _MOST_REGISTERS = 32, 240


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """The barriers of the stages. A ``position`` counts the steps that have passed through them.

    Every consumer must `wait` for every position and `release` it, both in order.
    """

    is_full: Any
    is_released: Any
    stages: int = dataclasses.field(metadata={"static": True})
    consumers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, stages: int, arrivals: int, consumers: int) -> "Ring":
        """A stage is full after so many ``arrivals``: of copies, or by `publish`."""
        barriers = (plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (arrivals, consumers))
        return cls(next(barriers), next(barriers), stages, consumers)

    def stage(self, position: jax.Array) -> jax.Array:
        return div_rem(position, self.stages)[1]

    def acquire(self, position: jax.Array) -> jax.Array:
        """Wait until the producer may fill this position's stage, and return that."""
        pl.when(position >= self.stages)(lambda: plgpu.barrier_wait(self.is_released.at[self.stage(position)]))
        return self.stage(position)

    def publish(self, position: jax.Array) -> None:
        plgpu.barrier_arrive(self.is_full.at[self.stage(position)])

    def wait(self, position: jax.Array) -> jax.Array:
        plgpu.barrier_wait(self.is_full.at[self.stage(position)])
        return self.stage(position)

    def release(self, position: jax.Array) -> None:
        plgpu.barrier_arrive(self.is_released.at[self.stage(position)])

    def drain(self, end: jax.Array) -> None:
        """The producer's last act, since Pallas wants every arrival awaited."""

        @pl.loop(end, end + self.stages)
        def _(position: jax.Array) -> None:
            self.acquire(position)


def can_specialise() -> bool:
    return current_gpu().is_hopper and not why_no_plain_kernels() and most_warpgroups() > MOST_CONSUMERS


def specialise(consumers: int, produce: Callable[[], None], consume: Callable[[], None]) -> None:
    """Run each warpgroup's role. Where registers are short, the producer hands most of its own to the consumers."""
    at_first = _REGISTERS // (consumers + 1) // 8 * 8
    raised = min(_MOST_REGISTERS, at_first + (at_first - _PRODUCER_REGISTERS) // consumers // 8 * 8)

    def role(run: Callable[[], None], registers: int, action: Any) -> None:
        if raised > at_first:
            plgpu.set_max_registers(registers, action=action)
        run()

    lax.cond(
        lax.axis_index(WARPGROUP) == consumers,
        lambda: role(produce, _PRODUCER_REGISTERS, "decrease"),
        lambda: role(consume, raised, "increase"),
    )
