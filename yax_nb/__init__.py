"""Trace, query, see and rewrite unmodified Flax models. In a notebook: `%load_ext yax_nb`."""

from yax_nb._analyse.capture import capture
from yax_nb._analyse.diff import diff
from yax_nb._analyse.nans import find_nan
from yax_nb._analyse.profile import profile
from yax_nb._analyse.stats import stats
from yax_nb._analyse.sweep import sweep
from yax_nb._edit.ablation import patch, skip
from yax_nb._edit.cast import cast
from yax_nb._edit.configure import configure
from yax_nb._edit.lora import lora
from yax_nb._edit.merge import merge
from yax_nb._edit.partition import join, mask, split
from yax_nb._edit.quantize import fake_quantize
from yax_nb._edit.replacements import call, rule, wrap
from yax_nb._edit.substitute import sub
from yax_nb._edit.training import freeze, remat
from yax_nb._edit.weights import migrate
from yax_nb._errors import EditError, QueryError, TraceError, YaxError, YaxWarning
from yax_nb._magics.extension import load_ipython_extension, unload_ipython_extension
from yax_nb._query.table import table
from yax_nb._query.xpath import XPath, query
from yax_nb._trace.announce import announce_transform
from yax_nb._trace.tracing import eval_mox, make_mox
from yax_nb._tree.nodes import Equation, Expr, Mox, map_mox
from yax_nb._tree.source import source
from yax_nb._tree.symbols import Literal, Symbol, Var
from yax_nb._tree.traverse import traverse
from yax_nb._views.export import export
from yax_nb._views.graph import to_graphviz
from yax_nb._views.serial import dump_xml, dump_yson
from yax_nb._views.show import show

__all__ = [
    "EditError",
    "Equation",
    "Expr",
    "Literal",
    "Mox",
    "QueryError",
    "Symbol",
    "TraceError",
    "Var",
    "XPath",
    "YaxError",
    "YaxWarning",
    "announce_transform",
    "call",
    "capture",
    "cast",
    "configure",
    "diff",
    "dump_xml",
    "dump_yson",
    "eval_mox",
    "export",
    "fake_quantize",
    "find_nan",
    "freeze",
    "join",
    "load_ipython_extension",
    "lora",
    "make_mox",
    "map_mox",
    "mask",
    "merge",
    "migrate",
    "patch",
    "profile",
    "query",
    "remat",
    "rule",
    "show",
    "skip",
    "source",
    "split",
    "stats",
    "sub",
    "sweep",
    "table",
    "to_graphviz",
    "traverse",
    "unload_ipython_extension",
    "wrap",
]
