"""Says which weights belong in a file, and gives them names that are the same wherever a call takes them.

In a trace, an array is known by its path among the arguments, which begins with a position or a keyword. A *place* is
such a path to a whole subtree. A name in a file begins at the model instead, as `params/Dense_0/kernel` does, so that
weights saved from `loss(params, batch)` load into `model.apply(variables, x)`.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from yax_nb._edit.weights.storage import collection_roots, outermost_calls
from yax_nb._errors import EditError
from yax_nb._frameworks.paths import holder_path
from yax_nb._frameworks.pytrees import is_atomic
from yax_nb._frameworks.registry import is_state
from yax_nb._trace.arguments import Signature
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys, starts_with, starts_with_any
from yax_nb._weights.locating import edited_places, prefix_of, shapes_at

_MOST_LISTED = 8
# Collections that need not be saved.
_PASSING = ("rngs", "cache", "intermediates", "Intermediate", "perturbations", "Perturbation")


def arguments_of(signature: Signature) -> dict[Any, Any]:
    """Returns the abstract arguments of a call in one dict, by position or keyword."""
    args, kwargs = signature.abstract()
    return dict(enumerate(args)) | kwargs


def state_places(recording: Recording) -> list[KeyPath]:
    """Returns where the call takes statistics that lie outside their model, in a pytree of their own."""
    found = []
    for name, argument in arguments_of(recording.signature).items():
        keyed = jax.tree.leaves_with_path(argument, is_leaf=lambda value: is_state(value) or is_atomic(value))
        found += [(name, *plain_keys(keys)) for keys, value in keyed if is_state(value)]
    return found


def parts_of(weights: Any, recording: Recording) -> list[tuple[KeyPath, Any]]:
    """Returns `weights` with its place among the arguments. A tuple of several arguments gives each with its own."""
    if is_state(weights) and len(states := state_places(recording)) == 1:
        return [(states[0], weights)]
    touched = (path for plan in recording.program.plans for path in plan.touched)
    try:
        return [(prefix_of(weights, recording.signature, recording, [*touched, *edited_places(recording)]), weights)]
    except EditError:
        if type(weights) is not tuple:
            raise
    return [part for item in weights for part in parts_of(item, recording)]


def passing(recording: Recording) -> set[KeyPath | None]:
    """Returns the paths of the arrays that a model keeps only for the moment, such as random state and caches."""
    return {weight.argument for weight in recording.mox._held() if weight.collection in _PASSING}


def initialised(recording: Recording) -> set[KeyPath]:
    """Returns the paths of the weights that `migrate` initialises, and that training would change."""
    added = {path for plan in recording.program.plans for fresh in plan.fresh for path in fresh.paths}
    below: set[KeyPath] = {path for path in recording.signature.paths if starts_with_any(path, added)}
    return below.difference(passing(recording))


def irreplaceable(recording: Recording, given: Collection[KeyPath]) -> list[KeyPath]:
    """Returns the paths of the arrays that a save of `given` must hold, since `load` could not make them again.

    Those are the statistics and the initialised and loaded weights, in the models that have a weight in `given`.
    """
    loaded = recording.program.provenance.loaded_edits
    new = initialised(recording).union(*(loaded.get(plan.token, ()) for plan in recording.program.plans))
    wanted = set()
    for carried in outermost_calls(recording):
        weights = [view.weight for view in carried.views]
        if any(weight.argument in given for weight in weights):
            statistics = [weight for weight in weights if weight.collection not in ("params", *_PASSING)]
            wanted |= new.intersection(weight.argument for weight in weights)
            wanted |= {weight.argument for weight in statistics if weight.argument}
    states = state_places(recording) if given else []
    return [path for path in recording.signature.paths if path in wanted or starts_with_any(path, states)]


def _roots(recording: Recording) -> dict[KeyPath, KeyPath]:
    """Returns where each collection or model lies among the arguments, and what the names of its weights begin with."""
    found = (item for carried in outermost_calls(recording) for item in collection_roots(carried).items())
    roots: dict[KeyPath, KeyPath] = {root: (collection,) for collection, root in found}
    return roots | {frame.model.location: () for frame in recording.module_frames if frame.model.location}


def named(recording: Recording, prefix: KeyPath, tree: Any, paths: Iterable[KeyPath]) -> dict[str, KeyPath]:
    """Returns these paths in `tree` by their names in a file.

    `tree` is the part of the arguments at `prefix`. A box around an array adds nothing to its name.
    """
    roots = {root: start for root, start in _roots(recording).items() if starts_with(root, prefix)}
    if len(set(roots.values())) < len(roots):
        roots = {}  # several models, which only their places tell apart
    if is_state(tree):
        roots = {prefix: ("state",)}
    names: dict[str, KeyPath] = {}
    for path in paths:
        whole = (*prefix, *holder_path(tree, path))
        root = next((root for root in roots if starts_with(whole, root)), prefix)
        name = path_text((*roots.get(root, ()), *whole[len(root) :]))
        if names.setdefault(name, path) != path:
            raise EditError(f"Two weights would have the name {name} in a file. Give one of them another key.")
    return names


def models(recording: Recording, *, only_params: bool = True) -> list[dict[str, list[int]]]:
    """Returns for each model in the call the shapes of its weights before any edit, by name.

    By default only params count, since caches differ from trace to trace.
    """
    plans = recording.program.plans
    signature = plans[0].before if plans else recording.signature
    arguments = arguments_of(signature)
    state = {each.argument for each in recording.mox._held() if only_params and each.collection != "params"}
    return [
        {
            path_text(holder_path(arguments, (*root, *path))[len(root) :]): list(shape)
            for path, shape in shapes_at(signature, root).items()
            if (*root, *path) not in state
        }
        for root, start in _roots(recording).items()
        if start in ((), ("params",))
    ]


def differences(saved: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each name in `saved` that is missing from `here` or has another shape there."""
    return [
        f"{name} has the shape {tuple(shape)} in the file and {tuple(here[name])} here"
        if name in here
        else f"{name} is only in the file"
        for name, shape in saved.items()
        if name not in here or tuple(here[name]) != tuple(shape)
    ]


def listed(items: Iterable[str]) -> str:
    """Returns the first few items as indented lines, to stand in the middle of a message."""
    lines = list(items)
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + more) + "\n"
