"""What the magics remember from one cell to the next."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics import core
from yax_nb._magics.pinned import Made, Pinned
from yax_nb._magics.result import Result
from yax_nb._magics.scope import Scope
from yax_nb._magics.subject import Look
from yax_nb._magics.trace import Trace
from yax_nb._query.tokens import did_you_mean, nearest
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, Mox


class Session:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.current: Trace | Pinned | None = None
        self._failed: str | None = None
        self._traces: list[Trace] = []
        self._said: tuple[Any, str] | None = None  # in which cell, and about what

    def begin_trace(self, text: str) -> None:
        """Until it succeeds, no other model may answer in its place."""
        self.current, self._failed = None, text

    def make_current(self, current: Trace | Pinned, scope: Scope) -> None:
        # `Out` keeps every Mox that was shown, so only a name of the user's keeps a trace's arguments alive.
        named = [value for _, value in scope.own_items() if core.is_root(value)]
        kept = [trace for trace in self._traces if any(_leads_to(trace.mox, mox) for mox in named)]
        source = current if isinstance(current, Trace) else current.source
        self._traces = [*kept, source] if isinstance(source, Trace) and source not in kept else kept
        self.current, self._failed = current, None

    def look(self, name: str | None, scope: Scope, *, runs: bool) -> Look:
        """What a command is about. A Mox that was named gets arguments only if the command `runs` it."""
        chosen = self._choose(name, scope)
        if isinstance(chosen, Trace):
            trace, look = chosen.follow()
            if trace is not chosen:
                self.make_current(trace, scope)
            return look
        look = chosen.look(runs=runs)
        if chosen.name.isidentifier() and scope.names.get(chosen.name, chosen.value) is not chosen.value:
            caveat = f"This is still the earlier `{chosen.name}`. For the new one: `%yax use {chosen.name}`."
            return look._replace(caveat=f"{caveat} {look.caveat}".strip())
        return look

    def announce(self, look: Look, scope: Scope, *, is_quiet: bool) -> None:
        """Says what answers are about, once for a run of them in a cell. A change is told even if they are hidden."""
        running = scope.shell.displayhook.exec_result
        cell = running and weakref.ref(running)  # it will hold the cell's value
        is_repeat = cell is not None and self._said == (cell, look.about)
        if look.news or not (is_quiet or is_repeat):
            print(f"About {look.about}. {look.news}".rstrip(), flush=True)
            self._said = cell, look.about
        if look.caveat:
            print(look.caveat, file=sys.stderr)

    def peek(self, name: str | None, scope: Scope) -> Mox | None:
        """For completion, which calls and traces nothing. None if the Mox is known to be outdated."""
        chosen = self._choose(name, scope)
        return None if isinstance(chosen, Trace) and chosen.is_outdated() else chosen.mox

    def arguments_later(self, mox: Mox, scope: Scope) -> Callable[[], tuple[Any, Any, str]] | None:
        """For a widget, which outlives its cell: it finds the arguments anew each time, and keeps none alive."""
        source = self._source_of(mox, scope)
        if source is None or source.subject.obstacle():
            return None
        notebook = Scope(scope.shell)

        def arguments() -> tuple[Any, Any, str]:
            if (source := self._source_of(mox, notebook)) is None:
                raise YaxError("The call that this tree shows has been traced again or replaced. Run its cell again.")
            look = Pinned("this tree", mox, mox, source).look(runs=True)
            return *look.subject.arguments(), f"On {look.about.partition(', on ')[2]}. {look.caveat}".strip()

        return arguments

    def _choose(self, name: str | None, scope: Scope) -> Trace | Pinned:
        """What `-m NAME` gives, else the last `trace` or `use`, else the only Mox in the namespace."""
        if name is not None:
            return self.look_up(name, scope)
        if self.current is not None:
            return self.current
        if self._failed is not None:
            raise YaxError(
                f"There is no current trace, since `%yax trace {self._failed}` failed. "
                "Put that right and run it again, or name a Mox with `-m` or `%yax use`."
            )
        names = list({id(value): name for name, value in scope.own_items() if core.is_root(value)}.values())
        if len(names) == 1:
            return self.look_up(names[0], scope)
        if names:
            raise YaxError(
                f"There are several Moxes here: {', '.join(sorted(names)[:8])}. "
                f"Choose one with `%yax use {min(names)}`, or for one command with `-m {min(names)}`."
            )
        results = [name for name, value in scope.own_items() if type(value) is Result]
        other = f" For the result of `%%yax`, add `-m {results[-1]}`." if results else ""
        raise YaxError(f"Nothing has been traced yet. Start with `%yax trace model.apply(variables, x)`.{other}")

    def look_up(self, text: str, scope: Scope) -> Pinned:
        text = text.removeprefix("$")
        if text.isidentifier() and text not in scope.names:
            names = [name for name, value in scope.own_items() if core.is_root(value) or type(value) is Result]
            fix = did_you_mean(nearest(text, names)) or " Name a Mox or a `%%yax` result."
            raise YaxError(f"`{text}` is not defined.{fix}")
        value: Any = scope.value_of(text)
        if isinstance(value, Result):
            return Pinned(text, value, value.mox, Made(text, value._subject))
        if not isinstance(value, Expr):
            raise YaxError(
                f"`{text}` is a {type(value).__name__}, and a Mox or a `%%yax` result is needed here. "
                "To make a Mox: `%yax trace model.apply(variables, x)`."
            )
        recording_of(value)  # refuses a node inside a trace
        assert isinstance(value, Mox)
        return Pinned(text, value, value, self._source_of(value, scope))

    def _source_of(self, mox: Mox, scope: Scope) -> Trace | Made | None:
        """The trace or result with arguments that `mox` is, or is the fewest edits away from."""
        known: list[Trace | Made | None] = [*self._traces]
        known += [Made(name, value._subject) for name, value in scope.own_items() if type(value) is Result]
        known += [self.current.source] if isinstance(self.current, Pinned) else []
        found = [each for each in known if each and each.subject.call is not None and _leads_to(each.mox, mox)]
        return max(found, key=lambda each: core.edit_count(each.mox), default=None)


def _leads_to(original: Mox, mox: Mox) -> bool:
    return mox is original or core.is_edit_of(mox, original)
