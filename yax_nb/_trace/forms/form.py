"""Defines `Kernel`, a weight as the model's own code sees it, and `Form`, what a recipe does with one.

A form must be able to `decode` its kernel, and that alone makes it right for every use. `product` and `product_for_gpu`
are optional shortcuts.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

from jax.extend import core

from yax_nb._frameworks.interface import Framework
from yax_nb._frameworks.placement import Stack
from yax_nb._trace.forms.matrices import Matrices
from yax_nb._trace.frames import Plan
from yax_nb._tree.symbols import KeyPath, path_text

Read = Callable[[KeyPath], Any]  # gives the array, box, variable or bundle at a path, or None


@dataclass(frozen=True, eq=False)
class Kernel:
    """A weight that reaches a product or a lookup, and where a later trace finds it."""

    path: KeyPath  # in the tree
    place: KeyPath | None  # among the arguments, of its box or variable
    matrices: Matrices  # the layout of one layer
    stack: Stack  # the axes along which its layers are stacked, if any
    like: Any  # that box or variable, with an abstract array
    framework: Framework
    paths: tuple[KeyPath, ...]  # in its model; a tied variable has several
    calls: frozenset[tuple[Hashable, Hashable]]  # the family and the name of each outermost call of that model
    root: KeyPath | None = None  # the place of the model's params, if the whole function is to see them decoded
    is_table: bool = False  # it is only looked up
    is_plain: bool = True  # all its products take it whole
    is_computed: bool = False  # by the model, from integers
    used_as: Any = None  # the dtype of its first product's operand

    def __str__(self) -> str:
        return path_text(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole stack."""
        return self.stack.insert(self.matrices.shape, self.stack.sizes)


class FormOrder(IntEnum):
    """The forms of one kernel apply in this order, so `lora` and `quantize` may be made in either."""

    STORED = 0
    ROUNDED = 1
    ADAPTED = 2


@dataclass(eq=False)
class Form:
    """What one edit does with one kernel. `Stored`, `_Rounded` and `Adapted` are its kinds.

    A form holds for every use of its kernel, unless it has `scopes`. Then it holds in the calls that open one of those.
    """

    order: ClassVar[FormOrder]
    name = ""  # under which its module holds its own arrays, beside the kernel
    ignores_stops = False  # those arrays train although the model stops the kernel's gradient
    recipe: Any
    kernel: Kernel
    plan: Plan = field(init=False, repr=False)  # `sub` sets it once the plan is made, before it traces
    is_by_call: bool = field(default=False, kw_only=True)  # a like model runs on other weights, and keeps those plain
    # The number of modules between the kernel's own and the selected one.
    # The form stays in force if a later edit replaces one of those.
    height: int = field(default=0, kw_only=True)
    scopes: set[str] = field(default_factory=set, kw_only=True)
    iterations: tuple[int, ...] | None = field(default=None, kw_only=True)  # in which those are open
    unmergeable: str | None = field(default=None, kw_only=True)  # why no plain kernel computes the same
    # It is for the kernel that the model makes for one module, by a weight norm or from integers.
    is_local: bool = field(default=False, kw_only=True)

    @property
    def label(self) -> str:
        return self.recipe.label

    @property
    def has_other_layout(self) -> bool:
        """Whether several arrays stand in the kernel's place."""
        return False

    def home(self, path: KeyPath) -> KeyPath:
        """Returns the path of the module that holds its arrays, if the kernel is at `path`."""
        return path[:-1]

    def merged(self, read: Read) -> dict[KeyPath, Any]:
        """Returns a value or `DROP` for places among the arguments, with which the model does without this form."""
        raise NotImplementedError

    def plain(self, stored: Any, stack: Stack) -> Any:
        """Returns the kernel, from the arrays in its place. An adapter has none there."""
        return stored

    def undecoded(self, where: str) -> str:
        """Returns what to tell the user about a use of the kernel that no boundary is around."""
        return (
            f"{self.kernel} is also read {where}, outside any module that holds it. This function trains or returns "
            f"the weights, so it gets them as they are stored, and `{self.label}` is applied only in its modules. Edit "
            "a trace of the loss alone, and take `jax.grad` of the edited Mox. Or make that use a method of the model."
        )

    # The rest is for the interpreter, whose types `lazy.py` defines.

    def lazy(self, found: Any, value: Any, read: Read) -> Any:
        """Returns the `Lazy` kernel. `value` is the kernel so far: an array, a lazy value, or a dict of those."""
        raise NotImplementedError

    def type_of(self, lazy: Any) -> Any:
        """Returns the kernel's abstract value, if that is stored in another layout."""
        raise NotImplementedError

    def decode(self, lazy: Any, parts: dict[str, Any], nodes: Any) -> Any:
        """Returns the whole kernel, from the lazy value's parts as arrays."""
        raise NotImplementedError

    def product(self, lazy: Any, product: Any, nodes: Any) -> Any:
        """Returns the result of a `Product` without decoding the kernel, or None if it knows no such way."""
        return None

    def product_for_gpu(self, lazy: Any, eqn: core.JaxprEqn, side: int) -> Callable[[Any, Any], Any] | None:
        """Returns a function of the other operand and the parts, if a GPU has a better way than to decode first."""
        return None
