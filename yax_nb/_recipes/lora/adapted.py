"""The form of a kernel with an adapter: `W + alpha / rank * A B`, and the node that shows the adapter in the tree.

A product that `factors.share` knows gets the cheap term `(x A) B`, in `Adapted.product`. Any other use gets the whole
adapted kernel, from `Adapted.decode`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.weights.contractions import Adapter
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Held, Host, Kwargs, Model, homes_below
from yax_nb._frameworks.placement import Stack, in_device_memory, named_sharding, padded, through_device
from yax_nb._kernels.finding import Earlier, abstract
from yax_nb._kernels.stored import holder_in, notice_zero
from yax_nb._recipes.lora.factors import FactorLayout, share, update
from yax_nb._trace.forms.form import Form, FormOrder, Read
from yax_nb._trace.forms.lazy import KERNEL, BoundKernel, FormContext, Lazy, Product
from yax_nb._trace.forms.matrices import Matrices, unsharded
from yax_nb._tree.symbols import KeyPath, path_text

# Computes an adapter's node, from its operand, the adapter's arrays and `alpha / rank`.
Compute = Callable[[Any, Mapping[str, Any], float], Any]


class LoRA(Adapter):
    """The type of an adapter's node: `alpha / rank * x A B`. A subclass says what else its kind of adapter does."""

    __call__ = staticmethod(update)
    is_linear = True  # so it can be added to a product's result, and no kernel is made for it

    @staticmethod
    def change(kernel: jax.Array, arrays: Mapping[str, Any], layout: FactorLayout, scale: float) -> Any:
        """Returns what the adapter adds to the kernel. All arrays are at least float32."""
        return scale * layout.product(arrays["a"], arrays["b"], kernel.ndim)

    @staticmethod
    def entries(layout: FactorLayout, per_axis: Sequence[Any], for_rank: Any) -> dict[str, tuple[Any, ...]]:
        """Returns each array's share of the kernel's sizes or names, as `FactorLayout.spread` does."""
        return layout.spread(per_axis, for_rank)

    @staticmethod
    def initial(kernel: jax.Array, layout: FactorLayout) -> dict[str, Any]:
        """Returns the first values of the adapter's arrays other than `a` and `b`."""
        return {}


@dataclass(eq=False)
class Adapted(Form):
    """One kernel's adapter. As a `Fresh` it is boxed and sharded like the kernel."""

    order = FormOrder.ADAPTED
    kind: type[LoRA]
    rank: int
    alpha: float
    owner: KeyPath  # the path in the model of the module that holds it
    place: KeyPath  # among the arguments
    earlier: Sequence[Earlier]  # what other recipes do to the kernel before the adapter sees it
    name: str = "lora"  # its key in that module
    ignores_stops: bool = False  # it gets a gradient although the model stops that of the kernel

    @property
    def layout(self) -> FactorLayout:
        return FactorLayout(self.kernel.matrices.roles.ascending(), self.kernel.stack, self.rank)

    def home(self, path: KeyPath) -> KeyPath:
        return self.owner

    def lazy(self, found: BoundKernel, value: Any, read: Read) -> Lazy:
        """Reads the adapter's arrays, checks them against the kernel of this call, and returns both as a lazy value."""
        arrays, where = paths.contents(read((*found.home, self.name))), path_text((*found.home, self.name))
        if not self._is_whole(arrays):
            raise EditError(f"The weights have no adapter at {where}. Pass `migrate(edited, weights)`.")
        shape, rank = getattr(value, "shape", ()), len(self.kernel.matrices.shape)
        layout = replace(self.layout, stack=self.kernel.stack.in_array(shape, rank))
        shapes = {name: array.shape for name, array in arrays.items()}
        if len(shape) < rank or shapes != self.kind.entries(layout, shape, self.rank):
            raise EditError(
                f"The adapter at {where} does not fit the module's product in this call. Trace this call, apply "
                f"`{self.label}` after edits that change the module, and `migrate` again."
            )
        layer = Matrices(layout.stack.remove(shape), value.dtype, layout.roles)
        return Lazy.of(found, {KERNEL: value, **arrays}, layer, layout.stack)

    def decode(self, lazy: Lazy, parts: dict[str, Any], nodes: FormContext) -> Any:
        def change(kernel: jax.Array, arrays: Mapping[str, Any], scale: float) -> Any:
            layout = FactorLayout(lazy.layout.roles, Stack(), self.rank)
            return _change(self.kind, layout, scale, kernel, arrays).astype(kernel.dtype)

        return self._added(parts[KERNEL], change, parts[KERNEL], replace(lazy, parts=parts), nodes)

    def product(self, lazy: Lazy, product: Product, nodes: FormContext) -> Any:
        """Computes `x (W + A B)` as `x W + (x A) B`, with no array of the kernel's size. Returns None if it cannot."""
        layout = FactorLayout(lazy.layout.roles, Stack(), self.rank)
        compute = share(product.eqn, product.side, lazy.axes or (), layout) if self.kind.is_linear else None
        if compute is None or nodes.model(lazy) is None:
            return None
        return self._added(product.base(), compute, product.x, lazy, nodes)

    def _added(self, base: Any, compute: Compute, operand: Any, lazy: Lazy, nodes: FormContext) -> Any:
        """Adds the adapter's term. Outside the model's calls it can have no node."""
        arrays, model = {name: x for name, x in lazy.parts.items() if name != KERNEL}, nodes.model(lazy)
        with nodes.adding(lazy):
            if model is None:
                return jax.lax.add(base, compute(operand, arrays, self.alpha / self.rank))
            host = _AdapterHost(self, lazy.found, model, compute, self.alpha, arrays)
            return jax.lax.add(base, nodes.recorder.module(host, (operand,), {}))

    def _is_whole(self, arrays: Any) -> bool:
        """Whether these are all the arrays of this kind of adapter, and no others."""
        names = self.kind.entries(self.layout, self.kernel.shape, None).keys()
        return isinstance(arrays, dict) and arrays.keys() == names and all(x is not None for x in arrays.values())

    def merged(self, read: Read) -> dict[KeyPath, Any]:
        holder, arrays = holder_in(read, self.kernel), paths.contents(read(self.place))
        if not self._is_whole(arrays):
            raise EditError(
                f"These weights lack the adapter of {self.kernel}. Pass all that the edited Mox takes: what "
                "`migrate` returned, or `join(adapters, rest)`."
            )
        kind: Any = self.kind
        merge = _merger(kind, self.layout, self.alpha / self.rank, self.iterations, named_sharding(holder))
        merged = through_device(merge, paths.contents(holder), arrays)
        return {self.kernel.place or (): paths.refilled(holder, merged), self.place: DROP}

    @property
    def paths(self) -> list[KeyPath]:
        return [self.place]

    def make(self, read: Read, key: Any) -> list[Any]:
        """Returns the new adapter, as the one value for `paths`. Without a key it has only shapes."""
        kernel, layout, rank = self.kernel, self.layout, len(self.kernel.shape)
        is_stored = any(each.form.order is FormOrder.STORED for each in self.earlier)
        holder = abstract(kernel) if is_stored or kernel.is_computed else holder_in(read, kernel)
        dtype = jax.dtypes.canonicalize_dtype(paths.contents(holder).dtype)
        dtype = dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)  # bfloat16 would round small updates away
        shapes, sharding = self.kind.entries(layout, kernel.shape, layout.rank), named_sharding(holder)
        specs = self.kind.entries(layout, padded(sharding.spec if sharding else (), rank), None)
        arrays = {
            name: jax.ShapeDtypeStruct(
                shape,
                dtype,
                sharding=jax.NamedSharding(sharding.mesh, jax.P(*specs[name])) if sharding else None,
            )
            for name, shape in shapes.items()
        }
        if key is not None:
            made = _initialiser(arrays["a"], arrays["b"], kernel.matrices.fans[0])(key)
            # DoRA's magnitude starts from the values of the kernel.
            if others := {name: x.sharding for name, x in arrays.items() if name not in made}:
                value = self._kernel_so_far(read)
                notice_zero(self.kind.__name__.lower(), kernel, value)
                initial = unsharded(lambda value: self.kind.initial(value, layout), value, others)
                made |= jax.block_until_ready(jax.device_put(initial(value), others))
            arrays = made
        spread = functools.partial(self.kind.entries, layout, for_rank=None)
        return [kernel.framework.bundle(arrays, spread, holder, is_adapter=True)]

    def _kernel_so_far(self, read: Read) -> Any:
        """Returns the plain kernel, as the earlier recipes leave it."""
        stored = {"kernel": in_device_memory(paths.contents(read(self.kernel.place or ())))}
        for form, stack, below in self.earlier:
            at = ("kernel", *below)
            stored = paths.rewrite(stored, {at: form.plain(paths.read(stored, at), stack)})
        return stored["kernel"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # traced once for like kernels
def _change(kind: type[LoRA], layout: FactorLayout, scale: float, kernel: jax.Array, arrays: Mapping[str, Any]) -> Any:
    """Returns what an adapter adds to a kernel, computed in at least float32."""

    def change(kernel: jax.Array, arrays: Mapping[str, Any]) -> Any:
        wide = jnp.promote_types(kernel.dtype, jnp.float32)
        return kind.change(kernel.astype(wide), {name: x.astype(wide) for name, x in arrays.items()}, layout, scale)

    return unsharded(change, (kernel, arrays), jax.typeof(kernel).sharding)(kernel, dict(arrays))


@functools.lru_cache(maxsize=64)
def _initialiser(a: Any, b: Any, fan_in: int) -> Callable[[Any], dict[str, Any]]:
    """Returns a jitted function from a key to `a` and `b` of these types. Like kernels share its compilation."""

    def initialise(key: Any) -> dict[str, Any]:
        return {
            "a": (jax.random.normal(key, a.shape) / math.sqrt(fan_in)).astype(a.dtype),
            "b": jnp.zeros(b.shape, b.dtype),
        }

    return jax.jit(initialise, out_shardings={"a": a.sharding, "b": b.sharding})


@functools.lru_cache(maxsize=64)
def _merger(kind: Any, layout: FactorLayout, scale: float, iterations: Any, sharding: Any) -> Callable[..., Any]:
    """Returns a jitted function that adds an adapter to its kernel, in these iterations of a scan or in all."""

    def merged(kernel: jax.Array, arrays: Any) -> Any:
        change = layout.stack.select(iterations, _change(kind, layout, scale, kernel, arrays), 0)
        return (kernel + change).astype(kernel.dtype)

    return jax.jit(merged, out_shardings=sharding)


@dataclass
class _AdapterHost(Host):
    """Shows the adapter to the recorder as a submodule, in any framework."""

    adapter: Adapted
    found: BoundKernel
    model: Model
    compute: Compute
    alpha: float
    arrays: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.module, self.method, self.module_ty = None, "__call__", self.adapter.kind
        self.function, self.name = self.adapter.kind.__call__, self.adapter.name
        self.path, self.homes = (*self.found.home, self.name), homes_below(self.found.homes, (self.name,))

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        return self.compute(args[0], self.arrays, self.alpha / self.adapter.rank)

    def fields(self) -> dict[str, Any]:
        return {"rank": self.adapter.rank, "alpha": self.alpha}

    def all_variables(self) -> list[Held]:
        return [
            Held("params", (*self.path, name), array, self.found.names.get(name), homes_below(self.homes, (name,)))
            for name, array in self.arrays.items()
        ]

    own_variables = all_variables

    def with_fields(self, fields: Mapping[str, Any]) -> "_AdapterHost":
        if fields.keys() != {"alpha"}:
            raise self._fixed()
        return replace(self, alpha=fields["alpha"])

    def read(self, path: KeyPath) -> Any:
        return self.arrays[str(path[-1])]

    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[[Any], Any]) -> Any:
        return then(replace(self, arrays={**self.arrays, **{str(path[-1]): x for path, x in changes.items()}}))

    def replaced(self, module: Any, name: str | None, method: str) -> Any:
        raise self._fixed()

    def child(self, module: Any, name: str) -> Any:
        raise self._fixed()

    def _fixed(self) -> EditError:
        return EditError("Of an adapter only `alpha` can be changed. Start from the Mox before `lora` instead.")
