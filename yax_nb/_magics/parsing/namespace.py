"""Evaluates what the user typed, with the names that a cell would see."""

import ast
import re
import warnings
from collections import ChainMap
from typing import Any

from yax_nb._query.language.names import names_in
from yax_nb._query.language.rewriting import find, spliced
from yax_nb._query.language.tokens import mistake
from yax_nb._query.xpath import XPath

HELD_QUERY = r"(?:^|(?<=[|(])|(?<=[|(] ))\{(\w+)\}"  # where a path may begin


class Expression:
    """Python that has been parsed. `line` is where it starts in its cell, for tracebacks."""

    def __init__(self, text: str, line: int = 1) -> None:
        self.text = text
        self.padded = "\n" * (line - 1) + text  # so that its line numbers are those of the cell
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # `compile` repeats them
                self.tree = ast.parse(self.padded, mode="eval").body
                compile(self.padded, "<rule>", "eval", dont_inherit=True)  # `await` and `yield` parse, too
        except SyntaxError as error:
            lines = self.padded.split("\n")
            shown = lines[min(max(error.lineno or line, line), len(lines)) - 1]
            at = error.offset - 1 if error.offset else len(shown)
            fix = " Await it in an earlier cell, and use the variable here." if "'await'" in error.msg else ""
            raise mistake(shown, at, f"This is not a Python expression: {error.msg}.{fix}") from None

    @property
    def free_names(self) -> list[ast.Name]:
        """The uses of names that no lambda or comprehension in it binds."""
        return _free_names(self.tree, frozenset())

    def text_of(self, part: ast.AST) -> str:
        """Returns the source of a node of `tree`, as it was typed."""
        return str(ast.get_source_segment(self.padded, part))


def _free_names(tree: ast.AST, bound: frozenset[str]) -> list[ast.Name]:
    if isinstance(tree, ast.Name):
        return [] if tree.id in bound else [tree]
    if isinstance(tree, ast.Lambda):
        parameters = {part.arg for part in ast.iter_child_nodes(tree.args) if isinstance(part, ast.arg)}
        return _free_names(tree.args, bound) + _free_names(tree.body, bound | parameters)
    if loops := getattr(tree, "generators", None):
        targets = {name.id for loop in loops for name in _free_names(loop.target, frozenset())}
        # The first iterable is evaluated outside the comprehension, so the `x` after `for x in` is free.
        first = [name for name in _free_names(loops[0].iter, bound) if name.id in targets]
        return first + [name for part in ast.iter_child_nodes(tree) for name in _free_names(part, bound | targets)]
    return [name for part in ast.iter_child_nodes(tree) for name in _free_names(part, bound)]


class Namespace:
    """The notebook's names, and the local ones if the magic stands in a function."""

    def __init__(self, shell: Any, local_names: dict[str, Any] | None = None) -> None:
        self.shell = shell
        # Not copies: a typed call looks them up again later.
        self.names = ChainMap({} if local_names is None else local_names, shell.user_ns, shell.user_global_ns)

    def evaluate(self, expression: Expression, part: ast.expr | None = None, /, **extra: Any) -> Any:
        """Returns the value of `expression`, or of a part of it. `extra` are names that hide the notebook's."""
        # Only the names that it uses: a lambda keeps its globals alive, and would follow their changes.
        used = {"__name__", *(name.id for name in expression.free_names)}
        names = {name: self.names[name] for name in used if name in self.names}
        # Known to IPython as a cell, so that tracebacks and `source` can show it.
        number = len(self.shell.history_manager.input_hist_raw) - 1
        file = self.shell.compile.cache(expression.padded, number)
        code = compile(ast.Expression(part or expression.tree), file, "eval", dont_inherit=True)
        return eval(code, names | extra)

    def value_of(self, text: str) -> Any:
        return self.evaluate(Expression(text))

    def xpath(self, text: str) -> XPath:
        """Returns the query, with the notebook's variables as its `$names`, and any `{query}` written out."""
        variables = {name: value for name, value in self.names.items() if isinstance(name, str)}
        # Either all of the text names a variable, or `{name}`s stand in it. Those go last first, to keep positions.
        whole = re.fullmatch(r"\s*\$?\{?(\w+)\}?\s*", text)
        for found in [whole] if whole else reversed(list(find(HELD_QUERY, text))):
            held = self.names.get(found[1])
            if whole and text.strip() != found[1] and (listed := _names_held(held)):
                return XPath(listed)
            if type(held) is XPath or (type(held) is str and held.lstrip().startswith(("/", "(", "count(", "sum("))):
                variables |= held.variables if type(held) is XPath else {}
                text = spliced(text, found, str(held) if whole else f"({held})")
        return XPath(text, **variables)

    def own_items(self) -> list[tuple[str, Any]]:
        """Returns the user's variables, without IPython's `_`, `_3` and the like."""
        return [(name, value) for name, value in self.names.items() if str(name).strip("_0123456789")]


def _names_held(value: Any) -> str:
    """Returns the names of layers in a variable as one text, or '' if it holds something else."""
    members = value if type(value) in (list, tuple, set) else [value]
    return ", ".join(names_in(", ".join(members))) if all(type(each) is str for each in members) else ""
