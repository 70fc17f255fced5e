"""LoRA in the format of Hugging Face's PEFT: the contents of `adapter_config.json` and `adapter_model.safetensors`."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from yax_nb._edit.contractions import is_adapter
from yax_nb._edit.records import Equivalent
from yax_nb._edit.substitute import sub
from yax_nb._errors import EditError
from yax_nb._files import peft_config, places
from yax_nb._files.peft_config import MERGE_THERE, Config, Scaling
from yax_nb._files.peft_layers import Layer, layers_of
from yax_nb._frameworks.pytrees import on_host
from yax_nb._query.xpath import XPath
from yax_nb._recipes.lora.lora import lora
from yax_nb._trace.provenance import ORIGINAL
from yax_nb._trace.recording import recording_of
from yax_nb._tree.naming import quote
from yax_nb._tree.nodes import Mox, is_module, walk
from yax_nb._tree.symbols import KeyPath, Weight, path_text

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_OWN_KEY = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)?\.(weight|bias)")
_OWN_FORMAT = 'Save with `format="yax"`, which takes every edit.'


def to_peft(
    edited: Mox, arrays: Mapping[KeyPath, Any], spare: Mapping[KeyPath, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, KeyPath]]:
    """The config, the tensors, and the path of each among the call's arguments.

    The tensors are the adapters, and the layers whose `arrays` are not those of the original model. `spare` has the
    weights that such a layer needs beside them.
    """
    _require_only_lora(edited)
    every = list(layers_of(edited).values())
    layers = [layer for layer in every if layer.adapters]
    known = {adapter for layer in layers for adapter in layer.adapters}
    for node in walk(edited):
        if is_module(node) and is_adapter(node) and node._setting.phase == "forward" and node not in known:
            raise EditError(f"{node.xpath} adapts no plain linear layer, so PEFT cannot take it. {_OWN_FORMAT}")
    if not layers:
        raise EditError("PEFT's format holds LoRA, and this Mox has none. Pass the result of `sub(..., lora(8), mox)`.")
    scalings = {}
    entries: dict[str, tuple[Layer, str, Weight]] = {}  # by the key of a tensor
    for layer in layers:
        layer.require_plain(_OWN_FORMAT)
        scalings[layer.name] = Scaling(layer.adapters[0].params["rank"], layer.adapters[0].params["alpha"])
        entries |= {_key(layer.name, which): (layer, which, weight) for which, weight in _pair(layer).items()}
    changed = _changed_layers(edited, every, arrays, {weight.argument for _, _, weight in entries.values()})
    for layer in changed:
        start = f"base_model.model.{layer.name}{'.base_layer' * bool(layer.adapters)}"
        entries |= {f"{start}.{which}": (layer, which, weight) for which, weight in layer.own_weights.items()}
    at_hand = {**spare, **arrays}
    tensors = {key: layer.to_peft(which, _value(weight, at_hand)) for key, (layer, which, weight) in entries.items()}
    whole = [layer.name for layer in changed if not layer.adapters]
    config = peft_config.write(scalings, any(layer.is_conv1d for layer in layers), whole)
    return config, tensors, {key: weight.argument or () for key, (_, _, weight) in entries.items()}


def _changed_layers(
    edited: Mox, layers: Sequence[Layer], arrays: Mapping[KeyPath, Any], adapters: Collection[KeyPath | None]
) -> list[Layer]:
    """The layers with a weight that is not known to be the original's. Refuses a weight that PEFT cannot hold."""
    recording = recording_of(edited)
    lasting = arrays.keys() - {*adapters, *places.passing(recording)}
    changed = {path for path in lasting if not recording.program.provenance.came_from(path, arrays[path], ORIGINAL)}
    own = [(layer, {weight.argument for weight in layer.own_weights.values()}) for layer in layers] if changed else []
    found = [layer for layer, paths in own if paths & changed]
    lost = changed.difference(*(paths for _, paths in own))
    names = {".".join(map(str, node._setting.path)) for node in walk(edited) if is_module(node)} if found else set()
    for layer in (layer for layer in found if not layer.adapters):
        if any(name.endswith(layer.name) for name in names - {layer.name}):  # PEFT would take those for it too
            lost |= changed & {weight.argument for weight in layer.own_weights.values()}
    if lost:
        raise EditError(
            f"PEFT's format holds adapters and plain layers, and would lose {_some(path_text(p[1:]) for p in lost)}. "
            "Those are not the arrays that the original model was traced or migrated with. If they have been trained, "
            'save with `format="yax"`. If not, pass just the adapters, from `split("//LoRA", edited, weights)`, and '
            "any statistics as the original model has them, in `rest`."
        )
    return found


def from_peft(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], mox: Mox
) -> tuple[Mox, dict[KeyPath, np.ndarray]]:
    """`mox` with the adapters, and their arrays by path among the call's arguments."""
    settings, layers = Config(config), layers_of(mox)
    whole = _whole_layers(tensors, layers, settings)
    names = _adapted_names([key for key in tensors if key not in whole])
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
    for key, (layer, which) in whole.items():
        weight = layer.own_weights[which]
        _require_fit(key, tensors, layer.to_peft(which, np.broadcast_to(0, weight.symbol.value.shape)).shape)
        arrays[weight.argument or ()] = _cast(key, layer.from_peft(which, np.asarray(tensors[key])), weight)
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
        for action in () if isinstance(plan.edit.recipe, Equivalent) else (*plan.forms, *plan.actions.values()):
            if action.label in ("freeze", "remat"):  # they change no value and move no weight
                continue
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
            '`split("//LoRA", edited, weights)`, with its other half as `rest`.'
        )
    array, shape = on_host(arrays[weight.argument]), weight.symbol.value.shape
    if array.shape != shape:
        raise EditError(
            f"{path_text(weight.path)} has shape {array.shape}, and the Mox takes {shape}. "
            "Pass the Mox that the weights were trained with."
        )
    return array


def _whole_layers(keys: Iterable[str], layers: Mapping[str, Layer], settings: Config) -> dict[str, tuple[Layer, str]]:
    """The keys that name a layer's own kernel or bias, as those of a trained head do, each with what it names."""
    found = {}
    for key in keys:
        name, which = match.groups() if (match := _OWN_KEY.fullmatch(key)) else ("", "")
        if name in layers and which in layers[name].own_weights:
            found[key] = layers[name], which
    named = {layer.name for layer, _ in found.values()}
    if blank := [name for name in layers if settings.saves_whole(name) and name not in named]:
        raise EditError(
            f"`modules_to_save` in adapter_config.json takes in {_some(blank)}, for which adapter_model.safetensors "
            f"has nothing that loads here. Use the config that was saved with it. Or: {MERGE_THERE}"
        )
    return found


def _adapted_names(keys: Collection[str]) -> set[str]:
    if others := [key for key in keys if not _KEY.fullmatch(key)]:
        is_copy = all(key.endswith((".base_layer.weight", ".base_layer.bias")) for key in others)
        fix = "If those were not trained, save with `save_embedding_layers=False`." if is_copy else MERGE_THERE
        raise EditError(
            f"adapter_model.safetensors has {_some(others)}, and only adapters and the plain layers of this trace "
            f"load here: no embeddings, norms or tied heads. {fix}"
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
        raise EditError(f"{key} has values too large for {array.dtype}. Trace with float32 weights.")
    return array
