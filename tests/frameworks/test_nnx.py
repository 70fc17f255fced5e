"""NNX models, against direct calls and models written by hand."""

import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support.checks import KEY, assert_close, normal
from support.nnx_models import Block, Lifted, Net, PReLU, Shared, assert_same_run, called, state_of

import yax_nb as yax

X = normal(5, 4)


def test_the_tree_has_attribute_paths_fields_and_linens_costs():
    mox = yax.make_mox(Net())(X)
    assert yax.query("//Linear/@path", mox) == ("blocks/0/linear", "blocks/1/linear", "heads/main")
    assert yax.query("//Linear[@out_features=3]/@name", mox) == ("main",)
    assert yax.query("//module_call[@helper]/@entrypoint", mox) == ("encode",)
    assert yax.query("//Net", mox)[0].module_ty is Net
    assert "def encode" in yax.source(yax.query("//module_call[@helper]", mox)[0]).text
    rngs, x = nnx.Rngs(0), normal(16, 9)
    pair = yax.make_mox(nnx.Sequential(nnx.Linear(9, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)))(x)
    assert [pair.attrs[name] for name in ("num_params", "param_bytes", "flops")] == [50, 200, 1504]


def test_state_and_modes_are_those_of_a_direct_call():
    model, twin = Net(), Net()
    with jax.checking_leaks():
        mox = yax.make_mox(model)(X)
    assert_close(state_of(model), state_of(twin))
    assert type(model.blocks[0]) is Block and vars(model).keys() == vars(twin).keys()
    for mode in "train", "train", "eval":
        getattr(model, mode)(), getattr(twin, mode)()
        assert_close(mox(model, X), twin(X))
        assert_close(state_of(model), state_of(twin))
    model.train(), twin.train()
    assert_same_run(mox, model, twin, X)


def test_shared_modules_and_variables_count_once():
    model = Shared()
    mox = yax.make_mox(model)(X)
    assert yax.query("//Linear/@num_params", mox) == (20, 20, 16) and mox.attrs["num_params"] == 20
    assert_same_run(mox, model, Shared(), X)
    edited = yax.sub('//Linear[@name="tied"]', yax.lora(2), mox)
    with pytest.raises(yax.EditError, match="also used"):
        yax.merge(edited, yax.migrate(edited, model))
    new = yax.migrate(yax.sub("(//Linear)[1]", nnx.Linear(4, 4, rngs=nnx.Rngs(5)), mox), model)
    assert new.a is new.b and new.a.kernel is not new.tied.kernel


def test_nnx_transforms_around_a_model_that_updates_statistics_in_a_scan():
    model = Lifted("scan remat")
    edited = yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(model)(X))
    assert_same_run(called, yax.migrate(edited, model), Lifted("scan remat", act=jnp.sin), X)
    edited = yax.sub("//BatchNorm", nnx.RMSNorm(4, rngs=nnx.Rngs(0)), edited)
    assert_same_run(called, yax.migrate(edited, model), Lifted("scan remat", act=jnp.sin, norm=nnx.RMSNorm), X)


def test_another_method_of_an_abstract_model():
    mox = yax.make_mox(nnx.eval_shape(Net).encode)(X)
    assert yax.query("count(//Linear)", mox) == 2
    assert_close(mox(Net(), X), Net().encode(X))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_a_decode_cache_and_sown_values():
    class Decoder(nnx.Module):
        def __init__(self):
            self.attn = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
            self.attn.init_cache((1, 3, 4))

        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return self.attn(x)

    model, twin = Decoder(), Decoder()
    mox = yax.sub("//Decoder", yax.remat(), yax.make_mox(model)(X[None, :1]))
    for step in range(2):
        assert_close(mox(model, X[None, step : step + 1]), twin(X[None, step : step + 1]))
    assert_close(state_of(model), state_of(twin))


def test_a_training_step():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(x) ** 2))(model))

    tx, model, twin = optax.sgd(0.1, 0.9), Net(), Net(act=jnp.sin)
    optimizer, other = (nnx.Optimizer(each, tx, wrt=nnx.Param) for each in (model, twin))
    mox = yax.make_mox(step)(model, optimizer, X)
    assert yax.query('count(//Linear[@phase="backward"])', mox) == 3
    nnx.jit(yax.sub('//relu[@phase="forward"]', yax.call(jnp.sin), mox).__call__)(model, optimizer, X)
    nnx.jit(step)(twin, other, X)
    assert_close((state_of(model), state_of(optimizer)), (state_of(twin), state_of(other)), 1e-4)
    with pytest.raises(yax.EditError, match=r"nnx\.Optimizer"):
        yax.sub("//Linear", yax.lora(2), mox)


def test_a_model_that_cannot_be_seen_into_is_refused():
    model = Shared()
    graphdef, state = nnx.split(model)
    for trace in (
        lambda: yax.make_mox(lambda x: model(x))(X),
        lambda: yax.make_mox(lambda x: nnx.merge(graphdef, state)(x))(X),
    ):
        with pytest.raises(yax.TraceError, match=r"make_mox\(model\)\(x\)"):
            trace()
    stateful = Net()
    with pytest.raises(yax.TraceError, match=r"make_mox\(model\)\(x\)"):
        yax.make_mox(lambda x: stateful(x))(X)


def test_a_model_that_raises_is_left_as_it_was():
    def fail(x):
        raise KeyError("mine")

    model = Net(act=fail)
    with pytest.raises(KeyError, match="mine"):
        yax.make_mox(model)(X)
    assert type(model) is Net
    assert_close(state_of(model), state_of(Net()))


def test_bridges():
    wrapped = nnx.bridge.ToNNX(nn.Sequential([nn.Dense(3), nn.relu]), rngs=nnx.Rngs(0)).lazy_init(X)
    model = nnx.Sequential(wrapped, nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    mox = yax.make_mox(model)(X)
    assert yax.query("//Dense/@path", mox) == ("layers/0/layers_0",) and mox.attrs["num_params"] == 23
    assert_close(mox(model, X), model(X))
    assert_close(yax.sub("//relu", yax.patch(0), mox)(model, X), jnp.zeros((5, 2)))
    outer = nn.Sequential([nnx.bridge.ToLinen(nnx.Linear, args=(4, 3)), nn.relu])
    variables = outer.init(KEY, X)
    mox = yax.make_mox(outer.apply)(variables, X)
    assert yax.query("//ToLinen/Linear/@num_params", mox) == (15,) and mox.attrs["num_params"] == 15
    assert_close(yax.sub("//Linear", yax.wrap(lambda f, x: 2 * f(x)), mox)(variables, X), 2 * outer.apply(variables, X))


def test_the_migrated_model_is_edited_wherever_it_is_entered():
    model, twin = Net(), Net(act=jnp.sin)
    edited = yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(model)(X))
    new = yax.migrate(edited, model)
    assert isinstance(new, Net) and new.blocks[0].linear.kernel[...] is model.blocks[0].linear.kernel[...]
    assert_close((new(X), new.encode(X), new.blocks[1](X)), (twin(X), twin.encode(X), twin.blocks[1](X)))
    new.eval(), twin.eval()
    assert_close((edited(new, X), copy.deepcopy(new)(X), nnx.Sequential(new)(X)), (twin(X),) * 3)
    assert_close(state_of(model), state_of(Net()))
    outer = nnx.Sequential(new, jnp.tanh)
    again = yax.sub("//sin", yax.call(jnp.cos), yax.make_mox(new)(X))
    assert_close(yax.make_mox(outer)(X)(outer, X), jnp.tanh(twin(X)))
    for block in twin.blocks:
        block.act = jnp.cos
    assert_close(yax.migrate(again, new)(X), twin(X))


def test_a_carried_edit_that_finds_nothing_is_an_error():
    model = Net()
    new = yax.migrate(yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(model)(X)), model)
    new.blocks[0].act = nnx.gelu
    with pytest.raises(yax.EditError, match="carries an edit of `relu`"):
        new.blocks[0](X)


def test_an_edit_of_one_call_fits_only_the_traced_method():
    model = Shared()
    new = yax.migrate(yax.sub("(//Linear)[2]", yax.skip(), yax.make_mox(model)(X)), model)
    assert_close(new(X), model.tied(jnp.sin(model.a(X))))
    with pytest.raises(yax.EditError, match="single out"):
        new.a(X)


def test_modules_as_replacements():
    model = Net()
    mox = yax.make_mox(model)(X)
    head = nnx.Linear(4, 7, rngs=nnx.Rngs(3))
    edited = yax.sub("//relu", PReLU(), yax.sub('//Linear[@name="main"]', head, mox, resize=True))
    new, twin = yax.migrate(edited, model), Net(act=lambda x: jnp.where(x > 0, x, 0.3 * x))
    twin.heads["main"] = head
    assert_close(new(X), twin(X))
    picked, _ = yax.split("//*[@added]", edited, new)
    assert [x.shape for x in jax.tree.leaves(picked)] == [(4,), (4,), (7,), (4, 7)]
    with pytest.raises(yax.EditError, match="migrate"):
        edited(model, X)
    with pytest.raises(yax.EditError, match="NNX model"):
        yax.sub("//Linear", nn.Dense(4), mox)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_adapters_train_alone_and_survive_a_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    model = Net()
    edited = yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X))
    tuned = yax.migrate(edited, model)
    tuned.eval()
    optimizer = nnx.Optimizer(tuned, optax.adam(0.05), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.sum(m(X) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(tuned, optimizer) for _ in range(10)]
    assert losses[-1] < losses[0] / 2
    picked, rest = yax.split("//*[@added]", edited, tuned)
    assert_close(state_of(rest.state), state_of(model))
    assert_close(yax.join(picked, rest)(X), tuned(X))
    assert sum(jax.tree.leaves(yax.mask("//LoRA", edited, nnx.state(tuned, nnx.Param)))) == 6
    assert sum(jax.tree.leaves(yax.mask("//LoRA", edited, tuned))) == 6
    fresh = yax.migrate(yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X)), Net())
    fresh.eval()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(tuned))
        checkpointer.wait_until_finished()
        nnx.update(fresh, checkpointer.restore(tmp_path / "state", nnx.state(fresh)))
    assert_close(fresh(X), tuned(X))


def test_a_migrated_model_inside_another_keeps_its_edits():
    inner = Shared()
    outer = nnx.Sequential(yax.migrate(yax.sub("//sin", yax.call(jnp.tanh), yax.make_mox(inner)(X)), inner), jnp.exp)
    new = yax.migrate(yax.sub("//exp", yax.call(jnp.cos), yax.make_mox(outer)(X)), outer)
    assert_close(new(X), jnp.cos(inner.tied(inner.a(jnp.tanh(inner.a(X))))))


def test_a_dropout_put_in_by_two_edits_draws_two_masks():
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)))
    edited, dropout = yax.make_mox(model)(X), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
    for _ in range(2):
        edited = yax.sub("(//Linear)[1]", dropout, edited)
    first, second = yax.migrate(edited, model).layers
    assert (first(X) != second(X)).any()


@pytest.mark.parametrize("fields", [{"use_bias": False}, {"out_features": 9}])
def test_configure_refuses_what_was_read_when_the_module_was_built(fields):
    with pytest.raises(yax.EditError, match="when it is built"):
        yax.sub("//Linear", yax.configure(**fields), yax.make_mox(Shared())(X))


def test_a_model_with_the_edits_of_another_mox_is_refused():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    mox = yax.make_mox(model)(X)
    tuned, again = (
        yax.migrate(yax.sub("//Linear", yax.lora(2), mox), model),
        yax.sub("//Linear", yax.lora(2), mox),
    )
    for use in lambda: again(tuned, X), lambda: yax.merge(again, tuned):
        with pytest.raises(yax.EditError, match="edits of another Mox"):
            use()


def test_the_second_of_two_like_models_gets_its_own_edit():
    model = Shared()
    mox = yax.make_mox(lambda a, b, x: a(x) - b(x))(Shared(), model, X)
    edited = yax.sub("(//sin)[2]", yax.call(jnp.tanh), mox)
    assert_close(yax.migrate(edited, model)(X), model.tied(model.a(jnp.tanh(model.a(X)))))
    with pytest.raises(yax.EditError, match="fit both"):
        yax.migrate(yax.sub("//sin", yax.call(jnp.cos), edited), model)


def test_a_part_of_a_migrated_model_keeps_its_edits_through_another():
    outer = nnx.Sequential(Shared())
    part = yax.migrate(yax.sub("//sin", yax.call(jnp.tanh), yax.make_mox(outer)(X)), outer).layers[0]
    edited = yax.sub('//Linear[@name="a"]', yax.lora(2), yax.make_mox(part)(X))
    assert_close(yax.migrate(edited, part)(X), part(X))


def test_a_jitted_function_shows_its_modules_and_edits_in_every_trace():
    step, model = nnx.jit(called), Shared()
    for _ in range(2):
        mox = yax.make_mox(step)(model, X)
        assert yax.query("count(//Linear)", mox) == 3
        assert_close(mox(model, X), model(X))
        assert_close(yax.sub("//Linear", yax.skip(), mox)(model, X), jnp.sin(X))


def test_merge_since_gives_a_model_that_carries_the_earlier_edits():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.relu)
    base = yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(model)(X))
    edited = yax.sub("//Linear", yax.lora(2), base)
    tuned = yax.migrate(edited, model)
    tuned.layers[0].lora.b[...] = normal(2, 4)
    merged = yax.merge(edited, tuned, since=base)
    assert not hasattr(merged.layers[0], "lora")
    assert_close(merged(X), tuned(X), 1e-4)
    assert_close(merged(X), jnp.sin(X @ merged.layers[0].kernel[...]), 1e-4)
