"""Calls an action in the place of an equation, and checks that this can be right.

`edit_equations` traces the equation's owner in a region, finds the matches by their positions, and evaluates the region
with a `Splice` for each. The later equations are traced already, so the result must keep its type. And the owner's own
`vmap` or `grad` has been applied already, which limits what can be edited.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import Skeleton, flatten, is_array, take_arrays
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import BodyRun, Splice
from yax_nb._trace.folding.spans import positions, span_of
from yax_nb._trace.frames import Hit
from yax_nb._trace.running.actions import Instead, Runner, Running
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.named_calls import NamedCall
from yax_nb._trace.running.regions import Region
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import ELEMENTWISE, SAME_AXES
from yax_nb._tree.symbols import path_text


def edit_equations(recorder: Runner, hits: list[Hit], base: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs the code of the open frame, with these edits of its equations."""
    region = Region(recorder.stack, Isolated(base, host, args, kwargs), [_running(hit).watched for hit in hits])
    wanted = grouped((hit.anchor.position, hit) for hit in hits)
    splices: dict[Expr, Splice] = {}
    gone: set[Expr] = set()  # the nodes that an `Instead` takes away, with all that is in them
    for node, owner, position in positions(region.nodes()):
        found = [*wanted.get(position, ()), *wanted.get(position._replace(occurrence=None), ())]
        if found and owner is region.frame and gone.isdisjoint(node._ancestry):
            # Later edits of this equation find it in the function that the first one makes.
            hit = min(found, key=lambda hit: hit.order)
            splices[node] = _splice(recorder, hit, node, host, region.body, splices)
            if isinstance(hit.action, Instead):
                gone.add(node)
    return region.finish(splices)


def _running(hit: Hit) -> Running:
    assert isinstance(hit.action, Running)
    return hit.action


def _splice(recorder: Runner, hit: Hit, node: Expr, host: Any, body: compat.Body, edited: Collection[Expr]) -> Splice:
    """Returns the splice that runs a hit's action in place of `node`.

    `body` is the region's, and `edited` has the nodes that are replaced in it. Some are added after this call.
    """
    place, action = span_of(node), _running(hit)
    where = f"`{kind_of(node)}` in {path_text(node._setting.path) or 'the top level'}"
    if {"jvp", "transpose"} & set(place.context.between):
        raise EditError(
            f"{where} has been differentiated by the time it can be edited, so its gradient would stay the old "
            "one. Trace and edit the function that is differentiated, and take `jax.grad` of the edited Mox. If a "
            "module takes that gradient, make what it differentiates a submodule, or `configure` a field of it."
        )
    named = NamedCall.find(node, compat.locate(body, place.address)[1].eqns, action.watched)
    if named is None and action.watched is not None and node._function is not None:
        raise EditError(f"The arguments of {where} cannot be read here. Edit the function or module that calls it.")
    levels, atoms = place.context.between.count("vmap"), named.results if named else place.results

    def stand_in(call: _EquationCall, arrays: Sequence[Any] | None = None) -> Any:
        """Runs the action in its own node, on the call's arrays or on these others."""
        args, kwargs = call[:2] if arrays is None else take_arrays(call[:2])[1].fill(arrays)
        inner = recorder.as_before(place.context.owner, "original", lambda _, args, kwargs: call.original(args, kwargs))
        return recorder.stand_in(hit, place.context.owner, host, inner, args, kwargs)

    def results(call: _EquationCall, avals: Sequence[Any]) -> list[Any]:
        """Runs the action, checks its result against these types, and returns its arrays."""
        out, shapes = stand_in(call), [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        expected, got = Skeleton.of(call.pack(shapes)), Skeleton.of(out)
        is_flat = is_array(out) or (isinstance(out, tuple | list) and len(atoms) > 1 and all(map(is_array, out)))
        if is_flat and expected.treedef != got.treedef:  # the arrays alone will do too
            expected, got = Skeleton.of(_bare(shapes)), Skeleton.of(_bare(flatten(out)[0]))
        if not hit.plan.resize or expected.treedef != got.treedef:
            action.check(where, expected, got)
        if not expected.matches(got) and not _leaves_owner(node, body.jaxpr.eqns):
            raise EditError(
                f"At {where}, `{action.label}` returns {got} in place of {expected}, but the equations after it "
                "were traced for the old type. Edit the module that holds it."
            )
        return take_arrays(out)[0]

    def run(walked: BodyRun, original: Callable[..., list[Any]], operands: list[Any]) -> Sequence[Any]:
        # A function of `jax.nn` can be called anew, unless that would lose the edits of its steps.
        anew = None if any(node in other._ancestry for other in edited) else node._function
        # The action gets the call as the user wrote it if that is known and suits it, and else the operands.
        values = list(map(walked.read, named.atoms)) if named else []
        unmapped = None if levels else anew
        call = _as_written(node, named, values, original, operands, unmapped, where) if named else None
        if not call or not action.takes_call(call.args, call.kwargs, len(operands)):
            call = _by_operands(node, action, original, operands, where)
        if not levels or _is_elementwise(functools.partial(stand_in, call), take_arrays(call[:2])[0]):
            return results(call, [atom.aval for atom in atoms])
        # The owner maps this equation, and the action would notice. So it has to be mapped in the same way.
        if not (named and anew and named.is_mapped_whole(levels)):
            raise EditError(
                f"{where} runs under a `jax.vmap` that its own caller applies, so `{action.label}` would see whole "
                "batches, and it is not elementwise. Move that code into a module and map the module, or edit "
                "its caller."
            )

        def one_example(values: list[Any]) -> list[Any]:
            call = _EquationCall(
                *named.arguments(values, anew), lambda args, kwargs: anew(*args, **kwargs), named.note.result.fill
            )
            return results(call, named.unmapped_results())

        with _outside_vmaps(levels):
            return named.map(one_example, values)

    return Splice(place.stop, place.operands, atoms, run)


class _EquationCall(NamedTuple):
    """What an action is handed for an equation."""

    args: Args
    kwargs: Kwargs
    original: Callable[[Args, Kwargs], Any]
    pack: Callable[[Sequence[Any]], Any]  # makes what it returns from the equation's results


def _by_operands(
    node: Expr, action: Running, original: Callable[..., list[Any]], operands: list[Any], where: str
) -> _EquationCall:
    """Returns a call whose arguments are the equation's operands.

    The literal operands of a function are its scalar settings, which go only to an action that needs them.
    """
    atoms = span_of(node).operands
    passed = [index for index, atom in enumerate(atoms) if not isinstance(atom, core.Literal)]
    if node.tag != "function_call" or not 0 < len(passed) < len(atoms) or action.takes_scalars(len(passed)):
        passed = list(range(len(atoms)))

    def again(args: Args, kwargs: Kwargs) -> Any:
        if kwargs or len(args) != len(passed):
            raise EditError(f"The original {where} takes {len(passed)} positional operand(s) and no keywords.")
        given = dict(zip(passed, args))
        return _bare(original(*(given.get(index, value) for index, value in enumerate(operands))))

    return _EquationCall(tuple(_as_array(operands[index], atoms[index].aval) for index in passed), {}, again, _bare)


def _as_written(
    node: Expr,
    named: NamedCall,
    values: list[Any],
    original: Callable[..., list[Any]],
    operands: list[Any],
    anew: Any,
    where: str,
) -> _EquationCall:
    """Returns the call as its user wrote it. `anew` is the function, if it may be called for other arguments."""

    def again(args: Args, kwargs: Kwargs) -> Any:
        if (changed := named.operands(values, operands, args, kwargs)) is not None:
            return named.note.result.fill(original(*changed))
        if anew is None:
            raise EditError(
                f"The original {where} was traced for its shapes, dtypes and settings, and cannot be given "
                "others. Use `call`, and call the function itself."
            )
        return anew(*args, **kwargs)

    return _EquationCall(*named.arguments(values, node._function), again, named.note.result.fill)


def _outside_vmaps(levels: int) -> AbstractContextManager[Any]:
    """Takes the innermost `levels` vmaps off the name stack, since they are about to be applied again."""
    names = source_info_util.current_name_stack()
    dropped = [index for index, entry in enumerate(names.stack) if entry.name == "vmap"][-levels:]
    kept = tuple(entry for index, entry in enumerate(names.stack) if index not in dropped)
    return source_info_util.set_name_stack(dataclasses.replace(names, stack=kept))


def _bare(results: Sequence[Any]) -> Any:
    """Returns a single result as it is, and several as a tuple."""
    return results[0] if len(results) == 1 else tuple(results)


def _as_array(operand: Any, aval: Any) -> Any:
    return operand if is_array(operand) else jax.numpy.asarray(operand, None if aval.weak_type else aval.dtype)


def _leaves_owner(node: Expr, eqns: Sequence[core.JaxprEqn]) -> bool:
    """Whether the node is in the region's own body and no later equation reads it, so its type may change."""
    results = set(map(id, span_of(node).results))
    later = (eqn for eqn in eqns[span_of(node).stop :] if eqn.primitive is not marker_p)
    return not span_of(node).address and not any(id(atom) in results for eqn in later for atom in eqn.invars)


def _is_elementwise(fn: Callable[[Sequence[Any]], Any], arrays: Sequence[Any]) -> bool:
    """Whether `fn` treats each element alone, as it treats a scalar. Then it cannot go wrong on whole batches."""
    try:
        scalars = [jax.ShapeDtypeStruct((), array.dtype) for array in arrays]
        jaxprs = [jax.make_jaxpr(lambda *xs: fn(xs))(*given).jaxpr for given in (arrays, scalars)]
    except (TypeError, ValueError, IndexError):  # as with an axis that a scalar lacks
        return False
    whole, scalar = map(_outline, jaxprs)
    return whole == scalar and all(name in SAME_AXES for name, *_ in whole[0])


def _outline(jaxpr: Any) -> tuple[list[tuple[Any, ...]], set[str]]:
    """Returns what a jaxpr does whatever its shapes: its steps, and its constants, which show a size as in `1 / n`."""
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive is not marker_p]
    atoms = (*(atom for eqn in eqns for atom in eqn.invars), *jaxpr.outvars)
    constants = {
        f"{complex(atom.val):.6}" for atom in atoms if isinstance(atom, core.Literal) and not np.ndim(atom.val)
    }
    steps: list[tuple[Any, ...]] = []
    for eqn in eqns:
        name = eqn.primitive.name
        if compat.tag_of(eqn) == "function_call":
            inner_steps, inner_constants = _outline(compat.bodies(eqn)[0].jaxpr)
            steps += inner_steps
            constants |= inner_constants
        elif name != "convert_element_type" and (name != "broadcast_in_dim" or eqn.invars[0].aval.shape):
            literals = [repr(atom.val) for atom in eqn.invars if name in ELEMENTWISE and isinstance(atom, core.Literal)]
            steps.append((name, eqn.params.get("y"), *literals))  # `y` is an integer power
    return steps, constants
