"""`%yax compare`: runs the original of an edited model on the same data, and says where the two part."""

import math
from typing import Any

from yax_nb._analyse.values.capture import capture
from yax_nb._errors import YaxError
from yax_nb._magics.following.subject import Subject, listed
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath
from yax_nb._rewrites.grouping.group import has_only_groups
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.primitives import PRODUCTS
from yax_nb._tree.symbols import KeyPath, path_text


def layers_of(mox: Mox) -> list[Expr]:
    """Returns what is compared if the line names nothing: the modules and groups, or the products with a weight."""

    def is_layer(node: Expr) -> bool:
        setting, is_product = node._setting, node.tag in PRODUCTS and node._reading is not None
        is_kind = is_module(node) or (not setting.added and (node._is_group or is_product))
        return is_kind and setting.phase == "forward" and "while" not in setting.transforms

    return list(filter(is_layer, walk(mox)))


def values_of_original(edited: Subject, xpath: XPath | None) -> dict[str, Any]:
    """Runs the original of an edited model, and returns its values as the reference that `compare` takes.

    The original gets the params that it had when it was edited, and the data and state that the edited one has.
    """
    original = edited.original
    if original is None or has_only_groups(edited.mox):
        raise YaxError(
            "This model has no edits to compare. Name a `%%yax` result with `-m NAME`, or a dict of arrays by path "
            "with `--to reference`."
        )
    call = edited.arguments()
    if call.settings() != original.settings:
        raise YaxError("Its settings have changed since it was edited. Set the original's alike, and edit that again.")
    signature, arrays = recording_of(original.mox).signature, call.arrays()
    # Only weak references to the original's weights are held, so each may be gone by now.
    params = {weight.argument for weight in original.mox.weights if weight.is_counted}
    arrays |= {path: held() for path, held in original.weights.items() if path in params or path not in arrays}
    if any(arrays[path] is None for path in signature.paths):
        raise YaxError("The original's weights have been replaced or freed since it was edited. Run that cell again.")
    args, kwargs, _ = signature.fill([arrays[path] for path in signature.paths])
    values = capture(xpath or layers_of(original.mox), original.mox)(*args, **kwargs)[1]
    # The other keys tell `compare` how often each kind of node occurs, and so whether the edit has taken one away.
    return {node.xpath: None for node in walk(original.mox)} | dict(values)


def verdict(rows: Any, edited: Subject) -> str:
    """Returns the sentences that sum up the DataFrame of `compare`: which layer adds the largest error of its own."""
    if (rows.own == 0).all():
        return "No compared layer differs from the reference."
    worst = rows.loc[[rows.own.fillna(math.inf).idxmax()]]
    (node,), iteration = select(worst, edited.mox), worst.iteration.dropna()
    place = node.attrs.get("weight") or worst.path.item() or "the top level"
    place += f", iteration {iteration.item()}" if len(iteration) else ""
    text = (
        f"The layer that loses most is {place}, with any inline code before it. Alone it puts a relative error of "
        f"{worst.own.item():.2g} on its own output. All layers together put {rows.error.iloc[-1]:.2g} on the last."
    )
    # A layer that is gone has no row, so its effect shows in another. Only the outermost ones are named.
    gone = _paths(edited.original.mox) - _paths(edited.mox) if edited.original else set()
    if outermost := sorted(path_text(path) for path in gone if path[:-1] not in gone):
        return f"The edits have taken out {listed(outermost)}. What that changes is put down to the next layer. {text}"
    return text


def _paths(mox: Mox) -> set[KeyPath]:
    """Returns the paths of the modules that are called, and of the blocks around them."""
    return {path for node in walk(mox) if is_module(node) for path in (node._setting.path, *node._blocks)}
