"""`traverse`: hand-written passes over a tree.

A query gives a flat list of nodes. `traverse` is for a pass that hands something down each branch as it goes.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._tree.naming import ALIASES, OTHER_NAMES, kind_of
from yax_nb._tree.nodes import Expr, require_node, walk
from yax_nb._tree.results import takes_results

Kind = str | type
_Callback = Callable[..., Any]


@takes_results
def traverse(
    mox: Expr,
    pattern: Kind | Iterable[Kind],
    action: _Callback,
    *,
    incidental_actions: Mapping[Kind, _Callback | Iterable[_Callback]] | None = None,
    skip_descendants_of: Kind | Iterable[Kind] = (),
    parameters: Mapping[str, Any] | None = None,
) -> None:
    """Calls `action`, top down, on what the query `//a//b` finds for the pattern `[a, b]`.

    A kind is a tag, a function's name, a type's name or a module class. An action gets the node, and those
    of `parameters`, `mox` and `module` (the nearest enclosing one, or None) that its signature names. A
    dict that it returns overrides parameters for that branch alone. `incidental_actions` do the same on
    the nodes of their kind that are met on the way, before `action`. Branches that do not hold the next
    kind are not entered.

    >>> yax.traverse(mox, ["Dense", "dot_general"], lambda node, module: print(module.name))
    layers_0
    layers_2
    """
    nodes = list(walk(require_node(mox)))
    tags = {node.tag for node in nodes}
    stages = [_matcher(kind, tags) for kind in _listed(pattern)]
    if not stages:
        raise YaxError("The pattern is empty. List at least one kind, as in `['Block', 'Dense']`.")
    skipped = [_matcher(kind, tags) for kind in _listed(skip_descendants_of)]
    final = _caller(action)
    incidental = [
        (_matcher(kind, tags), _caller(each))
        for kind, actions in (incidental_actions or {}).items()
        for each in _listed(actions)
    ]
    holders = [_holders(nodes, matches, skipped) for matches in stages]

    # Each entry of the stack is a node, the index of the kind that is sought next, and the branch's parameters.
    module = next(filter(_is_module, reversed(mox._ancestry)), None)
    stack = [(mox, 0, {"mox": mox, "module": module, **(parameters or {})})]
    while stack:
        node, stage, scope = stack.pop()
        if node not in holders[stage]:
            continue
        for matches, call in incidental:
            if matches(node):
                scope = call(node, scope)
        if stages[stage](node):
            if stage + 1 < len(stages):
                stage += 1
            else:
                scope = final(node, scope)
        if not any(matches(node) for matches in skipped):
            scope = {**scope, "module": node} if _is_module(node) else scope
            stack.extend((child, stage, scope) for child in reversed(node.children))


def _listed(value: Any) -> list[Any]:
    """Returns the items of a collection, or else a list of this one value."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else [value]


def _is_module(node: Expr) -> bool:
    """Unlike `nodes.is_module`, this counts a helper method too."""
    return node._module_ty is not None


def _matcher(kind: Kind, tags: set[str]) -> Callable[[Expr], bool]:
    """Returns a test for nodes of one kind. Names mean what they do in a query, so one of the tree's `tags` wins."""
    if isinstance(kind, type):
        if issubclass(kind, Expr):
            return lambda node: isinstance(node, kind)
        return lambda node: node._module_ty is not None and issubclass(node._module_ty, kind) and not node._helper
    if not isinstance(kind, str) or kind.startswith("/"):
        raise YaxError(f"A kind is a tag, a name such as 'Dense' or 'relu', or a module class, not {kind!r}.")
    tag = "function_call" if kind in ALIASES else kind
    if tag in tags:
        return lambda node: node.tag == tag
    return lambda node: kind in (kind_of(node), OTHER_NAMES.get(kind_of(node))) and not node._helper


def _holders(nodes: list[Expr], matches: Callable[[Expr], bool], skipped: list[Callable[[Expr], bool]]) -> set[Expr]:
    """Returns the nodes that match, or from which a match can be reached without entering a skipped node."""
    found: set[Expr] = set()
    for node in reversed(nodes):
        if matches(node) or (not found.isdisjoint(node.children) and not any(skip(node) for skip in skipped)):
            found.add(node)
    return found


def _caller(action: _Callback) -> Callable[[Expr, dict[str, Any]], dict[str, Any]]:
    """Returns a function that calls `action` with the parameters that it names, and gives those of the branch below."""
    if not callable(action):
        raise YaxError(f"An action is a function of a node, but this is a {type(action).__name__}.")
    label = getattr(action, "__name__", type(action).__name__)
    try:
        signature = list(inspect.signature(action).parameters.values())
    except ValueError:  # many built-ins, such as `set.add`, have none
        signature = [inspect.Parameter("node", inspect.Parameter.POSITIONAL_ONLY)]
    if not signature or signature[0].kind > inspect.Parameter.VAR_POSITIONAL:
        raise YaxError(f"The action `{label}` must take the node as its first argument.")
    first, *rest = signature
    takes_all = any(each.kind is each.VAR_KEYWORD for each in rest)
    named = [each for each in rest if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    def call(node: Expr, scope: dict[str, Any]) -> dict[str, Any]:
        for each in named:
            if each.default is each.empty and each.name not in scope:
                raise YaxError(
                    f"The action `{label}` needs `{each.name}`, but at {node.xpath} the parameters are "
                    f"{', '.join(scope)}. Add it to `parameters`, or give it a default."
                )
        names = scope.keys() - {first.name} if takes_all else scope.keys() & {each.name for each in named}
        overrides = action(node, **{name: scope[name] for name in names})
        return {**scope, **overrides} if isinstance(overrides, Mapping) else scope

    return call
