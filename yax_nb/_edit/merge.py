"""`merge`: folds adapters into their kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit import trees
from yax_nb._edit.adapters import Layout
from yax_nb._edit.gates import Gated
from yax_nb._edit.lora import NAME, Adapted
from yax_nb._edit.placement import named_sharding
from yax_nb._edit.storage import stored_operands
from yax_nb._edit.weights import edits_since, locate, shapes_in
from yax_nb._errors import EditError
from yax_nb._trace.actions import Edit
from yax_nb._trace.pytrees import is_stateful
from yax_nb._tree.nodes import Mox, program_of, walk
from yax_nb._tree.symbols import KeyPath, path_text


def merge(edited: Mox, weights: Any, *, since: Mox | None = None) -> Any:
    """Folds LoRA into the kernels, and returns weights for the original model, or for the Mox `since`."""
    recording = program_of(edited)
    adapted = _adapters(edits_since(edited, since))
    _require_sole_use(edited, adapted)
    prefix = locate(weights, recording.signature, recording, [action.place for action in adapted])
    for path in shapes_in(weights).keys() - {path[len(prefix) :] for path in recording.signature.paths}:
        if path[-2:-1] == (NAME,):
            raise EditError(
                f"These weights have {path_text(path)}, an adapter that this Mox does not, and the result would "
                "ignore it. Merge with the Mox that the weights were trained with."
            )
    changes: dict[KeyPath, Any] = {}
    for action, iterations in adapted.items():
        if action.place[: len(prefix)] != prefix:
            continue
        place, kernel = action.place[len(prefix) :], action.kernel[len(prefix) :]
        holder, pair = trees.read(weights, kernel), jax.tree.leaves(trees.read(weights, place))
        if len(pair) != 2 or holder is None:
            raise EditError(
                f"These weights lack {path_text(place if holder is not None else kernel)}. Pass all that the "
                "edited Mox takes: what `migrate` returned, or `join(adapters, rest)`."
            )
        (old,) = jax.tree.leaves(holder)
        scale = action.alpha / action.layout.rank
        new = _merger(action.layout, scale, iterations, named_sharding(old))(old, *pair)
        changes[kernel] = jax.tree.unflatten(jax.tree.structure(holder), [new])
        changes[place] = trees.DROP
    merged = trees.rewrite(weights, changes)
    if is_stateful(merged):
        from yax_nb._edit.nnx_weights import carry_edits
        from yax_nb._trace.nnx_attached import carried_edits, detach

        recording.require_known(carried_edits(merged))
        detach(merged, recording.program.edits)
        if since is not None:
            merged = carry_edits(merged, prefix, program_of(since))
    return merged


def _adapters(edits: Sequence[Edit]) -> dict[Adapted, tuple[int, ...] | None]:
    """Each with the scan iterations in which it is on, if not all."""
    found = {}
    for edit in edits:
        for action in edit.actions.values():
            inner, iterations = (action.action, action.iterations) if isinstance(action, Gated) else (action, None)
            if not isinstance(inner, Adapted):
                raise EditError(
                    f"`merge` gives weights for the original model, but this Mox also has a `{action.label}` edit, "
                    "which weights cannot express. Make the other edits first and `lora` last, and pass the Mox "
                    "before `lora` as `since=`: the result is then for that Mox."
                )
            found[inner] = iterations
    if not found:
        raise EditError("This Mox has no adapter to merge. Pass the result of `sub(..., lora(rank), mox)`.")
    return found


def _require_sole_use(edited: Mox, adapted: Mapping[Adapted, Any]) -> None:
    kernels = {}
    for weight in edited._held():
        assert weight.argument is not None
        kernels[weight.argument] = kernels[weight.argument[:-1]] = weight.symbol
    actions: dict[Any, list[Adapted]] = {}
    for action in adapted:
        actions.setdefault(kernels[action.kernel], []).append(action)
    nodes = list(walk(edited))
    is_step = any(node._setting.phase == "backward" for node in nodes)
    for node in nodes:
        frames = node._place.context.frames
        if is_step and not any(frame.kind == "module" for frame in frames):
            continue  # an optimiser's update
        for users in filter(None, map(actions.get, stored_operands(node))):
            hits = [getattr(hit.action, "action", hit.action) for frame in frames for hit in frame.hits]
            stack, iterations = users[0].layout.stack, adapted[users[0]]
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


@functools.lru_cache(maxsize=64)
def _merger(layout: Layout, scale: float, iterations: tuple[int, ...] | None, sharding: Any) -> Callable[..., Any]:
    def merged(kernel: Any, a: Any, b: Any) -> Any:
        wide = jnp.promote_types(kernel.dtype, jnp.float32)
        update = scale * layout.product(a.astype(wide), b.astype(wide), kernel.ndim)
        if iterations is not None:
            layer = jax.lax.broadcasted_iota(jnp.int32, kernel.shape, layout.stack.axes[0])
            update = jnp.where(jnp.isin(layer, jnp.array(iterations)), update, 0)
        return (kernel.astype(wide) + update).astype(kernel.dtype)

    return jax.jit(merged, out_shardings=sharding)
