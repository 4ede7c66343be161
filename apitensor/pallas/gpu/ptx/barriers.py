"""Barriers, and waits for asynchronous copies."""

from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.ptx.assembly import inline_ptx


def _order(instructions: str) -> None:
    if not interpreting():  # The interpreter does everything at once, for all threads.
        inline_ptx(lambda: instructions)


def no_unroll() -> None:
    """First in a loop: keep the assembler from unrolling it, which would take registers."""
    _order('.pragma "nounroll";')


def sync_threads() -> None:
    """Wait until every thread of the block is here."""
    _order("bar.sync 0;")


def sync_warp() -> None:
    _order("bar.warp.sync -1;")


def commit_copies() -> None:
    """Close a group of copies."""
    _order("cp.async.commit_group;")


def wait_for_copies(later_groups: int) -> None:
    """Wait for the whole block's groups of copies, but for the latest ones."""
    # wgmma reads shared memory by another route than the copies write it.
    _order(f"cp.async.wait_group {later_groups};" + " fence.proxy.async.shared::cta;" * current_gpu().is_hopper)
    sync_threads()


def wait_for_own_copies() -> None:
    """For copies that only the thread which started them will read."""
    _order("cp.async.wait_all;")
