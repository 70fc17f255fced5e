"""Refuses a trace in which other code reads a weight that an edit has converted or dropped.

Such a reader would get a stack, a scaled kernel or another module's weight, and could not tell. A recipe claims the
weights for the calls that know what became of them. The claim is checked in the trace that is edited, and then in
every trace of the edited function, since another mode or method may have other readers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from yax_nb._edit.draft import Draft
from yax_nb._edit.weights.storage import is_update, outermost_calls, readers_in, use_text
from yax_nb._errors import EditError, warn
from yax_nb._trace.folding.spans import module_frame, span_of
from yax_nb._trace.forms.form import FormOrder
from yax_nb._trace.frames import Plan
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.primitives import LOOKUPS, PRODUCTS
from yax_nb._tree.symbols import KeyPath, Symbol, Weight, path_text, starts_with_any


class Claim(NamedTuple):
    """The terms on which a claimed weight may be read."""

    may_read: Callable[[Expr], bool]
    refusal: str  # what is said of the weight, with {use} in place of the other reader


def claim(node: Mox, weights: Iterable[Weight], terms: Claim, draft: Draft) -> None:
    """Claims these weights of the module at `node`."""
    claims, top = draft.once(_Claims, lambda: _Claims(draft)), module_frame(node).top
    family, start = top.names[0].place
    for weight in weights:
        if weight.collection != "rngs" and not top.initializes:
            claims.by_path[family, (*start, *weight.path[len(top.path) :])][top.names[0].top] = terms


def is_within(reader: Expr, method: Hashable) -> bool:
    """Whether a node lies in a call that has this `general` name."""
    return any(frame.names[0].general == method for frame in span_of(reader).context.frames)


def require_decoded(plan: Plan, root: Mox, first: Mox | None) -> None:
    """Refuses a use of a kernel outside every boundary, which would get the stored arrays and not the kernel.

    A mere penalty on an adapted or rounded kernel only gets a warning, as it may be meant for the stored array.
    """
    if not plan.forms:
        return
    for call in outermost_calls(recording_of(root)):
        forms = {path: form for path, form in call.frame.forms if form.plan is plan and not form.scopes}
        for weight, _ in call.views:
            own = weight.path[len(call.frame.model.prefix) :]
            if (form := forms.get(own) or forms.get(own[:-1])) is None:
                continue
            for reader in readers_in(root)[weight.symbol]:
                if is_update(reader) or any(form in frame.decodes for frame in span_of(reader).context.frames):
                    continue
                if form.order is FormOrder.STORED or reader.tag in PRODUCTS | LOOKUPS:
                    raise EditError(form.undecoded(use_text(reader)))
                return warn(form.undecoded(use_text(reader)))


class _Claims:
    """The claims of one plan. A weight is known by its path in its model, wherever that is among the arguments."""

    def __init__(self, draft: Draft) -> None:
        # By the model's family and the weight's path, and then by the model's outermost call.
        self.by_path: dict[tuple[Hashable, KeyPath], dict[Hashable, Claim]] = defaultdict(dict)
        draft.add(checks=[self.check])

    def check(self, plan: Plan, root: Mox, first: Mox | None) -> None:
        """Refuses a trace in which a claimed weight has a reader that no claim allows. This is a `Check`."""
        plans = recording_of(root).program.plans
        # This edit and later ones bring code that was written for the new weights.
        knowing = plans[plans.index(plan) :] if plan in plans else ()
        renewed = {path for later in knowing[1:] for path in later.vacated}
        # Several models may run on one array, as the calls in `generate` do. Each may read it by its own claim.
        found: dict[Symbol, dict[Claim, KeyPath]] = defaultdict(dict)
        for call in outermost_calls(recording_of(root)):
            name = call.frame.names[0]
            for weight, _ in call.views:
                claims = self.by_path.get((name.family, (*name.place[1], *weight.path[len(call.frame.path) :])), {})
                if not (call.is_init or starts_with_any(weight.path, renewed)):
                    own = (terms for top, terms in claims.items() if top == name.top or not plan.by_call)
                    found[weight.symbol] |= dict.fromkeys(own, weight.path)
        for symbol, paths in found.items():
            if not paths:
                continue
            for reader in readers_in(root)[symbol]:
                if any(each.may_read(reader) for each in paths) or span_of(reader).context.owner.added in knowing:
                    continue
                terms, path = next(iter(paths.items()))
                cause = f"{path_text(path)} {terms.refusal.format(use=use_text(reader))}"
                raise EditError(f"In this call {cause}" if knowing else cause)
