"""`migrate`: the weights that go with an edited Mox."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit import storage, trees
from yax_nb._edit.draft import Draft, Substitution
from yax_nb._errors import EditError, warn
from yax_nb._interpreter import deep_and_allocating
from yax_nb._trace.arguments import Signature, take_call
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import is_stateful
from yax_nb._trace.recording import Recording
from yax_nb._tree.nodes import Mox, program_of
from yax_nb._tree.symbols import KeyPath, path_text, shape_of


@deep_and_allocating
def migrate(edited: Mox, weights: Any, key: Any = None, *, since: Mox | None = None) -> Any:
    """The weights that `edited` takes, from those of the unedited trace, or of the Mox `since`.

    `weights` is `variables`, a bare `params` or an NNX model. Untouched weights are the very same arrays,
    new ones are initialised from `key`, and unused ones are dropped. An NNX model comes back as a new model
    whose call is the edited computation.

    Weights that an earlier edit has been trained with need `since`, or its new modules start afresh.
    """
    recording, edits = program_of(edited), edits_since(edited, since)
    before = edits[0].before if edits else recording.signature
    assert before is not None
    touched = [path for edit in edits for path in _touched(edit)]
    if recording.signature.graph is not None:
        from yax_nb._edit.nnx_weights import edited_places

        touched += edited_places(recording)
    prefix = locate(weights, before, recording, touched)
    if any(mirror[: len(prefix)] == prefix for edit in edits for mirror in edit.mirrors):
        raise EditError(
            "These weights come with an optimiser's state, which `migrate` cannot initialise. Pass the params "
            "alone, and make the state anew from the result."
        )
    _require_unmigrated(weights, prefix, before, edits)
    if since is None:
        _notice_trained(weights, prefix, edits, recording)
    return _migrated(weights, prefix, edits, key, recording, mirrored=False)


def migrate_arguments(
    edited: Mox, args: Args, kwargs: Kwargs, key: Any = None, since: Mox | None = None
) -> tuple[Args, Kwargs, Any]:
    """As `migrate`, for a whole call. Also returns the weights in it. An optimiser's new moments are zero."""
    recording, edits = program_of(edited), edits_since(edited, since)
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    places = weight_places(recording)
    touched = [path for edit in edits for path in (*_touched(edit), *edit.mirrors)]
    for name in {path[0] for path in (*places, *touched)}:
        arguments[name] = _migrated(arguments[name], (name,), edits, key, recording, mirrored=True)
    held = next(
        (value for place in sorted(places, key=len) if _is_weights(value := trees.read(arguments, place))),
        None,
    )
    return *trees.rewrite_call(arguments, {}), held


def _is_weights(value: Any) -> bool:
    return isinstance(value, Mapping) or is_stateful(value)


def edits_since(edited: Mox, since: Mox | None) -> Sequence[Substitution]:
    program = program_of(edited).program
    done = () if since is None else program_of(since).program.edits
    if since is not None and (program.edits[: len(done)] != done or program_of(since).program.fn is not program.fn):
        raise EditError("`since` must be a Mox that `edited` was made from by `sub`, and this one is not.")
    return program.edits[len(done) :]


def _touched(edit: Substitution) -> list[KeyPath]:
    return [*edit.dropped, *(path for fresh in edit.fresh for path in fresh.paths)]


def _migrated(
    weights: Any,
    prefix: KeyPath,
    edits: Sequence[Substitution],
    key: Any,
    recording: Recording,
    mirrored: bool,
) -> Any:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(weights)):
        key = None
    elif key is None or isinstance(key, numbers.Integral):
        key = jax.random.key(int(key or 0))
    elif not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    weights = trees.rewrite(weights, {}) if _is_weights(weights) else weights
    for edit in edits:
        # So that migrating in steps gives what migrating at once does.
        number = recording.program.edits.index(edit)
        own_key = key if key is None or not number else jax.random.fold_in(key, number)
        if own := changes(edit, weights, prefix, own_key, mirrored):
            weights = trees.rewrite(weights, own)
    if recording.signature.graph is not None:
        from yax_nb._edit.nnx_weights import carry_edits

        weights = carry_edits(weights, prefix, recording)
    return weights


def changes(edit: Substitution, tree: Any, prefix: KeyPath, key: Any, mirrored: bool) -> dict[KeyPath, Any]:
    """What an edit does to `tree`, which is the part of the call's arguments at `prefix`."""

    def read(path: KeyPath) -> Any:
        return trees.read(tree, path[len(prefix) :]) if path[: len(prefix)] == prefix else None

    mirrors = edit.mirrors if mirrored else {}
    wanted = [prefix, *(root for mirror, root in mirrors.items() if mirror[: len(prefix)] == prefix)]
    found: dict[KeyPath, Any] = dict.fromkeys(edit.dropped, trees.DROP) | {path: {} for path in edit.kept_empty}
    for index, fresh in enumerate(edit.fresh):
        if any(path[: len(start)] == start for path in fresh.paths for start in wanted):
            own_key = key if key is None or not index else jax.random.fold_in(key, index)
            found.update(zip(fresh.paths, fresh.make(read, own_key)))
    for mirror, root in mirrors.items():
        for path, value in list(found.items()):
            if path[: len(root)] == root:
                is_real = value is not trees.DROP and key is not None
                found[mirror + path[len(root) :]] = jax.tree.map(jnp.zeros_like, value) if is_real else value
    return {path[len(prefix) :]: value for path, value in found.items() if path[: len(prefix)] == prefix}


def note_mirrors(draft: Draft) -> None:
    """In a traced training step, the optimiser's state must change with the params."""
    recording = draft.recording
    if recording.signature.graph is not None and _touched(draft.edit):
        from yax_nb._edit.nnx_weights import refuse_optimizers

        refuse_optimizers(draft.arguments)
    elif _touched(draft.edit):
        roots = {storage.collection_roots(carried).get("params") for carried in _tops(recording)}
        draft.edit.mirrors = {m: root for root in filter(None, roots) for m in storage.mirrors(draft, root)}


def _tops(recording: Recording) -> list[Any]:
    return [carried for carried in recording.carried if carried.frame.top is carried.frame]


def weight_places(recording: Recording) -> list[KeyPath]:
    """The parts of the arguments that hold weights, from whole arguments down to single collections."""
    roots = [root for carried in _tops(recording) for root in storage.collection_roots(carried).values()]
    roots += [model.location for f in recording.frames.values() if (model := f.model) and model.location]
    return list({root[:length]: None for root in roots for length in range(1, len(root) + 1)})


def _shapes(signature: Signature, prefix: KeyPath) -> dict[KeyPath, tuple[int, ...]]:
    pairs = zip(signature.paths, signature.avals)
    return {path[len(prefix) :]: shape_of(aval) for path, aval in pairs if path[: len(prefix)] == prefix}


def shapes_in(weights: Any) -> dict[KeyPath, tuple[int, ...]]:
    return _shapes(take_call((weights,), {})[0], (0,))


def locate(weights: Any, signature: Signature, recording: Recording, relevant: Iterable[KeyPath]) -> KeyPath:
    """Which part of the call's arguments `weights` is."""
    given, relevant = shapes_in(weights), list(relevant)
    places = {**dict.fromkeys(weight_places(recording)), **{path[:1]: None for path in relevant}}
    if not places:
        return (0,)
    fitting = {}
    for place in places:
        expected = _shapes(signature, place)
        shared = expected.keys() & given.keys()
        if expected.keys() == given.keys() or (shared and shared in (expected.keys(), given.keys())):
            wrong = next((path for path in expected if path in shared and expected[path] != given[path]), None)
            fitting[place] = wrong and f"{path_text(wrong)} has shape {given[wrong]}, not {expected[wrong]}"
    matching = [place for place, fault in fitting.items() if not fault]
    if not matching:
        place = next(iter(places))
        missing = next((path for path in _shapes(signature, place) if path not in given), ())
        fault = next(iter(fitting.values()), f"{path_text(missing) or 'every weight'} is missing")
        raise EditError(
            f"These are not the weights that the Mox takes at this point: {fault}. Pass what the traced function "
            "was given. An edited Mox takes what `migrate` returned; to migrate those further, pass `since=`."
        )
    below = {place: {p[len(place) :] for p in relevant if p[: len(place)] == place} for place in matching}
    concerned = [place for place in matching if below[place]]
    if any(below[place] != below[concerned[0]] for place in concerned):
        raise EditError(
            f"These weights fit both argument {path_text(concerned[0])} and {path_text(concerned[1])}, which "
            "are treated differently. Trace a function that takes both in one dict, and pass that dict."
        )
    return (concerned or matching)[0]


def _require_unmigrated(weights: Any, prefix: KeyPath, before: Signature, edits: Sequence[Substitution]) -> None:
    old = {path[:length] for path in _shapes(before, prefix) for length in range(len(path) + 1)}
    for edit in edits:
        for path in (path[len(prefix) :] for fresh in edit.fresh for path in fresh.paths):
            if path not in old and jax.tree.leaves(trees.read(weights, path)):
                raise EditError(
                    f"These weights have {path_text(path)} already, and migrating would initialise it again. "
                    "If they belong to an earlier edit, pass that Mox as `since=`."
                )


def _notice_trained(weights: Any, prefix: KeyPath, edits: Sequence[Substitution], recording: Recording) -> None:
    """A replacement may have the old module's shapes, and then nothing tells its trained weights from the old."""
    given = shapes_in(weights)
    afters = [*(edit.before for edit in edits[1:]), recording.signature]
    fitting = [count for count, after in enumerate(afters, 1) if after and _shapes(after, prefix) == given]
    fresh = (path for edit in edits[: max(fitting, default=0)] for each in edit.fresh for path in each.paths)
    for path in (path[len(prefix) :] for path in fresh if path[: len(prefix)] == prefix):
        if any(not isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(trees.read(weights, path))):
            warn(
                f"These weights fit the edited model too, and {path_text(path)} is initialised again. If they are the "
                "original model's, pass the unedited Mox as `since=`. If they were trained after an edit, pass its Mox."
            )
            return
