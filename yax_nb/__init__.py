"""Trace, query, see and rewrite unmodified Flax models."""

import importlib
from typing import Any

_HOMES = {
    "_errors": "EditError QueryError TraceError YaxError YaxWarning",
    "_tree.nodes": "Equation Expr Mox map_mox",
    "_tree.symbols": "Literal Symbol Var",
    "_tree.traverse": "traverse",
    "_tree.source": "source",
    "_query.xpath": "XPath query",
    "_query.table": "table",
    "_trace.tracing": "eval_mox make_mox",
    "_trace.announce": "announce_transform",
    "_edit.substitute": "sub",
    "_edit.replacements": "call rule wrap",
    "_edit.recipes": "cast configure freeze patch remat skip",
    "_edit.quantize": "fake_quantize",
    "_edit.lora": "lora merge",
    "_edit.weights": "join mask migrate split",
    "_analyse.capture": "capture",
    "_analyse.stats": "stats",
    "_analyse.nans": "find_nan",
    "_analyse.diff": "diff",
    "_analyse.profile": "profile",
    "_analyse.sweep": "sweep",
    "_views.serial": "dump_xml dump_yson",
    "_views.graph": "to_graphviz",
    "_views.export": "export",
    "_views.show": "show",
    "_magics.extension": "load_ipython_extension unload_ipython_extension",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"yax_nb.{home}"), name)
    raise AttributeError(name)
