"""One trace of a typed call, and whether it is still a trace of what that call is now.

New values of the arguments need no new trace. That is needed once their form, JAX's settings, or anything that the
function or a static argument leads to has changed. `follow` then traces again, and `stay` keeps the old Mox.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.following.core import CallArguments, FrozenCall, stateful_owner
from yax_nb._magics.following.snapshot import Snapshot
from yax_nb._magics.following.subject import Look, Subject, listed
from yax_nb._magics.following.typed_call import Evaluated, TypedCall
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._trace.arguments import jax_context
from yax_nb._trace.tracing import as_function, make_mox
from yax_nb._tree.nodes import Mox, walk

# The roots of a trace's snapshot, named as a message would: "the function changed".
_FUNCTION, _CLASSES, _STATICS = "the function", "the class of a module", "a static argument"


class FollowedTrace:
    """A typed call, its Mox, and all that tells whether the two still agree."""

    subject: Subject
    _frozen: FrozenCall | None  # the last arguments that fitted; None once they are released

    def __init__(self, typed: TypedCall, now: Evaluated) -> None:
        self.typed = typed
        self._module_types: tuple[type, ...] = ()
        self._shapes: tuple[Any, ...] = ()  # the weights of a module that was called without any
        frozen = self._freeze(now)
        before = Snapshot().of(*self._roots(now, frozen))
        function, args = as_function(now.fn, *now.call)
        self.mox = make_mox(function, weights=now.weights)(*args, **now.call.kwargs)
        if stateful_owner(now.fn) is None:  # `as_function` has put any weights before the user's arguments
            self._shapes = args[: len(args) - len(now.call.args)]
        # What the model itself changes as it runs, such as a counter, must not look like a change of the user's.
        scratch = before.written(*self._roots(now, frozen))
        typed.settle(scratch)
        # Only the trace knows the classes that a library's model is built of.
        kinds = (node.module_ty for node in walk(self.mox) if isinstance(node, Mox))
        self._module_types = tuple(dict.fromkeys(filter(None, kinds)))
        frozen = self._freeze(now)
        self._snapshot = Snapshot(scratch).of(*self._roots(now, frozen))
        self._form, self._context = frozen.form(self.mox), jax_context()
        self._adopt(now, frozen)

    def follow(self) -> tuple["FollowedTrace", Look]:
        """Returns the trace of the call as it is now, which is this one with new values or a new one, and its look."""
        changes, about = self.typed.check(since=self._version), f"`{self.typed.text}`"
        with self._explained("evaluated", changes):
            now = self.typed.evaluate()
            frozen = self._freeze(now)
        if (reason := self._misfit(now, frozen, changes)) is None:
            self._adopt(now, frozen)
            return self, Look(self.subject, about, _looked_again(changes))
        with self._explained("traced", changes):
            trace = FollowedTrace(self.typed, now)
        return trace, Look(trace.subject, about, f"Traced again: {reason}.")

    def stay(self) -> Look:
        """Returns this very Mox, with the call's present arguments if they still fit it, and else with its last."""
        text = self.typed.text
        changes = self.typed.check(since=self._version)
        try:
            now = self.typed.evaluate()
            frozen = self._freeze(now)
        except Exception as error:
            reason: str | None = f"`{text}` can no longer be evaluated ({_summary(error)})"
        else:
            if (reason := self._misfit(now, frozen, changes)) is None:
                self._adopt(now, frozen)
                return Look(self.subject, f"the arguments of `{text}`", _looked_again(changes))
        fix = f"For the model of now: `{self.typed.line}`, and no `-m`."
        if self._frozen is None:
            raise YaxError(f"This Mox has lost its arguments, since {reason}. {fix}")
        subject = replace(self.subject, call=self._frozen.thaw())
        if subject.fitted().mox is not self.mox:
            raise YaxError(f"This Mox is a trace of `{text}` with settings that have been changed in place. {fix}")
        caveat = f"It keeps its earlier arguments, since {reason}. {fix}"
        return Look(subject, f"earlier arguments of `{text}`", caveat=caveat)

    def release(self) -> None:
        """Lets go of the arguments, which may be large. `stay` finds them again while the call is the same."""
        self.subject, self._frozen = replace(self.subject, call=None), None
        self.typed.release()

    def is_outdated(self) -> bool:
        """Whether a new trace is needed, as far as can be told without calling a function of the user's."""
        self.typed.check(since=self._version)
        if self.typed.is_due_to_call:
            return False
        with self._explained("evaluated", []):
            now = self.typed.evaluate()
            return self._misfit(now, self._freeze(now), []) is not None

    def _whole_call(self, now: Evaluated) -> CallArguments:
        """Returns the arguments as the Mox takes them, with any model or shapes of weights in front."""
        owner = stateful_owner(now.fn)
        leading = self._shapes if owner is None else (owner,)
        return CallArguments((*leading, *now.call.args), now.call.kwargs)

    def _freeze(self, now: Evaluated) -> FrozenCall:
        return FrozenCall(self._whole_call(now))

    def _roots(self, now: Evaluated, frozen: FrozenCall) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the arguments for `Snapshot.of`: all that a trace depends on, but for the form of its arguments."""
        is_argument = stateful_owner(now.fn) is not None
        function = getattr(now.fn, "__func__", None) if is_argument else now.fn
        return {_FUNCTION: function, _CLASSES: self._module_types}, {_STATICS: frozen.statics()}

    def _misfit(self, now: Evaluated, frozen: FrozenCall, changes: list[str]) -> str | None:
        """Returns why the call needs a new trace, or None. `changes` are the variables to blame, if any."""
        inside = self._snapshot.changes(self._snapshot.of(*self._roots(now, frozen)))
        if inside or frozen.form(self.mox) != self._form:
            names = changes or [name for name in inside if name not in (_FUNCTION, _CLASSES, _STATICS)]
            return f"{listed(names) if names else next(iter(inside), 'an argument')} changed"
        return None if jax_context() == self._context else "JAX's settings changed"

    def _adopt(self, now: Evaluated, frozen: FrozenCall) -> None:
        """Makes these arguments, which fit the trace, the subject's."""
        call, script = self._whole_call(now), now.script
        # The Mox takes a model or its weights first, so the script's arguments move up by one.
        if len(call.args) > len(now.call.args):
            moved = {key + 1 if isinstance(key, int) else key: text for key, text in script.arguments.items()}
            script = replace(script, arguments={0: self.typed.owner_text(now.fn), **moved})
        self.subject = Subject(self.mox, call.in_own_containers(), script, self.typed.text, self.typed.watches)
        self._frozen, self._version = frozen, self.typed.version

    @contextlib.contextmanager
    def _explained(self, done: str, changes: list[str]) -> Iterator[None]:
        """Says in any error that it comes from the current call, which the user has not typed in this cell."""
        try:
            yield
        except Exception as error:
            cause = f", since {listed(changes)} changed" if changes else ""
            raise YaxError(
                f"The current call, `{self.typed.text}`, can no longer be {done}{cause}.\n{_summary(error)}\n"
                f"Put that right, or trace another call. `{self.typed.line}` shows the whole error."
            ) from error


def _looked_again(changes: list[str]) -> str:
    return f"Looked again: {listed(changes)} changed." if changes else ""


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def trace(text: str, namespace: Namespace, weights: str | None = None) -> FollowedTrace:
    """Evaluates and traces the call in `text`. `weights` is the text after `--weights`."""
    typed = TypedCall(text, namespace, weights)
    return FollowedTrace(typed, typed.evaluate())
