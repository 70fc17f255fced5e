"""`configure`."""

import difflib
from collections.abc import Mapping
from typing import Any

from yax_nb._edit.draft import Draft, Replacement, require_module
from yax_nb._errors import EditError, warn
from yax_nb._trace.actions import Action
from yax_nb._trace.hosts import Host
from yax_nb._trace.pytrees import is_array
from yax_nb._tree.attributes import plain
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import path_text

_READ_WHEN_BUILT = (
    "features",
    "size",
    "heads",
    "embeddings",
    "use_bias",
    "use_scale",
    "param_dtype",
    "_init",
)
_HANDED_TO_PARTS = ("dtype", "precision")


class _Configure(Replacement):
    label = "configure"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def plan(self, node: Expr, draft: Draft) -> Action:
        known = require_module(node, self.label).params
        for name in self.fields.keys() - known.keys():
            near = difflib.get_close_matches(name, list(known), 1)
            fix = f"Did you mean `{near[0]}`?" if near else f"Its fields are: {', '.join(known) or 'none'}."
            raise EditError(f"{kind_of(node)} at {node.xpath} has no field `{name}`. {fix}")
        if node._place.frame.model.framework == "nnx" and node.weights:
            has_parts = any(n.tag == "module_call" and n.attrs["path"] != node.attrs["path"] for n in walk(node))
            for name in self.fields:
                if name.endswith(_READ_WHEN_BUILT) or (has_parts and name in _HANDED_TO_PARTS):
                    raise EditError(
                        f"An NNX module reads `{name}` when it is built, so setting it at {node.xpath} would not "
                        f"reach its weights or submodules. Configure those, or put in a new {kind_of(node)}."
                    )
        frame = node._place.frame
        if "dtype" in self.fields and (frame.inherited or any(hit.action.descends for hit in frame.hits)):
            raise EditError(f"An earlier `cast` sets the dtype of {node.xpath}. Use `cast` here too.")
        draft.configured.add(frame.path[len(frame.model.prefix) :])
        action = draft.once(self, lambda: _Configured(self.fields, draft.edit.resize))
        action.expected |= {(name, repr(plain(known[name]))) for name in self.fields}
        return action


class _Configured(Action):
    label, for_instance = "configure", True

    def __init__(self, fields: Mapping[str, Any], resize: bool) -> None:
        self.fields, self.drops_setup = fields, resize
        self.expected = {(name, repr(plain(value))) for name, value in fields.items()}  # and as they were traced

    def is_like(self, other: Action) -> bool:
        return isinstance(other, _Configured) and plain(list(self.fields.items())) == plain(list(other.fields.items()))

    def rebuild(self, host: Host) -> Host:
        now = host.fields() if host.birthplaces else {}  # those of a migrated NNX model, which its user can set
        for name in self.fields.keys() & now.keys():
            if (name, repr(plain(now[name]))) not in self.expected and not is_array(now[name]):
                warn(
                    f"`{name}` of {path_text(host.path) or 'the model'} was set to {plain(now[name])}, but `configure` "
                    f"holds it at {plain(self.fields[name])}. To change it, `configure` it again."
                )
        return host.with_fields(self.fields)


def configure(**fields: Any) -> Replacement:
    """As `dataclasses.replace`: the same module and weights with other fields, such as `dtype` or `rate`."""
    if not fields:
        raise EditError("`configure` needs the fields to change, as in `configure(rate=0.0)`.")
    return _Configure(fields)
