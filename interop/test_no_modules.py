"""Haiku and Keras 3 through `weights=`. Run it with `make interop-tunix`.

The oracle is each library's own call, on kernels that are decoded here.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import yax_nb as yax
from interop.oracles import assert_same, distance

os.environ["KERAS_BACKEND"] = "jax"
pytestmark = pytest.mark.filterwarnings("ignore", "error::yax_nb.YaxWarning")
X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)


def haiku():
    import haiku as hk

    def net(x):
        x = hk.LayerNorm(-1, True, True)(hk.Conv1D(8, 3)(x))
        x += hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(x, x, x)
        return hk.nets.MLP([12, 3])(x)

    model = hk.transform(net)
    return model.apply, (model.init(jax.random.key(0), X), None, X), 7


def keras_model():
    import keras

    x = inputs = keras.Input(X.shape[1:])
    x = keras.layers.BatchNormalization()(keras.layers.Conv1D(8, 3, padding="same")(x))
    x += keras.layers.MultiHeadAttention(2, 4)(x, x)
    return keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Dense(12, "relu")(x)))


def keras():
    model = keras_model()
    trainable, others = ([v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables))
    return model.stateless_call, (trainable, others, X), 7


@pytest.fixture(scope="module", params=[haiku, keras])
def case(request):
    fn, (weights, *others), kernels = request.param()
    return fn, weights, others, kernels, yax.make_mox(fn, weights=0)(weights, *others)


def output(result):
    return jax.tree.leaves(result)[0]


def test_counts_and_values(case):
    fn, weights, others, _, mox = case
    sizes = [x.size for x in jax.tree.leaves(weights)]
    assert mox.attrs["num_params"] == sum(sizes) and len(yax.weight_table("/*", mox, weights)) == len(sizes)
    assert yax.memory(mox).param_bytes.sum() == 4 * sum(sizes)
    assert_same(jax.jit(mox)(weights, *others), fn(weights, *others))


def test_haikus_modules_are_scopes():
    fn, args, _ = haiku()
    mox = yax.make_mox(fn, weights=0)(*args)
    assert yax.query("//mlp/@num_params", mox) == (8 * 12 + 12 + 12 * 3 + 3,)
    assert sorted(yax.split("//mlp", mox, args[0])[0]) == ["mlp/~/linear_0", "mlp/~/linear_1"]
    assert "multi_head_attention" in set(yax.memory(mox).name)


def test_qlora_trains_merges_and_is_saved(case, tmp_path):
    fn, weights, others, kernels, mox = case
    query = yax.XPath("//dot_general[@weight] | //conv_general_dilated[@weight]", missing_ok=True)
    small = yax.sub(query, yax.nf4(4), mox)
    tuned = yax.sub(query, yax.lora(2), small)
    adapters, rest = yax.split("//*[@added]", tuned, yax.migrate(tuned, weights))
    assert len(jax.tree.leaves(adapters)) == 2 * kernels
    rng = np.random.default_rng(1)
    adapters = jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype(x.dtype), adapters)
    rounded = yax.merge(small, yax.migrate(small, weights))
    assert 0 < distance(output(fn(rounded, *others)), output(fn(weights, *others))) < 0.3

    def by_hand(adapters):
        def adapted(keys, kernel):
            if isinstance(adapters, list):
                own = adapters[-1].get(f"lora_{keys[0].idx}")
            else:
                own = adapters.get(keys[0].key, {}).get("lora") if keys[1].key == "w" else None
            return kernel if own is None else kernel + jnp.tensordot(own["a"], own["b"], 1)

        return jax.tree.map_with_path(adapted, rounded)

    def with_gradient(run):
        return jax.jit(jax.value_and_grad(lambda adapters: jnp.sin(output(run(adapters))).sum()))(adapters)

    ours = with_gradient(lambda adapters: tuned(yax.join(adapters, rest), *others))
    assert_same(ours, with_gradient(lambda adapters: fn(by_hand(adapters), *others)))
    assert_same(yax.merge(tuned, yax.join(adapters, rest)), by_hand(adapters))
    loaded, stored = yax.load(yax.save(tmp_path, tuned, adapters), mox, weights)
    assert_same(output(loaded(stored, *others)), output(fn(by_hand(adapters), *others)))


def test_freeze_and_cast(case):
    fn, weights, others, _, mox = case
    frozen = yax.sub("//conv_general_dilated", yax.freeze(), mox)
    ours, theirs = (
        jax.grad(lambda w, run=run: jnp.sin(output(run(w, *others))).sum())(weights) for run in (frozen, fn)
    )
    assert_same(ours, jax.tree.map(lambda x: x * (x.shape != (3, 8, 8)), theirs))
    low = yax.sub("/*/*", yax.cast(jnp.bfloat16), mox)
    assert set(yax.query("//dot_general/@in_dtype", low)) == {"bfloat16"}
    assert 0 < distance(output(low(weights, *others)), output(fn(weights, *others))) < 0.03


def test_a_keras_model_that_is_closed_over_is_refused_with_the_call_that_works():
    model = keras_model()
    for fn in (model, model.call, lambda x: model(x).sum()):
        with pytest.raises(yax.TraceError, match=r"make_mox\(model.stateless_call, weights=0\)"):
            yax.make_mox(fn)(X)
