"""`configure`: runs a module with other fields, on the same weights.

The module is rebuilt at each call, by `Host.with_fields`. A field that would have no effect that late is refused.
"""

import difflib
import functools
import types
from collections.abc import Mapping
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe, require_module
from yax_nb._errors import EditError, warn
from yax_nb._frameworks.interface import Host
from yax_nb._frameworks.objects import ObjectFramework
from yax_nb._frameworks.pytrees import is_array
from yax_nb._trace.folding.spans import module_frame
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Descending, Rebuild
from yax_nb._tree.attributes import plain
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import path_text


class _Configure(Recipe):
    label = "configure"
    fields: Mapping[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.fields)

    # `fields` is a read-only view, which cannot be pickled.
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(configure, **self.fields), ()

    def action(self, node: Expr, draft: Draft) -> Action:
        known = require_module(node, self.label).params
        if unknown := self.fields.keys() - known.keys():
            name = next(iter(unknown))
            near = difflib.get_close_matches(name, list(known), 1)
            fix = f"Did you mean `{near[0]}`?" if near else f"Its fields are: {', '.join(known) or 'none'}."
            raise EditError(f"{kind_of(node)} at {node.xpath} has no field `{name}`. {fix}")
        # Refuse a field that the module has used already, or that a `cast` would overrule.
        frame, framework = module_frame(node), module_frame(node).model.framework
        has_parts = any(each._module_ty and each._setting.path != node._setting.path for each in walk(node))
        for name in self.fields:
            if isinstance(framework, ObjectFramework) and node.weights and framework.is_fixed(name, has_parts):
                raise EditError(
                    f"An {framework.name} module reads `{name}` when it is built, so setting it at "
                    f"{node.xpath} would not reach its weights or submodules. Configure those, or put in a new "
                    f"{kind_of(node)}."
                )
        actions = (*frame.in_force.descending, *(hit.action for hit in frame.hits))
        if "dtype" in self.fields and any(isinstance(action, Descending) for action in actions):
            raise EditError(f"An earlier `cast` sets the dtype of {node.xpath}. Use `cast` here too.")
        draft.configured.add(frame.path[len(frame.model.prefix) :])
        action = draft.once(self, lambda: _Configured(self.fields, draft.plan.resize))
        action.expected |= {(name, repr(plain(known[name]))) for name in self.fields}
        return action


class _Configured(Rebuild):
    """Sets the fields at each call. It warns if the user has set one to something else on a migrated model."""

    label = "configure"

    def __init__(self, fields: Mapping[str, Any], resize: bool) -> None:
        self.fields, self.resize = fields, resize
        # The values that cause no warning: the new ones, and those that `action` adds from the trace.
        self.expected = {(name, repr(plain(value))) for name, value in fields.items()}

    def keeps_variables(self) -> bool:
        return not self.resize

    def is_like(self, other: Action) -> bool:
        return isinstance(other, _Configured) and plain(list(self.fields.items())) == plain(list(other.fields.items()))

    def rebuild(self, host: Host) -> Host:
        now = host.fields() if host.homes else {}  # those of a migrated model, which its user can set
        for name in self.fields.keys() & now.keys():
            if (name, repr(plain(now[name]))) not in self.expected and not is_array(now[name]):
                warn(
                    f"`{name}` of {path_text(host.path) or 'the model'} was set to {plain(now[name])}, but `configure` "
                    f"holds it at {plain(self.fields[name])}. To change it, `configure` it again."
                )
        return host.with_fields(self.fields)


def configure(**fields: Any) -> Recipe:
    """As `dataclasses.replace`: the same module and weights with other fields, such as `dtype` or `rate`.

    >>> plain = yax.sub("//Dense", yax.configure(use_bias=False), mox)
    >>> list(yax.migrate(plain, variables)["params"]["layers_0"])
    ['kernel']
    """
    if not fields:
        raise EditError("`configure` needs the fields to change, as in `configure(rate=0.0)`.")
    return _Configure(types.MappingProxyType(fields))
