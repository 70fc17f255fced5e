"""`wrap`: runs a function of the user's around a node, and gives it the original call as its first argument."""

from collections.abc import Callable
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.handing import HandedArguments, UserFunction, require_function
from yax_nb._edit.replacements.modules import fitted
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.nodes import Expr


class _Wrap(Recipe):
    label = "wrap"
    fn: Callable[..., Any]

    def action(self, node: Expr, draft: Draft) -> Action:
        return _Wrapping.of(self, self.fn, node, draft)


class _Wrapping(UserFunction, Around):
    leading = (None,)  # `original` comes before the node's own arguments

    def run(self, visit: Visit) -> Any:
        handed = (
            self.hand(visit.args, visit.kwargs)
            if self.replaced
            else HandedArguments(visit.args, visit.kwargs, moved=[], lost=[], is_complete=True)
        )
        kwargs, count = fitted(self.source, visit, (None, *handed.args), handed.kwargs), len(visit.args)
        # `original` passes these keywords by itself, unless the wrapper gives others.
        withheld = {key: value for key, value in visit.kwargs.items() if self.replaced or key not in kwargs}
        # For a named function, positional arguments beyond the model's own go back to being keywords, with these names.
        others = (list(self.known)[count:] or visit.kwargs) if self.replaced else ()
        names = [*handed.moved, *(key for key in others if key not in handed.moved)]

        def original(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip(names, args[count:]))
            return visit.original(*args[:count], *args[count + len(named) :], **withheld | named | kwargs)

        return self.source(original, *handed.args, **kwargs)


def wrap(fn: Callable[..., Any]) -> Recipe:
    """`fn(original, *args, **kwargs)` in the node's place. `original` may be called any number of times.

    >>> doubled = yax.sub("(//Dense)[last()]", yax.wrap(lambda f, x: 2 * f(x)), mox)
    >>> bool(jnp.allclose(doubled(variables, x), 2 * mox(variables, x)))
    True
    """
    return _Wrap(require_function(fn, "wrap"))
