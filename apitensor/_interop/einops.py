"""A backend for einops, which finds the subclasses of its own and asks each whether it takes an array."""

from types import ModuleType

import wrapt

from apitensor._array.array import Array
from apitensor._array.methods import namespace

_backends: list[type] = []  # A class that nothing refers to may be collected.


@wrapt.when_imported("einops._backends")
def _(backends: ModuleType) -> None:
    class Backend(backends.NumpyBackend):  # type: ignore[name-defined]
        """NumPy's, with our namespace in its place."""

        framework_name = "apitensor"

        def __init__(self) -> None:
            self.np = namespace.module

        def is_appropriate_type(self, tensor: object) -> bool:
            return isinstance(tensor, Array)

    _backends.append(Backend)
