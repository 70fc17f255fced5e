"""`replay`: the edits of one trace, made on another trace of the model. Pickling is built on it.

`replay` does not rely on the query, which may mean other nodes there. It finds the nodes by the `Match`es in each
edit's record, and then runs steps 2 to 5 of `sub` on them.
"""

import copyreg
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from yax_nb._edit.matching.choices import Chosen
from yax_nb._edit.matching.matches import Match, MatchSite, find, sites_of
from yax_nb._edit.records import Edit
from yax_nb._edit.rewrites import NoOccurrence
from yax_nb._edit.substitute import make_edit
from yax_nb._errors import EditError, QueryError, warn
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._query.selection import select
from yax_nb._trace.arguments import abstract_array, take_call
from yax_nb._trace.program import Program
from yax_nb._trace.recording import recording_of
from yax_nb._trace.traces import Traces
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Equation, Expr, Mox, require_root, walk
from yax_nb._tree.results import takes_results

_MOST_LISTED = 8


@takes_results
def replay(edited: Mox | Iterable[Edit], mox: Mox, *, missing_ok: bool = False) -> Mox:
    """Makes the edits of `edited` (a Mox, or its `.edits`) on another trace of that model.

    That may be the training step, a decoding step or `generate`. The same modules and equations are edited, so
    the same weights fit both. One that does not run there is an error, unless `missing_ok` is set.

    >>> tuned = yax.sub("//Dense", yax.lora(2), mox)
    >>> gradient = yax.make_mox(jax.grad(lambda variables, x: model.apply(variables, x).sum()))(variables, x)
    >>> grads = yax.replay(tuned, gradient)(yax.migrate(tuned, variables), x)
    >>> grads["params"]["layers_0"]["lora"]["b"].shape
    (2, 8)
    """
    edits = _edits_of(edited)
    # Skip the first edits if `mox` has just those already.
    done = [edit.token for edit in require_root(mox).edits]
    if [edit.token for edit in edits[: len(done)]] == done:
        edits = edits[len(done) :]
    in_force = {*done, *(plan.token for plan in recording_of(mox).foreign_plans)}
    if twice := [edit for edit in edits if edit.token in in_force]:
        raise EditError(
            f"This trace has the edit of {twice[0].query} already, and it would apply twice. Trace the function "
            "with the unedited model, replay on that, and call the result with the migrated weights."
        )
    for edit in edits:
        nodes, matches = _find(edit, mox, missing_ok)
        picks = (
            {node: edit.recipe.at(match) for node, match in nodes.items()} if isinstance(edit.recipe, Chosen) else {}
        )
        try:
            if nodes:
                mox = make_edit(dataclasses.replace(edit, matches=matches), tuple(nodes), mox, picks=picks)
        except NoOccurrence:
            if not missing_ok:
                raise
    return mox


def _edits_of(edited: object) -> tuple[Edit, ...]:
    if isinstance(edited, Expr):
        return require_root(edited).edits
    edits = tuple(edited) if isinstance(edited, Iterable) else (edited,)
    if wrong := [type(edit).__name__ for edit in edits if not isinstance(edit, Edit)]:
        raise EditError(f"`replay` takes an edited Mox or its `.edits`, and then a trace. Got {wrong[0]}.")
    return edits


def _find(edit: Edit, mox: Mox, missing_ok: bool) -> tuple[dict[Expr, Match], tuple[Match, ...]]:
    """Returns the nodes to edit, each with its match, and those of the edit's matches that this trace has."""
    forward = [node for node in walk(mox) if node._setting.phase == "forward"]
    try:
        selected = set(select(edit.query, mox))
    except QueryError:  # it stands for a long list of nodes, or names nodes of the first trace
        selected = set()
    sites = sites_of(forward, {match.site.kind for match in edit.matches})
    # A module that the query selects is edited in a method too that the first trace did not show.
    any_method: dict[MatchSite, list[Expr]] = defaultdict(list)
    for site, rounds in sites.items():
        any_method[site._replace(method="")] += (node for nodes in rounds for node in nodes if node in selected)
    found: dict[Expr, Match] = {}
    missing: list[MatchSite] = []
    for match in edit.matches:
        nodes = find(match, sites[match.site], selected) if match.site in sites else []
        if nodes is None:
            raise EditError(
                f"The edit of {edit.query} is on {match.site}, which runs another number of times in this trace, and "
                "the query does not tell which is meant. Make that edit here with `sub`, and replay the others: "
                "`.edits` is a tuple."
            )
        if match.site.is_module and match.is_whole:
            nodes += any_method[match.site._replace(method="")]
        found |= dict.fromkeys(nodes, match)
        if not nodes:
            missing.append(match.site)
    if missing and not (missing_ok or edit.missing_ok):
        raise EditError(
            f"The edit of {edit.query} has matches that this trace lacks: {listed(missing)}. If this call does not "
            "run that part of the model, pass `missing_ok=True` to `replay`."
        )
    # Warn of what the query selects here beside the matches and their insides.
    more = [node for node in forward if node in selected and found.keys().isdisjoint((node, *node._ancestry))]
    if more := [node for node in more if node.parent and edit.recipe.choose(node)]:
        warn(
            f"The edit of {edit.query} stays with the nodes that it first matched. In this trace the query matches "
            f"{len(more)} more, such as the {kind_of(more[0])} at {more[0].xpath}. To edit those too, use `sub`."
        )
    in_order = {node: found[node] for node in forward if node in found}
    return in_order, tuple(each for each in edit.matches if each.site not in missing)


def listed(items: Sequence[object]) -> str:
    """Joins the first few items for a message, and counts the rest."""
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more


# A Mox is pickled as its function, the types of its call and its edits, and is traced again when it is read.


def register_pickling() -> None:
    copyreg.pickle(Mox, _reduce)
    copyreg.pickle(Equation, _reduce)


def _reduce(node: Expr) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Tells `pickle` how to make a node again. One below the root is found by its index in the root."""
    if node.parent is not None:
        return _node_at, (node._root, list(walk(node._root)).index(node))
    recording = recording_of(node)
    signature = next((plan.before for plan in recording.program.plans), recording.signature)
    args, kwargs, _ = signature.fill([abstract_array(aval, None) for aval in signature.avals])  # no devices
    return _traced, (recording.program.fn, args, kwargs, recording.mox.edits)


def _traced(fn: Callable[..., Any], args: Args, kwargs: Kwargs, edits: tuple[Edit, ...]) -> Mox:
    return replay(edits, Traces(Program(fn)).start(take_call(args, kwargs)[0]).mox)


def _node_at(root: Mox, index: int) -> Expr:
    return list(walk(root))[index]
