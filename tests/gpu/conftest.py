import jax
import pytest

from tests.gpu.cases import CASES
from tests.gpu.compiling import compile_for
from tests.gpu.families import FAMILIES
from tests.support import ON_GPU


def pytest_itemcollected(item):
    item.add_marker("kernels")
    item.add_marker("every_case")


@pytest.fixture
def compiled(request, case):
    """Compiles to machine code, which shows bad PTX and too much shared memory."""
    capability = request.config.getoption("gpu")
    if not (capability or ON_GPU):
        pytest.skip("needs a GPU, or --gpu")
    if case.family not in (request.config.getoption("family") or FAMILIES):
        pytest.skip("of another family")
    first = next(other for other in CASES if other.family == case.family)
    if request.config.getoption("first_of_family") and case in CASES and case is not first:
        pytest.skip("not the first of its family")

    def run(implementation, **options):
        program = jax.jit(case.function, **options)
        with case.on(implementation):
            if capability:
                return compile_for(tuple(map(int, capability.split("."))), program, *case.shapes)
            return program.lower(*case.shapes).compile()

    return run
