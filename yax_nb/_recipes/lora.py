"""`lora`: finds the product to adapt, and adds the adapter to it."""

import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit import contractions
from yax_nb._edit.anchors import conflict
from yax_nb._edit.contractions import Contraction
from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.plan import Mergeable
from yax_nb._edit.records import Recipe, require_module
from yax_nb._edit.storage import Storage, stack_of, views_of
from yax_nb._errors import EditError, warn
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs, homes_below
from yax_nb._frameworks.paths import holder_path
from yax_nb._frameworks.placement import Stack, named_sharding
from yax_nb._recipes import adapters
from yax_nb._recipes.adapters import Layout, NewAdapter
from yax_nb._trace.folding.places import holdings_of, module_frame, place_of
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._trace.running.regions import Region, in_place_of
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import KeyPath, path_text

NAME = "lora"
_NO_KERNEL = (
    "A kernel counts if it goes straight into a matrix product or a convolution, as that of Dense or "
    "Embed.attend does, and not if it is normalised, masked or concatenated first. Write such an adapter with `wrap`."
)


def lora(rank: int, alpha: float | None = None) -> Recipe:
    """Adds `alpha / rank * x A B` to a module's one product with a kernel. `alpha` defaults to `rank`.

    `migrate` makes the new weights, `<path>/lora/a` and `<path>/lora/b`. `b` starts at zero.

    >>> tuned = yax.sub("//Dense", yax.lora(2, alpha=4), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(tuned, variables)["params"]["layers_0"]["lora"])
    {'a': (4, 2), 'b': (2, 8)}
    """
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise EditError(f"`rank` is an int of at least 1, not {rank!r}.")
    if alpha is not None and (not isinstance(alpha, numbers.Real) or not math.isfinite(alpha)):
        raise EditError(f"`alpha` is a number, not {alpha!r}.")
    return _Lora(int(rank), None if alpha is None else float(alpha))


class _Lora(Recipe):
    label = NAME
    rank: int
    alpha: float | None = None

    @property
    def _alpha(self) -> float:
        return float(self.rank) if self.alpha is None else self.alpha

    def action(self, node: Expr, draft: Draft) -> Action:
        module = require_module(node, NAME)
        if module_frame(module).top.initializes:  # as `generate` does, for its cache: go by the call that has weights
            module = draft.once("applied", lambda: _applied(draft)).get(module_frame(module).names[0].general, module)
        params = contractions.params_of(module)
        found = list(contractions.contractions(walk(module), params))
        if draft.is_differentiated:  # forward-mode rules repeat a product
            found = list({place_of(each.node).spot: each for each in reversed(found)}.values())
        if len(found) != 1:
            fix = f"Select the modules inside it: {node.xpath}//*[dot_general]" if found else _NO_KERNEL
            raise EditError(
                f"`lora` needs a module with one product of an input and a kernel, and {kind_of(node)} at "
                f"{node.xpath} has {len(found) or 'none'}. {fix}"
            )
        weight = params[found[0].origin.stored]
        for other in contractions.unreached(module, found):
            warn(
                f"`lora` on {node.xpath} adapts {path_text(weight.path)} and leaves {path_text(other.path)} as it "
                "is, which is sliced, scaled or a set of experts. Adapt that with `wrap`."
            )
        action = draft.once((NAME, instance_of(module)), lambda: self._adapt(module, found[0], weight, draft))
        if (action.layout.rank, action.alpha) != (self.rank, self._alpha):
            raise conflict(node, f"lora({self.rank}, {self._alpha})", f"lora({action.layout.rank}, {action.alpha})")
        if action.kernel_symbol is not weight.symbol:
            raise EditError(f"The calls of {node.xpath} use different kernels. Select the modules that hold them.")
        return action

    def _adapt(self, node: Mox, found: Contraction, weight: Any, draft: Draft) -> "_Adapted":
        storage, path = Storage.of(node, draft), node._setting.path
        place = storage.place("params", (*storage.own_path(path), NAME))
        if (*path, NAME) in draft.taken or any(place in fresh.paths for fresh in draft.plan.fresh):
            shared = ", as it shares its scope with another adapted module" if (*path, NAME) not in draft.taken else ""
            raise EditError(
                f"{node.xpath} has something named `lora` already{shared}. `merge` the first adapter, then add another."
            )
        owner = next(n for n in reversed(found.node._ancestry) if isinstance(n, Mox))
        views = itertools.chain(views_of(owner), holdings_of(owner).model.views)  # it may be another module's
        view = next(view for view in views if view.weight.symbol is weight.symbol)
        stack, rank = stack_of(view), len(weight.symbol.value.shape)
        axes = found.origin.axes
        if axes is None and found.node.tag != "dot_general" and stack.axes:
            axes = tuple(axis for axis in range(rank) if axis not in stack.axes)  # vmap folds its axis into a conv's
        is_lifted_inside = bool(stack.axes) and owner._setting.transforms != node._setting.transforms
        if axes is None or is_lifted_inside or not jnp.issubdtype(weight.symbol.value.dtype, jnp.floating):
            raise EditError(
                f"The kernel of {node.xpath} is reshaped, scanned or not of floats where it is used, so its input "
                "and output axes cannot be told. Select the innermost module, or write the adapter with `wrap`."
            )
        layout = Layout(adapters.stored_roles(found, axes, stack.axes), stack, self.rank)
        holder = holder_path(draft.arguments, weight.argument)
        draft.note_added(node, (*storage.own_path(path), NAME))
        draft.plan.fresh.append(NewAdapter([place], holder, layout, storage.model.framework))
        return _Adapted(layout, self._alpha, weight.symbol, holder, place)


def _applied(draft: Draft) -> dict[Hashable, Mox]:
    calls = (node for node in draft.modules if not module_frame(node).top.initializes)
    return {module_frame(node).names[0].general: node for node in calls}


class _Adapted(Around, Mergeable):
    label = NAME

    def __init__(self, layout: Layout, alpha: float, symbol: Any, kernel: KeyPath, place: KeyPath) -> None:
        self.layout, self.stack, self.alpha = layout, layout.stack, alpha
        self.kernel_symbol, self.kernel, self.place = symbol, kernel, place

    def merged(self, kernel: Any, added: Sequence[Any], iterations: tuple[int, ...] | None) -> Any:
        scale = self.alpha / self.layout.rank
        return adapters.merger(self.layout, scale, iterations, named_sharding(kernel))(kernel, *added)

    def run(self, visit: Visit) -> Any:
        host = visit.host
        if host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        params = host.params()
        own = {held.path[-1]: held for held in params if held.path[:-1] == (*host.path, NAME)}
        if own.keys() != {"a", "b"}:
            raise EditError(f"The weights have no adapter at {visit.where}/lora. Pass `migrate(edited, weights)`.")
        region = Region(visit.recorder.stack, visit.isolated())
        found = contractions.in_region(region, params)
        if len(found) != 1 or not self._fits(found[0], own):
            raise EditError(
                f"The adapter at {visit.where}/lora does not fit the module's product in this call. "
                "Trace this call, apply `lora` after edits that change the module, and `migrate` again."
            )

        def splice(_: Any, original: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
            (result,) = original(*operands)
            adapter = _AdapterHost(host, found[0], self.layout, self.alpha, own)
            with visit.recorder.adding(NAME):
                return [jax.lax.add(result, visit.recorder.module(adapter, (operands[1 - found[0].side],), {}))]

        return region.finish({found[0].node: in_place_of(found[0].node, splice)})

    def _fits(self, found: Contraction, own: Mapping[Any, Held]) -> bool:
        if found.origin.axes is None or adapters.stored_roles(found, found.origin.axes) != self.layout.roles:
            return False
        one_layer = Layout(self.layout.roles, Stack(), self.layout.rank)
        shapes = one_layer.spread(found.origin.stored.value.shape, self.layout.rank)
        return all(own[name].value.shape == shape for name, shape in shapes.items())


class LoRA:
    """The type of an adapter's node: `alpha / rank * x A B`."""

    __call__ = staticmethod(adapters.update)


class _AdapterHost(Host):
    """Shows the adapter to the recorder as a submodule, in any framework."""

    module, module_ty, name, method, function = None, LoRA, NAME, "__call__", staticmethod(adapters.update)

    def __init__(self, owner: Host, found: Contraction, layout: Layout, alpha: float, own: Mapping[Any, Held]) -> None:
        self.owner, self.found, self.layout, self.alpha, self.own = owner, found, layout, alpha, own
        self.model, self.path = owner.model, (*owner.path, NAME)
        self.homes = homes_below(owner.homes, (NAME,))

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        a, b = self.own["a"].value, self.own["b"].value
        return adapters.update(self.found, self.layout, args[0], a, b, self.alpha / self.layout.rank)

    def fields(self) -> dict[str, Any]:
        return {"rank": self.layout.rank, "alpha": self.alpha}

    def all_variables(self) -> list[Held]:
        return list(self.own.values())

    own_variables = all_variables

    def with_fields(self, fields: Mapping[str, Any]) -> "_AdapterHost":
        if fields.keys() != {"alpha"}:
            raise self._fixed()
        return _AdapterHost(self.owner, self.found, self.layout, fields["alpha"], self.own)

    def with_params(self, fn: Callable[[Held], Any], then: Callable[[Any], Any]) -> Any:
        own = {name: held._replace(value=fn(held)) for name, held in self.own.items()}
        return then(_AdapterHost(self.owner, self.found, self.layout, self.alpha, own))

    def replaced(self, module: Any, name: str | None, method: str) -> Any:
        raise self._fixed()

    def child(self, module: Any, name: str) -> Any:
        raise self._fixed()

    def _fixed(self) -> EditError:
        return EditError("Of an adapter only `alpha` can be changed. Start from the Mox before `lora` instead.")
