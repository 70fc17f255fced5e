"""Edits as data: a recipe with its arguments, and the record of one `sub`.

Neither belongs to a trace, so both can be printed, saved and replayed. What an edit comes to for one function is a
`Plan`.
"""

import dataclasses
import numbers
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, dataclass_transform

import jax

from yax_nb._edit.draft import Draft
from yax_nb._edit.literals import python_call
from yax_nb._edit.matching.matches import Match
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import Verbatim, is_array
from yax_nb._query.xpath import XPath
from yax_nb._trace.frames import Action
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass, kept_on_node
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import shape_of


@dataclass_transform(frozen_default=True, eq_default=False)
class Recipe:
    """What `lora`, `call` and their kin return. A subclass is a frozen dataclass of that function's arguments.

    `sub` calls `choose` and then `actions` for each match. Most recipes override only `action`, or define `run`.
    """

    label = "recipe"  # the name of that function, by which it is printed and saved

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, eq=False, repr=False)  # type: ignore[call-overload]

    def choose(self, node: Expr) -> "Recipe | None":
        """Returns the recipe for one match, or None to leave that as it is. A rule overrides this."""
        return self

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        """Returns the actions for one match by node. Override it unless that is one action at the match itself."""
        return {node: self.action(node, draft)}

    def action(self, node: Expr, draft: Draft) -> Action:
        """Returns what to do at one match. Matches that are to be treated alike must get the same object.

        The weights that it adds or drops go to `draft.add`. A recipe that does the same everywhere
        is its own action, and needs only a `run`.
        """
        assert isinstance(self, Action)
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that are not at their defaults, by name."""
        values = ((each, getattr(self, each.name)) for each in dataclasses.fields(self))  # type: ignore[arg-type]
        return {each.name: value for each, value in values if value is not each.default}

    def is_same(self, other: "Recipe") -> bool:
        """Whether both have the same arguments. Functions and arrays are the same only if they are one object."""
        if repr(self) != repr(other):
            return False
        ours, theirs = (jax.tree.leaves(each.arguments, is_leaf=callable) for each in (self, other))
        return all(a is b or not (callable(a) or is_array(a)) for a, b in zip(ours, theirs))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in dataclasses.fields(self))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        required = [each.name for each in dataclasses.fields(self) if each.default is dataclasses.MISSING]  # type: ignore[arg-type]
        keywords = dict(self.arguments)
        return python_call(f"yax.{self.label}", [keywords.pop(name) for name in required if name in keywords], keywords)

    def as_edit(self, edit: "Edit") -> str:
        """Returns the Python that makes this edit, which is the edit's repr."""
        options = {name: getattr(edit, name) for name in ("resize", "missing_ok", "iterations")}
        options = {name: value for name, value in options.items() if value is not None and value is not False}
        return python_call("yax.sub", (edit.query, self, Verbatim("mox")), options)


class Equivalent(Recipe):
    """A recipe that leaves the function and its weights as they are, and changes how that is computed or shown.

    It looks for its occurrences while the function is traced, in any node, the root too. `action` files a `Rewrite`
    for each call that is to be searched, and returns one if there is nothing else to do at the node.
    """

    def absence(self, nearest: str | None) -> str:
        """Returns the error message for a trace with no occurrence. `nearest` describes the closest miss."""
        raise NotImplementedError


def require_module(node: Expr, label: str) -> Mox:
    """Returns the node, or refuses it for the recipe `label` if it is an equation."""
    if not isinstance(node, Mox):
        raise EditError(
            f"`{label}` works on modules, and {node.xpath} is an equation. Select the module that holds it."
            + ("" if node._is_counted else " For a model with no modules, trace with `make_mox(fn, weights=0)`.")
        )
    return node


def require_holder(node: Expr, label: str) -> Mox:
    """Returns the module whose weights a recipe works on. In a model with no modules that is the whole function.

    There the node only says which of them are meant, and the recipe holds wherever those are used.
    """
    if not isinstance(model := plain_model_of(node), Mox):
        return require_module(node, label)
    if _trains(model):
        raise EditError(
            f"This function takes a gradient and returns arrays like its weights, so it would miss what `{label}` does "
            "to those. Edit a trace of the loss, and take `jax.grad` of the edited Mox."
        )
    return model


@kept_on_node
def _trains(model: Expr) -> bool:
    """Whether the function takes a gradient and returns an array of the shape of one of its weight matrices."""
    matrices = {shape for weight in model.weights if len(shape := shape_of(weight.symbol.value)) > 1}
    return has_backward_pass(model) and any(shape_of(result.value) in matrices for result in model.outputs)


def is_count(value: object) -> bool:
    """Whether it is an integer of at least 1, and no bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


Iterations = int | slice | Sequence[int] | None


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """The record of one `sub`. If its selection was nodes or rows, `query` is a query for those."""

    query: str | XPath
    recipe: Recipe
    resize: bool | str = False  # or "force", or "corner" as `load` reads an older folder
    missing_ok: bool = False
    iterations: Iterations = None
    matches: tuple[Match, ...] = ()  # by these `replay` finds the same nodes in another trace
    # By the name of each resized weight: a checksum of where its old entries went when the edit was first made.
    placed: dict[str, int] = dataclasses.field(default_factory=dict)
    # False as `load` reads an older folder, whose adapters and roundings were trained for the selected calls alone.
    every_use: bool = True
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # tells it from an equal `sub`

    def __repr__(self) -> str:
        return self.recipe.as_edit(self)

    def __hash__(self) -> int:
        return hash((str(self.query), self.recipe.label))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and repr(self) == repr(other) and self.recipe.is_same(other.recipe)
