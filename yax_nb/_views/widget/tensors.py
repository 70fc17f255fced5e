"""Computes a node's output, attention or weights when the page asks for them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._analyse.calls import with_new_refs
from yax_nb._analyse.values.capture import capture
from yax_nb._analyse.weight_table import stored_array
from yax_nb._errors import YaxError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import is_array
from yax_nb._trace.arguments import take_call
from yax_nb._trace.traces import require_values
from yax_nb._tree.nodes import Expr, require_root
from yax_nb._tree.symbols import describe, path_text
from yax_nb._views.forms import form_name, stored_forms
from yax_nb._views.rows import legible
from yax_nb._views.widget import attention, pictures
from yax_nb._views.widget.details import MAX_ITEMS, MAX_VALUE

# Gives the arguments to run the Mox with as they are now, and what the user should know about them.
Arguments = Callable[[], tuple[Args, Kwargs, str]]
_LEADING = {"scan": "iteration", "while": "step", "shard_map": "device"}  # `capture` puts an axis in front for each


class _Tensor(NamedTuple):
    """One array that the user can choose to draw."""

    label: str
    array: Any  # or only its shape, if `decode` is to make it once it is chosen
    names: Sequence[str] = ()  # of its first axes
    decode: Callable[[], Any] | None = None


class TensorPanel:
    """Draws a node's arrays. It keeps the last ones on the device, so that another part of them needs no run."""

    def __init__(self, arguments: Arguments, tokens: Any = None) -> None:
        if tokens is not None and (isinstance(tokens, str) or np.ndim(tokens) != 1):
            raise YaxError("`tokens` is a list with a label for each position, as `convert_ids_to_tokens` gives.")
        self._arguments = arguments
        self._tokens = [] if tokens is None else [legible(each, 16) for each in tokens]
        self._last: tuple[Expr, str, list[_Tensor], str] | None = None  # the node, kind, tensors and note

    def kinds(self, node: Expr) -> list[str]:
        """Returns the kinds of array that can be drawn for `node`."""
        offers = {"Output": node.outputs, "Attention": attention.softmax_of(node), "Weights": node.weights}
        return [kind for kind, offer in offers.items() if offer]

    def draw(self, node: Expr, kind: str, index: int | None, wishes: Any, at: Any = None) -> dict[str, Any]:
        """Returns a picture of the array `index`. With none, the arrays are computed anew and the largest is drawn.

        `wishes` are a role, a start and a stop for each axis. Or `at` has pairs of an axis and its one index.
        """
        last = self._last  # read once: JupyterLab's messages arrive on a thread of their own
        if index is None or last is None or last[:2] != (node, kind):
            last = self._last = None  # frees the old arrays before the new ones are made
            last = self._last = node, kind, *self._compute(node, kind)
        tensors, note = last[2:]
        if index is None or not 0 <= index < len(tensors[:MAX_ITEMS]):
            index = max(range(len(tensors[:MAX_ITEMS])), key=lambda at: tensors[at].array.size)
        _, array, names, decode = tensors[index]
        array = decode() if decode else jnp.asarray(array[...] if isinstance(array, jax.Ref) else array)
        # Without wishes that fit, each axis is shown whole in its usual role.
        if wishes is None or len(wishes) != array.ndim:
            fixed = dict(at or ())
            roles = pictures.usual_roles([1 if axis in fixed else size for axis, size in enumerate(array.shape)], names)
            wishes = [(role, 0, size) for role, size in zip(roles, array.shape)]
            wishes = [("one", fixed[axis], 0) if axis in fixed else wish for axis, wish in enumerate(wishes)]
        axes = pictures.arranged(array.shape, wishes)
        names = [*names, *(f"axis {at}" for at in range(array.ndim - len(names)))]
        return {
            "choices": (
                [legible(f"{x.label} {describe(x.array)}".strip(), MAX_VALUE) for x in tensors[:MAX_ITEMS]],
                len(tensors[MAX_ITEMS:]),
            ),
            "index": index,
            "note": note,
            "axes": [
                {"name": name, "size": size, "role": role, "start": span.start, "stop": span.stop, "step": span.step}
                | {"labels": self._labels(name, size, array.shape) if kind != "Weights" else None}
                for name, size, (role, span) in zip(names, array.shape, axes)
            ],
            **pictures.summary(array),
            **pictures.picture(pictures.cells_of(array, axes), axes),
        }

    def _labels(self, name: str, size: int, shape: Sequence[int]) -> list[str] | None:
        """Returns the tokens if this axis is surely the sequence."""
        is_sequence = name in ("query", "key") or (name.startswith("axis") and shape.count(size) == 1)
        return self._tokens if is_sequence and size == len(self._tokens) else None

    def _compute(self, node: Expr, kind: str) -> tuple[list[_Tensor], str]:
        """Returns the arrays of one kind, and a note on them for the user."""
        args, kwargs, note = self._arguments()
        signature, arrays, _ = take_call(args, kwargs)
        require_values(arrays, signature)
        if kind == "Weights":
            given, mox = dict(zip(signature.paths, arrays)), require_root(node._root)
            tensors = [_Tensor(path_text(each.path), stored_array(each, mox, given)) for each in node.weights]
            tensors = [*_kernels(node, dict(enumerate(args)) | dict(kwargs)), *tensors]
        else:
            # In new objects and refs, so that the run updates nothing of the user's.
            args, kwargs, _ = signature.fill(with_new_refs(arrays))
            tensors, remark = (_attention if kind == "Attention" else _outputs)(node, args, kwargs)
            note = f"{note} {remark}".strip()
        tensors = [each for each in tensors if each.decode or _has_numbers(each.array)]
        if not tensors:
            raise YaxError("There are no numbers to draw: the arrays are empty, random keys, or not stored.")
        return tensors, note


def _kernels(node: Expr, arguments: Any) -> Iterator[_Tensor]:
    """Yields the kernels that the layers compute with, where a recipe stores them in another form."""
    forms = [form for some in stored_forms(node._root).values() for form in some if form.has_other_layout]
    holders = {w.argument[:length] for w in node.weights if w.argument for length in range(len(w.argument) + 1)}
    around = {place[:length] for form in forms if (place := form.kernel.place) for length in range(len(place))}
    # Only the kernels that this node's weights belong to, and none whose place holds another kernel.
    for form in (form for form in forms if form.kernel.place in holders - around):
        stored = paths.contents(paths.read(arguments, form.kernel.place or ()))
        stack = form.encoding.stack_of(stored, form.kernel.stack) or form.kernel.stack
        decode = functools.partial(jax.jit(form.plain, static_argnums=1), stored, stack)
        yield _Tensor(f"{form.kernel}, decoded from {form_name(form)}:", jax.eval_shape(decode), decode=decode)


def _has_numbers(array: Any) -> bool:
    return is_array(array) and array.size > 0 and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)


def _outputs(node: Expr, args: Args, kwargs: Kwargs) -> tuple[list[_Tensor], str]:
    """Runs the model, and returns each array that `node` gives, with a remark on them."""
    (value,) = capture(node, require_root(node._root))(*args, **kwargs)[1].values()
    names = [_LEADING[outer.tag] for outer in node._ancestry if outer.tag in _LEADING]
    tensors = [_Tensor(jax.tree_util.keystr(keys), leaf, names) for keys, leaf in jax.tree.leaves_with_path(value)]
    return tensors, "It is zero where its branch did not run." if "cond" in node._setting.transforms else ""


def _attention(node: Expr, args: Args, kwargs: Kwargs) -> tuple[list[_Tensor], str]:
    """As `_outputs`, for the weights of a grouped attention."""
    softmax = attention.softmax_of(node)
    assert softmax is not None
    (weights, *_), remark = _outputs(softmax, args, kwargs)
    if (arranged := attention.by_head(weights.array, node, softmax)) is None:
        return [weights], f"{remark} The axes are in the model's own order.".strip()
    return [_Tensor("", arranged, [*weights.names, *attention.AXES])], remark
