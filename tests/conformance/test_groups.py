"""Groups and flash attention in each framework's own attention, and under its transforms."""

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close, normal
from support.kits import BATCH, WIDTH, Layer, assert_same
from support.uncompiled import uncompiled

import yax_nb as yax


def test_attention_is_grouped_and_edited(kit):
    mixer = kit.model("mixer")
    mox = yax.group("attention", mixer.mox)
    assert yax.query("//attention/@out_shape", mox) == ((1, 5, 2, WIDTH // 2),)
    assert len(yax.query("//attention//softmax", mox)) == 1
    assert mox.attrs["flops"] == mixer.mox.attrs["flops"] and "attention" in yax.to_graphviz(mox, depth=9).source
    edited = yax.sub("//attention", yax.wrap(lambda f, q, k, v: f(q, k, 2 * v)), mox)
    (value,) = (path for path in mixer.params if "value" in path and path.endswith(kit.KERNEL))
    assert_same(mixer.migrated(edited), mixer, normal(3, WIDTH), convert=lambda p: p | {value: 2 * p[value]})


def test_flash_attention_is_saved_with_adapters(kit, tmp_path):
    mixer = kit.model("mixer")
    flash = yax.sub("/*", yax.flash_attention(2), mixer.mox)
    assert yax.query("//flash_attention/@path", flash) == ("attn",)
    assert_same(mixer.migrated(flash), mixer)
    tuned = yax.sub(f"//{kit.PROJECTION}", yax.lora(2), flash)
    yax.save(tmp_path / "saved", tuned, yax.migrate(tuned, mixer.weights))
    loaded, weights = yax.load(tmp_path / "saved", mixer.mox, mixer.weights)
    assert yax.query("//flash_attention", loaded)
    assert_close(uncompiled(mixer.using(loaded, weights)), uncompiled(mixer))


def test_a_loss_in_chunks_is_saved_with_adapters(kit, tmp_path):
    net = kit.net(classes=9)

    def loss(weights, batch):
        return -jax.nn.log_softmax(jax.vmap(net.using(weights=weights))(batch))[:, 0].mean()

    plain = yax.make_mox(loss)(net.weights, BATCH)
    tuned = yax.sub(f"//{kit.DENSE}", yax.lora(2), yax.sub("/*", yax.chunk_loss(2), plain))
    trained = net.using(weights=yax.migrate(tuned, net.weights)).shaken().weights
    yax.save(tmp_path / "saved", tuned, trained)
    loaded, weights = yax.load(tmp_path / "saved", plain, net.weights)
    assert yax.query("//chunk_loss/scan/@length", loaded) == (2,)
    assert_close(loaded(weights, BATCH), loss(yax.merge(tuned, trained), BATCH))


def swish(x):
    return x / (1 + jnp.exp(-x))


@pytest.mark.parametrize(("lift", "examples"), [("scan remat", ()), ("vmap", (jnp.ones(2),)), ("jit", (jnp.ones(2),))])
def test_a_group_is_edited_under_a_transform(kit, lift, examples):
    net, twin = kit.net(Layer(lift, act=swish)), kit.net(Layer(lift, act=jax.nn.relu))
    edited = yax.sub("//swish", yax.call(jax.nn.relu), yax.group(swish, net.mox, *examples))
    assert_same(net.migrated(edited), twin, train=True)
