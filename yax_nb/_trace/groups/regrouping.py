"""Evaluates a region with chosen equations as calls of functions, each of which gets a node.

The caller describes each group as an `Occurrence`. `Regrouper` orders the body so that a group's equations run in one
go, and makes that a call of `recorder.function`. So later edits can match it like any other call, and what they get as
the original is the model's own equations.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import Skeleton, Template, flatten, is_array, take_arrays
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace import callsites
from yax_nb._trace.folding.grouping import is_transform
from yax_nb._trace.frames import Hit, Plan
from yax_nb._trace.groups.units import Units
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.isolation import filling
from yax_nb._trace.running.named_calls import NamedCall, is_same_setting, is_typed_like
from yax_nb._trace.running.stack import OF_A_CALL
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import reached
from yax_nb._tree.nodes import preorder
from yax_nb._tree.symbols import path_text


def _same(array: Any) -> Any:
    return array


class Port(NamedTuple):
    """An array that a group takes or gives."""

    atoms: Sequence[Any]  # the equations know it by all of these
    use: tuple[int, int] | None = None  # the equation and operand, if the array is an argument in that use only
    outward: Callable[[Any], Any] = _same  # from the layout of the equations to that of the node
    inward: Callable[[Any], Any] = _same  # and back


@dataclass(eq=False)
class Occurrence:
    """One group: which units of which body it has, and how it looks as a call."""

    body: Units
    units: set[int]
    label: str
    arguments: Sequence[Port]
    call: Callable[[Sequence[Any]], tuple[Args, Kwargs]]  # from an array for each argument
    results: Sequence[Port]
    result: Template  # makes what the call returns from an array for each result
    function: Any = None  # what the user sees as its source
    signature: Any = None  # a function with the parameters that the call has, if it has named ones
    anew: Callable[..., Any] | None = None  # computes the same from the call alone, for any shapes
    mapped: NamedCall | None = None  # its call, if that is to be made with `anew`, an example at a time
    refusal: Callable[[Hit], str | None] = lambda _: None  # why an edit of the node cannot be right
    inner: "list[Occurrence]" = field(default_factory=list)  # the groups directly inside it

    @functools.cached_property
    def extras(self) -> list[Any]:
        """Inner values that are used outside: state that a module in it updates, weights that the model returns."""
        results = {id(atom) for port in self.results for atom in port.atoms}
        return [var for var in self.body.gives(self.units) if id(var) not in results]


class Regrouper(Walker):
    """A walker that runs each of `groups` as a call.

    `groups` are the outermost ones, and share no unit. `plan` is that of the edit which makes them, if any.
    """

    counts_iterations = False

    def __init__(self, recorder: Runner, plan: Plan | None, groups: Sequence[Occurrence]) -> None:
        self._recorder, self._plan = recorder, plan
        self._groups = grouped((each.body.address, each) for each in groups)
        super().__init__(rewritten=list(self._groups))
        # Number the groups of each label in the order of their first equations. That number is part of a call's name.
        nested = preorder(groups, lambda group: group.inner)
        ordered = sorted(nested, key=lambda each: (*each.body.address, (_first_equation(each), -1)))
        counts: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._numbers = {each: next(counts[each.label]) for each in ordered}

    def evaluate(self, eqns: Sequence[core.JaxprEqn], run: BodyRun) -> None:
        if groups := self._groups.get(run.address):
            self._steps(groups[0].body, range(len(groups[0].body.units)), groups, run, 0, {})
        else:
            super().evaluate(eqns, run)

    def _steps(
        self, body: Units, units: Sequence[int], groups: Sequence[Occurrence], run: BodyRun, cut: int, uses: Any
    ) -> None:
        """Runs these units of a body, with each of `groups` as one call.

        The first `cut` entries of the equations' name stacks are open already. `uses` overrides single operands, by the
        index of the equation and of the operand.
        """
        base, by_last_unit = source_info_util.current_name_stack(), {max(each.units): each for each in groups}
        if (order := body.schedule(units, [each.units for each in groups])) is None:
            raise EditError(f"Two occurrences of `{groups[0].label}` need each other's results. Group a smaller part.")
        for unit in order:
            if group := by_last_unit.get(unit):
                outside = _outer_scopes(group, cut)
                with source_info_util.set_name_stack(dataclasses.replace(base, stack=(*base.stack, *outside))):
                    self._group(group, run, cut + len(outside))
                continue
            for index in body.units[unit].eqns:
                eqn = body.jaxpr.eqns[index]
                # A note is left out if a group keeps some of its values inside.
                if is_call_note(eqn) and any(isinstance(a, core.Var) and a not in run.env for a in eqn.invars):
                    continue
                names = dataclasses.replace(base, stack=(*base.stack, *eqn.source_info.name_stack.stack[cut:]))
                args = [uses.get((index, slot), run.read(atom)) for slot, atom in enumerate(eqn.invars)]
                self.execute(eqn, index, args, run, names)

    def _group(self, group: Occurrence, run: BodyRun, cut: int) -> None:
        """Runs one group as a call, and binds its results in `run`."""
        values = [port.outward(run.read(port.atoms[0])) for port in group.arguments]
        extras: dict[int, Any] = {}  # the values of `group.extras` by index, which leave the call on the side

        def call(values: list[Any]) -> list[Any]:
            stack, step = self._recorder.stack, (self._plan, group.label)
            names, in_force = stack.names_below(step, self._numbers[group]), stack.open.frame.in_force
            for hit in stack.due(names, in_force, OF_A_CALL):
                if reason := group.refusal(hit):
                    raise EditError(f"`{hit.action.label}` cannot stand at {self._where(group)}: {reason}.")
                if group.extras and not extras and hit.action is not hit.action.ungated:  # both branches must have them
                    extras.update(self._extras(group, run, cut))
            # Calling the function anew would pass by the edits of its equations.
            anew = None if stack.due(names, in_force, OF_A_CALL, equations=True) else group.anew
            original = functools.partial(self._original_call, group, values, run, cut, extras, anew)
            fn = group.anew if group.mapped and group.anew else original
            with filling(extras) if group.extras else contextlib.nullcontext():
                out = self._recorder.function(
                    group.label,
                    step,
                    fn,
                    *group.call(values),
                    is_group=True,
                    names=names,
                    function=group.function,
                    signature=group.signature,
                    line=callsites.line_in(group.body.first(min(group.units)).source_info.traceback),
                )
            leaves = flatten(out)[0]
            if len(leaves) != len(group.result.statics):
                raise self._misfit(group, out)
            return [leaves[slot] for slot in group.result.slots]

        results = group.mapped.map(call, values) if group.mapped else call(values)
        if group.extras and not extras:  # the replacement has not called it
            extras.update(self._extras(group, run, cut))
        run.env.update((var, extras[at]) for at, var in enumerate(group.extras))
        # The equations after the group are traced already, so each result must have its old type.
        for port, result in zip(group.results, results):
            for atom in (atom for atom in port.atoms if isinstance(atom, core.Var)):
                like: Any = jax.eval_shape(port.outward, atom.aval) if port.outward is not _same else atom.aval
                if not is_array(result) or (result.shape, result.dtype) != (like.shape, like.dtype):
                    raise self._misfit(group, group.result.fill(results))
                if group.body.makers.get(atom) in group.units:
                    run.env[atom] = port.inward(result)

    def _original_call(
        self,
        group: Occurrence,
        values: Sequence[Any],
        outer: BodyRun,
        cut: int,
        extras: dict[int, Any],
        anew: Callable[..., Any] | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs a group's own equations on these arguments, or `anew` if they do not fit. Fills in `extras`."""
        if (given := _bindings(group, values, args, kwargs)) is None:
            if anew is None:
                raise EditError(
                    f"The original {self._where(group)} was traced for its shapes, dtypes and settings, and cannot "
                    "be given others. Edit the module that holds it, or use `call`."
                )
            return anew(*args, **kwargs)
        run = outer.fork()
        run.env.update((key, value) for key, value in given.items() if not isinstance(key, tuple))
        self._steps(group.body, sorted(group.units), group.inner, run, cut, given)
        extras.update(enumerate(map(run.read, group.extras)))
        return group.result.fill(port.outward(run.read(port.atoms[0])) for port in group.results)

    def _extras(self, group: Occurrence, outer: BodyRun, cut: int) -> dict[int, Any]:
        """Computes a group's extras from the unedited equations, running only those that they need."""
        makers, run = (group.body.makers[var] for var in group.extras), outer.fork()
        needed = reached(makers, lambda unit: group.body.needs(unit) & group.units)
        self._steps(group.body, sorted(needed), (), run, cut, {})
        return dict(enumerate(map(run.read, group.extras)))

    def _where(self, group: Occurrence) -> str:
        return f"`{group.label}` in {path_text(self._recorder.stack.open.frame.path) or 'the top level'}"

    def _misfit(self, group: Occurrence, out: Any) -> EditError:
        return EditError(
            f"The replacement of {self._where(group)} returns {Skeleton.of(out)}, but the equations after it were "
            "traced for the old type. Return that, or edit the module that holds it."
        )


def _bindings(group: Occurrence, values: Sequence[Any], args: Args, kwargs: Kwargs) -> dict[Any, Any] | None:
    """Returns the values with which the equations make this call, by variable or use. None if they cannot make it."""
    places = [jax.ShapeDtypeStruct((), bool) for _ in values]  # only to see where each goes
    (old, structure), (new, now) = flatten(group.call(places)), flatten((args, kwargs))
    if structure != now:
        return None
    ports, given = dict(zip(map(id, places), zip(group.arguments, values))), dict[Any, Any]()
    for was, leaf in zip(old, new):
        if id(was) not in ports:
            if not is_same_setting(leaf, was):
                return None
            continue
        port, value = ports[id(was)]
        if leaf is not value and (isinstance(port.atoms[0], core.Literal) or not is_typed_like(leaf, value)):
            return None
        for key in [port.use] if port.use else [atom for atom in port.atoms if isinstance(atom, core.Var)]:
            if given.setdefault(key, (port, leaf))[1] is not leaf:
                return None  # one array was two of its arguments
    return {key: port.inward(leaf) for key, (port, leaf) in given.items()}


def _outer_scopes(group: Occurrence, cut: int) -> tuple[Any, ...]:
    """Returns the user's scopes around all of a group, which stay around its node.

    Those within a transform stay inside the node. The first `cut` entries are open already, and are left out.
    """
    body = group.body
    stack = body.first(min(group.units)).source_info.name_stack.stack
    scopes = [body.scopes(unit) for unit in group.units]
    shared = [entries[0] for entries in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*scopes))]
    plain = tuple(itertools.takewhile(lambda entry: not is_transform(entry), stack))
    stop = max((at + 1 for at, entry in enumerate(plain) if entry in shared), default=0)
    stacks = (eqn.source_info.name_stack.stack for eqn in body.eqns(group.units))
    return plain[cut:stop] if all(each[:stop] == plain[:stop] for each in stacks) else ()


def _first_equation(group: Occurrence) -> int:
    return group.body.units[min(group.units)].eqns[0]


def positional(arrays: Sequence[Any]) -> tuple[Args, Kwargs]:
    """Returns a call that has each array as a positional argument."""
    return tuple(arrays), {}


def bare(count: int) -> Template:
    """Returns the template of a result that is one array, or a tuple of `count` arrays."""
    return take_arrays(0 if count == 1 else (0,) * count, lambda _: True)[1]


# The user's `jax.named_scope`s as groups.


def scopes_in(body: Units, units: Sequence[int], weights: Container[Any] = (), depth: int = 0) -> Iterator[Occurrence]:
    """Yields the outermost scopes among these units. Each takes what it reads as its arguments, but for `weights`."""
    # Each `with` makes an entry of its own, so like scopes that follow each other stay apart.
    for entry, run in itertools.groupby(units, lambda unit: [*map(id, body.scopes(unit)[depth : depth + 1])]):
        if entry:
            inside = list(run)
            name, members = body.scopes(inside[0])[depth].name, set(inside)
            given = [Port([var]) for var in body.reads(members) if var not in weights]
            made = [Port([var]) for var in body.gives(members)]
            found = Occurrence(body, members, name, given, positional, made, bare(len(made)))
            found.inner = list(scopes_in(body, inside, weights, depth + 1))
            if all(map(body.transforms, inside)):
                found.refusal = refuse_functions
            yield found


def refuse_functions(hit: Hit) -> str | None:
    """The `refusal` of a group under its owner's `vmap`. It objects to actions that run a function of the user's."""
    if getattr(hit.action.ungated, "source", None) is None:
        return None
    return (
        "it runs under a `jax.vmap` that its own caller applies, so your function would see whole batches. Trace "
        "the function of one example, and map the edited Mox"
    )
