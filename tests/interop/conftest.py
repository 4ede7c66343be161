import jax
import pytest


@pytest.fixture(autouse=True)
def x64():
    """SciPy and scikit-learn compute in float64 on NumPy arrays, which give the expected values."""
    with jax.enable_x64(True):
        yield
