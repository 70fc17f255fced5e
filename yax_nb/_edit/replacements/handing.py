"""Which of a call's arguments a replacement is handed, and how.

A replacement seldom has the parameters of the function that it replaces. It gets what it can take, by name or else
in order. An argument that changes the meaning, as the `axis` of a softmax does, is never dropped silently.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple, Self

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.rules import name_of
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._frameworks.registry import framework_of
from yax_nb._jaxpr import compat
from yax_nb._trace.callsites import NN_FUNCTIONS
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.running.actions import Running
from yax_nb._trace.running.named_calls import code_of
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr

# These only tune the function that has them, so another function does without.
_TUNING = {
    "celu": {"alpha"},
    "dot_product_attention": {"implementation"},
    "elu": {"alpha"},
    "gelu": {"approximate"},
    "leaky_relu": {"negative_slope"},
    "squareplus": {"b"},
    "standardize": {"epsilon", "algorithm"},
}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class HandedArguments(NamedTuple):
    """A call, rearranged for a replacement."""

    args: Args
    kwargs: Kwargs
    moved: list[str]  # the keywords that have gone to the end of `args`
    lost: list[str]  # those that it does not get, although they change the meaning
    is_complete: bool  # it gets all that it requires, and takes all the positional arguments


def parameters_of(fn: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # a builtin
        return inspect.signature(lambda *args: None).parameters


def preset(fn: Any) -> Kwargs:
    """Returns the keywords that `functools.partial` has bound."""
    return {**preset(fn.func), **fn.keywords} if isinstance(fn, functools.partial) else {}


def _hand(fn: Any, args: Args, kwargs: Kwargs, name: str, known: Mapping[str, inspect.Parameter]) -> HandedArguments:
    """Rearranges the call `name(*args, **kwargs)` for `fn`. `known` are the old function's parameters, if any."""
    # Find the parameters of `fn` that the positional arguments leave free.
    parameters, fixed = parameters_of(fn), preset(fn)
    kinds = {parameter.kind for parameter in parameters.values()}
    filled = [key for key, parameter in parameters.items() if parameter.kind in _POSITIONAL][: len(args)]
    free = {
        key: parameter
        for key, parameter in parameters.items()
        if key not in filled and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    required = [key for key, parameter in free.items() if parameter.default is parameter.empty]
    # Fill those by name. A required one, or `axis`, gets the old function's default if the call has left it out.
    defaults = {key: known[key].default for key in (*required, "axis") if key in known and key in free}
    offered = {key: value for key, value in defaults.items() if value is not inspect.Parameter.empty} | kwargs
    taken = {key: value for key, value in offered.items() if key not in fixed and key in free}
    rest = [key for key in kwargs if key not in taken and key not in fixed]
    missing = [key for key in required if key not in taken]
    # Parameters with other names are filled in order, by arrays first if there are too few for all.
    moved = sorted(sorted(rest, key=lambda key: not _holds_array(kwargs[key]))[: len(missing)], key=rest.index)
    # What is still left goes to `**kwargs`, or to `*args` if `fn` takes nothing else.
    if inspect.Parameter.VAR_KEYWORD in kinds:
        # `axis=-1` cannot be told from the default. A function that only passes its call on needs neither.
        if "axis" in known and filled and "axis" not in (*parameters, *fixed, *kwargs):
            taken["axis"] = known["axis"].default
        taken |= {key: kwargs[key] for key in rest if key not in moved and key not in filled}
    elif inspect.Parameter.VAR_POSITIONAL in kinds and not free:
        following = list(known)[len(args) :] if known else [key for key in rest if _holds_array(kwargs[key])]
        moved = following[: next((at for at, key in enumerate(following) if key not in rest), len(following))]
    # What the settings of the user's own function mean is not known, and its replacement may have them built in.
    spared = _TUNING.get(name, set()) | ({"axis"} if _is_last_axis(name, args, kwargs, known) else set())
    lost = [key for key in rest if key not in (*taken, *moved, *spared) and (known or _holds_array(kwargs[key]))]
    is_complete = len(moved) >= len(missing) and (len(filled) == len(args) or inspect.Parameter.VAR_POSITIONAL in kinds)
    return HandedArguments((*args, *(kwargs[key] for key in moved)), taken, moved, lost, is_complete)


def _is_last_axis(name: str, args: Args, kwargs: Kwargs, known: Mapping[str, inspect.Parameter]) -> bool:
    """Whether the call's `axis` is the default, -1, in other words."""
    has_default = "axis" in known and known["axis"].default == -1 and name != "one_hot"
    return has_default and kwargs.get("axis") in ((-1,), -1, getattr(args[0], "ndim", 0) - 1)


def _holds_array(value: Any) -> bool:
    return any(map(is_array, flatten(value)[0]))


def require_function(fn: Any, recipe: str) -> Callable[..., Any]:
    """Returns `fn`, or refuses it for this recipe if it is a module or cannot be called."""
    if not callable(fn) or framework_of(fn):
        fix = "Pass a module as the replacement itself." if callable(fn) else "Pass the function, uncalled."
        raise EditError(f"`{recipe}` takes a function, not {type(fn).__name__}. {fix}")
    return fn


class UserFunction(Running):
    """Runs a function of the user's. In the place of the named function `replaced`, it gets that one's call."""

    leading: tuple[Any, ...] = ()  # stand for the arguments that come before the match's

    def __init__(self, fn: Callable[..., Any], replaced: str | None, function: Any, code: CodeType | None) -> None:
        self.source, self.label, self.replaced, self.watched = fn, name_of(fn), replaced, code
        self.known = parameters_of(function) if function and replaced else {}

    @classmethod
    def of(cls, recipe: Recipe, fn: Callable[..., Any], node: Expr, draft: Draft) -> Self:
        """Returns the action for a match. Matches that replace the same function share one."""
        name, place, code = kind_of(node), span_of(node), None
        # The old parameters are known for a function of `jax.nn`, and for a group that has a signature.
        function = getattr(node._function, "func", node._function)
        function = function if function is NN_FUNCTIONS.get(name) else None
        if node.tag == "function_call" and not node._is_call:
            code = code_of(node, compat.locate(draft.recording.body, place.address)[1].eqns)
        replaced = name if code or (function and node._is_call) else None
        if place.frame and place.frame.signature:
            function, replaced = place.frame.signature, name
        return draft.once((recipe, replaced, code), lambda: cls(fn, replaced, function, code))

    def hand(self, args: Args, kwargs: Kwargs) -> HandedArguments:
        """Returns the call as the user's function can take it."""
        return _hand(functools.partial(self.source, *self.leading), args, kwargs, self.replaced or "", self.known)

    def takes_call(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        if self.known:
            return True
        handed = self.hand(args, kwargs)
        names_each_operand = not handed.kwargs and len(handed.args) == operands and not all(map(is_array, handed.args))
        return handed.is_complete and not names_each_operand

    def takes_scalars(self, arrays: int) -> bool:
        return not self.hand((None,) * arrays, {}).is_complete
