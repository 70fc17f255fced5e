"""Turns the Python of a rule into a replacement for `sub`, and into the same as text for a script.

A rule may be shorter than a call of `sub`: recipes need no `yax.`, a plain function stands for `yax.call` of it, and an
expression that mentions `node` is evaluated for each match. `RuleValue.write` spells all three out.
"""

import ast
import functools
import inspect
import re
import sys
from typing import Any

import jax

from yax_nb._edit.replacements.rules import rule
from yax_nb._errors import EditError
from yax_nb._frameworks.registry import LIBRARIES, framework_of
from yax_nb._magics.parsing.namespace import Expression, Namespace
from yax_nb._magics.script import Script, new_name
from yax_nb._query.language.tokens import did_you_mean, nearest
from yax_nb._recipes.call import call
from yax_nb._recipes.catalogue import RECIPES
from yax_nb._tree.nodes import Expr

_LIBRARIES = {*LIBRARIES, "jax", "optax", "pytest", "yax_nb", *sys.stdlib_module_names} - {"__main__"}
# Our keyword for each that users know from elsewhere.
_PEFT_NAMES = {"r": "rank", "lora_alpha": "alpha", "group_size": "group"}


class RuleValue:
    """The right side of a rule. If that mentions `node`, this object is the function that `yax.rule` gets."""

    def __init__(self, expression: Expression, namespace: Namespace) -> None:
        self.expression, self.namespace = expression, namespace
        self.recipes = _recipes_in(expression, namespace)
        self.per_node = any(name.id == "node" for name in expression.free_names)
        self.left: set[Expr] = set()  # the matches for which it gave `node`
        self._kinds: set[str | None] = set()  # the `_kind` of each value that it gave

    def value(self) -> Any:
        """Returns the replacement to hand to `sub`."""
        return rule(self) if self.per_node else self._evaluate()

    def __repr__(self) -> str:
        return f"lambda path, node: {self.expression.text}"

    def __call__(self, _path: Any, node: Expr) -> Any:
        value = self._evaluate(node=node)
        if value is node:
            self.left.add(node)
        return value

    def _evaluate(self, **names: Any) -> Any:
        recipes = {name: RECIPES[name] for name in self.recipes}
        try:
            value = self.namespace.evaluate(self.expression, **recipes, **names)
        except (NameError, TypeError) as error:
            if fix := self._fix_for(error):
                raise EditError(f"{error}. {fix}") from None
            raise
        if value is None:
            raise EditError(
                "None is no replacement. To spare a layer from a rule, put `, !name` after that rule's names. "
                "To remove the layer from the model, write `-> skip()`."
            )
        if isinstance(value, type) or any(value is recipe for recipe in RECIPES.values()):
            raise EditError(f"This must be called to give a replacement: `{self.expression.text}(...)`.")
        kind = _kind(value)
        self._kinds.add(kind)
        return call(value) if kind is None else value

    def _fix_for(self, error: Exception) -> str:
        """Returns what to write for a function of JAX's that was not imported, or for a recipe's wrong arguments."""
        if isinstance(error, NameError):
            name = error.name or ""
            is_typed = any(each.id == name for each in self.expression.free_names)
            in_jax = [f"{module.__name__}.{name}" for module in (jax.nn, jax.numpy) if hasattr(module, name)]
            return did_you_mean(in_jax[:1] or nearest(name, RECIPES)).strip() if is_typed else ""
        name = str(error).partition("()")[0]
        if name not in self.recipes:
            return ""
        renamed = re.sub(r"\b(\w+)(?==)", lambda found: _PEFT_NAMES.get(found[1], found[1]), self.expression.text)
        parameters = inspect.signature(RECIPES[name]).parameters
        if renamed != self.expression.text and set(re.findall(r"(\w+)=", renamed)) <= set(parameters):
            return f"Write `{renamed}`."
        return f"It takes: {', '.join(parameters) or 'nothing'}."

    def write(self, script: Script) -> tuple[Script, str]:
        """Returns the script with what this needs, and the replacement as Python. Call it only after `sub` has run."""
        text = self._with_prefixes()
        if self._kinds == {None}:
            text = f"yax.call({text})"
        if not self.per_node:
            return script, text
        path = new_name("path")
        if None not in self._kinds or len(self._kinds) == 1:
            return script, f"yax.rule(lambda {path}, node: {text})"
        # Only some of its values were plain functions, so the script must tell those apart as it runs.
        name, new, classes = new_name("choose"), new_name("new"), sorted(filter(None, self._kinds))
        test = f"callable({new})" + "".join(f" and not isinstance({new}, {kind})" for kind in classes)
        lines = [
            f"def {name}({path}, node):",
            f"    {new} = {text}",
            f"    return yax.call({new}) if {test} else {new}",
        ]
        imports = [kind.rpartition(".")[0] for kind in classes if not kind.startswith("yax.")]
        return script.then(*lines, imports=imports), f"yax.rule({name})"

    def _with_prefixes(self) -> str:
        """Returns the expression's text with `yax.` before each recipe."""
        lines = [line.encode() for line in self.expression.padded.split("\n")]  # `ast` counts bytes
        places = [(name.lineno - 1, name.col_offset) for name in self.expression.free_names if name.id in self.recipes]
        for row, column in sorted(set(places), reverse=True):
            lines[row] = lines[row][:column] + b"yax." + lines[row][column:]
        return b"\n".join(lines).decode().strip()


def _kind(value: Any) -> str | None:
    """Says what kind of replacement a value is, so that the script can treat it alike.

    - A node or a module gives the name of its class, for an `isinstance` in the script.
    - A plain function gives None, since it must be put in a `call`.
    - Anything else, such as a recipe, gives ''.
    """
    if isinstance(value, Expr):
        return "yax.Expr"
    if (framework := framework_of(value)) and framework.is_module(value):
        return f"{framework.namespace}.Module"
    return None if callable(value) else ""


def _recipes_in(expression: Expression, namespace: Namespace) -> set[str]:
    """Returns the names in the expression that mean a recipe.

    Importing a library's `freeze` or `%%yax -o lora` must not change what `freeze()` or `lora(8)` means, but a function
    of the user's own is the one meant.
    """
    called = {part.func for part in ast.walk(expression.tree) if isinstance(part, ast.Call)}
    uses = [name for name in expression.free_names if name.id in RECIPES]
    return {
        name.id
        for name in uses
        if name.id not in namespace.names or (name in called and not _is_users_function(namespace.names[name.id]))
    }


def _is_users_function(value: Any) -> bool:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return isinstance(value, functools.partial) or (callable(value) and package not in _LIBRARIES)
