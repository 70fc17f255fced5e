"""Functions, rules and modules in the place of a node."""

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close, normal
from support.kits import BATCH, Layer, assert_same

import yax_nb as yax


def centred(x):
    return x - x.mean()


def test_a_function_in_place_of_a_function(kit, net):
    edited = yax.sub("//relu", yax.call(jax.nn.gelu), net.mox)
    assert yax.query("//gelu[@added]/@path", edited) == ("block_0", "block_1")
    assert yax.query("count(//gelu | //relu)", edited, missing_ok=True) == 2
    assert_same(net.migrated(edited), kit.net(act=jax.nn.gelu))
    assert_close(net.mox(*net.args), net())


def test_an_edit_follows_to_training_with_the_same_masks_and_under_jit_and_vmap(kit, net):
    edited, twin = net.migrated(yax.sub("//relu", yax.call(jnp.tanh), net.mox)), kit.net(act=jnp.tanh)
    assert_same(edited, twin, train=True)
    assert_close(jax.jit(jax.vmap(edited.__call__))(BATCH), jnp.stack([twin(x) for x in BATCH]))


@pytest.mark.parametrize("kind", ["normed", "tied", "mixer"])
def test_an_edit_follows_to_other_shapes_and_keeps_state_and_ties(kit, kind):
    model = kit.model(kind)
    edited = yax.sub(yax.XPath("//relu | //Tied/sin", missing_ok=True), yax.call(jnp.tanh), model.mox)
    assert_same(model.migrated(edited), kit.model(kind, act=jnp.tanh), normal(2, 4), train=True)


@pytest.mark.parametrize("lift", ["jit", "scan remat", "vmap"])
def test_a_replacement_sees_what_the_modules_own_code_sees(kit, lift):
    model = kit.net(Layer(lift))
    edited = yax.sub("//relu", yax.call(centred), model.mox)
    assert_same(model.migrated(edited), kit.net(Layer(lift, centred)), train=True)


def test_an_inactive_dropout_changes_only_its_own_result(kit, net):
    edited = yax.sub("//Dropout", yax.call(lambda x, **_: 10 * x), net.mox)
    assert_close(net.migrated(edited)(), kit.net(act=lambda x: 10 * jax.nn.relu(x))())


@pytest.mark.parametrize("times", [0, 1, 3])
def test_wrap_may_call_the_original_any_number_of_times(kit, times):
    def repeated(f, x):
        for _ in range(times):
            x = f(x)
        return x

    model = kit.net(Layer())
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.wrap(repeated), model.mox)
    twin = kit.net(Layer(use=lambda dense, x: 0 * dense(x) + repeated(dense, x)))
    assert_same(model.migrated(edited), twin)
    edited = yax.sub("//relu", yax.wrap(lambda f, x: repeated(f, x - 0.1)), model.mox)
    assert_same(model.migrated(edited), kit.net(Layer(act=lambda x: repeated(jax.nn.relu, x - 0.1))))


def test_one_of_two_calls_of_a_module(kit):
    model = kit.net(Layer(use=lambda dense, x: dense(dense(x))))
    edited = yax.sub(f"(//{kit.DENSE})[2]", yax.wrap(lambda f, x: 2 * f(x)), model.mox)
    assert_same(model.migrated(edited), kit.net(Layer(use=lambda dense, x: 2 * dense(dense(x)))))
    edited = yax.sub(f"(//{kit.DENSE})[1]", yax.call(jnp.sin), model.mox)
    assert_same(model.migrated(edited), kit.net(Layer(use=lambda dense, x: dense(jnp.sin(x)))))


def test_a_rule_chooses_by_path(kit, net):
    paths = []

    def choose(path, node):
        paths.append(path)
        return yax.call(jnp.sin) if "block_1" in path else node

    edited = yax.sub("//relu", yax.rule(choose), net.mox)
    assert paths == [("Net", "block_0", "relu"), ("Net", "block_1", "relu")]
    assert_same(net.migrated(edited), kit.net(Layer(), Layer(act=jnp.sin)))


@pytest.mark.parametrize("lift", ["", "twice", "jit", "scan remat", "vmap"])
def test_modules_in_place_of_a_module_and_of_an_equation(kit, lift):
    model = kit.net(Layer(lift))
    edited = yax.sub("//relu", kit.prelu(), yax.sub("//LayerNorm", kit.norm("RMSNorm"), model.mox))
    assert set(yax.query("//module_call[@added]/@path", edited)) == {"block_0/norm", "block_0/PReLU_0"}
    new = model.migrated(edited)
    assert (new.params["block_0/PReLU_0/slope"] == 0.3).all()
    assert edited.attrs["num_params"] == sum(p.size for p in new.params.values())
    assert_same(new.shaken(), kit.net(Layer(lift, "PReLU", "RMSNorm")), train=True)


def test_a_norm_without_statistics_in_place_of_batch_norm(kit, normed):
    new = normed.migrated(yax.sub("//BatchNorm", kit.norm("LayerNorm"), normed.mox), since=normed.mox).shaken()
    assert_close(new(train=True), kit.model("normed", batch=False).with_params(new.params)(train=True))


def test_a_head_of_another_size(kit, net):
    with pytest.raises(yax.EditError, match=r'@path="head".*float32\[7\].*float32\[3\].*resize=True'):
        yax.sub('//*[@name="head"]', kit.dense(7), net.mox)
    edited = yax.sub('//*[@name="head"]', kit.dense(7), net.mox, resize=True)
    assert_same(net.migrated(edited), kit.net(classes=7))


@pytest.mark.parametrize("target", ["function", "module"])
def test_an_edit_may_close_over_traced_values(kit, target):
    model = kit.net(Layer())
    query = "//relu" if target == "function" else f"//Block/{kit.DENSE}"

    def steered(shift):
        return yax.sub(query, yax.wrap(lambda f, x: f(x) + shift), model.mox)(*model.args).sum()

    def by_hand(shift):
        inner, outer = (0, shift) if target == "function" else (shift, 0)
        twin = kit.build("net", Layer(act=lambda x: jax.nn.relu(x + inner) + outer), classes=3)
        return twin.with_params(model.params)().sum()

    for transform in jax.jit, jax.grad, lambda fn: jax.jit(jax.vmap(jax.value_and_grad(fn))):
        assert_close(transform(steered)(normal(4)), transform(by_hand)(normal(4)))


def test_a_patched_value_has_a_gradient(kit):
    model = kit.net(Layer())
    gradient = jax.grad(lambda value: yax.sub("//Block", yax.patch(value), model.mox)(*model.args).sum())(normal(4))
    assert_close(gradient, kit.matrix(model.params[f"head/{kit.KERNEL}"]).sum(1))


@pytest.mark.parametrize(
    ("query", "repl", "message"),
    [
        ("//layernorm", yax.skip(), "LayerNorm"),
        ("/", yax.skip(), "root"),
        ("//relu", yax.call(jnp.sum), r"`relu` in block_0.*float32\[\].*float32\[4\]"),
        ("//relu", yax.call(lambda x: x.astype(jnp.float16)), "float16"),
        ("//LayerNorm", yax.call(lambda x: (x, x)), r"returns \(float32"),
        ("//LayerNorm", yax.call(lambda: 0), "1 positional"),
        ("//LayerNorm", yax.freeze, "must be called"),
        ("//LayerNorm", 3, "cannot be int"),
        ("//LayerNorm", yax.configure(use_bais=False), "Did you mean `use_bias`"),
        ("//LayerNorm", yax.patch(jnp.ones(9)), "does not broadcast"),
        ("//LayerNorm", yax.lora(2), "no kernel"),
        ("//LayerNorm", yax.fake_quantize(), "no kernel"),
        ("//relu", yax.lora(2), "modules"),
        ("//relu", yax.freeze(), "works on modules"),
        ('//*[@name="head"]', yax.skip(), "cannot be skipped"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(net, query, repl, message):
    with pytest.raises(yax.EditError, match=message):
        yax.sub(query, repl, net.mox)
    assert_close(net.mox(*net.args), net())


def test_a_class_is_no_replacement(kit, net):
    with pytest.raises(yax.EditError, match="must be called"):
        yax.sub("//LayerNorm", type(kit.norm("RMSNorm")), net.mox)


def test_missing_ok(net):
    assert_close(yax.sub("//Conv", yax.skip(), net.mox, missing_ok=True)(*net.args), net())
