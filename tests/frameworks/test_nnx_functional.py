"""NNX models that the traced function builds from its arguments. The oracle is the same model, passed whole."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

X = normal(3, 4)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(x)))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.stack = nnx.vmap(Block)(rngs.split(2))
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        graphdef, state = nnx.split(self.stack)
        return self.head(jax.lax.scan(lambda x, layer: (nnx.merge(graphdef, layer)(x), None), x, state)[0])


NET = Net(nnx.Rngs(0))
GRAPHDEF, STATE = nnx.split(NET)


def forward(state, x):
    return nnx.merge(GRAPHDEF, state)(x)


def rebuilt(state, x):
    nnx.update(model := Net(nnx.Rngs(1)), state)
    return model(x)


def loss_of(run):
    return lambda weights, x: jnp.sin(run(weights, x)).sum()


def train_state(params=STATE):
    return nnx.TrainState.create(GRAPHDEF, params=params, tx=optax.adam(0.1))


def train_step(train, x):
    return train.apply_gradients(jax.grad(lambda params: jnp.sin(train.apply(params)(x)[0]).sum())(train.params))


def modules(mox):
    return [(each.attrs["type"], each.attrs["path"], each.attrs["num_params"]) for each in yax.query("//*[@type]", mox)]


STYLES = {
    "merge": (forward, STATE),
    "pure dict": (forward, nnx.to_pure_dict(STATE)),
    "list": (forward, jax.tree.leaves(STATE, lambda leaf: isinstance(leaf, nnx.Variable))),
    "graphdef as an argument": (lambda both, x: nnx.merge(*both)(x), (GRAPHDEF, STATE)),
    "train state": (lambda train, x: train.apply(train.params)(x)[0], train_state()),
    "constructor": (rebuilt, STATE),
    "under jit": (jax.jit(forward), STATE),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_tree_is_that_of_the_model_passed_whole(style):
    fn, weights = STYLES[style]
    mox = yax.make_mox(fn)(weights, X)
    assert modules(mox) == modules(yax.make_mox(NET)(X))
    assert_close(mox(weights, X), NET(X))
    assert_close(yax.capture("//Linear[@name='head']", mox)(weights, X)[1].popitem()[1], NET(X))
    assert nnx.merge.__module__.startswith("flax.") and not hasattr(nnx.merge, "__wrapped__")


def head(rngs):
    return nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.tanh, nnx.Linear(3, 2, rngs=rngs))


EDITS = {
    "call": [("//relu", yax.call(jnp.tanh))],
    "skip": [("//Block[@path='blocks/0']", yax.skip())],
    "lora": [("//Linear", yax.lora(2))],
    "qlora": [("//Block/Linear", yax.nf4(4)), ("//Linear[@name='up']", yax.lora(2))],
    "factorize": [("//Block/Linear", yax.factorize(2))],
    "module": [("//Linear[@name='head']", head(nnx.Rngs(2)))],
    "module for an equation": [("//Block[@path='blocks/1']/relu", nnx.LayerNorm(8, rngs=nnx.Rngs(3)))],
    "freeze and remat": [("//Linear[@name='up']", yax.freeze()), ("//Block", yax.remat())],
    "roll": [("//Block[starts-with(@path, 'blocks')]", yax.roll())],
}


def edited(mox, name):
    for query, recipe in EDITS[name]:
        mox = yax.sub(query, recipe, mox)
    return mox


@pytest.mark.parametrize("name", EDITS)
def test_edits_give_what_they_do_on_the_model_passed_whole(name, tmp_path):
    whole = edited(yax.make_mox(NET)(X), name)
    model, mox = yax.migrate(whole, NET), yax.make_mox(forward)(STATE, X)
    functional = edited(mox, name)
    state = yax.migrate(functional, STATE)
    assert_close(nnx.to_pure_dict(state), nnx.to_pure_dict(nnx.state(model)))
    picked, rest = yax.split("/*", functional, state)
    nnx.update(model, nnx.to_pure_dict(picked := randomised(picked)))
    ours = jax.value_and_grad(lambda picked: loss_of(functional)(yax.join(picked, rest), X))(picked)
    theirs, others = yax.split("/*", whole, model)
    theirs = jax.value_and_grad(lambda picked: jnp.sin(yax.join(picked, others)(X)).sum())(theirs)
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))
    yax.save(tmp_path, functional, yax.join(picked, rest))
    loaded, weights = yax.load(tmp_path, mox, STATE)
    assert_close(loaded(weights, X), model(X))
    assert_close(forward(STATE, X), Net(nnx.Rngs(0))(X))


@pytest.mark.parametrize("weights", [STATE, nnx.to_pure_dict(STATE)], ids=["State", "pure dict"])
def test_merge_gives_a_state_for_the_users_graph_definition(weights):
    tuned = edited(yax.make_mox(forward)(weights, X), "qlora")
    adapters, rest = yax.split("//*[@added]", tuned, yax.migrate(tuned, weights))
    trained = yax.join(randomised(adapters), rest)
    merged = yax.merge(tuned, trained)
    assert jax.tree.structure(merged) == jax.tree.structure(weights)
    assert_close(forward(merged, X), tuned(trained, X))


@pytest.mark.parametrize("name", ["lora", "module", "skip"])
def test_a_step_with_a_train_state_trains_the_migrated_weights(name):
    tuned = edited(yax.make_mox(forward)(STATE, X), name)
    step, params = yax.replay(tuned, yax.make_mox(train_step)(train_state(), X)), randomised(yax.migrate(tuned, STATE))
    after = step(train_state(params), X)
    assert after.graphdef == GRAPHDEF
    assert_close(after.params, train_state(params).apply_gradients(jax.grad(loss_of(tuned))(params, X)).params)


def test_statistics_come_back_with_the_users_own_graph_definition():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    graphdef, params, stats = nnx.split(model, nnx.Param, ...)

    def step(params, stats, x):
        return graphdef.apply(params, jax.tree.map(lambda array: array, stats))(x)

    tuned = yax.sub("//Linear", yax.lora(2), yax.make_mox(step)(params, stats, X))
    y, (same, state) = yax.make_mox(step)(params, stats, X)(params, stats, X)
    assert same == graphdef
    assert_close(tuned(yax.migrate(tuned, params), stats, X)[0], y)
    assert_close((y, state), (model(X), nnx.state(model)))


def test_the_migrated_state_has_variables_of_its_own():
    state = jax.tree.map(jnp.copy, STATE)
    tuned = edited(yax.make_mox(forward)(state, X), "lora")
    for result in (yax.migrate(tuned, state), yax.merge(tuned, yax.migrate(tuned, state))):
        result["head"]["bias"][...] += 1
    assert_close(state, STATE)


def test_a_migrated_model_keeps_its_edits_when_it_is_split_and_merged():
    model = randomised(yax.migrate(edited(yax.make_mox(NET)(X), "lora"), NET))
    graphdef, state = nnx.split(model)
    mox = yax.make_mox(lambda state, x: nnx.merge(graphdef, state)(x))(state, X)
    assert yax.query("count(//LoRA)", mox) == 7
    assert_close(mox(state, X), model(X))


@pytest.mark.parametrize("fn", [lambda x: NET(x), lambda x: forward(STATE, x), lambda x: Net(nnx.Rngs(0))(x)])
def test_a_model_that_is_closed_over_is_refused(fn):
    with pytest.raises(yax.TraceError, match="Pass the model itself"):
        yax.make_mox(fn)(X)


def test_what_cannot_take_the_new_weights_is_refused():
    tuned = edited(yax.make_mox(forward)(STATE, X), "lora")
    with pytest.raises(yax.EditError, match="traced on a model's state"):
        yax.migrate(tuned, NET)
    with pytest.raises(yax.EditError, match="edit a trace of the model"):
        edited(yax.make_mox(forward)(STYLES["list"][1], X), "lora")
    graphdef, state = nnx.split((NET, nnx.Optimizer(NET, optax.adam(0.1), wrt=nnx.Param)))
    with pytest.raises(yax.EditError, match="build the optimiser on what `migrate` returns"):
        edited(yax.make_mox(lambda state, x: nnx.merge(graphdef, state)[0](x))(state, X), "lora")


class OwnBridge(nn.Module):
    """Builds its NNX layers from Linen's variables in each call."""

    @nn.compact
    def __call__(self, x):
        block = Block(nnx.Rngs(0))
        start = nnx.to_pure_dict(nnx.state(block))
        params = {name: self.param(name, lambda _, x: x, start[name]) for name in start}
        block = nnx.merge(nnx.graphdef(block), params)
        block.up.__class__ = type("Linear", (nnx.Linear,), {})  # as MaxText does
        return block(x)


@pytest.mark.parametrize("inner", [OwnBridge(), nnx.bridge.to_linen(Block)], ids=["its own", "ToLinen"])
def test_nnx_layers_that_a_linen_module_builds(inner):
    model = nn.Sequential([inner, nn.Dense(2)])
    variables = nn.unbox({"params": model.init(KEY, X)["params"]})
    mox = yax.make_mox(model.apply)(variables, X)
    assert [each[1:] for each in modules(mox) if each[0] == "Linear"] == [("layers_0/up", 40), ("layers_0/down", 36)]
    tuned = yax.sub("//Linear", yax.lora(2), yax.sub("//Linear", yax.quantize(8), mox))
    adapters, rest = yax.split("//*[@added]", tuned, yax.migrate(tuned, variables))
    weights = yax.join(adapters := randomised(adapters), rest)

    def by_hand(adapters):
        params = yax.join(adapters, rest)["params"]
        own = {
            name: {
                "bias": x["bias"],
                "kernel": x["kernel"]["q"] * x["kernel"]["scale"] + x["lora"]["a"] @ x["lora"]["b"],
            }
            for name, x in params["layers_0"].items()
        }
        return loss_of(model.apply)({"params": params | {"layers_0": own}}, X)

    ours = jax.value_and_grad(lambda adapters: loss_of(tuned)(yax.join(adapters, rest), X))
    assert_close(ours(adapters), jax.value_and_grad(by_hand)(adapters))
    assert_close(model.apply(yax.merge(tuned, weights), X), tuned(weights, X))
    with pytest.raises(yax.EditError, match="kept by a model that is written in Linen"):
        yax.sub("//Linear", nnx.Linear(4, 4, rngs=nnx.Rngs(0)), mox)


class AlongAxisOne(nnx.Module):
    """Its layers are stacked along axis 1, and it checks each kind of axis names against the rank."""

    KEYS = ("out_sharding", "sharding_names", "logical")

    def __init__(self):
        self.layer = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
        names = ("embed", "layers", "mlp")
        metadata = dict(zip(self.KEYS, (names, names, jax.P(*names)), strict=True))
        metadata |= {"partition_name": "layers", "sharding_rules": (("a", "b"),) * 3, "eager_sharding": False}
        self.layer.kernel = nnx.Param.from_metadata(normal(4, 3, 4), self.layer.kernel.get_metadata() | metadata)

    def __call__(self, x):
        graphdef, state = nnx.split(self.layer)
        state = jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), state)
        return jax.lax.scan(lambda x, layer: (nnx.merge(graphdef, layer)(x), None), x, state)[0]


def test_new_arrays_have_the_kernels_metadata_under_every_key():
    model = AlongAxisOne()
    tuned = yax.sub("//Linear", yax.dora(2), yax.sub("//Linear", yax.quantize(8), yax.make_mox(model)(X)))
    new = yax.migrate(tuned, model)
    expected = {"q": ("embed", "layers", "mlp"), "scale": ("mlp", "layers"), "magnitude": ("mlp", "layers")}
    expected |= {"a": ("embed", "layers", None), "b": (None, "layers", "mlp")}
    for path, variable in nnx.to_flat_state(nnx.state(new)):
        metadata, old = variable.get_metadata(), model.layer.kernel.get_metadata()
        assert [tuple(metadata[key]) for key in model.KEYS] == [expected[path[-1]]] * 3
        assert isinstance(metadata["logical"], jax.P)
        assert [metadata[key] for key in ("partition_name", "sharding_rules")] == ["layers", old["sharding_rules"]]
    assert yax.merge(tuned, new).layer.kernel.get_metadata() == model.layer.kernel.get_metadata()


def test_an_edit_of_a_remat_around_layers_that_the_call_assigns_again():
    class Assigning(Net):
        def run(self, layers, x):
            graphdef, state = nnx.split(layers)
            step = jax.checkpoint(lambda x, layer: (nnx.merge(graphdef, layer)(x), None))
            return jax.lax.scan(step, x, state)[0], layers

        def __call__(self, x):
            x, self.stack = self.run(self.stack, x)
            return x

    model = Assigning(nnx.Rngs(0))
    saving = yax.sub("//remat", yax.remat(jax.checkpoint_policies.everything_saveable), yax.make_mox(model)(X))
    assert_close(saving(model, X), model(X))


def test_a_traced_step_keeps_what_is_frozen():
    step = yax.sub("//Linear[@name='head']", yax.freeze(), yax.make_mox(train_step)(train_state(), X))
    ours, theirs = step(train_state(), X).params, train_step(train_state(), X).params
    assert_close(ours.pop("head"), STATE["head"])
    assert_close(ours["blocks"], theirs["blocks"])


def test_a_state_that_an_edit_empties_keeps_its_place():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    model(9 * X)
    model.eval()
    graphdef, *states = nnx.split(model, nnx.Param, ...)
    mox = yax.make_mox(lambda states, x: nnx.merge(graphdef, states[0], states[1])(x))(states, X)
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), mox)
    assert_close(folded(yax.migrate(folded, states), X), model(X))
