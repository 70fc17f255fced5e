"""`freeze`."""

from collections.abc import Sequence
from typing import Any

import jax

from yax_nb._edit.contractions import params_of
from yax_nb._edit.draft import Draft
from yax_nb._edit.plan import Substitution
from yax_nb._edit.records import Recipe, require_module
from yax_nb._edit.storage import is_update, new_readers, stored_operands, use_text
from yax_nb._errors import warn
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs
from yax_nb._trace.folding.places import hits_around
from yax_nb._trace.frames import MADE, Action, Calls
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.dataflow import differentiable
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text


class _Freeze(Recipe):
    label = "freeze"

    def action(self, node: Expr, draft: Draft) -> Action:
        require_module(node, self.label)
        return draft.once(_Freeze, lambda: _Freezing(draft))


class _Freezing(Around):
    label = "freeze"

    def __init__(self, draft: Draft) -> None:
        given = (item for carried in draft.recording.carried for item in carried.frame.variables)
        collections = {(held.collection, index == MADE) for held, index in given}
        # Such a collection is a result of the call, as sown losses are.
        self.made = {name for name, is_made in collections if is_made and (name, False) not in collections}

    def run(self, visit: Visit) -> Any:
        layers, names = visit.recorder.stack.open.layers, visit.frame.names
        later = (
            (depth, plan) for depth, plan in visit.recorder.stack.after(visit.hit) if isinstance(plan, Substitution)
        )
        added = [(layers[depth], paths) for depth, plan in later for paths in plan.added_in(names[depth])]

        def is_held(held: Held) -> bool:
            known = ((layer.path_of(held), paths) for layer, paths in added)
            return not any(path[:length] in paths for path, paths in known for length in range(len(path) + 1))

        def stopped(held: Held) -> Any:
            return jax.lax.stop_gradient(held.value) if is_held(held) else held.value

        def frozen(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_params(stopped, lambda twin: visit.inner(twin, args, kwargs))

        isolated = visit.isolated(frozen)
        out, changes = isolated.evaluate()
        for store, changed in zip(isolated.stores, changes):
            out, changed = store.hold(out, changed, lambda held: held.collection not in self.made and is_held(held))
            store.commit(changed)
        return out

    def review(self, base: Calls, other: Calls) -> None:
        if new_readers(base[self], other[self]):
            self.confirm(other[self])

    def confirm(self, nodes: Sequence[Expr]) -> None:
        params = {symbol: weight for node in nodes for symbol, weight in params_of(node).items()}
        root = nodes[0]._root
        for node in differentiable(root):
            used = [params[symbol] for symbol in stored_operands(node) if symbol in params]
            is_frozen = used and any(isinstance(hit.action, _Freezing) for hit in hits_around(node))
            if used and not is_update(node) and not is_frozen:
                warn(
                    f"{path_text(used[0].path)} is also used outside what is frozen, {use_text(node)}, and gets a "
                    "gradient from there. Freeze that module too, or leave the weight out of training with `split`."
                )
                return


def freeze() -> Recipe:
    """No gradient reaches the module's weights through it, and its statistics are not updated.

    >>> frozen = yax.sub("(//Dense)[1]", yax.freeze(), mox)
    >>> grads = jax.grad(lambda variables: frozen(variables, x).sum())(variables)
    >>> bool(grads["params"]["layers_0"]["kernel"].any())
    False
    """
    return _Freeze()
