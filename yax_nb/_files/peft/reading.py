"""Makes an edited Mox and its arrays from PEFT's config and tensors.

The tensors say which layers have an adapter, and the config must agree. Every tensor must find its place, since one
that was dropped would give another model than PEFT's. Below, `named` has PyTorch's name for each iteration of a layer,
by the layer's path.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from yax_nb._edit.substitute import sub
from yax_nb._errors import EditError
from yax_nb._files.peft.config import MERGE_THERE, Config, Scaling
from yax_nb._files.peft.layers import PeftLayer, PeftSlot, layers_of
from yax_nb._files.peft.naming import Names, by_suffix, some, translated, unknown_layers
from yax_nb._files.peft.writing import PREFIX, is_tied
from yax_nb._query.xpath import XPath
from yax_nb._recipes.lora.lora import dora, lora
from yax_nb._tree.nodes import Mox
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, path_text

_ADAPTER = r"lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector"
# Its groups are the layer's name, and either the part of an adapter or the layer's own "weight" or "bias".
_KEY = re.compile(rf"{re.escape(PREFIX)}(.+?)\.(?:({_ADAPTER})(?:\.weight)?|(?:base_layer\.)?(weight|bias))")


class _File:
    """The keys of the tensors, by the name of their layer and what follows that."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors
        self.adapters: dict[str, dict[str, str]] = defaultdict(dict)
        self.whole: dict[str, dict[str, str]] = defaultdict(dict)  # the layers that are saved with their own weights
        matches = {key: _KEY.fullmatch(key) for key in tensors}
        if others := [key for key, match in matches.items() if not match]:
            raise _unreadable(others)
        for match in filter(None, matches.values()):
            name, adapter, own = match.groups()
            (self.adapters if adapter else self.whole)[name][adapter or own] = match[0]
        if not self.adapters:
            raise EditError("adapter_model.safetensors has no adapter. Save it again.")

    def read(self, slot: PeftSlot, keys: Sequence[str | None]) -> np.ndarray:
        """Returns a stored array from a key for each iteration. One with no key gets zeros."""
        dtype, layers = slot.weight.symbol.value.dtype, []
        for key in keys:
            tensor = np.zeros(slot.shape, dtype) if key is None else np.asarray(self.tensors[key])
            if tensor.shape != slot.shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise EditError(
                    f"{key} is {tensor.dtype}{list(tensor.shape)}, and this model and the rank in adapter_config.json "
                    f"need floats of shape {list(slot.shape)}. Trace the model that the adapter was trained on."
                )
            with np.errstate(over="ignore"):
                layers.append(tensor.astype(dtype))
            if (np.isfinite(tensor) & ~np.isfinite(layers[-1])).any():
                raise EditError(f"{key} has values too large for {dtype}. Trace with float32 weights.")
        return np.ascontiguousarray(slot.from_peft(layers))


def _unreadable(keys: Collection[str]) -> EditError:
    """Returns the error for tensors that have no place in this trace."""
    is_copy = all(".base_layer." in key for key in keys)
    fix = "If those were not trained, save with `save_embedding_layers=False`." if is_copy else MERGE_THERE
    return EditError(
        f"adapter_model.safetensors has {some(keys)}. Beside adapters, only the weight and bias of a linear layer, a "
        f"convolution, an embedding or a norm of this trace load here, and none of a tied head. {fix}"
    )


def from_peft(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], mox: Mox, names: Names
) -> tuple[Mox, dict[KeyPath, np.ndarray]]:
    """Returns `mox` with the adapters, and their arrays by path among the call's arguments."""
    settings, file, layers = Config(config), _File(tensors), layers_of(mox)
    # Pair our layers with the file's.
    ours = dict.fromkeys(name for layer in layers for name in layer.names)
    theirs = by_suffix(ours, {*file.adapters, *file.whole}) if names is None else translated(ours, names)
    named = {layer.path: [theirs[name] for name in layer.names] for layer in layers}
    with_kernels = {name for layer in layers if layer.kernels for name in named[layer.path]}
    if unknown := file.adapters.keys() - with_kernels:
        raise unknown_layers(unknown, with_kernels)
    _require_targeted(file.adapters.keys(), with_kernels, settings)
    # Make the edits, and then read the tensors into the layouts that the edited Mox has.
    edited = _with_adapters(mox, layers, named, file, settings)
    arrays = _whole_layers(mox, layers, named, file, settings)
    for layer in (layer for layer in layers_of(edited) if any(layer.adapters)):
        slots, own = layer.adapter_slots(), [file.adapters.get(name) for name in named[layer.path]]
        for name, keys in zip(named[layer.path], own):
            if keys and keys.keys() != slots.keys():
                ending = min(keys.keys() ^ slots.keys())
                raise EditError(
                    f"adapter_model.safetensors {'has' if ending in keys else 'lacks'} {PREFIX}{name}.{ending}, which "
                    f"does not go with this kind of layer and `use_dora` {settings.is_dora}. Save the adapter again."
                )
        for ending, slot in slots.items():
            arrays[slot.weight.argument or ()] = file.read(slot, [keys[ending] if keys else None for keys in own])
    return edited, arrays


def _with_adapters(
    mox: Mox, layers: Sequence[PeftLayer], named: Mapping[KeyPath, list[str]], file: _File, settings: Config
) -> Mox:
    """Makes one edit for the layers that have the same rank, alpha, method and iterations."""
    groups: dict[tuple[Scaling, str | None, tuple[int, ...] | None], list[str]] = defaultdict(list)
    for layer in layers:
        if not (on := {index: name for index, name in enumerate(named[layer.path]) if name in file.adapters}):
            continue
        layer.require_plain(MERGE_THERE)
        scaling, *others = {settings.scaling(name) for name in on.values()}
        is_partial, call = len(on) < len(layer.names), layer.calls[0]
        if others or (is_partial and plain_model_of(call)):
            raise EditError(
                f"The adapters of {some(on.values())} differ in rank or alpha, or are on some layers only. Here a scan "
                f"stores those layers as one array. Unroll the model. Or: {MERGE_THERE}"
            )
        method = call.entrypoint if isinstance(call, Mox) else None
        path = layer.path if method else layer.found.kernel.path
        groups[scaling, method, tuple(on) if is_partial else None].append(path_text(path))
    for (scaling, method, iterations), paths in groups.items():
        # A model with no modules has its layers selected by their kernels.
        query = XPath("//*[@weight=$paths]", paths=paths)
        if method:
            text = "//module_call[@path=$paths][@entrypoint=$method][not(@helper)]"
            query = XPath(text, paths=tuple(paths), method=method)
        mox = sub(query, (dora if settings.is_dora else lora)(*scaling), mox, iterations=iterations)
    return mox


def _whole_layers(
    mox: Mox, layers: Sequence[PeftLayer], named: Mapping[KeyPath, list[str]], file: _File, settings: Config
) -> dict[KeyPath, np.ndarray]:
    """Returns the arrays of the layers that are saved with their own weights, as a trained head is."""
    arrays, left = {}, {key for keys in file.whole.values() for key in keys.values()}
    for layer in layers:
        own = named[layer.path]
        if blank := [name for name in own if settings.saves_whole(name) and name not in file.whole]:
            raise EditError(
                f"`modules_to_save` in adapter_config.json takes in {some(blank)}, for which adapter_model.safetensors "
                f"has nothing. Use the config that was saved with it. Or: {MERGE_THERE}"
            )
        if file.whole.keys().isdisjoint(own) or (is_tied(layer, mox) and file.adapters.keys().isdisjoint(own)):
            continue
        for ending, slot in layer.own_slots().items():
            keys = [file.whole.get(name, {}).get(ending) for name in own]
            if all(keys):  # a stack is replaced whole or not at all
                arrays[slot.weight.argument or ()] = file.read(slot, keys)
                left -= set(keys)
    if left:
        raise _unreadable(left)
    return arrays


def _require_targeted(names: Collection[str], layers: Collection[str], settings: Config) -> None:
    """Raises unless the config targets just those of `layers` that have tensors, which are `names`.

    PEFT goes by the config: it drops other tensors, and leaves an adapter without tensors as initialised.
    """
    targeted = set(filter(settings.targets, layers))
    if dropped := set(names) - targeted:
        raise EditError(
            f"adapter_model.safetensors has adapters for {some(dropped)}, which `target_modules` and the other "
            "fields of adapter_config.json leave out. Use the config that was saved with it, or name them there."
        )
    if blank := targeted.difference(names):
        raise EditError(
            f"`target_modules` in adapter_config.json takes in {some(blank)}, for which adapter_model.safetensors "
            "has nothing. Use the config that was saved with it, or list those in `exclude_modules`."
        )
