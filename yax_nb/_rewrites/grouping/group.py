"""`group`: checks the pattern, and files it at the calls whose code may have an occurrence."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from yax_nb._edit import rewrites
from yax_nb._edit.draft import Draft
from yax_nb._edit.literals import python, python_call
from yax_nb._edit.records import Edit, Equivalent
from yax_nb._edit.replacements.rules import name_of
from yax_nb._edit.substitute import make_edit
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import Template, Verbatim, is_array, take_arrays
from yax_nb._frameworks.registry import framework_of
from yax_nb._rewrites.attention import finding
from yax_nb._rewrites.grouping.attention import Attentions
from yax_nb._rewrites.grouping.examples import Examples
from yax_nb._rewrites.grouping.patterns import CallPattern, Pattern, ScopePattern
from yax_nb._trace.frames import Action
from yax_nb._tree.nodes import Expr, Mox, require_root
from yax_nb._tree.results import takes_results

NAMED_PATTERNS = ("attention", "scopes")


class Group(Equivalent):
    """The recipe behind `group`. Of the example arrays it keeps only the types, so that it can be saved."""

    label = "group"
    pattern: Any
    examples: tuple[Any, ...] = ()  # with `...` for each array
    types: tuple[tuple[tuple[int, ...], str], ...] = ()  # the shape and dtype of each of those
    name: str | None = None

    def __post_init__(self) -> None:
        pattern, name = self.pattern, self.name
        if isinstance(pattern, Expr) or framework_of(pattern) or not (callable(pattern) or pattern in NAMED_PATTERNS):
            shown = repr(pattern) if isinstance(pattern, str) else type(pattern).__name__
            raise EditError(f'`group(pattern, mox)` takes "attention", "scopes" or a function first, not {shown}.')
        if isinstance(pattern, str) and self.examples:
            raise EditError(f'Only a function takes example arguments. Write `group("{pattern}", mox)`.')
        if self.examples and not self.types:
            raise EditError("None of the example arguments is an array. Pass arrays or `jax.ShapeDtypeStruct`s.")
        if name is not None and (pattern == "scopes" or not isinstance(name, str) or not name.isidentifier()):
            wanted = "none: each scope has its own" if pattern == "scopes" else 'an identifier, as `name="rope"` is'
            raise EditError(f"`name` must be {wanted}. Got {name!r}.")
        if name is None and callable(pattern) and not name_of(pattern).isidentifier():
            raise EditError("A lambda has no name that a query could select. Pass one: `name=...`.")

    @property
    def _abstract(self) -> tuple[Template, list[Any]]:
        """The examples as a template, and an abstract array for each gap in it."""
        types = [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in self.types]
        return take_arrays(self.examples, lambda leaf: leaf is ...)[1], types

    def action(self, node: Expr, draft: Draft) -> Action:
        label = self.name or (self.pattern if isinstance(self.pattern, str) else name_of(self.pattern))
        if isinstance(self.pattern, str):
            pattern: Pattern = ScopePattern(label) if self.pattern == "scopes" else Attentions(label)
        else:
            pattern = (
                Examples(label, self.pattern, *self._abstract) if self.examples else CallPattern(label, self.pattern)
            )
        owners = list(pattern.owners(draft))
        if not owners:
            raise rewrites.absent(self, pattern.misses)
        rewrites.file(pattern, owners, draft)
        return pattern

    def absence(self, nearest: str | None) -> str:
        if self.pattern == "attention":
            return finding.absence("`group`", nearest)
        if self.pattern == "scopes":
            cause = "The traced code opens no `jax.named_scope` around a computation."
        elif self.examples:
            cause = "Nothing in the trace ends in the step that it ends in."
        else:
            cause = "It is not called in this trace, or computes nothing. To go by what it computes, pass examples."
        subject = "scope" if self.pattern == "scopes" else f"`{name_of(self.pattern)}`"
        return f"`group` finds no {subject}. {f'The nearest miss: {nearest}.' if nearest else cause}"

    def as_edit(self, edit: Edit) -> str:
        template, types = self._abstract
        texts = (Verbatim(f"jax.ShapeDtypeStruct({each.shape}, {python(each.dtype)})") for each in types)
        arguments = (self.pattern, Verbatim("mox"), *template.fill(texts))
        return python_call("yax.group", arguments, {"name": self.name} if self.name else {})


@takes_results
def group(
    pattern: Callable[..., Any] | Literal["attention", "scopes"], mox: Mox, *examples: Any, name: str | None = None
) -> Mox:
    """As a group in a regular expression: a Mox that computes the same, with each occurrence of `pattern` as a node.

    Queries, edits and analyses treat that node as they do `gelu`. `pattern` is `"attention"`, `"scopes"` for each
    `jax.named_scope`, a function for its calls, or a function with `examples` of its arguments for all that
    computes what it does, at any shapes. No occurrence is an error that shows the nearest miss.

    >>> examples = jnp.ones((1, 2)), jnp.ones((2, 3)), jnp.ones(3)
    >>> grouped = yax.group(lambda x, w, b: x @ w + b, mox, *examples, name="affine")
    >>> yax.query("//Dense/affine/@out_shape", grouped)
    ((3, 8), (3, 2))
    """
    arrays, template = take_arrays(examples, lambda leaf: is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))
    types = tuple((tuple(array.shape), np.dtype(array.dtype).name) for array in arrays)
    edit = Edit("/*", Group(pattern, template.fill([...] * len(arrays)), types, name))
    return mox if edit in require_root(mox).edits[-1:] else make_edit(edit, (mox,), mox)


def has_only_groups(mox: Mox) -> bool:
    """Whether the Mox is unedited but for groups, which change only its tree."""
    return all(isinstance(edit.recipe, Group) for edit in require_root(mox).edits)
