"""Edits the text of a query, in order to suggest a better one.

The helpers at the top search and splice a text without looking inside its strings. `as_xpath` uses them to translate
habits from Python, CSS and the shell, such as `//Dense[1:3]` or `Block Dense`. What it makes is only ever shown in
a message, and never run in place of the user's.
"""

import re
from collections.abc import Callable, Iterator

_STRING = re.compile(r""""[^"]*"|'[^']*'""")
_WORD = r"(?!(?:and|or|div|mod)\b)[^\W\d][\w.-]*"
_INDEX = r"\s*(-?\d{1,9})?\s*"
_VALUE = r"""(?:"_*"|'_*'|\([^()]*\)|\[[^\[\]]*\]|[-+$\w.]+)"""


def masked(text: str) -> str:
    """Returns `text` with underscores inside its quotes, so that a pattern finds nothing there. Offsets are kept."""
    return _STRING.sub(lambda found: found[0][0] + "_" * (len(found[0]) - 2) + found[0][0], text)


def find(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """As `re.finditer`, on the masked text. To read a matched string, slice `text` by the match's offsets."""
    return re.finditer(pattern, masked(text))


def spliced(text: str, found: re.Match[str], new: str) -> str:
    """Returns `text` with `new` in place of the match."""
    return text[: found.start()] + new + text[found.end() :]


def is_outside_brackets(text: str, at: int) -> bool:
    before = masked(text)[:at]
    return before.count("[") == before.count("]")


def path_start(text: str, end: int) -> int:
    """Returns the offset at which the path begins that leads up to `end`."""
    bare, depth = masked(text), 0
    for at in reversed(range(end)):
        depth += (bare[at] in ")]") - (bare[at] in "([")
        if depth < 0 or (depth == 0 and (bare[at] in "|,=<>" or bare[at].isspace())):
            return at + 1
    return 0


def counted_over_all(text: str, found: re.Match[str], test: str) -> str:
    """Turns `//a[...]`, which counts within each parent, into `(//a)[test]`. `found` matches the brackets."""
    start = path_start(text, found.start())
    path = text[start : found.start()]
    is_whole = path.startswith("(") and path.endswith((")", "]"))
    return f"{text[:start]}{path if is_whole else f'({path})'}[{test}]{text[found.end() :]}"


def _slice(text: str, found: re.Match[str]) -> str:
    """Turns Python's `[start:stop:step]` into tests of `position()`. A step below 1 is left as it is."""
    start, stop, step = (None if each is None else int(each) for each in found.groups())
    before, last = (f"last() - {-bound}" if bound and bound < 0 else str(bound or 0) for bound in (start, stop))
    tests = [f"position() > {before}"] if start else []
    if stop is not None:
        tests.append(f"position() <= {last}")
    if step is not None and step > 1:
        tests.append(f"(position() - ({before})) mod {step} = 1" if start else f"position() mod {step} = 1")
    return text if step is not None and step < 1 else counted_over_all(text, found, " and ".join(tests) or "true()")


def _attribute(text: str, found: re.Match[str]) -> str:
    """Turns `Dense @x=1` into `Dense[@x=1]`, and `Dense@x` into `Dense/@x`."""
    written = text[found.start() : found.end()].strip()
    return spliced(text, found, f"[{written}]" if found[1] else f"/{written}")


def _method(text: str, found: re.Match[str]) -> str:
    """Turns `@name.startswith(` into `starts-with(@name, `."""
    return spliced(text, found, f"{found[2].removesuffix('with').removesuffix('_')}-with({found[1]}, ")


# Each has a pattern, the reason that the user is given, and the function that rewrites a match.
_FORMS: tuple[tuple[str, str, Callable[[str, re.Match[str]], str]], ...] = (
    (rf"\[{_INDEX}:{_INDEX}(?::{_INDEX})?\]", "XPath has no slices, and `position()` counts from 1.", _slice),
    (
        rf"(?<=[\w*\])])\s*(?<!\band )(?<!\bor )(?<!\bdiv )(?<!\bmod )(?<!\bnot )@{_WORD}(\s*[!<>]?[=<>]\s*{_VALUE})?",
        "A condition goes in square brackets, and an attribute's value follows a slash.",
        _attribute,
    ),
    (r"(@\w+)\.((?:starts|ends)_?with)\(", "XPath has functions in place of methods.", _method),
    (r"(?<![\w-])len(?=\()", "XPath counts with `count`.", lambda text, found: spliced(text, found, "count")),
    (
        rf"(?<=[\w*\])])(?<!\band)(?<!\bor)(?<!\bnot) +(?=//|{_WORD})(?://)?",
        "Steps are joined by `/` for a child, or `//` for any depth.",
        lambda text, found: spliced(text, found, "//"),
    ),
)


def as_xpath(text: str) -> Iterator[tuple[str, str]]:
    """Yields a reason and a new text for each single rewrite of a text that does not parse."""
    for pattern, reason, rewrite in _FORMS:
        for found in find(pattern, text):
            is_in_place = rewrite is _method or is_outside_brackets(text, found.start())
            if is_in_place and (new := rewrite(text, found)) != text:
                yield reason, new
