"""`freeze`: runs a module on params whose gradient is stopped, and drops its updates of statistics.

In a traced training step a zero gradient is not enough, since weight decay would still move the weights. There the edit
also asks for a pass over the whole trace, which drops their updates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from yax_nb._edit.draft import Draft
from yax_nb._edit.plan import Neutral, calls_in
from yax_nb._edit.records import Recipe, require_holder
from yax_nb._edit.weights.contractions import params_of
from yax_nb._edit.weights.storage import is_update, readers_in, stored_operands, use_text
from yax_nb._errors import EditError, warn
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs
from yax_nb._frameworks.pytrees import is_array
from yax_nb._trace.folding.spans import hits_around
from yax_nb._trace.frames import MADE, Action, ModuleFrame, Plan
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.dataflow import differentiable
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, origin_of, path_text, starts_with, starts_with_any


class _Freeze(Recipe):
    label = "freeze"

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = require_holder(node, self.label)
        _require_own_params(module, draft)
        action = draft.once(_Freeze, lambda: _freezing(draft))
        if plain_model_of(node):
            action.only = {*(action.only or ()), *(weight.path for weight in node.weights)}
        return {module: action}


def _freezing(draft: Draft) -> "_Freezing":
    """Returns the one action of an edit. In a training step it asks for the pass that drops frozen weights' updates."""
    root = draft.recording.mox
    if draft.is_differentiated:
        readers = (reader for symbol in params_of(root) for reader in readers_in(root)[symbol])
        if draft.plan.edit.iterations is not None and any(map(is_update, readers)):
            raise EditError(
                "This step updates all layers of the scan as one array, so weight decay would move the frozen ones. "
                "Freeze a trace of the model alone, and use an optimiser without weight decay."
            )
        if _returns_master_copy(root):
            raise EditError(
                "This step makes the weights from a copy in another dtype, where weight decay would move the frozen "
                "ones. Let it take that copy alone and cast it for the model, or train only what `split` picks."
            )
        draft.add(needs_root_pass=True)
    return _Freezing(draft)


def _returns_master_copy(root: Mox) -> bool:
    """Whether the function returns an array like a param that is only a cast of another of its results."""
    kinds = {(symbol.value.shape, symbol.value.dtype) for symbol in params_of(root)}
    results = set(root.outputs)
    for result in results:
        origin = origin_of(result)
        is_cast = origin and origin.stored in results and origin.stored.value.dtype != result.value.dtype
        if is_cast and (result.value.shape, result.value.dtype) in kinds:
            return True
    return False


def _require_own_params(module: Mox, draft: Draft) -> None:
    """Refuses a module that is handed a weight made from params that are to train: they would get no gradient."""
    # If a module around it is frozen too, nothing is left there that was meant to train.
    if not draft.once(_require_own_params, lambda: set(draft.matches)).isdisjoint(module._ancestry):
        return
    for symbol, weight in params_of(module).items():
        readers = readers_in(module._root)[symbol]
        if not readers or any(starts_with(reader._setting.path, module._setting.path) for reader in readers):
            continue
        for outer in module._ancestry[1:]:
            others = [other for other in params_of(outer).values() if other.path[:-1] == outer._setting.path]
            if others and outer._setting.path == readers[0]._setting.path:
                raise EditError(
                    f"{outer.xpath} changes {path_text(weight.path)} before its module gets it, as a weight norm does, "
                    f"so {path_text(others[0].path)} would be frozen too. Freeze {outer.xpath}, or leave just those "
                    "weights out of what `split` picks."
                )


class _Freezing(Around, Neutral):
    """Makes the call on a twin with stopped params. What a later edit adds, such as an adapter, still trains."""

    label = "freeze"
    only: set[KeyPath] | None = None  # in a model with no modules, the paths of the selected arrays

    def __init__(self, draft: Draft) -> None:
        given = (item for carried in draft.recording.carried for item in carried.frame.variables)
        collections = {(held.collection, index == MADE) for held, index in given}
        # A collection that is only made, and never passed in, is a result of the call, as sown losses are.
        self.made = {name for name, is_made in collections if is_made and (name, False) not in collections}
        draft.add(checks=[self._notice_new_uses])

    def run(self, visit: Visit) -> Any:
        # Find the paths of the weights that later edits have added in this call.
        programs, names = visit.recorder.stack.open.programs, visit.frame.names
        later = visit.recorder.stack.after(visit.hit)
        added = [(programs[depth], paths) for depth, plan in later for paths in plan.added_in(names[depth])]

        # A kernel is plain here, also if it is stored as several arrays.
        own = {path[len(visit.frame.path) :][:length] for path in self.only or () for length in range(len(path) + 1)}

        def is_held(held: Held) -> bool:
            if self.only is not None and held.path not in own:
                return False
            known = ((program.path_of(held), paths) for program, paths in added)
            return not any(starts_with_any(path, paths) for path, paths in known)

        def frozen(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if host.is_initializing():
                return visit.inner(host, args, kwargs)
            params, frame = {path: held for path, held in host.params().items() if is_held(held)}, visit.frame
            if isinstance(frame, ModuleFrame) and any(hit.action is self for hit in frame.hits):  # it is always on
                frame.frozen.update((*frame.model.prefix, *held.path) for held in params.values())
            stopped = {
                path: jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_array(x) else x, held.value)
                for path, held in params.items()
            }
            return host.with_weights(stopped, lambda twin: visit.inner(twin, args, kwargs))

        # Make the call apart from the model's state, and then apply all its changes but those of frozen statistics.
        isolated = visit.isolated(frozen)
        out, changes = isolated.evaluate()
        for store, changed in zip(isolated.stores, changes):
            out, changed = store.hold(out, changed, lambda held: held.collection not in self.made and is_held(held))
            store.commit(changed)
        return out

    def confirm(self, nodes: Sequence[Expr]) -> None:
        _notice_uses(_unfrozen_uses(nodes))

    def _notice_new_uses(self, plan: Plan, root: Mox, first: Mox | None) -> None:
        """Warns of the uses outside what is frozen that a later trace has, and the first had not."""
        if first is not None and (uses := _unfrozen_uses(calls_in(root)[plan, self])):
            known = _unfrozen_uses(calls_in(first)[plan, self])
            _notice_uses({path: node for path, node in uses.items() if path not in known})


def _unfrozen_uses(calls: Sequence[Expr]) -> dict[KeyPath, Expr]:
    """Returns, by the path of each param of these calls, the first node through which it still gets a gradient."""
    params = {symbol: weight for call in calls for symbol, weight in params_of(call).items()}
    if not params:
        return {}
    uses: dict[KeyPath, Expr] = {}
    for node in differentiable(calls[0]._root):
        used = [params[symbol] for symbol in stored_operands(node) if symbol in params]
        if used and not is_update(node) and not any(isinstance(hit.action, _Freezing) for hit in hits_around(node)):
            uses.setdefault(used[0].path, node)
    return uses


def _notice_uses(uses: dict[KeyPath, Expr]) -> None:
    """Warns of the first of these uses, if there is any."""
    if uses:
        path, node = next(iter(uses.items()))
        warn(
            f"{path_text(path)} is also used outside what is frozen, {use_text(node)}, and gets a "
            "gradient from there. Freeze that module too, or leave the weight out of training with `split`."
        )


def freeze() -> Recipe:
    """No gradient reaches the module's weights through it, and its statistics are not updated.

    `split` and `mask` leave those weights out, and a training step that is traced with its optimiser keeps them.

    >>> frozen = yax.sub("(//Dense)[1]", yax.freeze(), mox)
    >>> grads = jax.grad(lambda variables: frozen(variables, x).sum())(variables)
    >>> bool(grads["params"]["layers_0"]["kernel"].any())
    False
    """
    return _Freeze()
