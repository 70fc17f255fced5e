"""One Mox for all the edits of a sweep. Its last argument is a list of dials, one for each match.

A dial has an axis for the scan iteration, and then the axes of the output that are swept over. With bools it puts
the edit in force where it is True. With floats it must be zero and changes nothing, but the derivative with respect
to an element is the first-order effect of that edit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._edit.draft import Draft
from yax_nb._edit.gating import gates, parts
from yax_nb._edit.gating.parts import Axes
from yax_nb._edit.records import Edit
from yax_nb._edit.replacements.rules import as_recipe
from yax_nb._edit.substitute import apply_draft, query_for
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import Skeleton, take_arrays
from yax_nb._trace.frames import Action
from yax_nb._trace.recording import recording_of
from yax_nb._trace.running.actions import Visit
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import describe, shape_of


def switchboard(nodes: Sequence[Expr], repl: Any, mox: Mox, over: Axes, dtype: jax.typing.DTypeLike) -> Mox:
    """Returns a Mox with `repl` at each node behind a dial of this dtype. `over` are the swept axes of the output."""
    indices = {node: index for index, node in enumerate(nodes)}

    def gate(action: Action, node: Expr, draft: Draft) -> Action:
        has_other_weights = draft.plan.fresh or draft.plan.converted or draft.new_modules
        if has_other_weights or len(draft.extra_inputs) > 1 or node not in indices:
            raise unsweepable(action.label, node)
        draft.add(needs_root_pass=gates.is_scanned(node))
        return _Dialled(action, node, indices[node], over)

    draft = Draft(recording_of(mox), Edit(query_for(nodes), as_recipe(repl)))
    draft.extra_inputs.append([jax.ShapeDtypeStruct(dial_shape(node, over), dtype) for node in nodes])
    if (board := apply_draft(draft, tuple(nodes), gate)) is mox:
        raise EditError("The rule leaves every match as it is, so there is nothing to sweep. Return a replacement.")
    return board


def unsweepable(label: str, node: Expr) -> EditError:
    """Returns the error for a recipe that a sweep cannot try."""
    return EditError(
        f"A sweep runs on the model's own weights and forward pass, so it cannot try `{label}` at {node.xpath}. Use "
        "`skip()`, `patch(0)`, `call`, `wrap`, `cast` or `fake_quantize`."
    )


def dial_shape(node: Expr, over: Axes) -> tuple[int, ...]:
    """Returns the shape of a node's dial: its number of scan iterations, and then the sizes of the swept axes."""
    iterations = math.prod(outer.params["length"] for outer in node._ancestry if outer.tag == "scan")
    if not over:
        return (iterations,)
    shape = parts.common_shape([output.value for output in node.outputs], "over", node.xpath)
    return (iterations, *(shape[axis] for axis in _from_the_front(over, shape, node.xpath)))


def _from_the_front(over: Axes, shape: tuple[int, ...], where: str) -> list[int]:
    """Returns the axes as non-negative numbers, and refuses those that the shape lacks or that come twice."""
    axes = [axis % len(shape) for axis in over if -len(shape) <= axis < len(shape)]
    if len(set(axes)) != len(over):
        raise EditError(
            f"`over={over if len(over) > 1 else over[0]}` does not fit {where}, whose result has the shape {shape}. "
            "Name axes of that, each once."
        )
    return axes


def _without(axes: Sequence[int], mapped: Axes) -> Axes | None:
    """Renumbers `axes` for an array that lacks the `mapped` ones. Returns None if one of them is mapped."""
    return None if set(axes) & set(mapped) else tuple(axis - sum(each < axis for each in mapped) for axis in axes)


class _Dialled(gates.Gated):
    """Gates an action by the dial with this index."""

    def __init__(self, action: Action, node: Expr, index: int, over: Axes) -> None:
        super().__init__(action, lambda visit: self._setting(visit).any(), node)
        self._index, self._over, self._where, self._is_scanned = index, over, node.xpath, gates.is_scanned(node)
        self._unmapped = None
        if over and parts.is_mapped(node):
            axes = _from_the_front(over, shape_of(node.outputs[0].value), node.xpath)
            self._unmapped = parts.Unmapped(node, "over", functools.partial(_without, axes))

    def _setting(self, visit: Visit) -> Any:
        """Returns the dial's entries for the running scan iteration."""
        dial = visit.recorder.extra_inputs[visit.hit.plan][-1][self._index]
        return dial[gates.iteration(visit) if self._is_scanned else 0]

    def choose(self, visit: Visit) -> Any:
        is_switch = visit.recorder.extra_inputs[visit.hit.plan][-1][self._index].dtype == bool
        # A switch for the whole output is an ordinary gate. Otherwise the old and the new result are mixed.
        if is_switch and not self._over:
            return super().choose(visit)
        setting = self._setting(visit)
        # Only the edit's result counts. State and random streams go on as the original leaves them.
        isolated = visit.isolated(self.edited(visit))
        rewind = isolated.rewinder()
        skeletons = []

        def edited() -> list[Any]:
            out, _ = isolated.evaluate()
            skeletons.append(Skeleton.of(out))
            return take_arrays(out)[0]

        staged = jax.make_jaxpr(edited)()
        rewind()
        out = visit.original(*visit.args, **visit.kwargs)
        if not Skeleton.of(out).matches(skeletons[0]):
            raise EditError(
                f"At {self._where}, `{self.label}` returns {skeletons[0]} in place of {Skeleton.of(out)}. "
                "In a sweep it must return the same structure, shapes and dtypes."
            )
        olds, template = take_arrays(out)
        weights = self._laid_out(setting, olds)

        def mixed(mix: Any) -> list[Any]:
            return [mix(weights, new, old) for new, old in zip(jax.core.eval_jaxpr(staged.jaxpr, staged.consts), olds)]

        if is_switch:
            return template.fill(lax.cond(setting.any(), lambda: mixed(parts.where), lambda: olds))
        if wrong := [old for old in olds if not jnp.issubdtype(old.dtype, jnp.floating)]:
            raise EditError(
                f"{self._where} returns {describe(wrong[0])}, and an estimate follows gradients, which need real "
                "floats. Select the node that makes the floats, or leave out `estimate`."
            )
        return template.fill(mixed(_nudged))

    def _laid_out(self, setting: Any, arrays: Sequence[Any]) -> Any:
        """Reshapes the setting so that it broadcasts against the result, with each swept axis in its place."""
        if not self._over:
            return setting
        shape = parts.common_shape(arrays, "over", self._where)
        over = self._unmapped.for_shape(shape)[0] if self._unmapped else self._over
        axes = _from_the_front(over, shape, self._where)
        spread = setting.reshape(*setting.shape, *[1] * (len(shape) - len(axes)))
        return jnp.moveaxis(spread, range(len(axes)), axes)


def _nudged(weights: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """As `old + weights * (new - old)` at zero weights, but a NaN in `new` spoils only the derivative by its weight."""
    new, fixed = (lax.stop_gradient(x).astype(jnp.promote_types(old.dtype, weights.dtype)) for x in (new, old))
    return _nudge(jnp.asarray(old), weights, jnp.where(new == fixed, 0, new - fixed))  # both may be -inf


@jax.custom_jvp
def _nudge(old: jax.Array, weights: jax.Array, step: jax.Array) -> jax.Array:
    """Returns `old`, with the derivative of `old + weights * step`."""
    return old


@_nudge.defjvp
def _nudge_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    old, _, step = primals
    return old, tangents[0] + (tangents[1] * step).astype(old.dtype)
