"""`migrate`: the weights that go with an edited Mox.

`sub` sees no values, so each plan only says which weights go and how to make the new ones. `migrate` finds the plans
that are still due (`stages.py`), and applies the `weight_changes` of each in turn.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.plan import weight_changes
from yax_nb._edit.weights.storage import mirrors_of
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.objects import object_framework
from yax_nb._frameworks.pytrees import PyTree, take_arrays
from yax_nb._frameworks.registry import framework_of, is_module, is_object
from yax_nb._trace.attached import attach, models_in
from yax_nb._trace.frames import Plan
from yax_nb._trace.provenance import HANDED_ON, ORIGINAL
from yax_nb._trace.recording import Recording, collector_paused, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, starts_with
from yax_nb._weights.locating import arrays_in, plans_since, prefix_of, weight_places
from yax_nb._weights.stages import still_due, touched_by


@takes_results
@collector_paused()
def migrate(edited: Mox, weights: PyTree, key: jax.Array | int | None = None, *, since: Mox | None = None) -> Any:
    """The weights that `edited` takes, from those of the unedited trace, or of the Mox `since`.

    `weights` is `variables`, a bare `params` or a model that holds its weights. Untouched weights are the very
    same arrays, new ones are initialised from `key`, and unused ones are dropped. A model comes back as a new
    model whose call is the edited computation.

    Weights that have been migrated for some or all of the edits keep their values. If an edit keeps their shapes,
    and they are not the arrays that were traced or migrated, `since` must say which Mox they belong to.

    >>> wider = yax.sub("(//Dense)[last()]", yax.configure(features=5), mox, resize=True)
    >>> wider(yax.migrate(wider, variables), x).shape
    (3, 5)
    """
    recording, plans = recording_of(edited), plans_since(edited, since)
    prefix, plans = still_due(weights, plans, recording, is_told=since is not None)
    if any(starts_with(mirror, prefix) for plan in plans for mirror in plan.mirrors):
        raise EditError(
            "These weights come with an optimiser's state, which `migrate` cannot initialise. Pass the params "
            "alone, and make the state anew from the result."
        )
    return _migrated(weights, prefix, plans, key, recording, mirrored=False)


def migrate_initial(edited: Mox, variables: Any, key: Any) -> Any:
    """As `migrate`, for what `init` has just made. A cache in it may be for another batch than the traced one."""
    recording, plans = recording_of(edited), plans_since(edited, None)
    if any(plan.touched for plan in plans) and "params" in variables:
        prefix_of({"params": variables["params"]}, plans[0].before, recording, ())
    return _migrated(variables, (0,), plans, key, recording, mirrored=False)


def migrate_arguments(
    edited: Mox, args: Args, kwargs: Kwargs, key: Any = None, since: Mox | None = None
) -> tuple[Args, Kwargs, Any]:
    """As `migrate`, for a whole call. Also returns the weights in it. An optimiser's new moments are zero."""
    recording, plans = recording_of(edited), plans_since(edited, since)
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    touched = [path for plan in plans for path in (*plan.touched, *plan.mirrors)]
    for name in {path[0] for path in (*weight_places(recording), *touched, *mirrors_of(recording))}:
        arguments[name] = _migrated(arguments[name], (name,), plans, key, recording, mirrored=True)
    held = min(places_of_weights(arguments, recording), key=len, default=None)
    return *paths.rewrite_call(arguments, {}), held and paths.read(arguments, held)


def places_of_weights(arguments: Mapping[Any, Any], recording: Recording) -> list[KeyPath]:
    """Returns where a call has weights as `migrate` takes them. With `weights=` that may be any pytree."""
    named = (getattr(recording.program.fn, "where", None),)
    return [place for place in weight_places(recording) if place == named or is_weights(paths.read(arguments, place))]


def is_weights(value: Any) -> bool:
    """Whether it is a dict of weights, or an object of a framework."""
    return isinstance(value, Mapping) or framework_of(value) is not None


def own_copy(weights: Any, recording: Recording) -> Any:
    """Returns the same arrays in new containers, so that a change of the result in place leaves `weights` as it is."""
    framework = object_framework(weights)
    if framework and framework.is_module(weights) and not any(model.location for model in models_in(recording)):
        raise EditError(
            "This Mox was traced on a model's state, so pass that, and not the model. For a model that carries the "
            "edits, take them to a trace of it: `migrate(replay(edited, make_mox(model)(x)), model)`."
        )
    variables, rest = take_arrays(weights, lambda leaf: is_object(leaf) and not is_module(leaf))
    if variables and (owner := framework_of(variables[0])):
        return rest.fill(owner.rewrite(variables, {}))
    return paths.rewrite(weights, {}) if is_weights(weights) else weights


def _migrated(
    weights: Any,
    prefix: KeyPath,
    plans: Sequence[Plan],
    key: Any,
    recording: Recording,
    mirrored: bool,
) -> Any:
    """Applies `plans` in turn to `weights`, which are the part of the arguments at `prefix`."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(weights)):
        key = None  # abstract weights give abstract results
    elif key is None or isinstance(key, numbers.Integral):
        key = jax.random.key(int(key or 0))
    elif not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    weights = own_copy(weights, recording)
    # Note where each array comes from, so that a later `migrate` or `save` can tell it from a trained one.
    provenance = recording.program.provenance
    if plans:
        source = ORIGINAL if len(plans) == len(recording.program.plans) else HANDED_ON
        provenance.note(source, arrays_in(weights, prefix).items())
    for plan in plans:
        # So that migrating in steps gives what migrating at once does.
        number = recording.program.plans.index(plan)
        own_key = key if key is None or not number else jax.random.fold_in(key, number)
        if own := weight_changes(plan, weights, prefix, own_key, mirrored):
            weights = paths.rewrite(weights, own)
            provenance.note(plan.token, touched_by([plan], arrays_in(weights, prefix)).items())
    return carry_edits(weights, prefix, recording, mirrors_of(recording) if mirrored else {})


def carry_edits(weights: Any, prefix: KeyPath, recording: Recording, mirrors: Mapping[KeyPath, KeyPath]) -> Any:
    """Makes the models in `weights` compute what the recording does. Their mirrors keep the same structure."""
    for model in (model for model in models_in(recording) if model.location):
        for location in (model.location or (), *(mirror for mirror, root in mirrors.items() if root == model.location)):
            if starts_with(location, prefix):
                root = paths.read(weights, path := location[len(prefix) :])
                if (framework := object_framework(root)) is None or framework is not model.framework:
                    raise EditError(f"`migrate` takes the {model.framework.name} model itself, and not its state.")
                weights = paths.rewrite(weights, {path: attach(root, framework, model, recording)})
    return weights
