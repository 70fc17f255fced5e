"""The recipes by name, as `%%yax` and saved files know them.

A new recipe must be added here, or it cannot be saved.
"""

from collections.abc import Callable

from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.rules import rule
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
from yax_nb._rewrites.loss.chunk_loss import chunk_loss
from yax_nb._rewrites.roll.roll import roll

_FUNCTIONS: tuple[Callable[..., Recipe], ...] = (
    after,
    before,
    call,
    cast,
    chunk_loss,
    configure,
    dora,
    factorize,
    fake_quantize,
    flash_attention,
    fold_batchnorm,
    freeze,
    lora,
    nf4,
    patch,
    prune,
    quantize,
    remat,
    reparametrize,
    roll,
    rule,
    skip,
    wrap,
)
RECIPES = {function.__name__: function for function in _FUNCTIONS}
