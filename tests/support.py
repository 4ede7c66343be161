"""What the tests of all the kernel families share."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from apitensor._array.eager import size_buckets
from apitensor._compat import HAS_KERNELS

ON_GPU = jax.default_backend() == "gpu"
KERNEL_PATH = "pallas" if ON_GPU else "interpret"
FORMS = {"hopper": (9, 0), "portable": (8, 0)}  # of the kernels, with a capability that gets each

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)  # a case of a test that runs only on a GPU
# For a case whose kernels another case runs already: the interpreter takes many seconds to compile them.
not_interpreted = functools.partial(pytest.param, marks=pytest.mark.not_interpreted)


def portable_form():
    """A context in which kernels take the form that other GPUs than Hopper get."""
    from apitensor.pallas.gpu.devices import pretend

    return pretend(FORMS["portable"])


def lower_for_cuda(function, *arguments, **jit_options):
    """The text of the program that a GPU would be given, made without one."""
    if not HAS_KERNELS:
        pytest.skip("this JAX cannot lower the kernels")
    return jax.jit(function, **jit_options).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(text):
    """The name of the kernel of each launch in a lowered program."""
    return re.findall(r"@mosaic_gpu.*?apitensor_(\w+?)_mosaic_gpu", text)


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each program that is compiled meanwhile."""
    names = []

    def record(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def forget_sizes():
    """Have eager calls choose between exact sizes and buckets as in a fresh process."""
    size_buckets._records.cache_clear()


def rounded(values, dtype):
    """float64 values that ``dtype`` holds exactly."""
    return np.asarray(values).astype(jnp.dtype(dtype)).astype(np.float64)


def assert_close(actual, expected, tolerance):
    """Every element is within ``tolerance`` of the largest expected magnitude, the scale of a sum's rounding."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)


def run_python(*arguments, cwd=None, **variables):
    """Run a fresh interpreter on this checkout. It must succeed, and takes only the GPU memory that it needs."""
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
