import subprocess
import sys

import jax
import numpy as np
from support.checks import assert_near
from support.saved_models import TRAINED, TUNED, X, by_hand

SERVE = """
import sys
sys.modules["yax_nb"] = sys.modules["flax"] = None
import jax, numpy as np
with open("tuned.jax", "rb") as file:
    np.save("y.npy", jax.export.deserialize(bytearray(file.read())).call(np.load("x.npy")))
"""


def test_an_exported_model_runs_without_this_package(tmp_path):
    exported = jax.export.export(jax.jit(lambda x: TUNED(TRAINED, x)))(X)
    (tmp_path / "tuned.jax").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
    assert_near(np.load(tmp_path / "y.npy"), by_hand(TRAINED))
