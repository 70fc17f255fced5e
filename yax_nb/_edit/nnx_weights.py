"""The weights of NNX models, which are the model objects themselves."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from yax_nb._edit import trees
from yax_nb._edit.placement import named_sharding, padded
from yax_nb._edit.storage import Stack
from yax_nb._errors import EditError
from yax_nb._trace import nnx_graph
from yax_nb._trace.hosts import Model
from yax_nb._trace.nnx import ADDED
from yax_nb._trace.nnx_attached import Attachment, attach, carried_edits
from yax_nb._trace.pytrees import flatten, is_array, is_stateful, plain_keys
from yax_nb._trace.recording import Recording
from yax_nb._tree.nodes import Expr, kept_on_node
from yax_nb._tree.symbols import KeyPath, path_text


class LoRA(nnx.Module):
    """Holds an adapter beside the kernel that it adapts."""

    def __init__(self, a: Any, b: Any) -> None:
        self.a, self.b = a, b


def adapter(arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> LoRA:
    variables = {name: nnx.LoRAParam(array) for name, array in arrays.items()}
    for name, variable in variables.items() if (key := _names_key(kernel)) else ():
        variable.set_metadata(**{str(key): names[name]})
    return LoRA(**variables)


def _names_key(variable: Any) -> str | None:
    return next((key for key in ("out_sharding", "sharding_names") if variable.get_metadata().get(key)), None)


def axis_names(variable: Any) -> Any:
    return variable.get_metadata().get(_names_key(variable))


@dataclasses.dataclass
class ModuleCopy:
    """A `Fresh` for a module that the user has built. Its copies start equal, but draw other random numbers."""

    paths: list[KeyPath]
    module: Any
    stack: Stack
    number: int

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        graphdef, state = nnx.split(self.module, graph=True)
        near = old if jax.tree.leaves(old := read(self.paths[0])) else read(self.paths[0][:-1])
        sharding = named_sharding(near)

        def placed(x: Any) -> Any:
            if not is_array(x):
                return x
            wanted = sharding and jax.NamedSharding(sharding.mesh, jax.P())
            if own := named_sharding(x):
                wanted = own.update(spec=jax.P(*self.stack.insert(padded(own.spec, x.ndim), self._unnamed)))
            if key is None:
                shape = jax.eval_shape(self._stacked, x)
                return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=wanted)
            x = self._stacked(x).copy()  # or it could not be donated
            return jax.device_put(x, wanted) if wanted and named_sharding(x) != wanted else x

        module = nnx.merge(graphdef, jax.tree.map(placed, state), copy=True)
        vars(module)[ADDED] = True
        if self.stack.axes:
            self._name_stack_axes(module, near)
        return [module]

    @property
    def _unnamed(self) -> list[None]:
        return [None] * len(self.stack.axes)

    def _name_stack_axes(self, module: Any, near: Any) -> None:
        """As `transform_metadata` would have, with the names that the old weights have there."""
        named = filter(None, (axis_names(param) for _, param in nnx_graph.nodes(near, nnx.Param)))
        names = padded(next(named, ()), max(self.stack.axes) + 1)
        for _, variable in nnx_graph.nodes(module, nnx.Variable):
            if key := _names_key(variable):
                stacked = self.stack.insert(axis_names(variable), [names[axis] for axis in self.stack.axes])
                variable.set_metadata(**{key: stacked})

    def _stacked(self, x: Any) -> Any:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key) and not x.shape
        if is_key and self.number:
            x = jax.random.fold_in(x, self.number)
        if not self.stack.axes:
            return x
        sizes = self.stack.sizes
        if is_key:
            return jax.random.split(x, math.prod(sizes)).reshape(sizes)
        return jnp.moveaxis(jnp.broadcast_to(x, (*sizes, *x.shape)), range(len(sizes)), self.stack.places(x.ndim))


def edited_places(recording: Recording) -> list[KeyPath]:
    """A path for each place where a model is edited, to tell apart two models of one structure."""
    frames = (frame for frame in recording.frames.values() if frame.hits)
    owners = ((next(filter(lambda f: f.model, frame.lineage()), None), frame) for frame in frames)
    return [
        (*owner.model.location, *frame.path, *(id(hit.action) for hit in frame.hits))
        for owner, frame in owners
        if owner and owner.model and owner.model.location
    ]


def carry_edits(weights: Any, prefix: KeyPath, recording: Recording) -> Any:
    """Makes the models in `weights`, which are our copies, compute what the recording does."""
    frames = [frame for frame in recording.frames.values() if frame.model and frame.model.location]
    for model in {frame.model for frame in frames}:
        assert model is not None and model.location is not None
        if model.location[: len(prefix)] == prefix:
            path = model.location[len(prefix) :]
            root = trees.read(weights, path)
            if not is_stateful(root):
                raise EditError(
                    "`migrate` takes the NNX model itself, not its state. Pass `nnx.merge(graphdef, state)`."
                )
            if path:
                root = nnx_graph.clone(root)
                weights = trees.rewrite(weights, {path: root})
            recording.require_known(carried_edits(root))
            if recording.program.edits:
                known = _attachments(recording.mox)
                if model not in known:
                    known[model] = _attachment([frame for frame in frames if frame.model is model], recording)
                attach(root, known[model], ((), model.title))
    return weights


@kept_on_node
def _attachments(_: Expr) -> dict[Model, Attachment]:
    """One for all results of `migrate`, which so have one pytree structure."""
    return {}


def _attachment(frames: list[Any], recording: Recording) -> Attachment:
    program, entry = recording.program, None
    if any(getattr(edit, "by_call", False) or edit.extra_inputs for edit in program.edits):
        entry = getattr(program.fn, "method", None)
        if entry is None:
            raise EditError(
                "These edits single out some calls of a module, or take extra inputs, and that holds only within "
                "the traced function. To get a model that carries them, trace the model: `make_mox(model)(x)`."
            )
    return Attachment(recording, frames, entry)


def refuse_optimizers(arguments: Any) -> None:
    if any(isinstance(leaf, nnx.Optimizer) for leaf in flatten(list(arguments.values()))[0]):
        raise EditError(
            "The edit changes the model's weights, and the traced call has an `nnx.Optimizer` made for the old "
            "ones. Edit a trace of the model alone, and build the optimiser on what `migrate` returns."
        )


class Rest(NamedTuple):
    """What `split` leaves of a model."""

    graphdef: Any
    state: Any


def mask(model: Any, picked: set[KeyPath]) -> Any:
    """In a pytree a shared variable stands under each of its paths."""

    def is_variable(value: Any) -> bool:
        return isinstance(value, nnx.Variable)

    def flagged(keys: Any, value: Any) -> Any:
        return jax.tree.map(lambda _: id(value) in chosen or plain_keys(keys) in picked, value)

    found = jax.tree.leaves_with_path(model, is_variable)
    chosen = {id(value) for keys, value in found if is_variable(value) and plain_keys(keys) in picked}
    return jax.tree.map_with_path(flagged, model, is_leaf=is_variable)


def split(model: Any, picked: set[KeyPath]) -> tuple[Any, Rest]:
    graphdef, *states = nnx.split(nnx_graph.clone(model), lambda path, _: path in picked, ..., graph=True)
    return states[0], Rest(graphdef, states[1])


def join(picked: Any, rest: Any) -> Any:
    graphdef, state = nnx.split(rest, graph=True) if is_stateful(rest) else rest
    if is_stateful(rest):
        flat: Any = nnx.to_flat_state(picked)
        for path, _ in flat:
            if trees.read(rest, path) is None:
                raise EditError(f"The model has no {path_text(path)}. Join into `migrate(edited, model)`.")
    return nnx.merge(graphdef, nnx.merge_state(state, picked), copy=True)
