"""`Source`, a piece of Python with its place, and how it shows as text and as HTML."""

import ast
import functools
import html
import os
import re
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

# JupyterLab's editor colours follow its theme. The fallbacks read on both white and black.
_COLOURS = {
    "Keyword": ("keyword", "#2e9440"),
    "Operator.Word": ("keyword", "#2e9440"),
    "Name.Builtin": ("builtin", "#2e9440"),
    "Name.Function": ("def", "#3b7ddd"),
    "Name.Class": ("def", "#3b7ddd"),
    "Name.Decorator": ("meta", "#a95fd6"),
    "Operator": ("operator", "#a95fd6"),
    "Literal.String": ("string", "#d0524a"),
    "Literal.Number": ("number", "#b5711c"),
    "Comment": ("comment", "#6f8a8a"),
}


class Token(NamedTuple):
    """Locates one token in a `Source`'s text."""

    kind: str  # as Pygments names it: `Keyword`, `Name.Function`, `Literal.String.Double`
    start: int
    length: int


@dataclass(frozen=True, repr=False)
class Source:
    """A piece of Python. `tree` keeps the line numbers of `file`."""

    text: str
    file: str
    line: int
    tree: ast.AST = field(compare=False)
    marked: int | None = None  # the line of `file` that made the node

    @functools.cached_property
    def tokens(self) -> tuple[Token, ...]:
        """Pieces that cover `text` exactly, in order."""
        from pygments.lexers.python import PythonLexer

        pieces = PythonLexer().get_tokens_unprocessed(self.text + "\n")
        tokens = (Token(".".join(kind), at, min(len(text), len(self.text) - at)) for at, kind, text in pieces)
        return tuple(token for token in tokens if token.length > 0)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        lines = enumerate(self.text.split("\n"), self.line)
        body = (f"{'>' if number == self.marked else ' '}{number:5} {line}".rstrip() for number, line in lines)
        return "\n".join([place(self.file, self.line), *body])

    def _repr_html_(self) -> str:
        where = html.escape(place(self.file, self.line))
        return f'<div><div style="opacity:.7;font-size:.9em">{where}</div>{highlighted(self)}</div>'


def place(file: str, line: int, *, is_short: bool = False) -> str:
    """Returns a text such as `model.py:24`. A cell has a made-up file name, so it is named as in a traceback."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)  # not in IPython 7
    if cell := name_of and name_of(file):
        return f"{' '.join(cell)}, line {line}"
    if number := re.match(r"<ipython-input-(\d+)-", file):
        return f"Cell In[{number[1]}], line {line}"
    if re.search(r"ipykernel_\d+[/\\]\d+\.py$", file):
        return f"a cell, line {line}"
    return f"{os.path.basename(file) if is_short else file}:{line}"


def highlighted(code: Source) -> str:
    """Returns a `<pre>` with line numbers and inline styles only, for light and dark pages."""
    # A token may span lines, so each of its lines gets a `<span>` of its own.
    lines = [""]
    for kind, start, length in code.tokens:
        colour = next((value for name, value in _COLOURS.items() if kind.startswith(name)), None)
        for index, piece in enumerate(html.escape(code.text[start : start + length]).split("\n")):
            if index:
                lines.append("")
            if piece and colour:
                style = f"color:var(--jp-mirror-editor-{colour[0]}-color,{colour[1]})"
                piece = f'<span style="{style}">{piece}</span>'
            lines[-1] += piece
    # Number the lines, and mark the one that made the node.
    width, rows = len(str(code.line + len(lines))), []
    for number, line in enumerate(lines, code.line):
        row = f'<span style="opacity:.5;user-select:none">{number:{width}}  </span>{line}'
        mark = '<mark style="background:rgba(255,193,7,.25);color:inherit;padding:0">'
        rows.append(f"{mark}{row}</mark>" if number == code.marked else row)
    style = "margin:0;overflow-x:auto;white-space:pre;line-height:1.35;background:none;color:inherit"
    return f'<pre style="{style}">' + "\n".join(rows) + "</pre>"
