"""A Mox that the user has named, with `-m` or `%yax use`.

Unlike a followed trace it stays that very Mox when the notebook changes. To run, it borrows the arguments of its
source, and migrates them if it has more edits than that.
"""

from dataclasses import dataclass
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.following import core
from yax_nb._magics.following.subject import Look, Subject, listed
from yax_nb._magics.following.trace import FollowedTrace
from yax_nb._magics.script import Script
from yax_nb._tree.nodes import Mox


@dataclass(frozen=True)
class Made:
    """The subject of a `%%yax` result or of `%yax load`. It has arguments of its own, and does not follow the call."""

    name: str
    subject: Subject
    folder: str | None = None  # if it was loaded

    @property
    def mox(self) -> Mox:
        return self.subject.mox

    def stay(self) -> Look:
        """Returns its subject, with a caveat if the variables that it was made from have changed since."""
        changes = list(dict.fromkeys(name for watch in self.subject.watches for name in watch.changes()))
        name, mox, about = f"`{self.name}`", f"`{self.name}.mox`", f"`{self.name}.args`"
        if self.folder is not None:
            name, mox, about = "the loaded Mox", "it", f"the weights from {self.folder}"
        caveat = (
            f"{listed(changes)} changed after {name} was made, and it does not follow. Run its cell again, "
            f"or trace a call of {mox} with the arguments that you mean."
            if changes
            else ""
        )
        return Look(self.subject.fitted(), about, caveat=caveat)


@dataclass(frozen=True)
class Pinned:
    """A named Mox, and where it can get arguments."""

    name: str
    value: Any  # what the name gave
    mox: Mox
    source: FollowedTrace | Made | None  # of this Mox or of one that it edits: where its arguments come from
    weights: str | None = None  # the Python that `%yax use -w` was given

    def look(self, *, runs: bool, has_weights: bool = False) -> Look:
        """Returns the subject, and migrates arguments for it only if it `runs`.

        `has_weights` says that `-w` follows.
        """
        alone, source = Subject(self.mox, None, Script(self.name)), self.source
        if source is None:
            return Look(alone, f"`{self.name}`")
        # The source is either this Mox itself (`is_own`), or one that it is an edit of.
        is_own, origin = core.is_same(source.mox, self.mox), source.subject.origin
        kind = "a trace" if is_own and isinstance(source, FollowedTrace) else "an edit"
        about = f"`{self.name}`, {kind} of `{origin}`" if origin else f"`{self.name}`"
        if source.subject.call is None or not (runs or is_own):
            return Look(source.subject if is_own else alone, about)
        look = source.stay()
        if not runs:
            return look._replace(about=about)
        if not is_own:
            if core.has_loaded_edits(self.mox, source.mox) and not has_weights:
                raise YaxError(
                    f"The edits of `{self.name}` were loaded, and it is not known here with which weights. Name those: "
                    "`-w weights`."
                )
            subject, _, _ = look.subject.migrated(self.mox, self.name, seed=0)
            return look._replace(subject=subject, about=f"`{self.name}`, on {look.about} migrated with seed 0")
        if isinstance(source, FollowedTrace):
            return look._replace(about=f"`{self.name}`, on {look.about}")
        return look._replace(about=f"{about}, on {look.about}")
