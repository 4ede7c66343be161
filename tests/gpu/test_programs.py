"""No program has a fusion around a launch, on the GPU that ``--gpu`` names or that is here. On that one they run."""

import jax

from tests.gpu.cases import each
from tests.gpu.compiling import LAUNCH, fused_launches
from tests.gpu.programs import PROGRAMS
from tests.support import ON_GPU, assert_close


@each(PROGRAMS)
def test_a_program_has_no_fused_launch_and_on_a_gpu_equals_xla(compiled, case):
    donated = (0,) * (jax.tree.leaves(jax.eval_shape(case.function, *case.shapes))[0].shape == case.shapes[0].shape)
    program = compiled("auto", donate_argnums=donated)
    assert LAUNCH in program.as_text()
    assert not fused_launches(program)
    if ON_GPU:
        for actual, expected in zip(case.results_of(program), case.results_of(compiled("xla")), strict=True):
            assert_close(actual, expected, case.tolerance)
