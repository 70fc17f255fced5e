"""The words that may come next in a query."""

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
    """Whole words for the one being typed: the text after the last `/`, `@`, `[`, quote and so on."""
    document, text = document_of(mox), text_before_cursor
    bare = masked(text)
    if compared := re.search(r"""@([\w.-]+)\s*(?:!?=|[<>]=?)\s*(?:["']([^"']*)|([\w.-]*))\Z""", bare):
        name, quoted, word = compared.groups()
        values = document.values(name, _owners(text, compared.start(), mox))
        if quoted is not None:
            return _starting(quoted, map(text_of, values))
        fitting = (value for value in values if text_of(value).lower().startswith(word.lower()))
        return list(map(_literal, fitting))[:_MOST_VALUES]
    if tested := re.search(r"""\(\s*@([\w.-]+)\s*,\s*["']([^"']*)\Z""", bare):
        return _starting(tested[2], map(text_of, document.values(tested[1], _owners(text, tested.start(), mox))))
    if kind := re.search(r"""is-a\s*\(\s*["']([^"']*)\Z""", bare):
        return _starting(kind[1], document.class_names)
    before = bare[:-200] + re.sub(r"[\w.-]*\Z", "", bare[-200:])
    word = bare[len(before) :]
    if before.endswith("$") or re.search("[\"']", re.sub(r""""_*"|'_*'""", "", bare)):
        return []
    if mark := next(filter(before.endswith, ("@", "attribute::")), None):
        return _starting(word, document.attribute_names_of(_owners(text, len(before) - len(mark), mox)))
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
    """The nodes whose attribute begins at `at`, or all if that cannot be told."""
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
    is_text = isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
    return quote(text_of(value)) if is_text else repr(value)


def _starting(word: str, names: Iterable[str]) -> list[str]:
    return sorted(name for name in set(names) if name.lower().removeprefix("@").startswith(word.lower()))[:_MOST_VALUES]
