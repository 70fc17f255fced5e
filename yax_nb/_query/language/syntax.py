"""The parts of a parsed query. They hash by identity, so that an evaluation can remember their results."""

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
    is_xpath: bool  # it can be read as that too


@dataclass(eq=False)
class Filter(Term):
    base: Term
    predicates: tuple[Term, ...]


@dataclass(eq=False)
class Fixed(Term):
    """Nodes that are known beforehand, by their numbers in the document."""

    items: tuple[int, ...]


@dataclass(eq=False)
class PathStep(Term):
    axis: str
    test: str  # a name, `*`, or a node type with its brackets: `node()`
    predicates: tuple[Term, ...] = ()


@dataclass(eq=False)
class Path(Term):
    start: Term | None  # None for the context node
    steps: tuple[PathStep, ...]


class FunctionType(NamedTuple):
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
DOCUMENT = Fixed((0,))


def type_of(term: Term) -> str:
    """`nodes`, `boolean`, `number` or `string`. A variable is `unknown` until it is bound."""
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
    match term:
        case Path(_, (*_, last)):
            return last.axis == "attribute"
        case Filter(base):
            return gives_attributes(base)
        case Union(args):
            return all(map(gives_attributes, args))
    return False


def operands(term: Term) -> tuple[Term, ...]:
    """The parts of `term` that share its context, which predicates and steps do not."""
    match term:
        case FunctionTerm(_, args) | Chain(_, args) | Union(args):
            return args
        case Compare(_, left, right):
            return left, right
        case Filter(start) | Path(Term() as start):
            return (start,)
    return ()


def parts(term: Term) -> Iterator[Term]:
    """`term` and everything in it, left to right."""
    yield term
    for part in (*operands(term), *getattr(term, "steps", ()), *getattr(term, "predicates", ())):
        yield from parts(part)


def uses_position(term: Term) -> bool:
    if isinstance(term, FunctionTerm) and term.name in ("position", "last"):
        return True
    return any(map(uses_position, operands(term)))


def is_positional(predicate: Term) -> bool:
    return type_of(predicate) == "number" or uses_position(predicate)


def uses_context(term: Term) -> bool:
    match term:
        case Path(None) | FunctionTerm("position" | "last" | "is-a"):
            return True
    return any(map(uses_context, operands(term)))
