"""`%yax group`: the current trace with groups, which go along when it follows the notebook.

A group is an edit, and an edit would be lost at the next trace. So the grouped trace wraps the followed one, and
applies its pattern again whenever either has changed.
"""

import ast
from dataclasses import replace
from typing import Any

from yax_nb._magics.following.pinned import Pinned
from yax_nb._magics.following.reads import reads
from yax_nb._magics.following.snapshot import Snapshot
from yax_nb._magics.following.subject import Look, Subject
from yax_nb._magics.following.trace import FollowedTrace
from yax_nb._magics.following.typed_call import Watched
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.script import new_name
from yax_nb._magics.session import Session
from yax_nb._rewrites.grouping.group import NAMED_PATTERNS, group
from yax_nb._tree.nodes import Mox


class _TypedPattern:
    """The arguments of `group` as the line writes them, without the Mox."""

    def __init__(self, text: str, namespace: Namespace) -> None:
        self.text = repr(text) if text in NAMED_PATTERNS else text
        # Python parses the text as arguments of a call. The line break ends any comment in it.
        source = f"(lambda *args, **options: (args, options))({self.text}\n)"
        self._args, self._options = namespace.value_of(source)
        self._namespace, code = namespace, compile(source, "<pattern>", "eval", dont_inherit=True)
        self._watch = Watched(code, namespace.names, Snapshot().of(reads(code, namespace.names)))

    def now(self) -> "_TypedPattern":
        """Evaluates the text again if something that it reads has changed, as a function that is defined anew has."""
        return _TypedPattern(self.text, self._namespace) if self._watch.changes() else self

    def apply(self, mox: Mox) -> Mox:
        pattern, *examples = self._args or [None]
        return group(pattern, mox, *examples, **self._options)

    def python(self, mox: str) -> str:
        """Returns the call of `yax.group` for a script, on the Mox that `mox` names."""
        source = f"f({self.text}\n)"
        call: Any = ast.parse(source, mode="eval").body
        first, *others = (ast.get_source_segment(source, each) or "" for each in (*call.args, *call.keywords))
        return f"yax.group({', '.join([first, mox, *others])})"


class _Grouped(FollowedTrace):
    """A followed trace with one pattern grouped.

    It overrides all that uses the base's state, and leaves that to `inner`.
    """

    def __init__(self, inner: FollowedTrace, pattern: _TypedPattern) -> None:
        self._inner, self._pattern, self._name = inner, pattern, new_name("grouped")
        self.typed, self.mox = inner.typed, pattern.apply(inner.mox)
        self._adapt(inner.subject)

    def follow(self) -> tuple[FollowedTrace, Look]:
        inner, look = self._inner.follow()
        pattern = self._pattern.now()
        trace = self if inner is self._inner and pattern is self._pattern else _Grouped(inner, pattern)
        return trace, trace._look(look)

    def stay(self) -> Look:
        return self._look(self._inner.stay())

    def release(self) -> None:
        self._inner.release()
        self._adapt(self._inner.subject)

    def is_outdated(self) -> bool:
        return self._inner.is_outdated()

    def _look(self, look: Look) -> Look:
        self._adapt(look.subject)
        return look._replace(subject=self.subject, about=f"{look.about}, grouped by `{self._pattern.text}`")

    def _adapt(self, subject: Subject) -> None:
        """Takes over the arguments and the script of the inner trace's subject."""
        script = subject.script.then(f"{self._name} = {self._pattern.python(subject.script.mox)}")
        self.subject = replace(subject, mox=self.mox, script=replace(script, mox=self._name))


def group_current(text: str, name: str | None, namespace: Namespace, session: Session) -> Mox:
    """Groups the trace or Mox that the session has just looked at, and makes the result the current one."""
    pattern, chosen = _TypedPattern(text, namespace), session.choose(name, namespace)
    if isinstance(chosen, FollowedTrace):
        session.make_current(grouped := _Grouped(chosen, pattern), namespace)
        return grouped.mox
    mox = pattern.apply(session.look(name, namespace, runs=False).subject.mox)
    session.make_current(Pinned(pattern.python(chosen.name), mox, mox, chosen.source, chosen.weights), namespace)
    return mox
