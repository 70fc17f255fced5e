"""Checks a finished trace: every module must have been seen, and every edit must be able to hold.

`Recording` runs these on each trace. Without them a module that we could not follow would silently show as bare
equations, and an edit could silently do nothing or leave a gradient as it was.
"""

from collections.abc import Hashable

from yax_nb._errors import EditError, warn
from yax_nb._frameworks.objects import CONSTRUCTOR, ObjectFramework, object_frameworks
from yax_nb._trace import callsites
from yax_nb._trace.folding.spans import module_frame, plans_at, span_of
from yax_nb._trace.frames import Anchor, ModuleFrame, Plan
from yax_nb._trace.program import Program
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module, walk


def require_seen(root: Expr) -> None:
    """Refuses a tree in which the code of a module ran with no node of its own."""
    # A spot without its offset names a function. These are the methods that could run without our seeing the call.
    owners = {
        callsites.spot_of(code, 0)[:-1]: (framework, classes)
        for framework in object_frameworks()
        for code, classes in framework.unseen_code().items()
    }
    checked: set[Hashable] = set()
    if not owners:
        return
    for node in walk(root):
        span = span_of(node)
        if CONSTRUCTOR in node._setting.scope:
            continue
        if span.spot and span.spot[:-1] in owners and (span.context.owner, span.spot[:-1]) not in checked:
            if any(span_of(outer).spot == span.spot for outer in node._ancestry):
                continue  # what JAX inlines into a rebuilt `scan` takes that one's traceback
            checked.add((span.context.owner, span.spot[:-1]))
            framework, classes = owners[span.spot[:-1]]
            frames = (frame for frame in span.context.frames if isinstance(frame, ModuleFrame))
            callers = [frame for frame in frames if issubclass(frame.module_ty, framework.base)]
            own = (frame for frame in span.context.owner.lineage() if not getattr(frame, "is_group", False))
            if not callers or next(own).kind in ("edit", "function"):
                raise framework.unseen(classes[0].__name__)
            if not any(issubclass(frame.module_ty, classes) for frame in callers):
                warn(f"A {classes[0].__name__} that is not an attribute of the model shows as bare equations.")
                return


def require_passed(root: Mox) -> None:
    """Refuses a model that the function builds from weights that it closes over, or makes itself."""
    given = set(root.inputs)
    for node in (node for node in walk(root) if is_module(node) and module_frame(node).outermost is None):
        model = module_frame(node).model
        if isinstance(model.framework, ObjectFramework) and model.location is None:
            params = [weight.symbol for weight in node._held() if weight.collection == "params"]
            if params and given.isdisjoint(params) and dependents(root.children, given).isdisjoint(params):
                raise model.framework.unseen(kind_of(node))


def require_applied(
    root: Mox, program: Program, missed: set[tuple[Plan, Anchor]], hits: set[tuple[Plan, Anchor]]
) -> None:
    """Refuses a trace in which an edit has lost its match, or lies where a rule of JAX's would ignore it.

    `hits` are the anchors at which an action ran. `missed` are those of equations that their owner did not make.
    """
    applied = {plan for plan, _ in hits}
    # A model that carries its edits has no first trace to be compared with.
    for plan, anchor in missed:
        if program.attachment and plan not in applied and anchor.position:
            raise EditError(
                f"This model carries an edit of `{anchor.position.kind}`, and its code no longer calls that "
                "from the same place. Trace the unedited model as it is now, and edit that."
            )
    if not program.plans:
        return
    for node in walk(root):
        if any(plan in program.plans for plan in plans_at(node)):
            require_open(node)
            if rule := span_of(node).context.custom_rule:
                raise EditError(
                    f"In this call {node.xpath} lies inside `{rule}`, whose custom derivative rule knows nothing "
                    "of the edit. Trace this call with `make_mox`, and edit that Mox."
                )


def require_open(node: Expr) -> None:
    """Refuses an edit of a node that lies inside an opaque primitive, such as a Pallas kernel."""
    if tag := span_of(node).context.opaque:
        raise EditError(
            f"{node.xpath} lies inside `{tag}`, which has rules or a kernel of its own that would know nothing of "
            f"the edit. Leave it out with `[not(ancestor::{tag})]`, replace `//{tag}` as a whole, or edit the model "
            "first and use the edited Mox in there."
        )
