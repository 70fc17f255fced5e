"""What the recording subclasses of NNX modules miss or change, told from the finished trace."""

import inspect
import itertools
from collections.abc import Collection, Iterable, Sequence
from types import CodeType
from typing import Any

import jax
from flax import nnx

from yax_nb._errors import TraceError, warn
from yax_nb._trace.compat import identity_of
from yax_nb._trace.frames import Frame
from yax_nb._trace.nnx import PLUMBING, is_recording, unseen
from yax_nb._trace.pytrees import is_array
from yax_nb._tree.nodes import Expr, walk


def require_seen(root: Expr) -> None:
    """Refuses a tree in which the code of an NNX module ran with no node of its own."""
    owners: dict[Any, tuple[type, ...]] = {}
    classes: list[type] = [nnx.Module]
    for cls in classes:
        classes += itertools.filterfalse(is_recording, type.__subclasses__(cls))
        for function in vars(cls).values() if cls not in PLUMBING else ():
            code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
            if code is not None and code.co_name != "__init__":
                owners[code] = (*owners.get(code, ()), cls)
    for node in walk(root):
        place = node._place
        if place.spot is not None and (makers := owners.get(place.spot[0])):
            cls = makers[0]
            callers = [frame for frame in place.context.frames if frame.model and frame.model.framework == "nnx"]
            if not callers or place.context.owner.kind in ("edit", "function"):
                raise unseen(cls.__name__)
            if not any(issubclass(frame.module_ty, makers) for frame in callers):
                message = f"A {cls.__name__} that is not an attribute of the model shows as bare equations."
                warn(message)
                return


def require_no_stale_closure(closures: Sequence[tuple[str, Any]], consts: Iterable[Any]) -> None:
    """A function among the attributes goes on reading the object that it was made for, and not our copy."""
    read = set(map(identity_of, consts)) if closures else set()
    for name, part in closures:
        arrays = [leaf for leaf in jax.tree.leaves(nnx.state(part, nnx.Not(nnx.RngState))) if is_array(leaf)]
        if any(identity_of(array) in read or not array.ndim for array in arrays):  # a scalar leaves no trace
            raise TraceError(
                f"The attribute `{name}` is a function that holds the model's own {type(part).__name__}, so the "
                "weights that it reads would be frozen into the trace and get no gradient, as under `nnx.jit`. "
                f"Make `{name}` a method, or pass the module to it as an argument."
            )


def notice_type_tests(fn: Any, frames: Collection[Frame]) -> None:
    """Warns of code that names both `type` and the class of a module, which is now of a subclass."""
    calls = [frame for frame in frames if frame.model and frame.model.framework == "nnx" and frame.module_ty]
    classes = {frame.module_ty.__name__ for frame in calls if frame.module_ty}
    functions = filter(inspect.isfunction, (fn, *(frame.function for frame in calls)))
    for function in filter(inspect.isfunction, set(map(inspect.unwrap, functions))):
        names = _names(function.__code__)
        if names & {"type", "__class__"} and names & classes:
            warn(
                f"`{function.__qualname__}` seems to compare the exact type of a module with {min(names & classes)}. "
                "While it is traced or edited a module is of a subclass, so that test fails. Use `isinstance`."
            )


def _names(code: CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return {*code.co_names, *set(code.co_freevars) - {"__class__"}}.union(*inner)
