"""Showing a module's stacked children their own layers of the variables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework, Stacker
from yax_nb._frameworks.linen.state import entries
from yax_nb._frameworks.stacks import layers_of, stacked_parts
from yax_nb._tree.symbols import KeyPath, path_text


@contextmanager
def unstacking(linen: Framework, module: Any, run: Sequence[KeyPath], stacker: Stacker) -> Iterator[None]:
    """`module` is lifted, so its dicts of variables are its own to change. What `init` makes is stacked too."""
    stacked: dict[str, list[KeyPath]] = {}
    for collection, tree in module.scope.variables().items():
        parts = stacked_parts(linen, paths.read(tree, run[0]), paths.read(tree, run[1]))
        layers = layers_of(linen, parts, len(run), stacker.unstack)
        stacked[collection] = list(layers[0])
        for block, layer in zip(run, layers):
            for path, value in layer.items():
                _put(tree, (*block, *path), value)
    yield
    for collection, tree in module.scope.mutable_variables().items():
        made = entries(paths.read(tree, run[0]) or {}) if module.is_initializing() else ()
        for path in {*stacked.get(collection, ()), *(path for path, value in made if not isinstance(value, tuple))}:
            values = [_pop(tree, (*block, *path)) for block in run]
            if len(set(map(jax.tree.structure, values))) > 1:
                raise EditError(f"The blocks from {path_text(run[0])} on differ in their variable {path_text(path)}.")
            _put(tree, (*run[0], *path), linen.with_axis(jax.tree.map(lambda *xs: stacker.stack(xs), *values), 0))


def _put(tree: dict[Any, Any], path: KeyPath, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def _pop(tree: dict[Any, Any], path: KeyPath) -> Any:
    """A dict that becomes empty goes too."""
    if len(path) == 1 or path[0] not in tree:
        return tree.pop(path[0], None)
    value = _pop(tree[path[0]], path[1:])
    if not tree[path[0]]:
        del tree[path[0]]
    return value
