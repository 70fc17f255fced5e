"""Defines `make_mox` and `eval_mox`, the public ways into this package."""

import inspect
from collections.abc import Callable
from typing import Any

from yax_nb._errors import TraceError, warn
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.plain import require_no_keras_model
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.arguments import take_call
from yax_nb._trace.plain import WithWeights
from yax_nb._trace.program import Program
from yax_nb._trace.provenance import ORIGINAL
from yax_nb._trace.recording import collector_paused
from yax_nb._trace.traces import Traces
from yax_nb._tree.nodes import Mox, require_root
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import path_text


def make_mox(fn: Callable[..., Any], *, weights: int | str | None = None) -> Callable[..., Mox]:
    """As `jax.make_jaxpr`, but gives a tree of module calls and primitives that can be called like `fn`.

    Arrays among the arguments are traced, and every other leaf is static. Nothing is computed.

    `fn` is any JAX function, usually `model.apply`. It may also be a module, or a method of one:
    then no weights are needed, and the Mox takes them first, as `mox(variables, x)` or
    `mox(model, x)`.

    For a model with no modules, `weights` is the position or keyword of the argument that holds its weights. Each
    `jax.named_scope` is then a node that owns the weights read in it, and an equation that reads one has `@weight`.

    >>> mox = yax.make_mox(model.apply)(variables, x)
    >>> [child.name for child in mox.children[0].children]
    ['layers_0', 'relu', 'layers_2']
    >>> plain = yax.make_mox(lambda params, x: x @ params["w"], weights=0)({"w": jnp.ones((4, 2))}, x)
    >>> yax.query("//dot_general/@weight", plain), plain.attrs["num_params"]
    (('w',), 8)
    """
    if not callable(fn):
        raise TraceError(
            f"`make_mox` takes a function or a module, not {type(fn).__name__}. "
            "Call it as `make_mox(model.apply)(variables, x)`."
        )
    if weights is not None and not (isinstance(weights, str) or (type(weights) is int and weights >= 0)):
        raise TraceError(
            f"`weights` is the position or the keyword of the argument that holds them, such as 0, not {weights!r:.40}."
        )

    @collector_paused()
    def traced(*args: Any, **kwargs: Any) -> Mox:
        function, args = as_function(fn, args, kwargs)
        signature, arrays, _ = take_call(args, kwargs)
        whole = function if weights is None else WithWeights(function, _where(function, weights, kwargs))
        recording = Traces(Program(whole)).start(signature)
        require_no_keras_model(function, recording.consts.values())
        recording.program.provenance.note(ORIGINAL, zip(signature.paths, arrays))
        if ignored := recording.ignored_additions():
            warn(
                f"These weights have {path_text(ignored[0])}, which the traced function does not read, so this is a "
                "trace of the model without its adapters. For the edited model, trace a call of the edited Mox."
            )
        return recording.mox

    return traced


def _where(fn: Callable[..., Any], weights: int | str, kwargs: Kwargs) -> int | str:
    """Returns the position or keyword of the weights in this call, which may pass a named parameter by position."""
    if isinstance(weights, int) or weights in kwargs:
        return weights
    names = list(inspect.signature(fn).parameters)
    return names.index(weights) if weights in names else weights


def as_function(fn: Any, args: Args, kwargs: Kwargs) -> tuple[Callable[..., Any], Args]:
    """Returns the function behind a call, and its Mox's positional arguments: weights first, if `fn` is a module."""
    owner, method = (fn.__self__, fn.__name__) if hasattr(fn, "__func__") else (fn, "__call__")
    framework = framework_of(owner)
    if found := framework and framework.as_function(owner, method, args, kwargs):
        return found[0], (found[1], *args)
    return fn, args


@takes_results
def eval_mox(mox: Mox, /, *args: Any, **kwargs: Any) -> Any:
    """As `jax.core.eval_jaxpr`, but takes and returns what the traced function does. Also `mox(*args)`.

    For other shapes, dtypes or static values the function is traced again, with its edits.

    >>> yax.eval_mox(mox, variables, jnp.ones((5, 4))).shape
    (5, 2)
    """
    return require_root(mox)(*args, **kwargs)
