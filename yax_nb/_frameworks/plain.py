"""Models with no modules, whose weights are a pytree of arrays: plain JAX, Haiku, and Keras' `stateless_call`.

The tracing of such a model is in `_trace/plain.py`. Here is only what the recipes need of a framework.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from yax_nb._errors import EditError, TraceError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework, Spread
from yax_nb._jaxpr.compat import identity_of
from yax_nb._tree.symbols import KeyPath, path_text


class _Plain(Framework):
    """Stands in for a framework. It follows no calls and has no modules, so it is not among the `frameworks()`."""

    name, library = "plain JAX", jax

    def can_assemble(self, cls: type) -> bool:
        return False

    def bundle(self, arrays: Mapping[str, Any], spread: Spread, kernel: Any, is_adapter: bool = False) -> Any:
        return dict(arrays)


FRAMEWORK = _Plain()  # type: ignore[abstract]


def adapter_home(weights: Any, kernel: KeyPath) -> tuple[KeyPath, KeyPath]:
    """Returns the path of the dict that is to hold a kernel's adapter, and the kernel's path from its container.

    That is the nearest dict around the kernel. A list or a tuple gets one as its last item.
    """
    for length in reversed(range(len(kernel))):
        around = paths.read(weights, kernel[:length])
        if isinstance(around, Mapping) and all(isinstance(key, str) for key in around):
            return kernel[:length], kernel[length:]
        if type(around) in (list, tuple):
            index = len(around) - 1 if paths.holds_adapters(around[-1]) else len(around)
            return (*kernel[:length], index), kernel[length:]
    raise EditError(
        f"An adapter for {path_text(kernel) or 'this kernel'} needs a list, or a dict whose keys are strings, and the "
        "weights have none around it. Put them in one: "
        "`make_mox(lambda w, x: fn(w['model'], x), weights=0)({'model': weights}, x)`."
    )


def require_no_keras_model(fn: Any, consts: Iterable[Any]) -> None:
    """Refuses a trace that has closed over the weights of a Keras model, which it would keep as they are now."""
    if (keras := sys.modules.get("keras")) is None or not hasattr(keras, "Layer"):
        return
    # Look for the model in what the function is bound to, closes over, or reads as a global.
    inner = getattr(fn, "func", fn)  # of a partial
    near = [inner, getattr(inner, "__self__", None), *getattr(fn, "args", ())]
    if inspect.isfunction(inner := inspect.unwrap(inner)) or inspect.ismethod(inner):
        found = inspect.getclosurevars(inner)
        near += [*found.nonlocals.values(), *found.globals.values()]
    read = set(map(identity_of, consts))
    for layer in near:
        if isinstance(layer, keras.Layer) and any(identity_of(x.value) in read for x in layer.trainable_variables):
            raise TraceError(
                f"The function calls the Keras model `{layer.name}`, whose weights would be frozen into the trace. "
                "Pass them in: `make_mox(model.stateless_call, weights=0)([v.value for v in model.trainable_variables],"
                " [v.value for v in model.non_trainable_variables], x)`."
            )
