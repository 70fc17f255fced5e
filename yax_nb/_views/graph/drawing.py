"""Writes a plan and its dataflow as DOT: the words, the colours and the escaping.

In the DOT, `n3` is a part, `cluster_n3` is its frame once it is opened, and `v3` is the label of an arrow.
"""

import html
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import graphviz

from yax_nb._errors import YaxError
from yax_nb._tree import text
from yax_nb._tree.naming import is_attention, kind_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.primitives import PRODUCTS
from yax_nb._views.forms import form_names, is_decoding
from yax_nb._views.graph.flow import DrawnFlow
from yax_nb._views.graph.plan import FRAMED, PAGE_BOXES, DrawingPlan, DrawnPart, count_boxes, walk_parts
from yax_nb._views.graph.rendering import Digraph, crossed_headings

FONT = "Helvetica,Arial,sans-serif"
PAGE_INCHES = "7.5,10"  # inside the margins of both A4 and Letter
MAX_NAME = 60
QUICK_LENGTH, MAX_LENGTH = 1000, 3000  # see `DrawnFlow.length`
INK, GREY, LINE = "#1f2933", "#5f6b7a", "#66717f"
MATCH_INK, ADDED_INK, COUNT_INK = "#9a3412", "#166534", "#5b3cc4"
LAYER = {"fillcolor": "#dfeafb", "color": "#6c94cf"}
PLAIN_LAYER = {"fillcolor": "#f0f5fd", "color": "#9db6dd"}
FUNCTION = {"fillcolor": "#efe9fb", "color": "#a48fd6"}
OPERATION = {"fillcolor": "#ffffff", "color": "#9aa3af"}
ADDED = {"fillcolor": "#dcf5e3", "color": "#3f9d5f"}
ABOVE_MATCH = {"color": "#e8710a", "penwidth": "1.6"}
MATCH = {**ABOVE_MATCH, "fillcolor": "#ffe1b3"}
CLUSTER_FILLS = ("#f6f7f9", "#ffffff")
SIGNS = {"add": "+", "add_any": "+", "mul": "×"}


# Gives a figure and its strength from 0 to 1, for the rows of siblings that a box stands for.
Warmth = Callable[[Sequence[Sequence[Expr]]], tuple[str, float, bool] | None]


def draw(plan: DrawingPlan, fit_page: bool, heat: Warmth | None = None) -> Digraph:
    """Returns the graph of a plan, or refuses one that would take too long to lay out."""
    drawing = _Drawing(plan, heat)
    length = drawing.flow.length()
    if length > MAX_LENGTH:
        raise YaxError(
            f"This graph's arrows would cross {length:,} rows in all, and the limit is {MAX_LENGTH:,}. Pass "
            f"{'' if plan.fold else '`fold=True`, '}a smaller `depth` or `root=` with a query for one part."
        )
    graph = drawing.digraph(fit_page)
    if length > QUICK_LENGTH:
        # Polishing the positions of long arrows takes minutes.
        graph.graph_attr.update(nslimit="0.5", mclimit="0.5")
        return graph
    # Arrows take no notice of a cluster's heading, so see where they run and step aside.
    drawing.right_headed = crossed_headings(graph)
    return drawing.digraph(fit_page)


class _Drawing:
    """Writes the DOT for one plan. `digraph` may be called again after `right_headed` has changed."""

    def __init__(self, plan: DrawingPlan, heat: Warmth | None) -> None:
        self.plan, self.flow, self.heat = plan, DrawnFlow(plan.top, plan.only), heat
        self.parts = list(walk_parts(plan.top))
        # A run of single nodes needs no frame of its own: the node wears the count.
        self.wearers = {part.parts[0]: part for part in self.parts if part.run and part.parts and len(part.parts) == 1}
        everything = [*self.flow.inputs, *self.parts, *self.flow.outputs]
        self.names = {part: f"n{index}" for index, part in enumerate(everything)}
        self.right_headed: set[str] = set()  # the clusters that have their heading on the right

    def digraph(self, fit_page: bool) -> Digraph:
        font = {"fontname": FONT, "fontcolor": INK, "fontsize": "10"}
        graph = Digraph(
            "model",
            graph_attr={**font, "ranksep": "0.1", "nodesep": "0.22", "pad": "0.1"},
            node_attr={**font, "shape": "box", "style": "rounded,filled", "penwidth": "0.8"}
            | {"height": "0.26", "width": "0.26", "margin": "0.1,0.03"},
            edge_attr={"color": LINE, "penwidth": "0.8", "arrowsize": "0.45"},
        )
        if fit_page and count_boxes(self.plan.top) - len(self.flow.omitted) <= 1.5 * PAGE_BOXES:
            graph.graph_attr["size"] = PAGE_INCHES
        self._ends(graph, self.flow.inputs)
        self._add(graph, self.plan.top)
        self._shapes(graph, None)
        self._ends(graph, self.flow.outputs)
        self._edges(graph)
        return graph

    def _add(self, graph: graphviz.Digraph, part: DrawnPart) -> None:
        if part.parts is not None:
            graph.subgraph(self._cluster(part, part.parts))
        elif part not in self.flow.omitted:
            graph.node(self.names[part], **self._box(part))

    def _cluster(self, part: DrawnPart, inside: Sequence[DrawnPart]) -> graphviz.Digraph:
        cluster = graphviz.Digraph()  # without a name, it has no frame
        is_root = part.kind == "node" and part.nodes[0].parent is None
        if not is_root and not (part.run and len(inside) == 1):
            cluster.name = f"cluster_{self.names[part]}"
            side = "r" if cluster.name in self.right_headed else "l"
            cluster.attr(**self._frame(part, side), labeljust=side)
        for inner in inside:
            self._add(cluster, inner)
        self._shapes(cluster, part)
        return cluster

    def _ends(self, graph: graphviz.Digraph, ends: Sequence[DrawnPart]) -> None:
        """Adds the inputs or the outputs. One that has no arrow to bear its shape shows that itself."""
        top = self.plan.top.nodes[0]
        # Reversed, so that an array that is passed several times gets its first name.
        names = dict(zip(top.arguments[2::-1], ("value", "key", "query"))) if is_attention(top) else {}
        for index, end in enumerate(ends):
            title = f"{end.kind} {index}" if len(ends) > 1 else end.kind
            if len(end.symbols) > 1:
                title = f"{len(end.symbols):,} {end.kind}s"
            elif end.kind == "input":
                title = names.get(end.symbols[0], title)
            words = [_span(title, bold=True)]
            if not any(end is arrow.tail or end in arrow.heads for arrow in self.flow.arrows):
                words.append(_span(text.symbols(end.symbols), GREY))
            graph.node(self.names[end], _label(words), shape="plaintext", style="", height="0.2")

    def _shapes(self, graph: graphviz.Digraph, home: DrawnPart | None) -> None:
        """Adds the labels of the arrows that fork in `home`.

        They are nodes on the arrows, since Graphviz bends arrows around real labels in a cluster.
        """
        look = {"shape": "plaintext", "style": "", "margin": "0.02,0.015", "fontsize": "8", "fontcolor": GREY}
        for index, arrow in enumerate(self.flow.arrows):
            if arrow.home is home:
                lines = (
                    arrow.shapes if len(arrow.shapes) <= 2 else (*arrow.shapes[:2], f"+{len(arrow.shapes) - 2:,} more")
                )
                graph.node(f"v{index}", graphviz.nohtml(r"\n".join(lines)), width="0", height="0", **look)

    def _edges(self, graph: graphviz.Digraph) -> None:
        forks = {}
        entering = Counter(head for arrow in self.flow.arrows for head in arrow.heads)
        for index, arrow in enumerate(self.flow.arrows):
            forks[frozenset(arrow.heads)] = f"v{index}"
            graph.edge(self.names[arrow.tail], f"v{index}", arrowhead="none", weight="8")
            for head in arrow.heads:
                # Heavy arrows come out short and straight; a fork's need room to turn.
                fork_weight = "1" if head is arrow.heads[-1] and entering[head] > 1 else "5"  # 1 for a residual
                look = {"weight": fork_weight, "minlen": "2"} if len(arrow.heads) > 1 else {"weight": "4"}
                graph.edge(f"v{index}", self.names[head], **look)
        for tail, heads in self.flow.carries.items():
            fork = forks.get(frozenset(heads))
            for head_name in [fork] if fork else [self.names[head] for head in heads]:
                # Declared the other way round, so that the layout sees no cycle.
                graph.edge(head_name, self.names[tail], dir="back", style="dashed", color=COUNT_INK)

    def _box(self, part: DrawnPart) -> dict[str, str]:
        """Returns the DOT attributes of a part that is not opened."""
        nodes = _main_nodes(part)
        node = nodes[0]
        if part.kind == "glue" or not (node.children or node.tag == "module_call"):
            look = OPERATION
        elif node.tag == "function_call":
            look = FUNCTION
        else:
            look = LAYER if node._costs.num_params else PLAIN_LAYER
        look = {**(ADDED if node._setting.added else look), "tooltip": _tooltip(self._meant(part, node).xpath)}
        if part.kind == "glue" and len(part.nodes) > 1:
            look["id"] = f"glue_{self.names[part]}"  # a click on it in the widget opens the box, and not one operation
        inside = self._matches_inside(part)
        if self._is_match(part):
            look |= MATCH
        elif inside:
            look |= ABOVE_MATCH
        if len(nodes) == 1 and node.tag in SIGNS and not self._notes(part):
            return look | {
                "shape": "circle",
                "style": "filled",
                "fixedsize": "shape",
                "width": "0.22",
                "height": "0.22",
                "label": SIGNS[node.tag],
                "margin": "0",
            }
        words = [*self._title(part), *self._notes(part)]
        if self.heat and (warmth := self.heat([[each] for copy in part.copies for each in copy.nodes])):
            look["fillcolor"] = f"0.02 {0.04 + 0.4 * warmth[1]:.2f} 1"  # hue, saturation and value
            words.append(_span(warmth[0], bold=True))
        if inside:
            words.append(_span(f"{inside:,} match{'es' if inside > 1 else ''} inside", MATCH_INK))
        return {**look, "label": _label(words)}

    def _frame(self, part: DrawnPart, side: str) -> dict[str, str]:
        """Returns the DOT attributes of a cluster, with its heading on the `side` "l" or "r"."""
        node = part.nodes[0]
        look = {"style": "rounded,filled", "fillcolor": CLUSTER_FILLS[part.level % 2], "color": "#c3cad4"}
        look |= {"margin": "7", "penwidth": "0.8", "tooltip": _tooltip(self._meant(part, node).xpath)}
        if part.run or part in self.wearers or node.tag in FRAMED:
            look |= {"style": "rounded,filled,dashed", "color": COUNT_INK}
        if part.run:
            return {**look, "label": _heading(self._count(part), side)}
        if self._is_match(part):
            look |= {**MATCH, "fillcolor": "#fff6e8"}
        return {**look, "label": _heading([*self._title(part), *self._notes(part)], side)}

    def _title(self, part: DrawnPart) -> list[str]:
        """Returns the spans that name a part: its name, type and parameters, or its operations."""
        node = part.nodes[0]
        if part.kind == "glue":
            names = list(dict.fromkeys(map(_operation, _main_nodes(part))))
            more = len(part.nodes) - min(len(names), 2)
            return [_span(", ".join(names[:2])), *([_span(f"+{more:,} more", GREY)] if more else [])]
        if node.tag != "module_call":
            return [_span(_operation(node), bold=node.tag in FRAMED and not is_decoding(node))]
        name = _names(copy.nodes[0] for copy in part.copies) if node.name else ""
        kind = text.label(node).removeprefix(f"{node.name}: ")
        # `Dense_0` says its type already.
        if not name or (node.name or "").rstrip("0123456789") == f"{kind}_":
            words = [_span(name or kind, bold=True)]
        else:
            words = [_span(name, bold=True), _span(kind, GREY)]
        params = node._costs.num_params
        if params and (part.parts is None or (part.level <= 1 and node._setting.phase == "forward")):
            each = " each" if name and name != node.name else ""
            words.append(_span(f"{text.count(params)} params{each}", GREY))
        return words

    def _notes(self, part: DrawnPart) -> list[str]:
        """Returns the spans that follow the title: counts, the branch, the phase, edits and matches."""
        node = part.nodes[0]
        setting, outer = node._setting, (node.parent or node)._setting
        notes = self._count(self.wearers[part]) if part in self.wearers else []
        if node.tag == "scan":
            notes.append(_span(f"×{node._params['length']:,}", COUNT_INK, bold=True))
        if setting.branch is not None and node.parent is not None and node.parent.tag in ("cond", "while"):
            is_cond = node.parent.tag == "cond"
            notes.append(_span(f"branch {setting.branch}" if is_cond else ("test", "body")[setting.branch], GREY))
        if setting.phase != outer.phase:
            notes.append(_span(setting.phase, GREY))
        notes += (_span(name, ADDED_INK, bold=True) for name in form_names(node))
        if setting.added and not outer.added and not is_decoding(node):
            notes.append(_span("added", ADDED_INK))
        if setting.edited_in:
            notes.append(_span(text.only_in(setting.edited_in), ADDED_INK))
        matched = [copy.nodes[0] for copy in part.copies if copy.nodes[0] in self.plan.matches]
        if 0 < len(matched) < len(part.copies):
            where = f"at {matched[0].attrs['path']}" if len(matched) == 1 else ""
            notes.append(_span(f"{len(matched):,} of {len(part.copies):,} {where}".strip(), MATCH_INK))
        return notes

    def _count(self, part: DrawnPart) -> list[str]:
        """Returns the spans that say how many blocks a run has."""
        assert part.run is not None
        count = _span(f"×{len(part.run.blocks):,}", COUNT_INK, bold=True)
        return [count] if part in self.flow.chained else [count, _span("in parallel", GREY)]

    def _meant(self, part: DrawnPart, node: Expr) -> Expr:
        """Returns the node that a click on a folded part means: the first copy of `node` that is or holds a match."""
        twins = [copy.nodes[part.nodes.index(node)] for copy in part.copies]
        wanted = (twin for found in (self.plan.matches, self.plan.above_matches) for twin in twins if twin in found)
        return next(wanted, node)

    def _is_match(self, part: DrawnPart) -> bool:
        return any(node in self.plan.matches for copy in part.copies for node in copy.nodes)

    def _matches_inside(self, part: DrawnPart) -> int:
        tops = [node for copy in part.copies for node in copy.nodes if node in self.plan.above_matches]
        return sum(node in self.plan.matches and node is not top for top in tops for node in walk(top))


def _main_nodes(part: DrawnPart) -> Sequence[Expr]:
    """Returns the nodes that compute, with the most FLOPs first, or all of them if they only move data."""
    computing = [node for node in part.nodes if node._costs.flops != 0]
    return sorted(computing, key=lambda node: -node._costs.work.counted) or part.nodes


def _operation(node: Expr) -> str:
    """Returns an operation's name. The decoding of a stored kernel is named for the product that it serves."""
    if is_decoding(node):
        return next((each.tag for each in walk(node) if each.tag in PRODUCTS), "decode")
    return node._entrypoint or kind_of(node)


def _names(nodes: Iterable[Expr]) -> str:
    """Returns one name, such as `query`, or the first and the last: `block_0 … block_31`."""
    first, *rest = dict.fromkeys(node.name or "" for node in nodes)
    return f"{first} … {rest[-1]}" if rest else first


def _printable(words: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in words)


def _span(words: str, color: str = INK, bold: bool = False) -> str:
    """Returns a piece of a label in Graphviz's HTML-like markup."""
    words = _printable(words if len(words) <= MAX_NAME else words[: MAX_NAME - 1] + "…")
    # Graphviz expands `\N` and the like even in markup.
    markup = html.escape(words).replace("\\", "\\\\") or " "
    markup = f"<B>{markup}</B>" if bold else markup
    return f'<FONT COLOR="{color}">{markup}</FONT>'


def _label(spans: Sequence[str]) -> str:
    return f"<{'   '.join(spans)}>"


def _heading(spans: Sequence[str], side: str) -> str:
    """Returns a cluster's label with as much blank room beside it, so that it has a side that is free of arrows."""
    line = "   ".join(spans)
    room = round(5.5 * len(html.unescape(re.sub("<.*?>", "", line)))) + 12
    cells = [f"<TD>{line}</TD>", f'<TD WIDTH="{room}"></TD>']
    return f'<<TABLE BORDER="0" CELLSPACING="0"><TR>{"".join(cells if side == "l" else reversed(cells))}</TR></TABLE>>'


def _tooltip(words: str) -> str:
    # Graphviz reads the escapes of a tooltip twice.
    return graphviz.escape(graphviz.escape(_printable(words).replace("&", "&amp;")))
