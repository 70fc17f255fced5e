"""Connects an edited Mox with weights that the user trains apart from it.

A `%%yax` result and a loaded Mox keep the weights that they were made with, while training puts new ones into other
variables. `-w` runs a command on those, and the notebook is searched for them so that no answer passes them by quietly.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._files import places
from yax_nb._frameworks import paths
from yax_nb._frameworks.objects import carried_plans
from yax_nb._frameworks.registry import LIBRARIES, is_module
from yax_nb._magics.following.core import CallArguments
from yax_nb._magics.following.subject import Look, listed
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._rewrites.grouping.group import has_only_groups
from yax_nb._trace.arguments import take_call
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text
from yax_nb._weights.locating import arrays_in


def with_weights(look: Look, text: str, namespace: Namespace) -> Look:
    """Returns the look with the weights that `text` gives in the place of its own. They may be only a part."""
    subject, weights = look.subject, namespace.value_of(text)
    if subject.call is None:
        raise YaxError(f"This command runs the model, but {subject.obstacle()}.")
    parts = dict(places.parts_of(weights, recording_of(subject.mox)))
    given = _arrays(weights, subject.mox)
    signature, arrays, _ = take_call(*subject.call)
    if unknown := given.keys() - set(signature.paths):
        raise YaxError(
            f"`{text}` has {path_text(min(unknown, key=repr)[1:])}, which this Mox does not take. Name the Mox or the "
            "`%%yax` result that it was trained with: `-m NAME`."
        )
    call = CallArguments(*signature.fill([given.get(path, array) for path, array in zip(signature.paths, arrays)])[:2])
    # The script can say the same only if the weights are one argument, and not several or a place inside one.
    (key, *below), script = next(iter(parts)), subject.script
    is_whole = all(path in given for path in signature.paths if path[0] == key)
    if is_whole and _carries_only(weights, subject.mox):  # it has a mode of its own too
        call = CallArguments(*paths.rewrite_call(call.by_key, parts))
    python = text if is_whole else f"yax.join({text}, {script.arguments.get(key)})"
    is_one_argument = len(parts) == 1 and not below
    script = dataclasses.replace(script, arguments={**script.arguments, key: python}, can_run=is_one_argument)
    subject = dataclasses.replace(subject, call=call, script=script)
    return look._replace(subject=subject, about=f"{look.about}, with the weights `{text}`")


def _carries_only(weights: Any, mox: Mox) -> bool:
    """Whether it is a model that the Mox takes as it is, and not one from an earlier run of the same cell."""
    tokens = {edit.token for edit in mox.edits}
    return is_module(weights) and all(plan.token in tokens for plan in carried_plans(weights))


def with_reminder(look: Look, namespace: Namespace) -> Look:
    """Returns the look, with a caveat if the notebook has trained weights and the look has not."""
    mox, call = look.subject.mox, look.subject.call
    if call is None or not (names := names_in(namespace, mox)) or not _are_untrained(call.arrays(), mox):
        return look
    caveat = f"This does not use the weights in {listed(names)}. If you trained those, add `-w {names[0]}`."
    return look._replace(caveat=f"{look.caveat} {caveat}".strip())


def is_untrained(weights: Any, mox: Mox) -> bool:
    """Whether the weights that `mox` would train are as `migrate` or `load` gave them."""
    return _are_untrained(_arrays(weights, mox), mox)


def names_in(namespace: Namespace, mox: Mox) -> list[str]:
    """Returns Python for each variable that holds other values of the weights that an edited Mox would train."""
    if has_only_groups(mox):
        return []
    telling, names = _telling(mox), list[str]()
    for name, value in _candidates(namespace):
        # A variable may hold a whole argument, or a part of it one level down, such as `variables["params"]`.
        if any(paths.read(value, path[start:]) is not None for path in telling for start in (1, 2)):
            with contextlib.suppress(YaxError):  # they are another model's
                if not is_untrained(value, mox):
                    names.append(name)
    return sorted(names, key=lambda name: "grad" in name)  # gradients have the same structure, so they come last


def _candidates(namespace: Namespace) -> Iterator[tuple[str, Any]]:
    """Yields the dicts and the objects of a framework. They are picked by type, which wakes no lazy proxy."""
    for name, value in namespace.own_items():
        if type(value) is dict or any(base.__module__.partition(".")[0] in LIBRARIES for base in type(value).__mro__):
            is_train_state = dataclasses.is_dataclass(value) and "params" in vars(value)
            yield (f"{name}.params", vars(value)["params"]) if is_train_state else (name, value)


def _arrays(weights: Any, mox: Mox) -> dict[KeyPath, Any]:
    """Returns the arrays in `weights`, by their paths among the arguments of `mox`."""
    parts = places.parts_of(weights, recording_of(mox))
    return {path: array for prefix, part in parts for path, array in arrays_in(part, prefix).items()}


def _telling(mox: Mox) -> set[KeyPath]:
    """Returns the paths of the weights that show training: those that the edits have added, or else all params."""
    params = (weight.argument for weight in mox.weights if weight.collection == "params")
    return places.initialised(recording_of(mox)) or set(filter(None, params))


def _are_untrained(arrays: dict[KeyPath, Any], mox: Mox) -> bool:
    real = (path for path in _telling(mox) & arrays.keys() if hasattr(arrays[path], "__array__"))
    return all(recording_of(mox).program.provenance.came_from(path, arrays[path]) for path in real)
