"""Threads that read and write one `Array` lose nothing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import nn, slices
from apitensor._array.ownership import SMALLEST_OWNED


@pytest.fixture(params=[400, SMALLEST_OWNED], ids=["copied by a write", "reused by a write"])
def size(request):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield request.param
    sys.setswitchinterval(interval)


def in_threads(*tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()


def test_writes_to_different_elements_are_all_stored(size):
    x = xp.zeros(size, dtype=xp.int32)

    def write(part):
        for i in range(100):
            (x if part % 2 else xp.reshape(x, (4, -1)).ravel())[100 * part + i] = 100 * part + i + 1

    in_threads(*(lambda part=part: write(part) for part in range(4)))
    assert x[:400].tolist() == list(range(1, 401))


def test_in_place_operators_are_single_steps(size):
    x = xp.zeros(size, dtype=xp.int32)

    def add(statement):
        code = compile(statement, "", "exec")
        for _ in range(100):
            exec(code, {"x": x, "xp": xp, "slices": slices})

    statements = [
        "x += 1",
        "x += 1",
        "x[:2] += 1",
        "x[:2] += xp.ones(2, dtype=xp.int8)",
        "slices.add(x[:2], 1, out=x[:2])",
    ]
    in_threads(*(lambda statement=statement: add(statement) for statement in statements))
    assert x[:3].tolist() == [500, 500, 200]


def test_a_reader_beside_a_writer_sees_whole_writes_and_keeps_its_exports(size):
    x, done, kept = xp.zeros(size), threading.Event(), []
    reads = [xp.sin, nn.relu, lambda x: x + x, lambda x: x[::-1] * 1, lambda x: x[[0, 1]], xp.zeros_like, jnp.asarray]
    reads += [lambda x: jnp.asarray(x[1:]), xp.Array.copy, lambda x: x.block_until_ready().copy(), np.asarray]

    def write():
        while not done.is_set():
            x[...] += 1

    def read():
        try:
            kept.extend(read(x) for _ in range(20) for read in reads)
        finally:
            done.set()

    in_threads(write, read)
    assert [np.ptp(np.asarray(result)) for result in kept] == [0] * len(kept)


def test_two_arrays_written_from_each_other_do_not_deadlock(size):
    a, b = xp.ones(size, dtype=xp.int32), xp.ones(size, dtype=xp.int32)

    def mix(target, source):
        for _ in range(100):
            target[1:] |= source[:-1]
            target &= source

    in_threads(lambda: mix(a, b), lambda: mix(b, a))
    assert a.tolist() == b.tolist() == [1] * size
