"""Recovers the call of a function as its user wrote it, from the marker that `watching.py` left.

The equations of `softmax(x, axis=0)` have one operand and no `axis`. But a replacement should get the same Python
arguments as the function did, and be able to call the original with them.
"""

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
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.running.watching import CallNote
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe


def code_of(node: Expr, eqns: Sequence[Any]) -> CodeType | None:
    """Returns the code to watch for a function's node. None if it is not found, or if there is only one parameter."""
    if node._function is not None:
        function = inspect.unwrap(node._function)
        return function.__code__ if len(inspect.signature(function).parameters) > 1 else None
    body = compat.bodies(eqns[span_of(node).start])[0].jaxpr
    line = body.debug_info.func_filename, body.debug_info.func_lineno
    tracebacks = filter(None, (eqn.source_info.traceback for eqn in body.eqns))
    codes = (code for traceback in tracebacks for code in traceback.raw_frames()[0])
    return next((code for code in codes if (code.co_filename, code.co_firstlineno) == line), None)


class NamedCall(NamedTuple):
    """A watched call, in the variables of one body."""

    note: CallNote
    atoms: Sequence[Any]  # the arrays among its arguments
    results: Sequence[Any]
    mapped: Sequence[tuple[int, ...]]  # for each of those two, the axes that `vmap`s have added; empty if not known
    slots: Sequence[int | None] = ()  # for each of `atoms`, which operand of the call's node it is

    @classmethod
    def of(cls, marker: Any) -> "NamedCall":
        """Reads the marker that ends a call."""
        note, atoms = marker.params["index"], marker.invars[1:]
        count = len(note.arguments.slots)
        return cls(note, atoms[:count], atoms[count:], marker.params["mapped"][1:])

    @classmethod
    def find(cls, node: Expr, eqns: Sequence[Any], code: CodeType | None) -> "NamedCall | None":
        """Returns the call of `code` that a node stands for, provided that the node makes each of its results."""
        span, operands = eqns[span_of(node).start : span_of(node).stop], list(map(id, span_of(node).operands))
        call = next(_calls_in(span, code), None)
        if call is None:
            return None
        # Each traced result of the call must be a different variable that the node's own equations make.
        made = {id(var) for eqn in span for var in eqn.outvars}
        if not len({*map(id, call.results)} & made) == len(call.results) == len(call.note.result.slots):
            return None
        found = [operands.index(id(atom)) if id(atom) in operands else None for atom in call.atoms]
        return call._replace(slots=call.slots or found)

    def is_mapped_whole(self, levels: int) -> bool:
        """Whether each array is known to be mapped by all those `vmap`s or, if it is an argument, by none."""
        counts = [len(axes) for axes in self.mapped]
        return set(counts[: len(self.atoms)]) <= {0, levels} and set(counts[len(self.atoms) :]) == {levels}

    def unmapped_results(self) -> list[Any]:
        """Returns the shapes and dtypes of the results for one example."""
        pairs = zip((atom.aval for atom in self.results), self.mapped[len(self.atoms) :])
        return [jax.ShapeDtypeStruct(np.delete(aval.shape, axes).tolist(), aval.dtype) for aval, axes in pairs]

    def map(self, fn: Callable[[list[Any]], list[Any]], values: Sequence[Any]) -> list[Any]:
        """Applies a function of one example's `values` under the `vmap`s that the call was under."""
        given, returned = self.mapped[: len(values)], self.mapped[len(values) :]
        front = range(len(returned[0]))
        for _ in front:
            fn = jax.vmap(fn, ([0 if axes else None for axes in given],))
        results = fn([jnp.moveaxis(x, axes[::-1], front) if axes else x for x, axes in zip(values, given)])
        return [jnp.moveaxis(x, front, axes[::-1]) for x, axes in zip(results, returned)]

    def arguments(self, values: Sequence[Any], function: Any) -> tuple[Args, Kwargs]:
        """Returns the arguments as the user wrote them, with `values` for `atoms`. `function` is None if not known."""
        literals = {id(value) for value, atom in zip(values, self.atoms) if isinstance(atom, core.Literal)}
        parameters = inspect.signature(function).parameters if function else {}
        return as_written(self.note.arguments.fill(values), parameters, literals)

    def operands(self, values: Sequence[Any], old: Sequence[Any], args: Args, kwargs: Kwargs) -> list[Any] | None:
        """Returns the operands with which the traced equations make this other call. None if they cannot make it."""
        # The new call must have the same parameters and structure as the traced one.
        before = self.note.arguments.fill(values)
        names = [name for name, _ in before]
        changes = {**dict(zip(names, args)), **kwargs}
        after = [(name, changes.get(name, value)) for name, value in before]
        (old_leaves, structure), (leaves, new_structure) = flatten(before), flatten(after)
        if len(args) > len(names) or not changes.keys() <= set(names) or structure != new_structure:
            return None
        # A leaf with an operand may change its value but not its type. Any other leaf must stay as it was.
        slots, given = dict(zip(self.note.arguments.slots, self.slots)), dict[int, Any]()
        for at, (was, now) in enumerate(zip(old_leaves, leaves)):
            if (slot := slots.get(at)) is None:
                if not is_same_setting(now, was):
                    return None
            elif given.setdefault(slot, now) is not now or not is_typed_like(now, was):
                return None  # as when one array was both query and key
        return [given.get(index, value) for index, value in enumerate(old)]


def _calls_in(eqns: Sequence[Any], code: CodeType | None) -> Iterator[NamedCall]:
    """Yields the calls of `code`, the last first. It looks into a lone `jit` whose operands are the call's arrays."""
    for eqn in reversed(eqns):
        if is_call_note(eqn) and isinstance(note := eqn.params["index"], CallNote) and note.code == code:
            yield NamedCall.of(eqn)
    if len(eqns) == 1 and compat.tag_of(eqns[0]) == "function_call":
        body = compat.bodies(eqns[0])[0].jaxpr
        indices = {id(var): index for index, var in enumerate(body.invars)}
        for call in _calls_in(body.eqns, code):
            if indices.keys() >= set(map(id, call.atoms)):
                slots = [indices[id(atom)] for atom in call.atoms]
                mapped = call.mapped if list(call.results) == list(body.outvars) else ()
                yield NamedCall(call.note, [eqns[0].invars[slot] for slot in slots], eqns[0].outvars, mapped, slots)


def as_written(
    given: Sequence[tuple[Any, Any]], parameters: Mapping[str, inspect.Parameter], literals: Collection[int]
) -> tuple[Args, Kwargs]:
    """Splits a call's values by parameter into `(args, kwargs)`, as a person would have written them.

    The leading arrays go by position and the rest by keyword, without those that equal their defaults. `literals` has
    the ids of the values that were constants in the jaxpr, which do not count as arrays.
    """

    def is_leading(index: int, name: Any, value: Any) -> bool:
        """Whether this value may go by position. The items of `*args` have an int for a name."""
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
    # Positional-only parameters and the items of `*args` have no other way.
    by_position = (name for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY)
    count = max([count, len([*by_position]), *(at + 1 for at, (name, _) in enumerate(given) if isinstance(name, int))])
    args = tuple(value for _, value in given[:count])
    return args, {name: value for name, value in given[count:] if not is_default(name, value)}


def is_same_setting(now: Any, was: Any) -> bool:
    """Whether an argument that the equations have no operand for is still what it was when they were traced."""
    return now is was or not (is_array(now) or is_array(was) or now != was)


def is_typed_like(now: Any, was: Any) -> bool:
    """Whether `now` can take the place of the operand `was` in equations that are traced already."""
    is_value = is_array(now) or isinstance(now, int | float)
    return now is was or (is_value and describe(jax.typeof(now)) == describe(jax.typeof(was)))
