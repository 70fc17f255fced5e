"""The action that adds adapters to a module's kernels, and the adapters themselves."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.contractions import Adapter, Roles
from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Held, Host, Kwargs, homes_below
from yax_nb._frameworks.placement import in_device_memory, named_sharding, padded, through_device
from yax_nb._jaxpr.walker import Splice
from yax_nb._kernels import adapters
from yax_nb._kernels.adapters import Layout
from yax_nb._kernels.converting import holder_in, notice_zero
from yax_nb._kernels.finding import Kernel, OnKernels, abstract, live_uses, takes_gradient
from yax_nb._kernels.matrices import unsharded
from yax_nb._kernels.uses import Use
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._trace.running.regions import Region, in_place_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import KeyPath


class LoRA(Adapter):
    """The type of an adapter's node: `alpha / rank * x A B`. A subclass says what else its kind of adapter does."""

    __call__ = staticmethod(adapters.update)
    is_linear = True  # so it can be added to a product's result, and no kernel is made for it

    @staticmethod
    def change(kernel: Any, arrays: Mapping[str, Any], layout: Layout, scale: float) -> Any:
        """What it adds to the kernel. All arrays are at least float32."""
        return scale * layout.product(arrays["a"], arrays["b"], kernel.ndim)

    @staticmethod
    def entries(layout: Layout, per_axis: Sequence[Any], for_rank: Any) -> dict[str, tuple[Any, ...]]:
        return layout.spread(per_axis, for_rank)

    @staticmethod
    def initial(kernel: Any, layout: Layout) -> dict[str, Any]:
        """The arrays beside `a` and `b`."""
        return {}


@dataclass(frozen=True, eq=False)
class KernelAdapter:
    """One kernel's adapter. As a `Fresh` it is boxed and sharded like the kernel."""

    kind: type[LoRA]
    kernel: Kernel
    layout: Layout
    name: str
    below: KeyPath | None  # the kernel's path in the adapted module, if that holds it
    place: KeyPath
    earlier: Sequence[Callable[[Any], Any]] = ()  # what other recipes do to the kernel before the adapter sees it
    is_frozen: bool = False  # by the model: all its products in the trace stop the gradient

    @property
    def paths(self) -> list[KeyPath]:
        return [self.place]

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        kernel, layout, rank = self.kernel, self.layout, len(self.kernel.shape)
        holder = abstract(kernel) if kernel.steps or kernel.is_computed else holder_in(read, kernel)
        dtype = jax.dtypes.canonicalize_dtype(paths.contents(holder).dtype)
        dtype = dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)  # bfloat16 would round small updates away
        shapes, sharding = self.kind.entries(layout, kernel.shape, layout.rank), named_sharding(holder)
        specs = self.kind.entries(layout, padded(sharding.spec if sharding else (), rank), None)
        arrays = {
            name: jax.ShapeDtypeStruct(
                shape,
                dtype,
                sharding=sharding and jax.NamedSharding(sharding.mesh, jax.P(*specs[name])),
            )
            for name, shape in shapes.items()
        }
        if key is not None:
            made = _initialiser(arrays["a"], arrays["b"], kernel.matrices.fans[0])(key)
            if others := {name: x.sharding for name, x in arrays.items() if name not in made}:
                value = kernel.value(lambda path: in_device_memory(paths.contents(read(path))))
                value = functools.reduce(lambda value, fn: fn(value), self.earlier, value)
                notice_zero(self.kind.__name__.lower(), kernel, value)
                initial = unsharded(lambda value: self.kind.initial(value, layout), value, others)
                made |= jax.block_until_ready(jax.device_put(initial(value), others))
            arrays = made
        names = self.kind.entries(layout, padded(kernel.framework.axis_names(holder) or (), rank), None)
        return [kernel.framework.adapter(arrays, names, holder_in(read, kernel) if kernel.is_computed else holder)]

    def change(self, kernel: Any, arrays: Mapping[str, Any], layout: Layout, scale: float) -> Any:
        return _change(self.kind, layout, scale, kernel, arrays)


def _change(kind: type[LoRA], layout: Layout, scale: float, kernel: Any, arrays: Mapping[str, Any]) -> Any:
    def change(kernel: Any, arrays: Mapping[str, Any]) -> Any:
        wide = jnp.promote_types(kernel.dtype, jnp.float32)
        return kind.change(kernel.astype(wide), {name: x.astype(wide) for name, x in arrays.items()}, layout, scale)

    return unsharded(change, (kernel, arrays), jax.typeof(kernel).sharding)(kernel, dict(arrays))


@functools.lru_cache(maxsize=64)
def _initialiser(a: Any, b: Any, fan_in: int) -> Callable[[Any], dict[str, Any]]:
    def initialise(key: Any) -> dict[str, Any]:
        return {
            "a": (jax.random.normal(key, a.shape) / math.sqrt(fan_in)).astype(a.dtype),
            "b": jnp.zeros(b.shape, b.dtype),
        }

    return jax.jit(initialise, out_shardings={"a": a.sharding, "b": b.sharding})


@functools.lru_cache(maxsize=64)
def _merger(kind: Any, layout: Layout, scale: float, iterations: Any, sharding: Any) -> Callable[..., Any]:
    def merged(kernel: Any, arrays: Any) -> Any:
        change = layout.stack.select(iterations, _change(kind, layout, scale, kernel, arrays), 0)
        return (kernel + change).astype(kernel.dtype)

    return jax.jit(merged, out_shardings=sharding)


class Adapted(Around, OnKernels):
    """It runs inside all other actions, so that what it adds is not rounded or quantised with the kernel."""

    rank, is_by_call, only_adds = -1, True, True

    def __init__(self, label: str, size: int, alpha: float) -> None:
        self.label, self.size, self.alpha = label, size, alpha
        self.adapters: list[KernelAdapter] = []

    @property
    def kernels(self) -> list[Kernel]:  # type: ignore[override]
        return [adapter.kernel for adapter in self.adapters]

    def concerns(self, below: KeyPath) -> bool:
        return any(adapter.below == below for adapter in self.adapters)

    def require_mergeable(self, kernel: Kernel) -> None:
        if kernel.is_computed:
            raise EditError(
                f"The model computes its kernel from the integers {kernel}, which cannot take up an adapter. Keep "
                "running the edited Mox."
            )
        if kernel.is_also_read and kernel.is_plain and self.adapters[0].kind.is_linear:
            raise EditError(
                f"The kernel {kernel} is also used without this adapter, outside its product, and merging would change "
                "that use too. Keep running the edited Mox."
            )

    def merged(self, read: Callable[[KeyPath], Any], iterations: tuple[int, ...] | None) -> dict[KeyPath, Any]:
        changes: dict[KeyPath, Any] = {}
        for adapter in self.adapters:
            holder, arrays = holder_in(read, adapter.kernel), paths.contents(read(adapter.place))
            if not self._is_whole(adapter, arrays):
                raise EditError(
                    f"These weights lack the adapter of {adapter.kernel}. Pass all that the edited Mox takes: what "
                    "`migrate` returned, or `join(adapters, rest)`."
                )
            kind: Any = adapter.kind
            merge = _merger(kind, adapter.layout, self.alpha / self.size, iterations, named_sharding(holder))
            merged = through_device(merge, paths.contents(holder), arrays)
            changes[adapter.kernel.place or ()] = paths.refilled(holder, merged)
            changes[adapter.place] = DROP
        return changes

    def _is_whole(self, adapter: KernelAdapter, arrays: Any) -> bool:
        names = adapter.kind.entries(adapter.layout, adapter.kernel.shape, None).keys()
        return isinstance(arrays, dict) and arrays.keys() == names and all(x is not None for x in arrays.values())

    def run(self, visit: Visit) -> Any:
        host = visit.host
        if host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        params = host.params()
        owns = {
            adapter: {held.path[-1]: held for held in params if held.path[:-1] == (*host.path, adapter.name)}
            for adapter in self.adapters
        }
        for adapter in (adapter for adapter, own in owns.items() if not self._is_whole(adapter, own)):
            raise EditError(
                f"The weights have no adapter at {visit.where}/{adapter.name}. Pass `migrate(edited, weights)`."
            )
        region = Region(visit.recorder.stack, visit.isolated())
        uses, values, only_read = live_uses(region, host)
        splices: dict[Expr, Splice] = {}
        is_used = False
        for adapter, own in owns.items():
            kernel = None if adapter.below is None else paths.contents(host.read(adapter.below))
            symbols = [s for s in uses if values[s] is kernel or (kernel is None and not uses[s][0].is_lookup)]
            symbols += [symbol for symbol in only_read if values[symbol] is kernel and not adapter.kernel.is_computed]
            if symbols[1:]:
                raise self._misfit(visit, adapter)
            for symbol in symbols:
                splices |= self._apply(visit, adapter, own, uses.get(symbol, []), values[symbol], region)
                is_used = True
        if not is_used:
            raise self._misfit(visit, self.adapters[0])
        return region.finish(splices)

    def _apply(
        self, visit: Visit, adapter: KernelAdapter, own: dict[Any, Held], uses: list[Use], kernel: Any, region: Region
    ) -> dict[Expr, Splice]:
        layout = adapter.layout.layer
        shape = uses[0].node.arguments[uses[0].side].value.shape if adapter.kernel.is_computed else kernel.shape
        shapes = {name: held.value.shape for name, held in own.items()}
        if len(shape) != len(adapter.kernel.matrices.shape) or shapes != adapter.kind.entries(layout, shape, self.size):
            raise self._misfit(visit, adapter)

        def added(base: Any, operand: Any, compute: Callable[..., Any]) -> Any:
            call = _AdapterHost(visit.host, adapter, compute, self.alpha, own)
            with visit.recorder.adding(adapter.name):
                return jax.lax.add(base, visit.recorder.module(call, (operand,), {}))

        def splice(use: Use, compute: Callable[..., Any]) -> Splice:
            return in_place_of(use.node, lambda _, original, xs: [added(original(*xs)[0], xs[1 - use.side], compute)])

        is_narrow = uses and adapter.kind.is_linear and not takes_gradient(region)
        narrow = [_narrow(use, layout) for use in uses] if is_narrow else [None]
        if uses and all(use.track.stops for use in uses) and adapter.is_frozen:
            _tell_frozen(adapter.kernel, trains=all(narrow))
        elif all(narrow):
            narrow = [_stopped(compute) if use.track.stops else compute for use, compute in zip(uses, narrow)]
        if all(narrow):
            return {use.node: splice(use, compute) for use, compute in zip(uses, narrow) if compute}
        if adapter.kernel.is_computed:
            raise self._misfit(visit, adapter)

        def whole(kernel: Any, arrays: Mapping[str, Any], scale: float) -> Any:
            return adapter.change(kernel, arrays, layout, scale).astype(kernel.dtype)

        region.swap(kernel, added(kernel, kernel, whole))
        return {}

    def _misfit(self, visit: Visit, adapter: KernelAdapter) -> EditError:
        return EditError(
            f"The adapter at {visit.where}/{adapter.name} does not fit the module's product in this call. "
            f"Trace this call, apply `{self.label}` after edits that change the module, and `migrate` again."
        )


def _stopped(compute: Any) -> Callable[..., Any]:
    return lambda x, arrays, scale: compute(x, jax.lax.stop_gradient(arrays), scale)


def _tell_frozen(kernel: Kernel, trains: bool) -> None:
    effect = "Its adapter gets one all the same" if trains else "Its adapter gets none either, and will not train"
    warn(
        f"The model stops the gradient of {kernel} in all its products. {effect}. To choose what trains, take that "
        "`stop_gradient` out of the model, and use `freeze` or `split`."
    )


def _narrow(use: Use, layout: Layout) -> Callable[..., Any] | None:
    """The adapter's share of a product's result, as a function of the other operand, if it can be had that way."""
    if use.is_lookup:
        table, is_rows = use.node.arguments[0].value, use.roles == layout.roles == Roles((), (0,), (1,))
        is_whole = use.track.is_plain and use.node.params["slice_sizes"] == (1, table.shape[-1])
        is_whole = is_whole and use.node.tag == "gather" and use.node.params["dimension_numbers"].collapsed_slice_dims
        if is_rows and is_whole and use.track.axes == ({0}, {1}) and not table.sharding.mesh.explicit_axes:
            return lambda indices, arrays, scale: adapters.looked_up(use.node, indices, arrays["a"], arrays["b"], scale)
    if (found := use.contraction) is None:
        return None
    batch, contracted, free = roles = adapters.stored_roles(found)
    if roles == layout.roles:
        return lambda x, arrays, scale: adapters.update(found, layout, x, arrays["a"], arrays["b"], scale)
    if Roles(batch, free, contracted) != layout.roles or use.node.tag != "dot_general":
        return None

    def transposed(x: Any, arrays: Mapping[str, Any], scale: float) -> Any:
        flipped, a, b = layout.transposed(arrays["a"], arrays["b"])
        return adapters.update(found, flipped, x, a, b, scale)

    return transposed


class _AdapterHost(Host):
    """Shows the adapter to the recorder as a submodule, in any framework."""

    module, method = None, "__call__"

    def __init__(
        self, owner: Host, adapter: KernelAdapter, compute: Callable[..., Any], alpha: float, own: Mapping[Any, Held]
    ) -> None:
        self.owner, self.adapter, self.compute, self.alpha, self.own = owner, adapter, compute, alpha, own
        self.module_ty, self.function, self.name = adapter.kind, adapter.kind.__call__, adapter.name
        self.model, self.path = owner.model, (*owner.path, adapter.name)
        self.homes = homes_below(owner.homes, (adapter.name,))

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        arrays = {name: held.value for name, held in self.own.items()}
        return self.compute(args[0], arrays, self.alpha / self.adapter.layout.rank)

    def fields(self) -> dict[str, Any]:
        return {"rank": self.adapter.layout.rank, "alpha": self.alpha}

    def all_variables(self) -> list[Held]:
        return list(self.own.values())

    own_variables = all_variables

    def with_fields(self, fields: Mapping[str, Any]) -> "_AdapterHost":
        if fields.keys() != {"alpha"}:
            raise self._fixed()
        return _AdapterHost(self.owner, self.adapter, self.compute, fields["alpha"], self.own)

    def with_params(self, fn: Callable[[Held], Any], then: Callable[[Any], Any]) -> Any:
        own = {name: held._replace(value=fn(held)) for name, held in self.own.items()}
        return then(_AdapterHost(self.owner, self.adapter, self.compute, self.alpha, own))

    def replaced(self, module: Any, name: str | None, method: str) -> Any:
        raise self._fixed()

    def child(self, module: Any, name: str) -> Any:
        raise self._fixed()

    def _fixed(self) -> EditError:
        return EditError("Of an adapter only `alpha` can be changed. Start from the Mox before `lora` instead.")
