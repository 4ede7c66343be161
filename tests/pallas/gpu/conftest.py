import pytest

import apitensor as xp
from apitensor._compat import HAS_KERNELS
from tests.support import KERNEL_PATH

collect_ignore_glob = [] if HAS_KERNELS else ["test_*.py"]


@pytest.fixture(autouse=True, params=sorted({"interpret", KERNEL_PATH}))
def twin(request):
    """On a GPU each test runs both the PTX and its twin."""
    with xp.implementation(request.param):
        yield request.param
