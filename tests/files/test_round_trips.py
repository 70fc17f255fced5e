"""What is saved computes the same when it is loaded."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from safetensors.numpy import load_file
from support.checks import KEY, assert_near, assert_tight, normal, randomised
from support.kits import WIDTH, Layer, kit_of
from support.saved_models import ADAPTERS, MODEL, MOX, TRAINED, TUNED, VARIABLES, X, assert_identical, by_hand
from support.uncompiled import uncompiled

import yax_nb as yax


def doubled(f, x):
    return 2 * f(x)


def shifted(x, by):
    return x + by


def only_heads(path, node):
    return yax.freeze() if path[-1] == "head" else node


def run(model):
    """In training mode: the output and the state."""
    return uncompiled(lambda: model.run(train=True))


def reloaded(folder, edited, mox=MOX, weights=VARIABLES, **functions):
    return yax.load(yax.save(folder, edited), mox, weights, functions=functions)


def test_adapters_alone_are_written_and_give_the_model_by_hand(kit, tmp_path):
    net = kit.net(Layer("scan"))
    edited = yax.sub(f"//{kit.DENSE}[@name='dense']", yax.lora(2, alpha=6), net.mox)
    trained = net.migrated(edited).shaken()
    adapters, rest = yax.split("//LoRA", edited, trained.weights)
    yax.save(tmp_path, edited, adapters)
    stored = {name.removeprefix("params/") for name in load_file(tmp_path / "weights.safetensors")}
    assert stored == {"block_0/dense/lora/a", "block_0/dense/lora/b"}
    loaded = net.using(*yax.load(tmp_path, net.mox, net.with_params(kit.rest(rest)).weights))
    assert_identical(loaded.params, trained.params)
    twin = kit.net(Layer("scan", lora=3.0)).with_params(trained.params)
    for model in loaded.ways(net):
        assert_near(uncompiled(model), uncompiled(twin))


def test_new_modules_come_back_from_the_folder_alone(kit, tmp_path):
    net = kit.net(Layer())
    edited = yax.sub("//*[@name='head']", kit.dense(5), net.mox, resize=True)
    edited = yax.sub("//LayerNorm", kit.norm("RMSNorm"), edited)
    edited = yax.sub("//relu", prelu := kit.prelu(), edited)
    trained = net.migrated(edited).shaken()
    yax.save(tmp_path, edited, trained.weights)
    loaded = net.using(*yax.load(tmp_path, net.mox, functions={"PReLU": type(prelu)}))
    assert_identical(loaded.params, trained.params)
    for model in loaded.ways(net):
        assert_tight(run(model), run(trained))  # with the same dropout
    assert_identical(net.migrated(loaded.function).params, net.migrated(edited).params)
    assert repr(loaded.function.edits) == repr(edited.edits)


def test_every_recipe(kit, tmp_path):
    net = kit.net(Layer("scan"), Layer())
    _, values = yax.capture("//*[@name='block_1']/LayerNorm", net.mox)(*kit.arguments(net, -net.x))
    edited = yax.sub("//*[@name='block_1']/LayerNorm", yax.patch(values), net.mox)
    edited = yax.sub("(//relu)[1]", yax.call(jax.nn.gelu), edited, iterations=slice(1, None))
    for query, recipe in [
        ("(//relu)[last()]", yax.call(functools.partial(shifted, by=normal(WIDTH)))),
        (yax.XPath("//*[@name=$name]", name="head"), yax.fake_quantize(3)),
        ("//*[@name='head']", yax.wrap(doubled)),
        ("//*[@name='block_0']/Dropout", yax.skip()),
        ("//*[@name='block_1']/Dropout", yax.configure(**{kit.RATE: 0.5})),
        ("//*[@name='block_1']/*[@name='dense']", yax.cast(jnp.bfloat16)),
        ("//*[@name='block_1']", yax.remat(jax.checkpoint_policies.dots_saveable)),
        (f"//{kit.DENSE}", only_heads),
    ]:
        edited = yax.sub(query, recipe, edited)
    functions = {each.__name__: each for each in (shifted, doubled, only_heads)}
    loaded = net.using(*reloaded(tmp_path, edited, net.mox, net.weights, **functions))
    assert_tight(run(loaded), run(net.migrated(edited)))
    assert repr(loaded.function.edits) == repr(edited.edits)


def test_nnx_layers_keep_their_streams_statistics_and_sharing(tmp_path):
    from flax import nnx

    net, rngs = kit_of("nnx").model("normed"), nnx.Rngs(4)
    shared = nnx.Linear(WIDTH, WIDTH, precision=jax.lax.Precision.HIGHEST, rngs=rngs)
    new = nnx.Sequential(shared, nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(WIDTH, rngs=rngs), nnx.tanh, shared)
    new.attention = nnx.MultiHeadAttention(2, WIDTH, rngs=rngs)  # has many settings
    new.eval()
    edited = yax.sub("//*[@name='dense']", new, net.mox)
    trained = net.migrated(edited).shaken()
    trained.weights.train()
    trained.weights(net.x)
    trained.weights.eval()
    loaded = net.using(*yax.load(yax.save(tmp_path, edited, trained.weights), net.mox))
    assert_tight(run(loaded), run(trained))
    assert loaded.weights.dense.layers[0] is loaded.weights.dense.layers[-1]
    assert len(nnx.state(loaded.weights.dense)["layers"]) == 3


def test_an_equinox_mlp_needs_no_functions(tmp_path):
    import equinox as eqx

    net, new = kit_of("equinox").net(Layer()), eqx.nn.MLP(WIDTH, WIDTH, 5, 1, key=KEY)
    edited = yax.sub("//*[@name='dense']", new, net.mox)
    with pytest.warns(yax.YaxWarning, match="untrained"):
        _, model = reloaded(tmp_path, edited, net.mox, net.weights)
    assert_tight(model.block_0.dense(net.x), new(net.x))


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float


class Pair(NamedTuple):
    first: Any
    second: Any


def test_arguments_keep_their_types(tmp_path):
    def keeping(x, kept):
        seen.append(kept)
        return x

    plain = [
        None,
        True,
        1,
        1.0,
        -0.0,
        float("inf"),
        2j,
        "é",
        (1, [2]),
        {2: "b", 1: "a"},
        {3},
        slice(1, None),
        ...,
        range(3),
    ]
    plain += [jnp.bfloat16, np.float16, np.dtype("int8"), float, jax.P("x", None), Settings(0.5), Pair(1, 2)]
    arrays = [np.arange(6.0).reshape(2, 3).T, np.float32(2), jnp.full(2, 0.5), jnp.zeros((0, 2)), np.ones(2, ">f4")]
    arrays += [jnp.arange(3).astype(dtype) for dtype in (jnp.int4, jnp.float8_e4m3fn, bool, jnp.complex64)]
    key, seen = jax.random.key(3, impl="rbg"), []
    edited = yax.sub("//relu", yax.call(functools.partial(keeping, kept=(plain, arrays, key))), MOX)
    seen.clear()
    reloaded(tmp_path, edited, **{"keeping(seen=[])": keeping, "Settings": Settings, "Pair": Pair})
    assert repr(seen[-1][0]) == repr(plain)
    assert repr(seen[-1][1]) == repr(arrays).replace("'>f4'", "float32")
    assert seen[-1][2] == key


def test_names_do_not_depend_on_where_a_trace_takes_the_weights(tmp_path):
    bare = yax.make_mox(lambda x, params: MODEL.apply({"params": params}, x))(X[:1], VARIABLES["params"])
    edited, params = yax.load(yax.save(tmp_path, TUNED, ADAPTERS), bare, VARIABLES["params"])
    assert_near(edited(X, params), by_hand(TRAINED))
    assert params["layers_0"]["kernel"] is VARIABLES["params"]["layers_0"]["kernel"]
    edited, variables = yax.load(yax.save(tmp_path, edited, params), MOX)
    assert_near(edited(variables, X), by_hand(TRAINED))


def test_a_training_step_takes_the_params_and_not_the_optimisers_state(tmp_path):
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: MODEL.apply({"params": p}, X).sum())(state.params))

    state = TrainState.create(apply_fn=None, params=VARIABLES["params"], tx=optax.sgd(0.1, momentum=0.9))
    edited, params = yax.load(yax.save(tmp_path, TUNED, ADAPTERS), yax.make_mox(step)(state), state.params)
    assert_identical(params, TRAINED["params"])
    with pytest.raises(yax.EditError, match="Pass the params alone"):
        yax.save(tmp_path, edited, TrainState.create(apply_fn=None, params=params, tx=state.tx))


def test_of_two_models_in_a_call_the_edited_one_gets_the_weights(tmp_path):
    both = {"student": VARIABLES, "teacher": randomised(VARIABLES, 9)}
    mox = yax.make_mox(lambda both: MODEL.apply(both["student"], X) - MODEL.apply(both["teacher"], X))(both)
    edited = yax.sub("/*/Sequential[1]/Dense", yax.lora(2, alpha=6), mox)
    edited, weights = yax.load(yax.save(tmp_path, edited, {"student": ADAPTERS}), mox, both)
    assert_near(edited(weights), by_hand(TRAINED) - by_hand(both["teacher"]))


def test_a_function_without_modules(tmp_path):
    weights = {"w": normal(4, 2)}
    mox = yax.make_mox(lambda weights, x: jnp.tanh(x @ weights["w"]))(weights, X)
    edited, loaded = yax.load(yax.save(tmp_path, yax.sub("//tanh", yax.call(jnp.sin), mox), weights), mox)
    assert_near(edited(loaded, X), np.sin(np.asarray(X) @ np.asarray(weights["w"])))


def test_nodes_as_the_selection_and_as_the_replacement(tmp_path):
    donor = yax.make_mox(jnp.tanh)(X)
    edited = yax.sub(yax.XPath("$nodes", nodes=yax.query("//relu", MOX)), donor, MOX)
    with pytest.raises(yax.YaxError, match="of another Mox"):
        reloaded(tmp_path, edited)
    fresh = yax.make_mox(MODEL.apply)(VARIABLES, X)
    edited, weights = reloaded(tmp_path, edited, fresh, **{f"<{donor.xpath} of another Mox>": donor})
    assert_near(edited(weights, X), by_hand(VARIABLES, np.tanh))


def mesh_of(*shape):
    return jax.make_mesh(shape, ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)


def test_boxed_bfloat16_loads_onto_the_shardings_of_what_it_replaces(tmp_path):
    model = nn.Dense(8, param_dtype=jnp.bfloat16, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", "y")))
    variables = jax.eval_shape(model.init, KEY, X)

    def traced(mesh):
        weights = jax.device_put(randomised(variables), nn.get_sharding(variables, mesh))
        return yax.make_mox(model.apply)(weights, X), weights

    mox, weights = traced(mesh_of(2, 4))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    trained = jax.tree.map(lambda w: w + 1, yax.migrate(edited, weights))
    yax.save(tmp_path, edited, trained)
    assert load_file(tmp_path / "weights.safetensors")["params/kernel"].dtype == jnp.bfloat16
    mox, weights = traced(mesh := mesh_of(4, 2))
    for given in (weights, None):
        _, loaded = yax.load(tmp_path, mox, given)
        assert_identical(loaded, trained)
        for array, sharding in zip(
            jax.tree.leaves(loaded), jax.tree.leaves(nn.get_sharding(loaded, mesh)), strict=True
        ):
            assert array.sharding.is_equivalent_to(sharding, array.ndim)


def test_a_sharded_nnx_replacement_stays_sharded(tmp_path):
    from flax import nnx

    init = nnx.with_partitioning(nnx.initializers.normal(), (None, "y"))
    with jax.set_mesh(mesh_of(2, 4)):
        model, new = (nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        mox = yax.make_mox(model := nnx.Sequential(model))(X)
        edited = yax.sub("//Linear", new, mox)
        _, loaded = yax.load(yax.save(tmp_path, edited, yax.migrate(edited, model, since=mox)), mox)
        assert loaded.layers[0].kernel[...].sharding.spec == jax.P(None, "y")
        assert_near(loaded(X), new(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Orbax's own use of JAX
def test_orbax_keeps_the_weights_and_save_the_edits(tmp_path):
    import orbax.checkpoint as ocp

    sharding = jax.NamedSharding(mesh_of(2, 4), jax.P("x"))
    shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharding), VARIABLES)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", jax.device_put(TRAINED, sharding))
        checkpointer.wait_until_finished()
        edited, target = yax.load(yax.save(tmp_path, TUNED), MOX, shapes)
        weights = checkpointer.restore(tmp_path / "orbax", target)
    assert weights["params"]["layers_0"]["lora"]["a"].sharding.spec == jax.P("x", None)
    assert_near(edited(weights, X), by_hand(TRAINED))


def test_weights_that_were_not_saved_are_never_taken_for_trained(tmp_path):
    assert yax.load(yax.save(tmp_path, TUNED), MOX)[1] is None
    with pytest.warns(yax.YaxWarning, match=r"untrained:\n  params/layers_0/lora/a\n  params/layers_0/lora/b\n"):
        yax.load(tmp_path, MOX, VARIABLES)
    first, rest = yax.split("(//LoRA)[1]", TUNED, TRAINED)
    with pytest.raises(yax.EditError, match=r"params/layers_2/lora/a[\s\S]*`rest=rest`"):
        yax.save(tmp_path, TUNED, first)
    assert_identical(yax.load(yax.save(tmp_path, TUNED, first, rest=rest), MOX, VARIABLES)[1], TRAINED)
    with pytest.raises(yax.EditError, match="only a part of the weights"):
        yax.load(tmp_path, MOX)
