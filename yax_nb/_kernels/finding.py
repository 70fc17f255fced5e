"""Finds the kernels of a selection, in whatever form earlier edits have stored them, and the modules that hold them.

A mistake here gives an odd layout or leaves a weight alone. It cannot give a wrong number: the interpreter of forms
follows each kernel to all its uses, whether or not they were found here.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._edit.weights.contractions import is_adapter, params_of
from yax_nb._edit.weights.storage import Storage, mirrors_of, readers_in, stack_around, stack_of, views_of
from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.placement import Stack, abstract_stack
from yax_nb._kernels.uses import Use, uses_in
from yax_nb._trace.folding.spans import holdings_of, module_frame, span_of
from yax_nb._trace.folding.variables import WeightView
from yax_nb._trace.forms.form import Form, FormOrder, Kernel
from yax_nb._trace.forms.matrices import Matrices, Roles
from yax_nb._trace.frames import Action
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.primitives import PRODUCTS
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, Symbol, Var, Weight, origin_of, path_text, starts_with, starts_with_any

_VECTORS = ("bias", "scale")  # these have several axes in attention, and are no matrices


class Earlier(NamedTuple):
    """A form that an earlier edit has given a kernel, or one of the arrays that a kernel is stored as."""

    form: Form
    stack: Stack  # in this trace
    below: KeyPath  # the path of that array in the kernel's place; empty for the kernel itself


class Candidate(NamedTuple):
    """A kernel in a selected module."""

    kernel: Kernel
    symbols: Sequence[Symbol]  # the arrays that it is stored as
    holders: Sequence[Mox]  # the innermost modules that hold it and use it; none is inside another
    earlier: Sequence[Earlier]  # in the order of decoding

    @property
    def stored_by(self) -> list[Form]:
        """The forms by which earlier edits store the kernel."""
        return [each.form for each in self.earlier if each.form.order is FormOrder.STORED]


def uses_of(node: Expr, draft: Draft) -> dict[Symbol, list[Use]]:
    """Returns the products and lookups inside a node for each of its params."""
    params = {symbol: weight.path for symbol, weight in params_of(node).items()}
    fused = draft.plan.edit.every_use  # an older folder has no arrays for those kernels
    return draft.once((Use, node), lambda: uses_in(walk(node), params, draft.recording.consts, fused=fused))


def _views_as_stored(node: Mox, symbol: Symbol, draft: Draft) -> Iterator[WeightView]:
    """Yields how a module sees a weight that it holds as it is stored."""
    for view in views_of(node):
        if view.weight.symbol is symbol and Storage.of(node, draft).has_place(view.weight):
            origin = origin_of(view.symbol)
            is_as_stored = origin and origin.axes is not None and list(origin.axes) == sorted(origin.axes)
            if is_as_stored or (isinstance(view.symbol, Var) and view.symbol._mapped):
                yield view


def holder_of(node: Expr, symbol: Symbol, draft: Draft) -> Mox | None:
    """Returns the innermost module around a node that holds this weight."""
    around = (each for each in (node, *reversed(node._ancestry)) if isinstance(each, Mox) and is_module(each))
    return next((each for each in around if any(_views_as_stored(each, symbol, draft))), None)


class _KernelOwner(NamedTuple):
    """Where a stored array belongs: another model may borrow it, as a tied head does."""

    call: Mox  # an outermost call of its model
    weights: list[Weight]  # one for each path at which that model has it


def _homes(draft: Draft) -> Mapping[Symbol, _KernelOwner]:
    """Returns the owner of each stored array: the first model with a place for it, or else the first to have it."""

    def find() -> dict[Symbol, _KernelOwner]:
        homes: dict[Symbol, _KernelOwner] = {}
        is_placed: dict[Symbol, bool] = {}
        for node in draft.modules:
            holdings, storage = holdings_of(node), Storage.of(node, draft)
            carried = holdings.model if module_frame(node).top is module_frame(node) else holdings.own
            for weight, _ in carried.views if carried else ():
                has_place, home = storage.has_place(weight), homes.get(weight.symbol)
                if home is None or (has_place and not is_placed[weight.symbol]):
                    homes[weight.symbol], is_placed[weight.symbol] = _KernelOwner(node, [weight]), has_place
                elif (
                    module_frame(home.call).model is storage.model
                    and has_place
                    and all(weight.path != each.path for each in home.weights)
                ):
                    home.weights.append(weight)  # a tied weight, at another of its paths
        return homes

    return draft.once(_homes, find)


def earlier_forms(symbol: Symbol, draft: Draft) -> tuple[int, list[Earlier]]:
    """Returns how far a stored array lies below its kernel's place, and all forms of that kernel."""
    home = _homes(draft)[symbol]
    top = module_frame(home.call).top
    path = home.weights[0].path[len(top.model.prefix) :]

    def by_kernel() -> dict[KeyPath, list[Earlier]]:
        found, own = defaultdict(list), {at for at, _ in top.forms}
        for (at, form), stack in reversed(top.forms.items()):
            start = next(at[:length] for length in range(len(at) + 1) if at[:length] in own)
            found[start].append(Earlier(form, stack, at[len(start) :]))
        return found

    known = draft.once((Earlier, top), by_kernel)
    length = next((length for length in range(len(path)) if path[:length] in known), len(path))
    return len(path) - length, known.get(path[:length], [])


def _located(weight: Weight, depth: int, draft: Draft) -> dict[str, Any]:
    """Returns the fields of a `Kernel` that say where it is. The weight lies `depth` keys below it."""

    def above(path: KeyPath) -> KeyPath:
        return path[: len(path) - depth]

    call, weights = _homes(draft)[weight.symbol]
    storage, place = Storage.of(call, draft), Storage.holder(weight, draft)
    own, root = tuple(above(storage.own_path(each.path)) for each in weights), None
    if place and storage.has_place(weights[0]) and draft.once(_KernelOwner, lambda: _may_decode_for_function(draft)):
        root = storage.place("params", ())
    return {
        "path": above(weight.path),
        "place": place and above(place),
        "framework": storage.model.framework,
        "paths": own,
        "calls": draft.calls_of(call),
        "root": root,
    }


def _may_decode_for_function(draft: Draft) -> bool:
    """Whether the traced function can be the boundary, as far as this trace tells."""
    for node in draft.modules:
        context = span_of(node).context
        takes_arrays = context.custom_rule or context.opaque or "shard_map" in node._setting.transforms
        if not any(map(is_module, node._ancestry)) and (context.is_differentiated or takes_arrays):
            return False
    return not mirrors_of(draft.recording) and not any(plan.forms for plan in draft.recording.foreign_plans)


def kernel_of(weight: Weight, uses: Sequence[Use], draft: Draft) -> Kernel:
    """Reads a weight's layout from its first use. A lookup comes first, so a tied table has one layout in any trace."""
    held = [use for use in uses if any(map(is_module, use.node._ancestry))] or uses
    first = next((use for use in held if use.is_lookup), held[0])
    user = next((each for each in reversed(first.node._ancestry) if is_module(each)), _homes(draft)[weight.symbol].call)
    assert isinstance(user, Mox)
    stack = _stack(holder_of(first.node, weight.symbol, draft) or user, weight, draft)
    # A kernel that the model computes from integers has the layout of the product's operand.
    is_computed = first.track.axes is None
    value = first.node.arguments[first.side].value if is_computed else weight.symbol.value
    # One layer of a scan has lost its axis already, but one of a `vmap` has not.
    own = Stack() if is_computed and value.ndim < weight.symbol.value.ndim else stack
    inner = own.remove(range(value.ndim))
    roles = Roles(*(tuple(inner.index(axis) for axis in axes if axis in inner) for axes in first.roles))
    if first.contraction and first.node.tag != "dot_general" and (axes := first.contraction.origin.axes):
        channel = inner.index(axes[first.contraction.roles.contracted[0]])  # last, so that neighbours are channels
        roles = roles._replace(contracted=(*(axis for axis in roles.contracted if axis != channel), channel))
    located = _located(weight, 0, draft)
    return Kernel(
        matrices=Matrices(own.remove(value.shape), value.dtype, roles),
        stack=stack,
        like=paths.read(draft.arguments, located["place"]) if located["place"] and not is_computed else None,
        is_table=all(use.is_lookup for use in uses),
        is_plain=all(use.track.is_plain or use.contraction or _is_mapped_conv(use, stack) for use in uses),
        used_as=first.node.arguments[first.side].value.dtype,
        is_computed=is_computed,
        **located,
    )


def _is_mapped_conv(use: Use, stack: Stack) -> bool:
    """Whether it is a convolution with a stacked kernel, where `vmap` folds its axis into one of the kernel's."""
    return bool(stack.axes) and use.node.tag == "conv_general_dilated"


def _stack(holder: Mox, weight: Weight, draft: Draft) -> Stack:
    """Returns how a weight is stacked: as its holder sees it, or else as an earlier form or its neighbours are."""
    own = holdings_of(holder).own
    view = next((view for view in (own.views if own else ()) if view.weight.symbol is weight.symbol), None)
    if view is not None:
        return stack_of(view)
    earlier = earlier_forms(weight.symbol, draft)[1]
    stack, shape = earlier[-1].stack if earlier else stack_around(holder), weight.symbol.value.shape
    fits = all(axis < len(shape) and shape[axis] == size for axis, size in zip(*stack))
    return stack if fits else Stack()


def stored_kernel(weight: Weight, draft: Draft) -> Kernel | None:
    """Returns the kernel that an earlier edit stores in this array. That may have been made before a `roll`."""
    depth, earlier = earlier_forms(weight.symbol, draft)
    last = next((each for each in reversed(earlier) if each.form.order is FormOrder.STORED), None)
    if last is None:
        return None
    kernel, like = last.form.kernel, last.form.kernel.like
    for size in reversed(last.stack.sizes[: max(len(last.stack.axes) - len(kernel.stack.axes), 0)]):
        like = kernel.framework.with_axis(jax.tree.map(lambda x, size=size: abstract_stack(x, 0, size), like), 0)
    return replace(kernel, stack=last.stack, like=like, **_located(weight, depth, draft))


def factor_of(weight: Weight, whole: Kernel, draft: Draft) -> Kernel | None:
    """Returns a matrix that a recipe's own `product` would multiply by, although this trace decodes the kernel."""
    depth, earlier = earlier_forms(weight.symbol, draft)
    shape, batch = whole.stack.remove(weight.symbol.value.shape), len(whole.matrices.batch)
    stored = [each for each in earlier if each.form.has_other_layout]
    if depth != 1 or len(stored) != 1 or stored[0].form.recipe.product is None or len(shape) != batch + 2:
        return None
    matrices = Matrices(shape, weight.symbol.value.dtype, Roles(tuple(range(batch)), (batch,), (batch + 1,)))
    located = _located(weight, 0, draft)
    return Kernel(matrices=matrices, stack=whole.stack, like=paths.read(draft.arguments, located["place"]), **located)


def users_in(node: Mox, symbol: Symbol, draft: Draft) -> list[Expr]:
    """Returns the nodes in a call that compute with a stored array.

    A kernel with a form is decoded before a custom derivative rule, so a call inside the rule stands for its own use.
    """
    if span_of(node).context.custom_rule and earlier_forms(symbol, draft)[1]:
        return [node]
    return [user for user in readers_in(node._root)[symbol] if node in user._ancestry]


def kernels_in(node: Mox, draft: Draft) -> list[Candidate]:
    """Returns the kernels that the module's code multiplies or looks up. Each has the layout of its uses there."""
    return draft.once((Candidate, node), lambda: _kernels_in(node, draft))


def selected_params(node: Expr, module: Mox) -> dict[Symbol, Weight]:
    """Returns the params that a match stands for, given the module that `require_holder` has found for it."""
    return params_of(node if plain_model_of(node) else module)


def selected_kernels(node: Expr, module: Mox, draft: Draft) -> list[Candidate]:
    """Returns the kernels that a match stands for. `module` is what `require_holder` has found for it."""
    params = selected_params(node, module)
    found = [each for each in kernels_in(module, draft) if each.symbols[0] in params]
    computed = [each.kernel for each in found if each.kernel.is_computed]
    if computed and plain_model_of(node):
        raise EditError(f"The function computes a kernel from the integers {computed[0]}. Edit it with `wrap`.")
    return found


def is_beside_kernel(node: Expr, draft: Draft) -> bool:
    """Whether it reads a bias, say, of a layer with no module whose product is selected too, as a name selects both."""

    def layers() -> set[KeyPath]:
        return {each._reading.path[:-1] for each in draft.matches if each._reading and each.tag in PRODUCTS}

    return bool(
        node._reading and node.tag not in PRODUCTS and node._reading.path[:-1] in draft.once(is_beside_kernel, layers)
    )


def _kernels_in(node: Mox, draft: Draft) -> list[Candidate]:
    def candidate(kernel: Kernel, symbols: Sequence[Symbol], users: Sequence[Expr]) -> Candidate:
        holders = {holder_of(user, symbols[0], draft): None for user in users}
        outermost = [each for each in holders if each and holders.keys().isdisjoint(each._ancestry)]
        inside = [each for each in outermost if each is node or node in each._ancestry]
        return Candidate(kernel, symbols, inside, earlier_forms(symbols[0], draft)[1])

    # First come the kernels that earlier edits store, each perhaps as several arrays.
    params, stored = params_of(node), dict[KeyPath, tuple[Kernel, list[Symbol]]]()
    for symbol, weight in params.items():
        if kernel := stored_kernel(weight, draft):
            stored.setdefault(kernel.path, (kernel, []))[1].append(symbol)
    found = []
    for kernel, symbols in stored.values():
        if users := users_in(node, symbols[0], draft):
            found.append(candidate(kernel, symbols, users))
    # Then come the plain ones. Integers that are merely cast for a product are no kernel.
    taken = {symbol for _, symbols in stored.values() for symbol in symbols}
    for symbol, uses in uses_of(node, draft).items():
        is_cast = uses[0].track.is_plain and not jnp.issubdtype(symbol.value.dtype, jnp.floating)
        if not is_cast and symbol not in taken:
            found.append(candidate(kernel_of(params[symbol], uses, draft), [symbol], [use.node for use in uses]))
    return found


def applied(node: Mox, draft: Draft) -> Mox:
    """Returns the call that has the node's weights.

    That is the node itself, unless it only initialises, as a call in `generate` does to make its cache.
    """
    calls = _calls_by_method(draft)[module_frame(node).names[0].general] if module_frame(node).top.initializes else ()
    return next((call for call in calls if not module_frame(call).top.initializes), node)


def with_initialising(actions: Mapping[Expr, Action], draft: Draft) -> dict[Expr, Action]:
    """Extends the actions to the calls that only initialise. They do nothing there, but one anchor then serves all."""
    like = (
        (call, each)
        for node, each in actions.items()
        for call in _calls_by_method(draft)[module_frame(node).names[0].general]
    )
    return {call: action for call, action in like if module_frame(call).top.initializes} | dict(actions)


def _calls_by_method(draft: Draft) -> Mapping[Hashable, list[Mox]]:
    """Returns the calls of modules by their `general` name, which the calls of one method share."""
    pairs = ((module_frame(node).names[0].general, node) for node in draft.modules)
    return draft.once(_calls_by_method, lambda: grouped(pairs))


def notice_others(label: str, node: Mox, taken: Sequence[Kernel], why: str, draft: Draft) -> None:
    """Names the weight matrices of a selected module that a recipe leaves alone."""
    if plain_model_of(node):  # nothing tells a matrix there from a stack of vectors
        return
    done = {kernel.path for kernel in taken} | {each._setting.path for each in walk(node) if is_adapter(each)}
    places = {kernel.place for kernel in taken}  # a tied weight has several paths
    left: dict[str, None] = {}
    for weight in params_of(node).values():
        is_tied = weight.argument is not None and Storage.holder(weight, draft) in places
        is_done = starts_with_any(weight.path, done) or is_tied
        if weight.is_counted and not is_done and weight.path[-1] not in _VECTORS and _is_matrix(weight, node, draft):
            left[path_text(weight.path)] = None
    if left:
        more = f" and {len(left) - 4} more" if len(left) > 4 else ""
        warn(f"`{label}` on {node.xpath} leaves {', '.join(list(left)[:4])}{more} alone. {why}")


def _is_matrix(weight: Weight, node: Mox, draft: Draft) -> bool:
    """Whether one layer of the weight has at least two axes that are longer than 1."""
    shape = weight.symbol.value.shape
    if sum(size > 1 for size in shape) < 2:
        return False
    holders = [each for each in walk(node) if is_module(each) and starts_with(weight.path, each._setting.path)]
    holder = max(holders, key=lambda each: len(each._setting.path), default=node)
    assert isinstance(holder, Mox)
    return sum(size > 1 for size in _stack(holder, weight, draft).remove(shape)) > 1


def but_tables(found: Sequence[Candidate]) -> list[Candidate]:
    """Leaves out embeddings, unless there is no other kernel."""
    return [each for each in found if not each.kernel.is_table] or list(found)


def abstract(kernel: Kernel) -> Any:
    """Returns its box or variable as it was traced, or else a bare array."""
    return jax.ShapeDtypeStruct(kernel.shape, kernel.matrices.dtype) if kernel.like is None else kernel.like
