"""Showing a module's stacked children their own layers of the variables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
from flax import nnx

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Stacker
from yax_nb._frameworks.nnx.graph import nodes
from yax_nb._frameworks.nnx.state import Watch
from yax_nb._frameworks.nnx.weights import set_at
from yax_nb._frameworks.objects import ObjectHost
from yax_nb._frameworks.pytrees import is_array
from yax_nb._tree.symbols import KeyPath, path_text


@contextmanager
def unstacking(host: ObjectHost, run: Sequence[KeyPath], stacker: Stacker) -> Iterator[None]:
    """Works in place, on the copies that an isolated call has."""
    module, layers = host.module, host.layers(run, stacker)
    before = {(*block, *path): paths.read(module, (*block, *path)) for block in run for path in layers[0]}
    for block, layer in zip(run, layers):
        for path, value in layer.items():
            set_at(module, (*block, *path), value)
    watches = [Watch(list(layer.values())) for layer in layers]
    yield
    for path in layers[0]:
        stack, values = before[*run[0], *path], [paths.read(module, (*block, *path)) for block in run]
        if is_array(stack):
            before[*run[0], *path] = stacker.stack(values)
        elif any(value is not layer[path] for value, layer in zip(values, layers)):
            raise _rebound((*run[0], *path))
        for (_, variable), *own in zip(*(nodes(each, nnx.Variable) for each in (stack, *values))):
            raw = (each.get_raw_value() for _, each in own)
            variable.set_raw_value(jax.tree.map(lambda *xs: stacker.stack(xs) if is_array(xs[0]) else xs[0], *raw))
    for name in (name for watch in watches for _, name in watch.changes() if name):
        raise _rebound((*run[0], "...", name))
    for path, value in before.items():
        set_at(module, path, DROP if value is None else value)


def _rebound(path: KeyPath) -> EditError:
    return EditError(
        f"The call sets the attribute {path_text(path)} anew, in blocks whose variables are stacked. Update the "
        "variable in place, or leave these blocks unrolled."
    )
