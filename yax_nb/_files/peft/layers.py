"""A trace as PEFT would see it: layers with dotted names, each a linear map, a convolution, an embedding or a norm.

A layer that `scan` has stacked is one layer here, and has a name for each of its iterations.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Edit
from yax_nb._edit.weights.contractions import is_adapter, params_of
from yax_nb._edit.weights.storage import Storage, lifts_of, stack_around
from yax_nb._errors import EditError
from yax_nb._frameworks.placement import Stack
from yax_nb._kernels.finding import Candidate, kernels_in
from yax_nb._recipes.lora.adapted import Adapted
from yax_nb._recipes.lora.lora import lora
from yax_nb._trace.folding.spans import module_frame
from yax_nb._trace.forms.matrices import Matrices
from yax_nb._trace.recording import recording_of
from yax_nb._tree.dataflow import consumers, reached
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module, preorder, walk
from yax_nb._tree.primitives import LOOKUPS, PRODUCTS
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, Weight, path_text

_KERNEL_NAMES = ("w", "W", "kernel", "weight", "embedding", "embeddings")  # in a model with no modules
_BIAS_NAMES = ("b", "bias")


class PeftSlot(NamedTuple):
    """How one layer of a stored array becomes a tensor of PyTorch's: its axes are put in `order`, and then merged."""

    weight: Weight
    stack: Stack  # the axes over which `scan` has stacked the weight
    order: Sequence[int]
    shape: tuple[int, ...]  # of the tensor

    def to_peft(self, array: np.ndarray, index: int) -> np.ndarray:
        """Returns the tensor for iteration `index` of a stored array."""
        layers = np.moveaxis(array, self.stack.places(array.ndim)[0], 0) if self.stack.axes else array[None]
        return layers[index].transpose(self.order).reshape(self.shape)

    def from_peft(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the stored array, from a tensor for each iteration."""
        places, own = self.stack.places(self.weight.symbol.value.ndim), _layer_shape(self.weight, self.stack)
        layers = [
            x.reshape([own[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist()) for x in tensors
        ]
        return np.stack(layers, places[0]) if places else layers[0]


def _layer_shape(weight: Weight, stack: Stack) -> list[int]:
    """Returns the shape that a stacked weight has in one iteration."""
    shape = weight.symbol.value.shape
    return [size for axis, size in enumerate(shape) if axis not in stack.places(len(shape))]


@dataclass(eq=False)
class PeftLayer:
    """A module with a kernel or a norm's scale. In a model with no modules: a kernel, with its products as `calls`."""

    path: KeyPath
    calls: list[Expr] = field(default_factory=list)
    steps: list[Expr] = field(default_factory=list)  # the products and lookups that those make
    adapters: list[list[Mox]] = field(default_factory=list)  # for each call, those of its adapters
    kernels: dict[Any, Candidate] = field(default_factory=dict)  # by its first array
    weights: list[Weight] = field(default_factory=list)  # its own, without the adapters
    is_borrowed: bool = False  # whether its kernel is another module's, as a tied head's is

    @property
    def found(self) -> Candidate:
        """Its kernel, or the first of them. A norm has none."""
        return next(iter(self.kernels.values()))

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding."""
        return bool(self.kernels) and any(step.tag in LOOKUPS for step in self.steps) and self.found.kernel.is_table

    @property
    def is_convolution(self) -> bool:
        return any(step.tag == "conv_general_dilated" for step in self.steps)

    @property
    def is_conv1d(self) -> bool:
        """Whether it is GPT-2's linear layer, whose weight PyTorch keeps as (in, out)."""
        return kind_of(self.calls[0]).endswith("Conv1D") and not self.is_convolution

    @cached_property
    def stack(self) -> Stack:
        """The axes over which its weights are stacked, if any."""
        if not self.kernels:
            return stack_around(self.calls[0])
        kernel = self.found.kernel
        # With no modules nothing declares a stack. Inside a scan, a leading batch axis of the kernel is one.
        if plain_model_of(self.calls[0]) and "scan" in lifts_of(self.calls[0]) and kernel.matrices.roles.batch == (0,):
            return Stack((0,), kernel.shape[:1])
        return kernel.stack

    @property
    def matrices(self) -> Matrices:
        """Returns the layout of one iteration's kernel."""
        kernel = self.found.kernel
        return kernel.matrices if kernel.stack == self.stack else kernel.matrices.without(0)

    @cached_property
    def names(self) -> list[str]:
        """Returns its dotted name in each iteration.

        The number follows the scan's outermost module, or the first key.
        """
        parts = list(map(str, self.path))
        if not self.stack.axes:
            return [".".join(parts)]
        around = (*self.calls[0]._ancestry, self.calls[0])
        at = next((len(each._setting.path) for each in around if is_module(each) and "scan" in lifts_of(each)), 1)
        return [".".join([*parts[:at], str(index), *parts[at:]]) for index in range(self.stack.sizes[0])]

    @property
    def form(self) -> Adapted | None:
        """Returns the form of its first adapter."""
        paths = [adapter._setting.path for call in self.adapters for adapter in call]
        forms = (
            each.form for found in self.kernels.values() for each in found.earlier if isinstance(each.form, Adapted)
        )
        return next(
            (form for form in forms if paths and paths[0][-len(form.owner) - 1 :] == (*form.owner, form.name)), None
        )

    def require_plain(self, fix: str) -> None:
        """Raises, with the advice `fix`, unless PyTorch has a layer like it."""
        if fault := self.fault:
            where = f"The layer {path_text(self.path)}" if self.path else "The top layer"
            raise EditError(f"{where}, at {self.calls[0].xpath}, cannot go to or from PEFT: {fault}. {fix}")

    @cached_property
    def fault(self) -> str | None:
        """Says why PyTorch has no layer like it, or is None."""
        if not self.path:
            return "it is the whole model, and PEFT adapts the modules inside one"
        if len(self.stack.axes) > 1 or (self.stack.axes and "scan" not in lifts_of(self.calls[0])):
            return "its weights are stacked by `vmap` or by several scans, and PEFT needs a name for each layer"
        if not self.kernels:
            return None
        if self.is_borrowed:
            return "its kernel is another module's, as a tied head's is"
        if len(self.kernels) > 1:
            return f"several kernels go by the name {self.names[0]}, as they do in a trace of two models"
        kernel = self.found.kernel
        if not self.is_table and any(isinstance(call, Mox) and call.entrypoint != "__call__" for call in self.calls):
            return "the module is used through another method than `__call__`, as an embedding that is the head is"
        if self.matrices.roles.batch:
            kinds = "expert, head or layer outside a scan"
            return f"its kernel {kernel} has the shape {kernel.shape}, with a matrix for each {kinds}"
        unedited = next((each.form.kernel for each in self.found.earlier), kernel)  # DoRA's is scaled by its form
        if not unedited.is_plain or kernel.is_computed:
            return f"the model scales, masks or slices its kernel {kernel} before the product"
        for params in (step.params for step in self.steps if step.tag == "conv_general_dilated"):
            if params["feature_group_count"] > 1 or params["batch_group_count"] > 1:
                return "the convolution is grouped"
            # At stride 1 only its class tells.
            if set(params["lhs_dilation"]) != {1} or "ConvTranspose" in kind_of(self.calls[0]):
                return "the convolution is transposed"
        return None

    def _torch_axes(self) -> tuple[list[int], list[int], tuple[int, ...]]:
        """Returns the kernel's input and output axes in PyTorch's order, and the shape that the inputs have there."""
        _, inputs, outputs = map(list, self.matrices.roles)
        if not self.is_convolution:
            return sorted(inputs), sorted(outputs), self.matrices.fans[:1]
        inputs = [inputs[-1], *inputs[:-1]]  # the channels come before the window
        return inputs, outputs, self.matrices.sizes(inputs)

    def adapter_slots(self) -> dict[str, PeftSlot]:
        """Returns the arrays of its adapter, by what follows the layer's name in their keys."""
        weights = {str(weight.path[-1]): weight for weight in self.adapters[0][0].weights}
        (inputs, outputs, fan_in), fan_out = self._torch_axes(), self.matrices.fans[1]
        rank, ones = self.adapters[0][0].params["rank"], (1,) * (len(fan_in) - 1)
        a, b = ("lora_embedding_A", "lora_embedding_B") if self.is_table else ("lora_A.weight", "lora_B.weight")
        # PEFT's A is (rank, in, *window), and its B is (out, rank, 1, ...). Ours have the rank at the other end.
        slots = {
            a: PeftSlot(weights["a"], self.stack, [len(inputs), *map(sorted(inputs).index, inputs)], (rank, *fan_in)),
            b: PeftSlot(weights["b"], self.stack, [*range(1, len(outputs) + 1), 0], (fan_out, rank, *ones)),
        }
        if "magnitude" in weights:
            shape = (1, fan_out, *ones) if ones else (fan_out,)
            slots["lora_magnitude_vector"] = PeftSlot(weights["magnitude"], self.stack, range(len(outputs)), shape)
        return slots

    def _is_bias(self, weight: Weight) -> bool:
        if self.kernels and plain_model_of(self.calls[0]):
            return weight.symbol not in self.found.symbols
        return weight.path[-1] in _BIAS_NAMES

    def own_slots(self) -> dict[str, PeftSlot]:
        """Returns its own arrays, by PyTorch's names. Empty unless it has just a weight, and perhaps a bias."""
        named = {"bias" if self._is_bias(weight) else "weight": weight for weight in self.weights}
        if self.fault or len(named) < len(self.weights) or any(each.collection != "params" for each in self.weights):
            return {}
        slots = {}
        for name, weight in named.items():
            own = _layer_shape(weight, self.stack)
            slots[name] = PeftSlot(weight, self.stack, range(len(own)), (math.prod(own),))
        if self.kernels:
            (inputs, outputs, fan_in), fan_out = self._torch_axes(), self.matrices.fans[1]
            is_flipped = self.is_conv1d or self.is_table
            order = inputs + outputs if is_flipped else outputs + inputs
            shape = (*fan_in, fan_out) if is_flipped else (fan_out, *fan_in)
            slots["weight"] = PeftSlot(named["weight"], self.stack, order, shape)
        return slots


def layers_of(mox: Mox) -> list[PeftLayer]:
    """Returns the layers of a trace. All calls of one module make one layer."""
    # `kernels_in` needs the draft of an edit. This one is never applied.
    draft, layers = Draft(recording_of(mox), Edit("/*", lora(1))), dict[KeyPath, PeftLayer]()
    # `generate` initialises the model for its cache, without adapters.
    calls = (each for each in draft.modules if is_module(each) and not module_frame(each).top.initializes)
    for call in (call for call in calls if not is_adapter(call)):
        for new in _in_function(call, draft) if plain_model_of(call) else _in_module(call, draft):
            layer = layers.get(new.path)
            # Of a tied table, only the lookups are PyTorch's layer. So they replace its products, or drop them.
            if layer is None or (new.is_table and not layer.is_table):
                layers[new.path] = new
            elif new.is_table == layer.is_table:
                layer.calls += new.calls
                layer.adapters += new.adapters
                layer.kernels |= new.kernels
    return list(layers.values())


def _in_module(call: Mox, draft: Draft) -> Iterator[PeftLayer]:
    """Yields this one call as a layer, if it is one."""
    path = call._setting.path
    # Its own nodes reach down to the modules that it calls, and not into those.
    own = list(preorder(call.children, lambda node: () if is_module(node) else node.children))
    steps = [node for node in own if node.tag in PRODUCTS | LOOKUPS and node._setting.phase == "forward"]
    adapters = [node for node in own if isinstance(node, Mox) and is_module(node) and is_adapter(node)]
    inner = {symbol for node in own if is_module(node) for symbol in params_of(node)}
    weights = [weight for weight in call.weights if weight.symbol not in inner and weight.collection != "rngs"]
    kernels = {each.symbols[0]: each for each in (kernels_in(call, draft) if steps and weights else ())}
    kernels = {symbol: each for symbol, each in kernels.items() if symbol not in inner}
    is_borrowed = any(not Storage.of(call, draft).has_place(each) for each in weights if each.symbol in kernels)
    if kernels or (weights and "Norm" in kind_of(call) and all(each.path[:-1] == path for each in weights)):
        yield PeftLayer(path, [call], steps, [adapters], kernels, weights, is_borrowed)


def _in_function(model: Mox, draft: Draft) -> Iterator[PeftLayer]:
    """Yields a layer for each kernel of a model with no modules. It is named after the dict that holds it."""
    nodes = [node for node in walk(model) if node._setting.phase == "forward"]
    steps, adapters = dict[KeyPath, list[Expr]](), dict[KeyPath, list[Mox]]()
    for node in nodes:
        if node.tag in PRODUCTS | LOOKUPS and node._reading and not node._setting.added:
            steps.setdefault(node._reading.path, []).append(node)
        elif isinstance(node, Mox) and is_adapter(node):
            adapters.setdefault(node._setting.path, []).append(node)
    for found in (each for each in kernels_in(model, draft) if each.kernel.path in steps):
        path, prefix = found.kernel.path, model._setting.path
        homes = [
            (*prefix, *each.form.owner, each.form.name) for each in found.earlier if isinstance(each.form, Adapted)
        ]
        weights = [each for each in model.weights if each.symbol in found.symbols] + _biases(steps[path], found)
        own = [adapters[home] for home in homes if home in adapters] or [[]]
        is_tied = len({step.tag in LOOKUPS for step in steps[path]}) > 1
        # A key may be a whole path: "up.weight" from PyTorch, or "mlp/~/linear" from Haiku.
        parts = tuple(part for key in path for part in re.split("[./]", str(key)) if part != "~")
        name = parts[:-1] if parts[-1] in _KERNEL_NAMES else parts
        yield PeftLayer(name, steps[path], steps[path], own, {path: found}, weights, is_tied)


def _biases(products: Sequence[Expr], found: Candidate) -> list[Weight]:
    """Returns the weights that are added to these products' results, with a number for each output."""

    def sums(node: Expr) -> list[Expr]:  # an adapter's share comes before the bias
        return [each for each in consumers(node) if each.tag == "add" and (node in products or node._setting.added)]

    matrices = found.kernel.matrices
    added = (node for node in reached(products, sums) if node.tag == "add" and node._reading)
    weights = {weight: None for node in added if node._reading for weight in node._reading.weights}
    size = math.prod(matrices.batch) * matrices.fans[1]
    return [weight for weight in weights if weight.size == size and not found.kernel.is_table]
