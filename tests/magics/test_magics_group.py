"""`%yax group`, and `flash_attention` in a cell."""

import numpy as np
import pytest
from IPython.core.error import UsageError

SETUP = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np

def fn(q):
    q = q / (1 + jnp.exp(-q))
    return nn.dot_product_attention(q, q, q)

def swish(x):
    return x * (1 / (jnp.exp(-x) + 1))

q = np.linspace(-1, 1, 24, dtype="float32").reshape(1, 4, 2, 3)
%yax trace fn(q)
"""


def test_groups_stack_and_follow_the_notebook(bare):
    bare.run(SETUP, "%yax group attention", '%yax group swish, jnp.ones(2), name="gate"', "q = q[:, :3]")
    assert list(bare.run("%yax query //attention | //gate")["out_shape"]) == [(1, 3, 2, 3)] * 2
    assert "grouped by `'attention'`" in bare.printed.stdout
    bare.run("%%yax -o edited\n//gate -> jnp.tanh\n//attention -> flash_attention(2)")
    expected = bare.run("nn.dot_product_attention(*[jnp.tanh(q)] * 3)")
    np.testing.assert_allclose(bare.run(str(bare["edited"].code), "output"), expected, atol=1e-6)


def test_a_named_mox_is_grouped_and_a_miss_changes_nothing(bare):
    bare.run(SETUP, "import yax_nb as yax; mox = yax.make_mox(fn)(q)", '%yax group -m mox "attention"')
    with pytest.raises(UsageError, match="no scope"):
        bare.run("%yax group scopes")
    assert bare.run("%yax query count(//attention)") == 1
