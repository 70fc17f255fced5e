"""`remat` and `freeze`, which change how a node trains and not what it computes."""

from typing import Any

import jax

from yax_nb._edit.draft import Draft, Recipe, Replacement, Substitution, require_module
from yax_nb._errors import EditError
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.hosts import Args, Held, Host, Kwargs
from yax_nb._trace.isolation import Isolated
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import KeyPath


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
        return draft.once(self, lambda: _Freezing(draft))


class _Freezing(Action):
    label = "freeze"

    def __init__(self, draft: Draft) -> None:
        # Other collections are results of the call, such as sown losses.
        weights, consts = draft.recording.mox.weights, draft.recording.consts
        self.collections = {w.collection for w in weights if w.argument is not None or w.symbol in consts}

    def run(self, visit: Visit) -> Any:
        depth, number = visit.entry.order
        layer = visit.recorder.open.layers[-depth]
        home = layer.home(visit.host, visit.frame.names[-depth])[1]
        later = [edit.added_paths for edit in layer.edits[number + 1 :] if isinstance(edit, Substitution)]

        def is_held(below: KeyPath) -> bool:
            path = (*home, *below)
            return not any(path[:length] in paths for paths in later for length in range(len(path)))

        def stopped(held: Held) -> Any:
            return jax.lax.stop_gradient(held.value) if is_held(held.path[len(visit.host.path) :]) else held.value

        def frozen(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_params(stopped, lambda twin: visit.inner(twin, args, kwargs))

        def goes_on(statistic: tuple[str, KeyPath] | None) -> bool:
            return statistic is None or statistic[0] not in self.collections or not is_held(statistic[1])

        isolated = Isolated(frozen, visit.host, visit.args, visit.kwargs)
        out, changes = isolated.evaluate()
        kept = (
            {key: value for key, value in changed.items() if goes_on(store.statistic(key))}
            for store, changed in zip(isolated.stores, changes)
        )
        isolated.commit(list(kept))
        return out


def freeze() -> Replacement:
    """No gradient reaches the module's weights through it, and its statistics are not updated."""
    return _Freeze()
