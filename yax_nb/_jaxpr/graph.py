"""The dataflow of a jaxpr as one graph, which runs through `jit`, `remat` and the constants of loops.

A pattern such as attention may start in one function and end in another. So a call has no op here. The equations of its
body do, and ops named `LINK` hand the values in and out. A loop or a branch keeps an op of its own for all that changes
in it, which a search does not go through.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._tree.naming import IN_BLOCKS
from yax_nb._tree.primitives import CONTROL_FLOW, ELEMENTWISE, LAYOUT

LINK = "link"  # hands a value into a body, or out of it
_LINKS = frozenset({LINK, compat.MARKER})
_KEEPS_UNIFORM = _LINKS | ELEMENTWISE | LAYOUT | {"convert_element_type"}
_CONTROL = CONTROL_FLOW | {"shard_map"}  # its body sees only a shard of each operand


@dataclass(eq=False, slots=True)
class Value:
    """A variable or a literal of one body, with the op that makes it and those that read it."""

    atom: Any  # a `core.Var` or a `core.Literal`
    address: BodyAddress
    maker: "Op | None" = None  # None for a constant, and for an argument that no link leads to
    const: Any = None  # its value, if it is a literal or a constant of its body
    is_uniform: bool = False  # all its elements are one number that is written in the code
    users: "list[Op]" = field(default_factory=list)

    @property
    def aval(self) -> Any:
        return self.atom.aval

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.atom.aval, "shape", ())

    @property
    def is_literal(self) -> bool:
        return isinstance(self.atom, core.Literal)


@dataclass(eq=False, slots=True)
class Op:
    """An equation, or a link that hands one value into a body or out of it."""

    name: str
    eqn: core.JaxprEqn  # for a link, the equation that has the body
    address: BodyAddress
    index: int  # of `eqn` in its body
    number: int  # its place in `Graph.ops`, where makers come before users
    around: tuple[core.JaxprEqn, ...]  # the equations that hold its body, outermost first
    operands: Sequence[Value]
    results: Sequence[Value]
    slot: int | None = None  # for a link into a body, which operand of `eqn` it hands on

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def is_identity(self) -> bool:
        """Whether it is a link or a marker, and so only hands on its first operand."""
        return self.name in _LINKS

    @property
    def inputs(self) -> Sequence[Value]:
        """The operands that its results are computed from. A marker's further operands are only notes."""
        return self.operands[:1] if self.is_identity else self.operands

    @property
    def has_effects(self) -> bool:
        return self.name != LINK and bool(self.eqn.effects)

    @property
    def is_control(self) -> bool:
        """Whether it is a loop, a branch or a `shard_map`.

        Its operands are then those of the equation that change in its bodies, and the results of these bodies.
        """
        return self.name != LINK and compat.tag_of(self.eqn) in _CONTROL

    def scopes(self) -> Iterator[Any]:
        """Yields its whole name stack, from the outermost equation around it inward."""
        return (entry for eqn in (*self.around, self.eqn) for entry in eqn.source_info.name_stack.stack)


class Graph:
    """The ops and values of a jaxpr and of all its bodies.

    A function with a derivative rule is one op, unless `opens` accepts its equation. What already runs in blocks is
    always one op.
    """

    def __init__(self, body: compat.Body, opens: Callable[[Any], bool]) -> None:
        self.ops: list[Op] = []
        self.values: dict[BodyAddress, dict[Any, Value]] = {}  # by body, and then by variable
        self.handed_on: dict[BodyAddress, dict[int, int]] = {}  # `_handed_on`, by the address of the loop's body
        self._opens = opens
        self.results = self._add(body, (), (), [Value(var, ()) for var in body.jaxpr.invars])

    def _add(
        self, body: compat.Body, address: BodyAddress, around: tuple[core.JaxprEqn, ...], given: list[Value]
    ) -> list[Value]:
        """Adds the ops of a body whose arguments are `given`. Returns its results."""
        env = self.values[address] = {value.atom: value for value in given}
        env.update((var, Value(var, address, None, const)) for var, const in zip(body.jaxpr.constvars, body.consts))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [
                Value(a, address, None, a.val, not np.ndim(a.val)) if isinstance(a, core.Literal) else env[a]
                for a in atoms
            ]

        for index, eqn in enumerate(body.jaxpr.eqns):
            if not is_call_note(eqn):
                results = [Value(var, address) for var in eqn.outvars]
                self._equation(eqn, address, index, around, read(eqn.invars), results)
                env.update(zip(eqn.outvars, results))
        return read(body.jaxpr.outvars)

    def _equation(
        self,
        eqn: core.JaxprEqn,
        address: BodyAddress,
        index: int,
        around: tuple[core.JaxprEqn, ...],
        given: list[Value],
        made: list[Value],
    ) -> None:
        """Adds the ops of one equation, whose operands are `given` and whose results are `made`."""

        def add(name: str, operands: list[Value], results: list[Value], slot: int | None = None) -> None:
            self.ops.append(op := Op(name, eqn, address, index, len(self.ops), around, operands, results, slot))
            for value in operands:
                value.users.append(op)
            is_uniform = name in _KEEPS_UNIFORM and all(value.is_uniform for value in op.inputs)
            for value in results:
                value.maker, value.is_uniform = op, is_uniform

        tag = compat.tag_of(eqn)
        if tag not in _CONTROL and not self._is_open(eqn):
            return add(eqn.primitive.name, given, made)
        handed = self._handed_on(eqn) if tag == "scan" else {}
        # Add each body, with a link for each operand that it sees unchanged.
        fixed, returned = {*_fixed_operands(eqn), *handed.values()}, []
        for branch, (body, slots) in enumerate(zip(compat.bodies(eqn), compat.body_operands(eqn))):
            inside = (*address, (index, branch))
            entered = [Value(var, inside) for var in body.jaxpr.invars]
            for value, slot in zip(entered, slots or ()):
                if slot in fixed:
                    add(LINK, [given[slot]], [value], slot)
            returned += self._add(body, inside, (*around, eqn), entered)
        # The results of a call are linked out. Those of a loop or a branch come from an op of its own.
        if tag not in _CONTROL:
            for inner, outer in zip(returned, made):
                add(LINK, [inner], [outer])
            return None
        self.handed_on[(*address, (index, 0))] = handed
        add(tag, [*_without(given, fixed), *_without(returned, handed)], _without(made, handed))
        for at, slot in handed.items():
            add(LINK, [given[slot]], [made[at]])

    def _handed_on(self, scan: core.JaxprEqn) -> dict[int, int]:
        """Maps each result that a scan carries round unchanged, as T5's position bias, to the index of its operand."""
        consts, carries = compat.scan_layout(scan)
        return {at: consts + at for at in range(carries) if self._returns(scan, at) == consts + at}

    def _returns(self, eqn: core.JaxprEqn, at: int) -> int | None:
        """Returns the index of the argument that the equation's body gives as its result `at`, if it is one."""
        jaxpr = compat.bodies(eqn)[0].jaxpr
        atom = jaxpr.outvars[at]
        for each in reversed(jaxpr.eqns):
            if (own := _place(atom, each.outvars)) is not None:
                if each.primitive.name == compat.MARKER:
                    atom = each.invars[0]
                elif self._is_open(each) and (slot := self._returns(each, own)) is not None:
                    atom = each.invars[slot]
                else:
                    return None
        return _place(atom, jaxpr.invars)

    def _is_open(self, eqn: core.JaxprEqn) -> bool:
        """Whether the equation is a call whose body takes its place in the graph."""
        if compat.has_custom_rule(eqn):
            return self._opens(eqn)
        return compat.tag_of(eqn) in ("function_call", "remat") and eqn.params.get("name") not in IN_BLOCKS


def _place(atom: Any, variables: Sequence[Any]) -> int | None:
    return next((at for at, var in enumerate(variables) if var is atom), None)


def _without(values: Sequence[Value], places: Container[int]) -> list[Value]:
    return [value for at, value in enumerate(values) if at not in places]


def _fixed_operands(eqn: core.JaxprEqn) -> range:
    """Returns the indices of the operands that each run of a body sees as they are."""
    match compat.tag_of(eqn):
        case "scan":
            return range(compat.scan_layout(eqn)[0])
        case "while":
            return range(eqn.params["cond_nconsts"] + eqn.params["body_nconsts"])
        case "cond":
            return range(1, len(eqn.invars))
        case "shard_map":
            return range(0)
    return range(len(eqn.invars))


def is_softmax(eqn: core.JaxprEqn) -> bool:
    """Whether it calls JAX's softmax, the one function with a derivative rule that a rewrite looks into."""
    return compat.is_jaxs(eqn) and compat.function_name(eqn).lstrip("_") == "softmax"


def source(value: Value) -> Value:
    """Follows a value back through links and markers, and returns it where it was made."""
    while value.maker and value.maker.is_identity:
        value = value.maker.operands[0]
    return value


def upstream(value: Value) -> Sequence[Value]:
    """Returns the operands of the op that makes this value."""
    return value.maker.operands if value.maker else ()
