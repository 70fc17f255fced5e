"""The kinds of thing that an edit can do at a call, and what it is given there. Their base is in `frames.py`.

| Subclass | Writes | So that |
|---|---|---|
| `Around` | `run` | it runs in the match's node, and may call `visit.original` |
| `Descending` | `run`, `inherit` | it also has a turn at every module that is called inside |
| `Instead` | `run` | the match is gone, and a function's node stands in its place |
| `ModuleInstead` | `run` | the match is an equation, and a new module stands in its place |
| `Rebuild` | `rebuild` | every call of the module goes to a changed twin |
| `Renew` | `rebuild`, `run` | every call goes to another module, which earlier edits do not concern |
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple, Protocol

from yax_nb._frameworks.interface import Args, Host, Kwargs
from yax_nb._trace.frames import Action, Frame, Hit, Plan
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.stack import CallStack
from yax_nb._tree.symbols import path_text


class Runner(Protocol):
    """What an action may ask of the recorder."""

    stack: CallStack
    extra_inputs: dict[Plan, Args]

    def module(self, host: Host, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call that gets a module's node."""

    def function(
        self, label: str, step: Hashable, fn: Callable[..., Any], args: Args, kwargs: Kwargs, **notes: Any
    ) -> Any:
        """Makes a call that gets a function's node. `step` names it, and `notes` are fields of its frame."""

    def stand_in(self, hit: Hit, frame: Frame, host: Any, inner: Inner, args: Args, kwargs: Kwargs) -> Any:
        """Runs an action in a function's node, where the call `frame` or one of its equations would have been."""

    def as_before(self, owner: Frame, step: Hashable | None, base: Inner) -> Inner:
        """Returns `base`, to be run from inside an edit but credited to the code that `owner` had before it.

        With no `step` it runs under the owner's names. With one it gets names below the open frame's, and later edits
        of its equations apply.
        """

    def adding(self, step: Hashable, action: Action | None = None) -> AbstractContextManager[None]:
        """Credits equations to the running edit, although they are spliced in among the original's."""


class Visit(NamedTuple):
    """What an action is given at a match."""

    recorder: Runner
    frame: Frame  # the matched call; for an equation, its owner
    host: Any  # a `Host`; for an equation that of its owner, and None if that is no module
    args: Args
    kwargs: Kwargs
    inner: Inner  # makes the call as the earlier edits left it
    hit: Hit

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Makes the matched call, as the earlier edits left it."""
        return self.inner(self.host, args, kwargs)

    def isolated(self, inner: Inner | None = None) -> Isolated:
        """Returns the call as a pure function, for a JAX transform."""
        return Isolated(inner or self.inner, self.host, self.args, self.kwargs)

    @property
    def where(self) -> str:
        """The match's path, for an error message."""
        return path_text(self.frame.path) or "the top level"


class Running(Action):
    """An action that has code to run at its match."""

    source: Any = None  # the user's callable, for `yax.source`
    watched: CodeType | None = None  # if the match is a function and it gets the user's call: that function's code

    def run(self, visit: Visit) -> Any:
        """Returns what the match is to return."""
        raise NotImplementedError

    def takes_call(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        """Whether it goes with this call of `watched`. If not, it gets the equation's operands."""
        return True

    def takes_scalars(self, arrays: int) -> bool:
        """Whether it gets a function's scalar operands too, beside so many arrays."""
        return False

    def fit(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments of the node that stands in for the match."""
        return args, kwargs


class Around(Running):
    """Runs inside the match's node, and may call `visit.original`."""


class Descending(Around):
    """Runs around the match, and also has a turn at every module that is called inside it."""

    def inherit(self, host: Host, inner: Inner, stack: CallStack) -> tuple[Host, Inner]:
        """Returns the host and the function with which a module inside the match is to be called."""
        return host, inner


class Instead(Running):
    """Takes the match away, and runs in a function's node in its place."""


class ModuleInstead(Instead):
    """Its `run` is one call of a new module, which needs no function's node around it."""


class Rebuild(Action):
    """Sends every call of a module to a changed twin of it."""

    def rebuild(self, host: Host) -> Host:
        return host

    def keeps_variables(self) -> bool:
        """Whether the module can be set up as it was, because its own variables keep their places and shapes."""
        return False


class Renew(Rebuild, Running):
    """Sends every call of a module to another module, to which earlier edits do not apply."""
