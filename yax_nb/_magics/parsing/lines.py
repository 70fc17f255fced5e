"""Reads a magic's line. `shlex` and `argparse` would damage the XPath or Python that ends it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from yax_nb._errors import YaxError
from yax_nb._query.language.tokens import did_you_mean, mistake, nearest

_QUOTES = "\"'"
_XPATH_STRING = re.compile(r""""[^"\n]*"|'[^'\n]*'""")
_PYTHON_STRING = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*\''''
)
_OPTION = re.compile(
    r"(?:--?|[–—])[A-Za-z][\w-]*"
)  # with typographic dashes, so that an option pasted with one gets advice


class Option(NamedTuple):
    """Says whether an option takes a value, and how."""

    value: str = ""  # what follows it, as the help names it; empty for a flag
    may_be_bare: bool = False  # if so, a value can only follow `=`


def unquoted(text: str, start: int = 0, *, python: bool = False) -> Iterator[tuple[int, int]]:
    """Yields the positions outside strings, each with the number of brackets that are open before it.

    Strings are XPath's, which have no escapes, unless `python` is set.
    """
    string, depth, at = _PYTHON_STRING if python else _XPATH_STRING, 0, start
    while at < len(text):
        if text[at] in _QUOTES and (found := string.match(text, at)):
            at = found.end()
            continue
        yield at, depth
        depth += (text[at] in "([{") - (text[at] in ")]}")
        at += 1


def unquote(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES
    return text[1:-1] if is_quoted else text


class Line:
    """A cursor that moves through the line. What it has not passed is `rest`."""

    def __init__(self, magic: str, text: str) -> None:
        self.text = f"{magic} {text.strip()}"
        self.at = len(magic) + 1
        self.is_quiet = False  # whether the line ends in `;`
        self.options: dict[str, str | None] = {}  # None for an option without a value

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def mistake(self, message: str, at: int | None = None) -> YaxError:
        """Returns an error that shows the line with a caret at `at`, or at the cursor."""
        return mistake(self.text, self.at if at is None else at, message)

    def drop_ending(self, *, python: bool) -> None:
        """Takes off a `# comment`, and a `;` before it."""
        outside = (at for at, _ in unquoted(self.text, self.at, python=python))
        code = self.text[: next((at for at in outside if self.text[at] == "#"), None)].rstrip()
        self.is_quiet = code.endswith(";")
        self.text = code.removesuffix(";").rstrip()

    def take(self, length: int) -> str:
        """Returns so many characters, and moves past them and any spaces that follow."""
        taken, self.at = self.rest[:length], self.at + length
        self.at += len(self.rest) - len(self.rest.lstrip())
        return taken

    def take_word(self) -> str:
        """Takes the text up to a space that is outside quotes and brackets."""
        ends = (at for at, depth in unquoted(self.rest) if depth <= 0 and self.rest[at].isspace())
        return self.take(next(ends, len(self.rest)))

    def take_options(self, known: Mapping[str, Option], usage: str) -> None:
        """Moves the options at the cursor into `options`. `usage` is for the error about one that is not `known`."""
        while found := _OPTION.match(self.rest):
            name, start = found[0], self.at
            if name not in known:
                near = did_you_mean(nearest("--" + name.lstrip("-–—"), known))
                raise self.mistake(f"There is no option `{name}` here.{near} Usage: {usage}")
            self.take(len(name))
            option, has_value = known[name], self.rest.startswith("=")
            if has_value and not option.value:
                raise self.mistake(f"`{name}` takes no value.")
            if has_value or (option.value and not option.may_be_bare):
                self.take(1 if has_value else 0)  # the `=`
                if not self.rest or _OPTION.match(self.rest):
                    raise self.mistake(f"`{name}` needs a value: `{name} {option.value}`.", start)
                self.options[name] = unquote(self.take_word())
            else:
                self.options[name] = None

    def refuse_late_options(self, known: Mapping[str, Option], what: str) -> None:
        """Raises if an option stands in the rest, where it would be read as a part of the query or expression."""
        for at, depth in unquoted(self.text, self.at):
            found = depth == 0 and self.text[at - 1].isspace() and _OPTION.match(self.text, at)
            if found and found[0] in known:
                raise self.mistake(f"Options go before the {what}. Move `{found[0]}` there.", at)
