"""The weights of chosen nodes: `mask`, `split` and `join`."""

from collections.abc import Mapping
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks.objects import object_framework, object_frameworks
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._query.selection import Selection
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys, starts_with
from yax_nb._weights.choosing import Leaf, trainable_weights
from yax_nb._weights.locating import arrays_in, prefix_of


def _picked(selection: Any, mox: Mox, weights: Any, leaf: Leaf) -> set[KeyPath]:
    recording, held = recording_of(mox), trainable_weights(selection, mox, leaf)
    for weight in (weight for weight in held if weight.argument is None):
        raise EditError(
            f"{path_text(weight.path)} is not an argument of the traced function, which closes over it or "
            "computes it. Pass it in: `make_mox(model.apply)(variables, x)`."
        )
    paths = [weight.argument for weight in held if weight.argument]
    prefix = prefix_of(weights, recording.signature, recording, paths)
    picked = {path[len(prefix) :] for path in paths if starts_with(path, prefix)}
    if picked and picked.isdisjoint(arrays_in(weights, ())):
        raise EditError(
            f"These weights have none of the selected, such as {path_text(min(picked, key=repr))}. "
            "Pass what `migrate` returned."
        )
    return picked


def mask(selection: Selection, mox: Mox, weights: PyTree, *, leaf: Leaf = None) -> Any:
    """`weights` with True in place of each array that `split` would pick, and False elsewhere.

    With `leaf`, only the arrays of that name, or those names, count.

    >>> yax.mask("(//Dense)[1]", mox, variables)["params"]
    {'layers_0': {'bias': True, 'kernel': True}, 'layers_2': {'bias': False, 'kernel': False}}
    """
    picked = _picked(selection, mox, weights, leaf)
    if framework := object_framework(weights):
        return framework.mask(weights, picked)

    def is_picked(keys: Any, _: Any) -> bool:
        path = plain_keys(keys)
        return path in picked or path[:-1] in picked  # a variable has its array one step down

    return jax.tree.map_with_path(is_picked, weights)


def split(selection: Selection, mox: Mox, weights: PyTree, *, leaf: Leaf = None) -> tuple[Any, Any]:
    """The selected nodes' weights that can train, and the rest. Each half has only its own keys.

    Statistics, random state, integers and frozen weights stay in the rest. With `leaf`, the arrays of that name, or
    those names, are picked, whatever they are.

    >>> picked, rest = yax.split("(//Dense)[1]", mox, variables)
    >>> list(picked["params"]), list(rest["params"])
    (['layers_0'], ['layers_2'])
    >>> list(yax.split("//Dense", mox, variables, leaf="bias")[0]["params"]["layers_0"])
    ['bias']
    """
    picked = _picked(selection, mox, weights, leaf)
    if framework := object_framework(weights):
        return framework.split(weights, picked)
    if not isinstance(weights, Mapping):
        raise EditError(
            f"`split` takes variables, params or a model that holds its weights, not {type(weights).__name__}."
        )
    return _part(weights, {path[:n] for path in picked for n in range(len(path) + 1)}, ())


def _part(tree: Mapping[Any, Any], picked: set[KeyPath], path: KeyPath) -> tuple[Any, Any]:
    halves: tuple[dict[Any, Any], dict[Any, Any]] = ({}, {})
    for key, value in tree.items():
        if isinstance(value, Mapping) and (*path, key) in picked:
            for half, part in zip(halves, _part(value, picked, (*path, key))):
                half.update({key: part} if part else {})
        else:
            halves[(*path, key) not in picked][key] = value
    return type(tree)(halves[0]), type(tree)(halves[1])  # type: ignore[call-arg]


def join(picked: PyTree, rest: PyTree) -> PyTree:
    """Undoes `split`. Where both have a weight, that of `picked` wins.

    >>> picked, rest = yax.split("(//Dense)[1]", mox, variables)
    >>> sorted(yax.join(picked, rest)["params"])
    ['layers_0', 'layers_2']
    """
    for framework in object_frameworks():
        if (model := framework.join(picked, rest)) is not None:
            return model
    if not isinstance(picked, Mapping) or not isinstance(rest, Mapping):
        raise EditError("`join` takes the two results of `split`, in the same order: `join(picked, rest)`.")
    joined = dict(rest)
    for key, value in picked.items():
        both = isinstance(value, Mapping) and isinstance(rest.get(key), Mapping)
        joined[key] = join(value, rest[key]) if both else value
    return type(rest)(joined)  # type: ignore[call-arg]
