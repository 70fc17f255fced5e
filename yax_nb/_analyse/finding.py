"""What `find_nan` returns, and how it reads."""

import ast
import html
import linecache
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from yax_nb._analyse.stats import figures
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.snippets import Source, highlighted, place
from yax_nb._tree.symbols import describe, path_text

_CONTEXT = 2  # lines of source before and after


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """Where a NaN or inf began."""

    node: Expr
    iteration: int | None  # counts through all enclosing scans
    phase: str  # forward or backward; input or weight if it came in with one
    inputs: tuple[Any, ...]  # the node's operands in that iteration, or the array that it came in with
    argument: str | None  # where the call takes that array: `0/params/Dense_0/kernel`
    source: tuple[str, int] | None  # file and line
    hidden: bool  # the result looks sound, but an `argmax` or a comparison, say, has read the NaN
    _cause: str

    @property
    def module(self) -> Expr:
        """The innermost module at or around `node`, or else the root."""
        return next(node for node in (self.node, *self.node._ancestry[::-1]) if node.tag == "module_call")

    def __repr__(self) -> str:
        code = []
        if self.source:
            code = [place(*self.source), f"  {linecache.getline(*self.source).strip()}"]
        return "\n".join(filter(str.strip, [self._headline(), *code, *self._operands(), self.node.xpath]))

    def _repr_html_(self) -> str:
        headline = re.sub("`(.*?)`", r"<code>\1</code>", html.escape(self._headline()))
        parts = [f"<b>{headline}</b>"]
        if self.source:
            file, line = self.source
            first = max(1, line - _CONTEXT)
            text = textwrap.dedent("".join(linecache.getlines(file)[first - 1 : line + _CONTEXT])).rstrip()
            parts.append(f'<div style="opacity:.7;font-size:.9em">{html.escape(place(file, line))}</div>')
            parts += [highlighted(Source(text, file, first, ast.Pass(), line))] if text else []
        notes = html.escape("\n".join([*self._operands(), self.node.xpath]))
        return f'<div>{"".join(parts)}<pre style="margin:.5em 0 0;background:none">{notes}</pre></div>'

    def _headline(self) -> str:
        where, module = "", self.module
        if module.parent is not None:
            where = f" of {path_text(module._setting.path)} ({kind_of(module)})"
            where = where if module._setting.path else f" of {kind_of(module)}"
        when = "" if self.iteration is None else f", in iteration {self.iteration}"
        hidden = " It does not show in the result, but decides a part of it." * self.hidden
        return f"The NaN or inf {self._cause}{where}{when}.{hidden}"

    def _operands(self) -> list[str]:
        return [f"inputs[{at}]: {describe(x)}{_contents(x)}" for at, x in enumerate(self.inputs)]


def _contents(array: Any) -> str:
    if not (found := figures(array)):
        return ""
    low, high = found["min"], found["max"]
    if low == high or not array.ndim:
        return f", all {low:.4g}" if array.ndim else f" = {low:.4g}"
    counts = {"zero": found["zeros"], "NaN": found["nans"], "inf": found["infs"]}
    notes = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    return f", from {low:.4g} to {high:.4g}{notes}" if low < high else notes
