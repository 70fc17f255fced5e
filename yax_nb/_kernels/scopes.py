"""The exception to "a form holds for every use of its kernel": one that holds in some calls only.

An adapter on one use of a tied table is such a form, and so is a rounding in some iterations of a scan. The calls open
a named scope, and the interpreter of forms leaves the form out wherever that scope is not open.
"""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.gating import gates
from yax_nb._edit.plan import Neutral
from yax_nb._edit.weights.storage import is_update, readers_in, use_text
from yax_nb._errors import warn
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._jaxpr.markers import SCOPE_PREFIX
from yax_nb._kernels.finding import with_initialising
from yax_nb._kernels.uses import is_rounding
from yax_nb._trace.forms.form import Form
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import Symbol


class _FormScope(Around, Neutral):
    """Runs a call as it was, inside the named scope that turns a form on."""

    def __init__(self, label: str, name: str) -> None:
        self.label, self.name = label, name

    def run(self, visit: Visit) -> Any:
        with jax.named_scope(self.name):
            return visit.original(*visit.args, **visit.kwargs)

    def check(self, where: str, expected: Skeleton, got: Skeleton) -> None:
        """Accepts any result, since it is the original's. If it holds modules, those have gained their adapters."""


def readers_outside(symbols: Sequence[Symbol], calls: Sequence[Expr]) -> list[Expr]:
    """Returns the nodes that compute with a kernel outside these calls. An optimiser's work does not count."""
    readers = (reader for symbol in symbols for reader in readers_in(calls[0]._root)[symbol])
    return [x for x in readers if set(calls).isdisjoint(x._ancestry) and not is_update(x) and not is_rounding(x)]


def notice_outside(form: Form, outside: Sequence[Expr]) -> None:
    """Warns that a form also changes the uses of its kernel outside the selection."""
    if reader := next((each for each in outside if each.tag != "optimization_barrier"), None):
        warn(
            f"{form.kernel} is also used outside the selection, {use_text(reader)}. "
            f"`{form.label}` changes it there too."
        )


def limit(form: Form, calls: Sequence[Mox], outside: Sequence[Expr], draft: Draft) -> dict[Expr, Action]:
    """Makes a form hold in these calls alone. Returns the actions that open its scope there."""
    if outside:
        what = "this adapter" if form.name else f"this `{form.label}`"
        form.unmergeable = (
            f"The kernel {form.kernel} is also used without {what}, {use_text(outside[0])}, and merging would change "
            "that use too. Keep running the edited Mox."
        )
    actions: dict[Expr, Action] = {}
    for call in calls:
        name = f"{SCOPE_PREFIX}{uuid.uuid4().hex}"
        actions[call] = scope = draft.once((_FormScope, instance_of(call)), partial(_FormScope, form.label, name))
        form.scopes.add(scope.name)
        if draft.plan.edit.iterations is not None:
            form.iterations = gates.chosen_iterations(draft.plan.edit.iterations, call)
            if form.kernel.stack.sizes != (call._setting.repeat,):
                form.unmergeable = (
                    f"The `{form.label}` of {form.kernel} is on in some iterations only, and `merge` can express that "
                    "only for a single scan with a kernel for each layer."
                )
    return with_initialising(actions, draft)
