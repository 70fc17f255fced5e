"""Finds the weights of new and resized modules that declare them when called, by initialising the edited model.

Such a module has no weights until it runs. So the edited function is traced as far as the model's call, and there
`init` is staged instead. Its jaxpr is cut down to the new variables and kept in the plan, and `migrate` runs that. A
variable is named here by a key: its collection, followed by its path.
"""

import functools
import math
import zlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from yax_nb._edit.draft import Draft
from yax_nb._edit.gating.parts import replicated
from yax_nb._edit.resizing.pairing import Pairing
from yax_nb._edit.resizing.verdict import require_kept_meaning
from yax_nb._edit.resizing.widths import NEW, Width
from yax_nb._edit.weights.contractions import contractions, params_of
from yax_nb._edit.weights.storage import Storage, stack_of, stored_operands
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Framework, Host
from yax_nb._frameworks.placement import Stack, through_device
from yax_nb._jaxpr import compat, markers
from yax_nb._trace.arguments import Signature
from yax_nb._trace.folding.spans import module_frame
from yax_nb._trace.folding.variables import WeightView
from yax_nb._trace.frames import CallName
from yax_nb._trace.program import Program
from yax_nb._trace.recording import Recording
from yax_nb._trace.running.recorder import Recorder
from yax_nb._tree.nodes import Mox, walk
from yax_nb._tree.symbols import KeyPath, Symbol, path_text, shape_of


class _Initialised(BaseException):
    """Ends the trace, and is no `Exception` so that the user's code does not catch it."""


@dataclass
class _InitialVariables:
    """A `Fresh` that runs what is left of `init` when all else is cut away."""

    paths: list[KeyPath]
    shapes: list[Any]  # as one layer sees them, boxes included
    jaxpr: core.Jaxpr  # from `consts` and a key to one layer's arrays
    consts: list[Any]
    framework: Framework
    stack: Stack
    neighbour: KeyPath | None  # an old weight, whose mesh and stack names the new ones take
    renewed: list[bool]  # for each path: whether it is a new module's, and not an old weight in a new shape
    inputs: list[tuple[int, ...]]  # for each path: the axes that its product contracts, if it is a kernel
    # For each axis of a resized weight that could be followed: the old index of each new entry.
    sources: dict[KeyPath, list[np.ndarray]] = field(default_factory=dict)

    def place(self, path: KeyPath, widths: list[Width]) -> None:
        """Notes where the old entries of a weight go, and which new ones start at zero."""
        self.sources[path] = [width.sources for width in widths]
        self.inputs[self.paths.index(path)] += tuple(axis for axis, each in enumerate(widths) if each.starts_at_zero)

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        near = self.neighbour and read(self.neighbour)
        olds = list(map(read, self.paths))
        shapes = [self.framework.stored(*each, near, self.stack) for each in zip(self.shapes, olds, self.renewed)]
        if key is None:
            return shapes
        leaves, treedef = jax.tree.flatten(shapes)
        kept = [[] if is_new else jax.tree.leaves(old) for old, is_new in zip(olds, self.renewed)]

        def initialise(kept: list[list[Any]], key: Any) -> list[Any]:
            values = jax.tree.unflatten(treedef, self._initialise(key))
            return jax.tree.leaves(
                list(map(_with_old_entries, values, kept, self.inputs, map(self.sources.get, self.paths)))
            )

        made = through_device(jax.jit(initialise, out_shardings=[leaf.sharding for leaf in leaves]), kept, key)
        return jax.tree.unflatten(treedef, made)

    def _initialise(self, key: jax.Array) -> list[jax.Array]:
        """Returns the initial arrays, with a key of its own for each layer of the stack."""
        layer = functools.partial(jax.core.eval_jaxpr, self.jaxpr, (), *self.consts)

        if not self.stack.axes:
            return layer(key)
        stacked = jax.vmap(layer)(jax.random.split(key, math.prod(self.stack.sizes)))
        return [self.stack.arrange(x.reshape(*self.stack.sizes, *x.shape[1:])) for x in stacked]


def _with_old_entries(value: Any, olds: list[Any], inputs: tuple[int, ...], sources: list[np.ndarray] | None) -> Any:
    """Returns `value` with the entries of the old weight where `sources` has them, or else in the corner.

    A kernel's new inputs start at zero.
    """
    news = jax.tree.leaves(value)
    if len(olds) != 1 or len(news) != 1 or olds[0].ndim != news[0].ndim:
        return value
    new, old = news[0], replicated(olds[0])
    is_old = jnp.array(True)
    for axis, indices in enumerate(sources or [Width(*sizes).sources for sizes in zip(old.shape, new.shape)]):
        if old.shape[axis] != new.shape[axis]:
            old = jnp.take(old, indices, axis)
            was_there = np.expand_dims(indices != NEW, tuple(range(1, new.ndim - axis)))
            is_old &= was_there
            if axis in inputs:
                new = jnp.where(was_there, new, 0)
    return jnp.where(is_old, old.astype(new.dtype), new)


def _contracted_axes(draft: Draft) -> dict[KeyPath, tuple[int, ...]]:
    """Returns the axes of each kernel that its product sums over, by the kernel's place among the arguments."""
    params = params_of(draft.recording.mox)
    axes = {}
    for found in contractions(draft.nodes, params):
        if (place := Storage.holder(params[found.origin.stored], draft)) and (stored := found.origin.axes):
            axes[place] = tuple(stored[axis] for axis in found.roles.contracted)
    return axes


def discover(draft: Draft, signature: Callable[[], Signature]) -> None:
    """Adds to the edit what `init` makes under the new modules' paths, and whatever has a new shape."""
    # Group the new modules' paths by model. With `resize`, any model may have new shapes.
    tops: dict[Hashable, tuple[Mox, Storage, list[KeyPath]]] = {}
    resized = [(node, None) for node in draft.modules if draft.plan.resize and _is_declaring_top(node)]
    for node, path in [*draft.new_modules, *resized]:
        storage, top = Storage.of(node, draft), module_frame(node).top
        if path is not None or storage.can_change():
            key = top.names[0].general, tuple(storage.roots.values())
            tops.setdefault(key, (node, storage, []))[2].extend([] if path is None else [path])
    # Initialise each of those models, in the order of their calls.
    order = {frame: index for index, frame in enumerate(draft.recording.frames.values())}
    for node, storage, paths in sorted(tops.values(), key=lambda item: order[module_frame(item[0]).top]):
        exact = module_frame(node).top.names[0].exact
        anew = {*paths, *draft.configured}
        if all(match._setting.path != module_frame(node).top.path for match in draft.matches):
            anew.discard(())  # the empty path is then that of another model, as of a tied head with its own `apply`
        if initialised := _initialise(signature(), draft.program(), exact, anew):
            unedited = functools.partial(_initialise, draft.recording.signature, draft.recording.program, exact, anew)
            wanted = _made_by_edit(draft, storage, set(paths), initialised[1], functools.cache(unedited))
            _add_fresh(draft, storage, wanted, set(paths), *initialised)


def place_kept(draft: Draft, edited: Recording) -> None:
    """Finds where the entries of each resized weight go, and refuses an edit after which they mean something else."""
    if draft.plan.edit.resize in (False, "corner"):  # adapters in folders of the first format were trained on corners
        return
    made = {path: each for each in draft.plan.fresh if isinstance(each, _InitialVariables) for path in each.paths}
    # An array is at one of those paths, or in a box there.
    about = edited.inputs.about
    places = {
        symbol: path for symbol in about for path in (about[symbol].path, about[symbol].path[:-1]) if path in made
    }
    renewed = {symbol for symbol, path in places.items() if made[path].renewed[made[path].paths.index(path)]}
    old_paths = set(draft.recording.signature.paths)
    resized = {symbol for symbol in places.keys() - renewed if about[symbol].path in old_paths}
    if not resized:
        return
    pairing = Pairing(draft, edited)
    if draft.plan.edit.resize != "force":
        require_kept_meaning(pairing, resized, renewed)
        _require_same_places(draft, pairing, resized)
    for symbol in resized:
        if widths := pairing.known_widths(symbol):
            made[places[symbol]].place(places[symbol], widths)


def _require_same_places(draft: Draft, pairing: Pairing, resized: set[Symbol]) -> None:
    """Refuses a replay that would place the old entries differently than the edit first did.

    Another trace may lack the code that decided where the entries go, or have more of it.
    """
    placed = dict(draft.plan.edit.placed)
    for weight in pairing.after.mox.weights:
        if weight.symbol in resized and (widths := pairing.known_widths(weight.symbol)):
            name = path_text((weight.collection, *weight.path))
            checksum = zlib.crc32(np.concatenate([width.sources for width in widths]).astype("<i8").tobytes())
            if placed.setdefault(name, checksum) != checksum:
                raise EditError(
                    f"This trace puts the old entries of {name} in other places than the trace that the edit was "
                    "made on. Trace one function that makes both calls, and edit that."
                )
    if not draft.plan.edit.placed:  # it is filled in place, since the edited Mox holds this record already
        draft.plan.edit.placed.update(placed)


def drop_undeclared(draft: Draft, edited: Recording) -> bool:
    """Drops the params that configured modules no longer declare, such as a bias. Says if there were any."""
    idle = _params_in_use(draft.recording.mox) - _params_in_use(edited.mox) if draft.configured else set()
    if not idle:
        return False
    # A submodule that has gone idle may still run in another mode or method.
    running = {node._setting.path for node in walk(edited.mox)}
    plan = draft.plan
    for node in draft.modules:
        if _is_declaring_top(node) and (storage := Storage.of(node, draft)).can_change():
            paths = (w.path for w in node._held() if w.argument in idle and w.path[:-1] in running)
            keys = [("params", *storage.own_path(path)) for path in paths]
            keys = [key for key in keys if _is_below(key, draft.configured)]
            # An idle param is dropped only if `init` no longer makes it.
            made = keys and _initialise(edited.signature, edited.program, module_frame(node).names[0].exact, ())
            if made and (gone := [key for key in keys if not any(key[:n] in made[1] for n in range(len(key) + 1))]):
                draft.add(dropped=[storage.place("params", key[1:]) for key in gone])
    return draft.plan is not plan


def _params_in_use(mox: Mox) -> set[KeyPath | None]:
    """Returns the places among the arguments of the params that something computes with."""
    used = {symbol for node in walk(mox) for symbol in stored_operands(node)}
    return {weight.argument for weight in mox._held() if weight.collection == "params" and weight.symbol in used}


def _is_declaring_top(node: Mox) -> bool:
    """Whether it is the outermost call of a model whose modules declare their weights when called."""
    frame = module_frame(node)
    return frame.top is frame and frame.model.framework.declares_weights


def _initialise(signature: Signature, edited: Program, wanted: Hashable, anew: Collection[KeyPath]) -> Any:
    """Returns the jaxpr of `init` for the model's call that is named `wanted`, and the shapes of its variables.

    Returns None if that call does not run, or is itself an `init`.
    """
    found: list[Any] = []

    def hook(name: CallName, host: Host, call: Callable[[Host], Any]) -> None:
        if name.exact == wanted:
            if not host.is_initializing():
                staged = jax.make_jaxpr(lambda key: host.initialize(key, call, anew), return_shape=True)
                found.extend(staged(jax.eval_shape(jax.random.key, 0)))
            raise _Initialised

    try:
        edited.trace(signature, Recorder(hook))
    except _Initialised:
        return found or None
    return None


def _made_by_edit(
    draft: Draft,
    storage: Storage,
    new_paths: set[KeyPath],
    made: dict[KeyPath, Any],
    unedited: Callable[[], Any],
) -> list[KeyPath]:
    """Returns the keys of those variables in `made` that are new or resized because of the edit.

    `unedited()` initialises the model without the edit, to tell a resize from a shape that depends on the input.
    """
    stored = {(held.collection, *held.path): shape_of(held.value) for held, _ in storage.carried.frame.variables}

    def shape(variables: dict[KeyPath, Any], key: KeyPath) -> Any:
        return jax.tree.leaves(variables[key])[0].shape if key in variables else None

    def is_gained(key: KeyPath) -> bool:
        return _is_below(key, draft.configured) and key not in stored and key[0] in ("params", "batch_stats")

    wanted = []
    for key in made:
        is_new = _is_below(key, new_paths)
        is_reshaped = key in stored and stored[key] != shape(made, key)
        if is_reshaped and key[0] != "params" and (before := shape(unedited()[1], key)) != stored[key]:
            # A decode cache, say, is made by a longer input than the traced one.
            if is_new or before != shape(made, key):
                raise EditError(
                    f"The edit makes {path_text(key)} anew, but its shape {stored[key]} came from another input "
                    "than the traced one, so the right size is not known. Edit a trace of the call that "
                    "initialised it, and then call that Mox with this input."
                )
        elif is_new or (draft.plan.resize and (is_reshaped or is_gained(key))):
            wanted.append(key)
    return wanted


def _is_below(key: KeyPath, modules: set[KeyPath]) -> bool:
    """Whether the variable with this key lies at or below one of these paths."""
    return any(key[1:length] in modules for length in range(1, len(key)))


def _add_fresh(
    draft: Draft,
    storage: Storage,
    wanted: list[KeyPath],
    new_paths: set[KeyPath],
    closed: core.ClosedJaxpr,
    shapes: dict[KeyPath, Any],
) -> None:
    """Adds the `wanted` variables to the plan, as one `Fresh` for each way in which they are stacked."""
    known = {path for fresh in draft.plan.fresh for path in fresh.paths}
    groups: dict[Stack, tuple[WeightView | None, dict[KeyPath, Any]]] = {}
    for key in wanted:
        draft.note_added(storage.node, key[1:])
        if not _is_below(key, new_paths):
            draft.note_resized(storage.node, key[1:])
        if storage.place(str(key[0]), key[1:]) not in known:
            near = _nearest_weight(storage, str(key[0]), key[1:])
            groups.setdefault(stack_of(near) if near else Stack(), (near, {}))[1][key] = shapes[key]
    for stack, (near, values) in groups.items():
        values = dict(sorted(values.items()))
        jaxpr, consts = _initialiser_of(closed, shapes, values)
        paths = [storage.place(str(key[0]), key[1:]) for key in values]
        neighbour = near and Storage.holder(near.weight, draft)
        renewed = [_is_below(key, new_paths) for key in values]
        contracted = {} if all(renewed) else draft.once(_contracted_axes, lambda: _contracted_axes(draft))
        fresh = _InitialVariables(
            paths=paths,
            shapes=list(values.values()),
            jaxpr=jaxpr,
            consts=consts,
            framework=storage.model.framework,
            stack=stack,
            neighbour=neighbour or None,
            renewed=renewed,
            inputs=[contracted.get(path, ()) for path in paths],
        )
        draft.add(fresh=[fresh])


def _nearest_weight(storage: Storage, collection: str, path: KeyPath) -> WeightView | None:
    """Returns the old weight of that collection, or else a param, that shares most of the path."""
    by_module, prefix = storage.carried.by_module, storage.model.prefix
    around = [by_module.get((*prefix, *path[:length]), ()) for length in range(len(path), -1, -1)]
    wanted = (collection, "params")
    return next((view for name in wanted for views in around for view in views if view.weight.collection == name), None)


def _initialiser_of(
    closed: core.ClosedJaxpr, shapes: dict[KeyPath, Any], wanted: dict[KeyPath, Any]
) -> tuple[core.Jaxpr, list[Any]]:
    """Cuts the jaxpr of `init` down to the `wanted` variables. Returns it with the constants that it still needs."""
    used = [key in wanted for key in sorted(shapes) for _ in jax.tree.leaves(shapes[key])]
    quiet = _without_prints(markers.strip(closed.jaxpr))
    flat = jax.make_jaxpr(lambda consts, key: jax.core.eval_jaxpr(quiet, consts, key))
    whole = flat([var.aval for var in closed.jaxpr.constvars], closed.jaxpr.invars[0].aval)
    jaxpr, needed = partial_eval.dce_jaxpr(whole.jaxpr, used, instantiate=[False] * len(closed.consts) + [True])
    consts = [const for const, is_needed in zip(closed.consts, needed) if is_needed]
    if any(isinstance(const, jax.core.Tracer) for const in consts):
        raise EditError(
            f"The initial value of {path_text(next(iter(wanted)))} or a variable beside it depends on the "
            "model's input, and `migrate` has none. Give the replacement an initialiser that needs only a key."
        )
    return jaxpr, consts


def _without_prints(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Removes debug prints. JAX never counts those as dead, and so would keep the activations that they show."""
    if not jaxpr.effects:
        return jaxpr
    eqns, gone = [], set[Any]()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("debug_print", "debug_callback"):
            gone |= eqn.effects
            continue
        old = _inner_effects(eqn)
        eqn = eqn.replace(params=compat.map_bodies(_without_prints, eqn))
        gone |= (lost := old - _inner_effects(eqn))
        eqns.append(eqn.replace(effects=eqn.effects - lost))
    return jaxpr.replace(eqns=eqns, effects=jaxpr.effects - gone)


def _inner_effects(eqn: core.JaxprEqn) -> set[Any]:
    return {effect for body in compat.bodies(eqn) for effect in body.jaxpr.effects}
