"""Check the kernels on a GPU, and record which have passed. Any other argument goes to pytest.

It runs the cases and the programs of this folder, the tests of the layer that kernels are written on, the first case
of every other test of a kernel, all in both forms, and a case of each family under compute-sanitizer.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

# Many processes share the GPU, and none needs its products tuned.
ON_THE_GPU = os.environ | {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
    "OMP_NUM_THREADS": "1",
}
os.environ["JAX_PLATFORMS"] = "cpu"  # so that the fingerprints are the same on every machine

import jax  # noqa: E402

from tests.gpu.cases import CASES, FAMILIES  # noqa: E402
from tests.gpu.fingerprints import digest, fingerprints  # noqa: E402

TESTS, RECORD = Path(__file__).parent.parent, Path(__file__).with_name("checked.json")


def run_tests(families, pytest_arguments):
    patterns = ["gpu", "pallas", *(pattern for family in families for pattern in FAMILIES[family])]
    paths = sorted({str(path) for pattern in patterns for path in TESTS.glob(pattern)})
    options = ["-q", "-n", str(os.cpu_count()), "--dist", "worksteal", "--both-forms", "--cases", "1"]
    options += ["--ignore-glob=*/test_lowering.py", *(f"--family={family}" for family in families)]
    command = [sys.executable, "-m", "pytest", "-m", "kernels or gpu", *options, *pytest_arguments]
    return subprocess.run([*command, *paths], env=ON_THE_GPU).returncode == 0


def sanitize(tool, case):
    """It sees an overrun of a program's argument or result, though not of an intermediate: those share one buffer."""
    options = f"--tool {tool} --error-exitcode 1 --kernel-name kns=apitensor --report-api-errors no --print-limit 3"
    options += " --target-processes application-only" + " --padding 1024" * (tool == "memcheck")
    flags = " --xla_gpu_enable_command_buffer= --xla_gpu_force_compilation_parallelism=1"
    command = ["compute-sanitizer", *options.split(), sys.executable, "-m", "tests.gpu.sanitized", case.name]
    environment = ON_THE_GPU | {"XLA_FLAGS": ON_THE_GPU["XLA_FLAGS"] + flags}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode == 0, f"{tool} on {case.name}: {result.stdout[-3000:] if result.returncode else 'clean'}"


def check(cases, pytest_arguments):
    first_of_family = {case.family: case for case in reversed(cases)}
    with ThreadPoolExecutor(max(1, os.cpu_count() // 4)) as pool:
        runs = [
            pool.submit(sanitize, tool, case) for case in first_of_family.values() for tool in ("racecheck", "memcheck")
        ]
        passed = run_tests(sorted(first_of_family), pytest_arguments)
        pool.shutdown(cancel_futures=not passed)
    reports = [run.result() for run in runs if not run.cancelled()]
    print(*(report for _, report in reports), sep="\n")
    return passed and all(is_clean for is_clean, _ in reports)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--changed", action="store_true", help="only the kernels that have changed since they passed")
    parser.add_argument("--list", action="store_true", help="name those kernels and stop; this needs no GPU")
    (arguments, pytest_arguments), start = parser.parse_known_args(), time.monotonic()

    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        by_case = list(pool.map(fingerprints, (case.name for case in CASES)))
    hashes = {name: digest(*(x[name] for x in by_case if name in x)) for name in sorted(set().union(*by_case))}
    passed = {entry["hash"]: entry for entry in record.values()}
    changed = [name for name in hashes if hashes[name] not in passed]
    if arguments.list or (arguments.changed and not changed):
        versions = ", ".join(sorted({entry["jax"] for entry in record.values()}))
        print(f"Of {len(hashes)} kernels, on JAX {jax.__version__}, these have changed since they passed on a GPU")
        print(f"with JAX {versions}: {', '.join(changed) or 'none'}")
        return 0

    wanted = changed if arguments.changed else hashes
    ask = [sys.executable, "-c", "import jax; print(jax.devices('cuda')[0].device_kind)"]
    gpu = subprocess.run(ask, env=ON_THE_GPU, capture_output=True, text=True).stdout.strip()
    if not gpu:
        parser.error("JAX finds no NVIDIA GPU here; only --list works without one")
    if not check(
        [case for case, kernels in zip(CASES, by_case, strict=True) if kernels.keys() & wanted], pytest_arguments
    ):
        return 1
    passed |= {hashes[name]: {"hash": hashes[name], "gpu": gpu, "jax": jax.__version__} for name in wanted}
    lines = (f" {json.dumps(name)}: {json.dumps(passed[hashes[name]])}" for name in hashes)
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(wanted)} kernels passed on {gpu} in {time.monotonic() - start:.0f} s. Commit {RECORD.name}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
