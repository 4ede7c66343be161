import pytest

import apitensor as xp
from apitensor._compat import HAS_KERNELS
from tests.support import KERNEL_PATH

collect_ignore_glob = [] if HAS_KERNELS else ["test_*.py"]


@pytest.fixture(autouse=True)
def kernel_path():
    with xp.implementation(KERNEL_PATH):
        yield


def pytest_itemcollected(item):
    """These tests are quick, and they alone look at each instruction by itself."""
    item.add_marker("every_case")
