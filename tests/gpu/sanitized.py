"""What runs under compute-sanitizer: one case in both forms, and again with wild integers for its offsets and ids."""

import sys

import jax
import numpy as np

from apitensor.pallas.gpu.devices import pretend
from tests.gpu.cases import CASES
from tests.support import FORMS


def wild(x, rng):
    """Near the right values, which a check that is off by one would pass; or anywhere."""
    reach = rng.choice([2, 300, 2**30])
    return x + rng.integers(-reach, reach + 1, x.shape, np.int32) if x.dtype == np.int32 else x


(case,), rng = (case for case in CASES if case.name == sys.argv[1]), np.random.default_rng(0)
for capability in FORMS.values():
    with case.on("pallas"), pretend(capability):
        program, arguments = jax.jit(case.function), case.drawn()
        for turn in range(5):
            jax.block_until_ready(program(*(wild(x, rng) if turn else x for x in arguments)))
