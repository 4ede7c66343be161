import jax
import pytest

import apitensor as xp
from apitensor._compat import HAS_INTERPRETER, HAS_KERNELS

jax.config.update("jax_num_cpu_devices", 8)  # before anything asks for a device

from tests.support import KERNEL_PATH, ON_GPU  # noqa: E402

if not ON_GPU:
    # Most of the time goes into compiling tiny programs.
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and not (HAS_KERNELS if ON_GPU else HAS_INTERPRETER):
        pytest.skip("this JAX cannot run the kernels")
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(params=["xla", pytest.param(KERNEL_PATH, marks=pytest.mark.kernels)])
def path(request):
    """Runs a test through XLA and through the kernels: on the GPU if there is one, else in the interpreter."""
    with xp.implementation(request.param):
        yield request.param
