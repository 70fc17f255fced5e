"""What each kind of `repl` means, and `rule`, which chooses one for each match."""

import functools
from collections.abc import Callable
from typing import Any

from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.donors import Donor
from yax_nb._edit.replacements.modules import NewModule
from yax_nb._errors import EditError, YaxError
from yax_nb._frameworks.registry import framework_of, is_module
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox


def name_of(fn: Any) -> str:
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


class _Rule(Recipe):
    """Asks a function of the user's for the recipe at each match."""

    label = "rule"
    fn: Callable[..., Any]

    def choose(self, node: Expr) -> Recipe | None:
        calls = [outer for outer in node._ancestry[1:] if isinstance(outer, Mox)]
        chosen = self._call(tuple(each.name or kind_of(each) for each in (*calls, node)), node)
        if chosen is node:
            return None
        if not isinstance(chosen, Recipe | Expr) and not is_module(chosen):
            raise EditError(
                f"`{name_of(self.fn)}` returned {type(chosen).__name__} at {node.xpath}, and a rule must return a "
                f"replacement such as `call(fn)`, or `node` to leave it as it is.{self._hint()}"
            )
        return as_recipe(chosen).choose(node)

    def _call(self, path: tuple[str, ...], node: Expr) -> Any:
        return self.fn(path, node)

    def _hint(self) -> str:
        return ""


class _BareRule(_Rule):
    """A function that was passed to `sub` as it is. Its errors suggest `call(fn)`, which the user may have meant."""

    def _call(self, path: tuple[str, ...], node: Expr) -> Any:
        try:
            return self.fn(path, node)
        except YaxError:
            raise
        except Exception as error:
            raise EditError(
                f"`{name_of(self.fn)}` failed at {node.xpath}: {type(error).__name__}: {error}\n{self._hint().strip()}"
            ) from error

    def _hint(self) -> str:
        return (
            " A bare function is a rule, called as `fn(path, node)` to choose a replacement. "
            f"To put `{name_of(self.fn)}` itself in the node's place, write `call({name_of(self.fn)})`."
        )


def rule(fn: Callable[[tuple[str, ...], Expr], Any]) -> Recipe:
    """As the callable that `re.sub` takes: `fn(path, node)` returns a replacement, or `node` to leave it.

    `path` is the chain of calls down to the node, such as `('ResBlock', 'Dense_0')`.

    >>> by_width = yax.rule(lambda path, node: yax.lora(node.attrs["features"] // 2))
    >>> yax.query("//LoRA/@rank", yax.sub("//Dense", by_width, mox))
    (4, 1)
    """
    if not callable(fn):
        raise EditError(f"`rule` takes a function of `(path, node)`, not {type(fn).__name__}.")
    return _Rule(fn)


def as_recipe(repl: Any) -> Recipe:
    """Returns the recipe that a `repl` stands for: a recipe, a node, a module, or a function that acts as a rule."""
    if isinstance(repl, Recipe):
        return repl
    if isinstance(repl, Expr):
        return Donor(repl)
    if (framework := framework_of(repl)) and framework.is_module(repl):
        return NewModule(*framework.adopt(repl))
    name = name_of(repl)
    if isinstance(repl, type) or getattr(repl, "__module__", "").startswith("yax_nb."):
        raise EditError(f"`{name}` must be called to give a replacement: write `{name}(...)`.")
    if callable(repl):
        return _BareRule(repl)
    raise EditError(
        f"A replacement cannot be {type(repl).__name__}. Use a module, a node of another trace, `call(fn)`, "
        "`wrap(fn)`, or a recipe such as `lora(8)` or `patch(0)`."
    )
