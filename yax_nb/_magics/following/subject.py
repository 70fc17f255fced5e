"""What a magic works on: a Mox, the arguments to run it with, and the Python that gives both."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from yax_nb._errors import YaxError
from yax_nb._magics.following.core import CallArguments, Original, stateful_owner
from yax_nb._magics.following.typed_call import EXAMPLE, Watched
from yax_nb._magics.script import Script
from yax_nb._trace.recording import recording_of
from yax_nb._trace.traces import traces_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, Weight
from yax_nb._weights.locating import weight_places
from yax_nb._weights.migration import migrate_arguments

MAX_NAMES = 4


@dataclass(frozen=True)
class Subject:
    """A Mox, the arguments to run it with, and the script that gives both."""

    mox: Mox
    call: CallArguments | None  # None for a Mox that was made outside the magics
    script: Script
    origin: str | None = None  # the text of the CALL that it was traced or edited from
    watches: tuple[Watched, ...] = ()  # of what that CALL read, when it gave the arguments
    original: Original | None = None  # what `%yax compare` compares an edited Mox with

    def obstacle(self) -> str | None:
        """Returns why it cannot be run and what to do about that, or None if it can."""
        if self.call is None:
            return "its arguments are not known. Trace a call of the Mox: `%yax trace mox(variables, x)`"
        if None in self.script.arguments.values():
            return f"the module was traced without weights. Trace {EXAMPLE}"
        obstacle = self.call.obstacle()
        return f"{obstacle}. Trace the call again with real arrays" if obstacle else None

    def arguments(self) -> CallArguments:
        """Returns a copy of the arguments that is safe to run with. Raises if there is an `obstacle`."""
        if obstacle := self.obstacle():
            raise YaxError(f"This command runs the model, but {obstacle}.")
        assert self.call is not None
        return self.call.copy()

    def fitted(self) -> "Subject":
        """Returns it with the trace for its arguments of now, since a result's model may have been changed in place."""
        return self if self.call is None else replace(self, mox=traces_of(self.mox).prepare(*self.call)[0].mox)

    def original_of(self, edited: CallArguments) -> Original | None:
        """Returns what an edit of this Mox is compared with: the start of the chain of edits."""
        if self.call is None or self.obstacle():
            return None
        if self.original and self.original.settings == self.call.settings():
            return self.original._replace(settings=edited.settings())
        arrays = self.call.arrays()
        paths = (w.argument for w in self.mox.weights if w.argument and not np.isscalar(arrays[w.argument]))
        return Original(self.mox, {path: weakref.ref(arrays[path]) for path in paths}, edited.settings())

    def migrated(self, edited: Mox, name: str, seed: int) -> tuple["Subject", Any, "WeightChanges"]:
        """Carries the arguments over to an edit of this Mox, which the script calls `name`.

        Returns the new subject, its weights, and how those differ from the old ones.
        """
        # If the arguments are not known, their shapes stand in, so that the report can still count weights.
        before = self.call or CallArguments(*recording_of(self.mox).signature.abstract())
        since = self.mox if self.mox.edits else None
        args, kwargs, weights = migrate_arguments(edited, *before, jax.random.key(seed), since=since)
        after = CallArguments(tuple(args), dict(kwargs))
        plans = recording_of(edited).program.plans[len(self.mox.edits) :]
        # The script migrates each argument whose arrays have changed, and each model that holds its weights.
        old, new = before.identities(), after.identities()
        changed = {path[0] for path, _ in old.items() ^ new.items()}
        with_weights = {place[0] for place in weight_places(recording_of(edited))}
        holders = [
            key
            for key, value in after.by_key.items()
            if key in changed or (key in with_weights and stateful_owner(value) is not None)
        ]
        if any(plan.mirrors for plan in plans):
            script = replace(self.script, mox=name, arguments={}, can_run=False).then(
                f"# Now `yax.migrate({name}, params)`, and make the optimiser's state anew from the result."
            )
        else:
            replaces_weights = any(plan.vacated and plan.fresh for plan in plans)
            script = self.script.migrated(name, holders, seed, needs_since=since is not None or replaces_weights)
        call = None if self.call is None or any(plan.extra_inputs for plan in plans) else after
        changes = _changes(_by_identity(self.mox, old), _by_identity(edited, new))
        return replace(self, mox=edited, call=call, script=script, original=self.original_of(after)), weights, changes


class Look(NamedTuple):
    """A subject, and what the user is told about it."""

    subject: Subject
    about: str  # names the subject, as in "About `model(x)`."
    news: str = ""  # a sentence, if the notebook has changed and the subject with it
    caveat: str = ""  # if the notebook has changed and the subject has not


def listed(names: Sequence[str]) -> str:
    """Returns a text such as "`a`, `b` and `c`". There must be at least one name."""
    words = [f"`{name}`" for name in names[:MAX_NAMES]]
    *first, last = [*words, f"{len(names) - MAX_NAMES} more"] if len(names) > MAX_NAMES else words
    return f"{', '.join(first)} and {last}" if first else last


class WeightChanges(NamedTuple):
    """What became of the weights in an edit. The report prints the names of these fields."""

    kept: tuple[Weight, ...]
    added: tuple[Weight, ...]
    dropped: tuple[Weight, ...]


def _by_identity(mox: Mox, identities: dict[KeyPath, int]) -> dict[Hashable, Weight]:
    # A replacement may put a new array under an old name and shape.
    return {(w.collection, w.path, identities.get(w.argument or ())): w for w in mox.weights}


def _changes(old: dict[Hashable, Weight], new: dict[Hashable, Weight]) -> WeightChanges:
    return WeightChanges(
        kept=tuple(weight for key, weight in new.items() if key in old),
        added=tuple(weight for key, weight in new.items() if key not in old),
        dropped=tuple(weight for key, weight in old.items() if key not in new),
    )
