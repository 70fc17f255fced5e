"""A plan and its dataflow as DOT: words, colours and escaping."""

import html
from collections.abc import Iterable, Sequence

import graphviz

from yax_nb._tree import text
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import Symbol, describe
from yax_nb._views.graph_flow import Flow
from yax_nb._views.graph_plan import CONTROL_FLOW, PAGE_BOXES, Part, Plan, count_boxes, walk_parts
from yax_nb._views.rendering import Digraph

FONT = "Helvetica,Arial,sans-serif"
PAGE_INCHES = "7.5,10"  # inside the margins of both A4 and Letter
MAX_NAME = 60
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


def draw(plan: Plan, fit_page: bool) -> Digraph:
    return _Drawing(plan).digraph(fit_page)


class _Drawing:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.flow = plan, Flow(plan.top)
        self.parts = list(walk_parts(plan.top))
        # A run of single nodes needs no frame of its own: the node wears the count.
        self.wearers = {
            part.parts[0]: part for part in self.parts if part.run and part.parts and len(part.parts) == 1
        }
        everything = [*self.flow.inputs, *self.parts, *self.flow.outputs]
        self.names = {part: f"n{index}" for index, part in enumerate(everything)}

    def digraph(self, fit_page: bool) -> Digraph:
        font = {"fontname": FONT, "fontcolor": INK, "fontsize": "10"}
        graph = Digraph(
            "model",
            graph_attr={**font, "ranksep": "0.14", "nodesep": "0.22", "pad": "0.1", "newrank": "true"},
            node_attr={**font, "shape": "box", "style": "rounded,filled", "penwidth": "0.8"}
            | {"height": "0.26", "width": "0.26", "margin": "0.1,0.03"},
            edge_attr={**font, "fontcolor": GREY, "fontsize": "8", "color": LINE}
            | {"penwidth": "0.8", "arrowsize": "0.5"},
        )
        if fit_page and count_boxes(self.plan.top) <= PAGE_BOXES:
            graph.graph_attr["size"] = PAGE_INCHES
        self._ends(graph, self.flow.inputs)
        self._nest(graph)
        self._ends(graph, self.flow.outputs)
        self._edges(graph)
        return graph

    def _nest(self, graph: graphviz.Digraph) -> None:
        # Inside out, because a subgraph is copied when it is added.
        clusters: dict[Part, graphviz.Digraph] = {}

        def add(target: graphviz.Digraph, part: Part) -> None:
            if part.parts is None:
                target.node(self.names[part], **self._box(part))
            else:
                target.subgraph(clusters.pop(part))

        for part in reversed(self.parts):
            if part.parts is not None:
                is_root = part.kind == "node" and part.nodes[0].parent is None
                if is_root or (part.run and len(part.parts) == 1):
                    clusters[part] = graphviz.Digraph()
                else:
                    clusters[part] = graphviz.Digraph(f"cluster_{self.names[part]}")
                    clusters[part].attr(**self._frame(part))
                for inner in part.parts:
                    add(clusters[part], inner)
        add(graph, self.plan.top)

    def _ends(self, graph: graphviz.Digraph, ends: Sequence[Part]) -> None:
        for index, end in enumerate(ends):
            title = f"{end.kind} {index}" if len(ends) > 1 else end.kind
            title = f"{len(end.symbols):,} {end.kind}s" if len(end.symbols) > 1 else title
            words = [_span(title, bold=True)]
            if not any(end in edge[:2] for edge in self.flow.edges):
                words.append(_span(text.symbols(end.symbols), GREY))
            graph.node(self.names[end], _label(words), shape="plaintext", style="", height="0.2")

    def _edges(self, graph: graphviz.Digraph) -> None:
        labelled: set[tuple[Part, str]] = set()
        for (tail, head, carried), symbols in self.flow.edges.items():
            if carried:
                # Declared the other way round, so that the layout sees no cycle.
                graph.edge(self.names[head], self.names[tail], dir="back", style="dashed", weight="0")
                continue
            shapes = _shapes(symbols)
            graph.edge(self.names[tail], self.names[head], None if (tail, shapes) in labelled else shapes)
            labelled.add((tail, shapes))

    def _box(self, part: Part) -> dict[str, str]:
        nodes = _main_nodes(part)
        node = nodes[0]
        if part.kind == "glue" or not (node.children or node.tag == "module_call"):
            look = OPERATION
        elif node.tag == "function_call":
            look = FUNCTION
        else:
            look = LAYER if node._costs.num_params else PLAIN_LAYER
        look = {**(ADDED if node._setting.added else look), "tooltip": _tooltip(node.xpath)}
        inside = self._matches_inside(part)
        look |= MATCH if self._is_match(part) else ABOVE_MATCH if inside else {}
        if len(nodes) == 1 and node.tag in SIGNS and not self._notes(part):
            circle = {
                "shape": "circle",
                "style": "filled",
                "fixedsize": "shape",
                "width": "0.22",
                "height": "0.22",
            }
            return {**look, **circle, "label": SIGNS[node.tag], "margin": "0"}
        words = [*self._title(part), *self._notes(part)]
        if inside:
            words.append(_span(f"{inside:,} match{'es' * (inside > 1)} inside", MATCH_INK))
        return {**look, "label": _label(words)}

    def _frame(self, part: Part) -> dict[str, str]:
        node = part.nodes[0]
        look = {"style": "rounded,filled", "fillcolor": CLUSTER_FILLS[part.level % 2], "color": "#c3cad4"}
        look |= {"labeljust": "l", "margin": "7", "penwidth": "0.8", "tooltip": _tooltip(node.xpath)}
        if part.run or part in self.wearers or node.tag in CONTROL_FLOW:
            look |= {"style": "rounded,filled,dashed", "color": COUNT_INK}
        if part.run:
            return {**look, "label": _label(self._count(part))}
        if self._is_match(part):
            look |= {**MATCH, "fillcolor": "#fff6e8"}
        return {**look, "label": _label([*self._title(part), *self._notes(part)])}

    def _title(self, part: Part) -> list[str]:
        node = part.nodes[0]
        if part.kind == "glue":
            names = list(dict.fromkeys(map(_operation, _main_nodes(part))))
            more = len(part.nodes) - min(len(names), 2)
            return [_span(", ".join(names[:2])), *([_span(f"+{more:,} more", GREY)] if more else [])]
        if node.tag != "module_call":
            return [_span(kind_of(node), bold=node.tag in CONTROL_FLOW)]
        name = node.name and _names(copy.nodes[0] for copy in part.copies)
        kind = text.label(node).removeprefix(f"{node.name}: ")
        # `Dense_0` says its type already.
        if not name or (node.name or "").rstrip("0123456789") == f"{kind}_":
            words = [_span(name or kind, bold=True)]
        else:
            words = [_span(name, bold=True), _span(kind, GREY)]
        params = node._costs.num_params
        if params and (part.parts is None or part.level <= 1):
            each = " each" if len({copy.nodes[0]._setting.path for copy in part.copies}) > 1 else ""
            words.append(_span(f"{text.count(params)} params{each * (part in self.wearers)}", GREY))
        return words

    def _notes(self, part: Part) -> list[str]:
        node = part.nodes[0]
        setting, outer = node._setting, (node.parent or node)._setting
        notes = self._count(self.wearers[part]) if part in self.wearers else []
        if node.tag == "scan":
            notes.append(_span(f"×{node._params['length']:,}", COUNT_INK, bold=True))
        if setting.branch is not None and node.parent is not None and node.parent.tag in ("cond", "while"):
            is_cond = node.parent.tag == "cond"
            notes.append(
                _span(f"branch {setting.branch}" if is_cond else ("test", "body")[setting.branch], GREY)
            )
        if setting.phase != outer.phase:
            notes.append(_span(setting.phase, GREY))
        if setting.added and not outer.added:
            notes.append(_span("added", ADDED_INK))
        matched = [copy.nodes[0] for copy in part.copies if copy.nodes[0] in self.plan.matches]
        if 0 < len(matched) < len(part.copies):
            where = f"at {matched[0].attrs['path']}" if len(matched) == 1 else ""
            notes.append(_span(f"{len(matched):,} of {len(part.copies):,} {where}".strip(), MATCH_INK))
        return notes

    def _count(self, part: Part) -> list[str]:
        assert part.run is not None
        count = _span(f"×{len(part.run.blocks):,}", COUNT_INK, bold=True)
        return [count] if part in self.flow.chained else [count, _span("in parallel", GREY)]

    def _is_match(self, part: Part) -> bool:
        return any(node in self.plan.matches for copy in part.copies for node in copy.nodes)

    def _matches_inside(self, part: Part) -> int:
        tops = [node for copy in part.copies for node in copy.nodes if node in self.plan.above_matches]
        return sum(node in self.plan.matches and node is not top for top in tops for node in walk(top))


def _main_nodes(part: Part) -> Sequence[Expr]:
    """The nodes that compute, the dearest first; or all, if they only move data."""
    computing = [node for node in part.nodes if node._costs.flops != 0]
    return sorted(computing, key=lambda node: -(node._costs.flops or 0)) or part.nodes


def _operation(node: Expr) -> str:
    return vars(node).get("entrypoint") or kind_of(node)


def _names(nodes: Iterable[Expr]) -> str:
    """`query`, or `block_0 … block_31`."""
    first, *rest = dict.fromkeys(node.name or "" for node in nodes)
    return f"{first} … {rest[-1]}" if rest else first


def _shapes(symbols: Iterable[Symbol]) -> str:
    shapes = list(dict.fromkeys(describe(symbol.value) for symbol in symbols))
    lines = shapes if len(shapes) <= 2 else [shapes[0], f"+{len(shapes) - 1:,} more"]
    return graphviz.nohtml("".join(f" {line}\\l" for line in lines))


def _printable(words: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in words)


def _span(words: str, color: str = INK, bold: bool = False) -> str:
    words = _printable(words if len(words) <= MAX_NAME else words[: MAX_NAME - 1] + "…")
    # Graphviz expands `\N` and the like even in markup.
    markup = html.escape(words).replace("\\", "\\\\") or " "
    markup = f"<B>{markup}</B>" if bold else markup
    return f'<FONT COLOR="{color}">{markup}</FONT>'


def _label(spans: Sequence[str]) -> str:
    # A cell each: Graphviz sets spans of one line on different baselines.
    cells = "".join(f"<TD>{span}</TD>" for span in spans)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="2"><TR>{cells}</TR></TABLE>>'


def _tooltip(words: str) -> str:
    return graphviz.escape(_printable(words).replace("&", "&amp;"))
