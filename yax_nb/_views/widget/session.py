"""The kernel's answers to the page. js/src/protocol.ts has the shape of each.

A request carries the whole view that it is about, so one widget can be on show in several places.
"""

import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from IPython.core.getipython import get_ipython

from yax_nb._analyse.sweep.ranking import OVER, SWEEP
from yax_nb._errors import YaxError
from yax_nb._query.engine.document import document_of
from yax_nb._query.selection import select
from yax_nb._tree.naming import is_attention, kind_of, quote
from yax_nb._tree.nodes import Expr, is_module, walk
from yax_nb._tree.symbols import path_text, shape_of
from yax_nb._views import rows
from yax_nb._views.graph.drawing import draw
from yax_nb._views.graph.plan import DrawingPlan, glue_around
from yax_nb._views.outline import SCREENFUL, Entry, Outline, OutlineIndex
from yax_nb._views.widget.details import MAX_ITEMS, details, like
from yax_nb._views.widget.heat import Heat, heat_columns
from yax_nb._views.widget.search import SearchResult, search
from yax_nb._views.widget.tensors import TensorPanel

Json = dict[str, Any]

READY_ROWS = 150  # sent ahead, so that they unfold while the kernel is busy
UNCHANGED = "wrap(lambda original, *args, **kwargs: original(*args, **kwargs))"  # the replacement in a starter cell


class _Scene(NamedTuple):
    """All that is worked out for one view. The last one is kept, since most requests are about the same view."""

    view: Json  # the query, the switches, the heat column and the pinned rows, as the page sends them
    outline: Outline
    found: SearchResult
    matches: list[int]  # the numbers of the nodes found, in order
    heat: Heat | None


def _title(node: Expr) -> str:
    return ": ".join(dict.fromkeys(filter(None, rows.name_and_type(node))))


class ViewerSession:
    """Answers the requests of one widget. The methods that the page may call are listed in `viewer._CALLS`."""

    def __init__(
        self,
        root: Expr,
        given: tuple[Expr, ...] | None,
        frame: Any,
        variables: Mapping[str, Any],
        tensors: TensorPanel | None,
    ) -> None:
        """`given` nodes are the matches while the query is empty. `frame` holds the heat columns."""
        index = OutlineIndex(root)

        @functools.lru_cache(1)
        def find(query: str) -> SearchResult:
            return search(query, index, variables) if query.strip() else SearchResult(given)

        @functools.cache
        def heat(column: str | None) -> Heat | None:
            return None if column is None else Heat(frame, column, index)

        self.index, self.find, self.heat, self._frame = index, find, heat, frame
        self._tensors = tensors
        self._scene: _Scene | None = None

    def nodes_of(self, key: str) -> tuple[Expr, ...]:
        """Returns the nodes of the row `key`: one, or all those of a group."""
        first, _, rest = key.partition("-")
        if not rest:
            return (self.index.nodes[int(first)],)
        # The key of a group may come from another view than the current one.
        outlines = [self._scene.outline] if self._scene else []
        outlines += [Outline(self.index), Outline(self.index, primitives=True)]
        entries = (outline.find(key)[-1] for outline in outlines)
        return next((entry.nodes for entry in entries if entry.key == key), self.nodes_of(first))

    def opening(self, query: str, column: str | None, picked: Sequence[str]) -> Json:
        """Returns the widget's first state, which the page draws without asking. `picked` are the keys of rows."""
        view = {
            "query": query,
            "primitives": not self.index.modules,
            "only": False,
            "column": column,
            "pinned": list(picked),
        }
        scene = self._look(view)
        opened = scene.outline.opening()
        keys = [entry.key for entry in opened]
        page = self.page(view, keys, reveal=picked[-1] if picked else None, match=0, spread=True)
        sent = sum(map(len, page["lists"].values()))
        page["lists"] |= self._lists(scene, scene.outline.breadth_first(opened, READY_ROWS - sent))
        return {
            "page": page,
            "open": keys,
            "summary": rows.summary(self.index),
            "columns": heat_columns(self._frame) if scene.heat else [],
            "details": self.details(picked[-1], column) if picked else None,
            "sweep": self._frame.attrs.get(SWEEP) if scene.heat else None,
        }

    def page(
        self,
        view: Json,
        open: list[str],
        reveal: str | None = None,
        match: int | None = None,
        spread: bool = False,
        keep: Sequence[str] = (),
        fresh: bool = False,
    ) -> Json:
        """Returns the rows to display: the children of the `open` rows, and of those that must open as well.

        Rows open to show the row `reveal`, or else the match numbered `match`; to show more matches, with `spread`; and
        to show the rows `keep`. With `fresh` the query is answered anew, since its variables may have changed.
        """
        if fresh:
            self.find.cache_clear()
            self._scene = None
        try:
            scene, error = self._look(view), ""
        except YaxError as mistake:
            scene, error = self._look({**view, "query": ""}), str(mistake)
        outline = scene.outline
        if reveal is None and match is not None and scene.matches:
            reveal = str(scene.matches[match % len(scene.matches)])
        # Find the rows that must open, and then walk down through all open ones.
        *revealed, target = outline.find(reveal) if reveal else [outline.root]
        if spread:
            revealed += self._spread(scene)
        revealed += (entry for key in keep for entry in outline.find(key)[:-1])
        wanted = {*open, *(entry.key for entry in revealed)}
        opened = [outline.root]
        for entry in opened:  # it grows as it is read
            opened += (child for child in outline.children(entry) if child.key in wanted)
        count = None if scene.found.nodes is None else len(scene.matches)
        hottest = scene.heat.hottest if scene.heat else None
        return {
            "view": scene.view,
            "root": self._row(scene, outline.root, self.index.root),
            "lists": self._lists(scene, opened),
            "revealed": list(dict.fromkeys(entry.key for entry in revealed)),
            "target": target.key if reveal else reveal,
            "found": {"count": count, "note": scene.found.note, "error": error},
            "heatNote": scene.heat.note if scene.heat else "",
            "hottest": None if hottest is None else str(self.index.numbers[hottest]),
        }

    def children(self, view: Json, key: str) -> Json:
        """Returns the rows below `key`, and some below those in advance."""
        scene = self._look(view)
        entry = scene.outline.find(key)[-1]
        return self._lists(scene, [entry, *scene.outline.breadth_first([entry], READY_ROWS)])

    def details(self, key: str, column: str | None) -> Json:
        """Returns what the panel says about the row `key`."""
        node, *others = self.nodes_of(key)
        heat = self.heat(column)
        return details(node, self.index) | {
            "key": key,
            "note": f"The first of the {len(others) + 1:,} nodes in this row." if others else "",
            "measured": heat.table(node, MAX_ITEMS) if heat else None,
            "drawable": self._tensors.kinds(node) if self._tensors else [],
        }

    def tensor(self, key: str, kind: str, index: int | None, axes: list[Any] | None, at: Any = None) -> Json:
        """Returns a picture of one of a node's arrays. See `TensorPanel.draw`."""
        if self._tensors is None:
            raise YaxError("This widget has no arguments to run the model with. Pass them: `show(mox, args=...)`.")
        return self._tensors.draw(self.nodes_of(key)[0], kind, index, axes, at)

    def swept(self, xpath: str, iteration: int, position: list[int]) -> Json:
        """Returns the row for a cell of a sweep's heat map, and what to draw there: a head, or else the output."""
        key, over = self.locate(xpath), self._frame.attrs[OVER]
        node = self.nodes_of(key or "0")[0]
        at = {axis % len(shape_of(node.outputs[0].value)): index for axis, index in zip(over, position)}
        is_head = is_attention(node) and set(at) <= {0, 1, 2}
        # The weights are (batch, head, query, key), where the result is (batch, query, head, size).
        at = {(0, 2, 1)[axis]: index for axis, index in at.items()} if is_head else at
        # Each scan around the node puts an axis in front, and `iteration` counts through all of those.
        lengths = [outer.params["length"] for outer in node._ancestry if outer.tag == "scan"]
        steps = np.unravel_index(max(iteration, 0), lengths) if lengths else ()
        at = dict(enumerate(map(int, steps))) | {len(lengths) + axis: index for axis, index in at.items()}
        return {"key": key, "kind": "Attention" if is_head else "Output", "at": list(at.items())}

    def starter(self, keys: list[str]) -> Json:
        """Returns a `%%yax` cell for the selected rows, which runs as it is and changes nothing yet."""
        nodes = sorted({node for key in keys for node in self.nodes_of(key)}, key=self.index.numbers.__getitem__)
        shell, mox = get_ipython(), nodes[0]._root
        if shell is None:
            raise YaxError("`%%yax` needs IPython. Here, copy the XPath and pass it to `yax.sub`.")
        rules = "".join(f"{xpath} -> {UNCHANGED}\n" for xpath in _queries(_editable(nodes), mox))
        if shell.find_cell_magic("yax") is None:
            shell.run_line_magic("load_ext", "yax_nb")
        header, note = shell.magics_manager.registry["YaxMagics"].session.header_for(mox, shell)
        return {"text": f"{header}\n{rules}", "note": note}

    def graph(self, query: str, key: str, depth: int | None, around: bool = False, column: str | None = None) -> Json:
        """Returns the graph of the row `key` as SVG, with a title and links to the modules above it.

        With `around`, and for a leaf, it shows the small operations that share a box with the node, or else its parent.
        """
        node, matches = self.nodes_of(key)[0], self.find(query).nodes or ()
        glue: tuple[Expr, ...] = ()
        if (around or not node.children) and node is not self.index.root:
            glue, node = glue_around(node, matches), node.parent or node
        heat = self.heat(column)
        picture = draw(
            DrawingPlan(node, matches, depth, fold=True, only=glue), depth is None, heat.of if heat else None
        )
        around_it = filter(self.index.numbers.__contains__, (*node._ancestry, node) if glue else node._ancestry)
        above = [each for each in around_it if is_module(each) or each is self.index.root]
        return {
            "svg": picture.pipe(format="svg", encoding="utf-8"),
            "title": f"{rows.counted(len(glue), 'operation')} in {_title(node)}" if glue else _title(node),
            "file": f"{path_text(node._setting.path)} {kind_of(node)}".strip(),
            "above": [{"key": str(self.index.numbers[each]), "label": rows.name_and_type(each)[0]} for each in above],
        }

    def locate(self, xpath: str) -> str | None:
        """Returns the key of the row for a box in the graph, which knows only its node's `xpath`."""
        node = document_of(self.index.root._root).by_xpath.get(xpath)
        return str(self.index.numbers[node]) if node in self.index.numbers else None

    def _look(self, view: Json) -> _Scene:
        """Returns the scene for a view, and keeps it for the next request."""
        scene = self._scene
        if scene is None or scene.view != view:
            found, heat = self.find(view["query"]), self.heat(view["column"])
            matches = found.nodes or ()
            only = view["only"] and found.nodes is not None
            pinned = [*matches, *(self.nodes_of(key)[0] for key in view["pinned"])]
            if heat and not only:
                pinned += (node for node in heat.nodes if not node._helper)
            outline = Outline(self.index, primitives=view["primitives"], pinned=pinned, only=only)
            numbers = [self.index.numbers[node] for node in matches]
            self._scene = scene = _Scene(view, outline, found, numbers, heat)
        return scene

    def _spread(self, scene: _Scene) -> list[Entry]:
        """Returns the rows to open so that the first few screens of matches show. Repeats of a block stay folded."""
        opened: dict[str, Entry] = {}
        budget = 4 * SCREENFUL
        for number in scene.matches[: 2 * budget]:
            for entry in scene.outline.path(number)[:-1]:
                if entry.kind == "more":
                    break
                if entry.key not in opened:
                    budget -= len(scene.outline.children(entry))
                    if budget < 0:
                        return list(opened.values())
                    opened[entry.key] = entry
        return list(opened.values())

    def _lists(self, scene: _Scene, entries: Iterable[Entry]) -> Json:
        """Returns the rows below each of `entries`, by its key."""
        lists = {}
        for entry in entries:
            holder = next(each for each in reversed(scene.outline.find(entry.key)) if not each.inner).nodes[0]
            lists[entry.key] = [self._row(scene, child, holder) for child in scene.outline.children(entry)]
        return lists

    def _row(self, scene: _Scene, entry: Entry, holder: Expr) -> Json:
        span = self.index.span(entry.nodes)
        first, last = bisect_left(scene.matches, span.start), bisect_left(scene.matches, span.stop)
        is_match = entry.kind == "node" and first < last and scene.matches[first] == span.start
        return {
            **rows.describe(entry, holder, self.index),
            "opens": scene.outline.opens(entry),
            "match": is_match,
            "hits": last - first - is_match,  # the matches inside
            "heat": scene.heat.cell(entry) if scene.heat else None,
        }


def _editable(nodes: Sequence[Expr]) -> list[Expr]:
    """Returns `nodes`, which are in document order, with the root replaced, since no rule can edit that.

    Its outermost modules stand for it, or else its operations.
    """
    root, *others = nodes
    if root.parent is not None:
        return list(nodes)
    if not root.children:
        raise YaxError("This function computes nothing that could be edited.")
    outermost = [node for node in walk(root) if is_module(node) and not any(map(is_module, node._ancestry))]
    return list(dict.fromkeys([*(outermost or root.children), *others]))


def _queries(nodes: Sequence[Expr], mox: Expr) -> list[str]:
    """Returns a query for each kind among `nodes`. Inner ones come first, while no edit has moved them."""
    kinds: dict[str, list[Expr]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: -len(node._ancestry)):
        kinds[like(node)].append(node)
    return [_shortest(kind, alike, mox) for kind, alike in kinds.items()]


def _shortest(kind: str, nodes: Collection[Expr], mox: Expr) -> str:
    """Returns a short query for just these nodes, which are some of those that the query `kind` matches."""
    each = " | ".join(node.xpath for node in nodes)
    if len(nodes) == 1:
        return each
    chosen = set(nodes)
    places = [place for place, node in enumerate(select(kind, mox), 1) if node in chosen]
    candidates = [
        kind,
        f"{kind}[@name={quote(next(iter(nodes)).name or '')}]",
        f"({kind})[position() >= {places[0]} and position() <= {places[-1]}]",
    ]
    return next((xpath for xpath in candidates if set(select(xpath, mox)) == chosen), each)
