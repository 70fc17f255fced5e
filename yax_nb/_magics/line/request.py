"""Defines `Request`, which gives a command what its line names: the Mox, the query and the options' values."""

import re
from dataclasses import dataclass
from typing import Any

from IPython.utils.text import FullEvalFormatter

from yax_nb._analyse.calls import Grads
from yax_nb._errors import YaxError
from yax_nb._magics.following.core import CallArguments
from yax_nb._magics.following.subject import Look
from yax_nb._magics.parsing.lines import Line, unquote
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.session import Session
from yax_nb._query.xpath import XPath
from yax_nb._tree.nodes import Mox


@dataclass
class Request:
    """One use of `%yax`. What is left of `line` is its XPath or Python."""

    line: Line
    namespace: Namespace
    session: Session
    file: str = ""  # the FILE or FOLDER, for a command that takes one

    def look(self, *, runs: bool = False) -> Look:
        """Returns what the command works on, and tells the user. Set `runs` if it needs the arguments."""
        look = self.session.look(
            self.line.options.get("-m"), self.namespace, runs=runs, weights=self.line.options.get("-w")
        )
        self.session.announce(look, self.namespace, is_quiet=self.line.is_quiet)
        return look

    def mox(self) -> Mox:
        return self.look().subject.mox

    def runnable(self) -> tuple[Mox, CallArguments]:
        subject = self.look(runs=True).subject
        return subject.mox, subject.arguments()

    def xpath(self) -> XPath:
        """Returns the rest of the line as a query."""
        return self.namespace.xpath(unquote(self.line.rest))

    def highlight(self) -> XPath | None:
        """Returns the rest of the line as a query, or None if there is none."""
        return self.xpath() if self.line.rest else None

    def file_name(self) -> str:
        """Returns `file` with `$stem`, `${stem}` and `{expression}` filled in.

        Unlike in IPython, a dot ends the name of a variable: it begins the suffix.
        """
        try:
            return FullEvalFormatter().vformat(
                re.sub(r"\$(\w+)", r"{\1}", self.file.replace("${", "{")), [], dict(self.namespace.names)
            )
        except Exception as error:
            raise YaxError(f"Cannot fill in the file name `{self.file}`: {error}.") from None

    def picture_options(self) -> dict[str, Any]:
        root = self.line.options.get("--root")
        return {
            "root": None if root is None else self.namespace.xpath(root),
            "depth": self.number("--depth"),
            "fold": "--no-fold" not in self.line.options,
        }

    def grads(self, by_default: bool = False) -> Grads:
        """Returns the function after `--grads=`, or else whether gradients are wanted."""
        if self.line.options.get("--grads", "") is None and re.match(r"[\w.]+\s+[/(\"']", self.line.rest):
            raise self.line.mistake("A function is joined to its option, as in `--grads=jnp.sum`.")
        function = self.line.options.get("--grads")
        return self.namespace.value_of(function) if function else by_default or "--grads" in self.line.options

    def device(self) -> str | None:
        """Returns the card after `--device`, which is a name or a `$variable`."""
        name = self.line.options.get("--device")
        return self.python("--device") if name and name.startswith("$") else name

    def python(self, option: str) -> Any:
        """Evaluates an option's value as Python. Returns None if the option is not given."""
        text = self.line.options.get(option)
        return None if text is None else self.namespace.value_of(text.removeprefix("$"))

    def number(self, option: str) -> int | None:
        text = self.line.options.get(option)
        return None if text is None else whole_number(option, text, self.namespace)

    def viewer(self, mox: Mox, selection: Any, column: str | None = None) -> Any:
        """Returns the tree widget for `mox`, which can run it later with the arguments of then."""
        from yax_nb._views.widget.viewer import Viewer

        arguments = self.session.arguments_later(mox, self.namespace, self.line.options.get("-w"))
        return Viewer(mox, selection, column, arguments, self.python("--tokens"))


def whole_number(option: str, text: str, namespace: Namespace) -> int:
    """Reads an option's value, which is digits or a variable as `n`, `$n` or `{n}`."""
    value = int(text) if text.isdecimal() and len(text) < 10 else namespace.names.get(text.strip("${}"))
    if type(value) is not int or not 0 <= value < 2**31:
        raise YaxError(f"`{option}` takes a whole number such as 2, or a variable that holds one. Got `{text}`.")
    return value
