"""Converts the weights themselves, a kernel at a time, where they are."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.placement import Stack, in_device_memory, named_sharding, padded, through_device
from yax_nb._frameworks.pytrees import is_array, is_tracer
from yax_nb._kernels.finding import Kernel, abstract
from yax_nb._kernels.forms import Form
from yax_nb._kernels.matrices import unsharded
from yax_nb._tree.symbols import KeyPath


def holder_in(read: Callable[[KeyPath], Any], kernel: Kernel) -> Any:
    holder = read(kernel.place or ())
    if holder is None:
        raise EditError(
            f"These weights lack {kernel}. Pass all of them: the model's own to `migrate`, and to `merge` what that "
            "returned, or `join(adapters, rest)`."
        )
    return holder


@dataclass
class Conversion:
    """A `Fresh` that stores a kernel in its form."""

    kernel: Kernel
    form: Form

    @property
    def paths(self) -> list[KeyPath]:
        return [self.kernel.place or ()]

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        form, stack, holder = self.form, self.kernel.stack, holder_in(read, self.kernel)
        array = paths.contents(holder)
        is_host = isinstance(array, np.ndarray)
        if not form.keeps_layout:
            self._notice(array)
        sharding = named_sharding(abstract(self.kernel) if is_host else array)
        sharding = sharding if not is_host or isinstance(sharding and sharding.mesh, jax.sharding.Mesh) else None
        if key is None:
            stored: Any = jax.ShapeDtypeStruct(array.shape, array.dtype) if form.keeps_layout else form.stacked(stack)
            if sharding:
                stored = jax.tree.map(lambda x, s: x.update(sharding=s), stored, form.shardings(sharding, stack))
        elif is_host:
            stored = _from_host(array, key, form, stack, sharding)
        else:
            stored = jax.block_until_ready(through_device(_storer(form, stack, sharding), array, key))
        if form.keeps_layout:
            return [paths.refilled(holder, stored)]
        names = padded(self.kernel.framework.axis_names(holder) or (), array.ndim)
        names = form.spread(names, stack, lambda entries, _: next(filter(None, entries), None))
        return [self.kernel.framework.bundle(stored, names, holder)]

    def _notice(self, array: Any) -> None:
        label, traced = self.form.codec.label, self.form.matrices.dtype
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
        if self.form.codec.product is not None:
            notice_zero(label, self.kernel, array)


def notice_zero(label: str, kernel: Kernel, array: Any) -> None:
    """A product of factors that are all zero has no gradient."""
    if isinstance(array, jax.Array | np.ndarray) and not is_tracer(array) and not in_device_memory(array).any():
        warn(f"{kernel} is all zeros, and after `{label}` may never get a gradient. Leave it out, or use `lora` there.")


def _from_host(array: np.ndarray, key: Any, form: Form, stack: Stack, sharding: Any) -> Any:
    """Only one layer is on the device as floats. So what keeps their layout goes back."""
    if not stack.axes:
        stored = _storer(form, stack, sharding)(jax.device_put(array, sharding), key)
        return np.asarray(stored) if form.keeps_layout else jax.block_until_ready(stored)
    inner = sharding and sharding.update(spec=jax.P(*stack.remove(padded(sharding.spec, array.ndim))))
    front = np.moveaxis(array, stack.axes, range(len(stack.axes)))
    indices = enumerate(np.ndindex(stack.sizes))
    layers = [_from_host(front[at], jax.random.fold_in(key, n), form, Stack(), inner) for n, at in indices]
    if form.keeps_layout:
        return np.moveaxis(np.stack(layers).reshape(front.shape), range(len(stack.axes)), stack.axes)

    def stacked(*parts: Any) -> Any:
        return stack.arrange(jnp.stack(parts).reshape(*stack.sizes, *parts[0].shape))

    stored = jax.tree.map(stacked, *layers)
    return jax.device_put(stored, form.shardings(sharding, stack)) if sharding else stored


@functools.lru_cache(maxsize=64)
def _storer(form: Form, stack: Stack, sharding: Any) -> Callable[[Any, Any], Any]:
    shardings = sharding and form.shardings(sharding, stack)

    def store(kernel: Any, key: Any) -> Any:
        return unsharded(functools.partial(form.store, stack=stack), kernel, shardings)(kernel, key)

    return jax.jit(store, out_shardings=shardings)


def restored(kernel: Kernel, form: Form, read: Callable[[KeyPath], Any]) -> Any:
    """Undoes a `Conversion`."""
    holder = holder_in(read, kernel)
    stored = paths.contents(holder)
    if form.stack_of(stored, [kernel.stack]) is None:
        raise EditError(f"{kernel} is not stored as this `{form.codec.label}` stores it. Pass what `migrate` returned.")
    placed, traced = named_sharding(stored), named_sharding(stored if is_array(stored) else abstract(kernel))
    spec = traced.spec if placed and traced and traced.mesh.axis_names == placed.mesh.axis_names else jax.P()
    restore = _restorer(form, kernel.stack, placed and placed.update(spec=spec))
    array = through_device(lambda stored: restore(form.as_stored(stored, str(kernel))), stored)
    return paths.refilled(holder if form.keeps_layout else abstract(kernel), array)


@functools.lru_cache(maxsize=64)
def _restorer(form: Form, stack: Stack, sharding: Any) -> Callable[[Any], Any]:
    spec = sharding.spec if sharding else ()
    return jax.jit(lambda stored: form.restore(stored, stack, spec), out_shardings=sharding)
