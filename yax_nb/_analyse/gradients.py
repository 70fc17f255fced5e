"""The gradient of a traced call that `memory` describes, `fit` plans for and `%%yax --grads` measures.

All three take it from here, so that they speak of the same program.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._analyse.calls import Grads, is_inexact, is_ref, objective
from yax_nb._errors import YaxError
from yax_nb._jaxpr import compat
from yax_nb._trace.recording import Recording


def trained(recording: Recording) -> list[int]:
    """Returns the params, by their index among the trace's constants and then its arrays.

    Where the function computes its params, or has no module, all float arguments stand for them.
    """
    consts = {compat.identity_of(value): symbol for symbol, value in recording.consts.items()}
    symbols = [*(consts[compat.identity_of(value)] for value in recording.body.consts), *recording.inputs.symbols]
    params = {weight.symbol for weight in recording.mox.weights if weight.collection == "params"}
    if not params or not params <= set(symbols):
        params |= set(recording.inputs.symbols)
    return [
        index
        for index, symbol in enumerate(symbols)
        if symbol in params and is_inexact(symbol.value) and not isinstance(symbol.value, jax.ref.AbstractRef)
    ]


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


def gradient_of(recording: Recording, jaxpr: Any, grads: Grads) -> Callable[..., list[Any]]:
    """Returns a function of `(consts, *arrays)` that gives the scalar results, and the gradient by the params.

    For an output that is no scalar, it is the gradient of half the squared norm.
    """

    def gradient(consts: list[Any], *arrays: Any) -> list[Any]:
        results, pull = pullback(recording, jaxpr, grads, [*consts, *arrays])
        if not results or not trained(recording):
            raise YaxError(
                "A gradient needs a call with float weights and a float result. Trace the loss or the logits."
            )
        # With constant cotangents, XLA would leave out a part of the forward pass.
        cotangents = [jnp.conj(x) if x.shape else jnp.ones_like(x) for x in results]
        # In the order of `jax.value_and_grad`, on which XLA's schedule depends.
        return [[x for x in results if not x.shape], pull(cotangents)]

    return gradient
