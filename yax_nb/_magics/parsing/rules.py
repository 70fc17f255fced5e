"""Reads the body of a `%%yax` cell: one `XPATH -> PYTHON_EXPRESSION` a line.

Either side may go on in the next line, inside brackets or after a backslash, and may have comments. The two languages
quote differently, so each side is scanned on its own. `_drafts` only splits and never raises, which lets completion use
it on a cell that is half typed.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from yax_nb._errors import YaxError
from yax_nb._magics.parsing.lines import Option, unquote, unquoted
from yax_nb._magics.parsing.namespace import Expression
from yax_nb._query.language.tokens import mistake
from yax_nb._query.xpath import XPath

CELL_OPTIONS = {
    "-m": Option("NAME"),
    "-w": Option("WEIGHTS"),
    "-o": Option("NAME"),
    "--resize": Option("force", may_be_bare=True),
    "--seed": Option("N"),
    "--grads": Option("FUNCTION", may_be_bare=True),
    "--no-run": Option(),
}
EXAMPLE = "`//relu -> jax.nn.gelu`"
_FIRST_LINE = 2  # the cell's first is `%%yax`
_BLANK = re.compile(r"(?:\s|#.*)*")  # empty lines and comments between rules
_GAP = re.compile(r"(?:[^\S\n]|\\\n)*")  # what may stand between the arrow and the Python


class CellRule(NamedTuple):
    """One parsed rule, with the number of its line in the cell."""

    line: int
    xpath: str
    expression: Expression


class _RuleText(NamedTuple):
    """The two sides of a rule as they were typed, without comments and not yet checked."""

    line: int
    xpath: str
    python: str | None  # None if there is no arrow
    python_line: int
    end: int  # its position in the cell


@contextlib.contextmanager
def at_line(line: int) -> Iterator[None]:
    """Names the rule in any error that comes of it."""
    try:
        yield
    except YaxError as error:
        raise YaxError(f"Line {line}: {error}") from error
    except Exception as error:
        error.add_note(f"In the rule on line {line} of the %%yax cell.")
        raise


def parse_rules(cell: str) -> tuple[list[CellRule], bool]:
    """Returns the rules, and whether the last one ends in `;`. Nothing is evaluated."""
    rules, is_quiet = [], False
    for draft in _drafts(re.sub(r"\r\n?", "\n", cell)):
        with at_line(draft.line):
            xpath, python = unquote(draft.xpath.strip()), _python(draft)
            if not re.search(r"\{\w+\}", xpath):  # what that stands for is known only later
                XPath(xpath)
            is_quiet = python.endswith(";")
            rules.append(CellRule(draft.line, xpath, Expression(python.removesuffix(";").rstrip(), draft.python_line)))
    if not rules:
        raise YaxError(f"The cell has no rule. Write one a line below `%%yax`, such as {EXAMPLE}.")
    return rules, is_quiet


def unfinished_rule(cell: str) -> tuple[str, str | None]:
    """Returns the query and the Python of the rule that `cell` ends in. The Python is None before the arrow."""
    for draft in _drafts(cell):
        if draft.end == len(cell):
            return draft.xpath, draft.python
    return "", None


def _python(draft: _RuleText) -> str:
    """Returns the right side of a rule, or raises with advice if the rule is malformed."""
    xpath = draft.xpath.strip()
    if draft.python is None:
        arrow = re.search(r"=>|→|<-|- >", xpath)
        fix = "Write the arrow as `->`." if arrow else f"A rule is `XPATH -> REPLACEMENT`, such as {EXAMPLE}."
        raise mistake(xpath, arrow.start() if arrow else len(xpath), f"There is no `->` on this line. {fix}")
    if xpath.endswith("-"):
        raise mistake(f"{xpath}->", len(xpath) - 1, "Write the arrow as `->`.")
    if draft.python.rstrip().endswith(":"):
        raise YaxError("The replacement ends in `:`. To go on in the next line, put all of it in brackets.")
    if not xpath:
        raise YaxError(f"The query before `->` is missing. A rule looks like {EXAMPLE}.")
    if not draft.python.strip("; \t"):
        message = "The replacement is missing. It starts on this line, and may go on inside brackets."
        raise mistake(f"{xpath} ->", len(xpath) + 3, message)
    return draft.python.rstrip()


def _drafts(cell: str) -> Iterator[_RuleText]:
    at = _skip(_BLANK, cell, 0)
    while at < len(cell):
        line = _FIRST_LINE + cell.count("\n", 0, at)
        xpath, at = _scan(cell, at, python=False)
        python, python_line = None, line
        if cell.startswith("->", at):
            at = _skip(_GAP, cell, at + 2)
            python_line = _FIRST_LINE + cell.count("\n", 0, at)
            python, at = _scan(cell, at, python=True)
        yield _RuleText(line, xpath, python, python_line, at)
        at = _skip(_BLANK, cell, at)


def _skip(pattern: re.Pattern[str], cell: str, at: int) -> int:
    """Returns the position after what `pattern` matches at `at`."""
    found = pattern.match(cell, at)
    return found.end() if found else at


def _scan(cell: str, start: int, *, python: bool) -> tuple[str, int]:
    """Returns one side of a rule without its comments, and where it ends."""
    text, open_before = "", 0
    while True:  # each round goes up to a comment, a backslash that continues a query, or the end
        for at, depth in unquoted(cell, start, python=python):
            is_open = open_before + depth > 0
            if cell[at] == "#":
                break
            if not python and cell.startswith("\\\n", at):
                is_open = True
                break
            ends_line = cell[at] == "\n" and not is_open and cell[at - 1] != "\\"
            if ends_line or (not python and cell.startswith("->", at)):
                return text + cell[start:at], at
        else:
            return text + cell[start:], len(cell)
        text += cell[start:at].rstrip(" \t") if python else cell[start:at]
        if not is_open:
            return text, at
        # Scanning starts afresh after a comment, whose quotes and brackets do not count.
        start, open_before = _skip(re.compile(r"\\\n|.*"), cell, at), open_before + depth
