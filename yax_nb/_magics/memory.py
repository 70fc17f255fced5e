"""`%yax memory`."""

from typing import TYPE_CHECKING

from IPython.display import display

from yax_nb._analyse.calls import Grads
from yax_nb._analyse.memory import memory
from yax_nb._tree.nodes import Mox
from yax_nb._views.rows import size
from yax_nb._views.widget.show import show

if TYPE_CHECKING:
    import pandas as pd


def show_memory(mox: Mox, grads: Grads, is_quiet: bool) -> "pd.DataFrame":
    """Says the totals, and opens the tree at the module that takes most."""
    table = memory(mox, grads=grads)
    if not is_quiet:
        saved = f", and {size(int(table.saved_bytes.sum()))} saved for the backward pass" if grads else ""
        print(f"{size(int(table.param_bytes.sum()))} of weights{saved}.")
        display(show(mox, table, column="saved_bytes" if grads else "param_bytes"))
    return table
