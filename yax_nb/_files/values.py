"""Turns a recipe's arguments into JSON, and back.

What JSON lacks is an object with one key, which says what it is: `(1, 2)` is `{"tuple": [1, 2]}`, and `jax.nn.gelu` is
`{"library": "jax.nn.gelu"}`. Arrays go into the file of weights, and are named here. A new kind of value needs a branch
in `ValueWriter.value` and a case in `ValueReader.value`.
"""

import dataclasses
import functools
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from yax_nb._errors import YaxError
from yax_nb._files import names, tensors
from yax_nb._frameworks.placement import named_sharding
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.registry import frameworks
from yax_nb._query.xpath import XPath

ARRAYS = "edits:"  # begins the names of these arrays among the weights
# Each is written as the list that makes it again. A mapping's items are pairs.
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset, dict, OrderedDict)}
# Each of these is written as its arguments, which are the attributes that `_NUMBERS` names.
_BUILT = {"slice": slice, "range": range, "complex": complex}
_NUMBERS = {"slice": ("start", "stop", "step"), "range": ("start", "stop", "step"), "complex": ("real", "imag")}
_CONSTANTS = {"...": ..., "bool": bool, "int": int, "float": float, "complex": complex}


def _is_record(cls: type) -> bool:
    """Whether it is a named tuple or a dataclass, whose fields say all about an instance."""
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or (dataclasses.is_dataclass(cls) and not issubclass(cls, Mapping | list | tuple))


class ValueWriter:
    """Writes the values of one document, and collects the arrays and the user's code that they hold."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        # These three go by `id`. The last two also hold each value, so that its id stays its own.
        self._library = {id(value): name for name, value in reversed((names.library() | _CONSTANTS).items())}
        self._users: dict[int, tuple[Any, dict[str, str]]] = {}
        self._objects: dict[int, tuple[Any, int]] = {}  # what is shared stays shared

    def functions(self) -> dict[str, Any]:
        """Returns the user's code by name. Things with the same name get numbers, also in what has been written."""
        entries = [entry for _, entry in self._users.values()]
        totals, counts = Counter(entry["function"] for entry in entries), Counter[str]()
        for entry in entries:
            if totals[name := entry["function"]] > 1:
                counts[name] += 1
                entry["function"] = f"{name} #{counts[name]}"
        return {entry["function"]: value for value, entry in self._users.values()}

    def fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Writes named values.

        They are visited in sorted order, as the reader does: shared objects are numbered, and an editor may move keys.
        """
        written = {name: self.value(fields[name]) for name in sorted(fields)}
        return {name: written[name] for name in fields}

    def value(self, value: Any) -> Any:
        cls, kind = type(value), type(value).__name__
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if cls is float:
            return {"float": repr(value)}
        if cls is list:
            return list(map(self.value, value))
        if cls is _COLLECTIONS.get(kind):
            return {kind: list(map(self.value, map(list, value.items()) if isinstance(value, dict) else value))}
        if cls is _BUILT.get(kind):
            return {kind: [self.value(getattr(value, name)) for name in _NUMBERS[kind]]}
        if id(value) in self._library:
            return {"library": self._library[id(value)]}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, type) and issubclass(value, np.generic):
            return {"scalar_type": np.dtype(value).name}
        if is_array(value):
            return self._array(value)
        if cls is jax.P and not value.reduced | value.unreduced:
            return {"partition_spec": list(map(self.value, value))}
        if cls is functools.partial:
            return {"partial": [self.value(value.func), self.value(list(value.args)), self.fields(value.keywords)]}
        if cls is XPath:
            return {"xpath": [value.text, self.fields(value.variables)]}
        return self._object(value)

    def _array(self, array: Any) -> Any:
        tensors.require_values(array, "An array in it")
        self.arrays[name := f"{ARRAYS}{len(self.arrays)}"] = array
        if not isinstance(array, jax.Array):
            return {"numpy" if isinstance(array, np.ndarray) else "scalar": name}
        sharding = named_sharding(array)
        return {"array": [name, list(map(self.value, sharding.spec)) if sharding else None]}

    def _object(self, value: Any) -> Any:
        """Writes a module or record as its class and parts, and anything else as the name of code of the user's."""
        if id(value) in self._objects:
            return {"same": self._objects[id(value)][1]}
        if (parts := _parts(value)) is None:
            if id(value) not in self._users:
                self._users[id(value)] = value, {"function": names.name_of(value)}
            return self._users[id(value)][1]
        written = {"object": [self.value(type(value)), self.fields(parts)]}
        self._objects[id(value)] = value, len(self._objects)
        return written


def _parts(value: Any) -> dict[str, Any] | None:
    """Returns the fields from which `_assembled` can make the value again, or None if it must go by a name."""
    if framework := next((each for each in frameworks() if each.can_assemble(type(value))), None):
        return framework.parts(value)
    if not _is_record(type(value)) or type(value).__module__.startswith("yax_nb."):
        return None
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)} | getattr(value, "__dict__", {})


class ValueReader:
    """Reads what a `ValueWriter` wrote.

    For a malformed value it raises Python's own errors, and the caller names the file.
    """

    def __init__(self, arrays: Mapping[str, Any], functions: Mapping[str, Any], mesh: Any) -> None:
        self._arrays, self._functions, self._mesh = arrays, functions, mesh
        self._library = names.library() | _CONSTANTS
        self._objects: dict[int, Any] = {}

    def fields(self, fields: Any) -> dict[str, Any]:
        values = {name: self.value(fields[name]) for name in sorted(fields.keys())}
        return {name: values[name] for name in fields}

    def value(self, written: Any) -> Any:
        if isinstance(written, list):
            return list(map(self.value, written))
        if not isinstance(written, dict):
            return written
        match [*written.items()]:
            case [("float", "nan" | "inf" | "-inf" as text)]:
                return float(text)
            case [(kind, list(items))] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self.value(items))
            case [(kind, list(items))] if kind in _BUILT:
                return _BUILT[kind](*self.value(items))
            case [("library", str(name))]:
                return self._from_library(name)
            case [("function", str(name))] if name in self._functions:
                return self._functions[name]
            case [("dtype", str(name))]:
                return tensors.dtype_named(name)
            case [("scalar_type", str(name))]:
                return tensors.dtype_named(name).type
            case [("numpy", str(name))]:
                return self._arrays[name]
            case [("scalar", str(name))]:
                return self._arrays[name][()]
            case [("array", [str(name), spec])]:
                return tensors.placed(self._arrays[name], self._sharding(self.value(spec)))
            case [("partition_spec", list(items))]:
                return jax.P(*self.value(items))
            case [("partial", [function, list(args), keywords])]:
                return functools.partial(self.value(function), *self.value(args), **self.fields(keywords))
            case [("xpath", [str(text), variables])]:
                return XPath(text, **self.fields(variables))
            case [("same", int(number))]:
                return self._objects[number]
            case [("object", [cls, parts])]:
                # An object is numbered after its parts, as it was by the writer.
                made = _assembled(self.value(cls), self.fields(parts))
                return self._objects.setdefault(len(self._objects), made)
        raise ValueError(f"{str(written)[:80]} is no value")

    def _from_library(self, name: str) -> Any:
        if name not in self._library:
            raise YaxError(
                f"The edits name `{name[:80]}`, which is not among JAX's functions or the layers of a framework that "
                "has been imported. Import the framework first, at a version that has it."
            )
        return self._library[name]

    def _sharding(self, spec: Any) -> jax.NamedSharding | None:
        """Returns a sharding on the mesh of the model that is being loaded, or None if that lacks the axes."""
        fits = spec is not None and self._mesh and set(jax.tree.leaves(spec)) <= set(self._mesh.axis_names)
        return jax.NamedSharding(self._mesh, jax.P(*spec)) if fits else None


def _assembled(cls: Any, parts: dict[str, Any]) -> Any:
    """Makes a module or a record from its parts. Any other class is refused, so that a file cannot call it."""
    if isinstance(cls, type) and not any(name.startswith("__") for name in parts):
        if framework := next((each for each in frameworks() if each.can_assemble(cls)), None):
            return framework.assemble(cls, parts)
        if _is_record(cls):
            if issubclass(cls, tuple):
                return cls(**parts)
            made: Any = object.__new__(cls)  # its `__post_init__` has had its effect on the parts
            for name, part in parts.items():
                object.__setattr__(made, name, part)
            return made
    raise YaxError(
        f"The edits need the class of a module or a dataclass, and got {names.text_of(cls)}. Pass the class."
    )
