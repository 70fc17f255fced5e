"""Defines `Lazy`, a kernel that has not been decoded yet.

It is a pytree of the stored arrays, so JAX's transforms can carry it. What the model does to the kernel on the way to
its product, such as a transpose or a cast, is noted as a view and repeated after decoding.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core

from yax_nb._frameworks.interface import Held, Model, ModuleHome
from yax_nb._frameworks.placement import Stack
from yax_nb._trace.forms.form import Form
from yax_nb._trace.forms.matrices import Matrices
from yax_nb._trace.running.actions import Runner
from yax_nb._tree.primitives import IDENTITIES
from yax_nb._tree.symbols import KeyPath

# The name of the part that has the kernel's own layout: what an adapter adds to, or what `prune` masks.
KERNEL = ""


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A form's kernel, as a boundary has found it. Paths are those of the running model."""

    form: Form
    path: KeyPath
    home: KeyPath  # of the module that holds the form's arrays
    homes: tuple[ModuleHome, ...]  # of that module
    depth: int  # of the program that the form's plan is in
    names: dict[str, Any]  # the axis names in the box of each part


class DeferredOp(NamedTuple):
    """A step that the model has applied to a kernel, and that needs no arithmetic between its elements."""

    name: str
    apply: Callable[..., Any]  # takes the value, and then the view's scalars
    dtype: Any = None  # of its result


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["parts", "scalars"],
    meta_fields=["found", "layout", "stack", "spec", "views", "axes"],
)
@dataclass(frozen=True, eq=False)
class Lazy:
    """The value `views(form.decode(parts))`. A part may be lazy itself, as the kernel under a QLoRA adapter is.

    The layers of a stack count as batch axes of `layout`. Every part but `KERNEL` has the batch axes first.
    """

    found: BoundKernel
    parts: dict[str, Any]  # the stored arrays, by name
    layout: Matrices
    stack: Stack  # as the boundary found it
    spec: tuple[Any, ...]  # the kernel's sharding, for a mesh with explicit axes
    axes: tuple[int, ...] | None  # the kernel's axis for each of the view's, while the view is the whole kernel
    views: tuple[DeferredOp, ...] = ()
    scalars: tuple[tuple[Any, ...], ...] = ()  # for each view

    @classmethod
    def of(cls, found: BoundKernel, parts: Mapping[str, Any], layer: Matrices, stack: Stack, spec: Any = ()) -> "Lazy":
        """Takes the parts as they are stored, with the stack's axes in the kernel's positions."""
        lifted = {name: x if name == KERNEL else _to_front(x, stack.places(x.ndim)) for name, x in parts.items()}
        layout = layer.stacked(stack)
        return cls(found, lifted, layout, stack, tuple(spec), tuple(range(len(layout.shape))))

    @property
    def form(self) -> Form:
        return self.found.form

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the view, which must be the whole kernel."""
        assert self.axes is not None
        return self.layout.sizes(self.axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.layout.dtype

    def chain(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, "Lazy"]]:
        """Yields itself and the lazy values in it, each with its path if this one is at `path`."""
        yield path, self
        for name, part in self.parts.items():
            if isinstance(part, Lazy):
                yield from part.chain(path if name == KERNEL else (*path, name))

    def forms(self) -> list[Form]:
        """Returns its own form and those of the lazy values in it."""
        return [each.form for _, each in self.chain()]

    def held(self, path: KeyPath) -> Iterator[Held]:
        """Yields the stored arrays, for a model that has the kernel at `path`."""
        for own, lazy in self.chain(path):
            holder = (*lazy.found.home, lazy.form.name) if lazy.form.name else own
            for name, part in lazy.parts.items():
                if not isinstance(part, Lazy):
                    yield Held("params", own if name == KERNEL else (*holder, name), part, lazy.found.names.get(name))

    def with_view(self, view: DeferredOp, scalars: Sequence[Any], order: Sequence[int] | None) -> "Lazy":
        """Returns this value with one more view.

        `order` is the view's permutation of the axes, or None if it does more to them.
        """
        axes = None if self.axes is None or order is None else tuple(self.axes[axis] for axis in order)
        return replace(self, axes=axes, views=(*self.views, view), scalars=(*self.scalars, tuple(scalars)))

    def viewed(self, kernel: "jax.Array | Lazy") -> Any:
        """Returns this value's view of another kernel, which may be lazy."""
        if isinstance(kernel, Lazy):
            axes = None if self.axes is None or kernel.axes is None else tuple(kernel.axes[axis] for axis in self.axes)
            return replace(kernel, axes=axes, views=kernel.views + self.views, scalars=kernel.scalars + self.scalars)
        for view, scalars in zip(self.views, self.scalars):
            kernel = view.apply(kernel, *scalars)
        return kernel

    def layers(self) -> "Lazy | None":
        """Returns one layer for `lax.scan`, with the layers of all its arrays first. None unless that is possible."""
        commutes = all(view.name in (*IDENTITIES, "transpose", "convert_element_type") for view in self.views)
        if not commutes or not self.axes or self.axes[0] not in self.layout.roles.batch:
            return None
        # Bring the scanned axis to the front of each part. The layout is then that of what the scan's body sees.
        axis, parts = self.axes[0], {}
        for name, part in self.parts.items():
            part = _to_front(part, [axis if name == KERNEL else self.layout.roles.batch.index(axis)])
            parts[name] = part.layers() if isinstance(part, Lazy) else part
            if parts[name] is None:
                return None
        layout, spec = self.layout.without(axis), self.spec[:axis] + self.spec[axis + 1 :]
        layer = Lazy(self.found, parts, layout, self.stack, spec, tuple(range(len(layout.shape))))
        # The views were made for the whole stack. Make the casts again for one layer, and the transposes as one.
        for view in self.views:
            if view.name == "convert_element_type":
                cast = functools.partial(jax.lax.convert_element_type, new_dtype=view.dtype)
                layer = layer.with_view(view._replace(apply=cast), (), range(layer.ndim))
        return _transposed(layer, [each - (each > axis) for each in self.axes[1:]])


@functools.partial(jax.tree_util.register_dataclass, data_fields=["value"], meta_fields=["wrap"])
@dataclass(frozen=True, eq=False)
class Computed:
    """A value that the model makes from integers that it stores. The kernel's forms wait for its product."""

    value: Any
    wrap: Callable[[Any], Any]  # gives the lazy kernel for an operand of the kernel's shape, and else the operand


def _to_front(value: Any, axes: Sequence[int]) -> Any:
    """Moves these axes of an array or a lazy value to the front."""
    return _transposed(value, [*axes, *(axis for axis in range(value.ndim) if axis not in axes)])


def _transposed(value: Any, order: Sequence[int]) -> Any:
    """Transposes an array or a lazy value, unless `order` changes nothing."""
    if list(order) == sorted(order):
        return value
    transpose = functools.partial(jnp.transpose, axes=order)
    return (
        value.with_view(DeferredOp("transpose", transpose), (), order) if isinstance(value, Lazy) else transpose(value)
    )


class Product(NamedTuple):
    """An equation that multiplies by a lazy kernel, or looks rows up in it."""

    eqn: core.JaxprEqn
    side: int  # which operand the kernel is
    x: Any  # the other operand
    base: Callable[[], Any]  # computes the equation with the part `KERNEL` in the kernel's place


class FormContext(Protocol):
    """What a form may ask of the interpreter, so that its work shows in the tree and can be edited."""

    recorder: Runner

    def model(self, lazy: Lazy) -> Model | None:
        """Returns the kernel's model, if the equation lies in a call of that."""

    def adding(self, lazy: Lazy) -> AbstractContextManager[None]:
        """Credits equations to the form's edit, in the call that the equation lies in."""

    def function(self, lazy: Lazy, fn: Callable[..., Any], *args: Any, **notes: Any) -> Any:
        """Calls `fn` in a node of the recipe's name. Its arguments may be lazy."""
