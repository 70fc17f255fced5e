"""`merge`: folds adapters into their kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from yax_nb._edit.plan import Mergeable, Substitution
from yax_nb._edit.storage import stored_operands
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.attached import detach
from yax_nb._trace.folding.places import hits_around, place_of
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox, has_backward_pass, walk
from yax_nb._tree.symbols import KeyPath, path_text, starts_with
from yax_nb._weights.locating import plans_since, prefix_of, shapes_in
from yax_nb._weights.migration import carry_edits


def merge(edited: Mox, weights: PyTree, *, since: Mox | None = None) -> Any:
    """Folds LoRA into the kernels, and returns weights for the original model, or for the Mox `since`.

    >>> tuned = yax.sub("//Dense", yax.lora(2), mox)
    >>> merged = yax.merge(tuned, yax.migrate(tuned, variables))
    >>> model.apply(merged, x).shape
    (3, 2)
    """
    recording = recording_of(edited)
    adapted = _adapters(plans_since(edited, since))
    _require_sole_use(edited, adapted)
    prefix = prefix_of(weights, recording.signature, recording, [action.place for action in adapted])
    for path in shapes_in(weights).keys() - {path[len(prefix) :] for path in recording.signature.paths}:
        if path[-2:-1] in {action.place[-1:] for action in adapted}:
            raise EditError(
                f"These weights have {path_text(path)}, an adapter that this Mox does not, and the result would "
                "ignore it. Merge with the Mox that the weights were trained with."
            )
    changes: dict[KeyPath, Any] = {}
    for action, iterations in adapted.items():
        if not starts_with(action.place, prefix):
            continue
        place, kernel = action.place[len(prefix) :], action.kernel[len(prefix) :]
        holder, pair = paths.read(weights, kernel), jax.tree.leaves(paths.read(weights, place))
        if len(pair) != 2 or holder is None:
            raise EditError(
                f"These weights lack {path_text(place if holder is not None else kernel)}. Pass all that the "
                "edited Mox takes: what `migrate` returned, or `join(adapters, rest)`."
            )
        (old,) = jax.tree.leaves(holder)
        new = action.merged(old, pair, iterations)
        changes[kernel] = jax.tree.unflatten(jax.tree.structure(holder), [new])
        changes[place] = DROP
    merged = paths.rewrite(weights, changes)
    if framework := framework_of(merged):
        merged = detach(merged, framework, recording)
        if since is not None:
            merged = carry_edits(merged, prefix, recording_of(since), {})
    return merged


def _adapters(plans: Sequence[Substitution]) -> dict[Mergeable, tuple[int, ...] | None]:
    """Each with the scan iterations in which it is on, if not all."""
    found = {}
    for plan in plans:
        for action in plan.actions.values():
            inner = action.ungated
            if not isinstance(inner, Mergeable):
                raise EditError(
                    f"`merge` gives weights for the original model, but this Mox also has a `{action.label}` edit, "
                    "which weights cannot express. Make the other edits first and `lora` last, and pass the Mox "
                    "before `lora` as `since=`: the result is then for that Mox."
                )
            found[inner] = action.iterations
    if not found:
        raise EditError("This Mox has no adapter to merge. Pass the result of `sub(..., lora(rank), mox)`.")
    return found


def _require_sole_use(edited: Mox, adapted: Mapping[Mergeable, Any]) -> None:
    kernels = {}
    for weight in edited._held():
        assert weight.argument is not None
        kernels[weight.argument] = kernels[weight.argument[:-1]] = weight.symbol
    actions: dict[Any, list[Mergeable]] = {}
    for action in adapted:
        actions.setdefault(kernels[action.kernel], []).append(action)
    nodes = list(walk(edited))
    is_step = has_backward_pass(edited)
    for node in nodes:
        frames = place_of(node).context.frames
        if is_step and not any(frame.kind == "module" for frame in frames):
            continue  # an optimiser's update
        for users in filter(None, map(actions.get, stored_operands(node))):
            hits = [hit.action.ungated for hit in hits_around(node)]
            stack, iterations = users[0].stack, adapted[users[0]]
            if iterations is not None and stack.sizes != (node._setting.repeat,):
                raise EditError(
                    f"The adapter of {path_text(users[0].kernel[1:])} is on in some iterations only, and `merge` "
                    "can express that only for a single scan with a kernel for each layer."
                )
            is_product = node.tag in ("dot_general", "conv_general_dilated") or node._setting.phase == "backward"
            if len(users) > 1 or users[0] not in hits or not is_product:
                raise EditError(
                    f"The kernel {path_text(users[0].kernel[1:])} is also used without this adapter, at "
                    f"{node.xpath}, and merging would change that use too. Keep running the edited Mox."
                )
