"""The dataflow of a jaxpr as one graph, which runs through `jit`, `remat` and the constants of loops."""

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
    atom: Any
    address: BodyAddress
    maker: "Op | None" = None
    const: Any = None  # if it is a literal or a constant of its body
    is_uniform: bool = False  # it is one number that is written in the code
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
    name: str
    eqn: Any  # for a link, the equation that has the body
    address: BodyAddress
    index: int  # of `eqn` in its body
    number: int  # makers come before users
    around: tuple[Any, ...]  # the equations that hold its body, outermost first
    operands: Sequence[Value]
    results: Sequence[Value]
    slot: int | None = None  # for a link into a body, which operand of `eqn` it hands on

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def is_identity(self) -> bool:
        return self.name in _LINKS

    @property
    def inputs(self) -> Sequence[Value]:
        """The operands that its results are computed from."""
        return self.operands[:1] if self.is_identity else self.operands

    @property
    def has_effects(self) -> bool:
        return self.name != LINK and bool(self.eqn.effects)

    @property
    def is_control(self) -> bool:
        """Then its operands are those that change in its bodies, and the results of these."""
        return self.name != LINK and compat.tag_of(self.eqn) in _CONTROL

    def scopes(self) -> Iterator[Any]:
        """Its whole name stack."""
        return (entry for eqn in (*self.around, self.eqn) for entry in eqn.source_info.name_stack.stack)


class Graph:
    """A function with a derivative rule is one op unless `opens` accepts it. So is what runs in blocks."""

    def __init__(self, body: compat.Body, opens: Callable[[Any], bool]) -> None:
        self.ops: list[Op] = []
        self.values: dict[BodyAddress, dict[Any, Value]] = {}
        self.handed_on: dict[
            BodyAddress, dict[int, int]
        ] = {}  # by the body of a loop: a result, and the argument that it is
        self._opens = opens
        self.results = self._add(body, (), (), [Value(var, ()) for var in body.jaxpr.invars])

    def _add(self, body: compat.Body, address: BodyAddress, around: tuple[Any, ...], given: list[Value]) -> list[Value]:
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
        self, eqn: Any, address: BodyAddress, index: int, around: tuple[Any, ...], given: list[Value], made: list[Value]
    ) -> None:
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
        fixed, returned = {*_fixed_operands(eqn), *handed.values()}, []
        for branch, (body, slots) in enumerate(zip(compat.bodies(eqn), compat.body_operands(eqn))):
            inside = (*address, (index, branch))
            entered = [Value(var, inside) for var in body.jaxpr.invars]
            for value, slot in zip(entered, slots or ()):
                if slot in fixed:
                    add(LINK, [given[slot]], [value], slot)
            returned += self._add(body, inside, (*around, eqn), entered)
        if tag not in _CONTROL:
            for inner, outer in zip(returned, made):
                add(LINK, [inner], [outer])
            return None
        self.handed_on[(*address, (index, 0))] = handed
        changing = [*_without(given, fixed), *_without(returned, handed)]
        add(tag, changing, _without(made, handed))
        for at, slot in handed.items():
            add(LINK, [given[slot]], [made[at]])

    def _handed_on(self, scan: Any) -> dict[int, int]:
        """The results that are carried round unchanged, as T5's position bias is, each with its operand."""
        consts, carries = compat.scan_layout(scan)
        return {at: consts + at for at in range(carries) if self._returns(scan, at) == consts + at}

    def _returns(self, eqn: Any, at: int) -> int | None:
        """Which of its arguments the body gives as this result, if it does."""
        jaxpr = compat.bodies(eqn)[0].jaxpr
        atom = jaxpr.outvars[at]
        for each in reversed(jaxpr.eqns):
            if (own := _place(atom, each.outvars)) is not None:
                slot = (
                    0
                    if each.primitive.name == compat.MARKER
                    else self._returns(each, own)
                    if self._is_open(each)
                    else None
                )
                if slot is None:
                    return None
                atom = each.invars[slot]
        return _place(atom, jaxpr.invars)

    def _is_open(self, eqn: Any) -> bool:
        if compat.has_custom_rule(eqn):
            return self._opens(eqn)
        return compat.tag_of(eqn) in ("function_call", "remat") and eqn.params.get("name") not in IN_BLOCKS


def _place(atom: Any, variables: Sequence[Any]) -> int | None:
    return next((at for at, var in enumerate(variables) if var is atom), None)


def _without(values: Sequence[Value], places: Container[int]) -> list[Value]:
    return [value for at, value in enumerate(values) if at not in places]


def _fixed_operands(eqn: Any) -> range:
    """Those that each run of a body sees as they are."""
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


def is_softmax(eqn: Any) -> bool:
    """Whether it calls JAX's softmax, the one function with a derivative rule that a rewrite looks into."""
    return compat.is_jaxs(eqn) and compat.function_name(eqn).lstrip("_") == "softmax"


def source(value: Value) -> Value:
    """The same array, where it was made."""
    while value.maker and value.maker.is_identity:
        value = value.maker.operands[0]
    return value


def upstream(value: Value) -> Sequence[Value]:
    return value.maker.operands if value.maker else ()
