"""A module as the replacement: in the place of another module, or of an equation.

Some frameworks keep the weights in the module, and the new one is then copied into the model (`_ModuleCopy`). In
others a module declares its weights when it is called, and `weights/discovery.py` finds them later.
"""

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.literals import python, python_call
from yax_nb._edit.matching.anchors import conflict
from yax_nb._edit.plan import Mergeable
from yax_nb._edit.records import Recipe
from yax_nb._edit.weights.claims import Claim, claim
from yax_nb._edit.weights.contractions import is_adapter, params_of
from yax_nb._edit.weights.storage import Storage, stack_around, stored_operands
from yax_nb._errors import EditError, YaxError, warn
from yax_nb._frameworks.interface import Args, Framework, Host, Kwargs, listener
from yax_nb._frameworks.objects import ObjectFramework
from yax_nb._frameworks.placement import Stack, named_sharding, padded
from yax_nb._frameworks.pytrees import is_array, take_arrays
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.folding.spans import module_frame, span_of
from yax_nb._trace.frames import Action, Anchor
from yax_nb._trace.running.actions import Instead, ModuleInstead, Rebuild, Renew, Visit
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, describe, path_text, shape_of

# A replacement that has no such modes is not told which one the model is in.
MODE_KEYWORDS = frozenset({"deterministic", "inference", "train", "training", "use_running_average"})


def fitted(fn: Any, visit: Visit, args: Args, kwargs: Kwargs) -> Kwargs:
    """Returns the keywords with which `fn` can stand in for a call, or refuses a call that it cannot take."""
    fits, call = listener().notes(_Fits), (id(fn), len(args), *kwargs)
    if call not in fits:
        fits[call] = fn, list(_fitted(fn, visit, args, kwargs))
    return {name: kwargs[name] for name in fits[call][1]}


class _Fits(dict[tuple[Any, ...], tuple[Any, list[str]]]):
    """What `fitted` has found in one trace. It holds each function, so that its id stays its own."""


def _fitted(fn: Any, visit: Visit, args: Args, kwargs: Kwargs) -> Kwargs:
    """Does the work of `fitted`, which caches the result."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a builtin
        return kwargs
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        withheld = (kwargs.keys() & MODE_KEYWORDS) - signature.parameters.keys()
        if withheld and (own := (signature.parameters.keys() & MODE_KEYWORDS) - kwargs.keys()):
            raise EditError(
                f"At {visit.where}, the model passes `{min(withheld)}=`, and `{visit.hit.action.label}` calls its mode "
                f"`{min(own)}`, which would stay as it is. Give it a `{min(withheld)}` parameter."
            )
        kwargs = {name: value for name, value in kwargs.items() if name not in withheld}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([f"{len(args)} positional argument(s)", *(f"{name}=" for name in kwargs)])
        raise EditError(
            f"At {visit.where}, `{visit.hit.action.label}` is called with {given}, and does not take that ({error}). "
            "Give it the same parameters as what it replaces, or add `*args, **kwargs`."
        ) from None
    return kwargs


class NewModule(Recipe):
    """The recipe for a `repl` that is a module."""

    module: Any
    name: str | None = None  # the name that it would like to have in its parent
    method: str | None = None  # the method to call, if not that of the match
    adapt: Callable[[Visit], tuple[Args, Kwargs]] | None = None  # gives its arguments, if not those of the match

    @cached_property
    def framework(self) -> Framework:
        framework = framework_of(self.module)
        assert framework is not None
        return framework

    @cached_property
    def outline(self) -> tuple[str, Any, Any]:
        """Its type's name, its settings and its shapes. This is equal for modules that a rule has built alike."""
        cls, settings = self.framework.settings(self.module)
        return cls.__name__, plain(list(settings.items())), list(map(shape_of, jax.tree.leaves(self.module)))

    def __repr__(self) -> str:
        return python(self.module)

    def action(self, node: Expr, draft: Draft) -> Action:
        if node is not (owner := self.owner_of(node)):
            site = self.site(node, owner, draft)
            return draft.once(site, lambda: _InPlaceOfEquation(self, self.add(node, owner, draft)))
        action = draft.once((NewModule, instance_of(owner)), lambda: self._for_module(owner, draft))
        if action.new.outline != self.outline:
            raise conflict(node, self.outline[0], action.label)
        return action

    def owner_of(self, node: Expr) -> Mox:
        """Returns the module at or around a node, and refuses one whose model cannot hold the new module."""
        owner, kind = next(n for n in (node, *reversed(node._ancestry)) if isinstance(n, Mox)), self.outline[0]
        if owner.is_ephemeral or plain_model_of(owner):
            raise EditError(
                f"{node.xpath} is in no module, so a {kind} in its place would have nowhere to keep "
                "its variables. Replace it with a function: `call(fn)`."
            )
        framework = module_frame(owner).model.framework
        if not is_adapter(owner) and not framework.can_assemble(module_frame(owner).module_ty):
            raise EditError(
                f"The weights of {owner.xpath} are kept by a model that is written in {framework.name}, so a {kind} "
                "would have no place for its own. Use `call(fn)`, or trace and edit the inner model by itself."
            )
        if framework is not self.framework:
            bridge = f", or `{framework.bridge}`" if framework.bridge and self.framework.bridge else ""
            raise EditError(
                f"{node.xpath} is part of a model written in {framework.name}, and {kind} is written in "
                f"{self.framework.name}. Use a module of the {framework.name} model's own kind{bridge}."
            )
        return owner

    def _for_module(self, node: Mox, draft: Draft) -> "_InPlaceOfModule":
        """Plans to replace a module: the old one's weights go, and the new one's come."""
        storage, path = Storage.of(node, draft), node._setting.path
        own, name = storage.own_path(path), node.name
        if path in storage.model.declared:
            raise EditError(
                f"{node.xpath} shares its scope with another module, so their variables cannot be told apart. "
                "Replace the modules inside it."
            )
        _claim_for_its_model(node, draft)
        if self.name and own and (*path[:-1], self.name) not in draft.taken:
            name = self.name
            draft.taken.add((*path[:-1], name))
        if storage.model.framework.declares_weights and not module_frame(node).top.initializes:
            collections = {weight.collection for weight in node._held() if not storage.is_made(weight.collection)}
            draft.add(dropped=[storage.place(collection, own) for collection in sorted(collections)])
        self._add_weights(node, node, (*own[:-1], name) if name and name != node.name else own, draft)
        return _InPlaceOfModule(self, name)

    def site(self, node: Expr, owner: Mox, draft: Draft) -> Hashable:
        """Returns a key that is equal for the nodes that share one new module."""
        if node is owner:
            return instance_of(owner), owner.entrypoint
        span = span_of(node)
        if span.frame or span.context.owner.kind == "edit" or span.address != span_of(owner).address:
            raise EditError(
                f"{node.xpath} lies in a transform or an earlier edit within its module, where a {self.outline[0]} "
                "cannot declare variables. Replace it with a function, or replace the module that holds it."
            )
        return instance_of(owner), owner.entrypoint, draft.anchors[node][-1].position

    def add(self, node: Expr, owner: Mox, draft: Draft, stem: str | None = None) -> str:
        """Makes it a new part of `owner`, for use at `node`. Returns its name."""
        path = owner._setting.path
        names = (f"{stem or self.outline[0]}_{index}" for index in range(1 if stem else 0, len(draft.taken) + 2))
        name = next(
            name for name in itertools.chain([self.name, stem], names) if name and (*path, name) not in draft.taken
        )
        draft.taken.add((*path, name))
        self._add_weights(node, owner, (*Storage.of(owner, draft).own_path(path), name), draft)
        return name

    def _add_weights(self, node: Expr, owner: Mox, path: KeyPath, draft: Draft) -> None:
        """Tells the draft that the module's weights go to `path` in the model of `owner`."""
        storage = Storage.of(owner, draft)
        draft.note_added(owner, path)
        if not isinstance(self.framework, ObjectFramework):
            draft.new_modules.append((owner, path))
            return
        number = sum(len(plan.fresh) for plan in (*draft.earlier, draft.plan))
        draft.add(
            fresh=[
                _ModuleCopy([storage.place("params", path)], self.module, self.framework, stack_around(node), number)
            ]
        )
        modes = map(self.framework.is_evaluating, (each.params for each in draft.modules))
        traced = draft.once("modes", lambda: set().union(*modes))
        if traced == {True} and False in self.framework.modes(self.module):
            warn(
                f"The model is evaluating, and the new {self.outline[0]} at {node.xpath} is in training mode. "
                f"Call {self.framework.evaluation} on it first, or on what `migrate` returns."
            )

    @contextlib.contextmanager
    def taking(self, visit: Visit, inputs: Any) -> Iterator[None]:
        """Explains a shape error in the new module's call, which would otherwise be blamed on the rest of the model."""
        try:
            yield
        except (TypeError, ValueError) as error:
            is_other = isinstance(error, YaxError | jax.errors.JAXTypeError)
            if is_other or not re.search("shape|dimension", str(error)):
                raise
            given = ", ".join(map(describe, take_arrays(inputs)[0]))
            sizes = {name: x for name, x in self.framework.settings(self.module)[1].items() if type(x) is int}
            raise EditError(
                f"At {visit.where}, the new {python_call(self.outline[0], (), sizes)} does not fit what it is given, "
                f"{given}. Make it for an input of that size.\n{error}"
            ) from error

    def call_of(self, visit: Visit, method: str) -> tuple[Args, Kwargs]:
        """Returns the arguments with which the new module's `method` is called at a visit."""
        args, kwargs = self.adapt(visit) if self.adapt else (visit.args, visit.kwargs)
        return args, fitted(getattr(self.module, method), visit, args, kwargs)


def _claim_for_its_model(node: Mox, draft: Draft) -> None:
    """Claims the module's weights, so that the new ones are not handed to an unedited model of another kind too."""
    family = module_frame(node).names[0].family
    edited = draft.once(
        Claim, lambda: {module_frame(each).names[0].instance for each in draft.matches if is_module(each)}
    )

    def may_read(reader: Expr) -> bool:
        names = [frame.names[0] for frame in span_of(reader).context.owner.modules()]
        return not names or names[-1].family == family or any(name.instance in edited for name in names)

    refusal = (
        "is also read by another model, {use}, which would get the new module's weights. Pass that model its weights "
        "as an argument of their own."
    )
    claim(node, params_of(node).values(), Claim(may_read, refusal), draft)


@dataclass
class _ModuleCopy:
    """A `Fresh` for a module that brings its weights. Its copies start equal, but draw other random numbers."""

    paths: list[KeyPath]
    module: Any
    framework: ObjectFramework
    stack: Stack
    number: int  # how many `Fresh` came before it; its random keys are folded with this

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        """Returns the copy, stacked like the layers around it, and on the mesh of the weights near it."""
        near = old if jax.tree.leaves(old := read(self.paths[0])) else read(self.paths[0][:-1])
        sharding = named_sharding(list(filter(is_array, jax.tree.leaves(near))))

        def placed(x: Any) -> Any:
            if not is_array(x):
                return x
            wanted = sharding and jax.NamedSharding(sharding.mesh, jax.P())
            if own := named_sharding(x):
                wanted = own.update(
                    spec=jax.P(*self.stack.insert(padded(own.spec, x.ndim), [None] * len(self.stack.axes)))
                )
            if key is None:
                shape = jax.eval_shape(self._stacked, x)
                return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=wanted)
            x = self._stacked(x).copy()  # or it could not be donated
            return jax.device_put(x, wanted) if wanted and named_sharding(x) != wanted else x

        return [self.framework.instantiate(self.module, placed, near, self.stack)]

    def _stacked(self, x: Any) -> Any:
        """Repeats an array for each layer of the stack. A random key is split instead."""
        is_key, sizes = jnp.issubdtype(x.dtype, jax.dtypes.prng_key) and not x.shape, self.stack.sizes
        x = jax.random.fold_in(x, self.number) if is_key and self.number else x
        if is_key and sizes:
            return jax.random.split(x, math.prod(sizes)).reshape(sizes)
        return self.stack.arrange(jnp.broadcast_to(x, (*sizes, *x.shape))) if sizes else x


class _InPlaceOfModule(Renew):
    """Sends every call of a module to the new one."""

    def __init__(self, new: NewModule, name: str | None) -> None:
        self.new, self.name, self.label = new, name, new.outline[0]

    def rebuild(self, host: Host) -> Host:
        method = self.new.method or host.method
        if not hasattr(type(self.new.module), method):
            raise EditError(
                f"The model calls `{method}` on {path_text(host.path) or 'its top module'}, and {self.label} has no "
                "such method. Give it one, or replace single calls with `call`."
            )
        return host.replaced(self.new.module, self.name, method)

    def run(self, visit: Visit) -> Any:
        args, kwargs = self.new.call_of(visit, visit.host.method)
        with self.new.taking(visit, (args, kwargs)):
            return visit.original(*args, **kwargs)


class _InPlaceOfEquation(ModuleInstead):
    """Calls the new module in an equation's place, as a child of the equation's owner."""

    def __init__(self, new: NewModule, name: str) -> None:
        self.new, self.name, self.label = new, name, new.outline[0]

    def run(self, visit: Visit) -> Any:
        method = self.new.method or "__call__"
        args, kwargs = self.new.call_of(visit, method)
        with self.new.taking(visit, (args, kwargs)):
            return getattr(visit.host.child(self.new.module, self.name), method)(*args, **kwargs)


def require_unshared(planned: dict[Expr, Action], draft: Draft) -> None:
    """Refuses to replace the holder of a module that is also called from elsewhere.

    A shared module that declares its weights does so under its first holder, and a new holder would lose them.
    """
    renewed = {(module_frame(n).model, n._setting.path): n for n, each in planned.items() if isinstance(each, Renew)}
    for node in draft.modules:
        model, path = module_frame(node).model, node._setting.path
        holder = next(filter(None, (renewed.get((model, path[:n])) for n in range(len(path)))), None)
        is_renewed_here = holder is not None and any(isinstance(planned.get(outer), Renew) for outer in node._ancestry)
        if holder and not is_renewed_here and model.framework.declares_weights and node.weights:
            raise EditError(
                f"{holder.xpath} holds the weights of {node.xpath}, which is also called from elsewhere, and "
                "they would be lost. Replace the other modules inside it, or use `wrap`."
            )


def drop_unused(planned: dict[Expr, Action], draft: Draft) -> None:
    """Drops the weights of the modules that functions replace, unless something else needs them."""
    gone = [n for n, action in planned.items() if isinstance(action, Instead) and isinstance(n, Mox) and n._held()]
    gone = [node for node in gone if not is_adapter(node)]  # its owner still reads it
    # Find what the rest of the model still reads and calls.
    inside = {below for node in gone for below in walk(node)}
    outside = [node for node in draft.nodes if node not in inside] if gone else []
    used = {symbol for node in outside for symbol in stored_operands(node)}
    called = {node._setting.path[:n] for node in outside for n in range(len(node._setting.path) + 1)}
    for node in gone:
        storage, weights = Storage.of(node, draft), [w for w in node._held() if w.collection != "rngs"]
        if node._setting.path not in called and storage.can_change() and not any(w.symbol in used for w in weights):
            given = (w for w in weights if not storage.is_made(w.collection))
            draft.add(
                dropped=[storage.place(w.collection, storage.own_path(w.path)) for w in given],
                actions={Anchor(module_frame(node).names[0].local): _NotSetUp()},
            )


class _NotSetUp(Rebuild, Mergeable):
    """Keeps a module whose weights are gone from being set up. Its replacement decides whether `merge` works."""
