"""`cast` lowers activations, and leaves masks, timesteps and frequencies as `dtype=` by hand does."""

from functools import partial
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import KEY, normal, randomised
from support.edit_models import Around

import yax_nb as yax

LOW = jnp.bfloat16
X, T = normal(4, 4), jnp.array([981.0, 733.0, 517.0, 303.0])
# The first row is all padding. The mask has the shape of `X`, so that only its use tells them apart.
MASK = jnp.where(np.tril(np.ones((4, 4), bool)) & (np.arange(4) > 0), 0, jnp.finfo(jnp.float32).min).astype("f4")
FREQUENCIES = jnp.exp(-jnp.arange(4.0) / 3)
MODULES = "/*//module_call"


def assert_rounded(got, expected):
    """Within the rounding of activations. A rounded timestep is off by about 1, and a rounded mask gives NaN."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=0.03, rtol=0.03, equal_nan=False)


def lowers_its_kernels(edited):
    return set(yax.query("(//Dense | //Linear)/dot_general/@out_dtype", edited, missing_ok=True)) == {"bfloat16"}


class Plus(nn.Module):
    """It has no product, and does not show what its result is for."""

    def __call__(self, scores, mask):
        return scores + mask


class Angles(nn.Module):
    def __call__(self, t):
        return t[:, None] @ FREQUENCIES[None]


class Block(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, x, mask, *, t):
        dense = partial(nn.Dense, 4, dtype=self.dtype)
        y = dense()(x + dense()(jnp.sin(Angles()(t))))
        return x + dense()(jax.nn.softmax(Plus()(y @ y.T, mask)) @ y)


class Denoiser(nn.Module):
    lift: str = ""
    dtype: Any = None

    @nn.compact
    def __call__(self, x, given):
        def step(block, x):
            return block(x, given["mask"], t=given["t"]), None

        if self.lift == "scan":
            scanned = nn.scan(step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
            return scanned(Block(self.dtype), x)[0]
        for _ in range(2):
            x = (nn.remat(step) if self.lift == "remat" else step)(Block(self.dtype), x)[0]
        return x


GIVEN = {"mask": MASK, "t": T}


def denoiser(lift=""):
    return randomised(jax.eval_shape(Denoiser(lift).init, KEY, X, GIVEN))


@pytest.mark.parametrize(
    ("query", "back", "lift"),
    [("//Denoiser", True, ""), ("//Block", True, "scan"), (MODULES, True, ""), (MODULES, False, "remat")],
)
def test_masks_and_timesteps_keep_their_precision(query, back, lift):
    variables = denoiser(lift)
    edited = yax.sub(query, yax.cast(LOW, back), yax.make_mox(Denoiser(lift).apply)(variables, X, GIVEN))
    assert lowers_its_kernels(edited)
    assert_rounded(jax.jit(edited)(variables, X, GIVEN), jax.jit(Denoiser(lift, LOW).apply)(variables, X, GIVEN))


def test_they_do_in_a_traced_training_step():
    """Differentiating a `scan` leaves no sign of which value is which argument."""

    def step(model, variables, x, given):
        return jax.value_and_grad(lambda variables: model.apply(variables, x, given).mean())(variables)

    args = denoiser("scan"), X, GIVEN
    edited = yax.sub("//Block", yax.cast(LOW), yax.make_mox(partial(step, Denoiser("scan")))(*args))
    assert_rounded(jax.jit(edited)(*args), jax.jit(partial(step, Denoiser("scan", LOW)))(*args))


def test_a_mask_needs_no_softmax():
    model = Around(lambda dense, given: dense(jax.nn.silu(given[0] @ given[0].T + given[1]) @ given[0]))
    variables = model.init(KEY, (X, MASK))
    edited = yax.sub("//Around", yax.cast(LOW), yax.make_mox(model.apply)(variables, (X / 2, MASK)))
    assert_rounded(edited(variables, (X / 2, MASK)), model.apply(variables, (X / 2, MASK)))


def test_a_mask_that_the_traced_call_lacks_is_kept():
    model = Around(lambda dense, given: jax.nn.softmax(dense(given["x"]) + given.get("mask", 0)))
    variables, given = model.init(KEY, {"x": X}), {"mask": MASK, "x": X}
    edited = yax.sub("//Around", yax.cast(LOW), yax.make_mox(model.apply)(variables, {"x": X}))
    assert_rounded(edited(variables, given), model.apply(variables, given))


@pytest.mark.parametrize(
    "body",
    [
        lambda dense, x, y: dense(jax.nn.mish(x)) + y,
        lambda dense, x, y: jax.nn.softmax((x / 3) @ y.T) @ y,
        lambda dense, x, y: x * y / 3,
    ],
    ids=["a residual", "queries and keys", "no product"],
)
def test_no_argument_is_lowered_before_its_product(body):
    class Part(nn.Module):
        dtype: Any = None

        @nn.compact
        def __call__(self, x, y):
            return body(nn.Dense(4, dtype=self.dtype), x, y)

    def model(part):
        return Around(lambda dense, x: dense(part(x, x + 1)))

    ours = model(lambda *args: Part()(*args))
    by_hand = model(lambda *args: Part(LOW)(*args).astype("f4"))
    variables = ours.init(KEY, X)
    edited = yax.sub("//Part", yax.cast(LOW), yax.make_mox(ours.apply)(variables, X))
    np.testing.assert_array_equal(edited(variables, X), by_hand.apply(variables, X))


def test_a_selected_function_and_a_wider_dtype_convert_everything():
    mox = yax.make_mox(lambda t: jnp.sin(t))(T)
    np.testing.assert_array_equal(yax.sub("//sin", yax.cast(LOW), mox)(T), jnp.sin(T.astype(LOW)).astype("f4"))
    model, t = Around(lambda _, t: jnp.sin(t * 3)), T.astype(LOW)
    wide = yax.sub("//Around", yax.cast(jnp.float32, back=False), yax.make_mox(model.apply)({}, t))
    np.testing.assert_array_equal(wide({}, t), jnp.sin(t.astype("f4") * 3))


def test_positions_in_a_cache_keep_their_precision():
    class Clock(nn.Module):
        dtype: Any = None

        @nn.compact
        def __call__(self):
            now = self.variable("cache", "now", lambda: T)
            now.value += 1
            return nn.Dense(4, dtype=self.dtype)(jnp.sin(now.value))

    variables = Clock().init(KEY)
    edited = yax.sub("//Clock", yax.cast(LOW), yax.make_mox(Clock().apply)(variables, mutable="cache"))
    assert_rounded(edited(variables, mutable="cache"), Clock(LOW).apply(variables, mutable="cache"))


def test_a_precise_value_beside_a_kernel_is_named_with_a_fix():
    class Waves(nn.Module):
        @nn.compact
        def __call__(self, t):
            return jnp.sin(t.astype("f4")) @ self.param("w", nn.initializers.normal(1.0), (4, 4))

    t = T.astype(int)
    variables = Waves().init(KEY, t)
    with pytest.warns(yax.YaxWarning, match="still computes in float32.*select it and `cast` again"):
        edited = yax.sub("//Waves", yax.cast(LOW), yax.make_mox(Waves().apply)(variables, t))
    edited = yax.sub("//dot_general", yax.cast(LOW), edited)
    assert {x.value.dtype.name for x in yax.query("//dot_general", edited)[0].arguments} == {"bfloat16"}
    assert_rounded(edited(variables, t), Waves().apply(variables, t))


def equinox_model():
    """Returns two blocks that hold their mask and their frequencies among their params."""

    class Angled(eqx.Module):
        frequencies: jax.Array

        def __call__(self, t):
            return t[:, None] * self.frequencies

    class Masked(eqx.Module):
        angled: Angled
        mask: jax.Array
        linear: eqx.nn.Linear

        def __call__(self, x, *, key=None):
            y = x + jnp.sin(self.angled(T))
            return jax.vmap(self.linear)(jax.nn.softmax(y @ y.T + self.mask) @ y)

    linears = (eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY))
    blocks = [Masked(Angled(FREQUENCIES + 0), MASK + 0, linear) for linear in linears]
    return eqx.nn.Sequential([*blocks, eqx.nn.Lambda(jax.nn.log_softmax)])


def nnx_model():
    from flax import nnx

    class Angled(nnx.Module):
        def __init__(self):
            self.frequencies = nnx.Param(FREQUENCIES + 0)

        def __call__(self, t):
            return t[:, None] * self.frequencies[...]

    class Masked(nnx.Module):
        def __init__(self, rngs):
            self.angled, self.mask, self.linear = Angled(), nnx.Param(MASK + 0), nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x):
            y = x + jnp.sin(self.angled(T))
            return self.linear(jax.nn.softmax(y @ y.T + self.mask[...]) @ y)

    return nnx.Sequential(Masked(nnx.Rngs(0)), Masked(nnx.Rngs(1)), jax.nn.log_softmax)


@pytest.mark.parametrize("make", [nnx_model, equinox_model])
@pytest.mark.parametrize("before", [None, ("//Masked", yax.roll()), ("//Linear", yax.quantize(8))], ids=str)
def test_tables_among_the_params_keep_their_precision(make, before):
    model = make()
    mox = yax.make_mox(model)(X)
    edited = yax.sub("//Sequential", yax.cast(LOW), yax.sub(*before, mox) if before else mox)
    assert set(yax.query("//Linear/@out_dtype", edited)) == {"bfloat16"}
    migrated = yax.migrate(edited, model)
    assert_rounded([edited(migrated, X), migrated(X)], [model(X)] * 2)
