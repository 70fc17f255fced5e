"""The weights of chosen nodes: `mask`, `split` and `join`.

`choosing.py` says which arrays are meant. A model that holds its weights is taken apart by its framework, and any
other pytree here.
"""

from collections.abc import Mapping
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.objects import object_framework, object_frameworks
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._frameworks.registry import is_box, is_object
from yax_nb._query.selection import Selection
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys, starts_with
from yax_nb._weights.choosing import Leaf, trainable_weights
from yax_nb._weights.locating import arrays_in, prefix_of


def _picked(selection: Any, mox: Mox, weights: Any, leaf: Leaf) -> set[KeyPath]:
    """Returns the paths in `weights` of the selected arrays."""
    recording, held = recording_of(mox), trainable_weights(selection, mox, leaf)
    if outside := [weight for weight in held if weight.argument is None]:
        raise EditError(
            f"{path_text(outside[0].path)} is not an argument of the traced function, which closes over it or "
            "computes it. Pass it in: `make_mox(model.apply)(variables, x)`."
        )
    places = [weight.argument for weight in held if weight.argument]
    prefix = prefix_of(weights, recording.signature, recording, places)
    picked = {path[len(prefix) :] for path in places if starts_with(path, prefix)}
    if picked and picked.isdisjoint(arrays_in(weights, ())):
        raise EditError(
            f"These weights have none of the selected, such as {path_text(min(picked, key=repr))}. "
            "Pass what `migrate` returned."
        )
    return picked


@takes_results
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


@takes_results
def split(selection: Selection, mox: Mox, weights: PyTree, *, leaf: Leaf = None) -> tuple[Any, Any]:
    """The selected nodes' weights that can train, and the rest. Each half has only its own keys, or None in a list.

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
    if jax.tree_util.all_leaves([weights]):
        raise EditError(
            f"`split` takes variables, params or a model that holds its weights, not {type(weights).__name__}."
        )
    return _part(weights, {path[:n] for path in picked for n in range(len(path) + 1)}, ())


def _is_whole(value: Any) -> bool:
    """Whether it is one weight: an array, or the box or variable around one."""
    return is_box(value) or is_object(value) or jax.tree_util.all_leaves([value])


def _part(tree: Any, picked: set[KeyPath], path: KeyPath) -> tuple[Any, Any]:
    """Returns both halves. A dict has only its own keys, and other containers have None for the other half's."""
    if path and (path not in picked or _is_whole(tree)):
        return (tree, None) if path in picked else (None, tree)
    if isinstance(tree, Mapping):
        parts = {key: _part(value, picked, (*path, key)) for key, value in paths.items(tree).items()}
        ours = {key: own for key, (own, _) in parts.items() if own is not None}
        rest = {key: other for key, (_, other) in parts.items() if key not in ours or jax.tree.leaves(other)}
        return type(tree)(ours), type(tree)(rest)  # type: ignore[call-arg]
    keyed, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda part: part is not tree)
    halves = [_part(value, picked, (*path, *plain_keys(keys))) for keys, value in keyed]
    own, others = [own for own, _ in halves], [other for _, other in halves]
    return jax.tree.unflatten(structure, own), jax.tree.unflatten(structure, others)


def join(picked: PyTree, rest: PyTree) -> PyTree:
    """Undoes `split`. Where both have a weight, that of `picked` wins.

    >>> picked, rest = yax.split("(//Dense)[1]", mox, variables)
    >>> sorted(yax.join(picked, rest)["params"])
    ['layers_0', 'layers_2']
    """
    for framework in object_frameworks():
        if (model := framework.join(picked, rest)) is not None:
            return model
    if _is_whole(rest) or not _are_alike(picked, rest):
        raise EditError("`join` takes the two results of `split`, in the same order: `join(picked, rest)`.")
    return _joined(picked, rest)


def _are_alike(picked: Any, rest: Any) -> bool:
    """Whether both are containers of one kind, whose entries can be joined."""
    if isinstance(picked, Mapping):
        return isinstance(rest, Mapping)
    return type(picked) is type(rest) and not _is_whole(picked)


def _joined(picked: Any, rest: Any) -> Any:
    """Joins two halves entry by entry. None stands for an entry of the other half."""
    if picked is None or not _are_alike(picked, rest):
        return rest if picked is None else picked
    if isinstance(rest, Mapping):
        own = paths.items(rest)
        return type(rest)(own | {key: _joined(x, own.get(key)) for key, x in paths.items(picked).items()})  # type: ignore[call-arg]
    return jax.tree.map(_joined, picked, rest, is_leaf=lambda part: part is not picked)
