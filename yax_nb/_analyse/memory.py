"""`memory`: the bytes of weights, and of values that are kept for the backward pass, by module.

A value is saved if a forward equation makes it and a backward equation reads it. So we trace the gradient, look for
those values in its jaxpr, and charge each to the module whose scope its last reader has. The peak is another question,
which `compiled/peak.py` answers.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import core

from yax_nb._analyse.calls import Grads, check_grads
from yax_nb._analyse.compiled.peak import peak_by_module
from yax_nb._analyse.compiled.program import Compiled, Owners
from yax_nb._analyse.gradients import pullback
from yax_nb._errors import YaxError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p, strip
from yax_nb._query.tables.stamps import stamp
from yax_nb._trace.folding.grouping import is_backward
from yax_nb._trace.frames import Frame
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass
from yax_nb._tree.primitives import VIEWS
from yax_nb._tree.reading import is_scope, plain_model_of
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import bytes_of, describe, path_text

if TYPE_CHECKING:
    import pandas as pd

# From a weight, these make nothing that has to be saved.
_REARRANGING = (VIEWS - {"convert_element_type"}) | {"slice", compat.MARKER}
OWN_PARAM_BYTES = "yax_nb.own_param_bytes"  # among a table's `attrs`, if that column leaves out the modules inside


@takes_results
def memory(mox: Mox, *, grads: Grads = True, peak: bool = False, device: str | None = None) -> "pd.DataFrame":
    """As `jax.ad_checkpoint.print_saved_residuals`, but a table by module. It needs no weights and runs nothing.

    Gives a row for each module call, largest first. `saved_bytes` is what the forward pass keeps because that
    module's backward pass reads it, and `largest` is the largest such value. Like `param_bytes` it leaves out the
    modules inside, so each column adds up to the whole. It is not the peak: XLA fuses some of these values away.

    With `peak`, XLA compiles the program, for this machine or for a `device` such as "H100". Then `peak_bytes` is the
    scratch that each module has alive on one device when there is most of it, and the rows are sorted by that.

    The gradient is that of the output by the params, or of `grads(output)` if that is a function. A traced training
    step has its own. With `grads=False` only the weights are counted.

    >>> yax.memory(mox).head(1)[["path", "param_bytes", "saved_bytes", "largest"]].values.tolist()
    [['layers_2', 72, 96, 'float32[3,8]']]
    """
    from yax_nb._query.tables.rows import Rows

    recording = recording_of(mox)
    check_grads(grads)
    if device is not None and not peak:
        raise YaxError("Only the peak depends on the device. Pass `peak=True` too, or `--peak` in a magic.")
    owners = Owners(mox)
    calls, saved = owners.calls, defaultdict[Expr, list[Any]](list)
    if grads:
        jaxpr = _with_backward_pass(recording, grads)
        stored = {weight.symbol for weight in mox.weights}
        # The jaxpr may take the constants first, so its inputs are paired with the arguments from the end.
        fixed = {var for var, symbol in zip(jaxpr.invars[::-1], recording.inputs.symbols[::-1]) if symbol in stored}
        for aval, reader in _saved(jaxpr, fixed, recording.frames):
            saved[owners.of(reader.lineage() if reader else ())].append(aval)
    program = Compiled(mox, grads, device) if peak else None
    alive = peak_by_module(program) if program else Counter[Expr]()

    weights = _own_param_bytes(calls)
    totals = {node: sum(map(bytes_of, saved[node])) for node in calls}
    rows = sorted(calls, key=lambda node: (-alive[node], -totals[node], -weights[node]))
    whole = sum(totals.values()) or 1
    table = Rows(
        {
            "path": [path_text(node._setting.path) for node in rows],
            "type": [kind_of(node) if node.parent else None for node in rows],
            "name": [node.name for node in rows],
            "param_bytes": [weights[node] for node in rows],
            "saved_bytes": [totals[node] for node in rows],
            "share": [totals[node] / whole for node in rows],
            "largest": [describe(max(saved[node], key=bytes_of)) if saved[node] else None for node in rows],
            "xpath": [node.xpath for node in rows],
        }
    )
    table.attrs[OWN_PARAM_BYTES] = True
    if program:
        table.insert(4, "peak_bytes", [alive[node] for node in rows])
        table.attrs |= {"scratch_bytes": program.scratch, "needed_bytes": program.needed, "device": program.device}
    if not grads:
        del table["saved_bytes"], table["share"], table["largest"]
    return stamp(table, mox)


def _own_param_bytes(calls: Sequence[Expr]) -> dict[Expr, int]:
    """Returns each call's bytes of params. A weight counts once, for the first call of its innermost module."""
    sizes, seen = dict.fromkeys(calls, 0), set()

    def depth(node: Expr) -> int:
        return len(node._setting.path) + (len(node._ancestry) if plain_model_of(node) else 0)

    for node in sorted(calls, key=lambda node: (-depth(node), node._helper, node.parent is None)):
        for weight in node.weights if is_scope(node) else node._held():
            if weight.is_counted and weight.identity not in seen:
                seen.add(weight.identity)
                sizes[node] += bytes_of(weight.symbol.value)
    return sizes


def _with_backward_pass(recording: Recording, grads: Grads) -> core.Jaxpr:
    """Returns the jaxpr of the gradient, whose equations have the scopes of the recording's frames."""
    jaxpr = recording.body.jaxpr
    if has_backward_pass(recording.mox):
        if callable(grads):
            raise YaxError("This trace has a backward pass of its own, which `memory` describes. Leave out `grads`.")
        return jaxpr

    def gradient(inputs: list[Any]) -> Any:
        results, pull = pullback(recording, strip(jaxpr, keeps_scopes=True), grads, inputs)
        return pull([cotangent_p.bind(aval=jax.typeof(x).to_ct_aval()) for x in results])

    try:
        types = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        return compat.body_of(jax.make_jaxpr(gradient)(types)).jaxpr
    except Exception as error:
        error.add_note("`memory` differentiates the traced call. To count its weights alone, pass `grads=False`.")
        raise


# Stands for the cotangent of a result, which comes from outside and is not saved.
cotangent_p = core.Primitive("yax_cotangent")
cotangent_p.def_abstract_eval(lambda *, aval: aval)


def _saved(
    jaxpr: core.Jaxpr, weights: Collection[Any], frames: Mapping[str, Frame], around: Frame | None = None
) -> Iterator[tuple[Any, Frame | None]]:
    """Yields the type and the last reader of each value that the forward pass makes and the backward pass reads.

    `weights` are the variables to leave out, since they are in memory anyway. `around` is the frame of the equation
    that holds this jaxpr, which answers for a reader that has none.
    """
    weights = _with_views(jaxpr, weights)
    made: dict[Any, Any] = {}  # a value, or a marker's alias of it -> that value
    readers: dict[Any, tuple[Any, int]] = {}  # a value -> its last reader, and which operand of that it is
    for eqn in jaxpr.eqns:
        operands = [(made.get(atom), at) for at, atom in enumerate(eqn.invars) if isinstance(atom, core.Var)]
        if eqn.primitive is marker_p:
            made.update((eqn.outvars[0], value) for value, at in operands if at == 0)
        elif is_backward(eqn):
            readers.update((value, (eqn, at)) for value, at in operands if value is not None)
        elif eqn.primitive is not cotangent_p:
            made.update((var, var) for var in eqn.outvars if var not in weights)
            # A traced step may differentiate inside a `jit` or a loop. Of a `cond` only one branch runs.
            outer = _frame(eqn, frames) or around
            inside = [list(_saved(body, given, frames, outer)) for body, given in _bodies(eqn, weights)]
            yield from max(inside, key=lambda found: sum(bytes_of(aval) for aval, _ in found), default=())
    for value, (eqn, at) in readers.items():
        yield value.aval, _reader(eqn, at, frames) or around


def _with_views(jaxpr: core.Jaxpr, weights: Collection[Any]) -> set[Any]:
    """Returns these weights and what only rearranges them. XLA need not keep a transposed weight beside the weight."""
    found = set(weights)
    for eqn in jaxpr.eqns:
        if not any(isinstance(atom, core.Var) and atom in found for atom in eqn.invars):
            continue
        if eqn.primitive.name in _REARRANGING:
            found.update(eqn.outvars if isinstance(eqn.invars[0], core.Var) and eqn.invars[0] in found else ())
        elif compat.tag_of(eqn) in ("function_call", "remat", "scan"):
            ((body, given),) = _bodies(eqn, found)
            views, carries = _with_views(body, given), compat.scan_layout(eqn)[1] if eqn.primitive.name == "scan" else 0
            results = list(zip(eqn.outvars, body.outvars))[carries:]
            found.update(outer for outer, inner in results if isinstance(inner, core.Var) and inner in views)
    return found


def _bodies(eqn: core.JaxprEqn, weights: Collection[Any]) -> Iterator[tuple[Any, set[Any]]]:
    """Yields each body of an equation, with those of its inputs that are weights."""
    for body, slots in zip(compat.bodies(eqn), compat.body_operands(eqn)):
        pairs = zip(body.jaxpr.invars, (eqn.invars[slot] for slot in slots or ()))
        yield body.jaxpr, {var for var, atom in pairs if isinstance(atom, core.Var) and atom in weights}


def _frame(eqn: core.JaxprEqn, frames: Mapping[str, Frame]) -> Frame | None:
    """Returns the innermost frame among the equation's named scopes."""
    return next(
        (frames[entry.name] for entry in reversed(eqn.source_info.name_stack.stack) if entry.name in frames), None
    )


def _reader(eqn: core.JaxprEqn, operand: int, frames: Mapping[str, Frame]) -> Frame | None:
    """Returns the innermost frame in which the equation uses the operand with that index, looking into its bodies."""
    for body, given in zip(compat.bodies(eqn), compat.body_operands(eqn)):
        if given is None or operand not in given:
            continue
        var = body.jaxpr.invars[given.index(operand)]
        uses = [(each, at) for each in reversed(body.jaxpr.eqns) for at, x in enumerate(each.invars) if x is var]
        if not (frame := _reader(*uses[0], frames) if uses else None):
            continue
        if compat.tag_of(eqn) != "remat":
            return frame
        # What it keeps is for computing all of it again, and not for whichever step comes first.
        lineages = [set(inner.lineage()) for each in body.jaxpr.eqns if (inner := _frame(each, frames))]
        return next(
            (outer for outer in frame.lineage() if all(outer in each for each in lineages)), _frame(eqn, frames)
        )
    return _frame(eqn, frames)
