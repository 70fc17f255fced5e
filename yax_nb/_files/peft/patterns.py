"""Matches the regular expressions of a file that anyone may have written.

With `re`, a pattern of twenty characters can take years. The `regex` package has a time limit for a match, but none for
compiling, where it writes out every round that a repeat must make. So we count those first.
"""

import math
import re
import warnings
from collections.abc import Callable

_SECONDS = 1  # for one name, which takes microseconds with any honest pattern
_MOST_COPIES = 64
# Flags and comments could hide a repeat from the count, and recursion takes memory without end.
_UNSUPPORTED = re.compile(r"\(\?(?![:=!]|P<)|\(\*|\\[1-9]|[*+?}]\+")
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+))")


def matcher(pattern: str, refusal: Callable[[object], Exception]) -> Callable[[str], bool]:
    """As `re.compile(pattern).fullmatch`. If a pattern is wrong or too costly, this or its result raises `refusal`."""
    import regex

    if found := _UNSUPPORTED.search(re.sub(r"\\\W", "_", pattern)):
        raise refusal(f"{found[0]!r} is not supported")
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)  # PEFT uses `re`, so what only `regex` can read is a mistake
        if _copies(pattern) > _MOST_COPIES:
            raise ValueError("it has too many repeats")
        compiled = regex.compile(pattern, regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise refusal(error) from None

    def matches(name: str) -> bool:
        try:
            return bool(compiled.fullmatch(name, timeout=_SECONDS))
        except (TimeoutError, MemoryError):
            raise refusal("it takes too long to match") from None

    return matches


def _copies(pattern: str) -> int:
    """Returns a bound on how often `regex` writes out one part. Repeated groups count as if they were all nested."""
    repeats = [(bracket, int(least or 1) + 1) for bracket, least in _REPEAT.findall(pattern)]
    of_groups = math.prod(copies for bracket, copies in repeats if bracket)
    return of_groups * max((copies for bracket, copies in repeats if not bracket), default=1)
