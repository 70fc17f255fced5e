"""The form of a kernel that is stored in another way: `migrate` encodes it, and `merge` and the interpreter decode it.

The weights themselves are converted a kernel at a time, on the devices where they are.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.placement import Stack, in_device_memory, named_sharding, padded, through_device
from yax_nb._frameworks.pytrees import is_array, is_tracer
from yax_nb._kernels.encoding import Encoding, encoding_of
from yax_nb._kernels.finding import abstract
from yax_nb._kernels.products import for_few_rows, through_product
from yax_nb._trace.forms.form import Form, FormOrder, Kernel, Read
from yax_nb._trace.forms.interpreter import type_of
from yax_nb._trace.forms.lazy import KERNEL, BoundKernel, FormContext, Lazy, Product
from yax_nb._trace.forms.matrices import unsharded
from yax_nb._tree.symbols import KeyPath, path_text


def holder_in(read: Read, kernel: Kernel) -> Any:
    """Returns the kernel's box, variable or array from the user's weights, and refuses weights that lack it."""
    holder = read(kernel.place or ())
    if holder is None:
        raise EditError(
            f"These weights lack {kernel}. Pass all of them: the model's own to `migrate`, and to `merge` what that "
            "returned, or `join(adapters, rest)`."
        )
    return holder


@dataclass(eq=False)
class Stored(Form):
    """The form that `quantize` and its kin give a kernel.

    The interpreter calls `lazy`, `decode` and `product`, and `merge` calls `merged`. It is also a `Fresh`, whose
    `make` encodes the kernel for `migrate`.
    """

    order = FormOrder.STORED
    encoding: Encoding

    @property
    def has_other_layout(self) -> bool:
        return not self.encoding.keeps_layout

    def lazy(self, found: BoundKernel, value: Any, read: Read) -> Lazy:
        kernel, where = self.kernel, path_text(found.path)
        if (stack := self.encoding.stack_of(value, kernel.stack)) is None:
            raise EditError(
                f"{where} does not have the arrays and shapes that this `{self.label}` stores. Pass weights that "
                "were migrated for this very edit, and make edits that reshape or map a kernel before it."
                if isinstance(value, dict) or not self.has_other_layout
                else f"{where} is not stored as `{self.label}` stores it. Pass `migrate(edited, weights)`."
            )
        parts = self.encoding.as_stored(value, where) if self.has_other_layout else {KERNEL: value}
        layer = kernel.matrices if self.has_other_layout else replace(kernel.matrices, dtype=value.dtype)
        spec = padded(sharding.spec if (sharding := named_sharding(kernel.like)) else (), len(kernel.shape))
        of_stack = [None] * len(stack.axes) + [spec[axis] for axis in kernel.stack.axes]
        spec = stack.insert(kernel.stack.remove(spec), of_stack[len(kernel.stack.axes) :])
        return Lazy.of(found, parts, layer, stack, spec)

    def _encoding(self, lazy: Lazy) -> Encoding:
        """Returns the encoding for the layout that the kernel has at this point of the trace."""
        return encoding_of(self.recipe, replace(lazy.layout, dtype=self.kernel.matrices.dtype))

    def type_of(self, lazy: Lazy) -> Any:
        return _decoded_type(self._encoding(lazy), lazy.spec, tuple((at, type_of(x)) for at, x in lazy.parts.items()))

    def decode(self, lazy: Lazy, parts: dict[str, Any], nodes: FormContext) -> Any:
        restore = functools.partial(self._encoding(lazy).restore, stack=Stack(), spec=lazy.spec)
        return nodes.function(lazy, restore, parts.get(KERNEL, parts), function=self.encoding.codec.source)

    def product(self, lazy: Lazy, product: Product, nodes: FormContext) -> Any:
        if compute := through_product(product.eqn, product.side, lazy.axes or (), self._encoding(lazy)):
            stored = lazy.parts.get(KERNEL, lazy.parts)
            return nodes.function(lazy, compute, product.x, stored, function=self.encoding.codec.source)
        return None

    def product_for_gpu(self, lazy: Lazy, eqn: core.JaxprEqn, side: int) -> Callable[[Any, Any], Any] | None:
        return for_few_rows(eqn, side, lazy.axes or (), self._encoding(lazy))

    def plain(self, stored: Any, stack: Stack) -> Any:
        return self.encoding.restore(stored, stack)

    def merged(self, read: Read) -> dict[KeyPath, Any]:
        kernel, encoding, holder = self.kernel, self.encoding, holder_in(read, self.kernel)
        stored = paths.contents(holder)
        if encoding.stack_of(stored, kernel.stack) != kernel.stack:
            raise EditError(f"{kernel} is not stored as this `{self.label}` stores it. Pass what `migrate` returned.")
        placed, traced = named_sharding(stored), named_sharding(stored if is_array(stored) else abstract(kernel))
        spec = traced.spec if placed and traced and traced.mesh.axis_names == placed.mesh.axis_names else jax.P()
        restore = _restorer(encoding, kernel.stack, placed and placed.update(spec=spec))
        array = through_device(lambda stored: restore(encoding.as_stored(stored, str(kernel))), stored)
        return {kernel.place or (): paths.refilled(holder if encoding.keeps_layout else abstract(kernel), array)}

    @property
    def paths(self) -> list[KeyPath]:
        return [self.kernel.place or ()]

    def make(self, read: Read, key: Any) -> list[Any]:
        """Returns what stands in the kernel's place once it is encoded. With `key=None` that is abstract."""
        encoding, stack, holder = self.encoding, self.kernel.stack, holder_in(read, self.kernel)
        array = paths.contents(holder)
        is_host = isinstance(array, np.ndarray)
        if not encoding.keeps_layout:
            self._notice(array)
        # An array on the host has no sharding, so it gets the traced one, if that is on real devices.
        sharding = named_sharding(abstract(self.kernel) if is_host else array)
        sharding = sharding if not is_host or isinstance(sharding and sharding.mesh, jax.sharding.Mesh) else None
        if key is None:
            stored: Any = (
                jax.ShapeDtypeStruct(array.shape, array.dtype) if encoding.keeps_layout else encoding.stacked(stack)
            )
            if sharding:
                stored = jax.tree.map(lambda x, s: x.update(sharding=s), stored, encoding.shardings(sharding, stack))
        elif is_host:
            stored = _from_host(array, key, encoding, stack, sharding)
        else:
            stored = jax.block_until_ready(through_device(_storer(encoding, stack, sharding), array, key))
        if encoding.keeps_layout:
            return [paths.refilled(holder, stored)]
        spread = functools.partial(encoding.spread, stack=stack, merge=lambda names, _: next(filter(None, names), None))
        return [self.kernel.framework.bundle(stored, spread, holder)]

    def _notice(self, array: Any) -> None:
        """Refuses or warns of a kernel whose dtype is not the traced one, and warns of one that is all zeros."""
        label, traced = self.encoding.codec.label, self.encoding.matrices.dtype
        given = jax.dtypes.canonicalize_dtype(array.dtype)
        if given != traced and given.itemsize >= traced.itemsize:
            raise EditError(
                f"{self.kernel} is {given}, but was traced as {traced}, to which `{label}` would round it, also in "
                f"`merge`. Cast the weights to {traced}, or take the edit to a trace of them: "
                "`replay(edited, make_mox(fn)(weights, x))`."
            )
        if given != traced:
            warn(
                f"These kernels are {given}, but `{label}` restores them as {traced}, as they were traced, also in "
                f"`merge`. To keep {given}, trace with such weights."
            )
        if self.encoding.codec.product is not None:
            notice_zero(label, self.kernel, array)


def notice_zero(label: str, kernel: Kernel, array: Any) -> None:
    """Warns of a kernel that is all zeros, since a product of such factors has no gradient."""
    if isinstance(array, jax.Array | np.ndarray) and not is_tracer(array) and not in_device_memory(array).any():
        warn(f"{kernel} is all zeros, and after `{label}` may never get a gradient. Leave it out, or use `lora` there.")


def _from_host(
    array: np.ndarray, key: jax.Array, encoding: Encoding, stack: Stack, sharding: jax.NamedSharding | None
) -> Any:
    """Encodes a NumPy kernel a layer at a time, so that only one layer is on the device as floats.

    A result that keeps the kernel's layout is as large as the kernel, and so goes back to the host.
    """
    if not stack.axes:
        stored = _storer(encoding, stack, sharding)(jax.device_put(array, sharding), key)
        return np.asarray(stored) if encoding.keeps_layout else jax.block_until_ready(stored)
    inner = sharding and sharding.update(spec=jax.P(*stack.remove(padded(sharding.spec, array.ndim))))
    front = np.moveaxis(array, stack.axes, range(len(stack.axes)))
    indices = enumerate(np.ndindex(stack.sizes))
    layers = [_from_host(front[at], jax.random.fold_in(key, n), encoding, Stack(), inner) for n, at in indices]
    if encoding.keeps_layout:
        return np.moveaxis(np.stack(layers).reshape(front.shape), range(len(stack.axes)), stack.axes)

    def stacked(*parts: Any) -> Any:
        return stack.arrange(jnp.stack(parts).reshape(*stack.sizes, *parts[0].shape))

    stored = jax.tree.map(stacked, *layers)
    return jax.device_put(stored, encoding.shardings(sharding, stack)) if sharding else stored


@functools.lru_cache(maxsize=64)
def _storer(encoding: Encoding, stack: Stack, sharding: jax.NamedSharding | None) -> Callable[[Any, Any], Any]:
    """Returns the jitted encoder, which like kernels share."""
    shardings = sharding and encoding.shardings(sharding, stack)

    def store(kernel: Any, key: Any) -> Any:
        return unsharded(functools.partial(encoding.store, stack=stack), kernel, shardings)(kernel, key)

    return jax.jit(store, out_shardings=shardings)


@functools.lru_cache(maxsize=256)
def _decoded_type(encoding: Encoding, spec: tuple[Any, ...], parts: tuple[tuple[str, Any], ...]) -> Any:
    return jax.eval_shape(lambda stored: encoding.restore(stored, Stack(), spec), dict(parts))


@functools.lru_cache(maxsize=64)
def _restorer(encoding: Encoding, stack: Stack, sharding: Any) -> Callable[[Any], Any]:
    """Returns the jitted decoder, which like kernels share."""
    spec = sharding.spec if sharding else ()
    return jax.jit(lambda stored: encoding.restore(stored, stack, spec), out_shardings=sharding)
