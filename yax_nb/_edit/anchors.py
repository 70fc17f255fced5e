"""From the matched nodes to the names by which a new trace finds them again."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from yax_nb._edit.draft import Draft, weights_key
from yax_nb._errors import EditError
from yax_nb._trace.actions import Action, Anchor
from yax_nb._trace.regions import positions
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox


def forward_twins(nodes: tuple[Expr, ...], draft: Draft) -> list[Expr]:
    """Edits come before differentiation, so a backward node stands for the forward one."""
    if all(node._setting.phase == "forward" for node in nodes):
        return list(nodes)
    by_frame = {node._place.frame: node for node in draft.nodes if node._place.frame}
    spots = {_spot(node) for node in nodes if node._setting.phase == "forward"}
    twins: dict[Expr, None] = {}
    for node in nodes:
        if node._setting.phase == "forward":
            twins[node] = None
        elif node._place.frame in by_frame:
            twins[by_frame[node._place.frame]] = None
        elif _spot(node) not in spots:
            raise EditError(
                f"{node.xpath} belongs to the backward pass, which is derived from the edited model. "
                'Select what it comes from: add [@phase="forward"] to the query.'
            )
    return list(twins)


def _spot(node: Expr) -> Hashable:
    return node._place.context.owner, node._place.spot


def instance_of(node: Mox) -> Hashable:
    """Equal for the calls of one module on one set of weights."""
    return node._place.frame.names[0].instance, weights_key(node)


def spread(planned: dict[Expr, Action], draft: Draft) -> dict[Expr, Action]:
    """`planned`, and the other calls of the modules that are edited as a whole."""
    whole = {instance_of(n): action for n, action in planned.items() if isinstance(n, Mox) and action.for_instance}
    calls = (node for node in draft.nodes if whole and isinstance(node, Mox) and not node.is_ephemeral)
    others: dict[Expr, Action] = {node: whole[key] for node in calls if (key := instance_of(node)) in whole}
    for node in planned:
        if node in others and not planned[node].is_like(others[node]):
            raise conflict(node, planned[node].label, others[node].label)
    return {**planned, **others}


def conflict(node: Expr, first: str, second: str) -> EditError:
    return EditError(
        f"The calls of the module at {node.xpath} are given different replacements, `{first}` and `{second}`, and "
        "one of those concerns all its calls. Give them the same, or make a `sub` for each."
    )


def _candidates(draft: Draft, equations: bool) -> Iterator[tuple[Expr, list[Anchor], list[Anchor]]]:
    """Each node, its anchors as a call and its anchors as an instance. The most general come first."""
    for node in draft.nodes[1:]:
        if frame := node._place.frame:
            name = frame.names[0]
            whole = [Anchor(name.instance), Anchor(name.local)] if frame.kind == "module" else []
            yield node, [Anchor(name.general), Anchor(name.exact)], whole
    for node, owner, position in positions(iter(draft.nodes[1:] if equations else ())):
        name, every = owner.names[0], position._replace(occurrence=None)
        pairs = (name.general, every), (name.general, position), (name.exact, every), (name.exact, position)
        yield node, [Anchor(*pair) for pair in pairs], []


def anchor(planned: dict[Expr, Action], draft: Draft) -> dict[Expr, Anchor]:
    """For each match, the most general anchor that takes in no node that is to be treated differently."""
    actions: dict[Anchor, set[Action | None]] = defaultdict(set)
    choices = {}
    for node, as_call, as_instance in _candidates(draft, any(not node._place.frame for node in planned)):
        for candidate in (*as_call, *as_instance):
            actions[candidate].add(planned.get(node))
        if node in planned:
            choices[node] = as_instance if planned[node].for_instance else as_call
    chosen = {}
    for node, options in choices.items():
        fitting = next((option for option in options if len(actions[option]) == 1), None)
        if fitting is None:
            raise EditError(
                f"{node.xpath} and another node come from one run of the same code, which JAX has reused, so "
                "they cannot be edited apart. Select both, and give them the same replacement."
            )
        counted = fitting.position is not None and fitting.position.occurrence is not None
        transformed = draft.is_differentiated or "vmap" in node._setting.transforms
        if counted and transformed and node.tag != "function_call":
            raise EditError(
                f"{node.xpath} is one of several `{kind_of(node)}` from the same place in the source, and after "
                "`vmap` or `grad` they cannot be told apart. Select them all, or edit the untransformed model."
            )
        draft.edit.by_call |= options.index(fitting) >= len(options) // 2
        chosen[node] = fitting
    return chosen
