"""Trace, query, see and rewrite unmodified JAX models. In a notebook: `%load_ext yax_nb`.

In the examples `model` is a `Sequential` of `Dense(8)`, `relu` and `Dense(2)`, `x` has the shape `(3, 4)`,
`variables` is `model.init(key, x)`, and `mox` is `yax.make_mox(model.apply)(variables, x)`. `nn` has its layers.
"""

from yax_nb._analyse.compiled.collectives import collectives
from yax_nb._analyse.diff import diff
from yax_nb._analyse.fitting.fit import fit
from yax_nb._analyse.memory import memory
from yax_nb._analyse.nans.find_nan import find_nan
from yax_nb._analyse.profile import profile
from yax_nb._analyse.sweep.sweep import sweep
from yax_nb._analyse.values.capture import capture
from yax_nb._analyse.values.compare import compare
from yax_nb._analyse.values.stats import stats
from yax_nb._analyse.weight_table import weight_table
from yax_nb._edit import replaying as _replaying
from yax_nb._edit.replacements.rules import rule
from yax_nb._edit.replaying import replay
from yax_nb._edit.substitute import sub
from yax_nb._errors import EditError, QueryError, TraceError, YaxError, YaxWarning
from yax_nb._files.loading import load
from yax_nb._files.saving import save
from yax_nb._jaxpr.announce import announce_transform
from yax_nb._magics.extension import load_ipython_extension, unload_ipython_extension
from yax_nb._query.query import query
from yax_nb._query.tables.table import table
from yax_nb._query.xpath import XPath
from yax_nb._recipes.call import call
from yax_nb._recipes.cast.cast import cast
from yax_nb._recipes.configure import configure
from yax_nb._recipes.factorize import factorize
from yax_nb._recipes.fake_quantize import fake_quantize
from yax_nb._recipes.freeze import freeze
from yax_nb._recipes.inserting import after, before
from yax_nb._recipes.lora.lora import dora, lora
from yax_nb._recipes.nf4 import nf4
from yax_nb._recipes.patch import patch
from yax_nb._recipes.prune import prune
from yax_nb._recipes.quantize import quantize
from yax_nb._recipes.remat import remat
from yax_nb._recipes.reparametrize import reparametrize
from yax_nb._recipes.skip import skip
from yax_nb._recipes.wrap import wrap
from yax_nb._rewrites.attention.flash import flash_attention
from yax_nb._rewrites.batchnorm.fold_batchnorm import fold_batchnorm
from yax_nb._rewrites.grouping.group import group
from yax_nb._rewrites.loss.chunk_loss import chunk_loss
from yax_nb._rewrites.roll.roll import roll
from yax_nb._trace.tracing import eval_mox, make_mox
from yax_nb._tree.nodes import Equation, Expr, Mox, map_mox
from yax_nb._tree.source import source
from yax_nb._tree.symbols import Literal, Symbol, Var
from yax_nb._tree.traverse import traverse
from yax_nb._views.export import dump_xml, dump_yson, export
from yax_nb._views.graph.convert import to_graphviz
from yax_nb._views.widget.show import show
from yax_nb._weights.as_module import as_module
from yax_nb._weights.merging import merge
from yax_nb._weights.migration import migrate
from yax_nb._weights.partition import join, mask, split

_replaying.register_pickling()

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
    "after",
    "announce_transform",
    "as_module",
    "before",
    "call",
    "capture",
    "cast",
    "chunk_loss",
    "collectives",
    "compare",
    "configure",
    "diff",
    "dora",
    "dump_xml",
    "dump_yson",
    "eval_mox",
    "export",
    "factorize",
    "fake_quantize",
    "find_nan",
    "fit",
    "flash_attention",
    "fold_batchnorm",
    "freeze",
    "group",
    "join",
    "load",
    "load_ipython_extension",
    "lora",
    "make_mox",
    "map_mox",
    "mask",
    "memory",
    "merge",
    "migrate",
    "nf4",
    "patch",
    "profile",
    "prune",
    "quantize",
    "query",
    "remat",
    "reparametrize",
    "replay",
    "roll",
    "rule",
    "save",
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
    "weight_table",
    "wrap",
]
