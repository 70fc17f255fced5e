"""Binds a query's variables, and rewrites it into forms that evaluate in linear time.

Afterwards a node set meets a value only in a `Compare`, or as the one argument of a function in `REDUCERS`.
"""

from collections.abc import Mapping, Sequence

from yax_nb._query.engine.axes import WIDE
from yax_nb._query.language.syntax import (
    FUNCTIONS,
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
    Variable,
    is_positional,
    type_of,
)

REDUCERS = ("boolean", "string", "count", "sum", "name", "local-name", "namespace-uri")
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "!=": "!="}
_FLAGS = ("helper", "added")  # present or missing, never False


def plan(term: Term, bound: Mapping[str, Term]) -> Term:
    """Returns `term` with its variables replaced from `bound`, and XPath's implicit conversions written out."""
    match term:
        case Variable(name):
            return bound[name]
        case FunctionTerm("id"):
            return Fixed(())  # no node has an ID
        case FunctionTerm(name, args):
            return _call(name, [plan(arg, bound) for arg in args])
        case Chain(operators, args):
            convert = _boolean if type_of(term) == "boolean" else _scalar
            return Chain(operators, tuple(convert(plan(arg, bound)) for arg in args))
        case Compare(operator, left, right):
            return _compare(operator, plan(left, bound), plan(right, bound))
        case Union(args):
            return Union(tuple(plan(arg, bound) for arg in args))
        case Filter(base, predicates):
            return _filter(plan(base, bound), _predicates(predicates, bound))
        case Path(start, steps):
            planned = [PathStep(step.axis, step.test, _predicates(step.predicates, bound)) for step in steps]
            return Path(None if start is None else plan(start, bound), _fuse(planned))
    return term


def own_attribute(term: Term) -> str | None:
    """Returns the name if `term` is a plain `@name`, and otherwise None."""
    match term:
        case Path(None, (PathStep("attribute", name, ()),)) if name != "*" and not name.endswith(")"):
            return name
    return None


def _predicates(predicates: Sequence[Term], bound: Mapping[str, Term]) -> tuple[Term, ...]:
    planned = (plan(predicate, bound) for predicate in predicates)
    return tuple(_boolean(each) if type_of(each) != "number" else each for each in planned)


def _fuse(steps: Sequence[PathStep]) -> tuple[PathStep, ...]:
    """Turns the two steps of `//a` into `descendant::a`, unless a position would tell the two apart."""
    fused: list[PathStep] = []
    for step in steps:
        match fused[-1:]:
            case [PathStep("descendant-or-self", "node()", ())] if step.axis == "child" and _is_plain(step):
                fused[-1] = PathStep("descendant", step.test, step.predicates)
            case _:
                fused.append(step)
    return tuple(fused)


def _is_plain(step: PathStep | Filter) -> bool:
    """Returns whether no predicate counts positions."""
    return not any(map(is_positional, step.predicates))


def _filter(base: Term, predicates: tuple[Term, ...]) -> Term:
    """Returns `(base)[predicates]`, with the predicates moved to the last step where that means the same."""
    whole = Filter(base, predicates)
    if isinstance(base, Path) and _is_plain(whole):
        *steps, last = base.steps
        return Path(base.start, (*steps, PathStep(last.axis, last.test, last.predicates + predicates)))
    return whole


def _call(name: str, args: list[Term]) -> Term:
    """Returns a call with converted arguments. An optional argument that is left out means the context node."""
    if FUNCTIONS[name].parameters and not args:
        args = [Path(None, (PathStep("self", "node()"),))]
    if name == "boolean":
        return _boolean(args[0])
    if name == "not":
        return FunctionTerm(name, (_boolean(args[0]),))
    return FunctionTerm(name, tuple(args if name in REDUCERS else map(_scalar, args)))


def _scalar(term: Term) -> Term:
    """Converts a node set to the text of its first member, and leaves any other term as it is."""
    return FunctionTerm("string", (term,)) if type_of(term) == "nodes" else term


def _boolean(term: Term) -> Term:
    """Converts a term to a bool. For a node set that is whether it has any member."""
    if type_of(term) == "boolean":
        return term
    if isinstance(term, Union):
        return Chain(("or",) * (len(term.args) - 1), tuple(map(_boolean, term.args)))
    if isinstance(term, Path) and term.start is None:
        # `a/b` exists where `a[b]` does, and that is worked out once for all context nodes.
        for index, step in enumerate(term.steps[:-1]):
            if step.axis in WIDE:
                rest = _boolean(Path(None, term.steps[index + 1 :]))
                last = PathStep(step.axis, step.test, (*step.predicates, rest))
                return FunctionTerm("boolean", (Path(None, (*term.steps[:index], last)),))
    return FunctionTerm("boolean", (term,))


def _compare(operator: str, left: Term, right: Term) -> Term:
    """Returns a comparison in a normal form, which has a node set on the left and a constant on the right."""
    if type_of(left) != "nodes" and (type_of(right) == "nodes" or isinstance(left, Const)):
        operator, left, right = _MIRRORED[operator], right, left
    if type_of(left) != "nodes":
        return Compare(operator, left, right)
    if type_of(right) == "boolean" and not (isinstance(right, Const) and operator in ("=", "!=")):
        return Compare(operator, _boolean(left), right)
    if isinstance(left, Path) and isinstance(right, Const):
        *steps, last = left.steps
        name = own_attribute(Path(None, (last,)))
        # `a/@x = 1` holds where `a[@x = 1]` exists.
        if name and (steps or left.start):
            own = (_compare(operator, Path(None, (last,)), right),)
            return _boolean(_filter(Path(left.start, tuple(steps)) if steps else left.start or left, own))
        # `@helper=False` must match the nodes that lack the attribute.
        if name in _FLAGS and str(right.value).lower() in ("true", "false"):
            return Compare(operator, _boolean(left), Const(str(right.value).lower() == "true"))
    return Compare(operator, left, right)
