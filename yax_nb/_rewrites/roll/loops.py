"""As `jax.core.eval_jaxpr`, but stretches of equations that are alike run as the iterations of one `scan`.

For each operand in the first stretch there is a column: that operand in every stretch. A column is one value, which
the body closes over; or what the stretch before has made, a carry; or values from outside, which are stacked.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.likeness import are_equal
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import BodyRun, Splice, Walker
from yax_nb._jaxpr.wiring import Constant, is_seed, operand_texts
from yax_nb._rewrites.roll.comparing import Seeds, Unlike, require_alike

Stretches = Sequence[Sequence[int]]  # for each iteration, the indices of its equations
Slot = tuple[int, int]  # a value that a stretch makes: the number of the step, and of the result


# One equation each, by which a loop finds the stack behind its layers and never slices it.
@jax.jit
def yax_unstack(stack: Any) -> list[Any]:
    return [lax.index_in_dim(stack, index, keepdims=False) for index in range(len(stack))]


@jax.jit
def yax_stack(layers: Sequence[Any]) -> Any:
    return jnp.stack(layers)


class _PendingSlice(NamedTuple):
    """A slice that has not been taken yet."""

    stack: Any
    position: int


class RolledEvaluation:
    """The evaluation of one body. Call `loop` for each run of stretches in turn, and then `finish`."""

    def __init__(self, body: compat.Body, args: Sequence[Any] = ()) -> None:
        self.jaxpr, self.eqns = body.jaxpr, body.jaxpr.eqns
        self.env: dict[Any, Any] = dict(zip(body.jaxpr.constvars, body.consts))
        self.env.update(zip(body.jaxpr.invars, args))
        self.constants = {
            var for var, value in self.env.items() if not isinstance(value, jax.core.Tracer | _PendingSlice)
        }
        # For each `jit` or `remat` with loops in its body, what evaluates that.
        self.nested: dict[int, Callable[[RolledEvaluation], list[Any]]] = {}
        self.aliases: dict[Any, Any] = {}  # the results of the markers in loops -> what they mark
        self.pending = dict.fromkeys(range(len(self.eqns)))  # the equations that have not run yet, as an ordered set
        self.names = source_info_util.current_name_stack()
        self.has_joined = False  # equations between the stretches went into a loop
        self._slices: dict[Any, Any] = {}  # the pending slices that have been taken, by variable

    def loop(self, stretches: Stretches) -> Sequence[int]:
        """Runs all up to the last stretch, but for what has to wait for the loop's results. Returns the loop's body."""
        stretches = self._with_joints(stretches)
        inside = {index for stretch in stretches for index in stretch}
        waiting = set(self._dependent(inside, stop=max(inside)))
        for index in [index for index in self.pending if index < max(inside) and index not in inside]:
            if self.eqns[index].effects and index > min(inside):
                raise Unlike(self.eqns[index], 1, "an effect after it", "would have to run before that")
            if index not in waiting:
                self._run(index)
        for index in inside:
            del self.pending[index]
        _Loop(self, stretches).run()
        return stretches[0]

    def finish(self) -> list[Any]:
        """Runs the remaining equations, and returns the body's results."""
        for index in list(self.pending):
            self._run(index)
        return list(map(self.read, self.jaxpr.outvars))

    def resolve(self, atom: Any) -> Any:
        """Returns what a marker in a loop marks, if `atom` is the result of one, and otherwise `atom`."""
        return self.aliases.get(atom, atom) if isinstance(atom, core.Var) else atom

    def read(self, atom: Any) -> Any:
        """Returns an atom's value. A pending slice is taken now, and only once."""
        if isinstance(atom := self.resolve(atom), core.Literal):
            return atom.val
        if isinstance(value := self.env[atom], _PendingSlice) and atom not in self._slices:
            self._slices[atom] = lax.index_in_dim(*value, keepdims=False)
        return self._slices.get(atom, value)

    def stacked(self, atoms: Sequence[Any]) -> Any:
        """Returns these values as one array. If they are all the layers of a stack, that is the stack itself."""
        found: list[Any] = [self.env[x] if isinstance(x, core.Var) else None for x in map(self.resolve, atoms)]
        in_order = (
            isinstance(x, _PendingSlice) and x.stack is found[0].stack and x.position == i for i, x in enumerate(found)
        )
        if all(in_order) and len(found[0].stack) == len(found):
            return found[0].stack
        return jnp.stack(list(map(self.read, atoms)))

    def _run(self, index: int) -> None:
        """Runs one equation outside any loop. Unstacking only makes pending slices, which a loop may never need."""
        del self.pending[index]
        eqn = self.eqns[index]
        name = eqn.params["name"] if eqn.primitive.name == "jit" else None
        with source_info_util.user_context(
            eqn.source_info.traceback, name_stack=self.names + eqn.source_info.name_stack
        ):
            if name == "yax_unstack":
                values: Sequence[Any] = [_PendingSlice(self.read(eqn.invars[0]), at) for at in range(len(eqn.outvars))]
            elif name == "yax_stack":
                values = [self.stacked(eqn.invars)]
            elif index in self.nested:
                args = [self.env[x] if isinstance(x, core.Var) else x.val for x in map(self.resolve, eqn.invars)]
                descent = _Descent(index, lambda body: self.nested[index](RolledEvaluation(body, args)))
                values = descent.bind(eqn, index, [], BodyRun(()))
            else:
                values = compat.bind(eqn, list(map(self.read, eqn.invars)))
        self.env.update(zip(eqn.outvars, values))

    def _dependent(self, inside: set[int], stop: int) -> Iterator[int]:
        """Yields the other pending equations, up to `stop`, that need a result of those `inside`.

        On the way it adds the markers among those `inside` to `aliases`.
        """
        made: set[Any] = set()
        for index in itertools.takewhile(lambda index: index <= stop, self.pending):
            eqn = self.eqns[index]
            if index in inside and eqn.primitive is marker_p:
                self.aliases[eqn.outvars[0]] = self.resolve(eqn.invars[0])
            elif index in inside or any(isinstance(x, core.Var) and x in made for x in map(self.resolve, eqn.invars)):
                made.update(eqn.outvars)
                if index not in inside:
                    yield index

    def _with_joints(self, stretches: Stretches) -> Stretches:
        """Adds to each stretch the equations after it, if the next one needs them, as in `x = x + block(x)`."""
        inside = {index for stretch in stretches for index in stretch}
        dependent = list(self._dependent(inside, stop=len(self.eqns)))
        made = {var for index in dependent for var in self.eqns[index].outvars}
        read = (self.resolve(atom) for index in inside for atom in self.eqns[index].invars)
        if not any(isinstance(atom, core.Var) and atom in made for atom in read):
            return stretches
        self.has_joined = True
        bounds = itertools.pairwise([*(stretch[0] for stretch in stretches), len(self.eqns)])
        joints = [[index for index in dependent if start < index < stop] for start, stop in bounds]
        joints[-1] = joints[-1][: len(joints[0])]  # the rest of the model depends on the last stretch too
        return [sorted([*stretch, *joint]) for stretch, joint in zip(stretches, joints)]


class _Descent(Walker):
    """Issues one equation anew, with a body that closes over its operands."""

    def __init__(self, index: int, evaluate: Callable[[compat.Body], list[Any]]) -> None:
        super().__init__()
        self.opened, self._evaluate = {((), index)}, evaluate

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        return self._evaluate(body)


class _LoopInput(NamedTuple):
    """A column, as the body gets it."""

    kind: str  # shared, carried or stacked
    number: int


class _Loop:
    """One `scan`. Making it compares the stretches and sorts their operands into columns, and `run` issues it."""

    def __init__(self, outer: RolledEvaluation, stretches: Stretches) -> None:
        self.outer, self.first, self.length, eqns = outer, stretches[0], len(stretches), outer.eqns
        # Each stretch's equations, without the markers.
        self.steps = [[index for index in each if eqns[index].primitive is not marker_p] for each in stretches]
        # For each variable that a stretch makes: the number of that stretch, and the variable's slot in it.
        self.slots: dict[Any, tuple[int, Slot]] = {
            var: (row, (step, at))
            for row, steps in enumerate(self.steps)
            for step, index in enumerate(steps)
            for at, var in enumerate(eqns[index].outvars)
        }
        self.seeds: Seeds = {}
        self.columns: dict[str, list[Sequence[Any]]] = {"shared": [], "carried": [], "stacked": []}
        self.inputs: dict[tuple[int, int], _LoopInput] = {}  # by the equation of the first stretch, and its operand
        self._known: dict[tuple[Any, ...], _LoopInput] = {}  # by kind and atoms, so that a column is passed only once
        marks = [[index for index in each if eqns[index].primitive is marker_p] for each in stretches]
        # The arguments of the calls in the stretches. Unlike other constants, these may differ between stretches.
        self._arguments = {
            atom
            for index in itertools.chain(*marks)
            if eqns[index].params["role"] == "in" and isinstance(atom := outer.resolve(eqns[index].invars[0]), core.Var)
        }
        # First what they compute: once one has a step more, its results seem to be wired otherwise too.
        for indices in itertools.zip_longest(*self.steps):
            require_alike([None if index is None else eqns[index] for index in indices], indices[0], self.seeds)
        for indices in zip(*self.steps):
            for operand, atoms in enumerate(zip(*(eqns[index].invars for index in indices))):
                if found := self._input(eqns[indices[0]], operand, list(map(outer.resolve, atoms))):
                    self.inputs[indices[0], operand] = found
        for number, index in enumerate(marks[0]):
            self._place_marker(index, [each[number] for each in marks if len(each) == len(marks[0])])

    def _slot(self, atom: Any) -> tuple[int, Slot] | None:
        return self.slots.get(atom) if isinstance(atom, core.Var) else None

    def _input(self, eqn: core.JaxprEqn, operand: int, column: Sequence[Any]) -> _LoopInput | None:
        """Returns how the body gets the column of one operand. Raises `Unlike` if no loop can provide it.

        Returns None if no input is needed: each stretch makes the operand itself, or all have the same literal.
        """
        slots = list(map(self._slot, column))
        # What stretches make must come from the same slot each time, of the stretch itself or of the one before.
        if any(slots):
            is_own = slots[0] is not None
            lead = slots[0] or slots[1]
            for row, slot in enumerate(slots[1:], 1):
                if lead is None or slot != (row if is_own else row - 1, lead[1]):
                    source = "its own work" if is_own else "outside the blocks"
                    raise Unlike(
                        eqn, row, f"an operand from {source}", "one from an earlier block that no loop carries"
                    )
            return None if is_own else self._add("carried", column)
        # Constants must be equal, unless they are seeds or were passed to the blocks.
        if all(isinstance(atom, core.Literal) or atom in self.outer.constants for atom in column):
            values = list(map(self.outer.read, column))
            is_given = is_seed(eqn, operand) or all(isinstance(x, core.Var) and x in self._arguments for x in column)
            if not (row := next((row for row, value in enumerate(values) if not are_equal(values[0], value)), 0)):
                return None if isinstance(column[0], core.Literal) else self._add("shared", column[:1])
            if not is_given:
                raise Unlike(eqn, row, *operand_texts(eqn, Constant(values[0]), Constant(values[row])))
        if all(atom is column[0] for atom in column):
            return self._add("shared", column[:1])
        if isinstance(column[0].aval, jax.ref.AbstractRef):
            raise Unlike(eqn, 1, "a `jax.Ref`", "another, and refs cannot be stacked")
        return self._add("stacked", column)

    def _add(self, kind: str, column: Sequence[Any]) -> _LoopInput:
        """Returns the input for a column, which is added if it is new."""
        key = kind, *map(id, column)
        if key not in self._known:
            self._known[key] = _LoopInput(kind, len(self.columns[kind]))
            self.columns[kind].append(column)
        return self._known[key]

    def _place_marker(self, index: int, indices: Sequence[int]) -> None:
        """Finds inputs for the operands of the first stretch's marker at `index`. `indices` has its twin in each.

        Markers compute nothing, and need not agree: one stretch may be handed state that only another reads. So an
        operand that fits no column is shared.
        """
        outer, eqn = self.outer, self.outer.eqns[index]
        for operand, atom in enumerate(map(outer.resolve, eqn.invars)):
            if isinstance(atom, core.Literal) or atom in self.slots:
                continue
            column = [outer.resolve(outer.eqns[each].invars[0]) for each in indices] if not operand else []
            found = None
            if (
                isinstance(layer := outer.env[atom], _PendingSlice)
                and layer.position == 0
                and len(layer.stack) == self.length
            ):
                layers = (
                    var for var, x in outer.env.items() if isinstance(x, _PendingSlice) and x.stack is layer.stack
                )
                known = [each for each in self.columns["stacked"] if each[0] is atom]
                found = self._add("stacked", known[0] if known else list(layers))
            elif len(column) == self.length and all(each.aval == atom.aval for each in column):
                with suppress(Unlike):
                    found = self._input(eqn, operand, column)
            self.inputs[index, operand] = found or self._add("shared", [atom])

    def run(self) -> None:
        """Issues the scan, and gives the outer evaluation those values of the stretches that it still needs."""
        outer, eqns = self.outer, self.outer.eqns
        carried = [self.slots[column[1]][1] for column in self.columns["carried"]]
        atoms = itertools.chain(outer.jaxpr.outvars, *(eqns[index].invars for index in outer.pending))
        wanted = {atom: found for atom in map(outer.resolve, atoms) if (found := self._slot(atom))}
        # A wanted value comes out as the final carry if it can, and otherwise as a layer of the scan's stacked results.
        collected = sorted({slot for row, slot in wanted.values() if row < self.length - 1 or slot not in carried})
        # The loop stands where the stretches did, and only their own scopes go inside.
        scopes = [
            eqns[index].source_info.name_stack for index in (*self.first, *(each[0] for each in self.steps if each))
        ]
        depth = sum(1 for _ in itertools.takewhile(lambda row: len(set(row)) == 1, zip(*(s.stack for s in scopes))))

        def body(carry: list[Any], xs: Any) -> tuple[list[Any], list[Any]]:
            made = self._iterate({"shared": shared, "carried": carry, "stacked": xs[0]}, xs[1], depth)
            return [made[slot] for slot in carried], [made[slot] for slot in collected]

        with source_info_util.set_name_stack(outer.names + replace(scopes[0], stack=scopes[0].stack[:depth])):
            shared, start = ([outer.read(column[0]) for column in self.columns[kind]] for kind in ("shared", "carried"))
            xs = list(map(self._stack, self.columns["stacked"])), [values for _, values in self.seeds.values()]
            last, layers = lax.scan(body, start, xs, length=self.length)
        for var, (row, slot) in wanted.items():
            is_last = row == self.length - 1 and slot in carried
            outer.env[var] = last[carried.index(slot)] if is_last else _PendingSlice(layers[collected.index(slot)], row)

    def _stack(self, column: Sequence[Any]) -> Any:
        if all(isinstance(atom, core.Literal) for atom in column):
            return np.array([atom.val for atom in column], column[0].aval.dtype)
        return self.outer.stacked(column)

    def _iterate(self, given: dict[str, Sequence[Any]], seeds: Sequence[Any], depth: int) -> dict[Slot, Any]:
        """Runs the first stretch on these inputs, and returns what it makes. `depth` of its scopes are open already."""
        walker = Walker({place: _seeded(place[1], eqn, x) for (place, (eqn, _)), x in zip(self.seeds.items(), seeds)})
        run, names, made = BodyRun(()), source_info_util.current_name_stack(), dict[Slot, Any]()
        passed: dict[Any, _LoopInput | None] = {}  # what the result of a marker is, if that is an input

        def read(index: int, operand: int, atom: Any) -> Any:
            found = self.inputs.get((index, operand))
            if found is None:
                return run.read(atom) if isinstance(atom, core.Literal) or atom in run.env else self.outer.read(atom)
            is_marked = isinstance(atom, core.Var) and passed.get(atom) == found
            return run.env[atom] if is_marked else given[found.kind][found.number]

        for index in self.first:
            eqn = self.outer.eqns[index]
            own, args = eqn.source_info.name_stack, [read(index, *item) for item in enumerate(eqn.invars)]
            walker.execute(eqn, index, args, run, names + replace(own, stack=own.stack[depth:]))
            is_marker = eqn.primitive is marker_p
            if is_marker:
                passed[eqn.outvars[0]] = self.inputs.get((index, 0))
            if not is_marker or eqn.params["role"] == "out":  # a result goes on as its outermost call has marked it
                slots = (self._slot(self.outer.resolve(var)) for var in eqn.outvars)
                made.update((slot[1], run.env[var]) for slot, var in zip(slots, eqn.outvars) if slot)
        return made


def _seeded(index: int, eqn: core.JaxprEqn, seed: Any) -> Splice:
    """Returns a splice that folds `seed` into the key, in place of the equation's own constant."""
    return Splice(index + 1, eqn.invars, eqn.outvars, lambda _, original, operands: original(operands[0], seed))
