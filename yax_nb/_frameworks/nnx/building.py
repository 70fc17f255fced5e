"""Follows the NNX models that a traced function builds itself, by `nnx.merge` or by a constructor.

Such a model keeps its weights apart, as a Linen model does: in a `State` among the arguments, or in the variables of
the Linen module that builds it. While a trace runs, those two ways of building are wrapped, and tag what they return.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx
from flax.nnx import merge  # as Flax has it, also while it is wrapped

from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Model, listener, listening
from yax_nb._frameworks.nnx.calls import NnxCalls
from yax_nb._frameworks.nnx.graph import TAG
from yax_nb._frameworks.nnx.weights import Arrays
from yax_nb._frameworks.objects import CONSTRUCTOR, Tag, is_followed, patch
from yax_nb._frameworks.pytrees import is_atomic
from yax_nb._tree.symbols import KeyPath


@dataclass
class _Building:
    """What we keep during one trace."""

    is_constructing: bool = False  # a constructor is running, and will tag all that it builds at its end
    has_built: bool = False  # a new module has been tagged, so the result may hold tags
    loose: set[tuple[Model, KeyPath]] = field(default_factory=set)  # they may yet become parts of another module


def follow_builders(framework: NnxCalls) -> None:
    """Wraps `nnx.merge` and the constructors of modules, until the running trace ends."""

    @functools.wraps(merge)
    def merging(graphdef: Any, *states: Any, **options: Any) -> Any:
        if (active := listening.get()) is None or active.notes(_Building).is_constructing or _is_followed(graphdef):
            return merge(graphdef, *states, **options)
        if active.is_edited and all(isinstance(state, Mapping) for state in states):
            graphdef = _fitted(framework, graphdef, states)
        return _followed(framework, merge(graphdef, *states, **options))

    def constructing(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        active = listening.get()
        is_in_module = active and active.running and framework.is_module(active.running.module)
        if active is None or is_in_module or cls.__module__.startswith("yax_nb.") or _notes().is_constructing:
            return construct(cls, *args, **kwargs)
        _notes().is_constructing = True
        try:
            with jax.named_scope(CONSTRUCTOR):
                module = construct(cls, *args, **kwargs)
        finally:
            _notes().is_constructing = False
        return _followed(framework, module, is_loose=True)

    def setting(module: Any, name: str, value: Any) -> None:
        set_attribute(module, name, value)
        # MaxText gives each layer a class of its own after it is built.
        if name == "__class__" and listening.get() and is_followed(module):
            framework.wrap(value)

    for holder in (nnx, sys.modules[merge.__module__]):  # `GraphDef.apply` calls the second
        patch(holder, lambda: {"merge": merging})
    patch(type(nnx.Module), lambda: {"__call__": constructing})
    patch(nnx.Module, lambda: {"__setattr__": setting})


# Flax's own, taken on import, before any trace has wrapped them.
construct, set_attribute = type(nnx.Module).__call__, nnx.Module.__setattr__


def _notes() -> _Building:
    return listener().notes(_Building)


def _is_followed(graphdef: Any) -> bool:
    """Whether it has been split from a module that is followed already, as the layer of a scan is."""
    tags = (getattr(item, "value", None) for name, item in getattr(graphdef, "attributes", ()) if name == TAG)
    return any(static and static.tag.model for static in tags)


def _followed(framework: NnxCalls, root: Any, *, is_loose: bool = False) -> Any:
    """Tags a new module and its parts in place. Those of another model keep their tags."""
    active, notes = listener(), _notes()
    # Inside a Linen module it is a part of that one's model. Anywhere else it is a model of its own.
    if active.running and active.running.model.framework.declares_weights:
        model, start = active.running.model, active.running.path
    else:
        model, start = Model(framework, type(root).__name__, active.path), ()

    def tagged(path: KeyPath, tag: Tag) -> Tag:
        if tag.model is not None and (tag.model, tag.path) not in notes.loose:
            return tag
        notes.has_built = True
        if is_loose:
            notes.loose.add((model, (*start, *path)))
        return tag._replace(model=model, path=(*start, *path))

    return framework.retagged(root, tagged, in_place=True)


def _blank(graphdef: Any) -> Any:
    """Returns the model of a graph definition, with placeholders for its arrays."""
    return merge(graphdef, [jax.ShapeDtypeStruct((), bool)] * graphdef.num_leaves)


def _fitted(framework: NnxCalls, graphdef: Any, states: Sequence[Any]) -> Any:
    """Returns the user's graph definition with a place for each variable that `migrate` has added, and for no other."""
    given = {path: x for state in states for path, x in nnx.traversals.flatten_mapping(state).items()}
    model = _blank(graphdef)
    known = dict(nnx.to_flat_state(nnx.state(model)))
    if known.keys() == given.keys():
        return graphdef
    # Group the new variables by where they start: at the first key of their path that is missing, or was a variable.
    new: dict[KeyPath, dict[KeyPath, Any]] = defaultdict(dict)
    for path in given.keys() - known.keys():
        starts = (path[:length] for length in range(1, len(path) + 1))
        start = next((at for at in starts if at in known or paths.read(model, at) is None), path)
        new[start][path[len(start) :]] = given[path]
    changes: dict[Any, Any] = dict.fromkeys(known.keys() - given.keys(), DROP)
    changes.update({at: _holding(below) for at, below in new.items()})
    return nnx.graphdef(framework.rewrite(model, changes))


def _holding(variables: Mapping[KeyPath, Any]) -> Any:
    """Returns bare modules with these variables at these paths."""
    if () in variables:
        return variables[()] if isinstance(variables[()], nnx.Variable) else nnx.Param(variables[()])
    parts = {key: _holding(below) for key, below in paths.by_first_key(variables).items()}
    if all(isinstance(key, int) for key in parts):
        return nnx.List([parts.get(index) for index in range(max(parts) + 1)])
    return Arrays(parts)


def without_tags(out: Any, untag: Callable[[Any], Any]) -> Any:
    """Cleans the graph definitions in a result, as `TrainState.apply` returns one, so that they are the user's own."""

    def is_leaf(value: Any) -> bool:
        return isinstance(value, nnx.GraphDef) or is_atomic(value)

    if not _notes().has_built or not any(map(_is_followed, jax.tree.leaves(out, is_leaf))):
        return out
    return jax.tree.map(lambda x: nnx.graphdef(untag(_blank(x))) if _is_followed(x) else x, out, is_leaf=is_leaf)
