"""`call`: runs a function of the user's in place of a node. `_edit/replacements/handing.py` matches the arguments."""

from collections.abc import Callable
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.handing import UserFunction, preset, require_function
from yax_nb._edit.replacements.modules import fitted
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Instead, Visit
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr


class _CallRecipe(Recipe):
    label = "call"
    fn: Callable[..., Any]

    def action(self, node: Expr, draft: Draft) -> Action:
        return _Calling.of(self, self.fn, node, draft)


class _Calling(UserFunction, Instead):
    """Calls the user's function, and never the original."""

    def fit(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Hands a named function's arguments to its replacement, and refuses to lose one that changes the meaning."""
        if self.replaced is None:  # as for `relu`, whose one argument is all that there is to hand on
            return args, kwargs
        handed = self.hand(args, kwargs)
        if handed.lost:
            key = handed.lost[0]
            raise EditError(
                f"The model calls `{self.replaced}` with {key}={plain(kwargs[key])}, and `{self.label}` would not be "
                f"told. Give it a parameter `{key}`, or `**_` if it is to do without."
            )
        return handed.args, handed.kwargs | preset(self.source)

    def run(self, visit: Visit) -> Any:
        return self.source(*visit.args, **fitted(self.source, visit, visit.args, visit.kwargs))


def call(fn: Callable[..., Any]) -> Recipe:
    """`fn` in the node's place. It gets a module's or a function's arguments, or a primitive's operands.

    >>> edited = yax.sub("//relu", yax.call(jax.nn.gelu), mox)
    >>> yax.query("//*[@added]/@name", edited)
    ('gelu',)
    """
    return _CallRecipe(require_function(fn, "call"))
