"""The kernels of a selection, whatever form earlier edits have stored them in, and the modules that hold them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._edit.contractions import Roles, is_adapter, params_of
from yax_nb._edit.draft import Draft
from yax_nb._edit.plan import Mergeable
from yax_nb._edit.storage import Storage, new_readers, stack_around, stack_of, use_text, views_of
from yax_nb._errors import warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework, Host
from yax_nb._frameworks.placement import Stack, abstract_stack
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._kernels.forms import Form
from yax_nb._kernels.matrices import Matrices
from yax_nb._kernels.uses import Use, Uses, uses_in
from yax_nb._trace.folding.places import hits_at, holdings_of, module_frame
from yax_nb._trace.folding.variables import View
from yax_nb._trace.frames import Action, Calls, Frame
from yax_nb._trace.running.regions import Region
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.symbols import KeyPath, Symbol, Var, Weight, origin_of, path_text, starts_with

_VECTORS = ("bias", "scale")  # these have several axes in attention, and are no matrices


class Stored(NamedTuple):
    """A step in the way that a kernel is stored."""

    below: KeyPath  # the kernel's place: empty, or the array of an earlier step that this one has converted
    form: Form


@dataclass(frozen=True, eq=False)
class Kernel:
    """A weight as the model's own code sees it."""

    path: KeyPath
    place: KeyPath | None  # among the arguments, of its box or variable
    matrices: Matrices
    stack: Stack
    like: Any  # that box or variable, with an abstract array
    framework: Framework
    is_table: bool = False  # it is only looked up
    is_plain: bool = True  # all its products take it whole
    is_computed: bool = False  # by the model, from integers
    is_also_read: bool = False  # by something that is no product
    is_one_way: bool = True  # all its uses agree on which axes are inputs
    used_as: Any = None  # the dtype of its first product's operand
    steps: tuple[Stored, ...] = ()  # earliest first

    def __str__(self) -> str:
        return path_text(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.insert(self.matrices.shape, self.stack.sizes)

    def value(self, read: Callable[[KeyPath], Any]) -> Any:
        """From the weights as they are stored."""
        stored = {"kernel": paths.contents(read(self.place or ()))}
        for below, form in reversed(self.steps):
            restored = form.restore(paths.read(stored, ("kernel", *below)), self.stack)
            stored = paths.rewrite(stored, {("kernel", *below): restored})
        return stored["kernel"]


class OnKernels(Mergeable):
    """An action of a recipe on weights."""

    kernels: Sequence[Kernel]
    is_by_call = False  # it leaves what is stored alone, so other calls see the kernel as it was

    def review(self, base: Calls, other: Calls) -> None:
        readers = new_readers(base[self], other[self]) if self.is_by_call else {}
        for kernel in self.kernels if readers else ():
            if reader := next((node for path, node in readers.items() if starts_with(path, kernel.path)), None):
                warn(
                    f"In this call {kernel} is also used {use_text(reader)}, without `{self.label}`. The weights from "
                    "`merge` would change that use too: keep running the edited Mox, or edit a trace of this call."
                )

    def require_mergeable(self, kernel: Kernel) -> None:
        """Refuses a kernel in which `merged` cannot have the action's effect."""

    def concerns(self, below: KeyPath) -> bool:
        """Whether it needs what its module has at that path as a plain array."""
        return True

    def forms(self, around: Frame | None = None) -> dict[KeyPath, tuple[Kernel, Form]]:
        """By path in its module, the kernels that it restores, unless a call `around` it has."""
        return {}


@dataclass
class Found:
    """A kernel in a selected module."""

    kernel: Kernel
    holders: list[Mox] = field(default_factory=list)  # the innermost that hold it and use it; none is inside another
    is_stored: bool = False  # in another form, so that only those holders see it


def uses_of(node: Expr, draft: Draft) -> Uses:
    params = {symbol: weight.path for symbol, weight in params_of(node).items()}
    return draft.once((Uses, node), lambda: uses_in(walk(node), params, draft.recording.consts))


def view_in(node: Mox, symbol: Symbol, draft: Draft) -> Iterator[View]:
    """How a module sees a weight that it holds as it is stored, once for each path."""
    storage, seen = Storage.of(node, draft), set()
    for view in views_of(node):
        weight, origin = view.weight, origin_of(view.symbol)
        if weight.symbol is symbol and weight.path not in seen:
            seen.add(weight.path)
            is_as_stored = origin and origin.axes is not None and list(origin.axes) == sorted(origin.axes)
            if (is_as_stored or (isinstance(view.symbol, Var) and view.symbol._mapped)) and storage.has_place(weight):
                yield view


def holder_of(node: Expr, symbol: Symbol, draft: Draft) -> Mox | None:
    """The innermost module around a node that holds this weight."""
    around = (each for each in (node, *reversed(node._ancestry)) if isinstance(each, Mox) and is_module(each))
    return next((each for each in around if any(view_in(each, symbol, draft))), None)


def kernel_of(weight: Weight, uses: Sequence[Use], also_read: bool, draft: Draft) -> Kernel:
    first = next((use for use in uses if use.is_lookup), uses[0])  # so that a tied table has one layout in any trace
    user = next(each for each in reversed(first.node._ancestry) if isinstance(each, Mox))
    holder = holder_of(first.node, weight.symbol, draft) or user
    stack = _stack(holder, weight, draft)
    is_computed = first.track.axes is None
    value = first.node.arguments[first.side].value if is_computed else weight.symbol.value
    # One layer of a scan has lost its axis already, but one of a `vmap` has not.
    own = Stack() if is_computed and value.ndim < weight.symbol.value.ndim else stack
    inner = own.remove(range(value.ndim))
    roles = Roles(*(tuple(inner.index(axis) for axis in axes if axis in inner) for axes in first.roles))
    if first.contraction and first.node.tag != "dot_general" and (axes := first.contraction.origin.axes):
        channel = inner.index(axes[first.contraction.roles.contracted[0]])  # last, so that neighbours are channels
        roles = roles._replace(contracted=(*(axis for axis in roles.contracted if axis != channel), channel))
    place = Storage.holder(weight, draft)
    return Kernel(
        weight.path,
        place,
        Matrices(own.remove(value.shape), value.dtype, roles),
        stack,
        paths.read(draft.arguments, place) if place and not is_computed else None,
        module_frame(holder).model.framework,
        is_table=all(use.is_lookup for use in uses),
        is_plain=all(use.track.is_plain or use.contraction or _is_mapped_conv(use, stack) for use in uses),
        used_as=first.node.arguments[first.side].value.dtype,
        is_computed=is_computed,
        is_also_read=also_read,
        is_one_way=len({use.roles for use in uses}) == 1,
    )


def _is_mapped_conv(use: Use, stack: Stack) -> bool:
    """`vmap` folds its axis into one of a convolution's."""
    return bool(stack.axes) and use.node.tag == "conv_general_dilated"


def _stack(holder: Mox, weight: Weight, draft: Draft) -> Stack:
    own = holdings_of(holder).own
    view = next((view for view in (own.views if own else ()) if view.weight.symbol is weight.symbol), None)
    if view is not None:
        return stack_of(view)
    stored = (found.kernel for found in stored_in([holder], draft))
    outer = next((kernel for kernel in stored if starts_with(weight.path, kernel.path)), None)
    stack, shape = outer.stack if outer else stack_around(holder), weight.symbol.value.shape
    fits = all(axis < len(shape) and shape[axis] == size for axis, size in zip(*stack))
    return stack if fits else Stack()


def stored_in(nodes: Iterable[Expr], draft: Draft) -> list[Found]:
    """The kernels that these modules, in document order, restore."""
    found: dict[KeyPath, Found] = {}
    for node in (node for node in nodes if node._setting.phase == "forward"):
        hits = sorted(set(hits_at(node)), key=lambda hit: hit.order)
        forms = [item for hit in hits if isinstance(hit.action, OnKernels) for item in hit.action.forms().items()]
        for below, (kernel, _) in forms:
            assert isinstance(node, Mox)
            steps = tuple(Stored(path[len(below) :], form) for path, (_, form) in forms if starts_with(path, below))
            is_part = any(starts_with(below[:-1], path) for path, _ in forms)
            if not is_part and (now := _as_traced(replace(kernel, steps=steps), node, below, draft)):
                holders = found.setdefault(now.place or (), Found(now, is_stored=True)).holders
                holders += [] if node in holders or not set(holders).isdisjoint(node._ancestry) else [node]
    return list(found.values())


def _as_traced(kernel: Kernel, node: Mox, below: KeyPath, draft: Draft) -> Kernel | None:
    """The edit that stored it may have been made on another trace, or before its layer was stacked."""
    path = (*node._setting.path, *below)
    weight = next((each for each in node._held() if starts_with(each.path, path)), None)
    if weight is None or weight.argument is None:
        return None
    place = paths.holder_path(draft.arguments, weight.argument)
    place = place[: len(place) - len(weight.path) + len(path)]
    inner = next(form for at, form in reversed(kernel.steps) if starts_with(weight.path[len(path) :], at))
    shapes = inner.stacked(kernel.stack)
    old, shape = (shapes if inner.keeps_layout else shapes[weight.path[-1]]).shape, weight.symbol.value.shape
    kernel, extra = replace(kernel, path=path, place=place), len(shape) - len(old)
    # The new axes come after those of the scans around the blocks, and before those of the scans inside them.
    start = next((at for at in range(len(kernel.stack.axes) + 1) if shape[:at] + shape[at + extra :] == old), 0)
    for axis in range(start, start + extra):
        kernel = _with_axis(kernel, axis, shape[axis])
    return kernel


def _with_axis(kernel: Kernel, axis: int, size: int) -> Kernel:
    pairs = sorted([(axis, size), *((at + (at >= axis), length) for at, length in zip(*kernel.stack))])
    like = jax.tree.map(lambda layer: abstract_stack(layer, axis, size), kernel.like)
    return replace(kernel, stack=Stack(*zip(*pairs)), like=kernel.framework.with_axis(like, axis))


def kernels_in(node: Mox, draft: Draft) -> list[Found]:
    """Those that the module's code multiplies or looks up. Each has the layout of its uses there."""
    return draft.once((Found, node), lambda: _kernels_in(node, draft))


def _kernels_in(node: Mox, draft: Draft) -> list[Found]:
    found, params = stored_in(walk(node), draft), params_of(node)
    stored, uses = [each.kernel.path for each in found], uses_of(node, draft)
    for symbol, own in uses.by_kernel.items():
        is_cast = own[0].track.is_plain and not jnp.issubdtype(symbol.value.dtype, jnp.floating)
        if not is_cast and not any(starts_with(params[symbol].path, path) for path in stored):
            holders = {holder_of(use.node, symbol, draft): None for use in own}
            outermost = [each for each in holders if each and holders.keys().isdisjoint(each._ancestry)]
            inside = [each for each in outermost if each is node or node in each._ancestry]
            found.append(Found(kernel_of(params[symbol], own, symbol in uses.also_read, draft), inside))
    return found


class Live(NamedTuple):
    """The params of a running call that no inner call restores."""

    uses: dict[Symbol, list[Use]]
    values: dict[Symbol, Any]
    only_read: dict[Symbol, KeyPath]  # the matrices that meet something else before any product, as under dropout


def live_uses(region: Region, host: Host) -> Live:
    nodes = list(region.nodes())
    hits = ((node, hit.action) for node in nodes for hit in hits_at(node) if isinstance(hit.action, OnKernels))
    stored = [(*node._setting.path, *below) for node, action in hits for below in action.forms(region.frame)]
    held = {id(each.value): (*host.model.prefix, *each.path) for each in host.params()}
    params: dict[Symbol, KeyPath] = {
        symbol: held[id(value)] for symbol, value in region.consts.items() if id(value) in held
    }
    params = {symbol: path for symbol, path in params.items() if not any(starts_with(path, each) for each in stored)}
    constants = {symbol for symbol, value in region.consts.items() if not is_tracer(value)}
    uses, also_read = uses_in(nodes, params, constants)
    only_read = {symbol: path for symbol, path in params.items() if symbol in also_read and symbol not in uses}
    return Live(uses, {symbol: region.consts[symbol] for symbol in params if isinstance(symbol, Var)}, only_read)


def takes_gradient(region: Region) -> bool:
    """Then its kernels have transposed products too, which only a change of the whole matrix reaches."""
    return any(node._setting.phase == "backward" for node in region.nodes())


def applied(node: Mox, draft: Draft) -> Mox:
    """For a call that only initialises, as one in `generate` does for its cache: the call that has the weights."""
    calls = _calls(draft)[module_frame(node).names[0].general] if module_frame(node).top.initializes else ()
    return next((call for call in calls if not module_frame(call).top.initializes), node)


def with_initialising(actions: Mapping[Expr, Action], draft: Draft) -> dict[Expr, Action]:
    """Those calls get the actions too, which do nothing there, so that one anchor serves all."""
    like = (
        (call, each) for node, each in actions.items() for call in _calls(draft)[module_frame(node).names[0].general]
    )
    return {call: action for call, action in like if module_frame(call).top.initializes} | dict(actions)


def _calls(draft: Draft) -> Mapping[Hashable, list[Mox]]:
    def grouped() -> Mapping[Hashable, list[Mox]]:
        calls = defaultdict(list)
        for node in draft.modules:
            calls[module_frame(node).names[0].general].append(node)
        return calls

    return draft.once(_calls, grouped)


def notice_others(label: str, node: Mox, taken: Sequence[Kernel], why: str, draft: Draft) -> None:
    """Names the weight matrices of a selected module that a recipe leaves alone."""
    done = {kernel.path for kernel in taken} | {each._setting.path for each in walk(node) if is_adapter(each)}
    places = {kernel.place for kernel in taken}  # a tied weight has several paths
    left: dict[str, None] = {}
    for weight in params_of(node).values():
        is_done = any(weight.path[:length] in done for length in range(len(weight.path) + 1))
        is_done = is_done or (weight.argument is not None and Storage.holder(weight, draft) in places)
        if weight.is_counted and not is_done and weight.path[-1] not in _VECTORS and _is_matrix(weight, node, draft):
            left[path_text(weight.path)] = None
    if left:
        more = f" and {len(left) - 4} more" if len(left) > 4 else ""
        warn(f"`{label}` on {node.xpath} leaves {', '.join(list(left)[:4])}{more} alone. {why}")


def _is_matrix(weight: Weight, node: Mox, draft: Draft) -> bool:
    shape = weight.symbol.value.shape
    if sum(size > 1 for size in shape) < 2:
        return False
    holders = [each for each in walk(node) if is_module(each) and starts_with(weight.path, each._setting.path)]
    holder = max(holders, key=lambda each: len(each._setting.path), default=node)
    assert isinstance(holder, Mox)
    return sum(size > 1 for size in _stack(holder, weight, draft).remove(shape)) > 1


def but_tables(found: Sequence[Found]) -> list[Found]:
    """An embedding counts only in a module that has no other kernel."""
    return [each for each in found if not each.kernel.is_table] or list(found)


def abstract(kernel: Kernel) -> Any:
    """Its box or variable as it was traced, or else a bare array."""
    return jax.ShapeDtypeStruct(kernel.shape, kernel.matrices.dtype) if kernel.like is None else kernel.like
