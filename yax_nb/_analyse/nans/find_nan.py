"""`find_nan`: where the NaN or inf in a result began.

`blame.py` does the search on a jaxpr. This file gives it the recording's jaxpr and then that of the gradient, and turns
the `Onset` that it finds into a `Finding` about the user's own Mox.
"""

import ast
import functools
import html
import linecache
import operator
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from yax_nb._analyse.calls import Grads, PreparedCall, check_grads, is_inexact, is_ref, objective, prepare_concrete
from yax_nb._analyse.nans.blame import Onset, first_origin
from yax_nb._analyse.stepping import Label, Steps, by_place, can_open, operands_of
from yax_nb._analyse.values.stats import figures
from yax_nb._frameworks.placement import named_sharding
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace import callsites
from yax_nb._trace.folding.spans import counterparts, first_equation, span_of
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.dataflow import consumers, producers, reached
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.results import takes_results
from yax_nb._tree.snippets import Source, highlighted, place
from yax_nb._tree.symbols import describe, path_text

_SCOPE = "yax_node:"
_CONTEXT = 2  # lines of source before and after


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """Where a NaN or inf began."""

    node: Expr
    iteration: int | None  # counts through all enclosing scans
    phase: str  # forward or backward; input or weight if it came in with one
    inputs: tuple[Any, ...]  # the node's operands in that iteration, or the array that it came in with
    argument: str | None  # where the call takes that array: `0/params/Dense_0/kernel`
    source: tuple[str, int] | None  # file and line
    hidden: bool  # the result looks sound, but an `argmax` or a comparison, say, has read the NaN
    _cause: str  # the middle of the headline, such as "began in `sqrt`"

    @property
    def module(self) -> Expr:
        """The innermost module at or around `node`, or else the root."""
        return next(node for node in (self.node, *self.node._ancestry[::-1]) if node.tag == "module_call")

    def __repr__(self) -> str:
        code = [place(*self.source), f"  {linecache.getline(*self.source).strip()}"] if self.source else []
        return "\n".join(filter(str.strip, [self._headline(), *code, *self._operands(), self.node.xpath]))

    def _repr_html_(self) -> str:
        headline = re.sub("`(.*?)`", r"<code>\1</code>", html.escape(self._headline()))
        parts = [f"<b>{headline}</b>"]
        if self.source:
            file, line = self.source
            first = max(1, line - _CONTEXT)
            text = textwrap.dedent("".join(linecache.getlines(file)[first - 1 : line + _CONTEXT])).rstrip()
            parts.append(f'<div style="opacity:.7;font-size:.9em">{html.escape(place(file, line))}</div>')
            parts += [highlighted(Source(text, file, first, ast.Pass(), line))] if text else []
        notes = html.escape("\n".join([*self._operands(), self.node.xpath]))
        return f'<div>{"".join(parts)}<pre style="margin:.5em 0 0;background:none">{notes}</pre></div>'

    def _headline(self) -> str:
        where, module = "", self.module
        if module.parent is not None:
            path = module._setting.path
            where = f" of {path_text(path)} ({kind_of(module)})" if path else f" of {kind_of(module)}"
        when = "" if self.iteration is None else f", in iteration {self.iteration}"
        hidden = " It does not show in the result, but decides a part of it." if self.hidden else ""
        return f"The NaN or inf {self._cause}{where}{when}.{hidden}"

    def _operands(self) -> list[str]:
        return [f"inputs[{at}]: {describe(x)}{_contents(x)}" for at, x in enumerate(self.inputs)]


def _contents(array: Any) -> str:
    """Returns a note on an array's values, such as `, from -1 to 3, 2 NaN`."""
    if not (found := figures(array)):
        return ""
    low, high = found["min"], found["max"]
    if low == high or not array.ndim:
        return f", all {low:.4g}" if array.ndim else f" = {low:.4g}"
    counts = {"zero": found["zeros"], "NaN": found["nans"], "inf": found["infs"]}
    notes = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    return f", from {low:.4g} to {high:.4g}{notes}" if low < high else notes


@takes_results
def find_nan(mox: Mox, *, grads: Grads = False) -> Callable[..., Finding | None]:
    """As `jax_debug_nans`, but names the module, and blames only a NaN or inf that reaches or decides the result.

    Returns a function that takes the model's arguments. It gives None, or where the trouble began: `.node`,
    its `.module`, `.iteration`, `.phase`, `.source` and `.inputs`. With `grads` (see `capture`) the gradient
    of the weights, or else of all arguments, is searched too.

    >>> broken = yax.sub("//relu", yax.call(jnp.sqrt), mox)
    >>> yax.find_nan(broken)(variables, x).node.tag
    'sqrt'
    """
    recording_of(mox)
    check_grads(grads)
    differentiate = functools.lru_cache(CACHE_SIZE)(functools.partial(_Derivative, grads=grads))

    def search(*args: Any, **kwargs: Any) -> Finding | None:
        call = prepare_concrete("find_nan", mox, args, kwargs)
        recording, root = call.recording, call.recording.mox
        derivative = differentiate(recording) if grads else None
        with _on_their_mesh(call.arrays):
            if origin := first_origin(root, by_place(root), recording.body, call.arrays):
                return _finding(origin, False, call, mox)
            if derivative and (origin := first_origin(root, derivative.label_of, derivative.body, call.arrays)):
                return _finding(origin, True, call, mox)
        return None

    return search


def _on_their_mesh(arrays: Sequence[Any]) -> AbstractContextManager[Any]:
    """Returns a context that sets the arrays' mesh, if it has explicit axes and none is set.

    Run alone, an equation that makes a sharded array from scalars must be told the devices.
    """
    meshes = (sharding.mesh for sharding in filter(None, map(named_sharding, arrays)))
    mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and mesh.explicit_axes), None)
    return jax.set_mesh(mesh) if mesh and jax.sharding.get_abstract_mesh().empty else nullcontext()


class _Derivative(Walker):
    """Traces `body`, the jaxpr of the gradient. A named scope ties each equation to the node that it came from."""

    def __init__(self, recording: Recording, grads: Grads) -> None:
        # A walker goes only into bodies that have watchers, so each body that we can open gets an empty list of them.
        addresses = {span_of(node).address for node in walk(recording.mox) if not span_of(node).context.custom_rule}
        opened = (address for address in addresses if all(map(can_open, compat.locate(recording.body, address)[0])))
        super().__init__(watchers={(address, 0): () for address in opened})
        self._label: Label = by_place(recording.mox)
        self._nodes: dict[str, Expr] = {}
        learned = _learned(recording)

        def gradient(*arrays: Any) -> Any:
            def loss(moved: dict[int, Any]) -> Any:
                given = [moved.get(index, array) for index, array in enumerate(arrays)]
                results = self.run(recording.body, given, BodyRun(()))
                if callable(grads):
                    return objective(grads, recording.finish(results))
                # As in `gradient_of`, an output that is no scalar stands for half its squared norm.
                floats = [x for x in results[: len(recording.mox.outputs)] if is_inexact(x) and not is_ref(x)]
                terms = ((x * x.conj()).real.sum() / 2 if x.shape else x.real for x in floats)
                return objective(grads, functools.reduce(operator.add, terms) if floats else recording.finish(results))

            return jax.value_and_grad(loss)({index: arrays[index] for index in learned})

        self.body = compat.body_of(jax.make_jaxpr(gradient)(*recording.signature.avals))

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        node = self._label(eqn, run.address, index)
        if node is None:
            return super().bind(eqn, index, args, run)
        scope = f"{_SCOPE}{len(self._nodes)}"
        self._nodes[scope] = node
        with jax.named_scope(scope):
            return super().bind(eqn, index, args, run)

    def label_of(self, eqn: core.JaxprEqn, _: BodyAddress, __: int) -> Expr | None:
        """Returns the node that an equation of the gradient came from. This is the `Label` for `body`."""
        nodes = (self._nodes.get(entry.name) for entry in reversed(eqn.source_info.name_stack.stack))
        return next(filter(None, nodes), None)


def _learned(recording: Recording) -> list[int]:
    """Returns the indices of the arrays to differentiate by.

    They are the floats of each argument that holds params, less the other collections. If no argument does, all count.
    """
    weights = {weight.symbol: weight for weight in recording.mox._held()}
    holders = {weight.argument[0] for weight in weights.values() if weight.collection == "params" and weight.argument}
    return [
        index
        for index, (symbol, path) in enumerate(zip(recording.inputs.symbols, recording.signature.paths))
        if is_inexact(symbol.value) and (path[0] in holders or not holders)
        if symbol not in weights or weights[symbol].collection == "params"
    ]


def _finding(origin: Onset, in_gradient: bool, call: PreparedCall, mox: Mox) -> Finding:
    """Describes an onset: one that came in with an array, one outside every node, or one at an equation."""
    node, steps, argument = origin.node, origin.steps, None
    phase = "backward" if in_gradient else node._setting.phase
    inputs: tuple[Any, ...] = ()
    if origin.given is not None:
        node, phase, argument, cause = _arrival(origin.given, call)
        inputs = (origin.given[...] if is_ref(origin.given) else origin.given,)
        source = node._location if phase == "weight" else None
        iteration = _iteration(node, steps) if steps else None
    elif node.parent is None:
        iteration, source = None, callsites.line_in(origin.traceback)
        cause = "began in the function given as `grads`"
        if origin.traceback is None:
            cause = "is a constant of the function, or arises only in its fused, compiled form"
    else:
        if not in_gradient and (primal := _primal(node)):
            steps = dict(zip(_scans(primal), (steps.get(scan, 0) for scan in _scans(node))))
            node, phase = primal, "backward"
        iteration, source = _iteration(node, steps), node._location
        inputs = operands_of(node, steps, call.recording.body, call.arrays)
        owned = [each for each in node._ancestry if span_of(each).context.owner is span_of(node).context.owner]
        named = [kind_of(each) for each in owned if each.tag == "function_call"]
        cause = f"began in {'' if phase == node._setting.phase else 'the derivative of '}`{kind_of(node)}`"
        cause += f" in `{named[-1]}`" if named else ""
    node = counterparts(call.recording.mox, mox)(node) or node
    return Finding(node, iteration, phase, inputs, argument, source, origin.is_hidden, cause)


def _arrival(array: Any, call: PreparedCall) -> tuple[Expr, str, str | None, str]:
    """Returns the node, phase, argument and cause for a NaN or inf that came in with `array`."""
    recording = call.recording
    index = next((index for index, given in enumerate(call.arrays) if given is array), None)
    argument = None if index is None else path_text(recording.signature.paths[index])
    if index is None:
        identity = compat.identity_of(array)
        symbols = [symbol for symbol, const in recording.consts.items() if compat.identity_of(const) == identity]
    else:
        symbols = [recording.inputs.symbols[index]]
    held = [(node, weight) for node in walk(recording.mox) for weight in node._held() if weight.symbol in symbols]
    if not held:
        what = f"argument {argument}" if argument else "an array that the function closes over"
        return recording.mox, "input", argument, f"came in with {what}"
    node, weight = max(held, key=lambda pair: len(pair[0]._ancestry))
    return node, "weight", argument, f"came in with the weight `{weight.path[-1]}`"


def _scans(node: Expr) -> list[Expr]:
    return [ancestor for ancestor in node._ancestry if ancestor.tag == "scan"]


def _iteration(node: Expr, steps: Steps) -> int | None:
    """Returns one index through all scans around the node, or None if there is no scan.

    What does not change in a loop may have been moved out of it. It counts as the first iteration.
    """
    flat = None
    for scan in _scans(node):
        flat = (flat or 0) * scan._params["length"] + steps.get(scan, 0)
    return flat


def _primal(node: Expr) -> Expr | None:
    """Returns the forward equation whose derivative `node` is a part of in a traced `grad`, or None.

    JAX gives such a part the traceback of that equation, apart from some frames of its own at the top.
    """
    if node._setting.phase == "forward" and not _serves_only_backward(node):
        return None
    body, owner = recording_of(node._root).body, span_of(node).context.owner

    def frames(each: Expr) -> list[Any]:
        traceback = first_equation(each, body).source_info.traceback
        return list(zip(*traceback.raw_frames()))[::-1] if traceback else []

    def shared(each: Expr) -> int:
        """Counts the outermost Python frames that its traceback has in common with that of `node`."""
        return next((n for n, (a, b) in enumerate(zip(frames(each), own)) if a != b), len(own))

    own, near = frames(node), set(producers(node))
    peers = [
        each
        for each in walk(node._root)
        if span_of(each).context.owner is owner and span_of(each).spot == span_of(node).spot
        if each._is_primitive and each._setting.phase == "forward"
    ]
    if node in peers:
        peers = [each for each in peers[: peers.index(node)] if shared(each) == len(own)]
    # Of the equations that one call left, the first is the primal and the rest serve its derivative.
    best = max(peers, key=lambda each: (shared(each), each in near), default=None)
    return None if best is None else _primal(best) or best


def _serves_only_backward(node: Expr) -> bool:
    """Returns whether all that a forward node leads to ends in the backward pass, as a residual does."""

    def users(each: Expr) -> list[Expr]:
        return [user for user in consumers(each) if not user.children]

    forward = reached([node], lambda each: (user for user in users(each) if user._setting.phase == "forward"))
    return all(users(each) and set(each.outputs).isdisjoint(node._root.outputs) for each in forward)
