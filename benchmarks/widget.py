"""What the viewer costs, against making the trace: `python benchmarks/widget.py`."""

import json
import sys
import time
from pathlib import Path

import yax_nb as yax
from yax_nb._views.html import to_html
from yax_nb._views.widget.viewer import Viewer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import viewer_models


def timed(fn):
    start = time.perf_counter()
    return fn(), time.perf_counter() - start


def report(name, make):
    mox, tracing = timed(make)
    widget, showing = timed(lambda: Viewer(mox))
    html, writing = timed(lambda: to_html(mox))
    view = widget._opening["page"]["view"]

    def search(query):
        return timed(lambda: widget._live().page(view | {"query": query}, [], match=0, spread=True))[1]

    times = {"show": showing, "static HTML": writing, "first query": search("//add"), "next": search("//mul")}
    print(f"{name}: {yax.query('count(//*)', mox):,} nodes, traced in {tracing:.2f} s")
    print(f"  first message {len(json.dumps(widget.get_state())) / 1e3:.0f} kB, HTML {len(html) / 1e3:.0f} kB")
    for step, seconds in times.items():
        print(f"  {step:12} {seconds:6.2f} s  {seconds / tracing:5.2f}x tracing")


if __name__ == "__main__":
    report("32 layers", lambda: viewer_models.decoder(32))
    report("jitted calls", lambda: viewer_models.wide(100_000))
