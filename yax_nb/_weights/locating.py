"""Works out which part of the traced call's arguments some weights are.

Users pass `variables`, bare `params` or a model, while a plan names each weight by its place among all arguments.
The prefix joins the two. After `make_mox(model.apply)(variables, x)` it is `(0,)` for `variables`, and `(0,
"params")` for `variables["params"]`. It is found by comparing paths and shapes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from yax_nb._edit.weights.storage import collection_roots, outermost_calls
from yax_nb._errors import EditError
from yax_nb._trace.arguments import Signature, take_call
from yax_nb._trace.frames import Plan
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text, shape_of, starts_with


def weight_places(recording: Recording) -> list[KeyPath]:
    """Returns the parts of the arguments that hold weights, from whole arguments down to single collections."""
    roots = [root for carried in outermost_calls(recording) for root in collection_roots(carried).values()]
    roots += [frame.model.location for frame in recording.module_frames if frame.model.location]
    return list({root[:length]: None for root in roots for length in range(1, len(root) + 1)})


def edited_places(recording: Recording) -> list[KeyPath]:
    """Returns a path for each place where a model is edited, to tell apart two models of one structure."""
    owners = ((next(frame.modules(), None), frame) for frame in recording.frames.values() if frame.hits)
    kernels = [form.kernel.place for plan in recording.program.plans for form in plan.forms if form.kernel.place]
    return kernels + [
        (*owner.model.location, *frame.path, *(id(hit.action) for hit in frame.hits))
        for owner, frame in owners
        if owner and owner.model.location
    ]


def plans_since(edited: Mox, since: Mox | None) -> Sequence[Plan]:
    """Returns the plans of the edits that were made after the Mox `since`, or all if that is None."""
    recording, earlier = recording_of(edited), recording_of(edited if since is None else since)
    plans, done = recording.program.plans, () if since is None else earlier.program.plans
    if plans[: len(done)] != done or earlier.program.fn is not recording.program.fn:
        raise EditError("`since` must be a Mox that `edited` was made from by `sub`, and this one is not.")
    return plans[len(done) :]


def shapes_at(signature: Signature, prefix: KeyPath) -> dict[KeyPath, tuple[int, ...]]:
    """Returns the shape of each traced array below `prefix`, by its path from there."""
    pairs = zip(signature.paths, signature.avals)
    return {path[len(prefix) :]: shape_of(aval) for path, aval in pairs if starts_with(path, prefix)}


def arrays_in(weights: Any, prefix: KeyPath) -> dict[KeyPath, Any]:
    """Returns the arrays of `weights` by their paths among the arguments, of which it is the part at `prefix`."""
    signature, arrays, _ = take_call((weights,), {})
    return {(*prefix, *path[1:]): array for path, array in zip(signature.paths, arrays)}


def require_no_other_edit(
    given: Iterable[KeyPath], prefix: KeyPath, signature: Signature, recording: Recording
) -> None:
    """Refuses weights that hold what another edit has added, since a model ignores params that it does not read."""
    for path in sorted(set(given) - set(signature.paths), key=repr):
        if recording.program.provenance.is_added(path):
            raise EditError(
                f"These weights have {path_text(path[len(prefix) :])}, from an edit that this Mox lacks, and the "
                "result would ignore it. Start from the Mox that they were trained with, or `merge` them with it first."
            )


def prefix_of(weights: Any, signature: Signature, recording: Recording, relevant: Iterable[KeyPath]) -> KeyPath:
    """Returns which part of the call's arguments `weights` is. The `relevant` paths decide among several that fit."""
    return prefix_for(arrays_in(weights, ()), signature, recording, relevant)


def prefix_for(
    arrays: Mapping[KeyPath, Any], signature: Signature, recording: Recording, relevant: Iterable[KeyPath]
) -> KeyPath:
    """As `prefix_of`, for weights that have been taken apart already. That is slow for a large model."""
    given, relevant = {path: shape_of(array) for path, array in arrays.items()}, list(relevant)
    places = {**dict.fromkeys(weight_places(recording)), **{path[:1]: None for path in relevant}}
    if not places:
        return (0,)
    # A place fits if it has all the given paths, or all of its own are given. Note its first wrong shape, if any.
    fitting = {}
    for place in places:
        expected = shapes_at(signature, place)
        shared = expected.keys() & given.keys()
        if expected.keys() == given.keys() or (shared and shared in (expected.keys(), given.keys())):
            wrong = next((path for path in expected if path in shared and expected[path] != given[path]), None)
            fitting[place] = wrong and f"{path_text(wrong)} has shape {given[wrong]}, not {expected[wrong]}"
    matching = [place for place, fault in fitting.items() if not fault]
    if not matching:
        place = next(iter(places))
        missing = next((path for path in shapes_at(signature, place) if path not in given), ())
        fault = next(iter(fitting.values()), f"{path_text(missing) or 'every weight'} is missing")
        raise EditError(
            f"These are not the weights that the Mox takes at this point: {fault}. Pass what the traced function "
            "was given, or what `migrate` returned for an edited Mox. Of a train state, pass its `.params`."
        )
    # Several places may match, as with two copies of a model. That matters only if they are treated differently.
    below = {place: {p[len(place) :] for p in relevant if starts_with(p, place)} for place in matching}
    concerned = [place for place in matching if below[place]]
    if any(below[place] != below[concerned[0]] for place in concerned):
        raise EditError(
            f"These weights fit both argument {path_text(concerned[0])} and {path_text(concerned[1])}, which "
            "are treated differently. Trace a function that takes both in one dict, and pass that dict."
        )
    return (concerned or matching)[0]
