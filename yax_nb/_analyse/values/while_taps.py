"""Taps inside `while`, whose number of steps is known only once the loop has run.

A compiled loop needs buffers of a fixed size. `Room` guesses one, and runs again if that was too small. Afterwards
`cut_to_steps` takes off what was not filled.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._analyse.values.taps import Tapped, TapPoint, Taps
from yax_nb._edit.records import is_count
from yax_nb._errors import YaxError, warn
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._trace.recording import Recording
from yax_nb._tree.nodes import Expr


class Room:
    """Keeps the number of steps that taps have room for: `max_steps`, or else the most that a run has needed."""

    def __init__(self, max_steps: Any, first_guess: int) -> None:
        if max_steps is not None and not (is_count(max_steps) and max_steps < 2**31):
            raise YaxError(f"`max_steps` is how many steps of a `while` loop to keep, such as 32, not {max_steps!r}.")
        self._is_fixed, self._steps = max_steps is not None, int(max_steps or first_guess)

    def run(
        self, nodes: Sequence[Expr], recording: Recording, attempt: Callable[[int], tuple[Tapped, Taps]]
    ) -> tuple[Tapped, Taps]:
        """Calls `attempt` with a number of steps, and again if that was too few and may grow."""
        looped = next((node for node in nodes if "while" in node._setting.transforms), None)
        if looped is None:
            return attempt(1)
        if not self._is_fixed and recording.plain.effects:
            raise _needs_max_steps(looped, "the function has side effects, which a second run would repeat")
        while True:
            tapped, taps = attempt(self._steps)
            most = functools.reduce(jnp.maximum, (count.max(initial=0) for count in taps.steps.values()))
            if self._is_fixed:
                tell = functools.partial(_tell_overflow, self._steps)
                if is_tracer(most):
                    jax.debug.callback(tell, most)
                else:
                    tell(most)
                return tapped, taps
            if is_tracer(most):
                raise _needs_max_steps(looped, "under `jit` or `vmap` its steps cannot be counted first")
            if most <= self._steps:
                return tapped, taps
            self._steps = int(most)


def _needs_max_steps(node: Expr, cause: str) -> YaxError:
    return YaxError(f"{node.xpath} is inside a `while` loop, and {cause}. Say how many to keep: `max_steps=32`.")


def _tell_overflow(room: int, steps: Any) -> None:
    if steps > room:
        warn(f"A `while` loop ran {steps} steps, and only the first {room} are kept. For all: `max_steps={steps}`.")


def cut_to_steps(site: TapPoint, values: Sequence[Any], steps: Mapping[BodyAddress, Any]) -> Sequence[Any]:
    """Returns the values without the steps that did not run. Any that must stay for the shape become `_missing`."""
    for at, axis in reversed(list(enumerate(site.axes))):
        if axis.tag == "while":
            values = jax.tree.map(functools.partial(_cut, at, steps[axis.body]), values)
    return values


def _trimmed(axis: int, counts: Any, value: Any) -> Any:
    """Cuts `axis` to the longest run among `counts`, unless those are tracers."""
    if is_tracer(counts):
        return value
    return jax.lax.slice_in_dim(value, 0, min(int(counts.max(initial=0)), value.shape[axis]), axis=axis)


def _cut(axis: int, counts: Any, value: Any) -> Any:
    """Trims the steps along `axis`, and blanks those past each run's own end. `counts` has the axes before `axis`."""
    value = _trimmed(axis, counts, value)
    is_full = not is_tracer(counts) and (counts >= value.shape[axis]).all()
    if is_full or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return value
    ran = jnp.arange(value.shape[axis]) < counts[..., None]
    return jnp.where(jnp.expand_dims(ran, range(ran.ndim, value.ndim)), value, _missing(value.dtype))


def _missing(dtype: jax.typing.DTypeLike) -> Any:
    """Returns the filler for a step that did not run: NaN, False, or the integer that is farthest from 0."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.array(np.nan if jnp.issubdtype(dtype, jnp.inexact) else False, dtype)


@jax.tree_util.register_pytree_with_keys_class
class Stepped(OrderedDict[str, Any]):
    """Captured values, of which some come from a `while` loop.

    Attributes:
        steps: how many steps the loop ran. If there are several loops, a dict with that number for each xpath.
    """

    steps: Any = None

    @classmethod
    def of(cls, values: Mapping[str, Any], sites: Sequence[TapPoint], steps: Mapping[BodyAddress, Any]) -> "Stepped":
        """Returns `values` with the number of steps of the innermost `while` around each site."""
        counts = {}
        for site in sites:
            loops = [(at, axis.body) for at, axis in enumerate(site.axes) if axis.tag == "while"]
            if loops:
                _, loop = loops.pop()
                count = steps[loop]
                for at, outer in loops:
                    count = _trimmed(at, steps[outer], count)
                counts[loop] = count if is_tracer(count) or count.ndim else int(count)
        inner = {key: axis.body for key, site in zip(values, sites) for axis in site.axes if axis.tag == "while"}
        first, *others = set(inner.values())
        stepped = cls(values)
        stepped.steps = {key: counts[loop] for key, loop in inner.items()} if others else counts[first]
        return stepped

    def copy(self) -> "Stepped":
        return copy.copy(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        """Keeps counts that are Python's numbers out of the leaves, so that a map over the values leaves them alone."""
        children = [(jax.tree_util.DictKey(key), value) for key, value in self.items()]
        counts, structure = jax.tree.flatten(self.steps)
        if all(type(count) is int for count in counts):
            return children, (tuple(self), (tuple(counts), structure))
        return [*children, (jax.tree_util.GetAttrKey("steps"), self.steps)], (tuple(self), None)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> "Stepped":
        keys, known = static
        stepped = cls(zip(keys, children))
        stepped.steps = known[1].unflatten(known[0]) if known else children[-1]
        return stepped
