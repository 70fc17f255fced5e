"""Swaps stored weights for plain kernels: around the traced function, or else around a call of a module.

The function is the better boundary, since then every use of a kernel is decoded, also a penalty outside the model.
But a function that trains or returns the weights must get them as they are stored, or its gradient would be that of
the plain kernel. Its boundaries are the outermost calls of its modules. The same holds one level down for a method
that hands out its own modules.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Host, Kwargs, ModuleHome, homes_below
from yax_nb._frameworks.objects import is_followed
from yax_nb._frameworks.pytrees import is_atomic, is_tracer
from yax_nb._frameworks.registry import is_box, is_module, is_object
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.wiring import Wiring
from yax_nb._trace.forms.form import Form, FormOrder, Read
from yax_nb._trace.forms.interpreter import Interpreter, type_of
from yax_nb._trace.forms.lazy import KERNEL, BoundKernel, Computed, Lazy
from yax_nb._trace.frames import CallName, Plan
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.isolation import Inner
from yax_nb._trace.running.stack import WHOLE_PROGRAM
from yax_nb._trace.running.standins import StandIns
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys, starts_with, starts_with_any


class _Due(NamedTuple):
    """A form that a call has yet to apply. Its paths start at the module that is called, or at the model's root."""

    form: Form
    depth: int  # of the program that its plan is in
    path: KeyPath  # of the kernel
    home: KeyPath  # of the module that holds the form's arrays


_HANDS_OUT_WEIGHTS = object()  # in place of the result of a call that cannot be a boundary


class Boundaries:
    """Knows which forms of a running trace have been applied, and applies the others at the first chance."""

    def __init__(self, recorder: Runner) -> None:
        self._recorder, self._stack = recorder, recorder.stack
        self.inputs: dict[int, KeyPath] = {}  # the place of each array of the traced call, by its id
        self._tables: dict[int, tuple[Any, Mapping[Hashable, list[tuple[Form, KeyPath]]]]] = {}
        self.kept: dict[Form, str] = {}  # see `Interpreter.kept`
        self.plain: Wiring | None = None  # of the traced function on plain kernels

    def around_function(self, run: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs the function of the innermost program, as the boundary of its forms if it can be that."""
        *outer, program = self._stack.open.programs
        forms = [form for plan in program.plans for form in plan.forms if not form.is_local]
        # Edits of a caller's may have changed what is stored, and only a module's boundary sees the forms of both.
        if program.attachment or any(each.plans for each in outer) or not all(form.kernel.root for form in forms):
            return run(host, args, kwargs)
        # Find the forms of each model whose params are among the arguments, by their places there.
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        roots = {form.kernel.root or (): form.kernel.calls for form in forms}
        values, changes, covered = dict[KeyPath, Any](), dict[KeyPath, Any](), set[Form]()
        for root, calls in roots.items():
            if (params := paths.read(arguments, root)) is not None:
                family, top = next(iter(calls))
                names = (*(CallName() for _ in outer), CallName((family, ()), top=top))
                due = [each for each in self.due(names, None) if each.form.kernel.root == root]
                lazies, swaps = self._lazy_values(due, (), (), functools.partial(paths.read, params), names)
                values |= {(*root, *path): value for path, value in lazies.items()}
                changes |= {(*root, *path): value for path, value in swaps.items()}
                covered.update(each.form for each in due)
        if not values:
            return run(host, args, kwargs)
        out = self._run(values, changes, covered, functools.partial(self._restarted, run), None, args, kwargs)
        if out is _HANDS_OUT_WEIGHTS:
            return self._restarted(run, None, args, kwargs)
        self._stack.open.frame.decodes = covered
        return out

    def _restarted(self, run: Inner, host: None, args: Args, kwargs: Kwargs) -> Any:
        """Runs the function with its counts reset, so that its calls get the names that they have with no boundary."""
        self._stack.open.restart()
        return run(host, args, kwargs)

    def around_module(
        self, due: Sequence[_Due], names: Sequence[CallName], run: Inner, host: Host, args: Args, kwargs: Kwargs
    ) -> Any:
        """Runs a call of a module with the forms that are `due` there."""
        values, changes = self._lazy_values(due, host.path, host.homes, host.read, names)
        out = self._run(values, changes, {each.form for each in due}, run, host, args, kwargs) if values else None
        if not values or out is _HANDS_OUT_WEIGHTS:
            return run(host, args, kwargs)
        if top := self._stack.top(host.model):  # the interpreter tells only the outermost calls that it has run
            lazies = (item for path, value in values.items() if isinstance(value, Lazy) for item in value.chain(path))
            top.forms |= {(path, lazy.form): lazy.stack for path, lazy in lazies}
        return out

    def stores_in_other_layout(self, names: Sequence[CallName], host: Host) -> bool:
        """Whether the module itself has a kernel that it could not declare."""
        return any(each.form.has_other_layout and not each.home for each in self.due(names, host))

    def due(self, names: Sequence[CallName], host: Host | None) -> list[_Due]:
        """Returns the forms at and below a module that no call around it has applied."""
        due: dict[Form, _Due] = {}
        for depth, (program, name) in enumerate(zip(self._stack.open.programs, names)):
            for form, path in self._table(program.plans).get(name.place, ()):
                start = len(name.place[1])
                each = _Due(form, depth, path[start:], form.home(path)[start:])
                if form.is_by_call and (name.family, name.top) not in form.kernel.calls:
                    continue
                if form.is_local and (host is None or each.home):
                    continue
                if form not in self._stack.decodes or (host and self._is_still_stored(each, host)):
                    due.setdefault(form, each)
        return list(due.values())

    def _is_still_stored(self, due: _Due, host: Host) -> bool:
        """Whether this call runs on other weights than the boundary around it has decoded, such as an average."""
        if due.home and self._stack.top(host.model):
            return False
        if due.form.name:
            return bool(jax.tree.leaves(host.read((*host.path, *due.home, due.form.name))))
        kernel = paths.contents(host.read((*host.path, *due.path)))
        return isinstance(kernel, dict) or id(kernel) in self.inputs

    def _table(self, plans: Sequence[Plan]) -> Mapping[Hashable, list[tuple[Form, KeyPath]]]:
        """Returns the forms at and below each module, by its family and path. Each comes with its kernel's path."""
        if id(plans) not in self._tables:
            table: dict[Hashable, list[tuple[Form, KeyPath]]] = defaultdict(list)
            for form in (form for plan in plans for form in plan.forms):
                for family in {family for family, _ in form.kernel.calls}:
                    for path in form.kernel.paths:
                        home = form.home(path)
                        for length in range(len(home) + 1):
                            if starts_with(path, home[:length]):
                                table[family, home[:length]].append((form, path))
            self._tables[id(plans)] = plans, table
        return self._tables[id(plans)][1]

    def _ages(self) -> dict[Plan, int]:
        """Numbers the plans in force, the earliest first. Inner programs were edited before outer ones."""
        plans = (plan for program in reversed(self._stack.open.programs) for plan in program.plans)
        return {plan: age for age, plan in enumerate(plans)}

    def _lazy_values(
        self, due: Sequence[_Due], start: KeyPath, homes: tuple[ModuleHome, ...], read: Read, names: Sequence[CallName]
    ) -> tuple[dict[KeyPath, Any], dict[KeyPath, Any]]:
        """Returns the lazy value of each kernel, and the changes with which the model sees a plain one there."""
        ages, values, changes = self._ages(), dict[KeyPath, Any](), dict[KeyPath, Any]()
        # A form is void if a later edit has put a new module in the place of its own.
        added = [
            (ages[plan], name.place[1], own)
            for program, name in zip(self._stack.open.programs, names)
            for plan in program.plans
            for own in plan.added_in(name)
        ]
        for each in sorted(due, key=lambda each: decoding_order(each.form, ages[each.form.plan])):
            form, path, home = each.form, (*start, *each.path), (*start, *each.home)
            later = ((known, own) for age, known, own in added if age > ages[form.plan])
            # Going up `height` levels from the form's home gives the module that its edit selected.
            is_renewed = any(starts_with_any((*at, *each.home)[: -form.height or None], own) for at, own in later)
            if is_renewed:
                continue
            # A later edit may have dropped the kernel, and left empty bundles that the model must not see.
            if not jax.tree.leaves(holder := read(path)):
                husks = (path, (*home, form.name))
                changes |= {at: DROP for at in husks if read(at) is not None and not jax.tree.leaves(read(at))}
                continue
            # Wrap this form around what the earlier ones have made of the kernel, and hide the form's own arrays.
            value = values.get(path, paths.contents(holder))
            if isinstance(value, dict):  # its arrays may have forms of their own
                value = {name: values.pop((*path, name), part) for name, part in value.items()}
            found = BoundKernel(
                form, path, home, homes_below(homes, each.home), each.depth, _names(form, path, home, read)
            )
            values[path] = (_computed if form.kernel.is_computed else form.lazy)(found, value, read)
            if form.name:
                changes[*home, form.name] = DROP
        for path, value in values.items():
            changes[path] = _plain_holder(read(path), value)
        return values, changes

    def _run(
        self,
        values: Mapping[KeyPath, Any],
        changes: Mapping[KeyPath, Any],
        covered: set[Form],
        run: Inner,
        host: Host | None,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Traces a call on plain kernels, and evaluates it on the lazy `values`. `covered` are their forms.

        Returns the call's result. If the call cannot be a boundary, returns `_HANDS_OUT_WEIGHTS` and changes nothing.
        """
        own_paths = {path for form in covered for path in form.kernel.paths} if host is None else set()
        hands_out = False

        def call(host: Any, args: Args, kwargs: Kwargs) -> Any:
            nonlocal hands_out
            with jax.named_scope(WHOLE_PROGRAM):
                out = run(host, args, kwargs)
            hands_out = _has_weights(out, own_paths)
            return None if hands_out else out

        with self._applying(covered):
            traced = StandIns(changes, call, host, args, kwargs)
        body = traced.body
        if hands_out or (host is None and traced.written):  # a function may write, as an optimiser does
            _require_no_own_use(body, traced.paths, host)
            traced.rewind()
            return _HANDS_OUT_WEIGHTS
        # Keep the wiring of the plain function, which `Recording.has_same_model` compares.
        if host is None and len(self._stack.open.programs) == 1:
            places = {
                var: self.inputs.get(id(x), ()) for var, x in zip(body.jaxpr.constvars, body.consts) if is_tracer(x)
            }
            self.plain = wiring_by_place(body, places | dict(zip(body.jaxpr.invars, traced.paths)))
            del self.plain.steps[-1].operands[-len(traced.paths) :]  # what it has left of the stand-ins
        interpreter = Interpreter(self._recorder, self._ages())
        with self._applying(covered):
            out = traced.finish(interpreter, [values[path] for path in traced.paths], interpreter.whole)
        self.kept |= interpreter.kept
        return out

    @contextmanager
    def _applying(self, forms: set[Form]) -> Iterator[None]:
        """Notes that these forms are applied until the block ends, so that no call inside applies them again."""
        before = self._stack.decodes
        self._stack.decodes = before | forms
        try:
            yield
        finally:
            self._stack.decodes = before


def wiring_by_place(body: compat.Body, places: Mapping[Any, KeyPath]) -> Wiring:
    """Returns a body's wiring, with each input named by its place among the arguments, or by that of its box."""
    return Wiring(body, {var: place[:-1] if place[-1:] == ("value",) else place for var, place in places.items()})


def decoding_order(form: Form, age: int) -> tuple[int, int]:
    """Returns a sort key for the forms of one kernel.

    What was stored last is decoded first. Roundings and adapters come after that, as they were made.
    """
    return form.order, -age if form.order is FormOrder.STORED else age


def _names(form: Form, path: KeyPath, home: KeyPath, read: Read) -> dict[str, Any]:
    """Returns the axis names in the boxes of a form's parts, which the tree shows."""
    own = read((*home, form.name) if form.name else path)
    boxes = {KERNEL: read(path), **(own if isinstance(own, Mapping) else {})}
    return {name: box.names for name, box in boxes.items() if is_box(box) and hasattr(box, "names")}


def _computed(found: BoundKernel, value: Any, read: Read) -> Computed:
    """Takes the place of `form.lazy` for a kernel that the model computes, whose form must wait for the product."""
    before = value if isinstance(value, Computed) else Computed(value, lambda operand: operand)
    layer, own = found.form.kernel.matrices.shape, read((*found.home, found.form.name))

    def wrap(operand: Any) -> Any:
        return found.form.lazy(found, before.wrap(operand), lambda _: own) if operand.shape == layer else operand

    return Computed(before.value, wrap)


def _plain_holder(stored: Any, value: Lazy | Computed) -> Any:
    """Returns the box or variable that the model expects, with an abstract array."""
    if isinstance(value, Computed):
        return paths.refilled(stored, jax.typeof(value.value))
    outer = next((each for _, each in value.chain() if each.form.has_other_layout), None)
    if outer is None:
        return paths.refilled(stored, type_of(value))
    kernel = outer.form.kernel
    holder = paths.refilled(kernel.like, type_of(value))
    for _ in range(len(outer.stack.axes) - len(kernel.stack.axes)):  # `roll` has stacked it since
        holder = kernel.framework.with_axis(holder, 0)
    return holder


def _has_weights(out: Any, own_paths: set[KeyPath]) -> bool:
    """Whether a result holds a part of a model, or an array under a kernel's own path, as a tree of weights does."""
    for keys, leaf in jax.tree.leaves_with_path(out, is_leaf=lambda leaf: is_atomic(leaf) or is_module(leaf)):
        path = plain_keys(keys)
        if is_object(leaf) or is_followed(leaf):
            return True
        if any(path[at:] in own_paths or path[at:-1] in own_paths for at in range(len(path))):
            return True
    return False


def _require_no_own_use(body: compat.Body, kernels: Sequence[KeyPath], host: Host | None) -> None:
    """Refuses a method that hands out weights and also computes with a kernel of its own module.

    The modules inside such a call can be boundaries in its place, but only for their own kernels.
    """
    read = {id(atom) for eqn in body.jaxpr.eqns if eqn.primitive is not marker_p for atom in eqn.invars}
    for path, var in zip(kernels, body.jaxpr.invars):
        if host and path[:-1] == host.path and id(var) in read:
            raise EditError(
                f"`{host.module_ty.__name__}.{host.method}` computes with {path_text(path)} and also returns a module "
                "or a variable, which would hold a decoded copy of it. Return only arrays from that method."
            )
