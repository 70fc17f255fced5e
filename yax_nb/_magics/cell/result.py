"""What `%%yax` and `%yax load` return."""

from dataclasses import dataclass
from typing import Any, Self

from yax_nb._magics.cell.report import Report
from yax_nb._magics.following.subject import Subject
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import HasMox


@dataclass(frozen=True, eq=False, repr=False)
class Result(HasMox):
    """An edited model and how it compares with the original. Shows as its report.

    It goes wherever a Mox does, and is called as its Mox is.

    Attributes:
        mox: the edited Mox.
        weights: the weights that it takes; for a model that holds them, a new model. None if the function takes none.
        output: what the edited model returned, or None if it was not run or ran out of memory.
        baseline: what the original returned, or None if it was not run or ran out of memory.
        report: the comparison, with its figures as attributes.
        code: the same edits as Python, for a script.
    """

    mox: Mox
    weights: Any
    output: Any
    baseline: Any
    report: Report
    code: str
    _subject: Subject

    @property
    def args(self) -> tuple[Any, ...] | None:
        """The call's positional arguments, with every weight in them migrated. None if they are not known."""
        return self._subject.call.args if self._subject.call else None

    @property
    def kwargs(self) -> dict[str, Any] | None:
        """As `args`, for the keyword arguments."""
        return dict(self._subject.call.kwargs) if self._subject.call else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.mox(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


class Loaded(tuple[Mox, Any]):
    """The `(edited, weights)` of `%yax load`. It shows nothing, since the magic has printed a line."""

    subject: Subject
    folder: str
    summary: str

    def __new__(cls, edited: Mox, weights: Any, subject: Subject, folder: str, summary: str) -> Self:
        loaded = super().__new__(cls, (edited, weights))
        loaded.subject, loaded.folder, loaded.summary = subject, folder, summary
        return loaded

    def __repr__(self) -> str:
        return self.summary

    def _ipython_display_(self) -> None:
        """Displays nothing, where IPython would show the repr."""
