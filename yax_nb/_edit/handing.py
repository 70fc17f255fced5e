"""Which of a call's arguments a replacement is handed, and how."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import flatten, is_array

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


class Handed(NamedTuple):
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
    return {**preset(fn.func), **fn.keywords} if isinstance(fn, functools.partial) else {}


def hand(fn: Any, args: Args, kwargs: Kwargs, name: str, known: Mapping[str, inspect.Parameter]) -> Handed:
    """The call `name(*args, **kwargs)` as `fn` can take it. `known` are the old function's parameters, if any."""
    parameters, fixed = parameters_of(fn), preset(fn)
    kinds = {parameter.kind for parameter in parameters.values()}
    filled = [key for key, parameter in parameters.items() if parameter.kind in _POSITIONAL][: len(args)]
    free = {
        key: parameter
        for key, parameter in parameters.items()
        if key not in filled and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    required = [key for key, parameter in free.items() if parameter.default is parameter.empty]
    defaults = {key: known[key].default for key in (*required, "axis") if key in known and key in free}
    offered = {key: value for key, value in defaults.items() if value is not inspect.Parameter.empty} | kwargs
    taken = {key: value for key, value in offered.items() if key not in fixed and key in free}
    rest = [key for key in kwargs if key not in taken and key not in fixed]
    missing = [key for key in required if key not in taken]
    # Parameters with other names are filled in order, by arrays first if there are too few for all.
    moved = sorted(sorted(rest, key=lambda key: not _holds_array(kwargs[key]))[: len(missing)], key=rest.index)
    if inspect.Parameter.VAR_KEYWORD in kinds:
        taken |= {key: kwargs[key] for key in rest if key not in moved and key not in filled}
    elif inspect.Parameter.VAR_POSITIONAL in kinds and not free:
        following = list(known)[len(args) :] if known else [key for key in rest if _holds_array(kwargs[key])]
        moved = following[: next((at for at, key in enumerate(following) if key not in rest), len(following))]
    # What the settings of the user's own function mean is not known, and its replacement may have them built in.
    lost = [
        key
        for key in rest
        if key not in (*taken, *moved, *_TUNING.get(name, ())) and (known or _holds_array(kwargs[key]))
    ]
    is_complete = len(moved) >= len(missing) and (len(filled) == len(args) or inspect.Parameter.VAR_POSITIONAL in kinds)
    return Handed((*args, *(kwargs[key] for key in moved)), taken, moved, lost, is_complete)


def _holds_array(value: Any) -> bool:
    return any(map(is_array, flatten(value)[0]))
