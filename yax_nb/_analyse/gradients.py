"""The gradient of a traced call that `memory` describes and `%%yax --grads` measures."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from yax_nb._analyse.calls import Grads, is_inexact, is_ref, objective
from yax_nb._jaxpr import compat
from yax_nb._trace.recording import Recording


def trained(recording: Recording) -> list[int]:
    """The params, by their index among the trace's constants and then its arrays.

    Where the function computes its params, or has no module, all float arguments stand for them.
    """
    consts = {compat.identity_of(value): symbol for symbol, value in recording.consts.items()}
    symbols = [*(consts[compat.identity_of(value)] for value in recording.body.consts), *recording.inputs.symbols]
    params = {weight.symbol for weight in recording.mox.weights if weight.collection == "params"}
    if not params or not params <= set(symbols):
        params |= set(recording.inputs.symbols)
    return [index for index, symbol in enumerate(symbols) if symbol in params and _is_float(symbol.value)]


def _is_float(aval: Any) -> bool:
    return is_inexact(aval) and not isinstance(aval, jax.ref.AbstractRef)


def pullback(
    recording: Recording, jaxpr: Any, grads: Grads, inputs: Sequence[Any]
) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """As `jax.vjp` by the params: of the float results, or of `grads(result)` if that is a function.

    `jaxpr` is the recording's, with or without its markers. `inputs` are its constants and then its arrays.
    """
    indices, count = trained(recording), len(recording.body.consts)

    def run(params: list[Any]) -> list[Any]:
        given = dict(zip(indices, params))
        values = [given.get(index, value) for index, value in enumerate(inputs)]
        results = jax.core.eval_jaxpr(jaxpr, values[:count], *values[count:])
        if callable(grads):
            return [objective(grads, recording.finish(results))]
        return [x for x in results[: len(recording.mox.outputs)] if is_inexact(x) and not is_ref(x)]

    return jax.vjp(run, [inputs[index] for index in indices])
