"""`remat` and `freeze`, which change how a node trains and not what it computes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from yax_nb._edit.contractions import params_of
from yax_nb._edit.draft import Draft, Recipe, Replacement, Substitution, require_module
from yax_nb._edit.storage import stored_operands
from yax_nb._errors import EditError, warn
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.hosts import Args, Held, Host, Kwargs
from yax_nb._trace.isolation import Isolated
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import KeyPath, path_text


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
        own, added = visit.host.path, list(self._added_later(visit))

        def is_held(path: KeyPath) -> bool:
            for home, paths in added:
                known = path if home == own else (*home, *path[len(own) :])
                if any(known[:length] in paths for length in range(len(known) + 1)):
                    return False
            return True

        def stopped(held: Held) -> Any:
            return jax.lax.stop_gradient(held.value) if is_held(held.path) else held.value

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

    def _added_later(self, visit: Visit) -> Iterator[tuple[KeyPath, set[KeyPath]]]:
        """For each later edit of this model: where it knows the module to be, and the paths that it adds."""
        for depth, edit in visit.recorder.after(visit.entry):
            name = visit.frame.names[depth]
            if isinstance(edit, Substitution) and edit.concerns(name):
                yield visit.recorder.open.layers[depth].home(visit.host, name)[1], edit.added_paths

    def confirm(self, nodes: Sequence[Expr]) -> None:
        params = {symbol: weight for node in nodes for symbol, weight in params_of(node).items()}
        for node in walk(nodes[0]._root):
            used = [params[symbol] for symbol in stored_operands(node) if symbol in params]
            frames = node._place.context.frames if used else ()
            is_frozen = any(isinstance(hit.action, _Freezing) for frame in frames for hit in frame.hits)
            if any(frame.kind == "module" for frame in frames) and not is_frozen:  # not an optimiser's update
                warn(
                    f"{path_text(used[0].path)} is also used outside what is frozen, at {node.xpath}, and gets a "
                    "gradient from there. Freeze that module too, or leave the weight out of training with `split`."
                )
                return


def freeze() -> Replacement:
    """No gradient reaches the module's weights through it, and its statistics are not updated."""
    return _Freeze()
