"""Writes down what the magics did as Python, for the `code` of a `%%yax` result."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace


class Code(str):
    """Python source. As a cell's value it shows as it prints."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Script:
    """Statements, and the expressions that after them give a Mox and its arguments."""

    mox: str
    # By position or keyword. None for weights that the user never gave.
    arguments: Mapping[int | str, str | None] = field(default_factory=dict)
    lines: tuple[str, ...] = ()
    imports: frozenset[str] = frozenset()
    reserved: frozenset[str] = frozenset()  # the user's names that later lines will read

    def reserve(self, names: Iterable[str]) -> "Script":
        return replace(self, reserved=self.reserved.union(names))

    def new_name(self, stem: str) -> str:
        """A name whose assignment overwrites nothing that the script reads."""
        texts = (self.mox, *self.lines, *filter(None, self.arguments.values()))
        taken = self.reserved.union(*(re.findall(r"\w+", text) for text in texts))
        name, number = stem, 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        return name

    def then(self, *lines: str, imports: Iterable[str] = ()) -> "Script":
        return replace(self, lines=(*self.lines, *lines), imports=self.imports.union(imports))

    def call(self, function: str) -> str:
        texts = [_argument(key, text) for key, text in self.arguments.items() if text is not None]
        return f"{function}({', '.join(texts)})"

    def migrated(self, edited: str, holders: Iterable[int | str], seed: int, is_stacked: bool) -> "Script":
        """The script whose Mox is `edited`, with new weights in place of the arguments `holders`."""
        script, since = replace(self, mox=edited), f", since={self.mox}" if is_stacked else ""
        for holder in holders:
            if (old := self.arguments.get(holder)) is not None:
                name = script.new_name("new_weights")
                line = f"{name} = yax.migrate({edited}, {old}, jax.random.key({seed}){since})"
                script = replace(
                    script.then(line, imports=["jax"]), arguments={**script.arguments, holder: name}
                )
        return script

    def code(self, *, run: bool) -> Code:
        imports = [f"import {name}" for name in sorted(self.imports)]
        ending = [f"{self.new_name('output')} = {self.call(self.mox)}"] if run else []
        return Code("\n".join([*imports, "import yax_nb as yax", "", *self.lines, *ending]))


def _argument(key: int | str, text: str) -> str:
    if isinstance(key, int):
        return text
    return f"{key}={text}" if key.isidentifier() else f"**{{{key!r}: {text}}}"
