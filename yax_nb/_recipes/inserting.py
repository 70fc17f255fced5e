"""`before` and `after`: run a new module on a node's first argument or first result.

The new module becomes a child of the module that the node is or lies in, so its weights go under that one's path.
"""

from collections.abc import Callable
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._edit.matching.anchors import conflict
from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.modules import MODE_KEYWORDS, NewModule, fitted
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import take_arrays
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.nodes import Expr


class _Before(Recipe):
    label = "before"
    module: Any
    name: str | None = None

    def action(self, node: Expr, draft: Draft) -> Action:
        if draft.plan.edit.iterations is not None:
            raise EditError(f"`{self.label}` gives every layer of a scan new weights. Leave out `iterations`.")
        new = NewModule(self.module, self.name)
        owner = new.owner_of(node)
        # The matches at one site share one new module, and so its weights.
        site = self.label, new.site(node, owner, draft)
        action = draft.once(site, lambda: _Inserted(self.label, new, new.add(node, owner, draft, self.label)))
        if action.new.outline != new.outline:
            raise conflict(node, new.outline[0], action.new.outline[0])
        return action


class _After(_Before):
    label = "after"


class _Inserted(Around):
    """Runs the new module, as the child `name` of the host, before or after the original call."""

    def __init__(self, label: str, new: NewModule, name: str) -> None:
        self.label, self.new, self.name = label, new, name

    def run(self, visit: Visit) -> Any:
        if self.label == "after":
            return self._on_first(visit, visit.original(*visit.args, **visit.kwargs))
        args, values = self._on_first(visit, (visit.args, list(visit.kwargs.values())))
        return visit.original(*args, **dict(zip(visit.kwargs, values)))

    def _on_first(self, visit: Visit, tree: Any) -> Any:
        """Returns `tree` with the new module applied to its first array. The module also gets the call's mode."""
        arrays, template = take_arrays(tree)
        if not arrays:
            raise EditError(f"At {visit.where}, there is no array for the module of `{self.label}` to work on.")
        modes = {name: value for name, value in visit.kwargs.items() if name in MODE_KEYWORDS}
        modes = fitted(self.new.module.__call__, visit, (arrays[0],), modes)
        with self.new.taking(visit, arrays[0]):
            return template.fill([visit.host.child(self.new.module, self.name)(arrays[0], **modes), *arrays[1:]])


def _adopted(module: Any, name: Any) -> tuple[Any, str | None]:
    """Checks the arguments, and returns the module as an edit keeps it, with its name."""
    if not ((framework := framework_of(module)) and framework.is_module(module) and callable(module)):
        raise EditError(
            f"This takes a module that can be called, not {type(module).__name__}. For a function, use `wrap`."
        )
    if name is not None and not (isinstance(name, str) and name.isidentifier()):
        raise EditError(f"`name` is a Python name, not {name!r}.")
    module, own = framework.adopt(module)
    return module, name or own


def before(module: Callable[..., Any], *, name: str | None = None) -> Recipe:
    """Runs a new module on the node's first array argument. Its weights go under `<path>/<name>`, or `<path>/before`.

    >>> normed = yax.sub("(//Dense)[2]", yax.before(type(model.layers[0])(8)), mox)
    >>> sorted(yax.migrate(normed, variables)["params"]["layers_2"])
    ['before', 'bias', 'kernel']
    """
    return _Before(*_adopted(module, name))


def after(module: Callable[..., Any], *, name: str | None = None) -> Recipe:
    """Runs a new module on the node's result, or the first array of that. Its weights go under `<path>/after`.

    >>> deeper = yax.sub("(//Dense)[1]", yax.after(type(model.layers[0])(8), name="mixer"), mox)
    >>> sorted(yax.migrate(deeper, variables)["params"]["layers_0"])
    ['bias', 'kernel', 'mixer']
    """
    return _After(*_adopted(module, name))
