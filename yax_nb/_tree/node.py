"""What every node holds. `nodes.py` adds what is worked out from that.

The two are apart so that `attributes.py`, `costs.py` and the others can name `Node`, while `nodes.py` imports them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from yax_nb._tree.symbols import Key, KeyPath, Symbol, Weight


class Setting(NamedTuple):
    """Holds what a node takes from its surroundings: the modules, loops, transforms and edits around it."""

    path: KeyPath = ()  # of the innermost module at or around it
    repeat: int | None = 1  # how often the loops around it run it; None inside `while`
    shards: int = 1  # how many devices run it, inside `shard_map`
    transforms: tuple[str, ...] = ()  # the names of the loops, branches and transforms around it
    phase: str = "forward"  # or "backward"
    added: bool = False  # an edit has put it there
    resized: tuple[Key, ...] = ()  # the names of its module's weights that an edit has reshaped
    branch: int | None = None  # which body of its parent holds it, if that has several
    edited_in: tuple[int, ...] | None = None  # the iterations in which an edit of this very node is on
    scope: tuple[str, ...] = ()  # the user's own `jax.named_scope`s around it


class Work(NamedTuple):
    """Counts FLOPs. With anything `uncounted` they are a lower bound."""

    counted: int
    uncounted: frozenset[str] = frozenset()  # primitives with no rule, and loops of unknown length

    @property
    def exact(self) -> int | None:
        return None if self.uncounted else self.counted


class Costs(NamedTuple):
    """Holds the totals of a subtree, in which each array counts once."""

    weights: tuple[Weight, ...]
    num_params: int
    param_bytes: int
    work: Work

    @property
    def flops(self) -> int | None:
        return self.work.exact


class Node:
    """Declares the fields of a node. Every instance is an `Expr`, which implements the properties that raise here."""

    tag: str  # `module_call`, `function_call`, or a primitive's name
    name: str | None
    parent: "Node | None"
    children: Sequence["Node"]
    arguments: tuple[Symbol, ...]  # `inputs` without the variables
    outputs: tuple[Symbol, ...]
    _params: Mapping[str, Any]  # a module's fields, or a primitive's params
    _setting: Setting
    _function: Any  # the Python callable behind it, if known
    _locate: Callable[[], tuple[str, int] | None]  # the line of user code that made it
    _traceback: Any = None  # JAX's, if it is an equation
    _span: object  # `span_of` reads it
    _is_call = False  # its values were marked, so it may have no equation at all
    _is_group = False  # `group` has made it of its parent's own equations
    # These concern a Mox, and stand here so that any node can be asked.
    _module_ty: type | None = None
    _blocks: Sequence[tuple[Key, ...]] = ()  # the paths of the blocks that `roll` has put in this one
    _entrypoint = ""  # the name of the method that was called
    _helper = False  # a method that its own instance called

    @property
    def inputs(self) -> tuple[Symbol, ...]:
        """The symbols of its variables, if it is a module, and then of its arguments."""
        return (*(weight.symbol for weight in self._held()), *self.arguments)

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @cached_property
    def _costs(self) -> Costs:
        raise NotImplementedError

    @cached_property
    def _ancestry(self) -> Sequence["Node"]:
        """Lists the nodes around this one, from the root to its parent."""
        raise NotImplementedError

    @cached_property
    def _location(self) -> tuple[str, int] | None:
        """Gives the file and line of the user's code that made it, or else its parent's."""
        return self._locate() or (self.parent._location if self.parent else None)

    @property
    def _reading(self) -> Any:
        """Gives the `Reading` of a primitive that takes a weight of a model with no modules, and else None."""
        raise NotImplementedError

    @property
    def _is_counted(self) -> bool:
        """Tells whether its trace has any module. Otherwise nothing tells params from other arrays."""
        raise NotImplementedError

    @property
    def _is_primitive(self) -> bool:
        return not self.children and not self._is_call

    def _held(self) -> tuple[Weight, ...]:
        """Returns the weights that this call was handed as variables. Only a Mox has any."""
        return ()
