"""What is particular to Equinox: its own layers, transforms and tools, on traced and on migrated models."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support.checks import KEY, assert_close, normal
from support.kits import BATCH, X, kit_of

import yax_nb as yax


def mlp(act=jax.nn.relu, **options):
    return eqx.nn.MLP(4, 3, 5, 2, act, key=KEY, **options)


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def edited(model, *edit, args=(X,)):
    """The Mox, and the model that computes it."""
    mox = yax.sub(*edit, yax.make_mox(model)(*args))
    return mox, yax.migrate(mox, model)


def adapted(model):
    """With adapters that are not zero."""
    mox, new = edited(model, "//Linear", yax.lora(2))
    picked, rest = yax.split("//LoRA", mox, new)
    return mox, eqx.combine(jax.tree.map(lambda w: normal(*w.shape), picked), rest)


def loss(model, x=X):
    return jnp.sin(model(x)).sum()


def test_the_tree_of_an_mlp():
    mox = yax.make_mox(mlp())(X)
    assert yax.query("//Linear/@path", mox) == ("layers/0", "layers/1", "layers/2")
    assert yax.query("//Linear/@in_features", mox) == (4, 5, 5)
    assert yax.query("count(//relu)", mox) == 2 and mox.attrs["num_params"] == 25 + 30 + 18
    assert yax.query("//*[@scope]", mox) == ()  # Equinox's own named scopes


def test_an_abstract_model_is_traced_and_migrated():
    abstract = eqx.filter_eval_shape(mlp)
    mox, new = edited(abstract, "//Linear", yax.lora(2))
    assert new.layers[0].lora.a.shape == (4, 2) and not arrays(new)
    assert_close(yax.migrate(mox, mlp())(X), mlp()(X))


TRANSFORMS = {
    "filter_jit": lambda model: eqx.filter_jit(loss)(model),
    "filter_jit_of_the_model": lambda model: eqx.filter_jit(model)(X),
    "filter_grad": lambda model: arrays(eqx.filter_grad(loss)(model)),
    "filter_vmap": lambda model: eqx.filter_vmap(loss, in_axes=(None, 0))(model, BATCH),
    "vmap_of_the_model": lambda model: jax.vmap(model)(BATCH),
    "filter_checkpoint": lambda model: arrays(eqx.filter_grad(eqx.filter_checkpoint(loss))(model)),
    "partition": lambda model: eqx.combine(*eqx.partition(model, eqx.is_array))(X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_a_migrated_model_and_inside_a_trace(name):
    transform, expected = TRANSFORMS[name], TRANSFORMS[name](mlp(jnp.sin))
    assert_close(transform(edited(mlp(), "//relu", yax.call(jnp.sin))[1]), expected)
    mox = yax.make_mox(transform)(mlp())
    assert yax.query('//Linear[@phase="forward"]/@path', mox) == ("layers/0", "layers/1", "layers/2")
    assert_close(yax.sub('//relu[@phase="forward"]', yax.call(jnp.sin), mox)(mlp()), expected)


def test_filter_jit_tells_edits_apart_and_compiles_each_once():
    runs = []
    run = eqx.filter_jit(lambda model: runs.append(1) or model(X))
    for count, act in enumerate([jnp.sin, jnp.cos], 1):
        mox, new = edited(mlp(), "//relu", yax.call(act))
        assert_close([run(new), run(yax.migrate(mox, mlp()))], [mlp(act)(X)] * 2)
        assert len(runs) == count
    assert_close(run(mlp()), mlp()(X))


def test_an_ensemble():
    def build(act):
        return eqx.filter_vmap(lambda key: eqx.nn.MLP(4, 3, 5, 1, act, key=key))(jax.random.split(KEY))

    run = eqx.filter_vmap(lambda model: model(X))
    mox = yax.sub("//Linear", yax.lora(2), yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(run)(build(jax.nn.relu))))
    new = yax.migrate(mox, build(jax.nn.relu))
    assert new.layers[0].lora.a.shape == (2, 4, 2)
    assert_close([mox(new), run(new)], [run(build(jnp.sin))] * 2)


def test_an_mlp_that_scans_its_layers():
    def build(act):
        return eqx.nn.MLP(4, 3, 5, 3, act, scan=True, key=KEY)

    mox, new = edited(build(jax.nn.relu), "//relu", yax.call(jnp.sin))
    assert yax.query("//scan//Linear/@num_params", mox) == (2 * 30,)
    assert_close(*(arrays(eqx.filter_grad(loss)(model)) for model in (new, build(jnp.sin))))


def test_optax_trains_the_adapters_of_a_partitioned_model():
    mox, new = edited(mlp(), "//Linear", yax.lora(2))
    picked, rest = eqx.partition(new, yax.mask("//LoRA", mox, new))
    assert eqx.tree_equal((picked, rest), yax.split("//LoRA", mox, new))
    optimizer = optax.adamw(0.02)

    @eqx.filter_jit
    def step(picked, state):
        value, grads = eqx.filter_value_and_grad(lambda picked: loss(eqx.combine(picked, rest)))(picked)
        updates, state = optimizer.update(grads, state, picked)
        return eqx.apply_updates(picked, updates), state, value

    state = optimizer.init(picked)
    for _ in range(5):
        picked, state, value = step(picked, state)
    tuned = yax.join(picked, rest)
    assert loss(tuned) < value < loss(mlp())
    assert_close(yax.merge(mox, tuned)(X), tuned(X))


def test_optax_takes_a_whole_migrated_model():
    def stepped(model):
        optimizer, params = optax.adam(0.1), eqx.filter(model, eqx.is_array)
        updates, _ = optimizer.update(eqx.filter_grad(loss)(model), optimizer.init(params), params)
        return eqx.apply_updates(model, updates)(X)

    assert_close(stepped(edited(mlp(), "//relu", yax.call(jnp.sin))[1]), stepped(mlp(jnp.sin)))


def test_a_checkpoint_restores_into_the_same_edits_and_a_merged_one_into_the_original(tmp_path):
    mox, tuned = adapted(mlp())
    eqx.tree_serialise_leaves(tmp_path / "tuned.eqx", tuned)
    eqx.tree_serialise_leaves(tmp_path / "merged.eqx", yax.merge(mox, tuned))
    fresh = edited(mlp(), "//Linear", yax.lora(2))[1]
    assert not jnp.allclose(fresh(X), tuned(X))
    for name, like in ("tuned.eqx", fresh), ("merged.eqx", mlp()):
        assert_close(eqx.tree_deserialise_leaves(tmp_path / name, like)(X), tuned(X), 1e-4)


def test_tree_at_keeps_the_edits():
    def without_bias(model):
        return eqx.tree_at(lambda model: model.layers[0].bias, model, jnp.zeros(5))

    assert_close(without_bias(edited(mlp(), "//relu", yax.call(jnp.sin))[1])(X), without_bias(mlp(jnp.sin))(X))
    off = eqx.tree_at(lambda m: [layer.lora.b for layer in m.layers], adapted(mlp())[1], replace_fn=jnp.zeros_like)
    assert_close(off(X), mlp()(X))


def test_a_part_of_a_migrated_model_is_edited_too_and_can_be_traced_again():
    tuned = adapted(mlp())[1]
    first = tuned.layers[0]
    assert_close(first(X), mlp().layers[0](X) + X @ first.lora.a @ first.lora.b)
    assert_close(
        edited(eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.exp)]), "//exp", yax.call(jnp.sin))[1](X), jnp.sin(first(X))
    )


def test_inference_mode_of_a_migrated_model():
    def build(rate):
        return eqx.nn.Sequential([eqx.nn.Linear(4, 16, key=KEY), eqx.nn.Dropout(rate)])

    mox = yax.sub("//Dropout", yax.configure(p=0.5), yax.make_mox(build(0.1))(X, key=KEY))
    new = yax.migrate(mox, build(0.1))
    assert_close(new(X, key=KEY), build(0.5)(X, key=KEY))
    assert_close(eqx.nn.inference_mode(new)(X), build(0.5).layers[0](X))


@pytest.mark.parametrize(
    ("build", "shape", "a", "b"),
    [
        (lambda: eqx.nn.Linear(4, 4, key=KEY), (4,), (4, 2), (2, 4)),
        (lambda: eqx.nn.Conv2d(4, 5, (3, 2), stride=2, key=KEY), (4, 6, 6), (4, 3, 2, 2), (2, 5)),
        (lambda: eqx.nn.Conv1d(4, 6, 3, groups=2, key=KEY), (4, 6), (2, 3, 2), (2, 6)),
        (lambda: eqx.nn.ConvTranspose1d(4, 5, 3, stride=2, key=KEY), (4, 6), (4, 3, 2), (2, 5)),
    ],
    ids=["linear", "conv", "grouped", "transposed"],
)
def test_adapters_have_the_inputs_first_in_the_order_of_the_kernel(build, shape, a, b):
    x = normal(*shape)
    mox, new = edited(build(), "/*/module_call", yax.lora(2), args=(x,))
    new = eqx.tree_at(lambda model: model.lora.b, new, normal(*b))
    merged = yax.merge(mox, new)
    assert jax.tree.structure(merged) == jax.tree.structure(build())
    assert_close(new(x), merged(x), 1e-4)
    assert (new.lora.a.shape, new.lora.b.shape) == (a, b)


def test_attention_with_a_mask_and_dropout():
    model, args = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.3, key=KEY), (BATCH, BATCH, BATCH, jnp.tri(5, dtype=bool))
    mox = yax.make_mox(model)(*args, key=KEY)
    assert yax.query("//Linear/@name", mox) == ("query_proj", "key_proj", "value_proj", "output_proj")
    doubled = yax.sub('//Linear[@name="query_proj"]', yax.wrap(lambda f, x: 2 * f(x)), mox)
    twin = eqx.tree_at(lambda model: model.query_proj.weight, model, replace_fn=lambda w: 2 * w)
    assert_close(yax.migrate(doubled, model)(*args, key=KEY), twin(*args, key=KEY))


def stateful(act=jax.nn.relu, mode="ema"):
    layers = [eqx.nn.Linear(4, 4, key=KEY), eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode=mode), eqx.nn.Lambda(act)]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


def batched(model, state, x):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_a_sequential_threads_its_state_through_training_and_inference(mode):
    def results(run, model, state):
        for x in BATCH, 2 * BATCH[:3]:
            out, state = run(model, state, x)
        return out, arrays(state), run(eqx.nn.inference_mode(model), state, BATCH)[0]

    mox = yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(batched)(*stateful(mode=mode), BATCH))
    mox = yax.sub("//BatchNorm", yax.remat(), mox)
    expected = results(batched, *stateful(jnp.sin, mode))
    for run in mox, eqx.filter_jit(batched):
        model, state = stateful(mode=mode)
        assert_close(results(run, yax.migrate(mox, model), state), expected, 1e-4)


def test_a_replacement_that_keeps_statistics_is_refused():
    with pytest.raises(yax.EditError, match=r"keeps statistics.*tree_at"):
        yax.sub("//BatchNorm", eqx.nn.BatchNorm(4, "batch", mode="ema"), yax.make_mox(batched)(*stateful(), BATCH))


class Language(eqx.Module):
    shared: eqx.nn.Shared
    act: object

    def __init__(self, act=jax.nn.relu):
        pair = eqx.nn.Embedding(6, 4, key=KEY), eqx.nn.Linear(4, 6, key=KEY)
        self.shared, self.act = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight), act

    def __call__(self, token):
        embed, head = self.shared()
        return head(self.act(embed(token)))


def test_shared_weights_count_once_and_get_both_gradients():
    token = jnp.array(2)
    mox, new = edited(Language(), "//relu", yax.call(jnp.sin), args=(token,))
    assert yax.query("//Embedding/@num_params | //Linear/@num_params", mox) == (24, 30)
    assert mox.attrs["num_params"] == 30
    assert_close(*(arrays(eqx.filter_grad(loss)(model, token)) for model in (new, Language(jnp.sin))))


def test_a_shared_weight_is_neither_frozen_nor_merged_in_silence():
    token = jnp.array(2)
    with pytest.warns(yax.YaxWarning, match="also used outside"):
        edited(Language(), "//Linear", yax.freeze(), args=(token,))
    with pytest.raises(yax.EditError, match=r"also used|tied|[Ss]hared"):
        yax.merge(*edited(Language(), "//Linear", yax.lora(2), args=(token,)))


class Picky(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x):
        return self.layer(x) * (2 if type(self.layer) is eqx.nn.Linear else 1)


def test_layers_have_their_exact_type_while_traced_and_once_merged():
    model = Picky(eqx.nn.Linear(4, 4, key=KEY))
    assert_close(yax.make_mox(model)(X)(model, X), 2 * model.layer(X))
    mox, tuned = adapted(mlp())
    assert isinstance(tuned, eqx.nn.MLP) and isinstance(tuned.layers[0], eqx.nn.Linear)
    assert [type(layer) for layer in yax.merge(mox, tuned).layers] == [eqx.nn.Linear] * 3


def test_a_test_of_an_edited_layers_exact_type_is_refused():
    model = Picky(eqx.nn.Linear(4, 4, key=KEY))
    with pytest.raises(yax.EditError, match="exact type, use `isinstance`"):
        edited(model, "//Linear", yax.after(eqx.nn.PReLU()))
    assert_close(edited(model, "//Linear", yax.lora(2))[1](X), model(X))  # the model does not see an adapter


def test_a_model_that_is_no_argument_is_refused():
    model = mlp()
    with pytest.raises(yax.TraceError, match=r"make_mox\(model\)\(x\)"):
        yax.make_mox(lambda x: model(x))(X)


def test_a_module_of_another_framework_is_refused():
    with pytest.raises(yax.EditError, match="Equinox"):
        yax.sub("//Linear", kit_of("linen").dense(5), yax.make_mox(mlp())(X))


WITHOUT_EQUINOX = """
import sys, flax.linen as nn, jax, yax_nb as yax
x = jax.numpy.ones(2)
variables = {"params": {"kernel": jax.numpy.eye(2), "bias": x}}
mox = yax.sub("//Dense", yax.lora(1), yax.make_mox(nn.Dense(2).apply)(variables, x))
yax.merge(mox, yax.join(*yax.split("//LoRA", mox, yax.migrate(mox, variables))))
print("equinox" in sys.modules)
import equinox as eqx
print(yax.query("//Linear/@num_params", yax.make_mox(eqx.nn.Linear(2, 2, key=jax.random.key(0)))(x)))
"""


def test_equinox_is_imported_only_by_the_user_who_may_do_so_late():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_EQUINOX], text=True).split() == ["False", "(6,)"]


def test_a_module_without_arrays_is_replaced_and_follows_the_mode():
    def net(rate):
        return eqx.nn.Sequential([eqx.nn.Linear(4, 64, key=KEY), eqx.nn.Dropout(rate)])

    mox = yax.sub("//Dropout", eqx.nn.Dropout(0.9), yax.make_mox(net(0.5))(X, key=KEY))
    new = yax.migrate(mox, net(0.5))
    assert_close(new(X, key=KEY), net(0.9)(X, key=KEY))
    assert_close(eqx.nn.inference_mode(new)(X, key=KEY), net(0.0)(X, key=KEY))
    with pytest.warns(yax.YaxWarning, match="in training mode"):
        mox(eqx.nn.inference_mode(net(0.5)), X, key=KEY)


@pytest.mark.parametrize("fields", [{"use_final_bias": False}, {"depth": 1}])
def test_a_field_that_only_the_constructor_reads_is_refused(fields):
    with pytest.raises(yax.EditError, match="when it is built"):
        edited(mlp(), "//MLP", yax.configure(**fields))


def test_adapters_under_vmap_give_no_warning():
    model, state = stateful()
    mox = yax.sub("//Linear", yax.lora(2), yax.make_mox(batched)(model, state, BATCH))
    assert_close(mox(yax.migrate(mox, model), state, BATCH)[0], batched(*stateful(), BATCH)[0])
