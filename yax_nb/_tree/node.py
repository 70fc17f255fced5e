"""What every node holds. `nodes.py` adds what is worked out from that."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from yax_nb._tree.symbols import Key, KeyPath, Symbol, Weight


class Setting(NamedTuple):
    """What a node takes from its surroundings."""

    path: KeyPath = ()
    repeat: int | None = 1  # None inside `while`
    shards: int = 1  # how many devices run it, inside `shard_map`
    transforms: tuple[str, ...] = ()
    phase: str = "forward"
    added: bool = False
    resized: tuple[Key, ...] = ()  # the names of its module's weights that an edit has reshaped
    branch: int | None = None  # which body of its parent holds it, if that has several
    edited_in: tuple[int, ...] | None = None  # the iterations in which an edit of this very node is on
    scope: tuple[str, ...] = ()  # the user's own `jax.named_scope`s around it


class Work(NamedTuple):
    """FLOPs. With anything `uncounted` they are a lower bound."""

    counted: int
    uncounted: frozenset[str] = frozenset()  # primitives with no rule, and loops of unknown length

    @property
    def exact(self) -> int | None:
        return None if self.uncounted else self.counted


class Costs(NamedTuple):
    weights: tuple[Weight, ...]
    num_params: int
    param_bytes: int
    work: Work

    @property
    def flops(self) -> int | None:
        return self.work.exact


class Node:
    tag: str
    name: str | None
    parent: "Node | None"
    children: Sequence["Node"]
    arguments: tuple[Symbol, ...]  # `inputs` without the variables
    outputs: tuple[Symbol, ...]
    _params: Mapping[str, Any]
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
    _entrypoint = ""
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
        raise NotImplementedError

    @cached_property
    def _location(self) -> tuple[str, int] | None:
        return self._locate() or (self.parent._location if self.parent else None)

    @property
    def _reading(self) -> Any:
        """The `Reading` of a primitive that takes a weight of a model with no modules, and else None."""
        raise NotImplementedError

    @property
    def _is_counted(self) -> bool:
        """Whether its trace has any module. Otherwise nothing tells params from other arrays."""
        raise NotImplementedError

    @property
    def _is_primitive(self) -> bool:
        return not self.children and not self._is_call

    def _held(self) -> tuple[Weight, ...]:
        return ()
