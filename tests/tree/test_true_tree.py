"""The tree shows each module once, with its own weights, wherever and however the model calls it."""

import contextlib
import copy
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised
from support.edit_models import Around, Net, assert_same_model

import yax_nb as yax

X = normal(3, 4)
DENSE = nn.Dense(4)
NORMAL = nn.initializers.normal(1.0)


def traced(model):
    variables = randomised(jax.eval_shape(model.init, KEY, X))
    return yax.make_mox(model.apply)(variables, X), variables


HOLDERS = {
    "custom_vmap_call": lambda f, v, x: jax.custom_batching.sequential_vmap(f)(v, x),
    "composite": lambda f, v, x: jax.lax.composite(f, name="my.layer")(v, x),
    "custom_linear_solve": lambda f, v, x: jax.scipy.sparse.linalg.cg(lambda z: 9 * z + f(v, z), x, maxiter=2)[0],
}


@pytest.mark.parametrize("tag", HOLDERS)
def test_a_module_inside_a_primitive_of_unknown_meaning(tag):
    layer = nn.Dense(4, use_bias=False)

    def fn(v, x, act=nn.relu):
        return act(HOLDERS[tag](lambda v, x: layer.apply(v, x), v, x))

    variables = layer.init(KEY, X)
    mox = yax.make_mox(fn)(variables, X)
    assert yax.query(f"//{tag}//Dense/dot_general", mox) and mox.attrs["num_params"] == 16
    assert yax.mask("//Dense", mox, variables) == {"params": {"kernel": True}}
    assert_close(mox(variables, X), fn(variables, X))
    assert_close(yax.sub("//relu", yax.call(jnp.sin), mox)(variables, X), fn(variables, X, jnp.sin))
    for query in "//Dense", "//Dense/dot_general":
        with pytest.raises(yax.EditError, match=f"inside `{tag}`"):
            yax.sub(query, yax.patch(0), mox)
    with pytest.raises(yax.YaxError, match=tag):
        yax.capture("(//Dense)[1]", mox)(variables, X)


def test_a_module_inside_a_root_finder():
    def fn(v, x):
        return jax.lax.custom_root(lambda z: z - jnp.tanh(DENSE.apply(v, z)), x, lambda f, z: z - f(z), lambda g, y: y)

    variables = DENSE.init(KEY, X)
    mox = yax.make_mox(fn)(variables, X)
    assert yax.query("//Dense/@num_params", mox) == (20,)
    assert_same_model(mox, fn, variables, X)


def test_jaxs_own_bodies_stay_closed_and_are_no_change_in_the_function():
    def fn(x, act=nn.relu):
        return act(jnp.linalg.solve(jnp.eye(3) * 2, x.at[0].add(1)))

    mox = yax.make_mox(fn)(X)
    assert not yax.query('//custom_linear_solve/* | //*[starts-with(@primitive, "scatter")]/*', mox, missing_ok=True)
    jax.clear_caches()
    assert_close(yax.sub("//relu", yax.call(jnp.sin), mox)(X), fn(X, jnp.sin))


@contextlib.contextmanager
def flag(name):
    if not hasattr(jax.config, name):
        pytest.skip(f"This JAX has no {name}.")
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, False)


@pytest.mark.parametrize("name", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_the_flags_for_new_primitives_change_nothing(name):
    def make(scale):
        def doubled(v, x):
            return scale * DENSE.apply(v, x)

        with_jvp, with_vjp = jax.custom_jvp(doubled), jax.custom_vjp(doubled)
        with_jvp.defjvp(lambda primals, tangents: jax.jvp(doubled, primals, tangents))
        with_vjp.defvjp(lambda *args: jax.vjp(doubled, *args), lambda pull, g: pull(g))
        inner = {"jax_remat3": jax.checkpoint(doubled), "jax_custom_jvp3": with_jvp}.get(name, with_vjp)
        return lambda v, x: nn.relu(inner(v, x))

    variables = randomised(DENSE.init(KEY, X))
    outline = [(node.tag, node.name) for node in yax.query("//*", yax.make_mox(make(2))(variables, X))]
    with flag(name):
        mox = yax.make_mox(make(2))(variables, X)
        assert [(node.tag, node.name) for node in yax.query("//*", mox)] == outline
        assert_same_model(mox, make(2), variables, X)
        assert_close(yax.capture("//Dense", mox)(variables, X)[1].popitem()[1], DENSE.apply(variables, X))
        tuned = yax.sub("//Dense", yax.lora(2), mox)
        weights = randomised(yax.migrate(tuned, variables))
        assert_close(tuned(weights, X), make(2)(yax.merge(tuned, weights), X))
        if name != "jax_remat3":
            with pytest.raises(yax.EditError, match="custom derivative rule"):
                jax.grad(lambda w: tuned(w, X).sum())(weights)


class WithHelper(nn.Module):
    def setup(self):
        self.gain = self.param("gain", NORMAL, (1,))
        self.build()

    def build(self):
        self.dense = nn.Dense(4)

    def __call__(self, x):
        return self.gain * self.dense(x)


def test_the_helpers_of_setup_are_no_calls():
    mox, variables = traced(nn.Sequential([WithHelper(), WithHelper()]))
    assert yax.query('//*[@type="WithHelper"]/@entrypoint', mox) == ("__call__", "__call__")
    for recipe in yax.remat(), yax.wrap(lambda f, x: f(x)):
        assert_same_model(yax.sub("//WithHelper", recipe, mox), mox, variables, X)
    low = yax.sub("//Sequential", yax.cast(jnp.bfloat16), mox)
    assert yax.query("//dot_general/@out_dtype", low) == ("bfloat16", "bfloat16")


class Projection(nn.Module):
    stored_as: str

    @nn.compact
    def __call__(self, x):
        return x @ self.param(self.stored_as, NORMAL, (4, 4))


class Flat(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in ("up", "down"):
            nn.share_scope(self, projection := Projection(name))
            x = jnp.tanh(projection(x))
        return x + self.param("shift", NORMAL, (4,))


class Wrapper(nn.Module):
    base: nn.Module

    @nn.compact
    def __call__(self, x):
        return self.base(x) * self.param("gain", NORMAL, (4,))

    def setup(self):
        nn.share_scope(self, self.base)


def picked(query, mox, variables):
    return {path[-1].key for path, flag in jax.tree.leaves_with_path(yax.mask(query, mox, variables)) if flag}


@pytest.mark.parametrize("model", [Flat(), nn.Sequential([Flat()])], ids=["top", "inner"])
def test_modules_that_share_a_scope_own_what_they_declare(model):
    mox, variables = traced(model)
    assert yax.query("//Flat/@num_params | //Projection/@num_params", mox) == (36, 16, 16)
    assert picked("//*[@stored_as='up']", mox, variables) == {"up"}
    frozen = yax.sub("//*[@stored_as='up']", yax.freeze(), mox)
    grads = jax.tree.leaves_with_path(jax.grad(lambda v: frozen(v, X).sum())(variables))
    assert {path[-1].key for path, grad in grads if grad.any()} == {"down", "shift"}
    tuned = yax.sub("//*[@stored_as='down']", yax.lora(2), mox)
    weights = randomised(yax.migrate(tuned, variables))
    assert_close(tuned(weights, X), model.apply(yax.merge(tuned, weights), X))


def test_a_wrapper_that_moves_into_its_bases_scope():
    mox, variables = traced(Around(lambda dense, x: Wrapper(dense)(x)))
    assert picked("//Dense", mox, variables) == {"kernel", "bias"}
    assert picked("//Wrapper", mox, variables) == {"kernel", "bias", "gain"}


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        direction = self.param("direction", NORMAL, (4, 4))
        return nn.Dense(4, use_bias=False, parent=None).apply({"params": {"kernel": direction / direction.std()}}, x)


def sharpness_aware(v, x):
    ascent = jax.grad(lambda v: DENSE.apply(v, x).sum())(v)
    return DENSE.apply(jax.tree.map(jnp.add, v, ascent), x)


@pytest.mark.parametrize(
    ("model", "fn", "count"),
    [
        (Normed(), Normed().apply, 16),
        (DENSE, lambda v, x: DENSE.apply(v, x) + DENSE.init_with_output(KEY, x)[0], 20),
        (DENSE, lambda v, x: DENSE.apply(DENSE.init(KEY, x), x), 20),
        (DENSE, lambda v, x: DENSE.init(KEY, x), 20),
        (DENSE, lambda v, x: DENSE.apply(jax.tree.map(lambda w: w * (w > 0), v), x), 20),
        (DENSE, sharpness_aware, 20),
    ],
    ids=["computed", "throwaway", "made and used", "init", "masked", "updated"],
)
def test_each_weight_of_the_model_counts_once(model, fn, count):
    assert yax.make_mox(fn)(model.init(KEY, X), X).attrs["num_params"] == count


def test_scope_is_the_path_of_the_users_named_scopes():
    def body(dense, x):
        with jax.named_scope("block_0"):
            x = jnp.einsum("ij,kj->ik", dense(x), x)
            with jax.named_scope("rotary"):
                x = jax.checkpoint(lambda x: jax.lax.scan(lambda c, _: (jnp.sin(c), None), x, length=2)[0])(x)
        return jnp.exp(x)

    model = nn.Sequential([Around(body)])
    mox, variables = traced(model)
    scopes = {node.tag: node.attrs.get("scope") for node in yax.query("//Dense | //dot_general | //sin | //exp", mox)}
    assert scopes == {"module_call": "block_0", "dot_general": "block_0", "sin": "block_0/rotary", "exp": None}
    edited = yax.sub('//sin[@scope="block_0/rotary"]', yax.call(jnp.tanh), yax.sub("//Dense", yax.lora(2), mox))
    step = yax.make_mox(jax.grad(lambda v, x: model.apply(v, x).sum()))(variables, X)
    with nn.override_named_call(False):
        unnamed = traced(model)[0]
    for tree in mox, edited, step, unnamed:
        assert set(yax.query("//@scope", tree)) == {"block_0", "block_0/rotary"}
    assert not yax.query("//@scope", traced(Net())[0])


def test_a_function_is_found_by_each_of_its_names():
    mox = yax.make_mox(lambda x: nn.hard_swish(nn.swish(x)))(X)
    assert yax.query("//swish | //hard_swish", mox) == yax.query("//silu | //hard_silu", mox) == mox.children


def test_a_layer_that_is_read_but_never_called_is_named():
    class Fused(nn.Module):
        @nn.compact
        def __call__(self, x):
            side = nn.Dense(4, name="side")
            if self.is_initializing():
                side(x)
            return nn.relu(nn.Dense(4)(x)) @ side.variables["params"]["kernel"]

    mox, variables = traced(Fused())
    with pytest.warns(yax.YaxWarning, match="side but never calls it"):
        yax.sub("//Dense", yax.freeze(), mox)
    with pytest.warns(yax.YaxWarning, match="side but never calls it"):
        yax.split("//Dense", mox, variables)
    with pytest.warns(yax.YaxWarning, match="holds no weights"):
        yax.split("//relu", mox, variables)
    assert set(yax.split("//Fused", mox, variables)[0]["params"]) == {"side", "Dense_0"}


def test_a_copy_of_a_mox_runs():
    mox, variables = traced(Net())
    assert_close(copy.deepcopy({"apply_fn": mox})["apply_fn"](variables, X), Net().apply(variables, X))


def test_a_new_trace_sees_what_a_jitted_function_reads_now():
    settings = {"gain": 1.0}
    scaled = jax.jit(lambda x: x * settings["gain"])
    assert_close(yax.make_mox(scaled)(X)(X), X)
    settings["gain"] = 2.0
    assert_close(yax.make_mox(scaled)(X)(X), 2 * X)


def test_a_config_that_holds_a_function_is_traced_once():
    @dataclasses.dataclass
    class Config:
        act: object

    runs, config = [], Config(jax.nn.relu)
    mox = yax.make_mox(lambda config, x: runs.append(1) or config.act(x))(config, X)
    assert_close(mox(config, X), jax.nn.relu(X))
    assert len(runs) == 1
