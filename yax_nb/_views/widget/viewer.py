"""The widget that `show` returns. It keeps Python and the page in step, and leaves all answers to `ViewerSession`."""

import secrets
from typing import Any

import anywidget
import pandas as pd
import traitlets
from IPython.display import display

from yax_nb._analyse.sweep.ranking import as_numbers
from yax_nb._errors import YaxError
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath
from yax_nb._tree.nodes import Expr
from yax_nb._views.html import asset, to_html
from yax_nb._views.widget.heat import choose_column
from yax_nb._views.widget.session import ViewerSession
from yax_nb._views.widget.tensors import Arguments, TensorPanel

# The methods of `ViewerSession` that the page may call.
_CALLS = frozenset({"page", "children", "details", "tensor", "graph", "locate", "starter", "swept"})


class _Selection(traitlets.TraitType):
    """A trait that takes any selection, and holds its nodes."""

    default_value = ()

    def validate(self, viewer: "Viewer", value: Any) -> tuple[Expr, ...]:
        if value is None or (isinstance(value, tuple) and not value):
            return ()
        return select(value, viewer._live().index.root)


class Viewer(anywidget.AnyWidget):
    """A live tree table.

    Attributes:
        query: the text in the query box. Set it, or observe it as the user types.
        selected: the nodes picked by clicking. Set it to any selection to reveal that.
    """

    # Text and not paths: anywidget would watch a path, and so keep every widget alive.
    _esm = asset("widget.js")
    _css = asset("widget.css")

    query = traitlets.Unicode().tag(sync=True)
    selected = _Selection()
    _picked = traitlets.List(traitlets.Unicode()).tag(sync=True)  # `selected`, as keys of rows
    _opening = traitlets.Dict().tag(sync=True)  # see `ViewerSession.opening`
    _token = traitlets.Unicode().tag(sync=True)  # the model's id, which also marks the static trees that the page hides

    _session: ViewerSession | None = None  # None once it is closed

    def __init__(
        self,
        mox: Expr,
        selection: Any = None,
        column: str | None = None,
        arguments: Arguments | None = None,
        tokens: Any = None,
    ) -> None:
        # A query goes in the box, a DataFrame may give a heat column, a node is revealed, and other nodes are marked.
        is_frame = isinstance(selection, pd.DataFrame)
        if column is not None and not is_frame:
            raise YaxError("`column` names a column of a DataFrame: `show(mox, stats(...)(*args), column=...)`.")
        is_query = isinstance(selection, str | XPath)
        nodes = None if selection is None or is_query else select(selection, mox)
        if is_frame:
            selection, changes = as_numbers(selection)
            column = choose_column(selection, next(iter(changes), None) if column is None else column)
        node = selection if isinstance(selection, Expr) else None
        session = ViewerSession(
            mox,
            given=None if column or node else nodes,
            frame=selection if column else None,
            variables=selection.variables if isinstance(selection, XPath) else {},
            tensors=TensorPanel(arguments, tokens) if arguments else None,
        )
        query = str(selection) if is_query else ""
        heat = session.heat(column)
        first = heat.hottest if heat else node
        picked = [] if first is None else [str(session.index.numbers[first])]
        opening = session.opening(query, column, picked)
        # Nothing above has opened a comm, so a refusal leaves no widget behind.
        self._session = session
        token = secrets.token_hex(16)
        super().__init__(
            model_id=token, _token=token, query=query, _opening=opening, _picked=picked, layout={"width": "100%"}
        )
        self.on_msg(Viewer._answer)

    @property
    def matches(self) -> tuple[Expr, ...]:
        """The highlighted nodes. Raises `QueryError` if the query in the box is malformed."""
        return self._live().find(self.query).nodes or ()

    def close(self) -> None:
        """Removes the widget from the page, and lets go of the Mox."""
        if self._session is not None:
            self.selected = ()
            self._session = None
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        return repr(self._session.index.root) if self._session else "A closed yax_nb widget"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        if self._session is None:
            return {"text/plain": repr(self)}
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, "text/html": self._static_tree()}, metadata

    def _ipython_display_(self, **_: Any) -> None:
        """Displays two outputs: a static tree, and the live one, which hides the first once it is drawn.

        With one output, a reopened notebook would prefer the widget, find it gone, and show an error.
        """
        if self._session is None:
            display({"text/plain": repr(self)}, raw=True)
            return
        static = f'<div class="yax-stand-in yax-for-{self._token}">{self._static_tree()}</div>'
        display({"text/plain": repr(self), "text/html": static}, raw=True)
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        display({**data, "text/plain": ""}, metadata=metadata, raw=True)

    def _static_tree(self) -> str:
        session = self._live()
        try:
            marked = self.matches
        except YaxError:  # the widget itself shows the mistake
            marked = ()
        heat = session.heat(self._opening["page"]["view"]["column"])
        return to_html(session.index.root, (*marked, *self.selected), heat)

    def _live(self) -> ViewerSession:
        if self._session is None:
            raise YaxError("This widget is closed. Call `show` for a new one.")
        return self._session

    def _nodes_picked(self) -> set[Expr]:
        return {node for key in self._picked for node in self._live().nodes_of(key)}

    @traitlets.observe("_picked")
    def _follow_page(self, _: Any) -> None:
        self.selected = self._nodes_picked()

    @traitlets.observe("selected")
    def _follow_python(self, _: Any) -> None:
        if set(self.selected) != self._nodes_picked():
            self._picked = [str(self._live().index.numbers[node]) for node in self.selected]

    def _answer(self, request: dict[str, Any], _buffers: Any) -> None:
        """Answers one request of the page. It replies even if that fails, so that the page is not left waiting."""
        if request.get("name") not in _CALLS:
            return
        reply = {"id": request["id"]}
        try:
            reply["result"] = getattr(self._live(), request["name"])(**request["args"])
        except YaxError as mistake:
            reply["error"] = str(mistake)
        except Exception as fault:
            reply["error"] = f"{type(fault).__name__}: {fault}"
            raise
        finally:
            self.send(reply)
