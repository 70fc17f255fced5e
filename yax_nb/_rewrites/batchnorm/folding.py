"""Folds a norm into the weights of the layer before it, and undoes that.

If the layer and the norm compute `gain * (x @ kernel) + shift`, the new kernel is `kernel * gain` and the new bias is
`shift`, which takes in the old bias. The norm's own weights are dropped.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._edit.draft import Draft
from yax_nb._edit.weights.claims import Claim, claim, is_within
from yax_nb._edit.weights.contractions import params_of
from yax_nb._edit.weights.storage import Storage, readers_in, use_text
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.placement import named_sharding, through_device
from yax_nb._kernels.finding import holder_of, kernel_of, uses_of
from yax_nb._kernels.stored import holder_in
from yax_nb._kernels.uses import Use
from yax_nb._rewrites.batchnorm.affine import Affine
from yax_nb._trace.folding.spans import module_frame
from yax_nb._trace.forms.form import Read
from yax_nb._trace.forms.matrices import each_layer, unsharded
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, Symbol, Var, Weight, path_text, plain_keys


class Fold:
    """The `Fresh` that makes the layer's new kernel and bias. Making it raises if the fold would be wrong.

    It takes all calls of the norm, since they share its weights.
    """

    def __init__(self, norms: Sequence[Mox], draft: Draft) -> None:
        calls = [Affine(norm, draft) for norm in norms]
        self.affine = affine = calls[0]
        use, layer = _product(affine, draft)
        self.kernel = kernel_of(params_of(layer)[use.track.stored], [use], draft)
        self.layers = [_product(call, draft)[1] for call in calls]
        leaves, about = affine.leaves(), draft.recording.inputs.about
        # Where each array is stored that the gain and the shift are made of.
        self.places = {leaf: paths.holder_path(draft.arguments, about[leaf].path) for leaf in leaves}
        own = [weight.symbol for weight in affine.norm._held() if weight.collection != "rngs"]
        # The norm's own weights, which are dropped, each with its abstract box or variable.
        self.gone = {symbol: paths.read(draft.arguments, self.places[symbol]) for symbol in own if symbol in leaves}
        biases = [leaf for leaf in leaves if leaf in params_of(layer) and leaf not in own]
        self.old_bias = next(iter(biases), None)
        # The layer may add at most one bias, which must be its own and have an entry for each channel.
        shifts = [step for step in affine.steps if step.coefficient and affine.norm not in step.node._ancestry]
        channel = affine.channel_in(layer.outputs[0], _channel_of(use)) if len(layer.outputs) == 1 else None
        is_bias_whole = all(
            math.prod(self.kernel.stack.remove(b.value.shape)) == self.kernel.matrices.fans[1] for b in biases
        )
        if channel is None or not (len(shifts) == len(biases) < 2 and is_bias_whole and 0 < len(own) == len(self.gone)):
            raise affine.refusal("it or the layer before it is no ordinary one with weights of its own. Leave it out.")
        self._require_one_product(calls, [use.track.stored, *biases], draft)
        _claim(self.layers, [params_of(layer)[symbol] for symbol in (use.track.stored, *biases)], draft)
        _claim(norms, affine.norm._held(), draft)
        self._require_stored_together()
        self.bias, self.bias_shape = self._place_bias(layer, channel, draft)
        # What `merge` leaves in place of a bias that the layer did not have.
        self.no_bias = DROP if Storage.of(layer, draft).model.framework.declares_weights else None

    def _require_one_product(self, calls: Sequence[Affine], weights: Sequence[Symbol], draft: Draft) -> None:
        """Raises unless the kernel and the bias serve only the steps that lead to the norm, even inside the layer."""
        folded = {node for call in calls for node in (call.product, *(step.node for step in call.steps))}
        readers = readers_in(draft.recording.mox)
        if others := [reader for symbol in weights for reader in readers[symbol] if reader not in folded]:
            raise self.affine.refusal(f"the weights before it are also used {use_text(others[0])}. Leave it out.")
        if len(readers[weights[0]]) != len(calls) or any(c.leaves() != calls[0].leaves() for c in calls):
            raise self.affine.refusal("its calls follow different layers. Leave it out of the selection.")

    def _require_stored_together(self) -> None:
        """Raises unless all the weights are in one argument, and are stacked as the kernel is."""
        if {place[0] for place in self.places.values()} != {(self.kernel.place or ())[0]}:
            raise self.affine.refusal(
                "its statistics are another argument than the weights, and `migrate` takes one. Trace a function that "
                "takes both in one, as in `make_mox(lambda both, x: apply(*both, x))((model, state), x)`, and migrate "
                "that pair."
            )
        stack = self.kernel.stack
        if any(stack.insert(stack.remove(leaf.value.shape), stack.sizes) != leaf.value.shape for leaf in self.places):
            raise self.affine.refusal("its weights are not stacked like the kernel. Leave it out of the selection.")

    def _place_bias(self, layer: Mox, channel: int, draft: Draft) -> tuple[KeyPath, tuple[int, ...]]:
        """Returns the bias's place, and its shape for one layer. A new bias broadcasts against the layer's result."""
        if self.old_bias:
            return self.places[self.old_bias], self.kernel.stack.remove(self.old_bias.value.shape)
        (result,), storage, path = layer.outputs, Storage.of(layer, draft), (*layer._setting.path, "bias")
        if path in draft.taken:
            raise self.affine.refusal(f"{layer.xpath} has a `bias` that it does not add. Leave it out.")
        mapped = result._mapped if isinstance(result, Var) else ()
        ones = [1 for axis in range(channel + 1, result.value.ndim) if axis not in mapped]
        return storage.place("params", storage.own_path(path)), (self.kernel.matrices.fans[1], *ones)

    @property
    def paths(self) -> list[KeyPath]:
        return [self.kernel.place or (), self.bias]

    def make(self, read: Read, key: Any) -> list[Any]:
        """Returns the folded kernel and bias in their boxes or variables. They are abstract if `key` is None."""
        holder, stack = holder_in(read, self.kernel), self.kernel.stack
        kernel, sharding = paths.contents(holder), named_sharding(holder)
        arrays = [_array_at(read, place) for place in self.places.values()]
        old = read(self.bias) if self.old_bias else None
        # The bias's sharding; a new one is replicated.
        beside = named_sharding(old) or (sharding.update(spec=jax.P()) if sharding else None)

        dtype = jax.dtypes.canonicalize_dtype((kernel if old is None else paths.contents(old)).dtype)

        def layer(kernel: jax.Array, arrays: list[Any]) -> Any:
            gain, shift = self.affine.evaluate(dict(zip(self.places, arrays)).__getitem__)
            bias = jnp.broadcast_to(shift, (math.prod(self.bias_shape),)).reshape(self.bias_shape)
            return self._scaled(kernel, gain), bias.astype(dtype)

        if key is None:
            bias = jax.ShapeDtypeStruct(stack.insert(self.bias_shape, stack.sizes), dtype, sharding=beside)
        else:
            kernel, bias = _computed(kernel, each_layer(layer, stack), (sharding, beside), kernel, arrays)
        if old is not None:
            return [paths.refilled(holder, kernel), paths.refilled(old, bias)]

        # A new bias gets a box like the kernel's, in which only the axes of the stack keep their names.
        def spread(names: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
            return {"bias": stack.insert([None] * len(self.bias_shape), [names[axis] for axis in stack.axes])}

        made = self.kernel.framework.bundle({"bias": bias}, spread, holder)
        return [paths.refilled(holder, kernel), paths.read(made, ("bias",))]

    def _scaled(self, kernel: jax.Array, gain: Any) -> Any:
        """Returns one layer's kernel, with each output channel multiplied by its gain."""
        (free,) = self.kernel.matrices.roles.free
        return (kernel * gain.reshape(-1, *[1] * (kernel.ndim - free - 1))).astype(kernel.dtype)

    def undone(self, read: Read) -> dict[KeyPath, Any]:
        """Returns the changes that make the folded weights fit the unedited model, for `merge`.

        The norm gets neutral weights, and the folded bias goes where the model has a place for one: into the layer's
        own bias, or else into a shift of the norm.
        """
        shifts = [
            symbol for symbol in self.affine.leaves("add", "sub") if symbol not in self.affine.leaves("mul", "div")
        ]
        slot = self.old_bias or next((symbol for symbol in reversed(shifts) if symbol in self.gone), None)
        if slot is None:
            raise EditError(f"Neither {self.kernel} nor its norm has a bias that could take the folded one.")
        holder, bias = holder_in(read, self.kernel), _array_at(read, self.bias)
        neutral = {
            symbol: np.full(symbol.value.shape, symbol not in shifts, symbol.value.dtype) for symbol in self.gone
        }
        arrays = [neutral[symbol] if symbol in neutral else _array_at(read, at) for symbol, at in self.places.items()]

        def layer(kernel: jax.Array, bias: Any, arrays: list[Any]) -> Any:
            given = dict(zip(self.places, arrays))
            # The shift is linear in the slot, so its values for 0 and 1 tell which one gives the folded bias.
            with_slot = (given | {slot: jnp.full_like(given[slot], value)} for value in (0, 1))
            (gain, start), (_, end) = (self.affine.evaluate(each.__getitem__) for each in with_slot)
            solved = (bias.reshape(-1) - start) / (end - start)
            return self._scaled(kernel, 1 / gain), solved.reshape(given[slot].shape).astype(given[slot].dtype)

        kernel, shardings = paths.contents(holder), (named_sharding(holder), named_sharding(bias))
        kernel, neutral[slot] = _computed(kernel, each_layer(layer, self.kernel.stack), shardings, kernel, bias, arrays)
        holders = {**self.gone, **({slot: read(self.bias)} if self.old_bias else {})}
        changes = {self.bias: self.no_bias, self.kernel.place or (): paths.refilled(holder, kernel)}
        return changes | {self.places[s]: paths.refilled(holders[s], jnp.asarray(x)) for s, x in neutral.items()}


def _claim(calls: Sequence[Mox], weights: Sequence[Weight], draft: Draft) -> None:
    """Claims these weights for the methods of these calls, so that any other reader is refused."""
    methods = {module_frame(call).names[0].general for call in calls}
    refusal = "is also used {use}, and `fold_batchnorm` changes or drops it. Leave that norm out of the selection."
    claim(calls[0], weights, Claim(lambda reader: any(is_within(reader, each) for each in methods), refusal), draft)


def _product(affine: Affine, draft: Draft) -> tuple[Use, Mox]:
    """Returns the use of a kernel that a norm follows, and the layer that makes it. Raises if it is no plain one."""
    by_node = draft.once(
        _product, lambda: {u.node: u for us in uses_of(draft.recording.mox, draft).values() for u in us}
    )
    use = by_node.get(affine.product)
    is_plain = use is not None and use.track.is_plain and use.contraction and len(use.contraction.roles.free) == 1
    if not (use and is_plain and (layer := holder_of(use.node, use.track.stored, draft))):
        raise affine.refusal(
            "the product before it has no plain kernel of its own with one axis of outputs. Fold before other edits "
            "of that layer, or leave this norm out of the selection."
        )
    dtypes = use.track.stored.value.dtype, use.node.arguments[use.side].value.dtype
    if unfit := [dtype for dtype in dtypes if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2]:
        raise affine.refusal(f"the kernel before it is {unfit[0]}, which cannot take up a scale. Leave it out.")
    return use, layer


def _channel_of(use: Use) -> int:
    """Returns the axis of a product's result that is its kernel's outputs."""
    numbers = use.node.params["dimension_numbers"]
    if use.node.tag != "dot_general":
        return numbers.out_spec[1]
    return use.node.outputs[0].value.ndim - 1 if use.side else len(numbers[1][0])


def _computed(kernel: jax.Array, fn: Callable[..., Any], shardings: tuple[Any, Any], *args: Any) -> Any:
    """Computes a kernel and a bias with these shardings. What came from the host goes back there."""
    results = through_device(jax.jit(unsharded(fn, args, shardings), out_shardings=shardings), *args)
    return jax.device_get(results) if isinstance(kernel, np.ndarray) else jax.block_until_ready(results)


def _array_at(read: Read, place: KeyPath) -> Any:
    """Returns the array at `place`. Statistics may lie in any kind of pytree, even one that `read` cannot enter."""
    length = next((n for n in range(len(place), 0, -1) if read(place[:n]) is not None), 0)
    if length == len(place):
        return paths.contents(read(place))
    for keys, leaf in jax.tree.leaves_with_path(read(place[:length])):
        if plain_keys(keys) == place[length:]:
            return leaf
    raise EditError(
        f"These weights lack {path_text(place[1:])}, which `fold_batchnorm` needs. Pass all the variables, with the "
        "running statistics."
    )
