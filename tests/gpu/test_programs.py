"""The cases and the programs: compiled for the GPU that ``--gpu`` names or that is here, and on that one also run."""

import re

import jax
import numpy as np
import pytest

from tests.gpu.cases import CASES, FAMILIES
from tests.gpu.compiling import compile_for
from tests.gpu.programs import PROGRAMS
from tests.support import ON_GPU, assert_close

pytestmark = [pytest.mark.kernels, pytest.mark.every_case]

LAUNCH = 'custom_call_target="mosaic_gpu_v2"'


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture
def compiled(request, case):
    """Compiles to machine code, which shows bad PTX and too much shared memory."""
    capability = request.config.getoption("gpu")
    if not (capability or ON_GPU):
        pytest.skip("needs a GPU, or --gpu")
    if case.family not in (request.config.getoption("family") or FAMILIES):
        pytest.skip("of another family")

    def run(implementation, **options):
        program = jax.jit(case.function, **options)
        with case.on(implementation):
            if capability:
                return compile_for(tuple(map(int, capability.split("."))), program, *case.shapes)
            return program.lower(*case.shapes).compile()

    return run


def fused_launches(program):
    """The computations that hold a launch, and that a fusion calls."""
    text = program.as_text()
    holders = {re.search(r"%[\w.-]+", part)[0] for part in text.split("\n\n") if LAUNCH in part}
    return holders & set(re.findall(r" fusion(?:-start)?\(.*calls=(%[\w.-]+)", text))


def results_of(program, case):
    with case.on("auto"):
        return [np.asarray(x).astype(np.float64) for x in jax.tree.leaves(program(*case.drawn()))]


@each(CASES)
def test_a_case_compiles_and_on_a_gpu_equals_xla(compiled, case):
    program = compiled("pallas")
    assert LAUNCH in program.as_text()
    assert not fused_launches(program)
    if ON_GPU:
        for actual, expected in zip(results_of(program, case), results_of(compiled("xla"), case), strict=True):
            assert np.linalg.norm(actual - expected) <= case.tolerance * np.linalg.norm(expected)


@each(PROGRAMS)
def test_a_program_has_no_fused_launch_and_on_a_gpu_equals_xla(compiled, case):
    donated = (0,) * (jax.tree.leaves(jax.eval_shape(case.function, *case.shapes))[0].shape == case.shapes[0].shape)
    program = compiled("auto", donate_argnums=donated)
    assert LAUNCH in program.as_text()
    assert not fused_launches(program)
    if ON_GPU:
        for actual, expected in zip(results_of(program, case), results_of(compiled("xla"), case), strict=True):
            assert_close(actual, expected, case.tolerance)
