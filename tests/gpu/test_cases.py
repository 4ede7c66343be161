"""Every kernel compiles for the GPU that ``--gpu`` names or that is here, and on that one equals the XLA path."""

import re

import numpy as np

from tests.gpu.cases import CASES, Case, each, eighths
from tests.gpu.compiling import LAUNCH, fused_launches
from tests.support import ON_GPU, portable_form


@each(CASES)
def test_a_case_compiles_and_on_a_gpu_equals_xla(compiled, case, request):
    programs = [compiled("pallas")]
    if case.family in request.config.getoption("portable"):
        with portable_form():
            programs.append(compiled("pallas"))
    reference = ON_GPU and case.results_of(compiled("xla"))
    for program in programs:
        assert LAUNCH in program.as_text()
        assert not fused_launches(program)
        for actual, expected in zip(case.results_of(program), reference, strict=True) if ON_GPU else ():
            assert np.linalg.norm(actual - expected) <= case.tolerance * np.linalg.norm(expected)


@each([case for case in CASES if case.name == "attention-bfloat16-64"])
def test_attention_copies_nothing_out_of_a_fused_projection_or_into_its_gradient(compiled, case):
    rows, columns = case.shapes[0].shape
    entry = compiled("auto").as_text().partition("ENTRY")[2]
    makers = re.findall(rf"= \(?bf16\[(?:1,)?{rows},(?:{columns}|{columns // 3})\].*? ([\w-]+)\(", entry)
    assert makers.count("custom-call") == 3
    assert set(makers) <= {"custom-call", "parameter", "bitcast", "get-tuple-element", "tuple"}


def _every_operation(x):
    from tests.pallas.gpu.functions import in_a_kernel

    return in_a_kernel(x)


@each([Case("slices", "elementwise", _every_operation, [eighths(128, dtype="float32")])])
def test_every_elementwise_operation_compiles(compiled, case):
    assert LAUNCH in compiled("pallas").as_text()
