"""`merge`: puts the effect of edits into the weights, in the model's own layout."""

import functools
import itertools
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from yax_nb._edit.plan import Mergeable, Move, Neutral, Substitution, plans_of
from yax_nb._edit.records import Equivalent
from yax_nb._edit.storage import is_update, stored_operands, use_text
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._frameworks.registry import framework_of
from yax_nb._kernels.finding import Kernel, OnKernels
from yax_nb._kernels.uses import is_rounding
from yax_nb._trace.attached import detach
from yax_nb._trace.folding.places import hits_around
from yax_nb._trace.frames import Action
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox, walk
from yax_nb._tree.symbols import KeyPath, starts_with
from yax_nb._weights.locating import plans_since, prefix_of, require_no_other_edit
from yax_nb._weights.migration import carry_edits


def merge(edited: Mox, weights: PyTree, *, since: Mox | None = None, evaluating: bool = False) -> Any:
    """Weights with which the original model, or the Mox `since`, computes what `edited` does with `weights`.

    It folds adapters into their kernels, restores the kernels that a recipe stores in another form, and unstacks
    rolled blocks. It passes over `freeze`, `remat`, `flash_attention` and `group`, which change no value.

    A norm that was folded comes back neutral, which is right only in evaluation. `evaluating` says that this will do.

    >>> tuned = yax.sub("//Dense", yax.lora(2), yax.sub("//Dense", yax.quantize(8), mox))
    >>> merged = yax.merge(tuned, yax.migrate(tuned, variables))
    >>> model.apply(merged, x).shape
    (3, 2)
    """
    recording, plans = recording_of(edited), plans_since(edited, since)
    steps = list(_steps(plans))
    _require_sole_use(edited, steps)
    if not evaluating and any(typing.cast(Mergeable, each.ungated).is_for_evaluation for s in steps for each in s):
        raise EditError(
            "`fold_batchnorm` has done away with a norm's own weights, so the merged model would be another function "
            "in training. To evaluate it, pass `evaluating=True`. To train it, start from the weights before that edit."
        )
    places = [kernel.place for step in steps for action in step for kernel in _kernels(action) if kernel.place]
    touched = [path for plan in plans for path in plan.touched]
    prefix = prefix_of(weights, recording.signature, recording, [*places, *touched])
    require_no_other_edit(weights, prefix, recording.signature, recording)

    def read(path: KeyPath) -> Any:
        return paths.read(weights, path[len(prefix) :]) if starts_with(path, prefix) else None

    def changed(changes: dict[KeyPath, Any]) -> Any:
        return paths.rewrite(weights, {at[len(prefix) :]: x for at, x in changes.items() if starts_with(at, prefix)})

    # Edits of one kernel merge by their rank, on whichever side of a `roll` they were made. So all weights go back to
    # their places first, and each edit is shown them as it found them.
    moves: dict[Action, list[Move]] = {}  # those made before it, latest first
    for plan in reversed(plans):
        actions = dict.fromkeys(plan.actions.values())
        for move in [move for action in actions if isinstance(action, Neutral) for move in action.moves(read)]:
            weights = changed(move.back)
            for earlier in moves.values():
                earlier.append(move)
        moves |= {action: [] for action in actions}
    for step in steps:
        changes: dict[KeyPath, Any] = {}
        for action in step:
            if all(starts_with(kernel.place or (), prefix) for kernel in _kernels(action)):  # else another model's
                changes |= _merged(action, read, moves[action])
        weights = changed(changes)
    for model in {frame.model: None for frame in recording.module_frames if frame.model.location}:
        if starts_with(location := model.location or (), prefix) and framework_of(root := read(location)):
            weights = paths.rewrite(weights, {location[len(prefix) :]: detach(root, model.framework, recording)})
    return weights if since is None else carry_edits(weights, prefix, recording_of(since), {})


def _merged(action: Action, read: Callable[[KeyPath], Any], moves: Sequence[Move]) -> dict[KeyPath, Any]:
    for move in reversed(moves):
        read = functools.partial(move.read, read)
    changes = typing.cast(Mergeable, action.ungated).merged(read, action.iterations)
    for move in moves:
        changes = move.carried(changes)
    return changes


def _kernels(action: Action) -> Sequence[Kernel]:
    return inner.kernels if isinstance(inner := action.ungated, OnKernels) else ()


def _is_by_call(action: Action) -> bool:
    return isinstance(inner := action.ungated, OnKernels) and inner.is_by_call


def _steps(plans: Sequence[Substitution]) -> Iterator[list[Action]]:
    """The actions, outermost first, in groups that touch different weights."""
    own = (plan.actions.values() for plan in reversed(plans) if not isinstance(plan.edit.recipe, Equivalent))
    by_plan = [
        list(dict.fromkeys(each for each in actions if not isinstance(each.ungated, Neutral))) for actions in own
    ]
    for action in (action for actions in reversed(by_plan) for action in actions):
        if not isinstance(action.ungated, Mergeable):
            raise EditError(
                f"`merge` gives weights for the original model, but this Mox also has a `{action.label}` edit, "
                "which weights cannot express. Make the other edits first and those on weights last, and pass the Mox "
                "before these as `since=`: the result is then for that Mox."
            )
    if not any(by_plan) and not any(plan.touched for plan in plans):
        raise EditError(
            "This Mox has no adapter to merge, or other edit of its weights, so they fit the original model as they "
            "are. Pass the Mox that `lora` or the like gave."
        )
    for _, run in itertools.groupby(filter(None, by_plan), lambda actions: any(map(_kernels, actions))):
        groups = defaultdict(list)
        for index, actions in enumerate(run):
            for action in actions:
                groups[-action.ungated.rank, index].append(action)
        yield from (groups[key] for key in sorted(groups))


def _require_sole_use(edited: Mox, steps: Sequence[Sequence[Action]]) -> None:
    """What works on a kernel in some calls only, or on top of an edit that stays, cannot be put into it."""
    merging = {action for step in steps for action in step}
    every = [action for plan in plans_of(recording_of(edited)) for action in dict.fromkeys(plan.actions.values())]
    users: dict[KeyPath, dict[Action, Kernel]] = defaultdict(dict)
    for action in every:
        for kernel in _kernels(action):
            users[kernel.place or ()][action] = kernel
    for place, own in users.items():
        places = [path for path in users if starts_with(path, place)]
        below = [action for path in places for action in users[path]]
        for action, kernel in ((action, kernel) for action, kernel in own.items() if action in merging):
            _require_mergeable(action, kernel, [other for other in below if other is not action], merging)
        for later, part in (item for path in places if path != place for item in users[path].items()):
            for action in (each for each in own if each in merging and each.ungated.rank > later.ungated.rank):
                raise EditError(
                    f"The `{later.label}` works on {part}, which the `{action.label}` has made. Merge in two steps, "
                    "with the Mox between these edits: `merge(between, merge(edited, weights, since=between))`."
                )
    by_call = {place: {a: k for a, k in own.items() if a in merging and _is_by_call(a)} for place, own in users.items()}
    symbols = {
        weight.symbol: by_call[weight.argument[:length]]
        for weight in edited._held()
        for length in range(len(weight.argument or ()) + 1)
        if weight.argument and by_call.get(weight.argument[:length])
    }
    for node in walk(edited):
        if is_update(node) or is_rounding(node):
            continue
        for action, kernel in (item for symbol in stored_operands(node) for item in symbols.get(symbol, {}).items()):
            if action.iterations is not None and kernel.stack.sizes != (node._setting.repeat,):
                raise EditError(
                    f"The `{action.label}` of {kernel} is on in some iterations only, and `merge` "
                    "can express that only for a single scan with a kernel for each layer."
                )
            if all(hit.action is not action for hit in hits_around(node)):
                raise _also_used(action, kernel, use_text(node))


def _require_mergeable(action: Action, kernel: Kernel, others: Sequence[Action], merging: set[Action]) -> None:
    inner = typing.cast(OnKernels, action.ungated)
    if kernel.place is None:
        raise EditError(f"{kernel} is not among the weights: the traced function closes over it, or computes it.")
    inner.require_mergeable(kernel)
    for other in others if inner.is_by_call else ():
        if other not in merging and other.ungated.rank > inner.rank:
            raise EditError(
                f"{kernel} with this `{action.label}` in it cannot stay as `{other.label}` has it. Merge without "
                f"`since`, and make the `{other.label}` edit again with the result."
            )
        if other.ungated.rank == inner.rank:
            raise _also_used(action, kernel, f"by a `{other.label}` that cannot be merged with it")


def _also_used(action: Action, kernel: Kernel, where: str) -> EditError:
    what = "this adapter" if action.ungated.rank < 0 else f"this `{action.label}`"
    return EditError(
        f"The kernel {kernel} is also used without {what}, {where}, and merging would change that use too. Keep "
        "running the edited Mox, or merge all edits of that kernel at once."
    )
