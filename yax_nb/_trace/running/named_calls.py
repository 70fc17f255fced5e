"""The call of a named function as its user wrote it, read from the marker that `watching` left."""

import inspect
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import core

from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._trace.folding.places import place_of
from yax_nb._trace.running.watching import CallNote
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe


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


def _notes(eqns: Sequence[Any], code: CodeType) -> Iterator[tuple[CallNote, list[Any], list[int | None]]]:
    """Each with its marker's atoms as `eqns` see them. Through a `jit`, also with their operands' indices."""
    for eqn in reversed(eqns):
        if is_call_note(eqn) and eqn.params["index"].code == code:
            yield eqn.params["index"], list(eqn.invars[1:]), []
    if len(eqns) == 1 and compat.tag_of(eqns[0]) == "function_call":
        body = compat.bodies(eqns[0])[0].jaxpr
        indices = {id(var): index for index, var in enumerate(body.invars)}
        for note, atoms, _ in _notes(body.eqns, code):
            slots = [indices.get(id(atom)) for atom in atoms[: len(note.arguments.slots)]]
            if None not in slots:
                yield note, [*(eqns[0].invars[slot] for slot in slots), *eqns[0].outvars], slots


class NamedCall:
    """`atoms` hold the arrays among its arguments, and `results` those that it returned."""

    def __init__(self, node: Expr, note: CallNote, atoms: list[Any], slots: list[int | None]) -> None:
        self.node, self._note = node, note
        count, operands = len(note.arguments.slots), list(map(id, place_of(node).operands))
        self.atoms, self.results = atoms[:count], atoms[count:]
        self._slots = slots or [operands.index(id(a)) if id(a) in operands else None for a in self.atoms]
        function = node._function
        self._parameters = inspect.signature(function).parameters if function else {}

    @classmethod
    def find(cls, node: Expr, eqns: Sequence[Any], code: CodeType | None) -> "NamedCall | None":
        span = eqns[place_of(node).start : place_of(node).stop]
        found = next(_notes(span, code), None) if code else None
        if found is None:
            return None
        call, made = cls(node, *found), {id(var) for eqn in span for var in eqn.outvars}
        return call if len({*map(id, call.results)} & made) == len(call.results) == len(found[0].result.slots) else None

    def arguments(self, values: Sequence[Any]) -> tuple[Args, Kwargs]:
        """The leading arrays by position, and by keyword the rest but for known defaults."""
        given = self._note.arguments.fill(values)
        literals = {id(value) for value, atom in zip(values, self.atoms) if isinstance(atom, core.Literal)}

        def is_leading(index: int, name: Any, value: Any) -> bool:
            if self._parameters and self._parameters[name].default is not inspect.Parameter.empty:
                return False
            holds_array = any(is_array(leaf) and id(leaf) not in literals for leaf in flatten(value)[0])
            return holds_array or isinstance(name, int) or (not index and bool(self._parameters or literals))

        count = next((index for index, item in enumerate(given) if not is_leading(index, *item)), len(given))
        count = max([count, *(index + 1 for index, (name, _) in enumerate(given) if isinstance(name, int))])
        args = tuple(value for _, value in given[:count])
        return args, {name: value for name, value in given[count:] if not self._is_default(name, value, args)}

    def _is_default(self, name: str, value: Any, args: Args) -> bool:
        if name not in self._parameters or isinstance(value, jax.Array):
            return False
        default = self._parameters[name].default
        if name == "axis" and default == -1 and self.node.name != "one_hot":
            return value in (-1, (-1,), jax.numpy.ndim(args[0]) - 1)
        return value is default or (isinstance(value, int | float | str) and value == default)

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
            elif given.setdefault(slot, now) is not now or not _is_typed_like(now, was):
                return None  # as when one array was both query and key
        return [given.get(index, value) for index, value in enumerate(old)]

    def result(self, arrays: Sequence[Any]) -> Any:
        return self._note.result.fill(arrays)


def _is_typed_like(now: Any, was: Any) -> bool:
    is_value = is_array(now) or isinstance(now, int | float)
    return now is was or (is_value and describe(jax.typeof(now)) == describe(jax.typeof(was)))
