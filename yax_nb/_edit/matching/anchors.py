"""From the matched nodes to the anchors by which a new trace finds them again.

A node belongs to one trace. An `Anchor` names a call, or an equation in a call, by what stays the same when the
function runs again. The most general anchor that fits is chosen, so that the edit also holds when the Mox is called
with other arguments and makes, say, more calls of the same layer.
"""

from collections import defaultdict
from collections.abc import Hashable

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._errors import EditError
from yax_nb._trace.folding.spans import anchors_of, module_frame, span_of
from yax_nb._trace.frames import Action, Anchor
from yax_nb._trace.running.actions import Rebuild
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox


def forward_twins(nodes: tuple[Expr, ...], draft: Draft) -> list[Expr]:
    """Returns the matches with each backward node replaced by its forward one, as edits come before differentiation."""
    by_frame = {span_of(node).frame: node for node in draft.nodes if node._is_call}
    spots = {_spot(node) for node in nodes if node._setting.phase == "forward"}
    twins: dict[Expr, None] = {}
    for node in nodes:
        if node._setting.phase == "forward":
            twins[node] = None
        elif span_of(node).frame in by_frame:
            twins[by_frame[span_of(node).frame]] = None
        elif _spot(node) not in spots:
            raise EditError(
                f"{node.xpath} belongs to the backward pass, which is derived from the edited model. "
                'Select what it comes from: add [@phase="forward"] to the query.'
            )
    return list(twins)


def _spot(node: Expr) -> Hashable:
    """Returns the call whose code made the node, and the place in the source."""
    return span_of(node).context.owner, span_of(node).spot


def spread(planned: dict[Expr, Action], draft: Draft) -> dict[Expr, Action]:
    """Returns `planned`, extended to the other calls of each module that is replaced or configured as a whole."""
    whole = {instance_of(n): each for n, each in planned.items() if isinstance(n, Mox) and isinstance(each, Rebuild)}
    others: dict[Expr, Action] = {n: whole[key] for n in draft.modules if whole and (key := instance_of(n)) in whole}
    for node in planned:
        if node in others and not planned[node].is_like(others[node]):
            raise conflict(node, planned[node].label, others[node].label)
    return {**planned, **others}


def conflict(node: Expr, first: str, second: str) -> EditError:
    """Returns the error for two actions, with these labels, that cannot both apply to one module."""
    return EditError(
        f"The calls of the module at {node.xpath} are given different replacements, `{first}` and `{second}`, and "
        "one of those concerns all its calls. Give them the same, or make a `sub` for each."
    )


def _of_instance(node: Expr) -> list[Anchor]:
    """Returns the anchors for all calls of a module: in every call of its model, and in this one alone."""
    name = module_frame(node).names[0] if node._module_ty else None
    return [Anchor(name.instance), Anchor(name.local)] if name else []


def choose(planned: dict[Expr, Action], draft: Draft) -> dict[Expr, Anchor]:
    """Returns for each match the most general anchor that takes in no node that is to be treated differently."""
    options = anchors_of(draft.modules) if all(node._module_ty for node in planned) else draft.anchors
    # Collect the actions of all nodes that each anchor takes in. None stands for a node that is left alone.
    actions: dict[Anchor, set[Action | None]] = defaultdict(set)
    for node, as_call in options.items():
        for anchor in (*as_call, *_of_instance(node)):
            actions[anchor].add(planned.get(node))
    chosen = {}
    for node, action in planned.items():
        own = _of_instance(node) if isinstance(action, Rebuild) else options[node]
        fitting = next((anchor for anchor in own if len(actions[anchor]) == 1), None)
        if fitting is None:
            raise EditError(
                f"{node.xpath} and another node come from one run of the same code, which JAX has reused, so "
                "they cannot be edited apart. Select both, and give them the same replacement."
            )
        # Counting equations is unsafe under these transforms, which add equations of their own.
        counted = fitting.position is not None and fitting.position.occurrence is not None
        transformed = draft.is_differentiated or "vmap" in node._setting.transforms
        if counted and transformed and node.tag != "function_call":
            raise EditError(
                f"{node.xpath} is one of several `{kind_of(node)}` from the same place in the source, and after "
                "`vmap` or `grad` they cannot be told apart. Select them all, or edit the untransformed model."
            )
        # `anchors_of` lists those that hold for every call of the model, and then as many that hold for one.
        if not draft.plan.by_call and own.index(fitting) >= len(own) // 2:
            draft.add(by_call=True)
        chosen[node] = fitting
    return chosen
