"""The call of a named function as its user wrote it, read from the marker that `watching` left."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._trace.folding.places import place_of
from yax_nb._trace.running.watching import CallNote
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe

Mapped = Sequence[tuple[int, ...]]  # for each array, the axes that `vmap`s have added


def code_of(node: Expr, eqns: Sequence[Any]) -> CodeType | None:
    """The code behind a function's node, unless its one operand is all that there is to know."""
    if node._function is not None:
        function = inspect.unwrap(node._function)
        return function.__code__ if len(inspect.signature(function).parameters) > 1 else None
    body = compat.bodies(eqns[place_of(node).start])[0].jaxpr
    line = body.debug_info.func_filename, body.debug_info.func_lineno
    tracebacks = filter(None, (eqn.source_info.traceback for eqn in body.eqns))
    codes = (code for traceback in tracebacks for code in traceback.raw_frames()[0])
    return next((code for code in codes if (code.co_filename, code.co_firstlineno) == line), None)


class _Noted(NamedTuple):
    """A call's marker, as some equations around it see it."""

    note: CallNote
    atoms: list[Any]  # of its arguments' arrays, then of its results
    slots: list[int]  # through a `jit`: which operand each of the first is
    mapped: Mapped | None  # if that is known


def _notes(eqns: Sequence[Any], code: CodeType) -> Iterator[_Noted]:
    for eqn in reversed(eqns):
        if is_call_note(eqn) and isinstance(note := eqn.params["index"], CallNote) and note.code == code:
            yield _Noted(note, list(eqn.invars[1:]), [], eqn.params["mapped"][1:])
    if len(eqns) == 1 and compat.tag_of(eqns[0]) == "function_call":
        body = compat.bodies(eqns[0])[0].jaxpr
        indices = {id(var): index for index, var in enumerate(body.invars)}
        for note, atoms, _, mapped in _notes(body.eqns, code):
            given, returned = atoms[: len(note.arguments.slots)], atoms[len(note.arguments.slots) :]
            if indices.keys() >= set(map(id, given)):
                slots, is_as_made = [indices[id(atom)] for atom in given], returned == list(body.outvars)
                outside = [*(eqns[0].invars[slot] for slot in slots), *eqns[0].outvars]
                yield _Noted(note, outside, slots, mapped if is_as_made else None)


class NamedCall:
    """`atoms` hold the arrays among its arguments, and `results` those that it returned."""

    def __init__(self, node: Expr, noted: _Noted) -> None:
        self.node, self._note, self._mapped = node, noted.note, noted.mapped
        count, operands = len(noted.note.arguments.slots), list(map(id, place_of(node).operands))
        self.atoms, self.results = noted.atoms[:count], noted.atoms[count:]
        found = [operands.index(id(a)) if id(a) in operands else None for a in self.atoms]
        self._slots: Sequence[int | None] = noted.slots or found
        self._parameters = inspect.signature(node._function).parameters if node._function else {}

    @classmethod
    def find(cls, node: Expr, eqns: Sequence[Any], code: CodeType | None) -> "NamedCall | None":
        span = eqns[place_of(node).start : place_of(node).stop]
        noted = next(_notes(span, code), None) if code else None
        if noted is None:
            return None
        call, made = cls(node, noted), {id(var) for eqn in span for var in eqn.outvars}
        return (
            call if len({*map(id, call.results)} & made) == len(call.results) == len(noted.note.result.slots) else None
        )

    def is_mapped_whole(self, levels: int) -> bool:
        return is_mapped_whole(self._mapped or [(), ()], len(self.atoms), levels)

    def unmapped_results(self) -> list[Any]:
        pairs = zip((atom.aval for atom in self.results), (self._mapped or ())[len(self.atoms) :])
        return [jax.ShapeDtypeStruct(np.delete(aval.shape, axes).tolist(), aval.dtype) for aval, axes in pairs]

    def map(self, fn: Callable[[list[Any]], list[Any]], values: Sequence[Any], levels: int) -> list[Any]:
        assert self._mapped is not None
        return map_again(fn, values, self._mapped, levels)

    def arguments(self, values: Sequence[Any]) -> tuple[Args, Kwargs]:
        literals = {id(value) for value, atom in zip(values, self.atoms) if isinstance(atom, core.Literal)}
        return as_written(self._note.arguments.fill(values), self._parameters, literals)

    def operands(self, values: Sequence[Any], old: Sequence[Any], args: Args, kwargs: Kwargs) -> list[Any] | None:
        """With which operands the traced equations make this other call. None if they cannot."""
        before = self._note.arguments.fill(values)
        names = [name for name, _ in before]
        changes = {**dict(zip(names, args)), **kwargs}
        after = [(name, changes.get(name, value)) for name, value in before]
        (old_leaves, structure), (leaves, new_structure) = flatten(before), flatten(after)
        if len(args) > len(names) or not changes.keys() <= set(names) or structure != new_structure:
            return None
        slots, given = dict(zip(self._note.arguments.slots, self._slots)), dict[int, Any]()
        for at, (was, now) in enumerate(zip(old_leaves, leaves)):
            if (slot := slots.get(at)) is None:
                if now is not was and (is_array(now) or is_array(was) or now != was):
                    return None
            elif given.setdefault(slot, now) is not now or not is_typed_like(now, was):
                return None  # as when one array was both query and key
        return [given.get(index, value) for index, value in enumerate(old)]

    def result(self, arrays: Sequence[Any]) -> Any:
        return self._note.result.fill(arrays)


def is_mapped_whole(mapped: Mapped, arguments: int, levels: int) -> bool:
    """Whether each array of a call is known to be mapped by all those `vmap`s or, if an argument, by none."""
    counts = [len(axes) for axes in mapped]
    return set(counts[:arguments]) <= {0, levels} and set(counts[arguments:]) == {levels}


def map_again(fn: Callable[[list[Any]], list[Any]], values: Sequence[Any], mapped: Mapped, levels: int) -> list[Any]:
    """Applies a function of one example's `values` under the `vmap`s that the call was under."""
    front, given, returned = range(levels), mapped[: len(values)], mapped[len(values) :]
    for _ in front:
        fn = jax.vmap(fn, ([0 if axes else None for axes in given],))
    results = fn([jnp.moveaxis(x, axes[::-1], front) if axes else x for x, axes in zip(values, given)])
    return [jnp.moveaxis(x, front, axes[::-1]) for x, axes in zip(results, returned)]


def as_written(
    given: Sequence[tuple[Any, Any]], parameters: Mapping[str, inspect.Parameter], literals: Collection[int]
) -> tuple[Args, Kwargs]:
    """The leading arrays by position, and by keyword the rest but for known defaults. `literals` are ids."""

    def is_leading(index: int, name: Any, value: Any) -> bool:
        parameter = parameters.get(name)
        if parameter and (parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY):
            return False
        if parameters and not parameter and not isinstance(name, int):  # one of `**kwargs`
            return False
        holds_array = any(is_array(leaf) and id(leaf) not in literals for leaf in flatten(value)[0])
        return holds_array or isinstance(name, int) or (not index and bool(parameters or literals))

    def is_default(name: str, value: Any) -> bool:
        if name not in parameters or isinstance(value, jax.Array):
            return False
        default = parameters[name].default
        return value is default or (isinstance(value, int | float | str) and value == default)

    count = next((index for index, item in enumerate(given) if not is_leading(index, *item)), len(given))
    by_position = (name for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY)
    count = max([count, len([*by_position]), *(at + 1 for at, (name, _) in enumerate(given) if isinstance(name, int))])
    args = tuple(value for _, value in given[:count])
    return args, {name: value for name, value in given[count:] if not is_default(name, value)}


def is_typed_like(now: Any, was: Any) -> bool:
    is_value = is_array(now) or isinstance(now, int | float)
    return now is was or (is_value and describe(jax.typeof(now)) == describe(jax.typeof(was)))
