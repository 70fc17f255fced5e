"""Graphs laid out in this process, by the Graphviz inside pygraphviz's wheel. No `dot` program is needed."""

import functools
import itertools
import json
import os
import threading
from pathlib import Path
from typing import Any

import graphviz
import pygraphviz

PNG_DPI = 192
PNG_MAX_INCHES = 160  # Cairo stops at 32,767 pixels
_LOCK = threading.Lock()  # Graphviz keeps global state


def lay_out(digraph: graphviz.Digraph, format: str, engine: str | None = None) -> bytes:
    """Returns the laid-out graph as the contents of a file in this format."""
    with _LOCK:
        _load_fonts()
        graph = pygraphviz.AGraph().from_string(digraph.source)
        if format == "png":
            defaults = {"dpi": PNG_DPI, "size": PNG_MAX_INCHES}
            graph.graph_attr.update({name: graph.graph_attr.get(name) or defaults[name] for name in defaults})
        return graph.draw(format=format, prog=engine or digraph.engine)


def crossed_headings(digraph: graphviz.Digraph) -> set[str]:
    """Returns the clusters whose heading more arrows cross on the left than would on the right.

    Half of each label is taken to be blank, as `drawing._heading` makes it.
    """
    layout = json.loads(lay_out(digraph, "json0"))
    # A point that starts with `e` or `s` is the tip of an arrowhead.
    splines = [
        [_numbers(point) for point in edge["pos"].split() if point[0] not in "es"] for edge in layout.get("edges", ())
    ]
    segments = [segment for spline in splines for segment in itertools.pairwise(spline)]
    crossed = set()
    for cluster in (item for item in layout["objects"] if item["name"].startswith("cluster")):
        (left, _, right, _), (_, y) = _numbers(cluster["bb"]), _numbers(cluster["lp"])
        width = 72 * float(cluster["lwidth"]) / 2  # inches to points
        # These are the places at which arrows pass the height of the heading.
        xs = [x0 + (x1 - x0) * (y0 - y) / (y0 - y1) for (x0, y0), (x1, y1) in segments if y1 <= y < y0]
        if sum(left < x < left + width for x in xs) > sum(right - width < x < right for x in xs):
            crossed.add(cluster["name"])
    return crossed


def _numbers(words: str) -> list[float]:
    return [float(word) for word in words.split(",")]


@functools.cache
def _load_fonts() -> None:
    """Starts Fontconfig with stderr silenced. The wheel's is older than the system's files, and grumbles at them."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
            pygraphviz.AGraph().from_string("digraph { a }").draw(format="svg", prog="dot")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


class Digraph(graphviz.Digraph):
    """As `graphviz.Digraph`, but `pipe`, `render`, `view` and display in a notebook need no `dot` program."""

    def pipe(
        self, format: str | None = None, *, engine: str | None = None, encoding: str | None = None, **_: Any
    ) -> Any:
        data = lay_out(self, format or self.format, engine)
        return data.decode(encoding) if encoding else data

    def render(
        self,
        filename: os.PathLike[str] | str | None = None,
        directory: os.PathLike[str] | str | None = None,
        view: bool = False,
        cleanup: bool = False,
        format: str | None = None,
        *,
        outfile: os.PathLike[str] | str | None = None,
        engine: str | None = None,
        **_: Any,
    ) -> str:
        if outfile is not None:
            outfile = Path(self.directory if directory is None else "", outfile)
            format, filename = format or outfile.suffix[1:].lower(), filename or outfile.with_suffix(".gv")
        format = format or self.format
        data = lay_out(self, format, engine)
        source = self.save(filename, directory=directory)
        target = Path(outfile or f"{source}.{format}")
        target.write_bytes(data)
        if cleanup:
            os.remove(source)
        if view:
            graphviz.view(target)
        return str(target)
