"""What the magics remember from one cell to the next."""

from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.result import Result
from yax_nb._magics.scope import Scope
from yax_nb._magics.script import Script
from yax_nb._magics.subject import Subject
from yax_nb._query.tokens import did_you_mean, nearest
from yax_nb._tree.nodes import Expr, Mox, program_of


class Session:
    def __init__(self) -> None:
        self.current: Subject | None = None
        self._earlier: list[Subject] = []

    def forget(self) -> None:
        self.current, self._earlier = None, []

    def make_current(self, subject: Subject, scope: Scope) -> None:
        # `Out` keeps every Mox that was shown, so only a name of the user's keeps a trace's arguments alive.
        named = {id(value) for _, value in scope.own_items()} - {id(subject.mox)}
        self._earlier = [known for known in self._known() if id(known.mox) in named]
        self.current = subject

    def choose(self, name: str | None, scope: Scope) -> Subject:
        """What `-m NAME` gives, else the last `trace` or `use`, else the only Mox in the namespace."""
        if name is not None:
            return self.look_up(name, scope)
        if self.current is not None:
            return self.current
        names = list({id(value): name for name, value in scope.own_items() if _is_root(value)}.values())
        if len(names) == 1:
            return self.look_up(names[0], scope)
        if names:
            raise YaxError(
                f"There are several Moxes here: {', '.join(sorted(names)[:8])}. "
                f"Choose one with `%yax use {min(names)}`, or for one command with `-m {min(names)}`."
            )
        raise YaxError("Nothing has been traced yet. Start with `%yax trace model.apply(variables, x)`.")

    def look_up(self, text: str, scope: Scope) -> Subject:
        text = text.removeprefix("$")
        if text.isidentifier() and text not in scope.names:
            names = [name for name, value in scope.own_items() if _is_root(value) or type(value) is Result]
            fix = did_you_mean(nearest(text, names)) or " Name a Mox or a `%%yax` result."
            raise YaxError(f"`{text}` is not defined.{fix}")
        return self.subject_of(scope.value_of(text), text)

    def subject_of(self, value: Any, text: str) -> Subject:
        if isinstance(value, Result):
            return value._subject
        if not isinstance(value, Expr):
            raise YaxError(
                f"`{text}` is a {type(value).__name__}, and a Mox or a `%%yax` result is needed here. "
                "To make a Mox: `%yax trace model.apply(variables, x)`."
            )
        program_of(value)  # refuses a node inside a trace
        assert isinstance(value, Mox)
        known = (subject for subject in self._known() if subject.mox is value)
        return next(known, Subject(value, None, Script(text)))

    def with_arguments(self, subject: Subject, scope: Scope) -> Subject:
        """Finds arguments for a Mox that came without: those of its result, or of the trace that it edits."""
        if subject.call is not None:
            return subject
        results = [value._subject for _, value in scope.own_items() if type(value) is Result]
        known = [each for each in (*self._known(), *results) if each.call is not None]
        if same := [each for each in known if each.mox is subject.mox]:
            return same[0]
        if origins := [each for each in known if _is_edit_of(subject.mox, each.mox)]:
            closest = max(origins, key=lambda each: len(program_of(each.mox).program.edits))
            return closest.migrated(subject.mox, subject.script.mox, seed=0).subject
        return subject

    def _known(self) -> list[Subject]:
        return [self.current, *self._earlier] if self.current else self._earlier


def _is_root(value: Any) -> bool:
    # Not `isinstance`, which would wake any lazy proxy in the namespace.
    return type(value) is Mox and value._program is not None


def _is_edit_of(edited: Mox, original: Mox) -> bool:
    old = program_of(original)
    edits, count = program_of(edited).program.edits, len(old.program.edits)
    return len(edits) > count and edits[:count] == old.program.edits and edits[count].before is old.signature
