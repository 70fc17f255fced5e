"""What trains after `freeze`, `configure` and `fold_batchnorm`, in Linen and under NNX's optimiser."""

import pickle
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from support.checks import KEY, assert_close, assert_tight, normal, randomised, trained

import yax_nb as yax

X, FIRST = normal(5, 4), "(//Dense)[1]"


def traced(*layers):
    model = nn.Sequential(layers)
    variables = jax.tree.map(jnp.abs, randomised(jax.eval_shape(model.init, KEY, X)))
    return model, yax.make_mox(model.apply)(variables, X), variables


def paths(tree):
    return {jax.tree_util.keystr(keys[1:], simple=True, separator="/") for keys, _ in jax.tree.leaves_with_path(tree)}


def test_added_picks_each_weight_that_a_resize_has_initialised():
    _, mox, variables = traced(nn.Dense(4), nn.Dense(4), nn.Dense(4), nn.Dense(2))
    wider = yax.sub("(//Dense)[2]", yax.configure(features=6), mox, resize=True)
    edited = yax.sub("//Sequential", yax.remat(), yax.sub(FIRST, yax.lora(2), wider))
    picked, _ = yax.split("//*[@added]", edited, yax.migrate(edited, variables))
    assert paths(picked) == {
        "layers_0/lora/a",
        "layers_0/lora/b",
        "layers_1/kernel",
        "layers_1/bias",
        "layers_2/kernel",
    }
    assert yax.query("//Dense[@added]/@name", edited) == ("layers_1", "layers_2")


def test_rows_of_weights_beside_a_query_name_only_their_own_arrays():
    _, mox, variables = traced(nn.Dense(4), nn.BatchNorm(use_running_average=True))
    rows = yax.weight_table("//BatchNorm", mox, leaf="mean")
    assert paths(yax.split([rows, "//BatchNorm"], mox, variables)[0]) == {
        "layers_1/mean",
        "layers_1/scale",
        "layers_1/bias",
    }


def test_a_frozen_weight_stays_in_a_jitted_step_with_old_momentum_and_an_average():
    model, _, variables = traced(nn.Dense(4), nn.Dense(2))
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jax.jit
    def step(weights, state, average):
        updates, state = optimizer.update(jax.grad(lambda w: model.apply(w, X).sum())(weights), state)
        return (
            optax.apply_updates(weights, updates),
            state,
            jax.tree.map(lambda a, w: a + (w - a) / 2, average, weights),
        )

    args = variables, step(variables, optimizer.init(variables), variables)[1], randomised(variables, 7)
    got, expected = yax.sub(FIRST, yax.freeze(), yax.make_mox(step)(*args))(*args), step(*args)
    assert_tight(got[0]["params"], {**expected[0]["params"], "layers_0": variables["params"]["layers_0"]})
    assert_tight(got[2], expected[2])


def descent(model):
    optimizer = optax.adamw(0.1, weight_decay=0.5)

    def step(weights):
        grads = jax.grad(lambda w: model.apply(w, X).sum())(weights)
        return optax.apply_updates(weights, optimizer.update(grads, optimizer.init(weights), weights)[0])

    return step


def scaled(weights):
    return jax.tree.map(lambda w: 0.9 * w, weights)


def is_fine(weights):
    return jnp.isfinite(weights["params"]["layers_1"]["bias"]).all()


MESH = jax.make_mesh((1,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
AROUND_A_STEP = {
    "twice": lambda step, w: step(step(w)),
    "scan": lambda step, w: jax.lax.scan(lambda w, _: (step(w), None), w, length=2)[0],
    "cond": lambda step, w: jax.lax.cond(is_fine(w), step, lambda w: w, w),
    "where": lambda step, w: jax.tree.map(lambda new, old: jnp.where(is_fine(w), new, old), step(w), w),
    "shard_map": lambda step, w: jax.shard_map(step, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())(w),
}


@pytest.mark.parametrize("around", AROUND_A_STEP.values(), ids=AROUND_A_STEP)
def test_a_frozen_weight_stays_whatever_is_around_the_step(around):
    model, _, variables = traced(nn.Dense(4), nn.Dense(2))

    def by_hand(weights):
        return {"params": {**descent(model)(weights)["params"], "layers_0": weights["params"]["layers_0"]}}

    mox = yax.make_mox(lambda w: around(descent(model), w))(variables)
    assert_close(yax.sub("//Dense[@features=4]", yax.freeze(), mox)(variables), around(by_hand, variables))


@pytest.mark.parametrize("around", [lambda step, w: scaled(step(w)), lambda step, w: step(scaled(w))])
def test_a_step_whose_decay_cannot_be_held_is_refused(around):
    model, _, variables = traced(nn.Dense(4), nn.Dense(2))
    with pytest.raises(yax.EditError, match="is frozen, but the traced step computes new values"):
        yax.sub(FIRST, yax.freeze(), yax.make_mox(lambda w: around(descent(model), w))(variables))


@pytest.mark.parametrize("change", [lambda w: w + 0.1, lambda w: w + jax.lax.stop_gradient(w.round() - w)])
def test_a_frozen_weight_stays_if_the_loss_changes_it_first(change):
    model, _, variables = traced(nn.Dense(4), nn.Dense(2))
    changing = SimpleNamespace(apply=lambda w, x: model.apply(jax.tree.map(change, w), x))
    got = yax.sub(FIRST, yax.freeze(), yax.make_mox(descent(changing))(variables))(variables)["params"]
    assert_tight(got, {**descent(changing)(variables)["params"], "layers_0": variables["params"]["layers_0"]})


def test_a_step_on_a_master_copy_is_refused():
    model, _, master = traced(nn.Dense(4), nn.Dense(2))

    def step(weights, master):
        master = jax.tree.map(lambda m, g: 0.9 * m - g, master, jax.grad(lambda w: model.apply(w, X).sum())(weights))
        return jax.tree.map(jnp.bfloat16, master), master

    with pytest.raises(yax.EditError, match="a copy in another dtype"):
        yax.sub(FIRST, yax.freeze(), yax.make_mox(step)(jax.tree.map(jnp.bfloat16, master), master))


def test_a_freeze_that_would_reach_the_scale_of_a_weight_norm_is_refused():
    _, mox, variables = traced(nn.WeightNorm(nn.Dense(4)), nn.Dense(2))
    with pytest.raises(yax.EditError, match="scale would be frozen too"):
        yax.sub(FIRST, yax.freeze(), mox)
    frozen = yax.sub("//WeightNorm", yax.freeze(), mox)
    assert trained(lambda w: frozen(w, X), variables) == {"layers_1/kernel", "layers_1/bias"}


def test_folding_changes_nothing_that_is_frozen_and_merges_only_for_evaluation():
    model, mox, variables = traced(nn.Dense(4, use_bias=False), nn.BatchNorm(use_running_average=True))
    for query in ("//Dense", "//BatchNorm", "//Dense | //BatchNorm"):
        with pytest.raises(yax.EditError, match="Fold first"):
            yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.sub(query, yax.freeze(), mox))
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), mox)
    whole = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.sub("//Sequential", yax.freeze(), mox))
    for frozen in (whole, yax.sub("//Dense", yax.freeze(), folded)):
        assert not trained(lambda w, frozen=frozen: frozen(w, X), yax.migrate(frozen, variables))
    with pytest.raises(yax.EditError, match="`evaluating=True`"):
        yax.merge(folded, yax.migrate(folded, variables))
    assert_close(model.apply(yax.merge(folded, yax.migrate(folded, variables), evaluating=True), X), mox(variables, X))


def scanned_nnx_model():
    from flax import nnx

    class Scanned(nnx.Module):
        """Its own code sorts the variables by type."""

        def __init__(self):
            self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
            self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            axes = nnx.StateAxes({nnx.Param: 0, ...: None})
            run = nnx.scan(lambda layer, x: layer(x), in_axes=(axes, nnx.Carry), out_axes=nnx.Carry)
            return self.head(run(self.stack, x))

    return Scanned()


def test_an_nnx_optimizer_passes_frozen_params_by():
    from flax import nnx

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(X)).sum())(model))

    original = scanned_nnx_model()
    model = yax.migrate(yax.sub("//*[@name='stack']", yax.freeze(), yax.make_mox(original)(X)), original)
    assert_close(model(X), original(X))
    step(model, nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param))
    assert_tight(model.stack.kernel[...], original.stack.kernel[...])
    assert (model.head.kernel[...] != original.head.kernel[...]).all()
    assert type(original.stack.kernel) is nnx.Param


def test_a_frozen_nnx_model_is_pickled_as_it_is():
    from flax import nnx

    original = nnx.Sequential(nnx.PReLU(), nnx.PReLU(0.5))
    model = yax.migrate(yax.sub("(//PReLU)[1]", yax.freeze(), yax.make_mox(original)(X)), original)
    again = pickle.loads(pickle.dumps(model))
    assert_close(again(X), original(X))
    assert len(jax.tree.leaves(nnx.state(again, nnx.Param))) == 1


def test_a_module_whose_weights_another_model_reads_is_not_replaced():
    model, _, variables = traced(nn.Dense(4), nn.Dense(2))

    def both(variables):
        return model.apply(variables, X), nn.Dense(4).apply({"params": variables["params"]["layers_0"]}, X)

    with pytest.raises(yax.EditError, match="also read by another model"):
        yax.sub(FIRST, nn.Dense(4), yax.make_mox(both)(variables))
