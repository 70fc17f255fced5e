"""Calling an action in the place of an equation, and checking that this can be right."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import Outline, flatten, is_array, take_arrays
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import Run, Splice
from yax_nb._trace.folding.places import place_of, positions
from yax_nb._trace.frames import Hit, Position
from yax_nb._trace.running.actions import Instead, Runner, Running
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.named_calls import NamedCall
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.watching import noting
from yax_nb._tree import costs
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text


def edit_equations(recorder: Runner, hits: list[Hit], base: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs the code of the open frame, with these edits of its equations."""
    with noting(frozenset(filter(None, (_running(hit).watched for hit in hits)))):
        region = Region(recorder.stack, Isolated(base, host, args, kwargs))
    wanted: dict[Position | None, list[Hit]] = {}
    for hit in hits:
        wanted.setdefault(hit.anchor.position, []).append(hit)
    splices: dict[Expr, Splice] = {}
    gone: set[Expr] = set()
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
    """Stands in for an equation of a region with this `body`, in which the nodes `edited` are replaced."""
    place, action = place_of(node), _running(hit)
    where = f"`{kind_of(node)}` in {path_text(node._setting.path) or 'the top level'}"
    if {"jvp", "transpose"} & set(place.context.between):
        raise EditError(
            f"{where} has been differentiated by the time it can be edited, so its gradient would stay the old "
            "one. Trace and edit the function that is differentiated, and take `jax.grad` of the edited Mox."
        )
    named = NamedCall.find(node, compat.locate(body, place.address)[1].eqns, action.watched)
    if named is None and action.watched is not None and node._function is not None:
        raise EditError(f"The arguments of {where} cannot be read here. Edit the function or module that calls it.")
    is_mapped = "vmap" in place.context.between
    atoms = named.results if named else place.results

    def run(walked: Run, original: Callable[..., list[Any]], operands: list[Any]) -> Sequence[Any]:
        values = list(map(walked.read, named.atoms)) if named else []
        args, kwargs = named.arguments(values) if named else ((), {})
        by_name = named if named and action.takes_call(args, kwargs, len(operands)) else None
        passed = _passed(node, action)
        if by_name is None:
            args, kwargs = tuple(_as_array(operands[index], place.operands[index].aval) for index in passed), {}

        def packed(results: Sequence[Any]) -> Any:
            return by_name.result(results) if by_name else _bare(results)

        def base(_: Any, args: Args, kwargs: Kwargs) -> Any:
            if by_name is None:
                if kwargs or len(args) != len(passed):
                    raise EditError(f"The original {where} takes {len(passed)} positional operand(s) and no keywords.")
                given = dict(zip(passed, args))
                return packed(original(*(given.get(index, value) for index, value in enumerate(operands))))
            if (changed := by_name.operands(values, operands, args, kwargs)) is not None:
                return packed(original(*changed))
            if node._function is None or is_mapped or any(node in other._ancestry for other in edited):
                raise EditError(
                    f"The original {where} was traced for its shapes, dtypes and settings, and cannot be given "
                    "others. Use `call`, and call the function itself."
                )
            return node._function(*args, **kwargs)

        arrays, call = take_arrays((args, kwargs))

        def replacement(*arrays: Any) -> Any:
            inner = recorder.as_before(place.context.owner, "original", base)
            return recorder.stand_in(hit, place.context.owner, host, inner, *call.fill(arrays))

        if is_mapped:
            _require_elementwise(replacement, arrays, where, action.label)
        out = replacement(*arrays)
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        expected, got = Outline.of(packed(shapes)), Outline.of(out)
        is_flat = is_array(out) or (isinstance(out, tuple | list) and len(atoms) > 1 and all(map(is_array, out)))
        if is_flat and expected.treedef != got.treedef:  # the arrays alone will do too
            expected, got = Outline.of(_bare(shapes)), Outline.of(_bare(flatten(out)[0]))
        if not hit.plan.resize or expected.treedef != got.treedef:
            action.check(where, expected, got)
        if not expected.matches(got) and not _leaves_owner(node, body.jaxpr.eqns):
            raise EditError(
                f"At {where}, `{action.label}` returns {got} in place of {expected}, but the equations after it "
                "were traced for the old type. Edit the module that holds it."
            )
        return take_arrays(out)[0]

    return Splice(place.stop, place.operands, atoms, run)


def _bare(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _as_array(operand: Any, aval: Any) -> Any:
    return operand if is_array(operand) else jax.numpy.asarray(operand, None if aval.weak_type else aval.dtype)


def _passed(node: Expr, action: Running) -> list[int]:
    """Which operands the action gets. A named function's scalar settings go only to one that needs them."""
    operands = place_of(node).operands
    everything = list(range(len(operands)))
    arrays = [index for index in everything if not isinstance(operands[index], core.Literal)]
    is_bare = node.tag == "function_call" and 0 < len(arrays) < len(operands) and not action.takes_scalars(len(arrays))
    return arrays if is_bare else everything


def _leaves_owner(node: Expr, eqns: Any) -> bool:
    results = set(map(id, place_of(node).results))
    later = (eqn for eqn in eqns[place_of(node).stop :] if eqn.primitive is not marker_p)
    return not place_of(node).address and not any(id(atom) in results for eqn in later for atom in eqn.invars)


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
