"""A hash of what each kernel lowers to, in both forms. It is blind to names and to places in the source.

``python -m tests.gpu.fingerprints [REGEX]`` prints them, for the cases whose name matches. It needs no GPU.
"""

import collections
import gc
import hashlib
import re
import sys

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tests.gpu.cases import CASES
from tests.support import FORMS

# Lowering would spend much of its time on tracebacks and on collecting garbage.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000)


def digest(*texts):
    return hashlib.sha256(" ".join(sorted(set(texts))).encode()).hexdigest()[:16]


def _launches(case, capability):
    """The name and the hash of the Mosaic module of each launch."""
    from apitensor.pallas.gpu.devices import pretend

    with case.on("pallas"), pretend(capability):
        program = jax.jit(case.function).trace(*case.shapes).lower(lowering_platforms=("cuda",)).compiler_ir()
    modules = []

    def visit(operation):
        if operation.name == "stablehlo.custom_call" and "mosaic_gpu" in operation.attributes["call_target_name"].value:
            modules.append(operation.attributes["mhlo.backend_config"]["module"].value_bytes)
        return ir.WalkResult.ADVANCE

    program.operation.walk(visit)
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        for module in modules:
            text = ir.Module.parse(module).operation.get_asm(enable_debug_info=False)
            yield re.search(r"apitensor_(\w+?)_mosaic_gpu", text)[1], digest(re.sub(r"apitensor_\w+", "", text))


def fingerprints(name):
    """For each kernel that the case of this name launches, a hash of those launches in each form."""
    (case,), hashes = (case for case in CASES if case.name == name), collections.defaultdict(list)
    for capability in FORMS.values():
        launches = list(_launches(case, capability))
        for kernel in sorted({kernel for kernel, _ in launches}):
            hashes[kernel].append(digest(*(launch for other, launch in launches if other == kernel)))
    return dict(hashes)


if __name__ == "__main__":
    for name in (case.name for case in CASES if re.search("".join(sys.argv[1:]), case.name)):
        for kernel, hashes in fingerprints(name).items():
            print(name, kernel, *hashes, flush=True)
