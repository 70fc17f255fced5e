"""What yax_nb raises for a caller's mistake. Errors of the user's own model pass through untouched."""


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
