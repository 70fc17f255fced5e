"""Writes down what the magics did as Python, for the `code` of a `%%yax` result.

A script grows over several cells, and must not overwrite a variable of the user's. So its own variables are
placeholders from `new_name` until `Script.code` gives each a name that is free.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

_NAME = re.compile(r"\0(\w+) \d+\0")  # no Python source holds a NUL
_numbers = itertools.count()


def new_name(stem: str) -> str:
    """Returns a placeholder for a variable of the script, which will be called `stem`, `stem_2` or so."""
    return f"\0{stem} {next(_numbers)}\0"


class Code(str):
    """Python source. As a cell's value it shows as it prints."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Script:
    """Statements, and the expressions that after them give a Mox and its arguments."""

    mox: str  # the expression for the Mox
    # The expression for each argument, by position or keyword. None for weights that the user never gave.
    arguments: Mapping[int | str, str | None] = field(default_factory=dict)
    lines: tuple[str, ...] = ()
    imports: frozenset[str] = frozenset()
    can_run: bool = True  # False once the arguments are more than the public functions can give

    def then(self, *lines: str, imports: Iterable[str] = ()) -> "Script":
        """Returns the script with these lines appended."""
        return replace(self, lines=(*self.lines, *lines), imports=self.imports.union(imports))

    def call(self, function: str) -> str:
        """Returns the text of a call of `function` with the script's arguments."""
        texts = [_argument(key, text) for key, text in self.arguments.items() if text is not None]
        return f"{function}({', '.join(texts)})"

    def migrated(self, edited: str, holders: Iterable[int | str], seed: int, needs_since: bool) -> "Script":
        """Returns the script whose Mox is `edited`, with migrated weights in place of the arguments `holders`."""
        script, since = replace(self, mox=edited), f", since={self.mox}" if needs_since else ""
        for holder in holders:
            if (old := self.arguments.get(holder)) is not None:
                name = new_name("new_weights")
                line = f"{name} = yax.migrate({edited}, {old}, jax.random.key({seed}){since})"
                script = replace(script.then(line, imports=["jax"]), arguments={**script.arguments, holder: name})
        return script

    def code(self, taken: Iterable[str], *, run: bool) -> Code:
        """Returns the text, in which no assignment overwrites a name that is `taken` or that the script reads.

        With `run` it ends in a call of the Mox, if it can.
        """
        imports = [f"import {name}" for name in sorted(self.imports)]
        ending = [f"{new_name('output')} = {self.call(self.mox)}"] if run and self.can_run else []
        text = "\n".join([*imports, "import yax_nb as yax", "", *self.lines, *ending])
        # Attributes, strings and keywords of calls are no variables, so they do not count as used.
        used = {*taken, *re.findall(r"(?<![\w.'\"@])\w+\b(?!=[^=])", _NAME.sub("", text))}
        for mark, stem in {found[0]: found[1] for found in _NAME.finditer(text)}.items():
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            used.add(name := next(name for name in names if name not in used))
            text = text.replace(mark, name)
        return Code(text)


def _argument(key: int | str, text: str) -> str:
    if isinstance(key, int):
        return text
    return f"{key}={text}" if key.isidentifier() else f"**{{{key!r}: {text}}}"
