"""Calling an action in the place of an equation, and checking that this can be right."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import core

from yax_nb._errors import EditError
from yax_nb._trace import compat
from yax_nb._trace.actions import Action, Entry
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.markers import marker_p
from yax_nb._trace.pytrees import Outline, is_array
from yax_nb._trace.walker import Run
from yax_nb._tree import costs
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text

if TYPE_CHECKING:
    from yax_nb._trace.recorder import Recorder


def check_results(where: str, label: str, expected: Outline, got: Outline) -> None:
    if not expected.matches(got):
        raise EditError(
            f"At {where}, `{label}` returns {got}, but the model expects {expected}. Return the same structure, "
            "shapes and dtypes, or pass `resize=True` (in `%%yax`, `--resize`) to let the rest of the model follow."
        )


def splice(recorder: "Recorder", entry: Entry, node: Expr, host: Any, eqns: Any) -> Callable[..., Sequence[Any]]:
    place, action = node._place, entry.action
    where = f"`{kind_of(node)}` in {path_text(node._setting.path) or 'the top level'}"
    if {"jvp", "transpose"} & set(place.context.between):
        raise EditError(
            f"{where} has been differentiated by the time it can be edited, so its gradient would stay the old "
            "one. Trace and edit the function that is differentiated, and take `jax.grad` of the edited Mox."
        )
    passed = _passed(node, action)

    def run(_: Run, original: Callable[..., list[Any]], operands: list[Any]) -> Sequence[Any]:
        def base(_: Any, args: Args, kwargs: Kwargs) -> Any:
            if kwargs or len(args) != len(passed):
                raise EditError(f"The original {where} takes {len(passed)} positional operand(s) and no keywords.")
            given = dict(zip(passed, args))
            results = original(*(given.get(index, value) for index, value in enumerate(operands)))
            return results[0] if len(results) == 1 else tuple(results)

        def replacement(*args: Any) -> Any:
            inner = recorder.as_before(place.context.owner, "original", base)
            return recorder.stand_in(entry, place.context.owner, host, inner, args, {})

        args = [_as_array(operands[index], place.operands[index].aval) for index in passed]
        if "vmap" in place.context.between:
            _require_elementwise(replacement, args, where, action.label)
        out = replacement(*args)
        results = list(out) if isinstance(out, tuple | list) and len(place.results) != 1 else [out]
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in place.results]
        expected, got = (Outline.of(x[0] if len(x) == 1 else tuple(x)) for x in (shapes, results))
        if not entry.edit.resize or expected.treedef != got.treedef:
            check_results(where, action.label, expected, got)
        elif not expected.matches(got) and not _leaves_owner(node, eqns):
            raise EditError(
                f"At {where}, `{action.label}` returns {got} in place of {expected}, but the equations after it "
                "were traced for the old type. With `resize=True`, edit the module that holds it."
            )
        return results

    return run


def _as_array(operand: Any, aval: Any) -> Any:
    return operand if is_array(operand) else jax.numpy.asarray(operand, None if aval.weak_type else aval.dtype)


def _passed(node: Expr, action: Action) -> list[int]:
    """Which operands the action gets. A named function's scalar settings go only to one that needs them."""
    operands = node._place.operands
    everything = list(range(len(operands)))
    if node.tag != "function_call" or action.takes_scalars:
        return everything
    arrays = [index for index in everything if not isinstance(operands[index], core.Literal)]
    if action.source is not None and len(arrays) < len(operands):
        try:
            inspect.signature(action.source).bind(*([] if action.replaces else ["original"]), *arrays)
        except TypeError:
            return everything
    return arrays or everything


def _leaves_owner(node: Expr, eqns: Any) -> bool:
    results = set(map(id, node._place.results))
    later = (eqn for eqn in eqns[node._place.stop :] if eqn.primitive is not marker_p)
    return not node._place.address and not any(id(atom) in results for eqn in later for atom in eqn.invars)


def _require_elementwise(fn: Callable[..., Any], args: Sequence[Any], where: str, label: str) -> None:
    """Below a `vmap` in the owner's own code the batch axes are lost, so only these cannot go wrong."""
    try:
        scalars = [jax.ShapeDtypeStruct((), arg.dtype) for arg in args]
        steps = [_steps(jax.make_jaxpr(lambda *xs: fn(*xs))(*given).jaxpr) for given in (args, scalars)]
    except (TypeError, ValueError, IndexError):
        steps = [[("unknown",)], []]
    if steps[0] != steps[1] or not all(name in costs.ELEMENTWISE | _HARMLESS for name, *_ in steps[0]):
        raise EditError(
            f"{where} runs under a `jax.vmap` that its own caller applies, so `{label}` would see whole batches, "
            "and it is not elementwise. Move that code into a module and map the module, or edit its caller."
        )


_HARMLESS = frozenset({"convert_element_type", "select_n", "stop_gradient", "copy"})


def _steps(jaxpr: Any) -> list[tuple[Any, ...]]:
    steps: list[tuple[Any, ...]] = []
    for eqn in jaxpr.eqns:
        spreads_scalar = eqn.primitive.name == "broadcast_in_dim" and not eqn.invars[0].aval.shape
        if compat.tag_of(eqn) == "function_call":
            steps += _steps(compat.bodies(eqn)[0].jaxpr)
        elif eqn.primitive is not marker_p and not spreads_scalar:
            arithmetic = eqn.primitive.name not in _HARMLESS
            literals = [repr(a.val) for a in eqn.invars if arithmetic and isinstance(a, core.Literal)]
            steps.append((eqn.primitive.name, *literals))
    return [step for step in steps if step[0] != "convert_element_type"]
