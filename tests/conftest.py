import collections
import contextlib
import gc
import os
from pathlib import Path

import jax
import pytest

import apitensor as xp
from apitensor._compat import HAS_KERNELS

jax.config.update("jax_num_cpu_devices", 8)  # before anything asks for a device
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it once, when the first test file imports it.

from tests.gpu.families import paths_of  # noqa: E402
from tests.support import KERNEL_PATH, ON_GPU, portable_form  # noqa: E402


def pytest_configure(config):
    # Most of the time goes into compiling tiny programs.
    jax.config.update("jax_disable_most_optimizations", not (ON_GPU or config.getoption("gpu")))
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--gpu", metavar="CAPABILITY", help="compile for a GPU that is not here, such as 8.0")
    parser.addoption("--family", action="append", help="of the cases and programs in tests/gpu, run only this family's")
    parser.addoption("--first-of-family", action="store_true", help="of those cases, run only each family's first")
    parser.addoption("--list-unimportable", metavar="FILE", help="write the tests that lack a library to FILE")
    parser.addoption("--cases", type=int, metavar="N", help="run only the first N cases of each test")
    parser.addoption(
        "--portable",
        action="append",
        default=[],
        metavar="FAMILY",
        help="run this family's kernels once more, in the form that other GPUs than Hopper get",
    )


def pytest_generate_tests(metafunc):
    families = metafunc.config.getoption("portable")
    if families and any(map(metafunc.definition.path.is_relative_to, paths_of(families))):
        metafunc.parametrize("form", ["own", "portable"], indirect=True)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """JAX's caches come to hold millions of objects, and each full collection would take seconds to go through them."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def form(request):
    with portable_form() if getattr(request, "param", None) == "portable" else contextlib.nullcontext():
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    most, seen, kept = config.getoption("cases") or len(items), collections.Counter(), []
    for item in items:
        form = item.callspec.params.get("form") if hasattr(item, "callspec") else None
        needs_gpu = bool(item.get_closest_marker("gpu"))
        group = item.function, form, needs_gpu, ON_GPU and bool(item.get_closest_marker("not_interpreted"))
        seen[group] += 1
        has_turn = seen[group] <= most or item.get_closest_marker("every_case")
        if has_turn and (form != "portable" or item.get_closest_marker("kernels")):
            kept.append(item)
    items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("list_unimportable"):
        skipped = terminalreporter.stats.get("skipped", [])
        Path(path).write_text("".join(f"{x.nodeid}\n" for x in skipped if "could not import" in x.longrepr[2]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and not HAS_KERNELS:
        pytest.skip("this JAX cannot run the kernels")
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(params=["xla", pytest.param(KERNEL_PATH, marks=pytest.mark.kernels)])
def path(request):
    """Runs a test through XLA and through the kernels: on the GPU if there is one, else in the interpreter."""
    if request.param == "interpret" and request.node.get_closest_marker("not_interpreted"):
        pytest.skip("runs its kernels only on a GPU")
    with xp.implementation(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def x32():
    with jax.enable_x64(False):
        yield
