"""The manual's sharded search, on four devices in two processes. Each runs this file."""

import doctest
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax

ROOT, PROCESSES = Path(__file__).parents[2], 2


def test_two_processes_find_the_documents_that_the_manual_shows():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "tests.sharding.test_search", address]
    processes = [
        subprocess.Popen([*command, str(rank)], cwd=ROOT, env=os.environ | settings) for rank in range(PROCESSES)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * PROCESSES
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, PROCESSES, int(rank), coordinator_bind_address=address)
    first, *_, last = re.findall(r"```python\n(.*?)```", (ROOT / "docs/search.md").read_text("utf-8"), re.DOTALL)
    text = first[: first.index(">>> index = ")] + last
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "search.md", None, 0))
    assert (jax.device_count(), results.failed) == (4, 0)
    jax.distributed.shutdown()
