"""How a recipe stores a kernel of one layout: its arrays, their sharding, and the way there and back.

A `Codec` knows only matrices of the shape `(fan_in, fan_out)`. A real kernel may have several input and output axes,
batch axes (experts), and stack axes (the layers of a scan). `Encoding` flattens and maps over those.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from yax_nb._errors import EditError
from yax_nb._frameworks.placement import Stack, dividing_axes, padded
from yax_nb._frameworks.pytrees import is_array
from yax_nb._trace.forms.matrices import Matrices, each_layer, unsharded
from yax_nb._tree.symbols import describe


class Codec:
    """What a recipe does with one matrix.

    Error messages say `store` and `restore` for `encode` and `decode`, since `reparametrize` has those names.
    """

    label: str
    product: Any = None  # or a method `product(x, stored)`, which gives `x @ matrix` without decoding

    @property
    def source(self) -> Callable[..., Any]:
        """The function that `yax.source` shows for its nodes."""
        return type(self).decode

    @property
    def has_channel_scales(self) -> bool:
        """Whether the matrix is `q * scale`, with an integer for each element and a scale for each output.

        The stored arrays must have those two names. A GPU then multiplies a few rows without decoding the matrix.
        """
        return False

    def encode(self, kernel: jax.Array, key: Any) -> Any:
        """Returns a dict of arrays, or one array like the matrix. It may refuse the matrix with an `EditError`."""
        raise NotImplementedError

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        """Returns the matrix, whose shape is `fans`, from what `encode` gave."""
        raise NotImplementedError


@dataclass(frozen=True)
class Encoding:
    """A codec, applied to the kernels of one layout.

    Its arrays have the kernel's batch axes first. A codec that gives one array keeps the kernel's layout.
    """

    codec: Codec
    matrices: Matrices

    @functools.cached_property
    def _traced(self) -> tuple[core.ClosedJaxpr, Any]:
        return self._trace(self.matrices.fans)

    def _trace(self, fans: tuple[int, int]) -> tuple[core.ClosedJaxpr, Any]:
        """Returns the jaxpr of `encode` for a matrix of this shape, and the shapes of what it gives."""
        matrix, key = jax.ShapeDtypeStruct(fans, self.matrices.dtype), jax.eval_shape(jax.random.key, 0)
        return jax.make_jaxpr(lambda *args: self.codec.encode(*args), return_shape=True)(matrix, key)

    @property
    def keeps_layout(self) -> bool:
        """Whether one array like the kernel is stored, as by `prune`, and not a dict of arrays."""
        return is_array(self._traced[1])

    @functools.cached_property
    def draws(self) -> bool:
        """Whether what is stored depends on the key."""
        jaxpr = self._traced[0].jaxpr
        return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]

    @functools.cached_property
    def shapes(self) -> Any:
        """The shapes and dtypes of one layer's arrays."""
        if self.keeps_layout:
            return jax.ShapeDtypeStruct(self.matrices.shape, self.matrices.dtype)
        batch = self.matrices.batch
        return {name: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype) for name, x in self._traced[1].items()}

    def check(self) -> None:
        """Refuses a codec whose functions give the wrong structure or shapes. The messages name `reparametrize`'s."""
        stored, fans = self._traced[1], self.matrices.fans
        is_dict = isinstance(stored, Mapping) and stored and all(map(is_array, stored.values()))
        if not (is_dict or (self.keeps_layout and (stored.shape, stored.dtype) == (fans, self.matrices.dtype))):
            raise EditError(f"`store` must return a dict of arrays, or one array like the kernel. It gave {stored}.")
        if is_dict:
            for name in stored:
                if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
                    raise EditError(f"`store` names an array {name!r}. Use a Python name with no leading underscore.")
        _require_shape("restore", jax.eval_shape(lambda stored: self.codec.decode(stored, fans), stored), fans)
        if (product := self.codec.product) is not None:
            x = jax.ShapeDtypeStruct((3, 5, fans[0]), self.matrices.dtype)
            _require_shape("product", jax.eval_shape(lambda *args: product(*args), x, stored), (3, 5, fans[1]))

    def stack_of(self, stored: Any, traced: Stack) -> Stack | None:
        """Returns the stack with which these arrays have this encoding, if there is one."""
        given, layer = ({"": x} if not isinstance(x, dict) else x for x in (stored, self.shapes))
        if given.keys() != layer.keys() or not all(hasattr(array, "shape") for array in given.values()):
            return None
        widest = max(layer, key=lambda name: layer[name].ndim)
        stack = traced.in_array(given[widest].shape, layer[widest].ndim)
        return (
            stack if all(given[name].shape == stack.insert(layer[name].shape, stack.sizes) for name in layer) else None
        )

    def as_stored(self, stored: Any, where: str) -> Any:
        """Casts integer arrays back, since code for mixed precision casts all params to one float dtype."""

        def undone(like: Any, array: Any) -> Any:
            if jnp.issubdtype(like.dtype, jnp.inexact) or not jnp.issubdtype(array.dtype, jnp.inexact):
                return array
            if 8 * like.dtype.itemsize > jnp.finfo(array.dtype).nmant + 1:
                raise EditError(
                    f"`{self.codec.label}` stores {where} as {like.dtype}, and it has been cast to {array.dtype}, "
                    "which cannot hold that. Cast only the floats among the weights."
                )
            return array.astype(like.dtype)

        return jax.tree.map(undone, self.shapes, stored)

    def stacked(self, stack: Stack) -> Any:
        """Returns the shapes and dtypes of the arrays for a whole stack of layers."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(stack.insert(x.shape, stack.sizes), x.dtype), self.shapes)

    def store(self, kernel: jax.Array, key: jax.Array, stack: Stack) -> Any:
        """Encodes each matrix of a kernel, with a key of its own."""
        matrices = self.matrices

        def layer(kernel: jax.Array, seeds: Any) -> Any:
            keys = jax.random.wrap_key_data(seeds, impl=jax.random.key_impl(key))
            stored = matrices.each(self.codec.encode)(matrices.flatten(kernel), keys)
            return matrices.unflatten(stored) if self.keeps_layout else dict(stored)

        seeds = jax.random.key_data(jax.random.split(key, (*stack.sizes, *matrices.batch)))
        return each_layer(layer, stack)(kernel, stack.arrange(seeds))

    def restore(self, stored: Any, stack: Stack, spec: Sequence[Any] = ()) -> Any:
        """Decodes the kernel. `spec` is its partition spec, for a mesh with explicit axes."""
        return _restore(stored, self, stack, tuple(spec))

    def spread(self, per_axis: Sequence[Any], stack: Stack, merge: Callable[[list[Any], int], Any]) -> Any:
        """Carries what the kernel has for each axis, such as a mesh axis, over to the axes of each stored array.

        `merge` makes one entry of several, for an axis of that size.
        """
        if self.keeps_layout:
            return tuple(per_axis)
        inner, outer = stack.remove(per_axis), [per_axis[axis] for axis in stack.axes]
        batch, *fans = ([inner[axis] for axis in axes] for axes in self.matrices.roles)

        def entries(name: str) -> tuple[Any, ...]:
            sizes = zip(self._fans_of[name], self._traced[1][name].shape)
            return stack.insert([*batch, *(None if fan is None else merge(fans[fan], n) for fan, n in sizes)], outer)

        return {name: entries(name) for name in self.shapes}

    def shardings(self, sharding: jax.NamedSharding, stack: Stack) -> Any:
        """Returns the sharding of each stored array, given the kernel's."""
        merge = functools.partial(dividing_axes, mesh=sharding.mesh, usable=sharding.mesh.axis_names)
        specs = self.spread(padded(sharding.spec, len(self.matrices.shape) + len(stack.axes)), stack, merge)
        return jax.tree.map(lambda _, spec: sharding.update(spec=jax.P(*spec)), self.shapes, specs)

    @functools.cached_property
    def _fans_of(self) -> dict[str, list[int | None]]:
        """Marks in each array the first axis that grows with the inputs (0), and with the outputs (1).

        They are found by tracing `encode` for a matrix with twice the inputs, and for one with twice the outputs.
        """
        stored, (fan_in, fan_out) = self._traced[1], self.matrices.fans
        found: dict[str, list[int | None]] = {name: [None] * x.ndim for name, x in stored.items()}
        for fan, larger in enumerate([(2 * fan_in, fan_out), (fan_in, 2 * fan_out)]):
            try:
                grown = self._trace(larger)[1]
            except Exception:  # the user's `store` may take one size only, and its arrays are then replicated
                continue
            for name in found.keys() & grown.keys():
                sizes = enumerate(zip(stored[name].shape, grown[name].shape))
                if growing := [axis for axis, (old, new) in sizes if old != new and found[name][axis] is None]:
                    found[name][growing[0]] = fan
        return found


encoding_of = functools.lru_cache(maxsize=256)(Encoding)  # each traces its codec once


def _require_shape(name: str, result: Any, shape: tuple[int, ...]) -> None:
    if not is_array(result) or result.shape != shape:
        got = describe(result) if is_array(result) else type(result).__name__
        raise EditError(f"`{name}` must return an array of the shape {shape} here, and it gave {got}.")


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)  # traced once for like kernels
def _restore(stored: Any, encoding: Encoding, stack: Stack, spec: tuple[Any, ...]) -> Any:
    matrices = encoding.matrices

    def layer(stored: Any) -> Any:
        stored = matrices.flatten(stored) if encoding.keeps_layout else stored
        restored = matrices.each(lambda stored: encoding.codec.decode(stored, matrices.fans))(stored)
        # An array in the kernel's layout says itself which dtype the model is given.
        return matrices.unflatten(restored).astype(stored.dtype if encoding.keeps_layout else matrices.dtype)

    sharding = types.SimpleNamespace(spec=spec)  # `unsharded` reads only the spec
    return unsharded(each_layer(layer, stack), stored, sharding)(stored)
