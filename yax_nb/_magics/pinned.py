"""A Mox that the user has named, with `-m` or `%yax use`: it stays that very Mox."""

from dataclasses import dataclass
from typing import Any

from yax_nb._magics.script import Script
from yax_nb._magics.subject import Look, Subject, listed
from yax_nb._magics.trace import Trace
from yax_nb._tree.nodes import Mox


@dataclass(frozen=True)
class Made:
    """The subject of a `%%yax` result. It has arguments of its own, which the user trains apart from the call's."""

    name: str
    subject: Subject

    @property
    def mox(self) -> Mox:
        return self.subject.mox

    def stay(self) -> Look:
        changes = list(dict.fromkeys(name for watch in self.subject.watches for name in watch.changes()))
        caveat = changes and (
            f"{listed(changes)} changed after `{self.name}` was made, and it does not follow. Run its cell again, "
            f"or trace a call of `{self.name}.mox` with the arguments that you mean."
        )
        return Look(self.subject, f"`{self.name}.args`", caveat=caveat or "")


@dataclass(frozen=True)
class Pinned:
    name: str
    value: Any  # what the name gave
    mox: Mox
    source: Trace | Made | None  # of this Mox or of one that it edits: where its arguments come from

    def look(self, *, runs: bool) -> Look:
        alone, source = Subject(self.mox, None, Script(self.name)), self.source
        if source is None:
            return Look(alone, f"`{self.name}`")
        is_own, origin = source.mox is self.mox, source.subject.origin
        kind = "a trace" if is_own and isinstance(source, Trace) else "an edit"
        about = f"`{self.name}`, {kind} of `{origin}`" if origin else f"`{self.name}`"
        if not runs or source.subject.call is None:
            return Look(source.subject if is_own else alone, about)
        look = source.stay()
        if not is_own:
            subject = look.subject.migrated(self.mox, self.name, seed=0).subject
            return look._replace(subject=subject, about=f"`{self.name}`, on {look.about} migrated with seed 0")
        if isinstance(source, Trace):
            return look._replace(about=f"`{self.name}`, on {look.about}")
        return look._replace(about=f"{about}, on {look.about}")
