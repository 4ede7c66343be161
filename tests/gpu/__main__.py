"""Check the kernels on a GPU, and record which have passed.

It runs the cases and the programs of this folder, the tests of the layer that kernels are written on, the first case
of every other test of a kernel, all in both forms. compute-sanitizer checks the memory accesses of every case, and
looks for races in one of each family.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

# Many processes share the GPU, and none needs its products tuned.
ON_THE_GPU = os.environ | {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
    "OMP_NUM_THREADS": "1",
}
os.environ["JAX_PLATFORMS"] = "cpu"  # so that the fingerprints are the same on every machine

import jax  # noqa: E402

from tests.gpu.cases import CASES  # noqa: E402
from tests.gpu.families import FAMILIES, TESTS, paths_of  # noqa: E402
from tests.gpu.fingerprints import digest, fingerprints  # noqa: E402
from tests.gpu.programs import PROGRAMS  # noqa: E402

RECORD = TESTS / "gpu" / "checked.json"


def run_tests(families, with_two_forms, exit_first):
    """Gives the families that failed."""
    options = f"-q --tb=short -n {os.cpu_count()} --dist worksteal --cases 1 --ignore-glob=*/test_lowering.py".split()
    options += ["-m", "kernels or gpu", *["-x"] * exit_first]
    options += [*(f"--family={x}" for x in families), *(f"--portable={x}" for x in with_two_forms)]
    command = [sys.executable, "-m", "pytest", *options, TESTS / "gpu", *paths_of(families)]
    with tempfile.TemporaryDirectory() as cache:
        status = subprocess.run([*command, "-o", f"cache_dir={cache}"], env=ON_THE_GPU).returncode
        if status != pytest.ExitCode.TESTS_FAILED or exit_first:
            return set(families) if status else set()
        return set().union(*map(families_of, json.loads(Path(cache, "v/cache/lastfailed").read_text())))


def families_of(test):
    named = {case.family for case in (*CASES, *PROGRAMS) if test.endswith(f"[{case.name}]")}
    path = TESTS.parent / test.partition("::")[0]
    return named or {x for x in FAMILIES if any(map(path.is_relative_to, paths_of([x])))} or set(FAMILIES)


def sanitize(tool, case):
    """It sees an overrun of a program's argument or result, though not of an intermediate: those share one buffer."""
    options = f"--tool {tool} --error-exitcode 1 --kernel-name kns=apitensor --report-api-errors no --print-limit 3"
    options += " --target-processes application-only" + " --padding 1024" * (tool == "memcheck")
    flags = " --xla_gpu_enable_command_buffer= --xla_gpu_force_compilation_parallelism=1"
    command = ["compute-sanitizer", *options.split(), sys.executable, "-m", "tests.gpu.sanitized", case.name]
    environment = ON_THE_GPU | {"XLA_FLAGS": ON_THE_GPU["XLA_FLAGS"] + flags}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n{tool} on {case.name}: {result.stdout[-3000:] if result.returncode else 'clean'}", flush=True)
    return {case.family} if result.returncode else set()


def check(cases, exit_first):
    """Gives the families that failed. ``cases`` come with their fingerprints."""
    first_of_family = {case.family: case for case, _ in reversed(cases)}
    with_two_forms = {case.family for case, kernels in cases if any(len(set(x)) > 1 for x in kernels.values())}
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        runs = [pool.submit(sanitize, "racecheck", case) for case in first_of_family.values()]
        runs += [pool.submit(sanitize, "memcheck", case) for case, _ in cases]
        failed = run_tests(sorted(first_of_family), sorted(with_two_forms), exit_first)
        pool.shutdown(cancel_futures=exit_first and bool(failed))
    return failed.union(*(run.result() for run in runs if not run.cancelled()))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--changed", action="store_true", help="only the kernels that have changed since they passed")
    parser.add_argument("--list", action="store_true", help="name those kernels and stop; this needs no GPU")
    parser.add_argument("-x", "--exitfirst", action="store_true", help="stop at the first test that fails")
    arguments, start = parser.parse_args(), time.monotonic()

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        cases = list(zip(CASES, pool.map(fingerprints, (case.name for case in CASES)), strict=True))
    names = sorted({name for _, kernels in cases for name in kernels})
    hashes = {name: digest(*(x for _, kernels in cases for x in kernels.get(name, ()))) for name in names}
    passed = {entry["hash"]: entry for entry in json.loads(RECORD.read_text()).values()}
    changed = [name for name in names if hashes[name] not in passed]
    if arguments.list or (arguments.changed and not changed):
        versions = ", ".join(sorted({entry["jax"] for entry in passed.values()}))
        print(f"{len(names)} kernels, lowered with JAX {jax.__version__}; the record is from JAX {versions}.")
        print(f"Changed since they passed on a GPU: {', '.join(changed) or 'none'}")
        return 0

    ask = [sys.executable, "-c", "import jax; print(jax.devices('cuda')[0].device_kind)"]
    if not (gpu := subprocess.run(ask, env=ON_THE_GPU, capture_output=True, text=True).stdout.strip()):
        parser.error("JAX finds no NVIDIA GPU here; only --list works without one")
    wanted = changed if arguments.changed else names
    failed = check([(case, kernels) for case, kernels in cases if kernels.keys() & wanted], arguments.exitfirst)
    passed |= {hashes[name]: {"hash": hashes[name], "gpu": gpu, "jax": jax.__version__} for name in wanted}
    doubtful = {name for case, kernels in cases if case.family in failed for name in kernels}
    lines = [f" {json.dumps(name)}: {json.dumps(passed[hashes[name]])}" for name in names if name not in doubtful]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Checked {len(wanted)} kernels on {gpu} in {time.monotonic() - start:.0f} s.", end=" ")
    print(f"FAILED: {', '.join(sorted(failed))}" if failed else f"All passed; commit {RECORD.name}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
