"""Hands the values in a query (comparisons, arithmetic, string functions) to lxml.

lxml never sees the tree. It gets one element with the attributes of the context node, and a variable for each part that
needs more: `@features > count(*)` has one "hole", for `count(*)`, which `evaluation.py` fills.
"""

import functools
from collections.abc import Sequence
from typing import Any

from lxml import etree

from yax_nb._errors import QueryError
from yax_nb._query.engine.planning import REDUCERS, own_attribute
from yax_nb._query.engine.texts import number_of, spellings, text_of
from yax_nb._query.language.parser import regex
from yax_nb._query.language.syntax import Chain, Compare, Const, FunctionTerm, Term, type_of
from yax_nb._tree.attributes import plain
from yax_nb._tree.naming import quote

_EXTENSIONS = {
    (None, "matches"): lambda _, text, pattern: regex(pattern).search(text) is not None,
    (None, "ends-with"): lambda _, text, suffix: text.endswith(suffix),
    # libxml2's own `number` is off in the last digit, and knows no `inf`.
    (None, "real"): lambda _, text: number_of(text),
}


class Formula:
    """A value that lxml computes from one node's attributes and from `holes`, which need the tree."""

    def __init__(self, term: Term) -> None:
        self.holes: list[Term] = []
        self.attributes: set[str] = set()
        self._numbers: dict[str, float] = {}  # constants that are passed as variables
        self._sets: list[frozenset[str]] = []  # the texts for each call of `one-of`
        self._remembered = functools.lru_cache(4096)(self._evaluate)  # a big tree has few distinct values
        text, sets = self._render(term), self._sets
        extensions = {**_EXTENSIONS, (None, "one-of"): lambda _, text, index: text in sets[int(index)]}
        used = {key: function for key, function in extensions.items() if f"{key[1]}(" in text}
        try:
            self._compiled = etree.XPath(text, extensions=used or None, regexp=False, smart_strings=False)
        except etree.XPathError as error:
            raise _too_much(error) from None

    def __call__(self, attributes: dict[str, Any], fillings: Sequence[Any]) -> Any:
        """Returns the value for a node with these attributes. `fillings` has a value for each hole."""
        return self._remembered(tuple((name, text_of(value)) for name, value in attributes.items()), *fillings)

    def _evaluate(self, texts: tuple[tuple[str, str], ...], *fillings: Any) -> Any:
        holes = {f"h{index}": value for index, value in enumerate(fillings)}
        try:
            return self._compiled(etree.Element("node", dict(texts)), **self._numbers, **holes)
        except etree.XPathError as error:
            raise _too_much(error) from None

    def _render(self, term: Term) -> str:
        """Returns `term` as XPath for lxml, and notes the attributes and holes that it needs."""
        if name := own_attribute(term):
            self.attributes.add(name)
            return f"@{name}"
        if needs_tree(term):
            self.holes.append(term)
            return f"$h{len(self.holes) - 1}"
        match term:
            case Const(value):
                return self._constant(value)
            case FunctionTerm("matches" | "ends-with" as name, args):
                return f"{name}({', '.join(f'string({self._render(arg)})' for arg in args)})"
            case FunctionTerm(name, args):
                return f"{name}({', '.join(map(self._render, args))})"
            case Chain(operators, (first, *rest)):
                head = self._render(first)
                return f"({head}{''.join(f' {op} {self._render(arg)}' for op, arg in zip(operators, rest))})"
            case Compare(operator, left, Const(value)) if name := own_attribute(left):
                return f"boolean({self._render(left)}[{self._condition(name, operator, value)}])"
            case Compare("=" | "!=" as operator, left, Const(list() | set() | frozenset() as members)):
                return self._one_of(self._render(left), operator, frozenset(spellings(members, None)))
            case Compare(operator, left, right):
                return f"({self._render(left)} {operator} {self._render(right)})"
        raise AssertionError(term)

    def _constant(self, value: Any) -> str:
        if isinstance(value, bool):
            return f"{str(value).lower()}()"
        if isinstance(value, list | set | frozenset):
            raise QueryError("A list or set can only be compared with `=` or `!=`. Join single values with `or`.")
        if not isinstance(value, int | float):
            return quote(text_of(plain(value)))
        if isinstance(value, int) and abs(value) < 2**53:
            return f"({value})"
        name = f"n{len(self._numbers)}"
        self._numbers[name] = float(value)  # libxml2 reads a third of literals like 3e-4 a bit off
        return f"${name}"

    def _condition(self, attribute: str, operator: str, value: Any) -> str:
        """Returns a predicate on the attribute itself (`.`) that compares it with a Python value."""
        if type_of(Const(value)) == "number" or operator not in ("=", "!="):
            return f"real(string(.)) {operator} {self._constant(value)}"
        texts = frozenset(spellings(value, attribute))
        if len(texts) == 1:
            return f". {operator} {quote(*texts)}"
        return self._one_of(".", operator, texts)

    def _one_of(self, subject: str, operator: str, texts: frozenset[str]) -> str:
        """Returns a test of whether `subject` is among `texts`. A long chain of `or` would be too much for libxml2."""
        self._sets.append(texts)
        return f"(one-of(string({subject}), {len(self._sets) - 1}) {operator} true())"


def needs_tree(term: Term) -> bool:
    """Returns whether the outermost operation of `term` needs more than the context node's own attributes."""
    match term:
        case FunctionTerm("position" | "last" | "is-a"):
            return True
        case FunctionTerm(name, (arg,)) if name in REDUCERS:
            return _is_far(arg)
        case Compare(_, left, right):
            return _is_far(left) or _is_far(right)
    return False


def _is_far(term: Term) -> bool:
    """Returns whether `term` selects anything other than a plain `@name` of the context node."""
    return type_of(term) == "nodes" and not own_attribute(term)


def _too_much(error: Exception) -> QueryError:
    return QueryError(f"The query has more operators than libxml2 can take ({error}). Split it in two.")
