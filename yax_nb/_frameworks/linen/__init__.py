"""Flax Linen: an interceptor sees the calls, the weights are dicts, and calls declare them.

- `calls.py`: the interceptor and the `Host`. Start here
- `state.py`: twins of bound modules, their mutable variables, and stacked blocks
- `params.py`: a shortcut that makes tracing quicker
- `edited.py`: the module that `as_module` returns

This file joins them in the `Framework`, and adds how weights are boxed and sharded.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import flax
import flax.linen as nn
import jax
from flax.core import meta

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Framework, Host, Kwargs, Spread, Store, set_to
from yax_nb._frameworks.linen.calls import intercept, lifted_class
from yax_nb._frameworks.linen.edited import OF_ONE_APPLY, edited_module
from yax_nb._frameworks.linen.state import LinenStore, fields_of
from yax_nb._frameworks.placement import Stack, dividing_axes, named_sharding, padded
from yax_nb._frameworks.pytrees import flatten, is_array, take_arrays
from yax_nb._frameworks.statics import Detached

_is_intercepting: ContextVar[bool] = ContextVar("yax_intercepting", default=False)


class _Linen(Framework):
    """The adapter. `interface.py` says what each method is for."""

    namespace = "flax.linen"
    name, library, bridge = "Linen", flax, "nnx.bridge.ToLinen(cls, args=...)"
    declares_weights, box_types = True, (meta.AxisMetadata,)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def as_function(self, module: Any, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any] | None:
        # A bound module has its weights already, and Flax's own methods, such as `apply`, are functions as they are.
        if module.scope is not None or (method != "__call__" and hasattr(nn.Module, method)):
            return None
        arrays, call = take_arrays((args, {key: kwargs[key] for key in kwargs if key not in OF_ONE_APPLY}))

        def init(*arrays: Any) -> Any:
            args, kwargs = call.fill(arrays)
            return module.init(jax.random.key(0), *args, **{"method": method, **kwargs})

        apply = module.apply if method == "__call__" else functools.partial(module.apply, method=method)
        return apply, jax.eval_shape(init, *map(jax.typeof, arrays))

    def as_module(self, fn: Any, kwargs: Kwargs, edited: Callable[..., Any], migrate: Callable[..., Any]) -> Any:
        return edited_module(fn, kwargs, edited, migrate)

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        if _is_intercepting.get():  # this trace runs within another
            return run(args, kwargs)
        with set_to(_is_intercepting, True), nn.intercept_methods(functools.partial(intercept, self)):
            return run(args, kwargs)

    def explain_edit(self, error: Exception) -> str | None:
        if isinstance(error, flax.errors.ScopeParamNotFoundError):
            return (
                f"The edited model needs a weight that it does not have: {error}\nA function in `call` or `wrap` "
                "cannot make weights, so pass a module as the replacement. For `configure`, pass `resize=True`."
            )
        if isinstance(error, flax.errors.FlaxError):
            return (
                f"Flax cannot run the edited model: {error} If the edit changes the shape of a weight, pass "
                "`resize=True`, and edit what is tied to it too."
            )
        if missing := re.match(r'Parameter "(\w+)" must be passed to the constructor', str(error)):
            return f"The model's call does not pass `{missing[1]}`. Add `{missing[1]}=...` to the new module."
        return None

    def detach(self, value: Any, detach: Callable[[Any], Any]) -> Any:
        if isinstance(value, nn.Module):
            return _Blueprint(type(value), {name: detach(item) for name, item in fields_of(value).items()})
        return Detached(type(value).__name__) if isinstance(value, nn.Variable) else value

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store:
        return LinenStore(host.module if host else None, flatten((args, kwargs))[0])

    def adopt(self, module: Any) -> tuple[Any, str | None]:
        if module.scope is not None:
            raise EditError(
                "A bound module would lose its weights here. Pass the unbound one, and put its variables "
                "into what `migrate` returns."
            )
        return module, module.name

    def revive(self, module_ty: type, fields: Mapping[str, Any]) -> Any:
        return _revived(_Blueprint(module_ty, dict(fields)), {})

    def settings(self, module: Any) -> tuple[type, dict[str, Any]]:
        defaults = {each.name: each.default for each in dataclasses.fields(module)}
        fields = {**fields_of(module), "name": module.name}
        return lifted_class(type(module)), {name: x for name, x in fields.items() if x is not defaults[name]}

    def can_assemble(self, cls: type) -> bool:
        return issubclass(cls, nn.Module | nn.FrozenDict)

    def parts(self, value: Any) -> dict[str, Any]:
        return self.settings(self.adopt(value)[0])[1] if self.is_module(value) else {"items": value.unfreeze()}

    def assemble(self, cls: Any, parts: dict[str, Any]) -> Any:
        return cls(**parts, parent=None) if issubclass(cls, nn.Module) else cls(parts["items"])

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        return value.items() if isinstance(value, Mapping) else None

    def with_axis(self, holder: Any, axis: int) -> Any:
        return meta.add_axis(holder, axis, {meta.PARTITION_NAME: None})

    def one_layer(self, parts: list[Any], take: Callable[[Any], Any], axis: int) -> list[Any]:
        return meta.remove_axis(jax.tree.map(take, parts), axis, {meta.PARTITION_NAME: None})

    def bundle(self, arrays: Mapping[str, Any], spread: Spread, kernel: Any, is_adapter: bool = False) -> Any:
        if isinstance(kernel, nn.Partitioned):
            names = spread(padded(kernel.names, kernel.value.ndim))
            return {name: kernel.replace(value=array, names=names[name]) for name, array in arrays.items()}
        return dict(arrays)

    def stored(self, value: Any, old: Any, is_new: bool, near: Any, stack: Stack) -> Any:
        if isinstance(value, nn.Partitioned) and is_array(old) and not is_new:
            value = value.value  # the user has unboxed the weights
        elif isinstance(value, nn.Partitioned):
            outer = [near.names[axis] if isinstance(near, nn.Partitioned) else None for axis in stack.axes]
            value = value.replace(names=stack.insert(value.names, outer))

        def stacked(x: Any) -> Any:
            shape, beside = stack.insert(x.shape, stack.sizes), named_sharding(near)
            sharding = _sharding_for(value, shape, old, is_new, beside.mesh) if beside else None
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        return jax.tree.map(stacked, value)


@dataclass(frozen=True)
class _Blueprint:
    """What a trace keeps of a module that another holds as a field. The bound module itself would hold tracers."""

    module_ty: type
    fields: dict[str, Any]

    def __repr__(self) -> str:
        return self.module_ty.__name__


def _revived(value: Any, made: dict[int, Any]) -> Any:
    """Builds the modules of the blueprints in `value`. `made` has them by id, so that a shared one stays shared."""
    if isinstance(value, _Blueprint):
        if id(value) not in made:
            fields = {name: _revived(item, made) for name, item in value.fields.items()}
            made[id(value)] = value.module_ty(**fields, parent=None)
        return made[id(value)]
    if isinstance(value, Detached | jax.ShapeDtypeStruct) or hasattr(value, "_yax_detached"):
        raise EditError(
            f"A field of the replacement ({value}) was a value of its own trace. "
            "Pass the module itself as the replacement."
        )
    if type(value) is tuple:
        return tuple(_revived(item, made) for item in value)
    if type(value) is dict:
        return {key: _revived(item, made) for key, item in value.items()}
    return value


def _sharding_for(value: Any, shape: tuple[int, ...], old: Any, is_new: bool, mesh: Any) -> jax.NamedSharding:
    """Returns the sharding of a new variable: that of the one it replaces, unless its box says otherwise."""
    spec: Any = ()
    before = named_sharding(old)
    names = value.names if isinstance(value, nn.Partitioned) else None
    if before and jax.tree.leaves(old)[0].ndim == len(shape) and names in (None, getattr(old, "names", None)):
        # Other code may not type-check with the explicit axes that the old module was written for.
        mesh, spec = before.mesh, before.spec
        usable = mesh.auto_axes if is_new and names is None else mesh.axis_names
    else:
        usable = mesh.axis_names
        if isinstance(value, nn.LogicallyPartitioned):
            spec = nn.logical_to_mesh_axes(names, value.rules)
        elif names is not None:
            spec = names

    return jax.NamedSharding(mesh, jax.P(*(dividing_axes([at], size, mesh, usable) for at, size in zip(spec, shape))))


FRAMEWORK = _Linen()
