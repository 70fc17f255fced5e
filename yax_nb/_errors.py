"""What yax_nb raises for a caller's mistake. Errors of the user's own model pass through untouched."""

import sys
import warnings
from typing import Any


class YaxError(ValueError):
    """A request that cannot be met. The message gives the cause and the fix."""


class QueryError(YaxError):
    """A malformed query, or a selection that does not belong to the Mox."""


class TraceError(YaxError):
    """A function that cannot be traced into a true tree."""


class EditError(YaxError):
    """An edit that cannot be right, or weights that do not fit it."""


class YaxWarning(UserWarning):
    """The result is right, but may not be what was meant."""


def warn(message: str) -> None:
    """Points at the line that called into this package."""
    frame: Any = sys._getframe()
    level = calling = 1
    while frame is not None:
        level += 1
        if frame.f_globals.get("__name__", "").startswith("yax_nb."):
            calling = level
        frame = frame.f_back
    warnings.warn(message, YaxWarning, stacklevel=calling)
