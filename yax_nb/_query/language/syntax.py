"""The terms of a parsed query, and what can be told from them without a tree.

Terms hash by identity, so that an evaluation can remember their results. As an example, `//Dense[@features=8]` is

    Path(DOCUMENT, (
        PathStep("descendant-or-self", "node()"),
        PathStep("child", "Dense", (Compare("=", Path(None, (PathStep("attribute", "features"),)), Const(8)),)),
    ))
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Term:
    """An XPath expression."""


@dataclass(eq=False)
class Const(Term):
    value: Any


@dataclass(eq=False)
class Variable(Term):
    """A use of `$name`, at character `at` of the query."""

    name: str
    at: int


@dataclass(eq=False)
class FunctionTerm(Term):
    name: str
    args: tuple[Term, ...]


@dataclass(eq=False)
class Chain(Term):
    """Operands joined by operators of one precedence: `or`, `and`, `+ -` or `* div mod`."""

    operators: tuple[str, ...]
    args: tuple[Term, ...]


@dataclass(eq=False)
class Compare(Term):
    operator: str
    left: Term
    right: Term


@dataclass(eq=False)
class Union(Term):
    args: tuple[Term, ...]
    texts: tuple[str, ...] = ()  # each as it was written


@dataclass(eq=False)
class Names(Term):
    """A whole query that lists names, in place of XPath."""

    names: tuple[str, ...]
    left_out: tuple[str, ...]  # those that had a `!`
    is_xpath: bool  # whether the text is valid XPath too


@dataclass(eq=False)
class Filter(Term):
    """`(base)[predicate]`. Positions count over all of `base`, whereas those of a step count for each context node."""

    base: Term
    predicates: tuple[Term, ...]


@dataclass(eq=False)
class Fixed(Term):
    """Nodes that are known beforehand, by their numbers in the document."""

    items: tuple[int, ...]


@dataclass(eq=False)
class PathStep(Term):
    """One step of a path: `axis::test[predicate]`."""

    axis: str
    test: str  # a name, `*`, or a node type with its brackets: `node()`
    predicates: tuple[Term, ...] = ()


@dataclass(eq=False)
class Path(Term):
    """Steps that are taken one after another, from the nodes of `start`."""

    start: Term | None  # None for the context node
    steps: tuple[PathStep, ...]


class FunctionType(NamedTuple):
    """The signature of a function of XPath."""

    result: str
    parameters: tuple[str, ...]  # a `?` marks one that may be left out, a `*` one that may repeat


FUNCTIONS = {
    "last": FunctionType("number", ()),
    "position": FunctionType("number", ()),
    "count": FunctionType("number", ("nodes",)),
    "id": FunctionType("nodes", ("string",)),
    "local-name": FunctionType("string", ("nodes?",)),
    "namespace-uri": FunctionType("string", ("nodes?",)),
    "name": FunctionType("string", ("nodes?",)),
    "string": FunctionType("string", ("string?",)),
    "concat": FunctionType("string", ("string", "string", "string*")),
    "starts-with": FunctionType("boolean", ("string", "string")),
    "contains": FunctionType("boolean", ("string", "string")),
    "substring-before": FunctionType("string", ("string", "string")),
    "substring-after": FunctionType("string", ("string", "string")),
    "substring": FunctionType("string", ("string", "number", "number?")),
    "string-length": FunctionType("number", ("string?",)),
    "normalize-space": FunctionType("string", ("string?",)),
    "translate": FunctionType("string", ("string", "string", "string")),
    "boolean": FunctionType("boolean", ("boolean",)),
    "not": FunctionType("boolean", ("boolean",)),
    "true": FunctionType("boolean", ()),
    "false": FunctionType("boolean", ()),
    "lang": FunctionType("boolean", ("string",)),
    "number": FunctionType("number", ("number?",)),
    "sum": FunctionType("number", ("nodes",)),
    "floor": FunctionType("number", ("number",)),
    "ceiling": FunctionType("number", ("number",)),
    "round": FunctionType("number", ("number",)),
    "matches": FunctionType("boolean", ("string", "regex")),
    "ends-with": FunctionType("boolean", ("string", "string")),
    "is-a": FunctionType("boolean", ("class",)),
    "producers": FunctionType("nodes", ("nodes?",)),
    "consumers": FunctionType("nodes", ("nodes?",)),
}
AXES = (
    *("ancestor", "ancestor-or-self", "attribute", "child", "descendant", "descendant-or-self"),
    *("following", "following-sibling", "namespace", "parent", "preceding", "preceding-sibling", "self"),
)
DATAFLOW = ("producers", "consumers")
NODE_TYPES = ("node", "text", "comment", "processing-instruction")
DOCUMENT = Fixed((0,))  # XPath's node above the root, where `/` starts


def type_of(term: Term) -> str:
    """Returns `nodes`, `boolean`, `number` or `string`. A variable is `unknown` until it is bound."""
    match term:
        case Const(bool()) | Compare():
            return "boolean"
        case Const(int() | float()):
            return "number"
        case Const():
            return "string"
        case Variable():
            return "unknown"
        case FunctionTerm(name):
            return FUNCTIONS[name].result
        case Chain(operators):
            return "boolean" if operators[0] in ("and", "or") else "number"
    return "nodes"


def gives_attributes(term: Term) -> bool:
    """Returns whether all that `term` selects are attributes, as for `//Dense/@features`."""
    match term:
        case Path(_, (*_, last)):
            return last.axis == "attribute"
        case Filter(base):
            return gives_attributes(base)
        case Union(args):
            return all(map(gives_attributes, args))
    return False


def operands(term: Term) -> tuple[Term, ...]:
    """Returns the parts of `term` that share its context node, which predicates and steps do not."""
    match term:
        case FunctionTerm(_, args) | Chain(_, args) | Union(args):
            return args
        case Compare(_, left, right):
            return left, right
        case Filter(start) | Path(Term() as start):
            return (start,)
    return ()


def parts(term: Term) -> Iterator[Term]:
    """Yields `term` and everything in it, from left to right."""
    yield term
    for part in (*operands(term), *getattr(term, "steps", ()), *getattr(term, "predicates", ())):
        yield from parts(part)


def uses_position(term: Term) -> bool:
    """Returns whether `term` calls `position()` or `last()` for its own context."""
    if isinstance(term, FunctionTerm) and term.name in ("position", "last"):
        return True
    return any(map(uses_position, operands(term)))


def is_positional(predicate: Term) -> bool:
    """Returns whether a predicate depends on a node's position, as `[1]` and `[position() > 2]` do."""
    return type_of(predicate) == "number" or uses_position(predicate)


def uses_context(term: Term) -> bool:
    """Returns whether the result may depend on the context node or its position."""
    match term:
        case Path(None) | FunctionTerm("position" | "last" | "is-a"):
            return True
    return any(map(uses_context, operands(term)))
