"""Whether two equations do the same to their operands, and whether two constants are equal.

Where the operands come from is compared in `wiring.py`. How much must agree depends on where the two equations
are from, since each trace makes some settings anew, as the function of a callback.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._tree.attributes import plain
from yax_nb._tree.symbols import describe, is_key, shape_of


class Likeness(NamedTuple):
    """What two equations must share beside their primitive."""

    type_of: Callable[[Any], Any]  # gives the part of an operand's or a result's type that counts
    settings: Any  # the classes of the settings that count

    def contrast(self, a: Any, b: Any) -> tuple[str, str] | None:
        """Returns a description of each equation if they differ. Either may be None, where its jaxpr has ended."""
        if self._form(a) != self._form(b):
            return _text(a), _text(b)
        ours, theirs = _settings(a), _settings(b)
        for name in ours | theirs:
            x, y = ours.get(name), theirs.get(name)
            if x is not y and self._counts(x) and self._counts(y) and not _same_setting(x, y):
                return f"`{name_of(a)}` with {name}={plain(x)}", f"`{name_of(b)}` with {name}={plain(y)}"
        return None

    def _form(self, eqn: core.JaxprEqn | None) -> list[Any]:
        """Returns its primitive and its types. Whether an operand is weak or sharded shows in the results."""
        if eqn is None:
            return []
        operands = [self.type_of(atom.aval)[:2] for atom in eqn.invars]
        return [eqn.primitive, operands, [self.type_of(var.aval) for var in eqn.outvars]]

    def _counts(self, setting: Any) -> bool:
        """Whether a setting is of a class that is compared."""
        return all(map(self._counts, setting)) if isinstance(setting, tuple) else isinstance(setting, self.settings)


def _type(aval: Any) -> tuple[Any, ...]:
    """Returns the shape, the dtype, and either the whole type, if that is sharded, or whether it is weak.

    The mesh of an unsharded value must not count: a plain input has none, and gets that of the first weights it meets.
    """
    is_sharded = not isinstance(aval, jax.core.ShapedArray) or any(aval.sharding.spec)
    return shape_of(aval), getattr(aval, "dtype", None), aval if is_sharded else aval.weak_type


_PLAIN = int | float | str | None
IN_ONE_TRACE = Likeness(_type, object)
ACROSS_TRACES = Likeness(_type, _PLAIN | np.dtype | np.ndarray | enum.Enum | jax.NamedSharding)
IN_ANY_DTYPE = Likeness(lambda aval: (shape_of(aval),), _PLAIN)  # across traces, of which one has a `cast`


def are_equal(a: Any, b: Any) -> bool:
    """Whether two constants hold the same values, in the dtype of `b`. A tracer equals only itself."""
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        a, b = (np.asarray(jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x) for x in (a, b))
        return a.shape == b.shape and a.astype(b.dtype).tobytes() == b.tobytes()


def _settings(eqn: core.JaxprEqn | None) -> dict[str, Any]:
    """Returns its params without the bodies, the derivative rules and a `remat`'s policy."""
    if eqn is None or compat.has_custom_rule(eqn):
        return {}
    hidden = ("policy",) if compat.tag_of(eqn) == "remat" else ()
    params = compat.params_of(eqn).items()
    if compat.bodies(eqn):
        return {name: value for name, value in params if name not in hidden and not compat.holds_jaxpr(value)}
    # What is left is JAX's own, as the sum of a scatter.
    return {name: str(value) if compat.holds_jaxpr(value) else value for name, value in params}


def _same_setting(a: Any, b: Any) -> bool:
    return are_equal(a, b) if isinstance(a, np.ndarray | jax.Array) else bool(a == b)


def name_of(eqn: core.JaxprEqn) -> str:
    """Returns what a message calls an equation: the function that it calls, or else its tag."""
    return compat.function_name(eqn) if compat.tag_of(eqn) == "function_call" else compat.tag_of(eqn)


def _text(eqn: core.JaxprEqn | None) -> str:
    """Describes an equation and its first few types for a message."""
    if eqn is None:
        return "nothing more"
    operands, results = (", ".join(describe(atom.aval) for atom in atoms[:3]) for atoms in (eqn.invars, eqn.outvars))
    return f"`{name_of(eqn)}` from ({operands}) to {results}"
