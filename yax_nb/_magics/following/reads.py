"""Finds which outer names a piece of code reads, by its bytecode, and whose code it is.

Nothing here may run code of the user's, so it avoids `getattr`, `vars` and `isinstance` on their objects: a property
could have effects, and a lazy proxy would load whatever it stands for.
"""

import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

from yax_nb._tree.nodes import preorder

UNDEFINED = object()  # the value of a name that has none, so that defining it later is a change
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_BY_COMPUTED_NAME = ("globals", "eval", "exec")  # code that uses these may read any variable


def reads(code: CodeType, names: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all that `code` can read from `names`, under the text that reads it: `model`, `state.params`.

    An attribute is followed only where that runs no code. Else the object that has it counts as a whole.
    """
    found: dict[str, Any] = {}
    chains, imports = _outer_names(code)
    for text, *attributes in chains:
        value = names.get(text, UNDEFINED)
        if value is UNDEFINED and text in _BY_COMPUTED_NAME:
            found |= variables_in(names)
        for attribute in attributes:
            if (stored := _stored(value, attribute)) is UNDEFINED:
                break
            text, value = f"{text}.{attribute}", stored
        found[text] = value
    for name, level in imports:
        package = str(names.get("__package__")).rsplit(".", level - 1)[0] if level else ""
        module = ".".join(filter(None, [package, name]))
        found[f"import {module}"] = sys.modules.get(module)
    return found


def variables_in(names: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `names` without Python's `__loader__` and the like, and without IPython's `In`, `_`, `_i3` and so on."""
    return {name: value for name, value in list(names.items()) if not _is_bookkeeping(str(name))}


def _is_bookkeeping(name: str) -> bool:
    is_history = name.startswith("_") and not name.strip("_i0123456789")
    return is_history or name.startswith("__") or name in ("In", "Out", "_ih", "_oh", "_dh")


@functools.lru_cache(maxsize=4096)
def _outer_names(code: CodeType) -> tuple[list[list[str]], list[tuple[str, int]]]:
    """Returns each global with its attributes, as `["state", "params"]`, and each import with its level."""
    chains: list[list[str]] = []
    imports: list[tuple[str, int]] = []
    for each in preorder([code], lambda outer: [inner for inner in outer.co_consts if isinstance(inner, CodeType)]):
        instructions = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        chain: list[str] = []
        for index, step in enumerate(instructions):
            if step.opname in _LOADS:
                chains.append(chain := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(step.argval)
            else:
                chain = []
            if step.opname == "IMPORT_NAME":
                # The level of an import, which counts its leading dots, is loaded two instructions earlier.
                imports.append((step.argval, instructions[index - 2].argval))
    return chains, imports


def _stored(owner: Any, name: str) -> Any:
    """Returns an attribute if reading it would only look it up in `__dict__`, and else `UNDEFINED`."""
    value = attributes_of(owner).get(name, UNDEFINED)
    is_plain = not inspect.isfunction(type(owner).__getattribute__) and not issubclass(type(owner), type)
    return value if is_plain and inspect.getattr_static(owner, name, UNDEFINED) is value else UNDEFINED


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Returns `vars(value)`, or an empty dict, without waking a lazy proxy."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def is_users(module: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the notebook, or of a file that is not installed."""
    is_ours = str(module.get("__name__")).partition(".")[0] == "yax_nb"
    file = module.get("__file__")
    is_built_in = file is None and module.get("__name__") in sys.builtin_module_names
    return not (is_ours or is_built_in or str(file).startswith(_INSTALLED))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return not isinstance(module, ModuleType) or is_users(attributes_of(module))
