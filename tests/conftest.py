import collections
import gc

import jax
import pytest

import apitensor as xp
from apitensor._compat import HAS_KERNELS

jax.config.update("jax_num_cpu_devices", 8)  # before anything asks for a device

from tests.support import KERNEL_PATH, ON_GPU  # noqa: E402


def pytest_configure(config):
    # Most of the time goes into compiling tiny programs.
    jax.config.update("jax_disable_most_optimizations", not (ON_GPU or config.getoption("gpu")))
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--gpu", metavar="CAPABILITY", help="compile for a GPU that is not here, such as 8.0")
    parser.addoption("--cases", type=int, metavar="N", help="run only the first N cases of each test")
    parser.addoption(
        "--portable", action="store_true", help="run the kernels in their form for other cards than Hopper"
    )


@pytest.fixture(autouse=True, scope="session")
def _form(request):
    if not request.config.getoption("portable"):
        yield
        return
    from apitensor.pallas.gpu.devices import pretend

    with pretend((8, 0)):
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if most := config.getoption("cases"):
        cases = collections.defaultdict(list)
        for item in items:
            if ON_GPU or not item.get_closest_marker("gpu"):
                cases[item.function].append(item)
        items[:] = [item for group in cases.values() for item in group[:most]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and not HAS_KERNELS:
        pytest.skip("this JAX cannot run the kernels")
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(params=["xla", pytest.param(KERNEL_PATH, marks=pytest.mark.kernels)])
def path(request):
    """Runs a test through XLA and through the kernels: on the GPU if there is one, else in the interpreter."""
    with xp.implementation(request.param):
        yield request.param
