"""A node's output or weights, computed when the page asks for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._analyse.calls import with_new_refs
from yax_nb._analyse.capture import capture
from yax_nb._analyse.weights import stored_array
from yax_nb._errors import YaxError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import is_array
from yax_nb._trace.arguments import take_call
from yax_nb._trace.traces import require_values
from yax_nb._tree.nodes import Expr, require_root
from yax_nb._tree.symbols import describe, path_text
from yax_nb._views.rows import legible
from yax_nb._views.widget import attention, pictures
from yax_nb._views.widget.details import MAX_ITEMS, MAX_VALUE

# Gives the arguments to run the Mox with as they are now, and what the user should know about them.
Arguments = Callable[[], tuple[Args, Kwargs, str]]
_LEADING = {"scan": "iteration", "while": "step", "shard_map": "device"}


class _Tensor(NamedTuple):
    label: str
    array: Any
    names: Sequence[str] = ()  # of its first axes


class Tensors:
    """Keeps the last answer's arrays, on the device, so that another window of them needs no run."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._last: tuple[Expr, str, list[_Tensor], str] | None = None

    def kinds(self, node: Expr) -> list[str]:
        """What there is to draw."""
        offers = {"Output": node.outputs, "Attention": attention.softmax_of(node), "Weights": node.weights}
        return [kind for kind, offer in offers.items() if offer]

    def draw(self, node: Expr, kind: str, index: int | None, starts: list[int] | None) -> dict[str, Any]:
        """With no `index` the arrays are computed anew, and the first of the largest is drawn."""
        last = self._last  # read once: JupyterLab's messages arrive on a thread of their own
        if index is None or last is None or last[:2] != (node, kind):
            last = self._last = None
            last = self._last = node, kind, *self._compute(node, kind)
        tensors, note = last[2:]
        if index is None or not 0 <= index < len(tensors):
            index = max(range(len(tensors)), key=lambda at: tensors[at].array.size)
        _, array, names = tensors[index]
        array = jnp.asarray(array[...] if isinstance(array, jax.Ref) else array)
        names = [*names, *(f"axis {at}" for at in range(array.ndim - len(names)))]
        spans = pictures.window(array.shape, starts)
        return {
            "choices": [legible(f"{each.label} {describe(each.array)}".strip(), MAX_VALUE) for each in tensors],
            "index": index,
            "note": note,
            "axes": [
                {"name": name, "size": size, "start": span.start, "length": len(span)}
                for name, size, span in zip(names, array.shape, spans)
            ],
            **pictures.summary(array),
            "page": pictures.page(pictures.fetched(array, spans), spans, names),
        }

    def _compute(self, node: Expr, kind: str) -> tuple[list[_Tensor], str]:
        args, kwargs, note = self._arguments()
        signature, arrays, _ = take_call(args, kwargs)
        require_values(arrays, signature)
        if kind == "Weights":
            given, mox = dict(zip(signature.paths, arrays)), require_root(node._root)
            tensors = [_Tensor(path_text(each.path), stored_array(each, mox, given)) for each in node.weights]
        else:
            # In new objects and refs, so that the run updates nothing of the user's.
            args, kwargs, _ = signature.fill(with_new_refs(arrays))
            tensors, remark = (_attention if kind == "Attention" else _outputs)(node, args, kwargs)
            note = f"{note} {remark}".strip()
        tensors = [each for each in tensors if _has_numbers(each.array)][:MAX_ITEMS]
        if not tensors:
            raise YaxError("There are no numbers to draw: the arrays are empty, random keys, or not stored.")
        return tensors, note


def _has_numbers(array: Any) -> bool:
    return is_array(array) and array.size > 0 and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)


def _outputs(node: Expr, args: Args, kwargs: Kwargs) -> tuple[list[_Tensor], str]:
    (value,) = capture(node, require_root(node._root))(*args, **kwargs)[1].values()
    names = [_LEADING[outer.tag] for outer in node._ancestry if outer.tag in _LEADING]
    tensors = [_Tensor(jax.tree_util.keystr(keys), leaf, names) for keys, leaf in jax.tree.leaves_with_path(value)]
    return tensors, "It is zero where its branch did not run." * ("cond" in node._setting.transforms)


def _attention(node: Expr, args: Args, kwargs: Kwargs) -> tuple[list[_Tensor], str]:
    softmax = attention.softmax_of(node)
    assert softmax is not None
    (weights, *_), remark = _outputs(softmax, args, kwargs)
    if (arranged := attention.by_head(weights.array, node, softmax)) is None:
        return [weights], f"{remark} The axes are in the model's own order.".strip()
    return [_Tensor("", arranged, [*weights.names, *attention.AXES])], remark
