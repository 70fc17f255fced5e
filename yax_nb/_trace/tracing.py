"""`make_mox` and `eval_mox`."""

from collections.abc import Callable
from typing import Any

from yax_nb._errors import TraceError, warn
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.arguments import take_call
from yax_nb._trace.program import Program
from yax_nb._trace.provenance import ORIGINAL
from yax_nb._trace.traces import Traces
from yax_nb._tree.nodes import Mox, require_root
from yax_nb._tree.symbols import path_text


def make_mox(fn: Callable[..., Any]) -> Callable[..., Mox]:
    """As `jax.make_jaxpr`, but gives a tree of module calls and primitives that can be called like `fn`.

    Arrays among the arguments are traced, and every other leaf is static. Nothing is computed.

    `fn` is any JAX function, usually `model.apply`. It may also be a module, or a method of one:
    then no weights are needed, and the Mox takes them first, as `mox(variables, x)` or
    `mox(model, x)`.

    >>> mox = yax.make_mox(model.apply)(variables, x)
    >>> [child.name for child in mox.children[0].children]
    ['layers_0', 'relu', 'layers_2']
    """
    if not callable(fn):
        raise TraceError(
            f"`make_mox` takes a function or a module, not {type(fn).__name__}. "
            "Call it as `make_mox(model.apply)(variables, x)`."
        )

    def traced(*args: Any, **kwargs: Any) -> Mox:
        function, args = as_function(fn, args, kwargs)
        signature, arrays, _ = take_call(args, kwargs)
        recording = Traces(Program(function)).start(signature)
        recording.program.provenance.note(ORIGINAL, zip(signature.paths, arrays))
        for path in recording.ignored_additions()[:1]:
            warn(
                f"These weights have {path_text(path)}, which the traced function does not read, so this is a trace "
                "of the model without its adapters. For the edited model, trace a call of the edited Mox."
            )
        return recording.mox

    return traced


def as_function(fn: Any, args: Args, kwargs: Kwargs) -> tuple[Callable[..., Any], Args]:
    """The function behind a call, and the positional arguments of its Mox: weights first, if `fn` is a module."""
    owner, method = (fn.__self__, fn.__name__) if hasattr(fn, "__func__") else (fn, "__call__")
    framework = framework_of(owner)
    if found := framework and framework.as_function(owner, method, args, kwargs):
        return found[0], (found[1], *args)
    return fn, args


def eval_mox(mox: Mox, /, *args: Any, **kwargs: Any) -> Any:
    """As `jax.core.eval_jaxpr`, but takes and returns what the traced function does. Also `mox(*args)`.

    For other shapes, dtypes or static values the function is traced again, with its edits.

    >>> yax.eval_mox(mox, variables, jnp.ones((5, 4))).shape
    (5, 2)
    """
    return require_root(mox)(*args, **kwargs)
