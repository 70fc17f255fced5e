"""A trace as PEFT would see it: layers with dotted names, each a linear map or a convolution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from yax_nb._edit.contractions import Contraction, contractions, is_adapter, params_of
from yax_nb._edit.storage import root_of
from yax_nb._errors import EditError
from yax_nb._trace.folding.places import module_frame
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module, preorder, walk
from yax_nb._tree.symbols import KeyPath, Weight


@dataclass(frozen=True)
class Layer:
    """A module that multiplies by a kernel, or the modules that go by one name."""

    name: str
    calls: list[Mox]
    products: list[Contraction]  # that its own code makes
    adapters: list[Mox]  # the calls of those on its products

    @property
    def path(self) -> KeyPath:
        return self.calls[0]._setting.path

    @property
    def is_conv1d(self) -> bool:
        """Whether it is GPT-2's linear layer, whose weight PyTorch keeps as (in, out)."""
        return kind_of(self.calls[0]).endswith("Conv1D") and self.products[0].node.tag == "dot_general"

    def require_plain(self, fix: str) -> None:
        if fault := self._fault():
            raise EditError(f"An adapter on {self.calls[0].xpath} cannot go to or from PEFT: {fault}. {fix}")

    def _fault(self) -> str | None:
        first, kernels = self.products[0], {each.origin.stored for each in self.products}
        weights = [weight for call in self.calls for weight in call.weights if weight.symbol in kernels]
        if not self.path:
            return "it is the whole model, and PEFT adapts the modules inside one"
        if len(kernels) > 1 or len({call._setting.path for call in self.calls}) > 1:
            return f"several kernels go by the name {self.name}, as they do in a trace of two models"
        if any(call.entrypoint != "__call__" for call in self.calls):
            return "the module is used through another method than `__call__`, as an embedding that is also the head is"
        prefix = module_frame(self.calls[0]).model.prefix  # a module that is applied to weights that it is handed
        if not any(w.path[:-1] == self.path and (not prefix or root_of(w, prefix)) for w in weights):
            return "its kernel is another module's, as a tied head's is"
        roles, axes, shape = first.roles, first.origin.axes, first.origin.stored.value.shape
        if axes is not None and (roles.batch or len(axes) != len(shape)):
            return f"its kernel {shape} is a stack, as under `scan` or `vmap`, and PEFT needs a name for each layer"
        if axes is None or len(roles.free) != 1 or (first.node.tag == "dot_general" and len(roles.contracted) != 1):
            return f"its kernel {shape} has several axes for inputs or outputs, whose order in PyTorch is not known"
        return None if first.node.tag == "dot_general" else _convolution_fault(self.calls[0], first.node.params)

    def _order(self, which: str) -> list[int]:
        """Returns the axes of the stored "weight", or of "a", in PyTorch's order.

        For "a" that is the rank, the input channels, and then a convolution's window.
        """
        roles, axes = self.products[0].roles, self.products[0].origin.axes
        assert axes is not None
        inputs, outputs = [axes[axis] for axis in roles.contracted], [axes[axis] for axis in roles.free]
        if which == "a":
            return [len(inputs), *map(sorted(inputs).index, inputs)]
        return inputs + outputs if self.is_conv1d else outputs + inputs

    def peft_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        node, side, _ = product = self.products[0]
        shape = node.arguments[side].value.shape
        inputs = [shape[axis] for axis in product.roles.contracted]
        return {"a": (rank, *inputs), "b": (shape[product.roles.free[0]], rank, *[1] * (len(inputs) - 1))}

    @property
    def own_weights(self) -> dict[str, Weight]:
        """Its kernel and bias, by PyTorch's names. Empty unless it is a plain layer that has no other weights."""
        adapters = {weight.symbol for adapter in self.adapters for weight in adapter.weights}
        own = [w for w in self.calls[0].weights if w.symbol not in adapters and w.collection != "rngs"]
        named = {"weight" if w.symbol is self.products[0].origin.stored else str(w.path[-1]): w for w in own}
        is_plain = not self._fault() and len(named) == len(own) and named.keys() <= {"weight", "bias"}
        return named if is_plain else {}

    def to_peft(self, which: str, array: np.ndarray) -> np.ndarray:
        """`which` is "a" or "b" of the adapter, or a name in `own_weights`."""
        if which == "bias":
            return array.reshape(-1)
        if which in ("a", "weight"):
            return array.transpose(self._order(which))
        return array.T.reshape(self.peft_shapes(len(array))["b"])

    def from_peft(self, which: str, tensor: np.ndarray) -> np.ndarray:
        if which == "bias":
            return tensor.reshape(self.own_weights[which].symbol.value.shape)
        if which in ("a", "weight"):
            return np.transpose(tensor, np.argsort(self._order(which)).tolist())
        return tensor.reshape(tensor.shape[:2]).T


def _convolution_fault(call: Mox, params: Mapping[str, Any]) -> str | None:
    if params["feature_group_count"] > 1 or params["batch_group_count"] > 1:
        return "the convolution is grouped"
    # At stride 1 only its class tells.
    is_transposed = set(params["lhs_dilation"]) != {1} or "ConvTranspose" in kind_of(call)
    return "the convolution is transposed" if is_transposed else None


def _is_layer(node: Expr) -> bool:
    return is_module(node) and not is_adapter(node)


def layers_of(mox: Mox) -> dict[str, Layer]:
    """By PyTorch's name for each, which is its path with dots."""
    layers: dict[str, Layer] = {}
    for call in walk(mox):
        # `generate` initialises the model for its cache, without adapters.
        if not _is_layer(call) or call._setting.phase != "forward" or module_frame(call).top.initializes:
            continue
        assert isinstance(call, Mox)
        name, own = ".".join(map(str, call._setting.path)), _own_nodes(call)
        layer = layers.setdefault(name, Layer(name, calls=[], products=[], adapters=[]))
        layer.calls.append(call)
        layer.adapters.extend(node for node in own if isinstance(node, Mox) and is_module(node))
        layer.products.extend(contractions(own, params_of(call)))
    return {name: layer for name, layer in layers.items() if layer.products}


def _own_nodes(call: Expr) -> list[Expr]:
    """Those that the module's own code made, with the calls of its adapters."""
    below = preorder(call.children, lambda node: () if is_module(node) else node.children)
    return [node for node in below if not _is_layer(node)]
