"""`sub` with functions, modules, rules and nodes of other traces, against models written by hand."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from support.checks import KEY, assert_close, normal, randomised, shapes
from support.edit_models import (
    DROPOUT,
    LIFTS,
    Around,
    Block,
    Cell,
    Lifted,
    Net,
    PReLU,
    X,
    assert_same_model,
    net,
    traced,
)

import yax_nb as yax


def centred(x):
    return x - x.mean()


@pytest.mark.parametrize("how", LIFTS)
def test_a_replacement_sees_what_the_modules_own_code_sees(how):
    mox, variables = traced(Lifted(how))
    edited = yax.sub("//relu", yax.call(centred), mox)
    assert_same_model(edited, Lifted(how, partial(Block, act=centred)).apply, variables, X)


@pytest.mark.parametrize("how", LIFTS)
def test_modules_with_weights_in_place_of_a_module_and_an_equation(how):
    mox, variables = traced(Lifted(how))
    edited = yax.sub("//relu", PReLU(), yax.sub("//LayerNorm", nn.RMSNorm(), mox))
    by_hand = Lifted(how, partial(Block, act=lambda x: PReLU()(x), norm=nn.RMSNorm))
    migrated = yax.migrate(edited, variables)
    assert shapes(migrated) == shapes(jax.eval_shape(by_hand.init, KEY, X))
    assert_same_model(edited, by_hand.apply, migrated, X)


def test_new_weights_are_what_init_gives_and_old_ones_are_the_same_arrays():
    mox, variables = traced(Lifted("scan"))
    migrated = yax.migrate(yax.sub("//relu", PReLU(), mox), variables, KEY)["params"]["layers"]["block"]
    by_hand = Lifted("scan", partial(Block, act=lambda x: PReLU()(x))).init(KEY, X)
    assert_close(migrated["PReLU_0"], by_hand["params"]["layers"]["block"]["PReLU_0"])
    assert migrated["dense"]["kernel"] is variables["params"]["layers"]["block"]["dense"]["kernel"]
    assert "PReLU_0" not in variables["params"]["layers"]["block"]


def test_new_weights_are_stacked_when_the_scan_is_outside_the_model():
    def scanned(cell):
        return lambda stack, x: jax.lax.scan(lambda x, layer: cell.apply(layer, x), x, stack)[0]

    stack = jax.vmap(Cell().init, (0, None))(jax.random.split(KEY, 3), X)
    edited = yax.sub("//relu", PReLU(), yax.make_mox(scanned(Cell()))(stack, X))
    migrated = yax.migrate(edited, stack)
    slopes = migrated["params"]["block"]["PReLU_0"]["slope"]
    assert slopes.shape == (3, 4) and not jnp.allclose(slopes[0], slopes[1])
    assert_same_model(edited, scanned(Cell(partial(Block, act=lambda x: PReLU()(x)))), migrated, X)


def test_one_instance_of_a_jitted_class():
    mox, variables = traced(Lifted("jit"))
    edited = yax.sub('//Block[starts-with(@path, "layers")]/relu', yax.call(jnp.sin), mox)
    params = variables["params"]
    first = Cell().apply({"params": params["other"]}, X)[0]
    assert_close(edited(variables, X), Cell(partial(Block, act=jnp.sin)).apply({"params": params["layers"]}, first)[0])


def test_one_of_several_equations_from_a_loop():
    def fn(x, acts=(nn.gelu,) * 3):
        for act in acts:
            x = act(x)
        return x

    edited = yax.sub("(//gelu)[2]", yax.call(jnp.sin), yax.make_mox(fn)(X))
    assert_close(edited(X), fn(X, (nn.gelu, jnp.sin, nn.gelu)))


def test_a_repeated_block_draws_new_masks_as_it_would_by_hand():
    class Twice(nn.Module):
        twice: bool

        @nn.compact
        def __call__(self, x):
            block = Block(name="block")
            return block(block(x, True), True) if self.twice else block(x, True)

    mox, variables = traced(Twice(False), rngs=DROPOUT)
    edited = yax.sub("//Block", yax.wrap(lambda f, x, train: f(f(x, train), train)), mox)
    assert_same_model(edited, Twice(True).apply, variables, X, rngs=DROPOUT)


def test_a_module_replaces_the_instance_with_all_its_methods_and_its_setup():
    class Tied(nn.Module):
        embed: type = nn.Embed

        def setup(self):
            self.table = self.embed(10, 4)

        def __call__(self, ids):
            return self.table.attend(self.table(ids) * (ids != 0)[..., None])

    class Factored(nn.Module):
        rows: int
        width: int

        def setup(self):
            self.matrix = self.param("u", nn.initializers.normal(1.0), (self.rows, 1)) * jnp.ones(self.width)

        def __call__(self, ids):
            return self.matrix[ids]

        def attend(self, x):
            return x @ self.matrix.T

    ids = jnp.array([[0, 3, 5]])
    mox, variables = traced(Tied(), ids)
    edited = yax.sub('//Embed[@entrypoint="__call__"]', Factored(10, 4), mox)
    migrated = yax.migrate(edited, variables, KEY)
    assert_close(migrated, Tied(Factored).init(KEY, ids))
    assert_close(edited(migrated, ids), Tied(Factored).apply(migrated, ids))
    with pytest.raises(yax.EditError, match="calls `attend`"):
        yax.sub("//Embed", nn.DenseGeneral(4), mox, resize=True)


def test_a_module_takes_its_own_name_if_no_sibling_has_it():
    mox, variables = traced(Net())
    for name, expected in [("classifier", "classifier"), ("block_0", "head")]:
        edited = yax.sub('//Dense[@name="head"]', nn.Dense(3, name=name), mox)
        assert set(yax.migrate(edited, variables, since=mox)["params"]) == {"block_0", "block_1", expected}
        assert yax.query("//Dense[@added]/@path", edited) == (expected,)


def test_batch_norm_to_layer_norm_and_back():
    with_stats = net(norm=partial(nn.BatchNorm, use_running_average=False))
    mox, variables = traced(with_stats, mutable=["batch_stats"])
    edited = yax.sub("//BatchNorm", nn.LayerNorm(), mox)
    migrated = yax.migrate(edited, variables)
    assert set(migrated) == {"params"}
    assert_same_model(edited, Net().apply, migrated, X, mutable=["batch_stats"])
    back = yax.sub("//LayerNorm", nn.BatchNorm(use_running_average=False), edited)
    again = yax.migrate(back, migrated, since=edited)
    assert_close(again, yax.migrate(back, variables, since=mox))
    assert_same_model(back, with_stats.apply, again, X, mutable=["batch_stats"])


def test_state_and_lists_survive_an_equation_edit():
    class Down(nn.Module):
        act: object

        @nn.compact
        def __call__(self, x, skips):
            x = self.act(nn.BatchNorm(use_running_average=False)(x))
            self.sow("intermediates", "seen", x)
            skips.append(x * 2)
            return x

    class Model(nn.Module):
        act: object = nn.relu

        @nn.compact
        def __call__(self, x):
            skips, down = [], Down(self.act)
            return down(down(x, skips), skips) + sum(skips)

    variables = Model().init(KEY, X)
    mox = yax.make_mox(Model().apply)(variables, X, mutable=True)
    assert_same_model(yax.sub("//relu", yax.call(jnp.sin), mox), Model(jnp.sin).apply, variables, X, mutable=True)


def test_resize_changes_a_head_and_what_follows_a_hidden_layer():
    mox, variables = traced(Net())
    with pytest.raises(yax.EditError, match=r'@path="head".*float32\[2,7\].*float32\[2,3\].*resize=True'):
        yax.sub('//Dense[@name="head"]', nn.Dense(7), mox)
    edited = yax.sub('//Dense[@name="head"]', nn.Dense(7), mox, resize=True)
    assert_same_model(edited, Net(classes=7).apply, yax.migrate(edited, variables), X)

    def mlp(width):
        return nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(2)])

    mox, variables = traced(mlp(4))
    for repl in nn.Dense(6), yax.configure(features=6):
        edited = yax.sub("(//Dense)[1]", repl, mox, resize=True)
        migrated = yax.migrate(edited, variables)
        assert migrated["params"]["layers_2"]["bias"] is variables["params"]["layers_2"]["bias"]
        assert_same_model(edited, mlp(6).apply, migrated, X)


def test_an_edit_in_a_traced_training_step_comes_before_the_gradient():
    def stepper(model):
        def step(state, x):
            return state.apply_gradients(grads=jax.grad(lambda p: model.apply({"params": p}, x).sum())(state.params))

        return step

    def state_of(params):
        return TrainState.create(apply_fn=None, params=params, tx=tx).replace(step=jnp.array(0))

    tx, params = optax.adam(0.1), traced(Net())[1]["params"]
    mox = yax.make_mox(stepper(Net()))(state_of(params), X)
    edited = yax.sub("//LayerNorm", nn.RMSNorm(), yax.sub("//relu", yax.call(jnp.sin), mox))
    state = state_of(yax.migrate(edited, params))
    assert_close(jax.jit(edited)(state, X), jax.jit(stepper(net(act=jnp.sin, norm=nn.RMSNorm)))(state, X), 1e-3)
    with pytest.raises(yax.EditError, match="optimiser's state"):
        yax.migrate(edited, state_of(params))
    with pytest.raises(yax.EditError, match="backward pass"):
        yax.sub('//dot_general[@phase="backward"]', yax.patch(0), mox)


def test_a_differentiated_equation_outside_any_module_is_refused():
    mox = yax.make_mox(jax.grad(lambda x: jax.nn.relu(x).sum()))(X)
    with pytest.raises(yax.EditError, match="has been differentiated"):
        yax.sub('//relu[@phase="forward"]', yax.call(jnp.sin), mox)


def test_under_a_bare_vmap_only_elementwise_replacements_are_taken():
    mox = yax.make_mox(jax.vmap(jax.nn.relu))(X)
    assert_close(yax.sub("//relu", yax.call(jax.nn.gelu), mox)(X), jax.nn.gelu(X))
    for fn in centred, lambda x: x / x.size:
        with pytest.raises(yax.EditError, match="whole batches"):
            yax.sub("//relu", yax.call(fn), mox)


@pytest.mark.parametrize(
    "control",
    [
        lambda f, x: jax.lax.scan(lambda c, r: (f(c + r), c), x[0], x, reverse=True),
        lambda f, x: jax.lax.cond(x.sum() < 1e9, lambda x: f(x), lambda x: x, x),
        lambda f, x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        lambda f, x: jax.jit(jax.checkpoint(lambda x: f(x)))(x),
    ],
)
def test_equations_inside_control_flow(control):
    mox = yax.make_mox(partial(control, jax.nn.relu))(X)
    assert_close(yax.sub("//relu", yax.call(centred), mox)(X), control(centred, X))


def test_an_edit_inside_a_custom_rule_gives_values_but_no_gradient():
    edited = yax.sub("//relu//max", yax.call(jnp.minimum), yax.make_mox(jax.nn.relu)(X))
    assert_close(edited(X), jnp.minimum(X, 0))
    with pytest.raises(yax.EditError, match="inside `relu`"):
        jax.grad(lambda x: edited(x).sum())(X)

    def custom(dense, x):
        def forward(dense, x):
            return nn.vjp(lambda dense, x: dense(x), dense, x)

        return nn.custom_vjp(lambda dense, x: dense(x), forward, lambda pull, g: pull(g))(dense, x)

    mox, variables = traced(Around(custom))
    edited = yax.sub("//Dense", yax.wrap(lambda f, x: 2 * f(x)), mox)
    assert_close(edited(variables, X), 2 * mox(variables, X))
    with pytest.raises(yax.EditError, match="custom derivative rule"):
        jax.grad(lambda v: edited(v, X).sum())(variables)


def test_custom_rules_elsewhere_are_kept():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
    mox = yax.make_mox(lambda x: jnp.sin(rounded(x)) + jax.nn.relu(x - x.max()))(jnp.zeros(()))
    assert jax.grad(yax.sub("//sin", yax.call(lambda x: 3 * x), mox))(jnp.zeros(())) == 3


def test_a_query_that_reaches_into_an_activation_says_so():
    mox = yax.make_mox(lambda x: jnp.tanh(nn.gelu(x)))(X)
    with pytest.warns(yax.YaxWarning, match="`gelu` is made of") as caught:
        yax.sub("//tanh", yax.call(jnp.sin), mox)
    advice = str(caught[0].message).split("`")[-2]
    assert_close(yax.sub(advice, yax.call(jnp.sin), mox)(X), jnp.sin(nn.gelu(X)))


@pytest.mark.parametrize("repl", [yax.call(jnp.sin), yax.wrap(lambda f, x: -f(x))], ids=["call", "wrap"])
@pytest.mark.parametrize("kind", ["relu", "Dense"])
def test_a_position_from_the_end_says_when_it_is_another_node(kind, repl):
    model = Around(lambda dense, xs: [nn.relu(dense(x)) for x in xs])
    mox, variables = traced(model, [X] * 3)
    with pytest.warns(yax.YaxWarning, match="stays with the nodes that it first matched"):
        yax.sub(f"(//{kind})[last()]", repl, mox)(variables, [X] * 5)
    first = yax.sub(f"(//{kind})[1]", repl, mox)
    assert_close(first(variables, [X] * 5)[:3], first(variables, [X] * 3))


def test_a_bare_function_is_a_rule():
    mox, variables = traced(Net())
    expected = yax.sub('//relu[@path="block_1"]', yax.call(jnp.sin), mox)(variables, X)
    edited = yax.sub("//relu", lambda path, node: yax.call(jnp.sin) if "block_1" in path else node, mox)
    assert_close(edited(variables, X), expected)
    for bare in jax.nn.gelu, lambda path, node: 3:
        with pytest.raises(yax.EditError, match=r"write `call\("):
            yax.sub("//relu", bare, mox)
    with pytest.raises(ZeroDivisionError):
        yax.sub("//relu", yax.rule(lambda path, node: 1 / 0), mox)


def test_a_program_written_for_yax():
    mox, variables = traced(Net())
    for donor in yax.make_mox(jax.nn.gelu)(X), yax.make_mox(jax.nn.gelu)(X).children[0]:
        edited = yax.sub('//[@primitive="pjit"][@name="relu"]', donor, mox)
        assert_close(yax.eval_mox(edited, variables, normal(5, 4)), net(act=nn.gelu).apply(variables, normal(5, 4)))
    donor = yax.query("//gelu", yax.make_mox(lambda x: jax.nn.gelu(x + 1))(X))[0]
    assert_close(yax.sub("//relu", donor, mox)(variables, X), net(act=nn.gelu).apply(variables, X))
    donor = traced(nn.Dense(3, use_bias=False))[0].children[0]
    edited = yax.sub("//module_call[@features=3]", lambda path, node: donor, mox)
    migrated = yax.migrate(edited, variables)
    assert shapes(migrated["params"]["Dense_0"]) == {"kernel": (4, 3)} and "head" not in migrated["params"]
    assert edited(migrated, X).shape == (2, 3)


def test_a_donors_extra_inputs_become_trailing_arguments():
    class Shifted(nn.Module):
        @nn.compact
        def __call__(self, x, shift):
            return nn.Dense(4)(x) + shift

    mox, variables = traced(Around(lambda dense, x: jnp.sin(dense(x))))
    shift = normal(4)
    edited = yax.sub("//Dense", yax.make_mox(Shifted())(X, shift).children[0], mox)
    migrated = yax.migrate(edited, variables)
    inner = {"params": migrated["params"]["Shifted_0"]}
    assert_close(edited(migrated, X, shift), jnp.sin(Shifted().apply(inner, X, shift)))
    edited = yax.sub("//sin", yax.make_mox(jnp.multiply)(X, X).children[0], mox)
    assert_close(edited(variables, X, 2 * X), Around(lambda dense, x: dense(x) * 2 * X).apply(variables, X))


def test_two_models_of_one_class_are_edited_apart():
    variables = {"student": traced(Net())[1], "teacher": randomised(traced(Net())[1], 5)}

    def distance(student):
        return lambda v, x: student.apply(v["student"], x) - Net().apply(v["teacher"], x)

    edited = yax.sub("(//Net)[1]//LayerNorm", nn.RMSNorm(), yax.make_mox(distance(Net()))(variables, X))
    migrated = yax.migrate(edited, variables)
    assert_close(edited(migrated, X), distance(net(norm=nn.RMSNorm))(migrated, X))


class Modal(nn.Module):
    @nn.compact
    def __call__(self, x, mode="a"):
        if "a" in mode:
            x = nn.LayerNorm(name="a")(x)
        return nn.LayerNorm(name="b")(x) if "b" in mode else x


def test_a_new_trace_warns_of_more_matches_and_refuses_none():
    variables = Modal().init(KEY, X, "ab")
    edited = yax.sub("//LayerNorm", yax.patch(1), yax.make_mox(Modal().apply)(variables, X))
    with pytest.warns(yax.YaxWarning, match='1 more, such as //LayerNorm\\[@path="b"'):
        assert_close(edited(variables, X, "ab"), jnp.zeros_like(X))
    with pytest.raises(yax.EditError, match="matches nothing in this call"):
        edited(variables, X, "b")


def test_a_function_that_has_changed_is_not_edited():
    settings = {"scale": 2.0}
    mox = yax.make_mox(lambda x: jax.nn.relu(x) * settings["scale"])(X)
    settings["scale"] = 3.0
    with pytest.raises(yax.TraceError, match="no longer computes"):
        yax.sub("//relu", yax.call(jnp.sin), mox)
    with pytest.raises(yax.TraceError, match="no longer computes"):
        yax.make_mox(lambda x: mox(x))(X)


def test_closed_over_weights_cannot_change():
    variables = traced(Net())[1]
    mox = yax.make_mox(lambda x: Net().apply(variables, x))(X)
    assert_close(yax.sub("//relu", yax.call(jnp.sin), mox)(X), net(act=jnp.sin).apply(variables, X))
    for repl in yax.lora(2), nn.Dense(4):
        with pytest.raises(yax.EditError, match=r"closes over them.*make_mox\(model.apply\)"):
            yax.sub('//Dense[@name="dense"]', repl, mox)


class Decoder(nn.Module):
    classes: int = 4

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes, name="head")(nn.MultiHeadDotProductAttention(2, decode=True, name="attn")(x))


def test_a_decode_cache_keeps_its_length():
    tokens = normal(2, 3, 4)
    variables = Decoder().init(KEY, tokens)
    mox = yax.make_mox(Decoder().apply)(variables, tokens[:, :1], mutable=["cache"])
    migrated = yax.migrate(yax.sub('//*[@name="head"]', nn.Dense(7), mox, resize=True), variables)
    assert migrated["cache"]["attn"]["cached_key"] is variables["cache"]["attn"]["cached_key"]
    with pytest.raises(yax.EditError, match="came from another input"):
        yax.sub('//*[@name="attn"]', nn.MultiHeadDotProductAttention(1, decode=True), mox)


def test_a_key_drawn_in_setup_is_not_drawn_again():
    class Noisy(nn.Module):
        def setup(self):
            self.key, self.dense = self.make_rng("dropout"), nn.Dense(4)

        def __call__(self, x):
            return self.dense(x) + jax.random.normal(self.key, x.shape)

    mox, variables = traced(Noisy(), rngs=DROPOUT)
    for recipe in yax.remat(), yax.freeze():
        with pytest.raises(yax.EditError, match="draws a random key in `setup`"):
            yax.sub("//Noisy", recipe, mox)
    tuned = yax.sub("//Noisy", yax.lora(2), mox)
    assert_close(tuned(yax.migrate(tuned, variables), X, rngs=DROPOUT), Noisy().apply(variables, X, rngs=DROPOUT))
    assert_same_model(yax.sub("//Dense", yax.remat(), mox), Noisy().apply, variables, X, rngs=DROPOUT)


def test_dropout_called_twice_and_a_padding_mask_survive_an_edit_elsewhere():
    class Model(nn.Module):
        act: object = nn.relu

        @nn.compact
        def __call__(self, ids):
            drop, x = nn.Dropout(0.5, deterministic=False), self.act(nn.Embed(5, 8)(ids))
            return jnp.where((ids == 0)[..., None], 0, drop(x + 1)), drop(x + 1)

    ids = jnp.array([[0, 3, 4]])
    mox, variables = traced(Model(), ids, rngs=DROPOUT)
    first, second = yax.sub("//relu", yax.call(jnp.sin), mox)(variables, ids, rngs=DROPOUT)
    assert_close((first, second), Model(jnp.sin).apply(variables, ids, rngs=DROPOUT))
    assert not first[0, 0].any() and (first[0, 1:] != second[0, 1:]).any()


def test_a_custom_vjp_survives_an_edit_elsewhere():
    reversed_gradient = jax.custom_vjp(lambda x: x)
    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    mox = yax.make_mox(lambda x: jnp.sin(reversed_gradient(x)))(jnp.ones(()))
    assert jax.grad(yax.sub("//sin", yax.call(lambda x: 3 * x), mox))(jnp.ones(())) == -3


def test_a_mode_is_never_lost_in_silence():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dropout(0.5, deterministic=not train)(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.softmax(Block(name="part")(x, train=train), axis=0)

    mox, _ = traced(Model())
    edited = yax.sub("//Block", yax.make_mox(Noisy())(X, False).children[0], mox)
    assert (edited({}, X, True, rngs=DROPOUT) != edited({}, X, False)).any()
    with pytest.raises(yax.EditError, match="passes `train=`"):
        yax.sub("//Block", yax.call(lambda x, deterministic=True: x), mox)


def test_weights_without_one_place_of_their_own_are_not_replaced():
    class Sharing(nn.Module):
        @nn.compact
        def __call__(self, x):
            nn.share_scope(self, block := Block())
            return nn.Dense(4)(block(x))

    with pytest.raises(yax.EditError, match="shares its scope"):
        yax.sub("//Block", nn.Dense(4), traced(Sharing())[0])
    params = traced(Net())[1]["params"]
    mox = yax.make_mox(lambda a, b: Net().apply({"params": {**a, **b}}, X))({"head": params.pop("head")}, params)
    with pytest.raises(yax.EditError, match="several dicts"):
        yax.sub('//Dense[@name="head"]', nn.Dense(3), mox)


def test_migrate_does_not_reset_a_trained_replacement():
    variables = Net().init(KEY, X)
    mox = yax.make_mox(Net().apply)(variables, X)
    first = yax.sub('//Dense[@name="head"]', nn.Dense(3), mox)
    trained = randomised(yax.migrate(first, variables, since=mox))
    second = yax.sub("//relu", yax.call(nn.gelu), first)
    with pytest.raises(yax.EditError, match=r"keeps the shape of params/head/bias.*since="):
        yax.migrate(second, trained)
    assert_close(yax.migrate(second, trained, since=first), trained)
    assert_close(
        yax.migrate(second, jax.tree.map(jnp.copy, variables), since=mox), yax.migrate(first, variables, since=mox)
    )
