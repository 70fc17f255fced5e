"""Evaluates the jaxpr of a plain model, some of whose kernels are lazy values.

A lazy kernel passes through views, functions, branches and loops. A product that its form knows is done the cheap way.
Every other equation gets the decoded array. Start at `Interpreter._apply`, which chooses among those.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Held, Model
from yax_nb._frameworks.pytrees import is_array
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.accumulating import is_with_gradient_to
from yax_nb._jaxpr.forwarding import forwarded_by
from yax_nb._jaxpr.markers import marker_p, or_on_gpu
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace.forms.form import Form, FormOrder
from yax_nb._trace.forms.lazy import KERNEL, Computed, DeferredOp, Lazy, Product
from yax_nb._trace.frames import Frame, ModuleFrame
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.rewriting import edits_inside
from yax_nb._tree.primitives import LOOKUPS, PRODUCTS, SAME_LAYOUT, VIEWS
from yax_nb._tree.symbols import starts_with

# With scalars for their other operands, these are so cheap that each use of the kernel can repeat them.
_VIEWS = VIEWS | {"broadcast_in_dim", "slice", "mul", "div"}


class Interpreter(Walker):
    """A walker whose values may be `Lazy` or `Computed`. To the forms it is a `FormContext`.

    `ages` numbers the plans in force, the earliest first.
    """

    counts_iterations = False

    def __init__(self, recorder: Runner, ages: Mapping[Any, int]) -> None:
        super().__init__()
        self.recorder, self._ages, self._start = recorder, ages, recorder.stack.open.frame
        self.kept: dict[Form, str] = {}  # the stored forms that had to be decoded whole and kept, with the primitive
        self._eqns: list[core.JaxprEqn] = []  # the one that is being bound, after those whose bodies it is in
        self._here = source_info_util.current().traceback  # or a form's equations would pass for the model's own code
        self._variables: dict[Frame, Sequence[Any]] = {}  # of each call, as they were before `_marker` changed them
        self._counts: Counter[tuple[Frame, Form]] = Counter()  # how often each form has added to each call

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        """Evaluates a body. Lazy results may leave a function, but are decoded at the end of a loop or a branch."""
        results = super().run(body, args, run)
        if not self._eqns or compat.tag_of(eqn := self._eqns[-1]) in ("function_call", "remat"):
            return results
        # A scan that hands a kernel on carries it as it came, or else needs no result for it.
        handed_on = forwarded_by(eqn) if compat.tag_of(eqn) == "scan" else {}
        for out, at in handed_on.items():
            if isinstance(args[at], Lazy):
                results[out] = args[at] if out < compat.scan_layout(eqn)[1] else None
        return [x if at in handed_on else self.whole(x, run) for at, x in enumerate(results)]

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        if not any(isinstance(arg, Lazy | Computed) for arg in args):
            return super().bind(eqn, index, args, run)
        self._eqns.append(eqn)
        try:
            return self._apply(eqn, index, args, run)
        finally:
            self._eqns.pop()

    def _apply(self, eqn: Any, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Evaluates one equation by the first rule that fits it."""
        # First come the rules that can leave a kernel lazy.
        if eqn.primitive is lax.optimization_barrier_p:
            return lax.optimization_barrier(args)
        if is_with_gradient_to(eqn) and isinstance(wide := args[-1], Lazy):  # here the conversion costs no memory
            dtype = eqn.outvars[0].aval.dtype
            narrow = DeferredOp(
                "convert_element_type", functools.partial(lax.convert_element_type, new_dtype=dtype), dtype
            )
            return [wide.with_view(narrow, (), range(eqn.outvars[0].aval.ndim))]
        if _can_enter(eqn):
            return self._enter(eqn, index, args, run)
        if any(isinstance(arg, Computed) for arg in args):
            return self._computed(eqn, index, args, run)
        lazies = [at for at, arg in enumerate(args) if isinstance(arg, Lazy)]
        if not lazies:
            return _bind(eqn, *args)
        if eqn.primitive is marker_p:
            return self._marker(eqn, args, run)
        if eqn.primitive.name == "stop_gradient":
            return [self._stopped(args[0], self._frame())]
        if eqn.primitive.name == "pvary":  # not a view: behind a barrier, JAX 0.10 has made the arrays vary already
            return [jax.tree.map(lambda array: _bind(eqn, array)[0], args[0])]
        if len(lazies) == 1 and (view := _as_view(eqn, lazies[0], args)):
            return [view]
        # The equation really uses the kernel. Take off the forms that do not hold here, and try the cheap product.
        self._require_no_scope_inside(eqn, [args[at] for at in lazies])
        if any(not self._is_on(args[at].form) for at in lazies):
            return self._apply(eqn, index, list(map(self._in_force, args)), run)
        if len(lazies) == 1 and len(args) == 2:
            side, lazy = lazies[0], args[lazies[0]]

            def base() -> Any:
                inner = lazy.viewed(lazy.parts[KERNEL])
                return self._apply(eqn, index, [inner if arg is lazy else arg for arg in args], run)[0]

            product = Product(eqn, side, args[1 - side], base)
            if lazy.axes is not None and (result := lazy.form.product(lazy, product, self)) is not None:
                return [result]
        return self._on_decoded(eqn, args, run)

    # Decoding

    def whole(self, value: Any, run: BodyRun) -> Any:
        """Returns a value as an array. A decoded kernel then stays alive for as long as the model needs it."""
        if not isinstance(value := self._in_force(value), Lazy):
            return value.value if isinstance(value, Computed) else value
        self._note_kept(value)
        if any(form.scopes for form in value.forms()):
            return self._decoded(value)
        # All views of one kernel share their parts. Each call decodes for itself, so that its node shows the form.
        key = id(value.parts), next(self._frame().modules(), None)
        if key not in run.env:
            run.env[key] = value, self._decoded(replace(value, views=()))
        return value.viewed(run.env[key][1])

    def _decoded(self, value: Any) -> Any:
        """Decodes a value and the lazy values in it, with no cache."""
        if not isinstance(value := self._in_force(value), Lazy):
            return value
        parts = {name: self._decoded(part) for name, part in value.parts.items()}
        return value.viewed(value.form.decode(value, parts, self))

    def _on_decoded(self, eqn: core.JaxprEqn, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Evaluates an equation on decoded kernels.

        XLA would decode all kernels at once and keep them for the backward pass, which takes more memory than floats
        do. So a stored kernel waits behind a barrier for the other operands, and a checkpoint decodes it again later.
        """
        stored = [arg for arg in args if isinstance(arg, Lazy) and _is_stored(arg)]
        if not stored or eqn.effects or compat.tag_of(eqn) in ("scan", "while"):
            return _bind(eqn, *(self.whole(arg, run) for arg in args))
        # If the result is as large as the kernel and is no product, the memory is spent all the same.
        size = max((math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars), default=0)
        for lazy in stored:
            if size >= math.prod(lazy.layout.shape) and not _has_product(eqn):
                self._note_kept(lazy)

        def use(arrays: dict[int, Any]) -> Sequence[Any]:
            arrays = lax.optimization_barrier(arrays)
            operands = [arrays.get(at, arg) for at, arg in enumerate(args)]
            results = _bind(eqn, *map(self._decoded, operands))
            return [self._for_gpu(eqn, operands, *results)] if eqn.primitive is lax.dot_general_p else results

        return jax.checkpoint(use)({at: x for at, x in enumerate(args) if not isinstance(eqn.invars[at], core.Literal)})

    def _for_gpu(self, eqn: core.JaxprEqn, operands: list[Any], result: Any) -> Any:
        """Returns the result of a product, with the form's own way to compute it on a GPU if it has one."""
        side = int(isinstance(operands[1], Lazy))
        lazy, x = operands[side], operands[1 - side]
        if isinstance(x, Lazy) or lazy.axes is None or len(lazy.forms()) > 1:
            return result
        plans = [plan for program in self.recorder.stack.open.programs for plan in program.plans]
        compute = lazy.form.product_for_gpu(lazy, eqn, side)
        if compute is None or edits_inside(lazy.form.plan, plans):  # it would pass by an edit of the decoding
            return result
        names = list(lazy.parts)
        return or_on_gpu(result, lambda x, *parts: compute(x, dict(zip(names, parts))), [x, *lazy.parts.values()])

    def _note_kept(self, lazy: Lazy) -> None:
        """Notes that the current equation makes a stored kernel take its full size, so that `sub` can say so."""
        if self._eqns and self._eqns[-1].primitive is not marker_p:
            self.kept |= {form: compat.tag_of(self._eqns[-1]) for form in lazy.forms() if form.has_other_layout}

    # Forms that hold in some calls only

    def _scopes(self) -> Iterator[str]:
        """Yields the named scopes around the equation, innermost first."""
        for eqn in reversed(self._eqns):
            yield from (entry.name for entry in reversed(eqn.source_info.name_stack.stack))

    def _frame(self) -> Frame:
        """Returns the frame whose code made the current equation."""
        return next(filter(None, map(self.recorder.stack.frames.get, self._scopes())), self._start)

    def _is_on(self, form: Form) -> bool:
        """Whether a form holds at the current equation."""
        return not form.scopes or not form.scopes.isdisjoint(self._scopes())

    def _in_force(self, value: Any) -> Any:
        """Returns the value without its outer forms that do not hold at the current equation."""
        while isinstance(value, Lazy) and not self._is_on(value.form):
            value = value.viewed(value.parts[KERNEL])
        return value

    def _require_no_scope_inside(self, eqn: core.JaxprEqn, lazies: Sequence[Lazy]) -> None:
        """Refuses to hand decoded kernels to an equation if a call in its body must tell their forms apart."""
        inside = {entry.name for each in compat.equations_in(eqn) for entry in each.source_info.name_stack.stack}
        frames = [frame for frame in map(self.recorder.stack.frames.get, inside) if frame and frame.kind == "edit"]
        freezes = [frame for frame in frames if isinstance(frame.parent, ModuleFrame) and frame.parent.frozen]
        for form in (form for lazy in lazies if inside for form in lazy.forms()):
            if not self._is_on(form) and not form.scopes.isdisjoint(inside):
                cause, fix = "is on only some of its uses", "Select all the modules that use it"
            elif form.name and any(self._ages.get(frame.added, -1) < self._ages[form.plan] for frame in freezes):
                cause, fix = "would be frozen with it", "Leave out `freeze`, and train what `split` picks"
            else:
                continue
            raise EditError(
                f"A `{compat.tag_of(eqn)}` takes {form.kernel} whole, and in there its `{form.label}` {cause}. {fix}."
            )

    # Rules for equations

    def _enter(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Issues an equation with bodies anew, around its lazy operands."""
        handed_on = forwarded_by(eqn) if compat.tag_of(eqn) == "scan" else {}
        given = [self._entering(eqn, at, arg, at in handed_on.values(), run) for at, arg in enumerate(args)]
        self.opened.add((run.address, index))
        results = super().bind(eqn, index, _placed(given, eqn.params.get("in_shardings")), run)
        results = _placed(results, eqn.params.get("out_shardings"))
        return [args[handed_on[out]] if out in handed_on else result for out, result in enumerate(results)]

    def _entering(self, eqn: core.JaxprEqn, at: int, arg: Any, is_handed_on: bool, run: BodyRun) -> Any:
        """Returns what the equation is given: a lazy kernel, where its rule can carry one."""
        if not isinstance(arg, Lazy):
            return arg
        entered: Lazy | None = arg
        # A scan can slice a stack of kernels. A carry that changes and an operand that is sharded need the array.
        match compat.tag_of(eqn):
            case "scan" if at >= sum(compat.scan_layout(eqn)):
                entered = arg.layers()
            case "scan" if at >= compat.scan_layout(eqn)[0] and not is_handed_on:
                entered = None
            case "while" if at >= eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]:
                entered = None
            case "shard_map" if any(eqn.params["in_specs"][at]):
                entered = None
        if entered is None:
            self._require_no_scope_inside(eqn, [arg])
        return entered or self.whole(arg, run)

    def _stopped(self, value: Any, frame: Frame) -> Any:
        """Stops the gradient of the stored arrays. `freeze` holds an adapter only if its module had that already."""
        if not isinstance(value, Lazy):
            return lax.stop_gradient(value)
        form, trains, call = value.form, value.form.ignores_stops, next(frame.modules(), None)
        if form.name and call and frame.kind == "edit" and frame.added:
            home = (*call.model.prefix, *value.found.home)
            is_above = home != call.path and starts_with(call.path, home)
            trains = is_above or self._ages.get(frame.added, -1) < self._ages[form.plan]
            if call.frozen and not trains:
                call.frozen.add((*home, form.name))
        parts = {name: x if trains and name != KERNEL else self._stopped(x, frame) for name, x in value.parts.items()}
        return replace(value, parts=parts, scalars=lax.stop_gradient(value.scalars))

    def _computed(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Evaluates an equation on `Computed` values. A product makes the kernel lazy, and other results still wait."""
        plain = [arg.value if isinstance(arg, Computed) else arg for arg in args]
        side, wrap = [(at, arg.wrap) for at, arg in enumerate(args) if isinstance(arg, Computed)][-1]
        if eqn.primitive.name in PRODUCTS:
            plain[side] = wrap(plain[side])
        elif any(each.primitive.name in PRODUCTS for each in compat.equations_in(eqn)):
            raise EditError(
                f"The model computes a kernel from integers, and multiplies by it inside a `{compat.tag_of(eqn)}` "
                "that an edit of the kernel cannot reach. Use `wrap` on that module."
            )
        results = self._apply(eqn, index, plain, run)
        if eqn.primitive.name in PRODUCTS or (eqn.primitive is marker_p and side > 0):
            return results
        return [result if isinstance(result, Lazy) else Computed(result, wrap) for result in results]

    def _marker(self, eqn: core.JaxprEqn, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Emits a marker with the stored arrays in place of plain kernels, so that the tree shows those as weights."""
        value, frame = args[0], self._frame()
        if eqn.params["role"] != "out":  # nothing reads this marker's result, so it needs no adapter
            while isinstance(value, Lazy) and value.form.order is not FormOrder.STORED:
                value = value.viewed(value.parts[KERNEL])
        value, (mapped, *others) = self.whole(value, run), eqn.params["mapped"]
        operands = list(zip(args[1:], others))
        if isinstance(frame, ModuleFrame) and any(isinstance(arg, Lazy) for arg in args[1:]):
            # One kernel may become several arrays. The frame's variables and the marker's operands must stay in step.
            given, operands = iter(operands), []
            before, frame.variables = self._variables.setdefault(frame, frame.variables), []
            for held, number in before:
                if number is not None:
                    frame.variables.append((held, number))
                    continue
                for each, axes in _stored_arrays(frame, held, *next(given)):
                    frame.variables.append((each._replace(value=jax.typeof(each.value)), None))
                    operands.append((each.value, axes))
        params = {**eqn.params, "mapped": (mapped, *(axes for _, axes in operands))}
        return [marker_p.bind(value, *(operand for operand, _ in operands), **params)]

    # `FormContext`

    def model(self, lazy: Lazy) -> Model | None:
        depth, families = lazy.found.depth, {family for family, _ in lazy.form.kernel.calls}
        calls = (frame for frame in self._frame().modules() if depth < len(frame.names))
        return next((frame.model for frame in calls if frame.names[depth].family in families), None)

    @contextmanager
    def adding(self, lazy: Lazy) -> Iterator[None]:
        stack, owner, form = self.recorder.stack, self._frame(), lazy.form
        caller = next(owner.modules(), owner)
        self._counts[caller, form] += 1
        programs = stack.programs[caller]
        step = form.plan, form.kernel.path
        names = tuple(name.below(step, self._counts[caller, form]) for name in caller.names)
        # A `cast` around the product changes the view that the product takes, and not the decoding.
        in_force = owner.in_force._replace(descending=())
        frame = Frame("edit", owner, names, owner.path, form.plan, in_force, owner.depth, line=caller.line)
        with stack.entered(frame, None, programs), source_info_util.user_context(self._here):
            yield

    def function(self, lazy: Lazy, fn: Callable[..., Any], *args: Any, **notes: Any) -> Any:
        def call(*args: Any) -> Any:
            return self.recorder.function(lazy.form.label, lazy.form.label, fn, args, {}, **notes)

        leaves, tree = jax.tree.flatten(args, is_leaf=lambda leaf: isinstance(leaf, Lazy))
        with self.adding(lazy):
            if not any(isinstance(leaf, Lazy) for leaf in leaves):
                return call(*args)
            # `fn` is written for arrays. So trace it on plain kernels, and interpret that jaxpr in turn.
            types = map(type_of, leaves)
            body = compat.body_of(jax.make_jaxpr(lambda *leaves: call(*jax.tree.unflatten(tree, leaves)))(*types))
            inner = Interpreter(self.recorder, self._ages)
            return inner.whole(inner.run(body, leaves, run := BodyRun(()))[0], run)


def type_of(value: Any) -> Any:
    """Returns the abstract value of an array or of a lazy kernel."""
    if not isinstance(value, Lazy):
        return jax.typeof(value)
    kernel = value.form.type_of(value) if KERNEL not in value.parts else type_of(value.parts[KERNEL])
    return jax.typeof(jax.eval_shape(value.viewed, kernel)) if value.views else kernel


def _bind(eqn: core.JaxprEqn, *args: Any) -> list[Any]:
    """Evaluates an equation on plain arrays, under its own traceback."""
    with source_info_util.user_context(eqn.source_info.traceback):
        return list(Walker().bind(eqn, 0, list(args), BodyRun(())))


def _placed(values: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Constrains values to the shardings that the user gave a `jit`, which is about to be issued anew without them."""
    pairs = zip(values, shardings or [None] * len(values))
    return [
        lax.with_sharding_constraint(x, at) if isinstance(at, jax.NamedSharding) and is_array(x) else x
        for x, at in pairs
    ]


def _is_stored(lazy: Lazy) -> bool:
    return any(form.order is FormOrder.STORED for form in lazy.forms())


def _has_product(eqn: core.JaxprEqn) -> bool:
    """Whether the equation is a product or a lookup, or has one in its bodies."""
    return any(each.primitive.name in PRODUCTS | LOOKUPS for each in (eqn, *compat.equations_in(eqn)))


def _can_enter(eqn: core.JaxprEqn) -> bool:
    """Whether the walker can issue the equation anew around lazy operands. A custom rule needs the real ones."""
    if compat.tag_of(eqn) == "function_call":
        return not compat.has_custom_rule(eqn) and (not compat.is_jaxs(eqn) or _has_product(eqn))
    return compat.tag_of(eqn) in ("remat", "cond", "scan", "while", "shard_map")


def _as_view(eqn: Any, side: int, args: Sequence[Any]) -> Lazy | None:
    """Returns the lazy operand at `side` with this equation as a further view, or None if it is no view."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval if len(eqn.outvars) == 1 else None
    if name not in _VIEWS or result is None or any(atom.aval.shape for at, atom in enumerate(eqn.invars) if at != side):
        return None
    if name in ("slice", "dynamic_slice") and sum(size > 1 for size in result.shape) < 2:
        return None  # a row is no kernel any more
    traced = [at for at, atom in enumerate(eqn.invars) if at != side and not isinstance(atom, core.Literal)]
    literals = [atom.val if isinstance(atom, core.Literal) else None for atom in eqn.invars]
    # Rounding to a narrow type or to integers does not distribute over a sum, as an adapter's share would need.
    is_linear = jnp.issubdtype(result.dtype, jnp.inexact) and result.dtype.itemsize > 1
    order = range(result.ndim) if name in SAME_LAYOUT and is_linear else eqn.params.get("permutation")
    view = DeferredOp(name, functools.partial(_apply_view, eqn, literals, [side, *traced]), result.dtype)
    return args[side].with_view(view, [args[at] for at in traced], order)


def _apply_view(eqn: core.JaxprEqn, literals: Sequence[Any], places: Sequence[int], *values: Any) -> Any:
    """Evaluates a view's equation with `values` as the operands at `places`, and its literals as the others."""
    given = dict(zip(places, values))
    return _bind(eqn, *(given.get(at, literal) for at, literal in enumerate(literals)))[0]


def _stored_arrays(frame: ModuleFrame, held: Held, value: Any, mapped: tuple[int, ...]) -> list[tuple[Any, Any]]:
    """Returns what stands for one variable of a call: the stored arrays, each with the axes that `vmap` maps."""
    if not isinstance(value, Lazy):
        return [(held._replace(value=value), mapped)]
    arrays = list(value.held(held.path))
    if frame.top is frame:
        frame.forms |= {(path, each.form): each.stack for path, each in value.chain(held.path)}
        return [(each, ()) for each in arrays]
    # An inner call only shows which layer of a stack it sees, and a tied kernel under its own path.
    is_whole, is_tied = value.axes == tuple(range(len(value.layout.shape))), len(value.form.kernel.paths) > 1
    own = (each for each in arrays if each.path == held.path or (is_tied and starts_with(each.path, held.path)))
    return [(each, mapped) for each in own if is_whole]
