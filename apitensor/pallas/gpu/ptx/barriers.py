"""Barriers for a block and a warp, and the waits for `Buffer.copy`.

Pallas orders only the accesses and copies that it emits itself, and knows nothing of those in inline PTX. It also has
no way to keep ptxas from unrolling a loop.
"""

from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.ptx.assembly import inline_ptx


def _emit(instructions: str) -> None:
    if not interpreting():  # The interpreter does everything at once, for all threads.
        inline_ptx(lambda: instructions)


def no_unroll() -> None:
    """Call first in a loop's body to keep ptxas from unrolling it, which would take more registers."""
    _emit('.pragma "nounroll";')


def sync_threads() -> None:
    """Wait until every thread of the block is here."""
    _emit("bar.sync 0;")


def sync_warp() -> None:
    _emit("bar.warp.sync -1;")


def commit_copies() -> None:
    """Make one group of the copies that were started since the last commit."""
    _emit("cp.async.commit_group;")


def wait_for_copies(pending: int) -> None:
    """Wait until all but the latest ``pending`` groups of copies have landed, in every thread of the block."""
    # wgmma reads shared memory through the async proxy, which sees cp.async's writes only after a fence.
    _emit(f"cp.async.wait_group {pending};" + " fence.proxy.async.shared::cta;" * current_gpu().is_hopper)
    sync_threads()


def wait_for_own_copies() -> None:
    """Wait for this thread's copies, with no barrier. No other thread may read them."""
    _emit("cp.async.wait_all;")
