"""What yax_nb raises for a caller's mistake. Errors of the user's own model pass through untouched."""

import sys
import warnings
from types import FrameType


class YaxError(ValueError):
    """A request that cannot be met. The message gives the cause and the fix.

    >>> try:
    ...     yax.sub("//Conv", yax.skip(), mox)
    ... except yax.YaxError as error:
    ...     print(str(error).partition(".")[0])
    `//Conv` matches nothing
    """


class QueryError(YaxError):
    """A malformed query, or a selection that does not belong to the Mox.

    >>> try:
    ...     yax.query("//Dense[@features==2]", mox)
    ... except yax.QueryError as error:
    ...     print(str(error).splitlines()[0])
    `==` is not XPath. Write `=` to compare.
    """

    _at = 0  # where in the query the caret stands


class TraceError(YaxError):
    """A function that cannot be traced into a true tree.

    >>> try:
    ...     yax.make_mox(variables)
    ... except yax.TraceError as error:
    ...     print(str(error).partition(".")[0])
    `make_mox` takes a function or a module, not dict
    """


class EditError(YaxError):
    """An edit that cannot be right, or weights that do not fit it.

    >>> try:
    ...     yax.sub("//relu", yax.lora(2), mox)
    ... except yax.EditError as error:
    ...     print(str(error).partition(",")[0])
    `lora` works on modules
    """


class YaxWarning(UserWarning):
    """The result is right, but may not be what was meant.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=yax.YaxWarning):
    ...     yax.split("//relu", mox, variables)[0]  # it has no weights
    {}
    """


def warn(message: str) -> None:
    """Issues a `YaxWarning` that points at the user's line: the one that made the outermost call into this package."""
    frame: FrameType | None = sys._getframe()
    # Both count as `stacklevel` does. `level` is that of the caller of `frame`.
    level = calling = 1
    while frame is not None:
        level += 1
        module = frame.f_globals.get("__name__", "")
        # A decorator from `contextlib` stands between some of our functions and their caller.
        if module.startswith("yax_nb.") or (module == "contextlib" and calling == level - 1):
            calling = level
        frame = frame.f_back
    warnings.warn(message, YaxWarning, stacklevel=calling)
