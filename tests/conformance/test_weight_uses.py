"""Each recipe on weights gives the unedited model on the decoded weights, however the model uses them.

A sample of the matrix runs by default. `make weight-uses` sets YAX_WEIGHT_USES=all, and runs every cell.
"""

import os

import pytest
from support import random_uses, weight_matrix
from support.kits import framework_of
from support.weight_uses import USES

pytestmark = pytest.mark.filterwarnings("ignore::yax_nb.YaxWarning")

SAMPLE = weight_matrix.sample()
CELLS = weight_matrix.all_cells() if os.environ.get("YAX_WEIGHT_USES") == "all" else SAMPLE


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_cell(cell):
    weight_matrix.check(cell)


@pytest.mark.parametrize("seed", [*range(8), 1662], ids=lambda seed: f"{framework_of(seed)}-{seed}")
def test_random_use(seed):
    """The first few of the kind that `make random-edits` runs, and one where JAX hoists a view out of a mapped loop."""
    random_uses.check(seed)


def test_the_sample_covers_the_matrix():
    def met(cells):
        return set().union(*map(weight_matrix.pairings, cells))

    assert met(SAMPLE) == met(weight_matrix.all_cells())
    for use in USES.values():
        assert len({cell.form for cell in SAMPLE if cell.use is use}) >= 2
