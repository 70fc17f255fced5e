"""`call`, `wrap` and `rule`, and what each kind of `repl` means."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import flax.linen as nn

from yax_nb._edit import handing
from yax_nb._edit.donors import Donor
from yax_nb._edit.draft import Draft, Recipe, Replacement
from yax_nb._edit.modules import NewModule, fitted, place_text
from yax_nb._errors import EditError, YaxError
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.bodies import locate
from yax_nb._trace.callsites import NN_FUNCTIONS
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.named_calls import code_of
from yax_nb._trace.pytrees import is_array, is_stateful
from yax_nb._tree.attributes import plain
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox


def _name(fn: Any) -> str:
    return _name(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


class _UserFunction(Recipe):
    def __init__(self, fn: Callable[..., Any], recipe: str) -> None:
        if not callable(fn) or isinstance(fn, nn.Module) or is_stateful(fn):
            fix = "Pass a module as the replacement itself." if callable(fn) else "Pass the function, uncalled."
            raise EditError(f"`{recipe}` takes a function, not {type(fn).__name__}. {fix}")
        self.source = fn
        self.label = _name(fn)


class _Call(_UserFunction):
    replaces = True

    def plan(self, node: Expr, draft: Draft) -> Action:
        return _for_function(_CallForFunction, self, node, draft) or self

    def run(self, visit: Visit) -> Any:
        kwargs = fitted(self.source, visit, visit.args, visit.kwargs, place_text(visit))
        return self.source(*visit.args, **kwargs)


class _Wrap(_UserFunction):
    def plan(self, node: Expr, draft: Draft) -> Action:
        return _for_function(_WrapForFunction, self, node, draft) or self

    def run(self, visit: Visit) -> Any:
        args = (visit.original, *visit.args)
        kwargs = fitted(self.source, visit, args, visit.kwargs, place_text(visit))
        if withheld := {name: value for name, value in visit.kwargs.items() if name not in kwargs}:
            args = (functools.partial(visit.original, **withheld), *visit.args)
        return self.source(*args, **kwargs)


class _ForFunction(Action):
    """In the place of a named function, whose call it gets."""

    def __init__(self, recipe: _UserFunction, name: str, function: Any, code: CodeType | None) -> None:
        self.recipe, self.name, self.watched = recipe, name, code
        self.source, self.label = recipe.source, recipe.label
        self.known = handing.parameters_of(function) if function else {}

    def hand(self, args: Args, kwargs: Kwargs) -> handing.Handed:
        fn = self.source if self.replaces else functools.partial(self.source, None)
        return handing.hand(fn, args, kwargs, self.name, self.known)

    def takes(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        handed = self.hand(args, kwargs)
        names_each_operand = not handed.kwargs and len(handed.args) == operands and not all(map(is_array, handed.args))
        return bool(self.known) or (handed.is_complete and not names_each_operand)


class _CallForFunction(_ForFunction):
    replaces = True

    def fit(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        handed = self.hand(args, kwargs)
        for key in handed.lost:
            raise EditError(
                f"The model calls `{self.name}` with {key}={plain(kwargs[key])}, and `{self.label}` would not be "
                f"told. Give it a parameter `{key}`, or `**_` if it is to do without."
            )
        return handed.args, handed.kwargs | handing.preset(self.source)

    def run(self, visit: Visit) -> Any:
        return self.recipe.run(visit)


class _WrapForFunction(_ForFunction):
    def run(self, visit: Visit) -> Any:
        handed, count = self.hand(visit.args, visit.kwargs), len(visit.args)
        names = [*handed.moved, *(key for key in list(self.known)[count:] or visit.kwargs if key not in handed.moved)]

        def original(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip(names, args[count:]))
            return visit.original(*args[:count], *args[count + len(named) :], **visit.kwargs | named | kwargs)

        args = (original, *handed.args)
        return self.source(*args, **fitted(self.source, visit, args, handed.kwargs, place_text(visit)))


def _for_function(kind: type[_ForFunction], recipe: _UserFunction, node: Expr, draft: Draft) -> Action | None:
    if node.tag != "function_call":
        return None
    name, place = kind_of(node), node._place
    function = getattr(node._function, "func", node._function)
    function = function if function is NN_FUNCTIONS.get(name) else None
    code = None if place.frame else code_of(node, locate(draft.recording.body, place.address)[1].eqns)
    if not (function if place.frame else code):
        return None
    return draft.once((recipe, name, code), lambda: kind(recipe, name, function, code))


class _Rule(Replacement):
    label = "rule"

    def __init__(self, fn: Callable[..., Any], is_bare: bool) -> None:
        self.fn, self.is_bare = fn, is_bare

    def choose(self, node: Expr) -> Replacement | None:
        calls = [n for n in node._ancestry[1:] if isinstance(n, Mox)]
        path = tuple(n.name or kind_of(n) for n in (*calls, node))
        name = _name(self.fn)
        hint = (
            f"A bare function is a rule, called as `fn(path, node)` to choose a replacement. "
            f"To put `{name}` itself in the node's place, write `call({name})`."
        )
        try:
            chosen = self.fn(path, node)
        except Exception as error:
            if not self.is_bare or isinstance(error, YaxError):
                raise
            raise EditError(f"`{name}` failed at {node.xpath}: {type(error).__name__}: {error}\n{hint}") from error
        if chosen is node:
            return None
        if not isinstance(chosen, Replacement | Expr | nn.Module) and not is_stateful(chosen):
            raise EditError(
                f"`{name}` returned {type(chosen).__name__} at {node.xpath}, and a rule must return a replacement "
                f"such as `call(fn)`, or `node` to leave it as it is. {hint if self.is_bare else ''}".strip()
            )
        return choose(interpret(chosen), node)


def call(fn: Callable[..., Any]) -> Replacement:
    """`fn` in the node's place. It gets a module's `*args, **kwargs`, or an equation's array operands."""
    return _Call(fn, "call")


def wrap(fn: Callable[..., Any]) -> Replacement:
    """`fn(original, *args, **kwargs)` in the node's place. `original` may be called any number of times."""
    return _Wrap(fn, "wrap")


def rule(fn: Callable[[tuple[str, ...], Expr], Any]) -> Replacement:
    """As the callable that `re.sub` takes: `fn(path, node)` returns a replacement, or `node` to leave it.

    `path` is the chain of calls down to the node, such as `('ResBlock', 'Dense_0')`.
    """
    if not callable(fn):
        raise EditError(f"`rule` takes a function of `(path, node)`, not {type(fn).__name__}.")
    return _Rule(fn, is_bare=False)


def interpret(repl: Any) -> Replacement:
    if isinstance(repl, Replacement):
        return repl
    if isinstance(repl, Expr):
        return Donor(repl)
    if isinstance(repl, nn.Module):
        if repl.scope is not None:
            raise EditError(
                "A bound module would lose its weights here. Pass the unbound one, and put its variables "
                "into what `migrate` returns."
            )
        return NewModule(repl, repl.name)
    if is_stateful(repl):
        from yax_nb._trace.nnx_graph import clone

        return NewModule(clone(repl), None)
    name = _name(repl)
    if isinstance(repl, type) or getattr(repl, "__module__", "").startswith("yax_nb."):
        raise EditError(f"`{name}` must be called to give a replacement: write `{name}(...)`.")
    if callable(repl):
        return _Rule(repl, is_bare=True)
    raise EditError(
        f"A replacement cannot be {type(repl).__name__}. Use a module, a node of another trace, `call(fn)`, "
        "`wrap(fn)`, or a recipe such as `lora(8)` or `patch(0)`."
    )


def choose(replacement: Replacement, node: Expr) -> Replacement | None:
    """The replacement for one match. None to leave it."""
    return replacement.choose(node) if isinstance(replacement, _Rule) else replacement
