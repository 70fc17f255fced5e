"""Edits that meet: one after another, or several from one rule."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised, trained
from support.edit_models import Around, Net, assert_same_model

import yax_nb as yax

X = normal(2, 4)
MLP = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(2)])


def edited(model, *edits, x=X):
    """The Mox after these `(query, replacement)`s, with its weights. A third item allows resizing."""
    variables = randomised(model.init(KEY, x))
    mox = original = yax.make_mox(model.apply)(variables, x)
    for query, replacement, *resize in edits:
        mox = yax.sub(query, replacement, mox, resize=bool(resize))
    return mox, randomised(yax.migrate(mox, variables, since=original))


@pytest.mark.parametrize("first", [yax.skip(), nn.RMSNorm(name="rms")], ids=["skipped", "renamed"])
def test_a_new_module_does_not_take_a_name_that_an_earlier_edit_freed(first):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.Dense(4)(nn.LayerNorm()(x)))

    class ByHand(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RMSNorm(name="rms")(x) if isinstance(first, nn.Module) else x
            return nn.LayerNorm(name="LayerNorm_1")(nn.Dense(4)(x))

    mox, weights = edited(Model(), ("//LayerNorm", first), ("//relu", nn.LayerNorm()))
    assert_same_model(mox, ByHand().apply, weights, X)


@pytest.mark.parametrize(
    "pair",
    [
        (yax.patch(0), yax.configure(use_bias=False)),
        (nn.Dense(4), yax.wrap(lambda f, x: 0 * f(x))),
        (nn.Dense(4), yax.lora(2)),
        (nn.Dense(4), nn.LayerNorm()),
        (nn.Dense(4), nn.Dense(4, use_bias=False)),
        (yax.lora(2), yax.lora(3)),
        (yax.configure(use_bias=False), yax.configure(precision="highest")),
    ],
)
def test_a_rule_cannot_treat_one_instance_in_two_ways(pair):
    choices = iter(pair)
    with pytest.raises(yax.EditError, match="different replacements"):
        edited(Around(lambda dense, x: dense(dense(x))), ("//Dense", yax.rule(lambda *_: next(choices))))


def test_a_rule_may_make_the_same_replacement_for_each_call():
    model = Around(lambda dense, x: dense(dense(x)))
    mox, weights = edited(model, ("//Dense", yax.rule(lambda *_: yax.configure(use_bias=False))))
    kernel = weights["params"]["dense"]["kernel"]
    assert_close(mox(weights, X), X @ kernel @ kernel)


def test_linen_refuses_to_replace_the_holder_of_a_shared_module():
    shared = nn.Dense(4)
    towers = nn.Sequential([nn.Sequential([shared]), nn.Sequential([shared])])
    with pytest.raises(yax.EditError, match="also called from elsewhere"):
        edited(towers, ("/*/*/Sequential[1]", nn.Dense(4)))
    mox, weights = edited(towers, ("/*/*/Sequential", nn.Dense(4)))
    assert_same_model(mox, nn.Sequential([nn.Dense(4), nn.Dense(4)]).apply, weights, X)


def test_adapters_train_in_modules_that_a_frozen_one_holds_as_fields():
    model = Around(lambda dense, x: nn.Sequential([dense, nn.tanh])(x))
    mox, weights = edited(model, ("//Sequential", yax.freeze()), ("//Dense", yax.lora(2)))
    assert trained(lambda weights: mox(weights, X), weights) == {"dense/lora/a", "dense/lora/b"}


def test_weights_that_a_resize_makes_anew_are_not_frozen():
    mox, weights = edited(MLP, ("/*/*", yax.freeze()), ("(//Dense)[1]", nn.Dense(6), "resize"))
    assert trained(lambda w: mox(w, X), weights) == {"layers_0/kernel", "layers_0/bias", "layers_2/kernel"}


def test_a_frozen_teacher_stays_frozen_where_its_student_gets_a_new_module():
    def distil(weights):
        return MLP.apply(weights["student"], X) - MLP.apply(weights["teacher"], X)

    weights = {name: randomised(MLP.init(KEY, X), seed) for seed, name in enumerate(("student", "teacher"))}
    mox = yax.sub("/*/Sequential", yax.freeze(), original := yax.make_mox(distil)(weights))
    mox = yax.sub("/*/Sequential[1]/Dense[2]", nn.Dense(2), mox)
    expected = {"student/params/layers_2/kernel", "student/params/layers_2/bias"}
    assert trained(mox, yax.migrate(mox, weights, since=original)) == expected


@pytest.mark.parametrize("recipe", [yax.freeze(), yax.remat(), yax.cast(jnp.bfloat16), yax.fake_quantize()], ids=repr)
def test_a_wider_head_inside_an_earlier_edit(recipe):
    head = ("(//Dense)[2]", nn.Dense(10), "resize")
    mox, weights = edited(MLP, ("/*/*", recipe), head)
    assert_close(mox(weights, X), edited(MLP, head, ("/*/*", recipe))[0](weights, X))
    assert {"layers_2/kernel", "layers_2/bias"} <= trained(lambda w: mox(w, X), weights)


@pytest.mark.parametrize(("first", "later"), [("//Dense", "//Dense"), ("/*/*", "//Dense"), ("//Dense", "/*/*")])
def test_the_later_cast_wins(first, later):
    mox, weights = edited(MLP, (first, yax.cast(jnp.bfloat16)), (later, yax.cast(jnp.float32)))
    assert yax.query("//dot_general/@out_dtype", mox) == ("float32", "float32")
    if first != "/*/*":
        assert_same_model(mox, MLP.apply, weights, X)


def test_configure_keeps_a_submodule_that_another_method_uses():
    class Coder(nn.Module):
        decodes: bool = True

        def setup(self):
            self.encoder, self.decoder = nn.Dense(4), nn.Dense(4)

        def __call__(self, x):
            return self.decode(self.encoder(x)) if self.decodes else self.encoder(x)

        def decode(self, z):
            return self.decoder(z)

    mox, weights = edited(Coder(), ("//Coder", yax.configure(decodes=False)))
    assert_close(mox(weights, X, method="decode"), Coder().apply(weights, X, method="decode"))


def test_migrate_does_not_reset_a_replacement_that_was_trained_after_a_further_edit():
    variables = Net().init(KEY, X)
    mox = yax.sub('//Dense[@name="head"]', nn.Dense(3), original := yax.make_mox(Net().apply)(variables, X))
    mox = yax.sub("//Block", yax.freeze(), mox)
    weights = randomised(yax.migrate(mox, variables, since=original))
    with pytest.raises(yax.EditError, match="keeps the shape of params/head/bias"):
        yax.migrate(yax.sub("//Block/Dense", yax.lora(2), mox), weights)


class Generator(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="out")(x)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="out")(nn.Dense(4, name="hidden")(x))


def test_a_new_module_in_the_second_of_two_models():
    weights = {"g": Generator().init(KEY, X), "c": Critic().init(KEY, X)}
    mox = yax.make_mox(lambda w: Critic().apply(w["c"], Generator().apply(w["g"], X)))(weights)
    head = nn.Dense(7, kernel_init=nn.initializers.zeros, bias_init=nn.initializers.ones)
    mox = yax.sub('//Critic/Dense[@name="out"]', head, mox, resize=True)
    assert_close(mox(yax.migrate(mox, weights)), jnp.ones((2, 7)))


def test_one_sub_over_two_frozen_models_frees_only_its_own_modules():
    short, long = (nn.Sequential([nn.Dense(4) for _ in range(depth)]) for depth in (1, 2))
    weights = {"a": short.init(KEY, X), "b": long.init(KEY, X)}
    mox = yax.make_mox(lambda w: short.apply(w["a"], X) * long.apply(w["b"], X))(weights)
    mox = yax.sub("//Dense[last()]", nn.Dense(4, use_bias=False), yax.sub("//Sequential", yax.freeze(), mox))
    assert trained(mox, yax.migrate(mox, weights)) == {"a/params/layers_0/kernel", "b/params/layers_1/kernel"}


def test_freeze_holds_statistics_that_the_function_computes():
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(KEY, X)

    def step(variables):
        return model.apply(jax.tree.map(lambda v: 1 * v, variables), X, mutable="batch_stats")[1]

    mox = yax.sub("//BatchNorm", yax.freeze(), yax.make_mox(step)(variables))
    assert_close(mox(variables)["batch_stats"], variables["batch_stats"])


def test_freeze_warns_of_a_weight_that_the_function_itself_uses():
    variables = MLP.init(KEY, X)
    mox = yax.make_mox(lambda v: MLP.apply(v, X) @ v["params"]["layers_2"]["kernel"].T)(variables)
    with pytest.warns(yax.YaxWarning, match="layers_2/kernel is also used outside"):
        yax.sub("//Dense", yax.freeze(), mox)


def test_freeze_holds_what_setup_computes_and_does_not_warn():
    class Decay(nn.Module):
        def setup(self):
            self.rate = jnp.exp(self.param("log_rate", nn.initializers.ones, (4,)))

        def __call__(self, x):
            return x * self.rate

    mox, weights = edited(nn.Sequential([Decay(), nn.Dense(4)]), ("//Decay", yax.freeze()))
    assert trained(lambda w: mox(w, X), weights) == {"layers_1/kernel", "layers_1/bias"}


@pytest.mark.parametrize(
    "recipe", [yax.freeze(), yax.cast(jnp.bfloat16), yax.configure(precision="highest"), nn.Dense(4)]
)
def test_capture_intermediates_notes_an_edited_module_once(recipe):
    mox, weights = edited(nn.Sequential([nn.Dense(4)]), ("//Dense", recipe))
    out, state = mox(weights, X, capture_intermediates=True)
    assert_close(state["intermediates"]["layers_0"], {"__call__": (out,)})


def test_an_edited_module_may_go_idle_after_a_resize():
    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = nn.Dense(8, name="main")(x)
            return y + (x if x.shape == y.shape else nn.Dense(8, name="projection")(x))

    model = nn.Sequential([nn.Dense(4), Residual()])
    mox, weights = edited(model, ("//Dense", yax.remat()), ("(//Dense)[1]", nn.Dense(8), "resize"))
    assert_close(mox(weights, X), nn.Sequential([nn.Dense(8), Residual()]).apply(weights, X))


def test_patch_refuses_values_whose_positions_an_edit_has_shifted():
    mox = yax.make_mox(lambda x: nn.relu(nn.relu(nn.relu(x) + 1) + 10))(X)
    _, values = yax.capture("//relu", mox)(X)
    with pytest.raises(yax.EditError, match="may have stood for another node"):
        yax.sub("(//relu)[last()]", yax.patch(values), yax.sub("(//relu)[1]", yax.call(nn.gelu), mox))


def test_a_mox_that_a_replacement_calls_keeps_its_edits():
    inner, inner_weights = edited(nn.Sequential([nn.Dense(4), nn.relu]), ("//relu", yax.call(jnp.sin)))

    class Caller(nn.Module):
        def __call__(self, x):
            return inner(inner_weights, x)

    mox, weights = edited(nn.Sequential([nn.LayerNorm(), nn.Dense(4)]), ("//Dense", Caller()))
    normed = nn.LayerNorm().apply({"params": weights["params"]["layers_0"]}, X)
    assert_close(mox(weights, X), inner(inner_weights, normed))


@pytest.mark.parametrize("replacement", [nn.LayerNorm(), yax.skip()], ids=["a module", "skip"])
def test_a_dict_that_the_function_looks_up_stays_when_it_is_emptied(replacement):
    model = nn.Sequential([nn.BatchNorm(use_running_average=True)])
    variables = model.init(KEY, X)
    mox = yax.make_mox(lambda v: model.apply({name: v[name] for name in ("params", "batch_stats")}, X))(variables)
    mox = yax.sub("//BatchNorm", replacement, mox)
    weights = yax.migrate(mox, variables)
    assert weights["batch_stats"] == {}
    assert_close(mox(weights), jax.nn.standardize(X, epsilon=1e-6) if isinstance(replacement, nn.Module) else X)


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat], ids=["plain", "remat"])
def test_a_debug_print_does_not_keep_a_new_module_from_its_weights(lift, capsys):
    class Chatty(nn.Module):
        @nn.compact
        def __call__(self, x):
            jax.debug.print("sum {}", x.sum())
            return nn.Dense(4)(x)

    head = nn.Dense(4, kernel_init=nn.initializers.zeros, bias_init=nn.initializers.ones)
    mox = yax.sub("//Dense", head, original := yax.make_mox(lift(Chatty)())(X))
    weights = yax.migrate(mox, randomised(jax.eval_shape(Chatty().init, KEY, X)), since=original)
    jax.effects_barrier()
    assert capsys.readouterr().out == ""
    assert_close(mox(weights, X), jnp.ones((2, 4)))
