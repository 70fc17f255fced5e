"""Offers the words that may come next in a query, for the Tab key.

A query that is half typed does not parse, so regular expressions on its end tell what kind of word is due.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from yax_nb._errors import QueryError
from yax_nb._query.engine.document import document_of
from yax_nb._query.engine.texts import text_of
from yax_nb._query.language import syntax
from yax_nb._query.language.rewriting import masked, path_start
from yax_nb._query.selection import select
from yax_nb._tree.naming import ALIASES, quote
from yax_nb._tree.nodes import Expr

_MOST_VALUES = 200


def completions(text_before_cursor: str, mox: Expr) -> list[str]:
    """Returns whole words for the one that the text ends in."""
    document, text = document_of(mox), text_before_cursor
    bare = masked(text)
    # A value, after `@name=`.
    if compared := re.search(r"""@([\w.-]+)\s*(?:!?=|[<>]=?)\s*(?:["']([^"']*)|([\w.-]*))\Z""", bare):
        name, quoted, word = compared.groups()
        texts = document.texts_of(name, _owners(text, compared.start(), mox))
        if quoted is not None:
            return _starting(quoted, texts)
        fitting = (value for each, value in texts.items() if each.lower().startswith(word.lower()))
        return list(map(_literal, fitting))[:_MOST_VALUES]
    # A value, after `contains(@name, "`.
    if tested := re.search(r"""\(\s*@([\w.-]+)\s*,\s*["']([^"']*)\Z""", bare):
        return _starting(tested[2], document.texts_of(tested[1], _owners(text, tested.start(), mox)))
    # A class, after `is-a("`.
    if kind := re.search(r"""is-a\s*\(\s*["']([^"']*)\Z""", bare):
        return _starting(kind[1], document.class_names)
    # Split off the word. Only the end is searched, since the pattern takes quadratic time.
    before = bare[:-200] + re.sub(r"[\w.-]*\Z", "", bare[-200:])
    word = bare[len(before) :]
    # There is nothing to offer for a variable, or inside any other string.
    if before.endswith("$") or re.search("[\"']", re.sub(r""""_*"|'_*'""", "", bare)):
        return []
    # The name of an attribute.
    if mark := next(filter(before.endswith, ("@", "attribute::")), None):
        return _starting(word, document.attribute_names_of(_owners(text, len(before) - len(mark), mox)))
    # The name of a node and, where they fit, attributes, axes and functions.
    known = {*document.kinds, *filter(str.isidentifier, document.keys)}
    names = [name for name in known if re.fullmatch(r"[\w.-]+", name) and name not in ALIASES]
    if not re.search(r"[/(\[]", before):  # a selection by name, of which the last part is being typed
        head, dot, _ = word.rpartition(".")
        return _starting(word, (head + dot + name for name in (document.keys if dot else names)))
    if re.search(r"(\[|\b(and|or) |not\()\s*\Z", before) and word:
        names += (f"@{name}" for name in document.attribute_names_of(_owners(text, len(before), mox)))
    if word and not before.endswith("::"):
        functions = syntax.DATAFLOW if before.endswith("/") else syntax.FUNCTIONS
        names += [*(f"{axis}::" for axis in syntax.AXES), *(f"{name}(" for name in functions)]
    return _starting(word, names)


def _owners(text: str, at: int, mox: Expr) -> Sequence[Expr]:
    """Returns the nodes that an attribute at offset `at` would be read from, or all if that cannot be told."""
    # Their path ends at the slash of `path/@`, or else at the innermost `[` that is still open.
    end = at - 1
    if not text.endswith("/", 0, at):
        opened: list[int] = []
        for bracket in re.finditer(r"[\[\]]", masked(text)[:at]):
            opened = [*opened, bracket.start()] if bracket[0] == "[" else opened[:-1]
        end = opened[-1] if opened else 0
    path = text[path_start(text, end) : end]
    try:
        return select(path if path.startswith(("/", "(")) else f"//{path}", mox) or document_of(mox).nodes
    except QueryError:
        return document_of(mox).nodes


def _literal(value: Any) -> str:
    """Returns `value` as it is written in a query."""
    is_text = isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
    return quote(text_of(value)) if is_text else repr(value)


def _starting(word: str, names: Iterable[str]) -> list[str]:
    """Returns the sorted names that start with `word`, whatever the letter case and any `@`."""
    return sorted(name for name in set(names) if name.lower().removeprefix("@").startswith(word.lower()))[:_MOST_VALUES]
