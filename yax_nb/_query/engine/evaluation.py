"""Evaluates a planned query.

Paths are walked here, for a whole set of nodes at a time. Arithmetic, comparisons and string functions go to lxml as a
`Formula`, and we fill in those parts of it that need the tree.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from yax_nb._query.engine import axes
from yax_nb._query.engine.document import Document, Item
from yax_nb._query.engine.formulas import Formula, needs_tree
from yax_nb._query.engine.texts import number_of, spellings, text_of
from yax_nb._query.language import syntax
from yax_nb._query.language.syntax import (
    Chain,
    Compare,
    Const,
    Filter,
    Fixed,
    FunctionTerm,
    Path,
    PathStep,
    Term,
    Union,
)
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class ContextItem(NamedTuple):
    """XPath's context: the current item, with what `position()` and `last()` give for it."""

    item: Item
    position: int = 1
    size: int = 1


class Texts(NamedTuple):
    """All that a comparison needs of a node set or a value."""

    texts: frozenset[str]
    numbers: frozenset[float]
    bounds: tuple[float, ...]  # the least and the greatest number, if there is one


def evaluate(term: Term, document: Document) -> Any:
    """Returns a list of items in document order, or else a number, a string or a bool."""
    evaluation, root = _QueryEvaluation(document), ContextItem(1)
    if syntax.type_of(term) == "nodes":
        return list(evaluation.nodes(term, root))
    return evaluation.value(term, root)


def _shared(method: Callable[[Any, Any, ContextItem], Any]) -> Callable[[Any, Any, ContextItem], Any]:
    """Makes a method remember its result for terms that ignore the context, as `//a` does inside a predicate."""

    def remembering(self: "_QueryEvaluation", term: Term, context: ContextItem) -> Any:
        if self.uses_context(term):
            return method(self, term, context)
        if (method, term) not in self.results:
            self.results[method, term] = method(self, term, context)
        return self.results[method, term]

    return remembering


class _QueryEvaluation:
    """One run of one query. Its caches keep a predicate from being worked out again for each context node."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.results: dict[tuple[Any, Term], Any] = {}  # for `_shared`
        self.holds = functools.cache(lambda predicate, item: self.value(predicate, ContextItem(item)))
        self.pool = functools.cache(self._pool)
        self.uses_context = functools.cache(syntax.uses_context)
        self.is_positional = functools.cache(syntax.is_positional)
        self.needs_tree = functools.cache(needs_tree)
        self.formula = functools.cache(Formula)
        self.named = functools.cache(lambda name: frozenset(document.named(name)))
        self.split = functools.cache(_split)

    @_shared
    def nodes(self, term: Term, context: ContextItem) -> Sequence[Item]:
        """Returns the items that a term of the type `nodes` selects, in document order."""
        match term:
            case Path(start, steps):
                items = [context.item] if start is None else self.nodes(start, context)
                for step in steps:
                    items = self.step(step, items)
                return items
            case Filter(base, predicates):
                return self.filter(self.nodes(base, context), predicates, reverse=False)
            case Union(args):
                return sorted({item for arg in args for item in self.nodes(arg, context)})
        assert isinstance(term, Fixed)
        return term.items

    def step(self, step: PathStep, items: Sequence[Item]) -> Sequence[Item]:
        """Returns what a step reaches from any of `items`."""
        if len(items) == 1:
            return self.step_from(step, items[0])
        contexts: Iterable[Item] = items
        # Where no predicate counts positions, it does not matter from which item a node is reached.
        if step.axis in axes.WIDE and not self.split(step)[1]:
            contexts = axes.covering(self.document, step.axis, items)
            if step.axis == "descendant-or-self":
                contexts = [*contexts, *(item for item in items if isinstance(item, float))]
        return sorted({found for item in contexts for found in self.step_from(step, item)})

    def step_from(self, step: PathStep, item: Item) -> Sequence[Item]:
        axis = step.axis
        leading, positional = self.split(step)
        if axis == "descendant-or-self" and isinstance(item, float):
            axis = "self"
        found: Sequence[Item]
        if axis in axes.WIDE:
            found = self.pool(step).along(axis, item)
        elif axis == "attribute":
            found = self.filter(self.document.attributes(item, step.test), leading, reverse=False)
        else:
            found = self.filter(self.test(axes.narrow(self.document, axis, item), step.test), leading, reverse=False)
        return self.filter(found, positional, reverse=axis in axes.REVERSE)

    def test(self, items: Sequence[Item], test: str) -> Sequence[Item]:
        """Returns the items that pass a step's node test."""
        if test == "node()":
            return items
        if test == "*":
            return [item for item in items if item and isinstance(item, int)]
        named = self.named(test)
        return [item for item in items if item in named]

    def _pool(self, step: PathStep) -> axes.Pool:
        """Returns the nodes of the whole tree that pass a step's test and its leading predicates."""
        everything = range(1 if step.test == "*" else 0, len(self.document.nodes))  # `*` skips the document node
        named = everything if step.test in ("*", "node()") else self.document.named(step.test)
        return axes.Pool(self.document, self.filter(named, self.split(step)[0], reverse=False))

    def filter(self, items: Sequence[Item], predicates: Sequence[Term], reverse: bool) -> Sequence[Item]:
        """Applies the predicates in turn. With `reverse`, position 1 is the last item."""
        for predicate in predicates:
            if not self.is_positional(predicate):
                items = [item for item in items if self.holds(predicate, item)]
                continue
            size = len(items)
            # A plain range of positions is a slice.
            span = self.span(predicate, size)
            if span is not None:
                first, last = max(span[0], 1), min(span[1], size)
                low, high = (size - last, size - first + 1) if reverse else (first - 1, last)
                items = items[low:high] if first <= last else ()
                continue
            # Anything else is tried at each position.
            is_number, kept = syntax.type_of(predicate) == "number", []
            for item, position in zip(items, range(size, 0, -1) if reverse else range(1, size + 1)):
                value = self.value(predicate, ContextItem(item, position, size))
                if value == (position if is_number else True):
                    kept.append(item)
            items = kept
        return items

    def span(self, predicate: Term, size: int) -> tuple[int, int] | None:
        """Returns the first and last position that a predicate keeps, or None if each must be tried.

        It knows `[n]`, `[last()]`, `[last() - n]`, and `position()` compared with one of those.
        """
        match predicate:
            case Compare("=" | "<" | "<=" | ">" | ">=" as relation, FunctionTerm("position"), limit):
                pass
            case _:
                relation, limit = "=", predicate
        match limit:
            case Const(number) if type(number) is int:
                pass
            case FunctionTerm("last"):
                number = size
            case Chain(("-",), (FunctionTerm("last"), Const(back))) if type(back) is int:
                number = size - back
            case _:
                return None
        first = 1 if "<" in relation else number + (relation == ">")
        return first, size if ">" in relation else number - (relation == "<")

    @_shared
    def value(self, term: Term, context: ContextItem) -> Any:
        """Returns the number, string or bool that a term gives."""
        if self.needs_tree(term):
            return self.compare(term, context) if isinstance(term, Compare) else self.call(term, context)
        formula = self.formula(term)
        fillings = [self.value(hole, context) for hole in formula.holes]
        return formula(self.document.read(context.item, formula.attributes), fillings)

    def call(self, term: Any, context: ContextItem) -> float | str | bool:
        """Evaluates a function that needs the context or a set of nodes, which lxml does not have."""
        if term.name in ("position", "last"):
            return float(context.position if term.name == "position" else context.size)
        if term.name == "is-a":
            kind = term.args[0].value if isinstance(term.args[0], Const) else self.value(term.args[0], context)
            is_node = isinstance(context.item, int) and context.item != 0
            return is_node and _is_a(self.document.value(context.item), kind)
        items = self.nodes(term.args[0], context)
        match term.name:
            case "boolean":
                return len(items) > 0
            case "count":
                return float(len(items))
            case "sum":
                return float(sum(number_of(self.document.text(item)) for item in items))
            case "string" if items:
                return self.document.text(items[0])
            case "name" | "local-name" if items:
                return self.document.name(items[0])
        return ""

    def compare(self, term: Compare, context: ContextItem) -> bool:
        """Compares a node set with anything. As in XPath, that is true if it holds for some pair of members."""
        relation, right = term.operator, term.right
        # Against a bool, nodes count by whether there are any. Attributes count by their values.
        if syntax.type_of(right) == "boolean" and not syntax.gives_attributes(term.left):
            items = self.nodes(term.left, context)
            if not (items and isinstance(items[0], float)):
                return (bool(items) == self.value(right, context)) == (relation == "=")
        ours, theirs = self.texts(term.left, context), self.texts(right, context)
        if relation in _ORDERINGS:
            return any(_ORDERINGS[relation](a, b) for a in ours.bounds for b in theirs.bounds)
        if syntax.type_of(right) == "number":
            if relation == "=":
                return not ours.numbers.isdisjoint(theirs.numbers)
            return any(number_of(text) not in theirs.numbers for text in ours.texts)
        if relation == "=":
            return not ours.texts.isdisjoint(theirs.texts)
        if isinstance(right, Const):
            return not ours.texts <= theirs.texts
        return any(a != b for a in ours.texts for b in theirs.texts)

    @_shared
    def texts(self, term: Term, context: ContextItem) -> Texts:
        if syntax.type_of(term) == "nodes":
            texts = frozenset(map(self.document.text, self.nodes(term, context)))
            numbers = list(map(number_of, texts))
        else:
            value = term.value if isinstance(term, Const) else self.value(term, context)
            texts = frozenset(spellings(value, None) if isinstance(term, Const) else [str(value)])
            numbers = [float(value) if isinstance(value, int | float) else number_of(text_of(plain(value)))]
        real = frozenset(number for number in numbers if not math.isnan(number))
        return Texts(texts, real, (min(real), max(real)) if real else ())


def _split(step: PathStep) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    """Returns the predicates before the first that counts positions, and the rest."""
    first = next((at for at, each in enumerate(step.predicates) if syntax.is_positional(each)), len(step.predicates))
    return step.predicates[:first], step.predicates[first:]


def _is_a(node: Expr, kind: Any) -> bool:
    """Returns whether a node's module is of the class `kind`, which may also be a name or a collection of either."""
    bases = getattr(node._module_ty, "__mro__", ())
    if isinstance(kind, type):
        return kind in bases
    if isinstance(kind, tuple | list | set | frozenset):
        return any(_is_a(node, each) for each in kind)
    return any(base.__name__ == str(kind).rpartition(".")[2] for base in bases)
