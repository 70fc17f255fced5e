"""Splits a query into tokens, and words the errors that point at a place in it. The magics use those too."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from yax_nb._errors import QueryError
from yax_nb._query.engine.texts import NAME

# A `name` is an XML name or, after `/` or `::`, a pattern with wildcards such as `layers_*`. Elsewhere `*` may
# multiply. A `slip` is an operator of another language, which is matched only so that `_SLIPS` can explain it.
_TOKEN = re.compile(
    rf"""(?P<space>\s+)
    |(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<string>"[^"]*"|'[^']*')
    |(?P<variable>\${NAME})
    |(?P<name>(?<=[/:])(?<!attribute::)(?!\*(?:and|or|div|mod)\b)(?=[\w.*?-]*[*?])(?=[\d.*?-]*[^\W\d])[\w.*?-]+|(?<=/)\*\*|{NAME})
    |(?P<slip>===?|&&?|\|\||<>|=>|=<|->|!(?!=)|~|%|\*\*(?=\s*[0-9])|///)
    |(?P<symbol>//|::|\.\.|!=|<=|>=|[-/()\[\].@,|+=<>*])""",
    re.VERBOSE,
)
_SLIPS = {
    "==": "Write `=` to compare.",
    "===": "Write `=` to compare.",
    "&&": "Write `and`.",
    "&": "Write `and`.",
    "||": "Write `or` between conditions, or `|` between paths.",
    "<>": "Write `!=`.",
    "=>": "Write `>=`.",
    "=<": "Write `<=`.",
    "->": "A rule `XPATH -> REPLACEMENT` belongs in a `%%yax` cell.",
    "!": "Write `not(...)`.",
    "~": 'Write `not(...)`, or `matches(@name, "regex")`.',
    "%": "Write `mod`.",
    "**": "Write the number out, as in `1e6`.",
    "///": "Write `//` for any depth, or `/` for one level.",
    "$": "A variable's name follows it directly: `$n`.",
    ":": "An axis takes two colons, as in `ancestor::Block`, and names have no prefix.",
    "{": "For a Python value write `$name`. For a query that a variable holds, pass the variable itself.",
    "\\": "Steps are separated by `/`, and strings have no escapes.",
}
_WINDOW = 50  # characters shown on each side of a mistake


class Lexeme(NamedTuple):
    """One token, which starts at character `at` of the query."""

    kind: str  # a group of `_TOKEN`, or "end"
    text: str
    at: int


def tokenize(text: str) -> list[Lexeme]:
    """Returns the tokens without spaces. The last is always of the kind "end"."""
    tokens, at = [], 0
    while at < len(text):
        found = _TOKEN.match(text, at)
        if found is None or found.lastgroup == "slip":
            raise mistake(text, at, _explain(found[0] if found else text[at]))
        if found.lastgroup != "space":
            tokens.append(Lexeme(str(found.lastgroup), found[0], at))
        at = found.end()
    return [*tokens, Lexeme("end", "", len(text.rstrip()))]


def _explain(piece: str) -> str:
    """Returns the message for a piece of text that is no token."""
    if piece in ('"', "'"):
        return f"This string is never closed. Add the closing {piece}."
    if piece in tuple("“”‘’„«»`"):
        return f"{piece} is not a quote in XPath. Write straight quotes: \" or '."
    shown = f"`{piece}`" if piece.isprintable() else f"The character {piece!r}"
    return f"{shown} is not XPath. {_SLIPS.get(piece, 'Remove it, or put it in quotes.')}"


def mistake(text: str, at: int, message: str) -> QueryError:
    """Returns an error that shows the query with a caret under character `at`."""
    line = "".join(character if character.isprintable() else " " for character in text)
    before = line[:at] if at <= _WINDOW else "…" + line[at - _WINDOW : at]
    after = line[at:] if len(line) <= at + _WINDOW else line[at : at + _WINDOW] + "…"
    width = sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in before)
    error = QueryError(f"{message}\n    {(before + after).rstrip()}\n    {' ' * width}^")
    error._at = at
    return error


def nearest(word: str, names: Iterable[str]) -> list[str]:
    """Returns up to three of `names` that `word` may be a misspelling or a part of, whatever the letter case."""
    names, word = sorted(set(names)), word.lower()
    same = [name for name in names if name.lower() == word]
    close = difflib.get_close_matches(word, {name.lower() for name in names}, cutoff=0.7)
    ratios = [difflib.SequenceMatcher(None, match, word).ratio() for match in close]
    close = [match for match, ratio in zip(close, ratios) if ratio > ratios[0] - 0.1]  # `v_prj` is not `q_proj`
    near = [name for match in close for name in names if name.lower() == match]
    holding = [name for name in names if len(word) > 2 and word in name.lower()]
    return (same or list(dict.fromkeys(near + holding)))[:3]


def did_you_mean(names: Iterable[str]) -> str:
    """Returns a sentence to append to a message, with its leading space, or "" if there are no names."""
    listed = " or ".join(f"`{name}`" for name in names)
    return f" Did you mean {listed}?" if listed else ""
