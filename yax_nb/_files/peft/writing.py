"""Makes PEFT's config and tensors from an edited Mox and its weights.

The format holds adapters, and whole layers such as a trained head. Any other edit or changed weight is refused, since
PEFT would load another model than this one.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from yax_nb._edit.records import Equivalent
from yax_nb._edit.weights.contractions import is_adapter
from yax_nb._edit.weights.storage import readers_in
from yax_nb._errors import EditError
from yax_nb._files import places
from yax_nb._files.peft import config
from yax_nb._files.peft.config import Scaling
from yax_nb._files.peft.layers import PeftLayer, PeftSlot, layers_of
from yax_nb._files.peft.naming import Names, some, translated
from yax_nb._frameworks.pytrees import on_host
from yax_nb._trace.provenance import ORIGINAL
from yax_nb._trace.recording import recording_of
from yax_nb._tree.naming import quote
from yax_nb._tree.nodes import Mox, is_module, walk
from yax_nb._tree.primitives import PRODUCTS
from yax_nb._tree.symbols import KeyPath, Weight, path_text, starts_with_any

PREFIX = "base_model.model."
_OWN_FORMAT = 'Save with `format="yax"`, which takes every edit.'
# `freeze` and `remat` change no value. The adapters of a quantised model are plain ones, as those of PEFT's QLoRA are.
_FITTING = ("lora", "dora", "freeze", "remat", "quantize", "nf4")


def to_peft(
    edited: Mox, arrays: Mapping[KeyPath, Any], spare: Mapping[KeyPath, Any], names: Names
) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, KeyPath]]:
    """Returns the config, the tensors, and the path of each among the call's arguments.

    The tensors are the adapters, and the layers whose `arrays` are not those of the original model. `spare` has the
    weights that such a layer needs beside them.
    """
    _require_only_adapters(edited)
    every = layers_of(edited)
    adapted = _adapted_layers(edited, every)
    theirs = translated([name for layer in every for name in layer.names], names)
    # Decide on the keys: first the adapters', then those of the layers that are saved with their own weights.
    scalings, entries = dict[str, Scaling](), dict[str, tuple[PeftSlot, int]]()  # the latter by the key of a tensor
    for layer, iterations in adapted.items():
        settings, slots = layer.adapters[0][0].params, layer.adapter_slots()
        for index in iterations:
            scalings[name := theirs[layer.names[index]]] = Scaling(settings["rank"], settings["alpha"])
            entries |= {f"{PREFIX}{name}.{ending}": (slot, index) for ending, slot in slots.items()}
    whole, adapters = [], {slot.weight.argument for slot, _ in entries.values()}
    for layer in _changed_layers(edited, every, arrays, adapters, theirs):
        for index, name in enumerate(map(theirs.__getitem__, layer.names)):
            start = f"{PREFIX}{name}.base_layer" if name in scalings else f"{PREFIX}{name}"
            entries |= {f"{start}.{ending}": (slot, index) for ending, slot in layer.own_slots().items()}
            if name not in scalings:
                whole.append(name)
    # Fetch each weight once, though a stacked one gives a tensor for each iteration.
    at_hand = {**spare, **arrays}
    values = {weight: _value(weight, at_hand) for weight in {slot.weight for slot, _ in entries.values()}}
    tensors = {key: slot.to_peft(values[slot.weight], index) for key, (slot, index) in entries.items()}
    is_dora = any(key.endswith("magnitude_vector") for key in entries)
    document = config.write(scalings, any(layer.is_conv1d for layer in adapted), whole, is_dora)
    return document, tensors, {key: slot.weight.argument or () for key, (slot, _) in entries.items()}


def _require_only_adapters(edited: Mox) -> None:
    """Raises if the Mox has an edit that changes its values and that PEFT's format cannot hold."""
    recording = recording_of(edited)
    for plan in (*recording.foreign_plans, *recording.program.plans):
        for action in (*plan.forms, *plan.actions.values()):
            if not isinstance(plan.edit.recipe, Equivalent) and action.label not in _FITTING:
                raise EditError(
                    f"PEFT's format holds LoRA and DoRA alone, and this Mox has a `{action.label}` edit: "
                    f"{plan.edit!r}. Make only the adapters' edits on the original Mox. Or: {_OWN_FORMAT}"
                )


def _adapted_layers(edited: Mox, layers: Sequence[PeftLayer]) -> dict[PeftLayer, Sequence[int]]:
    """Returns the layers that have an adapter, each with the iterations in which that is on."""
    known = {adapter for layer in layers for call in layer.adapters for adapter in call}
    for node in walk(edited):
        if is_module(node) and is_adapter(node) and node._setting.phase == "forward" and node not in known:
            raise EditError(
                f"The adapter {path_text(node._setting.path)} is used outside a plain layer, as a tied table's is in "
                f"the head, so PEFT cannot take it. {_OWN_FORMAT}"
            )
    if not known:
        raise EditError("PEFT's format holds LoRA, and this Mox has none. Pass the result of `sub(..., lora(8), mox)`.")
    if len({adapter.module_ty for adapter in known}) > 1:
        raise EditError(f"PEFT's adapters are all LoRA or all DoRA, and this Mox has both. {_OWN_FORMAT}")
    found: dict[PeftLayer, Sequence[int]] = {}
    for layer in (layer for layer in layers if any(layer.adapters)):
        layer.require_plain(_OWN_FORMAT)
        arguments = {
            frozenset(each.argument for each in adapter.weights) for call in layer.adapters for adapter in call
        }
        iterations = layer.form.iterations if layer.form else None
        if not all(layer.adapters) or len(arguments) != 1 or (iterations and not layer.stack.axes):
            raise EditError(
                f"PEFT gives all calls of a module one adapter, and those of {layer.names[0]} do not have just that. "
                f"Make one `lora` edit of //module_call[@path={quote(path_text(layer.path))}]. Or: {_OWN_FORMAT}"
            )
        found[layer] = iterations or range(len(layer.names))
    return found


def _changed_layers(
    edited: Mox,
    layers: Sequence[PeftLayer],
    arrays: Mapping[KeyPath, Any],
    adapters: Collection[KeyPath | None],
    theirs: Mapping[str, str],
) -> list[PeftLayer]:
    """Returns the layers with a weight that is not known to be the original's. Refuses one that PEFT cannot hold."""
    recording = recording_of(edited)
    stored = {path for plan in recording.program.plans for each in plan.converted for path in each.paths}

    def is_original(path: KeyPath) -> bool:
        source = None if starts_with_any(path, stored) else ORIGINAL  # a quantised kernel is what `migrate` made
        return recording.program.provenance.came_from(path, arrays[path], source)

    changed = {path for path in arrays.keys() - {*adapters, *places.passing(recording)} if not is_original(path)}
    if not changed:
        return []
    found, lost = [], set(changed)
    for layer in layers:
        own = {slot.weight.argument for slot in layer.own_slots().values()}
        if own & changed and (any(layer.adapters) or can_stand_alone(layer, edited, theirs)):
            found.append(layer)
            lost -= own
    if lost:
        raise EditError(
            f"PEFT's format holds adapters and plain layers, and would lose {some(path_text(p[1:]) for p in lost)}. "
            "Those are not the arrays that the original model was traced or migrated with. If they have been trained, "
            'save with `format="yax"`. If not, pass just the adapters, from `split("//*[@added]", edited, weights)`, '
            "and any statistics as the original model has them, in `rest`."
        )
    return found


def is_tied(layer: PeftLayer, mox: Mox) -> bool:
    """Whether a table is also multiplied. `modules_to_save` would give the layer a copy, and so untie it."""
    return layer.is_table and any(each.tag in PRODUCTS for each in readers_in(mox)[layer.found.symbols[0]])


def can_stand_alone(layer: PeftLayer, mox: Mox, theirs: Mapping[str, str]) -> bool:
    """Whether `modules_to_save` can name it. PEFT takes every module whose name ends so."""
    own = {theirs[name] for name in layer.names}
    modules = {
        ".".join(name.split(".")[:length]) for name in theirs.values() for length in range(1, name.count(".") + 2)
    }
    return not is_tied(layer, mox) and not any(name.endswith(tuple(own)) for name in modules - own)


def _value(weight: Weight, arrays: Mapping[KeyPath, Any]) -> np.ndarray:
    """Returns a weight's array on the host. Raises if it is missing or has another shape."""
    if weight.argument is None or weight.argument not in arrays:
        raise EditError(
            f"The weights lack {path_text(weight.path)}. Pass those that the edited Mox takes, or the adapters from "
            '`split("//*[@added]", edited, weights)`, with its other half as `rest`.'
        )
    array, shape = on_host(arrays[weight.argument]), weight.symbol.value.shape
    if array.shape != shape:
        raise EditError(
            f"{path_text(weight.path)} has shape {array.shape}, and the Mox takes {shape}. "
            "Pass the Mox that the weights were trained with."
        )
    return array
