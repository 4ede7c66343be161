"""Noticing a write to an array that nothing refers to, such as `x[i]` in `x[i][j] = v`."""

import sys
import warnings


class _Probe:
    references = 0

    def __setitem__(self, key: object, value: object) -> None:
        _Probe.references = sys.getrefcount(self)


# Measured, because the count differs between Python versions.
_Probe()[0] = None
TEMPORARY_REFERENCES = _Probe.references


def warn_of_lost_write(target: object) -> None:
    """Warn the caller of `target.__setitem__`, which saw no more than `TEMPORARY_REFERENCES` references."""
    # From Python 3.14 on, a local variable may be passed without being counted.
    if any(variable is target for variable in sys._getframe(2).f_locals.values()):
        return
    warnings.warn(
        "this write is lost: indexing and functions give copies, so x[i][j] = v changes only a temporary; "
        "write x[i, j] = v instead",
        UserWarning,
        stacklevel=3,
    )
