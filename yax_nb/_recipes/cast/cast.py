"""`cast`, which computes a node in another dtype. `flow.py` says what may be lowered before a product.

To lower a value is to convert it to that dtype, and a value is precise if that would round it. `_Casting` runs at the
selected node and descends into its modules, each of which gets a `_ModuleCall`. That lowers a value as late as it can:
by the module's `dtype` field, at its entry, or at the product itself, with `_Lowering`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._edit.weights.contractions import contractions, params_of
from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs, set_to
from yax_nb._frameworks.pytrees import Skeleton, flatten, is_array, is_atomic, is_tracer, take_arrays
from yax_nb._frameworks.registry import is_state
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._kernels.uses import uses_in
from yax_nb._recipes.cast.flow import CastChoices, CastFlow, Equations, ModuleMethod, arrays_by_path, lowers_itself
from yax_nb._trace.folding.spans import hits_around, module_frame, span_of
from yax_nb._trace.frames import Action, ModuleFrame, tokens
from yax_nb._trace.running.actions import Around, Descending, Visit
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.stack import CallStack
from yax_nb._trace.running.standins import StandIns
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import PRODUCTS
from yax_nb._tree.reading import is_scope, plain_model_of
from yax_nb._tree.symbols import KeyPath, Symbol, shape_of

# Whether the running module's own code keeps its traced dtypes, so that the modules it calls must return those.
_keeps_dtypes = ContextVar("yax_keeps_dtypes", default=False)


def _is_float(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _map_floats(fn: Callable[[KeyPath, Any], Any], tree: Any) -> Any:
    """Maps each float, given with its path. Statistics that are passed in and out stay precise."""
    states = filter(is_state, jax.tree.leaves(tree, is_leaf=lambda x: is_atomic(x) or is_state(x)))
    kept = {id(x) for x in jax.tree.leaves(list(states))}
    arrays = arrays_by_path(tree)
    mapped = [fn(path, x) if _is_float(x) and id(x) not in kept else x for path, x in arrays]
    # Keep the very same containers if nothing changes, since a callee may fill them.
    if all(new is old or new.dtype == old.dtype for new, (_, old) in zip(mapped, arrays)):
        return tree
    return take_arrays(tree)[1].fill(mapped)


class _Lowering(Walker):
    """Evaluates a region with these products in `dtype`. Their results go on in the dtype that they had."""

    def __init__(self, products: Sequence[Expr], dtype: np.dtype) -> None:
        super().__init__(rewritten=[span_of(node).address for node in products])
        self.places = {(span_of(node).address, span_of(node).start) for node in products}
        self.dtype = dtype

    def bind(self, eqn: Any, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        if (run.address, index) not in self.places:
            return super().bind(eqn, index, args, run)
        low = eqn.replace(params={**eqn.params, "preferred_element_type": self.dtype})
        operands = [jnp.asarray(x, self.dtype) for x in args[:2]]
        (result,) = super().bind(low, index, [*operands, *args[2:]], run)
        return [result.astype(eqn.outvars[0].aval.dtype)]


class _Cast(Recipe):
    label = "cast"
    dtype: np.dtype
    back: bool = True

    def action(self, node: Expr, draft: Draft) -> Action:
        if plain_model_of(node) is node or is_scope(node):
            if not self.back:
                raise EditError(f"What follows {node.xpath} was traced for its dtypes. Leave out `back=False`.")
            return draft.once(self, lambda: _ProductsCast(self.dtype))
        frame = span_of(node).frame
        if frame is None and node.children:
            raise EditError(
                f"{node.xpath} was traced for its dtypes. Cast the module that holds it, or use "
                "`call(lambda x: fn(x.astype(dtype)).astype(x.dtype))`."
            )
        values = (frame.takes.values, frame.gives.values) if frame else ((), ())
        takes, gives = (tuple(v.dtype for v in side if v and jnp.issubdtype(v.dtype, jnp.floating)) for side in values)
        flow = draft.once(CastFlow, lambda: CastFlow(draft))
        flow.add(node)
        return draft.once((self, takes, gives), lambda: _Casting(self, takes, gives, flow.choices, draft))


class _ProductsCast(Around):
    """Casts a model with no modules, or a scope in it. We have only its equations, so we lower just its products."""

    label = "cast"

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def run(self, visit: Visit) -> Any:
        region = Region(visit.recorder.stack, visit.isolated())
        return region.evaluate(_Lowering([node for node in region.nodes() if _can_lower(node, region)], self.dtype))


def _can_lower(node: Expr, region: Region) -> bool:
    """Whether it is a product of floats, and outside any function with a rule that was written for their dtypes."""
    if node.tag not in PRODUCTS or not all(jnp.issubdtype(x.value.dtype, jnp.floating) for x in node.arguments[:2]):
        return False
    around = compat.locate(region.body, span_of(node).address)[0]
    return not any(compat.has_custom_rule(eqn) or compat.is_opaque(eqn) for eqn in around)


class _Casting(Descending):
    """Casts a selected node, and the modules that it calls.

    `takes` and `gives` are the dtypes of the node's float arguments and results, as they were traced.
    """

    label = "cast"

    def __init__(
        self, cast: _Cast, takes: tuple[Any, ...], gives: tuple[Any, ...], choices: CastChoices, draft: Draft
    ) -> None:
        self.dtype, self.back, self.takes, self.gives = cast.dtype, cast.back, takes, gives
        self.choices, self.token = choices, draft.plan.token
        self.age = len(draft.earlier)  # greater for a later `sub`

    def _is_overruled(self, stack: CallStack) -> bool:
        """Whether a later cast is running around this one."""
        around = stack.open.frame.in_force.descending
        return any(isinstance(action, _Casting) and action.age > self.age for action in around)

    def _is_running(self, frame: ModuleFrame) -> bool:
        """Whether this call has inherited the same cast from a module around it."""
        casts = [action for action in frame.in_force.descending if isinstance(action, _Casting)]
        return bool(casts) and (casts[-1].age, casts[-1].dtype, casts[-1].back) == (self.age, self.dtype, self.back)

    def inherit(self, host: Host, inner: Inner, stack: CallStack) -> tuple[Host, Inner]:
        """Returns the host with its `dtype` field set, and a function that makes its call under this cast."""
        if self._is_overruled(stack):
            return host, inner
        fields = host.fields()
        if "dtype" in fields:
            old = fields["dtype"]
            if old is not None and not jnp.issubdtype(old, jnp.floating):
                return host, inner
            host = host if old is not None and jnp.dtype(old) == self.dtype else host.with_fields({"dtype": self.dtype})

        def run(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if self._is_overruled(stack):
                return inner(host, args, kwargs)
            call = _ModuleCall(self, host, inner, stack)
            if not _keeps_dtypes.get():
                return call.run(args, kwargs)
            # The caller keeps its traced dtypes. Its helpers are a part of it, and other modules must return those.
            if call.is_helper:
                return inner(host, args, kwargs)
            with set_to(_keeps_dtypes, False):
                out = call.run(args, kwargs)
            return _map_floats(partial(call.as_traced, self.choices.result_dtypes), out)

        return host, run

    def run(self, visit: Visit) -> Any:
        """Makes the selected call with its arguments and caches converted, and converts its results."""
        stack, frame = visit.recorder.stack, visit.frame
        module = frame if isinstance(frame, ModuleFrame) and visit.hit.anchor.position is None else None
        if self._is_overruled(stack) or (module and self._is_running(module)):
            return visit.original(*visit.args, **visit.kwargs)
        host, inner, method = visit.host, visit.inner, None
        gives = self._old_dtypes(visit) if self.back else ()
        if module:
            method = self._method(host, stack)
            host, inner = self.inherit(host, inner, stack)
            if "dtype" in module.fields:
                module.fields = {**module.fields, "dtype": host.fields()["dtype"]}

        # An equation or a function has all its floats cast. A module's precise ones are left to `_ModuleCall`.
        def argument(_: KeyPath, x: Any) -> Any:
            return jnp.asarray(x, self.dtype) if method is None or self._holds(x) else x

        def result(path: KeyPath, x: Any) -> Any:
            if self.back:
                return x.astype(old.get(path, gives[-1]))  # results beyond the traced ones go the way of the last
            return x if (method, path) in self.choices.precise_results and not self._holds(x) else x.astype(self.dtype)

        caches = _converted_caches(visit.isolated(), self.dtype, partial(self._is_table, stack=stack))
        with caches, _converted_arguments(visit.args, visit.kwargs, argument) as (args, kwargs):
            out = inner(host, args, kwargs)
        old = dict(zip((path for path, x in arrays_by_path(out) if _is_float(x)), gives))
        return _map_floats(result, out)

    def _holds(self, x: Any) -> bool:
        """Whether our dtype loses nothing of this float."""
        return x.dtype == self.dtype or x.dtype.itemsize < self.dtype.itemsize

    def _known_path(self, held: Held, stack: CallStack) -> KeyPath:
        """Returns the path that a variable had in the edited tree, where rolled blocks are all the first."""
        programs = (program for program in reversed(stack.open.programs) if self.token in tokens(program.plans))
        return next((program.path_of(held) for program in programs), held.path)

    def _method(self, host: Host, stack: CallStack) -> ModuleMethod:
        """Returns the key under which `choices` has this call."""
        path = self._known_path(Held("params", host.path, None, homes=host.homes), stack)
        return ModuleMethod(path, host.module_ty.__name__, host.method)

    def _is_table(self, held: Held, stack: CallStack) -> bool:
        """Whether a variable holds a mask, positions or frequencies that our dtype would round."""
        return self._known_path(held, stack) in self.choices.precise_variables and not self._holds(held.value)

    def check(self, where: str, expected: Skeleton, got: Skeleton) -> None:
        """Compares only structure and shapes. Dtypes may differ without `back`, and inside a call of the same cast."""
        shapes = [[value and shape_of(value) for value in each.values] for each in (expected, got)]
        if expected.treedef != got.treedef or shapes[0] != shapes[1]:
            super().check(where, expected, got)

    def decides(self, product: Expr) -> bool:
        """Whether no later cast holds for this product."""
        casts = (hit.action for hit in hits_around(product) if isinstance(hit.action, _Casting))
        return all(action is self or action.age < self.age or action.dtype == self.dtype for action in casts)

    def confirm(self, nodes: Sequence[Expr]) -> None:
        """Warns of the first product with a kernel that still computes in another dtype."""
        for node in nodes:
            start = len(module_frame(node).model.prefix) if isinstance(node, Mox) else 0
            tables = self.choices.precise_variables
            kernels = {symbol for symbol, weight in params_of(node).items() if weight.path[start:] not in tables}
            for found in contractions(walk(node), kernels):
                dtype = _widest_operand(found.node)
                if dtype == self.dtype or not jnp.issubdtype(dtype, jnp.floating) or not self.decides(found.node):
                    continue
                warn(
                    f"After `cast({self.dtype})`, {found.node.xpath} still computes in {dtype}: its module sets "
                    "the dtype itself, does not use its `dtype` field, or mixes in a value that stays precise, such as "
                    "a mask or a timestep. To lower this product too, select it and `cast` again."
                )
                return

    def _old_dtypes(self, visit: Visit) -> tuple[Any, ...]:
        """Returns the dtypes of the results without this cast. For arguments of other dtypes, it traces the call."""
        given = take_arrays((visit.args, visit.kwargs), _is_float)[0]
        if self.gives and tuple(jax.typeof(x).dtype for x in given) == self.takes:
            return self.gives
        if self.gives and isinstance(visit.frame, ModuleFrame) and visit.frame.is_helper:
            return self.gives  # a second run would declare its variables again
        isolated = visit.isolated()
        rewind = isolated.rewinder()
        shapes = jax.eval_shape(lambda: take_arrays(isolated.evaluate()[0], _is_float)[0])
        rewind()
        return tuple(shape.dtype for shape in shapes)


class _ModuleCall:
    """One call of a module under a cast, once its `dtype` field is set."""

    def __init__(self, cast: _Casting, host: Host, inner: Inner, stack: CallStack) -> None:
        self.cast, self.choices, self.host, self.inner, self.stack = cast, cast.choices, host, inner, stack
        self.method, self.fields = cast._method(host, stack), host.fields()
        self.is_helper = next(stack.open.frame.modules()).is_helper
        # That the module's `dtype` field alone would not lower.
        self.has_kernels = self.method.path in self.choices.kernel_owners and not lowers_itself(host, self.fields)

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call. A result that the next like block takes keeps a precise argument's dtype, as a carry must."""
        given = {path[1:]: x for path, x in arrays_by_path((args, kwargs)) if _is_float(x)}

        def result(path: KeyPath, x: Any) -> Any:
            carry = given.get(self.choices.carries.get((self.method, path), ()))
            return x.astype(carry.dtype) if carry is not None and x.dtype == self.cast.dtype else x

        out = self._run(args, kwargs)
        return out if all(map(self.cast._holds, given.values())) else _map_floats(result, out)

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        """Lets lowered values flow on. If a loop or a cache refuses that, the module keeps its traced dtypes."""
        if self.is_helper or self.method.path not in self.choices.strict_modules:
            return self._lowered(self.host, args, kwargs)
        # Try it in a trace of its own, which can be thrown away if JAX finds that the types clash.
        isolated = Isolated(self._lowered, self.host, args, kwargs)
        rewind = isolated.rewinder()
        try:
            region = Region(self.stack, isolated)
        except TypeError:
            rewind()
        else:
            return region.finish({})
        try:
            return self._in_traced_dtypes(args, kwargs)
        except TypeError as error:
            if "must have equal" not in str(error):
                raise
            raise EditError(
                f"After `cast({self.cast.dtype})`, a loop or a branch in `{self.method.type_name}` gets values of two "
                "dtypes. Cast the layers inside it instead, which then return the dtype that they did."
            ) from error

    def as_traced(self, dtypes: dict[tuple[ModuleMethod, KeyPath], Any], path: KeyPath, x: Any) -> Any:
        """Converts a lowered argument or result back to the dtype that `dtypes` has for it."""
        return jnp.asarray(x, dtypes.get((self.method, path))) if x.dtype == self.cast.dtype else x

    def _lowered(self, host: Host, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call with its operands and params lowered.

        A module with a `dtype` field knows what to keep precise, but may use the field only to initialise.
        So its kernels are cast too.

        Any other has the rest of its params cast as well, so that they do not promote what
        is lowered already. That leaves out masks and frequencies, and a call that has only precise arguments.
        """
        cast, dtype = self.cast, self.cast.dtype
        if lowers_itself(host, self.fields):
            return self.inner(host, args, kwargs)

        def argument(path: KeyPath, x: Any) -> Any:
            return jnp.asarray(x, dtype) if self.choices.is_operand.get((self.method, path)) else x

        def is_due(held: Held) -> bool:
            if not _is_float(held.value) or held.value.dtype == dtype:
                return False
            if self._is_kernel(held):
                return True
            return "dtype" not in self.fields and not is_all_precise and not cast._is_table(held, self.stack)

        def proceed(host: Host, args: Args, kwargs: Kwargs) -> Any:
            self.stack.open.restart()
            precise = [x for x in take_arrays((args, kwargs), _is_float)[0] if not cast._holds(x)]
            if precise and self.has_kernels:
                return self._with_lowered_products(host, args, kwargs, precise)
            return self.inner(host, args, kwargs)

        with _converted_arguments(args, kwargs, argument) as (args, kwargs):
            floats = take_arrays((args, kwargs), _is_float)[0]
            is_all_precise = bool(floats) and not any(map(cast._holds, floats))
            due = [] if host.is_initializing() else filter(is_due, _own_params(host))
            if not (lowered := {held.path: held.value.astype(dtype) for held in due}):
                return proceed(host, args, kwargs)
            holders = {path: paths.refilled(host.read(path), jax.typeof(x)) for path, x in lowered.items()}
            return StandIns(holders, proceed, host, args, kwargs).finish(Walker(), list(lowered.values()))

    def _in_traced_dtypes(self, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call so that its own code sees the traced dtypes. Only its products and its parts are cast."""

        def is_foreign(held: Held) -> bool:
            return held.path[:-1] != self.host.path

        traced = [dtype for (method, _), dtype in self.choices.result_dtypes.items() if method == self.method]
        dtype = next((dtype for dtype in traced if jnp.issubdtype(dtype, jnp.floating)), self.cast.dtype)
        caches = _converted_caches(Isolated(self.inner, self.host, args, kwargs), dtype, is_foreign)
        arguments = _converted_arguments(args, kwargs, partial(self.as_traced, self.choices.argument_dtypes))
        with set_to(_keeps_dtypes, True), caches, arguments as (args, kwargs):
            return self._with_lowered_products(self.host, args, kwargs, None)

    def _is_kernel(self, held: Held) -> bool:
        return self.cast._known_path(held, self.stack) in self.choices.kernels

    def _with_lowered_products(self, host: Host, args: Args, kwargs: Kwargs, sources: Sequence[Any] | None) -> Any:
        """Lowers the operands at the module's own products: at those that `sources` go into, or else at all."""
        if host.is_initializing():
            return self.inner(host, args, kwargs)
        kernels = {
            id(held.value): (*host.model.prefix, *held.path) for held in _own_params(host) if self._is_kernel(held)
        }
        # Trace the call alone. Its kernels and `sources` are constants of that trace, and are found there by identity.
        region = Region(self.stack, Isolated(self.inner, host, args, kwargs))
        params: dict[Symbol, KeyPath] = {at: kernels[id(x)] for at, x in region.consts.items() if id(x) in kernels}
        constants = {symbol for symbol, value in region.consts.items() if not is_tracer(value)}
        products = [
            use.node for uses in uses_in(region.nodes(), params, constants, fused=False).values() for use in uses
        ]
        equations = Equations(region.nodes())
        given = {symbol for symbol, value in region.consts.items() if any(value is x for x in sources or ())}

        def is_due(node: Expr) -> bool:
            if not _can_lower(node, region) or _widest_operand(node) == self.cast.dtype or not self.cast.decides(node):
                return False
            return sources is None or not given.isdisjoint(equations.feeding(node.arguments))

        return region.evaluate(_Lowering(list(filter(is_due, products)), self.cast.dtype))


def _own_params(host: Host) -> list[Held]:
    """Returns the arrays of the params that the module itself holds."""
    own = ((path, held) for path, held in host.params().items() if path[:-1] == host.path)
    return [held._replace(path=path, value=paths.contents(held.value)) for path, held in own]


def _widest_operand(product: Expr) -> np.dtype:
    """Returns the dtype of the wider operand of a product."""
    return max((symbol.value.dtype for symbol in product.arguments[:2]), key=lambda dtype: dtype.itemsize)


@contextmanager
def _converted_arguments(
    args: Args, kwargs: Kwargs, fn: Callable[[KeyPath, Any], Any]
) -> Iterator[tuple[Args, Kwargs]]:
    """Yields the arguments with `fn` applied to each float. What the call puts into a list or dict gets back."""

    def convert(name: int | str, value: Any) -> Any:
        return _map_floats(lambda path, x: fn((name, *path), x), value)

    new_args = tuple(convert(position, x) for position, x in enumerate(args))
    new_kwargs = {name: convert(name, x) for name, x in kwargs.items()}
    pairs = zip((*args, *kwargs.values()), (*new_args, *new_kwargs.values()))
    copies = [(old, new, flatten(new)[0]) for old, new in pairs if new is not old and type(old) in (list, dict)]
    yield new_args, new_kwargs
    for old, new, before in copies:
        _write_back(old, new, before)


@contextmanager
def _converted_caches(call: Isolated, dtype: Any, is_kept: Callable[[Held], bool]) -> Iterator[None]:
    """Converts the caches to `dtype` for the block, but for kept ones and counters, which stop at 256 in bfloat16."""
    stores, host = call.stores, call.call[0]
    caches = [
        {key: x for key, x in store.caches().items() if _is_float(x) and x.ndim and x.dtype != dtype}
        for store in stores
    ]
    variables = host.all_variables() if host is not None and any(caches) else ()
    kept = {id(held.value) for held in variables if _is_float(held.value) and is_kept(held)}
    caches = [{key: x for key, x in found.items() if id(x) not in kept} for found in caches]
    for store, found in zip(stores, caches):
        store.commit({key: jnp.asarray(x, dtype) for key, x in found.items()})
    yield
    for store, found in zip(stores, caches):
        now = store.caches() if found else {}
        store.commit({key: now[key].astype(x.dtype) for key, x in found.items()})


def _write_back(container: Any, lowered: Any, before: list[Any]) -> None:
    """Gives a caller's list or dict what the callee has done to its copy in a lower dtype."""
    originals, leaves = flatten(container)[0], flatten(lowered)[0]
    if len(leaves) == len(before) and all(new is old for new, old in zip(leaves, before)):
        return
    unchanged = dict(zip(map(id, before), originals))
    dtype = next(leaf.dtype for leaf in originals if _is_float(leaf))
    arrays, template = take_arrays(lowered, _is_float)
    content = template.fill(unchanged[id(x)] if id(x) in unchanged else x.astype(dtype) for x in arrays)
    container.clear()
    (container.extend if type(container) is list else container.update)(content)


def cast(dtype: DTypeLike, back: bool = True) -> Recipe:
    """Computes the node in `dtype`, its inner modules too. Weights and caches stay as they are stored.

    In a module it lowers what reaches a product with a kernel, as `dtype=` by hand does. What is computed before
    that keeps its precision, as do masks and frequencies. A selected equation or function has all its floats cast.
    The results are cast back, unless `back` is False.

    >>> low = yax.sub("//Dense", yax.cast(jnp.bfloat16), mox)
    >>> yax.query("//dot_general/@out_dtype", low), low(variables, x).dtype.name
    (('bfloat16', 'bfloat16'), 'float32')
    """
    try:
        is_float = dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise EditError(f"`cast` takes a floating dtype such as `jnp.bfloat16`, not {dtype!r}.")
    return _Cast(jnp.dtype(dtype), bool(back))
