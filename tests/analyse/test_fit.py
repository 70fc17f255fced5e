"""`fit` and the peak, against what XLA says of the same gradient when JAX alone compiles it."""

import contextlib
import functools
import importlib.util

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.checks import KEY, assert_close, needs_cpu_remat, randomised

import yax_nb as yax


class Block(nn.Module):
    attends: bool

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadAttention(4)(x) if self.attends else 0
        return x + nn.Dense(16)(jnp.sin(nn.Dense(256)(x))), None


class Decoder(nn.Module):
    layers: int = 2
    words: int = 8
    attends: bool = False
    scans: bool = False

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(self.words, 16)(ids)
        if self.scans:
            stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers)
            x = stack(self.attends)(x, None)[0]
        for _ in range(0 if self.scans else self.layers):
            x = Block(self.attends)(x)[0]
        return nn.Dense(self.words, name="head")(x)


def loss_of(model):
    def loss(variables, ids):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, ids)[:, :-1], ids[:, 1:]).mean()

    return loss


def shapes_of(model, batch=4):
    ids = jax.ShapeDtypeStruct((batch, 512), jnp.int32)
    return jax.eval_shape(model.init, KEY, ids), ids


@functools.cache
def traced(model):
    return yax.make_mox(loss_of(model))(*shapes_of(model))


def planned(fn, *args):
    sizes = jax.jit(fn).lower(*args).compile().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def needs(fn, model):
    return planned(jax.value_and_grad(fn), *shapes_of(model))


ATTENDS, WORDY, DEEP, SCANNED = Decoder(1, attends=True), Decoder(1, 4096), Decoder(8), Decoder(8, scans=True)
# Each with the module that has most at the peak, and the one edit that halves it.
CASES = {
    "attention": (ATTENDS, "MultiHeadAttention", "flash_attention"),
    "logits": (WORDY, None, "chunk_loss"),
    "scan": (SCANNED, None, "remat"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_finds_the_peak_and_makes_only_the_edit_that_lowers_it(name):
    model, kind, recipe = CASES[name]
    rows, before = yax.memory(traced(model), peak=True), needs(loss_of(model), model)
    assert rows.attrs["needed_bytes"] == before and kind in (None, rows.type[0])
    if jax.__version_info__ >= (0, 11):  # before that, the CPU's compiler shares buffers by other rules
        assert rows.peak_bytes.sum() == pytest.approx(rows.attrs["scratch_bytes"], rel=0.15)
    fitted = yax.fit(traced(model), 0.6 * before)
    assert [edit.recipe.label for edit in fitted.edits] == [recipe] and needs(fitted, model) <= 0.6 * before


@needs_cpu_remat
def test_it_checkpoints_only_as_many_blocks_as_the_budget_needs(monkeypatch):
    with monkeypatch.context() as patched:
        compilations, compile = [], jax.stages.Lowered.compile
        budget = 0.7 * needs(loss_of(DEEP), DEEP)
        patched.setattr(jax.stages.Lowered, "compile", lambda *args: compilations.append(1) or compile(*args))
        fitted = yax.fit(traced(DEEP), budget)
    count = int(yax.query("count(//remat)", fitted))
    assert 1 < count < 8 and len(compilations) <= 8 and len(fitted.edits) == 1
    fewer = yax.sub(f"(//Block)[position() < {count}]", yax.remat(), traced(DEEP))
    assert needs(fitted, DEEP) <= budget < needs(fewer, DEEP)
    variables, ids = randomised(shapes_of(DEEP)[0]), np.arange(6)[None]
    assert_close(*(jax.jit(jax.grad(fn))(variables, ids) for fn in (fitted, loss_of(DEEP))), 1e-3)


@needs_cpu_remat
def test_numbered_scopes_are_blocks_and_a_model_with_none_is_told_so():
    def traced_with(scope):
        def loss(layers, x):
            for number, (up, down) in enumerate(layers):
                with scope(f"layer_{number}"):
                    x += jax.nn.gelu(x @ up) @ down
            return x.sum()

        return yax.make_mox(loss, weights=0)(
            [(np.ones((8, 64)), np.ones((64, 8))) for _ in range(4)], np.ones((512, 8))
        )

    mox = traced_with(jax.named_scope)
    budget = 0.7 * yax.memory(mox, peak=True).attrs["needed_bytes"]
    assert [edit.recipe.label for edit in yax.fit(mox, budget).edits] == ["remat"]
    with pytest.raises(yax.YaxError, match=r"no repeated block.*named_scope"):
        yax.fit(traced_with(contextlib.nullcontext), budget)


def test_a_sharded_step_with_its_optimiser():
    optimiser, mesh = optax.adam(0.1), jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def step(variables, state, ids):
        updates, state = optimiser.update(jax.grad(loss_of(ATTENDS))(variables, ids), state)
        return optax.apply_updates(variables, updates), state

    variables, ids = shapes_of(ATTENDS, 8)
    args = (
        variables,
        jax.eval_shape(optimiser.init, variables),
        ids.update(sharding=jax.NamedSharding(mesh, jax.P("data"))),
    )
    budget = planned(step, *args) / 2
    assert planned(yax.fit(yax.make_mox(step)(*args), budget), *args) <= budget


def test_donated_arguments_count_once():
    x = jax.ShapeDtypeStruct((1000,), jnp.float32)
    sizes = [
        yax.memory(yax.make_mox(jax.jit(jnp.sin, donate_argnums=donated))(x), grads=False, peak=True).attrs[
            "needed_bytes"
        ]
        for donated in ((), 0)
    ]
    assert sizes == [8000, 4000]


def test_where_nothing_suffices_it_says_the_least_and_what_else_would_help():
    with pytest.raises(yax.YaxError, match=r"(?s)least .* with `chunk_loss`.*budget is 1 KiB.*`lora`.*`nf4`.*`cast"):
        yax.fit(traced(WORDY), "1 KiB")


@pytest.mark.parametrize("budget", [None, "1GiB", " 0.5 gb ", "200M", "1e+9", "1_000_000", 2**30, 1e9])
def test_what_fits_is_left_as_it_is(budget):
    mox = yax.make_mox(jnp.sin)(jnp.ones(3))
    assert yax.fit(mox, budget) is mox


@pytest.mark.parametrize("budget", [16, "16", "much", "1.2.3 GB", True, float("inf"), [1]])
def test_a_budget_is_a_size(budget):
    with pytest.raises(yax.YaxError, match="16 GiB"):
        yax.fit(traced(WORDY), budget)


def test_a_device_is_a_known_card():
    with pytest.raises(yax.YaxError, match="one of H100, A100, L4"):
        yax.fit(traced(WORDY), device="TPU")
    with pytest.raises(yax.YaxError, match="peak=True"):
        yax.memory(traced(WORDY), device="H100")


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins") is not None, reason="the CUDA plugin may be there")
def test_without_the_plugin_a_card_gets_the_install_line():
    with pytest.raises(yax.YaxError, match=rf"pip install 'jax\[cuda13\]=={jax.__version__}'"):
        yax.fit(traced(WORDY), device="h100")


def test_a_transposed_weight_is_not_saved():
    def fn(params, x):
        return jax.lax.scan(lambda x, kernel: (x @ kernel.T, None), x, params["stack"].swapaxes(0, 1))[0]

    x = jnp.ones((2, 64))
    assert (
        yax.memory(yax.make_mox(fn, weights=0)({"stack": jnp.ones((64, 3, 64))}, x)).saved_bytes.sum() == 3 * x.nbytes
    )
