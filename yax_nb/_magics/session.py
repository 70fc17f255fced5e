"""What the magics remember from one cell to the next.

The session answers two questions: which Mox does a command mean (`choose`), and with which arguments does that run
(`look`)? A Mox holds no arrays, so its arguments come from a *source*: the followed trace, `%%yax` result or load that
it is, or is an edit of. Arguments can fill a device, so a source is kept only while the user has a use for it.
"""

import contextlib
import itertools
import re
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.cell.result import Loaded, Result
from yax_nb._magics.following import core, trained
from yax_nb._magics.following.pinned import Made, Pinned
from yax_nb._magics.following.subject import Look, listed
from yax_nb._magics.following.trace import FollowedTrace
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._query.language.tokens import did_you_mean, nearest
from yax_nb._rewrites.grouping.group import has_only_groups
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, Mox, require_root


class Session:
    """The state of the magics in one shell. `current` is what a command without `-m` works on."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Returns to the state in which nothing has been traced."""
        self.current: FollowedTrace | Pinned | None = None
        self._failed: str | None = None  # the text of the last `%yax trace`, until that has succeeded
        self._sources: list[FollowedTrace | Made] = []  # the traces and loads whose arguments a named Mox may need
        self._released: weakref.WeakSet[FollowedTrace] = weakref.WeakSet()  # earlier traces that a widget still shows
        self._last_result: Callable[[], Result | None] = lambda: None  # since the last trace, and held weakly
        self._said: tuple[Any, str] | None = None  # the cell and the text of the last "About ..." line

    def begin_trace(self, text: str) -> None:
        """Drops the current trace, so that no other model answers in the place of one whose trace fails."""
        self.current, self._failed = None, text

    def make_current(self, current: FollowedTrace | Pinned, namespace: Namespace) -> None:
        self.current, self._failed, self._last_result = current, None, lambda: None
        source = current if isinstance(current, FollowedTrace) else current.source
        self._remember(source if isinstance(source, FollowedTrace) else None, namespace)

    def note_result(self, result: Result) -> None:
        self._last_result = weakref.ref(result)

    def note_loaded(self, loaded: Loaded, namespace: Namespace) -> None:
        self._remember(Made("", loaded.subject, loaded.folder), namespace)
        self._last_result = lambda: None

    def _remember(self, source: FollowedTrace | Made | None, namespace: Namespace) -> None:
        """Adds `source` to the sources, and drops those that neither are current nor lead to a named Mox."""
        # `Out` keeps every Mox that was shown, so only a name of the user's keeps a trace's arguments alive.
        named = [value for _, value in namespace.own_items() if core.is_root(value)]
        kept = [
            each for each in self._sources if each is self.current or any(core.leads_to(each.mox, mox) for mox in named)
        ]
        # The other traces let go of their arguments, but can still be found for as long as a widget holds them.
        self._released.update(each for each in self._sources if isinstance(each, FollowedTrace))
        self._released.difference_update(each for each in (*kept, source) if isinstance(each, FollowedTrace))
        for each in self._released:
            each.release()
        self._sources = kept if source is None or any(each is source for each in kept) else [*kept, source]

    def look(self, name: str | None, namespace: Namespace, *, runs: bool, weights: str | None = None) -> Look:
        """Returns what a command works on, brought up to date with the notebook.

        `name` is the text after `-m`, and `weights` the Python after `-w`. A named edit of a trace gets arguments only
        if the command `runs` it, since migrating them takes time and memory.
        """
        chosen = self.choose(name, namespace)
        if isinstance(chosen, FollowedTrace):
            trace, look = chosen.follow()
            if trace is not chosen:
                self.make_current(trace, namespace)
            return trained.with_weights(look, weights, namespace) if weights else look
        look = _look_at(chosen, namespace, runs, weights or chosen.weights)
        # A pinned Mox stays what it was, also when its variable is assigned anew.
        if chosen.name.isidentifier() and namespace.names.get(chosen.name, chosen.value) is not chosen.value:
            caveat = f"This is still the earlier `{chosen.name}`. For the new one: `%yax use {chosen.name}`."
            return look._replace(caveat=f"{caveat} {look.caveat}".strip())
        return look

    def has_edits(self) -> bool:
        """Whether the current Mox is edited, or calls one that is."""
        mox = self.current.mox if self.current else None
        return mox is not None and (not has_only_groups(mox) or bool(recording_of(mox).foreign_plans))

    def name_of_last_result(self, namespace: Namespace, *, has_weights: bool) -> str | None:
        """Returns the result that a `save` or `compare` with no `-m` may mean."""
        if (last := self._last_result()) is None:
            return None
        results = {name: value for name, value in namespace.own_items() if type(value) is Result}
        if has_weights and any(value is not last for value in results.values()):
            raise YaxError(
                f"These weights may belong to {listed(sorted(results))}. Say which they were trained with, as in "
                f"`-m {next(reversed(results))}`."
            )
        # A result with no variable may still be a cell's value, which IPython keeps as `_3` or so.
        shown = (name for name in namespace.names if re.fullmatch(r"_\d+", str(name)))
        return next((name for name in (*results, *shown) if namespace.names[name] is last), None)

    def mox_to_save(self, mox: Mox, namespace: Namespace) -> Mox:
        """Returns `mox`, or if it only calls an edited Mox (itself or as a migrated model), that edited Mox."""
        called = recording_of(mox).foreign_plans
        if not called or not has_only_groups(mox):
            return mox
        known = [
            *(value for _, value in namespace.own_items() if core.is_root(value)),
            *(each.mox for each in self._sources),
            *(value.mox for _, value in namespace.own_items() if type(value) is Result),
        ]
        return next((each for each in known if set(recording_of(each).program.plans) == called), mox)

    def announce(self, look: Look, namespace: Namespace, *, is_quiet: bool) -> None:
        """Prints the "About ..." line, once for a run of commands in a cell. News is printed even if `is_quiet`."""
        running = namespace.shell.displayhook.exec_result
        cell = weakref.ref(running) if running else None  # weakly, since it will hold the cell's value
        is_repeat = cell is not None and self._said == (cell, look.about)
        if look.news or not (is_quiet or is_repeat):
            print(f"About {look.about}. {look.news}".rstrip(), flush=True)
            self._said = cell, look.about
        if look.caveat:
            print(look.caveat, file=sys.stderr)

    def peek(self, name: str | None, namespace: Namespace) -> Mox | None:
        """Returns the Mox for completion, which calls and traces nothing.

        Returns None if that is known to be outdated.
        """
        chosen = self.choose(name, namespace)
        return None if isinstance(chosen, FollowedTrace) and chosen.is_outdated() else chosen.mox

    def arguments_later(
        self, mox: Mox, namespace: Namespace, weights: str | None
    ) -> Callable[[], tuple[Any, Any, str]] | None:
        """Returns a function that gives the args and kwargs of `mox` with a note, or None if it cannot run.

        This is for a widget, which outlives its cell. So the function finds the arguments anew each time, and keeps
        none alive.
        """
        source = self._source_of(mox, namespace)
        if source is None or source.subject.obstacle():
            return None
        notebook = Namespace(namespace.shell)  # without the local names of a function, which would stay alive
        trace = source if isinstance(source, FollowedTrace) else None
        if isinstance(self.current, Pinned) and core.is_same(self.current.mox, mox):
            weights = weights or self.current.weights

        def arguments() -> tuple[Any, Any, str]:
            if (source := self._source_of(mox, notebook)) is None:
                what = f"`{trace.typed.text}` is another call by now" if trace else "its result has been replaced"
                raise YaxError(f"This tree cannot run, since {what}. Run its cell again.")
            look = _look_at(Pinned("this tree", mox, mox, source), notebook, True, weights)
            return *look.subject.arguments(), f"On {look.about.partition(', on ')[2]}. {look.caveat}".strip()

        return arguments

    def header_for(self, mox: Expr, shell: Any) -> tuple[str, str]:
        """Returns the first line of the `%%yax` cell that a widget offers, and a note for the user.

        The line names `mox`, which need not be current. If nothing else leads to it, it is given a variable.
        """
        namespace = Namespace(shell)
        names = (f"edited_{number}" if number > 1 else "edited" for number in itertools.count(1))
        target = next(name for name in names if name not in namespace.names)
        items = [(name, value) for name, value in namespace.own_items() if str(name).isidentifier()]
        # A result comes first, since it has arguments to run with.
        holders = [name for name, value in items if type(value) is Result and value.mox is mox]
        holders += [name for name, value in items if value is mox]
        if holders:
            return f"%%yax -m {holders[0]} -o {target}", ""
        if call := self._call_that_gives(mox):
            return f"%%yax -o {target} {call}", ""
        name = f"shown_{secrets.token_hex(2)}"  # not counted, or after a restart an old cell would find another model
        shell.user_ns[name] = mox
        return f"%%yax -m {name} -o {target}", f"No variable held this model, so `{name}` now does."

    def _call_that_gives(self, mox: Expr) -> str | None:
        """Returns the text of the current call, if tracing that now would give `mox` again."""
        trace = self.current
        if isinstance(trace, FollowedTrace) and trace.mox is mox and not trace.mox.edits:
            with contextlib.suppress(YaxError):  # it can no longer be evaluated
                if not trace.is_outdated() and not trace.typed.is_due_to_call:
                    return trace.typed.text
        return None

    def choose(self, name: str | None, namespace: Namespace) -> FollowedTrace | Pinned:
        """Returns what `-m NAME` gives, else the last `trace` or `use`, else the only Mox in the namespace."""
        if name is not None:
            return self.look_up(name, namespace)
        if self.current is not None:
            return self.current
        if self._failed is not None:
            raise YaxError(
                f"There is no current trace, since `%yax trace {self._failed}` failed. "
                "Put that right and run it again, or name a Mox with `-m` or `%yax use`."
            )
        # Several names for one Mox count once.
        names = list({id(value): name for name, value in namespace.own_items() if core.is_root(value)}.values())
        if len(names) == 1:
            return self.look_up(names[0], namespace)
        if names:
            raise YaxError(
                f"There are several Moxes here: {', '.join(sorted(names)[:8])}. "
                f"Choose one with `%yax use {min(names)}`, or for one command with `-m {min(names)}`."
            )
        results = [name for name, value in namespace.own_items() if type(value) is Result]
        other = f" For the result of `%%yax`, add `-m {results[-1]}`." if results else ""
        raise YaxError(f"Nothing has been traced yet. Start with `%yax trace model.apply(variables, x)`.{other}")

    def look_up(self, text: str, namespace: Namespace) -> Pinned:
        """Evaluates `text`, which must give a Mox, a `%%yax` result or the result of `%yax load`."""
        text = text.removeprefix("$")
        if text.isidentifier() and text not in namespace.names:
            names = [name for name, value in namespace.own_items() if core.is_root(value) or type(value) is Result]
            fix = did_you_mean(nearest(text, names)) or " Name a Mox or a `%%yax` result."
            raise YaxError(f"`{text}` is not defined.{fix}")
        value: Any = namespace.value_of(text)
        if isinstance(value, Result):
            return Pinned(text, value, value.mox, Made(text, value._subject))
        if isinstance(value, Loaded):
            return Pinned(text, value, value[0], Made(text, value.subject, value.folder))
        if not isinstance(value, Expr):
            raise YaxError(
                f"`{text}` is a {type(value).__name__}, and a Mox or a `%%yax` result is needed here. "
                "To make a Mox: `%yax trace model.apply(variables, x)`."
            )
        mox = require_root(value)
        return Pinned(text, value, mox, self._source_of(mox, namespace))

    def _source_of(self, mox: Mox, namespace: Namespace) -> FollowedTrace | Made | None:
        """Returns the trace or result with arguments that `mox` is, or is the fewest edits away from."""
        known: list[FollowedTrace | Made | None] = [
            *self._sources,
            *(Made(name, value._subject) for name, value in namespace.own_items() if type(value) is Result),
            self.current.source if isinstance(self.current, Pinned) else None,
        ]
        # A released trace gets its arguments back if its call is still the same.
        for each in [each for each in self._released if core.leads_to(each.mox, mox)]:
            with contextlib.suppress(YaxError):  # its call is another by now
                each.stay()
                known.append(each)
        found = [each for each in known if each and each.subject.call is not None and core.leads_to(each.mox, mox)]
        return max(found, key=lambda each: len(each.mox.edits), default=None)


def _look_at(pinned: Pinned, namespace: Namespace, runs: bool, weights: str | None) -> Look:
    """Returns the look of a pinned Mox, on `weights` if given, else with a reminder of any trained ones."""
    if weights:
        return trained.with_weights(pinned.look(runs=True, has_weights=True), weights, namespace)
    look = pinned.look(runs=runs)
    return trained.with_reminder(look, namespace) if runs else look
