"""The first line of the `%%yax` cell that a widget offers. It names the model on show, which need not be current."""

import contextlib
import itertools
import secrets

from yax_nb._errors import YaxError
from yax_nb._magics.result import Result
from yax_nb._magics.scope import Scope
from yax_nb._magics.session import Session
from yax_nb._magics.trace import Trace
from yax_nb._tree.nodes import Expr


def header_for(mox: Expr, scope: Scope, session: Session) -> tuple[str, str]:
    """The line, and a note for the user. A Mox that nothing else leads to is given a variable."""
    names = (f"edited_{number}" if number > 1 else "edited" for number in itertools.count(1))
    target = next(name for name in names if name not in scope.names)
    items = [(name, value) for name, value in scope.own_items() if str(name).isidentifier()]
    # A result comes first, since it has arguments to run with.
    holders = [name for name, value in items if type(value) is Result and value.mox is mox]
    holders += [name for name, value in items if value is mox]
    if holders:
        return f"%%yax -m {holders[0]} -o {target}", ""
    if call := _call_that_gives(mox, session):
        return f"%%yax -o {target} {call}", ""
    name = f"shown_{secrets.token_hex(2)}"  # not counted, or after a restart an old cell would find another model
    scope.shell.user_ns[name] = mox
    return f"%%yax -m {name} -o {target}", f"No variable held this model, so `{name}` now does."


def _call_that_gives(mox: Expr, session: Session) -> str | None:
    trace = session.current
    if isinstance(trace, Trace) and trace.mox is mox:
        with contextlib.suppress(YaxError):  # it can no longer be evaluated
            if not trace.is_outdated() and not trace.typed.is_due_to_call:
                return trace.typed.text
    return None
