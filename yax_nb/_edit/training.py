"""`remat` and `freeze`, which change how a node trains and not what it computes."""

from collections.abc import Sequence
from typing import Any

import jax

from yax_nb._edit.contractions import params_of
from yax_nb._edit.draft import Draft, Recipe, Replacement, Substitution, require_module
from yax_nb._edit.storage import stored_operands
from yax_nb._errors import EditError, warn
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.frames import MADE
from yax_nb._trace.hosts import Args, Held, Host, Kwargs
from yax_nb._trace.isolation import Isolated
from yax_nb._tree.dataflow import differentiable
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import path_text


class _Remat(Recipe):
    label = "remat"

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def run(self, visit: Visit) -> Any:
        isolated = Isolated(visit.inner, visit.host, visit.args, visit.kwargs)
        return isolated.finish(jax.checkpoint(lambda: isolated.run(), policy=self.policy)())


def remat(policy: Any = None) -> Replacement:
    """As `jax.checkpoint`: the backward pass computes the node again instead of keeping its activations."""
    if policy is not None and not callable(policy):
        raise EditError(f"`policy` is one of `jax.checkpoint_policies`, not {policy!r}.")
    return _Remat(policy)


class _Freeze(Replacement):
    label = "freeze"

    def plan(self, node: Expr, draft: Draft) -> Action:
        require_module(node, self.label)
        return draft.once(_Freeze, lambda: _Freezing(draft))


class _Freezing(Action):
    label = "freeze"

    def __init__(self, draft: Draft) -> None:
        # Other collections are results of the call, such as sown losses.
        given = (item for carried in draft.recording.carried for item in carried.frame.carried)
        self.collections = {held.collection for held, index in given if index != MADE}

    def run(self, visit: Visit) -> Any:
        layers, names = visit.recorder.open.layers, visit.frame.names
        later = [(depth, edit) for depth, edit in visit.recorder.after(visit.entry) if isinstance(edit, Substitution)]
        added = [(layers[depth], paths) for depth, edit in later for paths in edit.added_in(names[depth])]

        def is_held(held: Held) -> bool:
            known = ((layer.path_of(held), paths) for layer, paths in added)
            return not any(path[:length] in paths for path, paths in known for length in range(len(path) + 1))

        def stopped(held: Held) -> Any:
            return jax.lax.stop_gradient(held.value) if is_held(held) else held.value

        def frozen(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_params(stopped, lambda twin: visit.inner(twin, args, kwargs))

        def goes_on(statistic: Held | None) -> bool:
            return statistic is None or statistic.collection not in self.collections or not is_held(statistic)

        isolated = Isolated(frozen, visit.host, visit.args, visit.kwargs)
        out, changes = isolated.evaluate()
        kept = (
            {key: value for key, value in changed.items() if goes_on(store.statistic(key))}
            for store, changed in zip(isolated.stores, changes)
        )
        isolated.commit(list(kept))
        return out

    def confirm(self, nodes: Sequence[Expr]) -> None:
        params = {symbol: weight for node in nodes for symbol, weight in params_of(node).items()}
        root = nodes[0]._root
        is_step = any(node._setting.phase == "backward" for node in walk(root))
        for node in differentiable(root):
            used = [params[symbol] for symbol in stored_operands(node) if symbol in params]
            frames = node._place.context.frames if used else ()
            is_update = is_step and not any(frame.kind == "module" for frame in frames)  # an optimiser's
            is_frozen = any(isinstance(hit.action, _Freezing) for frame in frames for hit in frame.hits)
            if used and not is_update and not is_frozen:
                warn(
                    f"{path_text(used[0].path)} is also used outside what is frozen, at {node.xpath}, and gets a "
                    "gradient from there. Freeze that module too, or leave the weight out of training with `split`."
                )
                return


def freeze() -> Replacement:
    """No gradient reaches the module's weights through it, and its statistics are not updated."""
    return _Freeze()
