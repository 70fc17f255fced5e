"""`fold_batchnorm`: the recipe, and its actions at the norm and at the layer before it.

`migrate` changes the weights (`folding.py`), so the norm has only to hand on its argument. That is right only while the
model runs as it was traced, and so most of this file refuses the calls in which it does not.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.plan import Mergeable, calls_in
from yax_nb._edit.records import Recipe, require_module
from yax_nb._edit.replacements.modules import MODE_KEYWORDS
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._frameworks.registry import is_state
from yax_nb._kernels.finding import applied, with_initialising
from yax_nb._rewrites.batchnorm.affine import route
from yax_nb._rewrites.batchnorm.folding import Fold
from yax_nb._trace.folding.spans import module_frame, span_of
from yax_nb._trace.frames import Action, Frame, ModuleFrame, Plan
from yax_nb._trace.running.actions import Around, Instead, Visit
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import KeyPath, path_text, starts_with


class _FoldBatchNorm(Recipe):
    """The recipe that `fold_batchnorm` returns."""

    label = "fold_batchnorm"

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        norm = applied(require_module(node, self.label), draft)
        if draft.plan.edit.iterations is not None:
            raise EditError(f"`{self.label}` changes the weights of all layers of a scan. Leave out `iterations`.")
        return draft.once((self, instance_of(norm)), lambda: with_initialising(_fold(norm, draft), draft))


def _fold(norm: Mox, draft: Draft) -> dict[Expr, Action]:
    """Adds the fold of one norm to the draft. Returns the actions for all calls of it, and of the layer before it."""
    like = (call for call in draft.modules if call._setting.path == norm._setting.path and not call._helper)
    norms = [call for call in like if call.arguments and call.outputs and instance_of(call) == instance_of(norm)]
    fold = Fold(norms or [norm], draft)
    _require_frozen_alike(fold, norm)
    folded = _Folded(fold, norms[0])
    draft.add(
        converted=[fold], dropped=[fold.places[symbol] for symbol in fold.gone], checks=[folded.require_same_route]
    )
    return {**dict.fromkeys(norms, folded), **dict.fromkeys(fold.layers, folded.layer)}


def _require_frozen_alike(fold: Fold, norm: Mox) -> None:
    """Raises if folding would change what trains.

    The norm's weights go into the layer's, and a new bias lies outside a `freeze` of the layer.
    """

    def freezes(node: Expr) -> set[Frame]:
        return {frame for frame in _modules_around(node) if frame.frozen}

    of_layer, of_norm = freezes(fold.layers[0]), freezes(norm)
    if (of_layer or of_norm) and of_layer.isdisjoint(of_norm) and not (of_norm and fold.old_bias):
        raise fold.affine.refusal(
            "it or the layer before it is frozen, and folding would change what trains. Fold first, and freeze the "
            "layer then."
        )


def _mode(fields: Mapping[str, Any], statics: Any) -> list[Any]:
    """Returns the settings that may say whether a norm trains: its mode fields, and a call's flags and strings."""
    modes = [value for name, value in fields.items() if name in MODE_KEYWORDS]
    return [*modes, *(value for value in statics if isinstance(value, bool | str))]


class _Folded(Instead, Mergeable):
    """Stands in for the norm. It hands on its argument, once it has checked that the fold holds for this call."""

    is_for_evaluation = True
    label = _FoldBatchNorm.label

    def __init__(self, fold: Fold, norm: Mox) -> None:
        self.fold, self.kernel = fold, fold.kernel
        self.takes, self.gives = norm.arguments[0].value.dtype, norm.outputs[0].value.dtype
        self.mode = _mode(norm.params, module_frame(norm).statics)
        # The collections that hold them.
        self.statistics = {weight.collection for weight in norm._held()} - {"params", "rngs"}
        # Settings such as epsilon are in the folded weights, and so must not change. Momentum only matters in training.
        self.numbers = {name: x for name, x in norm.params.items() if type(x) is float and name != "momentum"}
        self.layer = _Scaled(self)

    def require_same_route(self, plan: Plan, root: Mox, first: Mox | None) -> None:
        """Raises if, in the trace of another call, the layer and the norm are not wired as they were in `first`.

        The layer's result is normalised already, so it must go to the norm alone, and nothing else may.
        """
        if first is None or not (calls_in(root)[plan, self.layer] or calls_in(root)[plan, self]):
            return
        layers, norms = (_applying(calls_in(first)[plan, action]) for action in (self.layer, self))
        now, norms_now = (_applying(calls_in(root)[plan, action]) for action in (self.layer, self))
        routes = {route(layer, norms) for layer in layers}
        if len(now) - len(norms_now) != len(layers) - len(norms) or any(route(x, norms_now) not in routes for x in now):
            raise EditError(
                f"A norm was folded into {self.fold.kernel}. In this call that layer's result does not go straight to "
                "the norm alone. Leave that norm out of the selection: edit a trace of this call to see why."
            )

    def merged(self, read: Callable[[KeyPath], Any]) -> dict[KeyPath, Any]:
        return self.fold.undone(read)

    def run(self, visit: Visit) -> Any:
        host, given = visit.host, (*visit.args, *visit.kwargs.values())
        if host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        if _mode(host.fields(), flatten((visit.args, visit.kwargs))[0]) != self.mode:
            raise EditError(
                f"The norm at {path_text(host.path)} was folded with its running statistics, and cannot run in another "
                "mode. Keep it evaluating, or train the model from before this edit, and fold it afterwards."
            )
        if changed := [name for name, value in self.numbers.items() if host.fields().get(name, value) != value]:
            raise EditError(
                f"The norm at {path_text(host.path)} was folded with {changed[0]}={self.numbers[changed[0]]}, and has "
                "another now. Trace the model as it is, and fold that."
            )
        if host.may_train(self.statistics):
            raise EditError(
                f"The norm at {path_text(host.path)} is folded, but this call may change its statistics, and its class "
                "may train then. Leave them out of `mutable`, or that norm out of the selection."
            )
        if any(starts_with(held.path, host.path) for held in host.all_variables() if held.collection != "rngs"):
            raise EditError(
                f"These weights still have the norm {path_text(host.path)}. Pass `migrate(edited, weights)`."
            )
        x = next(filter(is_array, given))
        x = x.astype(self.gives) if x.dtype == self.takes else x
        states = list(filter(is_state, given))  # some frameworks' norms return their state too
        return (x, *states) if states else x


def _applying(calls: Sequence[Expr]) -> list[Expr]:
    """Returns those of the calls that compute on arrays, and are neither helpers nor a part of an `init`."""
    computing = (call for call in calls if call.arguments and call.outputs and not call._helper)
    return [call for call in computing if not any(frame.top.initializes for frame in _modules_around(call))]


def _modules_around(node: Expr) -> Iterator[ModuleFrame]:
    return (frame for frame in span_of(node).context.frames if isinstance(frame, ModuleFrame))


class _Scaled(Around, Mergeable):
    """Runs the layer, and adds the bias if that is new. The layer does not see it then, or some would add it too."""

    label = _FoldBatchNorm.label

    def __init__(self, norm: _Folded) -> None:
        self.norm = norm

    def run(self, visit: Visit) -> Any:
        if self.norm.fold.old_bias or visit.host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        path = (*visit.host.path, "bias")
        if (bias := paths.contents(visit.host.read(path))) is None:
            raise EditError(f"These weights have no folded bias at {visit.where}. Pass `migrate(edited, weights)`.")
        y = visit.host.with_weights({path: None}, lambda twin: visit.inner(twin, visit.args, visit.kwargs))
        return y + bias.astype(y.dtype).reshape(*[1] * (y.ndim - bias.ndim), *bias.shape)


def fold_batchnorm() -> Recipe:
    """Folds a BatchNorm that uses its running statistics into the product before it, which gets a bias if it has none.

    >>> normed = nn.Sequential([nn.Dense(8, use_bias=False), nn.BatchNorm(use_running_average=True)])
    >>> weights = normed.init(jax.random.key(0), x)
    >>> folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(normed.apply)(weights, x))
    >>> jax.tree.map(jnp.shape, yax.migrate(folded, weights))
    {'params': {'layers_0': {'bias': (8,), 'kernel': (4, 8)}}}
    """
    return _FoldBatchNorm()
