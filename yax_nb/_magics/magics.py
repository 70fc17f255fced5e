"""`%yax` and `%%yax` as IPython sees them: how results and errors reach the cell.

A `YaxError` is a mistake that its message explains, so it is shown without a traceback. Any other error keeps its
traceback, which is cut down to start in the user's code.
"""

import contextlib
import dis
import re
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from yax_nb._errors import YaxError, YaxWarning
from yax_nb._magics.cell.cell import run_cell
from yax_nb._magics.completion import add_matcher, offer_for
from yax_nb._magics.line.running import help_text, run_line
from yax_nb._magics.parsing.lines import Line
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.session import Session

# The fixes that messages offer are keyword arguments in Python, and options here.
_SPELLINGS = {
    r"`resize=True`( \(in `%%yax`, `--resize`\))?": "`--resize`",
    r'`resize="force"`( \(in `%%yax`, `--resize=force`\))?': "`--resize=force`",
    r"`overwrite=True`": "`--overwrite`",
    r"`rest=rest`": "`--rest rest`",
    r'`format="yax"`': "no `--format`",
    r"`grads=True`": "`--grads`",
    r"`grads=(lambda[^`]*)`": r"`--grads=(\1)`",
    r"`depth=(\d+)`": r"`--depth \1`",
    r"`depth=None`": "no `--depth`",
    r"Call `make_mox` again": "Run `%yax trace` again",
    r"`functions=(\{.*\})`": r"`--functions \1`",
    r"`yax\.group\(\"?([\w.]+)\"?, mox\)`": r"`%yax group \1`",
    r" Pass `missing_ok=True` if no match is fine\.": "",
    r"`fold=True`": "no `--no-fold`",
    r"`max_steps=(\d+)`": r"`--max-steps \1`",
    r"`over=(-?\d+)`": r"`--over \1`",
    r"`reduce=(lambda[^`]*)`": r"`--reduce=(\1)`",
    r"`(grads|depth|root|over|estimate|inputs|metric|reduce)=?`": r"`--\1`",
}


@magics_class
class YaxMagics(Magics):
    """Holds the `Session` of one shell, and serves both magics from one method."""

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.session = Session()
        self.remove_matcher = add_matcher(
            shell.Completer, lambda typed: offer_for(typed, Namespace(shell), self.session)
        )

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def yax(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        namespace, parsed = Namespace(self.shell, local_ns), Line("%yax" if cell is None else "%%yax", line)
        try:
            with _plain_warnings():
                if cell is None:
                    result = run_line(parsed, namespace, self.session)
                else:
                    result = run_cell(parsed, cell, namespace, self.session)
        except YaxError as error:
            raise UsageError(_with_magic_options(str(error))) from None
        except KeyboardInterrupt as interrupt:
            # IPython shows this in place of the frames, which would be ours and JAX's.
            interrupt._render_traceback_ = lambda: [f"KeyboardInterrupt: {parsed.text.split()[0]} was stopped."]  # type: ignore[attr-defined]
            raise
        except Exception as error:
            error.__traceback__ = _from_users_code(error.__traceback__)
            raise
        # As in Python, `;` hides a value but does not undo an assignment.
        return None if parsed.is_quiet and not _is_assigning(sys._getframe(1)) else result

    yax.__doc__ = f"Trace, query, see and rewrite a JAX model.\n\n{help_text()}"


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Prints our warnings as sentences, each time. Python would show them once, with a line of IPython's own."""
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Any, category: type[Warning], *place: Any) -> None:
            if category is YaxWarning:
                print(f"Warning: {_with_magic_options(str(message))}", file=sys.stderr)
            else:
                show_other(message, category, *place)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _with_magic_options(message: str) -> str:
    """Respells the keyword arguments that a message suggests as the options of a magic."""
    for keyword, option in _SPELLINGS.items():
        message = re.sub(keyword, option, message)
    return message


def _is_assigning(frame: FrameType) -> bool:
    """Whether the next instruction of the code that called the magic stores our result."""
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("IPython.", "decorator")):
        frame = frame.f_back
    following = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(following).opname not in ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1", "RETURN_VALUE")


def _from_users_code(traceback: TracebackType | None) -> TracebackType | None:
    """Returns the traceback from the notebook's own code on. Our frames are left out, unless one of them raised."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    modules = [str(entry.tb_frame.f_globals.get("__name__")) for entry in entries]
    if "__main__" not in modules:
        return entries[0]
    raised_here = modules[-1].startswith("yax_nb.")
    first = modules.index("__main__")
    # A traceback is a linked list, so the new one is built from its innermost frame. `traceback` is None here.
    for entry, module in reversed(list(zip(entries, modules))[first:]):
        if raised_here or not module.startswith("yax_nb."):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
