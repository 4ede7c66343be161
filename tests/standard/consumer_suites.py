"""Run the array-API tests that SciPy and scikit-learn ship in their wheels, on this checkout.

    python tests/standard/consumer_suites.py [--results FOLDER] [module ...]

One case of each test function runs. array-api-strict goes first, as the control; then apitensor takes its place in the
cases that it passed, and in those that it skipped and PyTorch would run. The exit status is 1 if a case fails for any
cause but the known ones. This file is also the pytest plugin that does the choosing and the swapping.
"""

import argparse
import collections
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STRICT = "array_api_strict"
SCIPY = "cluster constants differentiate fft integrate interpolate linalg ndimage optimize signal spatial special stats"
MODULES = [*(f"scipy.{name}" for name in [*SCIPY.split(), "_lib"]), "sklearn"]

# Failures that no namespace on immutable buffers could avoid, or that are not the namespace's: test and error.
KNOWN_CAUSES = {
    "np.asarray(x) is read-only": r"ValueError: [a-z ]+ is read-only|test_zoom_1_gh20999_output",
    "scipy.special moves its result to the default device": (
        r"test_device_dtype::test_(entropy|hypothesis_tests|combine_pvalues).*CpuDevice\(id=0\) == CpuDevice\(id=1\)"
    ),
    "XLA flushes subnormal numbers to zero on a CPU": r"TestEstimatedCDF::test_transition.*Mismatched elements: 1 / 8",
    "a singular matrix raises no error": r"test_rbfinterp::.*test_rank_error.*DID NOT RAISE",
    "the test expects what the standard does not ask for": (
        r"TestXP_Mean::test_dtype.*DESIRED: array\(inf"
        r"|TestVectorizedFilter::test_input_validation.*`cval` must|test_supported_float_types.*float16"
    ),
}

# The control gives up on a function after this many cases that it does not pass.
_TRIES = 4
# Every compiled program takes memory maps, of which a process has a limited number.
_TESTS_BETWEEN_CLEARINGS = 100


def _name(item):
    return f"{item.module.__name__}::{item.nodeid.split('::', 1)[1]}"


def _function(name):
    """scikit-learn's common tests are one function over all estimators or metrics, so there each of those counts."""
    if ".test_common::" in name:
        return re.sub(r"CPU_DEVICE|device1|float32|float64", "", name)
    return name.partition("[")[0]


def _is_strict(value):
    """Whether a test's parameter names array-api-strict, in any of the suites' ways."""
    if isinstance(value, functools.partial):  # scikit-learn's estimator checks
        return any(map(_is_strict, value.keywords.values()))
    if hasattr(value, "_fields") and hasattr(value, "xp"):  # its pairs of namespace and device
        return _is_strict(value.xp)
    name = value.__name__ if isinstance(value, types.ModuleType) else value
    return isinstance(name, str) and name == STRICT


def _swapped(value):
    """The parameter with apitensor for array-api-strict, and two of JAX's devices for its devices."""
    import jax

    import apitensor

    if isinstance(value, str):
        first, second = jax.devices("cpu")
        return {STRICT: "apitensor", "CPU_DEVICE": first, "device1": second}.get(value, value)
    if not _is_strict(value):
        return value
    if isinstance(value, functools.partial):
        return functools.partial(value.func, *value.args, **{key: _swapped(x) for key, x in value.keywords.items()})
    return apitensor if isinstance(value, types.ModuleType) else type(value)(*map(_swapped, value))


def _pytorch_runs(item):
    if not item.module.__name__.startswith("scipy."):
        return True  # scikit-learn skips in the body of a test
    from scipy.conftest import _backends_kwargs_from_request as reasons

    return not any("torch" in reasons(types.SimpleNamespace(node=item), kind) for kind in ("skip", "xfail"))


def _read(path):
    """The last outcome of each case, by name."""
    return {row["name"]: row for row in map(json.loads, path.read_text().splitlines() if path.exists() else [])}


class _Run:
    """One pass of pytest. It writes a line of JSON for each case."""

    def __init__(self, log):
        self.log, self.passed = log, set()

    def pytest_collection_modifyitems(self, items):
        cases = collections.defaultdict(list)
        for item in items:
            slow = item.get_closest_marker("xslow")
            if hasattr(item, "callspec") and any(map(_is_strict, item.callspec.params.values())) and not slow:
                cases[_function(_name(item))].append(item)
        in_turn = (sorted(x, key=lambda item: hashlib.sha256(_name(item).encode()).digest()) for x in cases.values())
        items[:] = [item for group in in_turn for item in self.choose(group)]

    def choose(self, cases):
        return cases[:_TRIES]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if _function(_name(item)) in self.passed:
            pytest.skip("another case has passed")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.when == "call" or (report.when == "setup" and not report.passed):
            error = call.excinfo.exconly()[:1000] if call.excinfo else ""
            row = {"name": _name(item), "outcome": report.outcome, "error": error, "seconds": report.duration}
            with self.log.open("a") as file:
                print(json.dumps(row), file=file)
            if report.passed:
                self.passed.add(_function(row["name"]))
        return report


class _SwappedRun(_Run):
    def __init__(self, log, control):
        super().__init__(log)
        self.control, self.count = {name: row["outcome"] for name, row in _read(control).items()}, 0
        self.done = {name for name, row in _read(log).items() if row["outcome"] != "failed"}

    def choose(self, cases):
        passed = [item for item in cases if self.control.get(_name(item)) == "passed"]
        skipped = [item for item in cases if self.control.get(_name(item)) == "skipped" and _pytorch_runs(item)]
        chosen = [item for item in (passed or skipped)[:1] if _name(item) not in self.done]
        for item in chosen:
            item.callspec.params.update({key: _swapped(value) for key, value in item.callspec.params.items()})
        return chosen

    def pytest_runtest_teardown(self):
        self.count += 1
        if self.count % _TESTS_BETWEEN_CLEARINGS == 0:
            sys.modules["jax"].clear_caches()


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file to write")
    parser.addoption("--control", type=Path, help="the outcomes of array-api-strict; apitensor then takes its place")


def pytest_configure(config):
    log, control = config.getoption("outcomes"), config.getoption("control")
    config.pluginmanager.register(_SwappedRun(log, control) if control else _Run(log))


def _pytest(arguments, folder, report):
    environment = {
        # Nearly all of the time is compiling, and tests have many small programs in common.
        **{"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "programs")},
        **{"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1",
        **os.environ,
        **{"SCIPY_ARRAY_API": "1", "JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        **{"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
    }
    command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "-p", "no:cacheprovider", "-q", "--tb=short"]
    with report.open("w") as output:
        status = subprocess.call([*command, *arguments], cwd=folder, env=environment, stdout=output, stderr=output)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with status {status}:\n{report.read_text()[-3000:]}")


def run(module, folder):
    """The outcome of each chosen case of a module. What has passed in ``folder`` before is not run again."""
    control, ours, unfinished = (folder / f"{name}.jsonl" for name in (STRICT, "apitensor", "unfinished"))
    folder.mkdir(parents=True, exist_ok=True)
    if not control.exists():
        unfinished.write_text("")
        _pytest([f"--outcomes={unfinished}", "--pyargs", module], folder, control.with_suffix(".txt"))
        unfinished.rename(control)
    of_control = _read(control)
    if of_control:
        _pytest([f"--outcomes={ours}", f"--control={control}", "--pyargs", module], folder, ours.with_suffix(".txt"))
    rows = [row for row in _read(ours).values() if row["outcome"] != "skipped"]
    return [{**row, "control": of_control[row["name"]]["outcome"]} for row in rows]


def cause(row):
    """Why a case failed, if that is known."""
    text = f"{row['name']} {row['error']}"
    return next((cause for cause, pattern in KNOWN_CAUSES.items() if re.search(pattern, text, re.DOTALL)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("modules", nargs="*", default=MODULES, help="by default, all of SciPy and scikit-learn")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="keep outcomes and tracebacks here, and resume")
    arguments, failures = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        for module in arguments.modules:
            rows = run(module, (arguments.results or Path(temporary)).resolve() / module)
            groups = ([row["outcome"] for row in rows if row["control"] == kind] for kind in ("passed", "skipped"))
            counts = [f"{outcomes.count('passed')} of {len(outcomes)}" for outcomes in groups]
            print(f"{module}: passed {counts[0]} that strict passes, and {counts[1]} that it skips", flush=True)
            failures += [row for row in rows if row["outcome"] == "failed"]
    for known, count in collections.Counter(filter(None, map(cause, failures))).most_common():
        print(f"{count} failed because {known}")
    unexplained = [row for row in failures if not cause(row)]
    for row in unexplained:
        print(f"FAILED {row['name']}\n    {row['error']}")
    return 1 if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
