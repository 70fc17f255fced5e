"""LoRA in the format of Hugging Face's PEFT: the contents of `adapter_config.json` and `adapter_model.safetensors`."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from yax_nb._edit.contractions import is_adapter
from yax_nb._edit.substitute import sub
from yax_nb._errors import EditError
from yax_nb._files import peft_config
from yax_nb._files.peft_config import MERGE_THERE, Config, Scaling
from yax_nb._files.peft_layers import Layer, layers_of
from yax_nb._query.xpath import XPath
from yax_nb._recipes.lora import lora
from yax_nb._trace.recording import recording_of
from yax_nb._tree.naming import quote
from yax_nb._tree.nodes import Mox, is_module, walk
from yax_nb._tree.symbols import KeyPath, Weight, path_text

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_OWN_FORMAT = 'Save with `format="yax"`, which takes every edit.'


def to_peft(edited: Mox, arrays: Mapping[KeyPath, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors. `arrays` are all weights or the adapters, by path among the call's arguments."""
    _require_only_lora(edited)
    layers = [layer for layer in layers_of(edited).values() if layer.adapters]
    known = {adapter for layer in layers for adapter in layer.adapters}
    for node in walk(edited):
        if is_module(node) and is_adapter(node) and node._setting.phase == "forward" and node not in known:
            raise EditError(f"{node.xpath} adapts no plain linear layer, so PEFT cannot take it. {_OWN_FORMAT}")
    if not layers:
        raise EditError("PEFT's format holds LoRA, and this Mox has none. Pass the result of `sub(..., lora(8), mox)`.")
    scalings, tensors, used = {}, {}, set()
    for layer in layers:
        layer.require_plain(_OWN_FORMAT)
        scalings[layer.name] = Scaling(layer.adapters[0].params["rank"], layer.adapters[0].params["alpha"])
        for which, weight in _pair(layer).items():
            # safetensors writes an array's memory as it lies.
            tensors[_key(layer.name, which)] = np.ascontiguousarray(layer.to_peft(which, _value(weight, arrays)))
            used.add(weight.argument)
    _require_all_or_none(layers[0], arrays.keys() - used, used)
    return peft_config.write(scalings, fan_in_fan_out=any(layer.is_conv1d for layer in layers)), tensors


def from_peft(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], mox: Mox
) -> tuple[Mox, dict[KeyPath, np.ndarray]]:
    """`mox` with the adapters, and their arrays by path among the call's arguments."""
    recording_of(mox)
    settings, names, layers = Config(config), _adapted_names(tensors), layers_of(mox)
    _require_known(names, layers)
    _require_targeted(names, layers, settings)
    groups: dict[Scaling, list[Layer]] = defaultdict(list)
    for layer in (layer for layer in layers.values() if layer.name in names):
        layer.require_plain(MERGE_THERE)
        scaling = settings.scaling(layer.name)
        for which, shape in layer.peft_shapes(scaling.rank).items():
            _require_fit(_key(layer.name, which), tensors, shape)
        groups[scaling].append(layer)
    for scaling, group in groups.items():
        paths = tuple(path_text(layer.path) for layer in group)
        mox = sub(XPath("//module_call[@path=$paths][not(@helper)]", paths=paths), lora(*scaling), mox)
    arrays = {}
    for layer in (layer for layer in layers_of(mox).values() if layer.name in names):
        for which, weight in _pair(layer).items():
            assert weight.argument is not None
            key = _key(layer.name, which)
            arrays[weight.argument] = _cast(key, layer.from_peft(which, np.asarray(tensors[key])), weight)
    return mox, arrays


def _key(name: str, which: str) -> str:
    return f"base_model.model.{name}.lora_{which.upper()}.weight"


def _some(items: Iterable[str]) -> str:
    ordered = sorted(items)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if ordered[4:] else "")


def _pair(layer: Layer) -> dict[str, Weight]:
    """`a` and `b` of the layer's one adapter."""
    arguments = {frozenset(weight.argument for weight in adapter.weights) for adapter in layer.adapters}
    if len(layer.adapters) != len(layer.products) or len(arguments) != 1:
        raise EditError(
            f"PEFT gives all calls of a module one adapter, and those of {layer.name} do not have just that. "
            f"Make one `lora` edit of //module_call[@path={quote(path_text(layer.path))}]. Or: {_OWN_FORMAT}"
        )
    return {str(weight.path[-1]): weight for weight in layer.adapters[0].weights}


def _require_only_lora(edited: Mox) -> None:
    recording = recording_of(edited)
    for plan in (*recording.foreign_plans, *recording.program.plans):
        for action in plan.actions.values():
            if action.label != lora.__name__ or action.iterations is not None:
                what = f"a `{action.label}` edit" if action.iterations is None else "`lora` with `iterations`"
                raise EditError(
                    f"PEFT's format holds plain LoRA alone, and this Mox has {what}: {plan.edit!r}. "
                    f"Make only the `lora` edits on the original Mox. Or: {_OWN_FORMAT}"
                )


def _value(weight: Weight, arrays: Mapping[KeyPath, Any]) -> np.ndarray:
    if weight.argument is None or weight.argument not in arrays:
        raise EditError(
            f"The weights lack {path_text(weight.path)}. Pass those that the edited Mox takes, or the adapters from "
            '`split("//LoRA", edited, weights)`.'
        )
    array, shape = np.asarray(arrays[weight.argument]), weight.symbol.value.shape
    if array.shape != shape:
        raise EditError(
            f"{path_text(weight.path)} has shape {array.shape}, and the Mox takes {shape}. "
            "Pass the Mox that the weights were trained with."
        )
    return array


def _require_all_or_none(layer: Layer, others: set[KeyPath], adapters: Collection[KeyPath | None]) -> None:
    """Weights that were picked beside the adapters, such as a head, were meant to be saved."""
    model = next(node for node in layer.calls[0]._ancestry if is_module(node))
    base = {weight.argument for weight in model.weights if weight.collection == "params"} - {None, *adapters}
    if others and base - others:
        raise EditError(
            f"PEFT's format would hold only the adapters, and lose {_some(path_text(path[1:]) for path in others)}. "
            f'Pass just the adapters, from `split("//LoRA", edited, weights)`. Or: {_OWN_FORMAT}'
        )


def _adapted_names(keys: Collection[str]) -> set[str]:
    if others := [key for key in keys if not _KEY.fullmatch(key)]:
        is_copy = all(key.endswith((".base_layer.weight", ".base_layer.bias")) for key in others)
        fix = "If those were not trained, save with `save_embedding_layers=False`." if is_copy else MERGE_THERE
        raise EditError(
            f"adapter_model.safetensors has {_some(others)}, and only `base_model.model.<module>.lora_A.weight` and "
            f"`lora_B.weight` load here: no embeddings, biases or whole modules. {fix}"
        )
    if not keys:
        raise EditError("adapter_model.safetensors has no tensors. Save the adapter again.")
    return {_KEY.sub(r"\1", key) for key in keys}


def _require_known(names: set[str], layers: Mapping[str, Layer]) -> None:
    if not (unknown := names - layers.keys()):
        return
    name = min(unknown)
    if prefixed := next((own for own in layers if own.endswith(f".{name}") or name.endswith(f".{own}")), None):
        hint = f"It has {prefixed}: the adapter may be for a class with another prefix, such as one with a head. "
    else:
        hint = "".join(f"The nearest is {own}. " for own in difflib.get_close_matches(name[:200], layers, n=1))
    raise EditError(
        f"The adapter is for {_some(unknown)}, and this trace calls no layer with a kernel by that name. {hint}"
        "Trace the class that the adapter was trained on, in a call that runs these layers."
    )


def _require_targeted(names: set[str], layers: Mapping[str, Layer], settings: Config) -> None:
    """PEFT goes by the config: it drops other tensors, and leaves an adapter without tensors as initialised."""
    targeted = set(filter(settings.targets, layers))
    if dropped := names - targeted:
        raise EditError(
            f"adapter_model.safetensors has adapters for {_some(dropped)}, which `target_modules` and the other "
            "fields of adapter_config.json leave out. Use the config that was saved with it, or name them there."
        )
    if blank := targeted - names:
        raise EditError(
            f"`target_modules` in adapter_config.json takes in {_some(blank)}, for which adapter_model.safetensors "
            "has nothing. Use the config that was saved with it, or list those in `exclude_modules`."
        )


def _require_fit(key: str, tensors: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> None:
    if key not in tensors:
        raise EditError(f"adapter_model.safetensors lacks {key}. Save the adapter again.")
    tensor = tensors[key]
    if tensor.shape != shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise EditError(
            f"{key} is {tensor.dtype}{list(tensor.shape)}, and this model and the rank in adapter_config.json need "
            f"floats of shape {list(shape)}. Trace the model that the adapter was trained on."
        )


def _cast(key: str, tensor: np.ndarray, weight: Weight) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = tensor.astype(weight.symbol.value.dtype, order="C")
    if (np.isfinite(tensor) & ~np.isfinite(array)).any():
        raise EditError(f"{key} has values too large for its kernel's {array.dtype}. Trace with float32 weights.")
    return array
