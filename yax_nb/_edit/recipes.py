"""Replacements that keep the weights as they are: configure, cast, remat, freeze, skip and patch."""

import difflib
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit import gates
from yax_nb._edit.draft import Draft, Recipe, Replacement, Substitution, require_module
from yax_nb._edit.modules import place_text
from yax_nb._errors import EditError
from yax_nb._trace import linen_state
from yax_nb._trace.frames import Action, Args, Held, Host, Inner, Kwargs, Visit
from yax_nb._trace.isolation import Isolated
from yax_nb._trace.pytrees import Outline, flatten, is_array, take_arrays
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import KeyPath, describe

_READ_WHEN_BUILT = (
    "features",
    "size",
    "heads",
    "embeddings",
    "use_bias",
    "use_scale",
    "param_dtype",
    "_init",
)
_HANDED_TO_PARTS = ("dtype", "precision")


class _Configure(Replacement):
    label = "configure"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def plan(self, node: Expr, draft: Draft) -> Action:
        known = require_module(node, self.label).params
        for name in self.fields.keys() - known.keys():
            near = difflib.get_close_matches(name, list(known), 1)
            fix = f"Did you mean `{near[0]}`?" if near else f"Its fields are: {', '.join(known) or 'none'}."
            raise EditError(f"{kind_of(node)} at {node.xpath} has no field `{name}`. {fix}")
        if node._place.frame.model.framework == "nnx" and node.weights:
            has_parts = any(
                n.tag == "module_call" and n.attrs["path"] != node.attrs["path"] for n in walk(node)
            )
            for name in self.fields:
                if name.endswith(_READ_WHEN_BUILT) or (has_parts and name in _HANDED_TO_PARTS):
                    raise EditError(
                        f"An NNX module reads `{name}` when it is built, so setting it at {node.xpath} would not "
                        f"reach its weights or submodules. Configure those, or put in a new {kind_of(node)}."
                    )
        frame = node._place.frame
        if "dtype" in self.fields and (frame.inherited or any(hit.action.descends for hit in frame.hits)):
            raise EditError(f"An earlier `cast` sets the dtype of {node.xpath}. Use `cast` here too.")
        draft.configured.add(frame.path[len(frame.model.prefix) :])
        return draft.once(self, lambda: _Configured(self.fields, draft.edit.resize))


class _Configured(Action):
    label, for_instance = "configure", True

    def __init__(self, fields: Mapping[str, Any], resize: bool) -> None:
        self.fields, self.drops_setup = fields, resize

    def rebuild(self, host: Host) -> Host:
        return host.with_fields(self.fields)


def configure(**fields: Any) -> Replacement:
    """As `dataclasses.replace`: the same module and weights with other fields, such as `dtype` or `rate`."""
    if not fields:
        raise EditError("`configure` needs the fields to change, as in `configure(rate=0.0)`.")
    return _Configure(fields)


def _is_float(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _map_floats(fn: Any, tree: Any) -> Any:
    floats, template = take_arrays(tree, _is_float)
    return template.fill(fn(floats)) if floats else tree


class _Cast(Replacement):
    label = "cast"

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def plan(self, node: Expr, draft: Draft) -> Action:
        frame = node._place.frame
        if frame is None and node.children:
            raise EditError(
                f"{node.xpath} was traced for its dtypes. Cast the module that holds it, or use "
                "`call(lambda x: fn(x.astype(dtype)).astype(x.dtype))`."
            )
        for weight in node.weights:
            dtype = weight.symbol.value.dtype
            if weight.collection == "cache" and jnp.issubdtype(dtype, jnp.floating) and dtype != self.dtype:
                raise EditError(
                    f"{node.xpath} writes to a {dtype} cache. Cast the cache's arrays to {self.dtype} and trace "
                    "again, or cast only the layers that hold no cache."
                )
        values = (frame.takes.values, frame.gives.values) if frame else ((), ())
        takes, gives = (
            tuple(v.dtype for v in side if v and jnp.issubdtype(v.dtype, jnp.floating)) for side in values
        )
        return draft.once((self, takes, gives), lambda: _Casting(self.dtype, takes, gives))


class _Casting(Action):
    label, descends = "cast", True

    def __init__(self, dtype: Any, takes: tuple[Any, ...], gives: tuple[Any, ...]) -> None:
        self.dtype, self.takes, self.gives = dtype, takes, gives

    def inherit(self, host: Host, inner: Inner) -> tuple[Host, Inner]:
        """A module with a `dtype` field knows what to keep precise. Any other gets its own params cast."""
        fields = host.fields()
        if "dtype" in fields:
            old = fields["dtype"]
            changes = old is None or (jnp.issubdtype(old, jnp.floating) and jnp.dtype(old) != self.dtype)
            return host.with_fields({"dtype": self.dtype}) if changes else host, inner

        def is_own(held: Held) -> bool:
            return held.path[:-1] == host.path and _is_float(held.value) and held.value.dtype != self.dtype

        def cast(held: Held) -> Any:
            return held.value.astype(self.dtype) if is_own(held) else held.value

        def run(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_params(cast, lambda twin: inner(twin, args, kwargs))

        return host, run if any(map(is_own, host.params())) else inner

    def run(self, visit: Visit) -> Any:
        def lower(value: Any) -> Any:
            return _map_floats(lambda floats: [jnp.asarray(x, self.dtype) for x in floats], value)

        host, inner, gives = visit.host, visit.inner, self._old_dtypes(visit)
        if visit.frame.kind == "module" and visit.entry.anchor.position is None:
            host, inner = self.inherit(host, inner)
            if "dtype" in visit.frame.fields:
                visit.frame.fields = {**visit.frame.fields, "dtype": host.fields()["dtype"]}
        out = inner(host, tuple(map(lower, visit.args)), {k: lower(v) for k, v in visit.kwargs.items()})
        # Results that this call has beyond the traced one's go the way of the last.
        return _map_floats(
            lambda xs: [x.astype(gives[min(i, len(gives) - 1)]) for i, x in enumerate(xs)], out
        )

    def _old_dtypes(self, visit: Visit) -> tuple[Any, ...]:
        given = take_arrays((visit.args, visit.kwargs), _is_float)[0]
        if self.gives and tuple(jax.typeof(x).dtype for x in given) == self.takes:
            return self.gives
        isolated = Isolated(visit.inner, visit.host, visit.args, visit.kwargs)
        rewind = linen_state.rng_checkpoint(visit.host and visit.host.module)
        shapes = jax.eval_shape(lambda: take_arrays(isolated.evaluate()[0], _is_float)[0])
        rewind()
        return tuple(shape.dtype for shape in shapes)


def cast(dtype: Any) -> Replacement:
    """Computes the node in `dtype`, its inner modules too, and casts its results back. Weights stay as stored."""
    try:
        is_float = dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise EditError(f"`cast` takes a floating dtype such as `jnp.bfloat16`, not {dtype!r}.")
    return _Cast(jnp.dtype(dtype))


class _Remat(Recipe):
    label = "remat"

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def run(self, visit: Visit) -> Any:
        isolated = Isolated(visit.inner, visit.host, visit.args, visit.kwargs)
        return isolated.finish(jax.checkpoint(lambda: isolated.run(), policy=self.policy)())


def remat(policy: Any = None) -> Replacement:
    """As `jax.checkpoint`: the backward pass computes the node again instead of keeping its activations."""
    if policy is not None and not callable(policy):
        raise EditError(f"`policy` is one of `jax.checkpoint_policies`, not {policy!r}.")
    return _Remat(policy)


class _Freeze(Replacement):
    label = "freeze"

    def plan(self, node: Expr, draft: Draft) -> Action:
        require_module(node, self.label)
        return draft.once(self, lambda: _Freezing(draft))


class _Freezing(Action):
    label = "freeze"

    def __init__(self, draft: Draft) -> None:
        # Other collections are results of the call, such as sown losses.
        weights, consts = draft.recording.mox.weights, draft.recording.consts
        self.collections = {w.collection for w in weights if w.argument is not None or w.symbol in consts}

    def run(self, visit: Visit) -> Any:
        depth, number = visit.entry.order
        layer = visit.recorder.open.layers[-depth]
        home = layer.home(visit.host, visit.frame.names[-depth])[1]
        later = [edit.added_paths for edit in layer.edits[number + 1 :] if isinstance(edit, Substitution)]

        def is_held(below: KeyPath) -> bool:
            path = (*home, *below)
            return not any(path[:length] in paths for paths in later for length in range(len(path)))

        def stopped(held: Held) -> Any:
            return (
                jax.lax.stop_gradient(held.value)
                if is_held(held.path[len(visit.host.path) :])
                else held.value
            )

        def frozen(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_params(stopped, lambda twin: visit.inner(twin, args, kwargs))

        def goes_on(statistic: tuple[str, KeyPath] | None) -> bool:
            return statistic is None or statistic[0] not in self.collections or not is_held(statistic[1])

        isolated = Isolated(frozen, visit.host, visit.args, visit.kwargs)
        out, changes = isolated.evaluate()
        kept = (
            {key: value for key, value in changed.items() if goes_on(store.statistic(key))}
            for store, changed in zip(isolated.stores, changes)
        )
        isolated.commit(list(kept))
        return out


def freeze() -> Replacement:
    """No gradient reaches the module's weights through it, and its statistics are not updated."""
    return _Freeze()


def _by_parameter(function: Any, args: Args, kwargs: Kwargs) -> dict[tuple[Any, int], Any]:
    """The leaves of a call in the order of the method's parameters, by parameter and index within it."""
    names = list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []
    given: dict[Any, Any] = dict(enumerate(args))
    given.update((names.index(name), kwargs[name]) for name in names if name in kwargs)
    given.update((name, value) for name, value in kwargs.items() if name not in names)
    return {(name, i): leaf for name, value in given.items() for i, leaf in enumerate(flatten(value)[0])}


class _Skip(Replacement):
    label = "skip"

    def plan(self, node: Expr, draft: Draft) -> Action:
        frame, function = node._place.frame, node._function if node.tag == "module_call" else None
        if frame:
            values = frame.takes.values
            slots = _by_parameter(function, *frame.takes.treedef.unflatten(range(len(values))))
            takes = {slot: values[index] for slot, index in slots.items() if values[index]}
            gives, treedef = frame.gives.values, frame.gives.treedef
        else:
            takes = {(index, 0): symbol.value for index, symbol in enumerate(node.arguments)}
            gives = [symbol.value for symbol in node.outputs]
            treedef = jax.tree.structure(0 if len(gives) == 1 else (0,) * len(gives))
        picks: list[Any] = []
        for value in gives:
            free = [slot for slot in takes if value and slot not in picks]
            fitting = [slot for slot in free if describe(takes[slot]) == describe(value)]
            if not fitting and not (free and draft.edit.resize):
                raise EditError(
                    f"{node.xpath} cannot be skipped: it takes {', '.join(map(describe, takes.values())) or 'no array'} "
                    f"and returns {', '.join(describe(v) if v else 'a static value' for v in gives)}. Use "
                    "`patch(0)` to ablate it, or `resize=True` to let the rest of the model follow."
                )
            picks.append((fitting or free)[0])
        return draft.once(
            (self, function, treedef, tuple(picks)), lambda: _Skipping(function, treedef, picks)
        )


class _Skipping(Action):
    label, replaces, takes_scalars = "skip", True, True

    def __init__(self, function: Any, treedef: Any, picks: list[Any]) -> None:
        self.function, self.treedef, self.picks = function, treedef, picks

    def run(self, visit: Visit) -> Any:
        leaves = _by_parameter(self.function, visit.args, visit.kwargs)
        if not all(is_array(leaves.get(slot)) for slot in self.picks):
            raise EditError(
                f"In this call {place_text(visit)} does not get the argument that `skip` returns. "
                "Trace this call with `make_mox`, and edit that Mox."
            )
        return self.treedef.unflatten(leaves[slot] for slot in self.picks)


def skip() -> Replacement:
    """Returns the node's input: for each result, the first argument of that shape and dtype."""
    return _Skip()


class _Patch(Replacement):
    label = "patch"

    def __init__(self, value: Any) -> None:
        self.value = value

    def plan(self, node: Expr, draft: Draft) -> Action:
        keys = list(self.value) if isinstance(self.value, Mapping) else []
        if not keys or not all(isinstance(key, str) and key.startswith(("/", "(")) for key in keys):
            return draft.once(self, lambda: _Patching(self.value, ()))
        if node.xpath not in self.value:
            raise EditError(
                f"The values given to `patch` have no entry for {node.xpath}. Capture that node too, "
                "or select only what was captured."
            )
        trips = tuple(outer.params["length"] for outer in node._ancestry if outer.tag == "scan")
        draft.edit.needs_root_pass |= bool(trips)
        draft.edit.needs_same_trips |= bool(trips)
        return _Patching(self.value[node.xpath], trips)


class _Patching(Action):
    label = "patch"

    def __init__(self, value: Any, trips: tuple[int, ...]) -> None:
        self.value, self.trips = value, trips

    def run(self, visit: Visit) -> Any:
        # The original tells the shapes of this call. Under `jit` nothing of it is left but its state updates.
        out = visit.original(*visit.args, **visit.kwargs)
        results, template = take_arrays(out)
        values = [
            leaf
            for leaf in flatten(self.value)[0]
            if is_array(leaf) or isinstance(leaf, int | float | complex)
        ]
        if isinstance(self.value, list) and len(results) == 1:
            values = [jnp.asarray(self.value)]
        try:
            pairs = zip(values * len(results) if len(values) == 1 else values, results, strict=True)
            return template.fill([self._fit(value, result, visit) for value, result in pairs])
        except (TypeError, ValueError) as error:
            raise EditError(
                f"At {place_text(visit)}, `patch` has {Outline.of(self.value)}, which does not broadcast to the "
                f"result {Outline.of(out)}. Pass a scalar, or values captured at this batch size."
            ) from error

    def _fit(self, value: Any, result: Any, visit: Visit) -> Any:
        value = jnp.asarray(value)
        if self.trips:
            if value.shape[: len(self.trips)] != self.trips:
                raise ValueError(f"expected leading axes {self.trips}")
            value = value.reshape(math.prod(self.trips), *value.shape[len(self.trips) :])[
                gates.iteration(visit)
            ]
        sharding = jax.typeof(result).sharding
        value = jnp.broadcast_to(value.astype(result.dtype), result.shape)
        return jax.sharding.reshard(value, sharding) if any(sharding.spec) else value


def patch(value: Any) -> Replacement:
    """Returns `value`, broadcast, so `patch(0)` ablates. Given the values of a `capture`, the node's entry."""
    if value is None or isinstance(value, str) or callable(value):
        raise EditError(
            f"`patch` takes a number, an array or the values of a `capture`, not {type(value).__name__}."
        )
    return _Patch(value)
