"""The recipes on weights, on every way in which a kernel can reach a product."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import matrices
from support.checks import KEY, assert_close, needs_cpu_remat, normal, randomised, shapes
from support.edit_models import Lifted, Net, X, traced
from support.uncompiled import uncompiled

import yax_nb as yax

NORMAL = nn.initializers.normal(1.0)
IDS = jnp.array([[1, 4, 2]])


class Own(nn.Module):
    shape: tuple
    use: object
    stored_as: str = "w"

    @nn.compact
    def __call__(self, x):
        return self.use(x, self.param(self.stored_as, NORMAL, self.shape))


class Shared(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in ("up", "down"):
            nn.share_scope(self, layer := Own((4, 4), jnp.matmul, name))
            x = jnp.tanh(layer(x))
        return x


class TiedHead(nn.Module):
    how: str

    def setup(self):
        self.embed, self.head = nn.Embed(6, 4), nn.Dense(6, use_bias=False)

    def __call__(self, ids):
        x = jnp.tanh(self.embed(ids))
        if self.how == "apply":
            return self.head.apply({"params": {"kernel": self.embed.variables["params"]["embedding"].T}}, x)
        return self.embed.attend(x) if self.how == "attend" else x @ self.embed.embedding.T


def first(weights):
    return max(jax.tree.leaves(weights), key=jnp.size)


# A model, its input, and its kernel as (..., fan_in, fan_out).
LAYOUTS = {
    "heads": (nn.DenseGeneral((2, 3), use_bias=False), X, lambda w: w.reshape(4, 6)),
    "kernel first": (
        Own((5, 3, 4), lambda x, w: jnp.einsum("oei,bei->ebo", w, x)),
        normal(2, 3, 4),
        lambda w: w.transpose(1, 2, 0),
    ),
    "transposed": (Own((3, 4), lambda x, w: x @ w.T), X, lambda w: w.T),
    "conv": (
        nn.Conv(5, (3, 2), strides=2, input_dilation=2, padding=1),
        normal(2, 4, 4, 3),
        lambda w: w.reshape(-1, 5),
    ),
    "grouped": (nn.Conv(6, (3,), feature_group_count=2), normal(2, 6, 2), lambda w: w.reshape(-1, 6)),
    "table": (nn.Embed(5, 4), IDS, lambda w: w),
    "ragged": (Own((2, 4, 3), lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([1, 1]))), X, lambda w: w),
    "sliced": (Own((2, 4, 3), lambda x, w: x @ w[0] * (x @ w[1])), X, lambda w: w),
    "gathered": (Own((2, 4, 3), lambda x, w: jnp.einsum("bi,bio->bo", x, w[x[:, :2].argmax(-1)])), X, lambda w: w),
    "scaled": (Own((4, 3), lambda x, w: x @ (w / jnp.sqrt(3.0))), X, lambda w: w),
    "reshaped": (Own((2, 2, 3), lambda x, w: x @ w.reshape(4, 3)), X, lambda w: w.reshape(4, 3)),
    "in remat": (Own((4, 3), jax.checkpoint(jax.jit(jnp.matmul))), X, lambda w: w),
    "in a loop": (Own((4, 4), lambda x, w: jax.lax.scan(lambda x, _: (x @ w, None), x, length=2)[0]), X, lambda w: w),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["quantize", "factorize", "lora", "fake_quantize"])
def test_a_recipe_sees_the_matrices_of_any_layout(name, layout):
    model, x, as_matrices = LAYOUTS[layout]
    mox, variables = traced(model, x)
    edited = yax.sub("/*/module_call", getattr(yax, name)(2 if name in ("lora", "factorize") else 4), mox)
    weights, kernel = yax.migrate(edited, variables), as_matrices(first(variables))
    if name == "lora":
        weights["params"]["lora"] = adapter = randomised(weights["params"]["lora"])
        a, b = adapter["a"].reshape(*kernel.shape[:-1], 2), adapter["b"].reshape(*kernel.shape[:-2], 2, -1)
        expected = kernel + a @ b
    else:
        expected = matrices.each(
            *((matrices.truncated, kernel, 2) if name == "factorize" else (matrices.rounded, kernel, 4))
        )
    merged = yax.merge(edited, weights)
    assert_close(as_matrices(first(merged)), expected, 1e-4)
    assert_close(uncompiled(edited, weights, x), uncompiled(model.apply, merged, x), 1e-4)


@pytest.mark.parametrize("how", ["attend", "attribute", "apply"])
def test_a_tied_table_is_one_weight(how):
    model = TiedHead(how)
    mox, variables = traced(model, IDS)
    small = yax.sub("//TiedHead", yax.quantize(4), mox)
    table = matrices.rounded(variables["params"]["embed"]["embedding"], 4)
    expected = jnp.tanh(table[IDS]) @ table.T
    assert_close(small(yax.migrate(small, variables), IDS), expected)
    assert small.attrs["param_bytes"] == 3 * 4 + 4 * 4
    tuned = yax.sub("//TiedHead", yax.lora(2), small)
    weights = yax.migrate(tuned, variables)
    adapters, rest = yax.split("//LoRA", tuned, weights)
    a, b = jax.tree.leaves(adapters := randomised(adapters))
    expected = jnp.tanh((table + a @ b)[IDS]) @ (table + a @ b).T
    assert_close(tuned(yax.join(adapters, rest), IDS), expected)
    assert_close(model.apply(yax.merge(tuned, yax.join(adapters, rest)), IDS), expected)


def test_an_adapter_on_one_use_of_a_tied_table_is_warned_of():
    mox, variables = traced(TiedHead("attribute"), IDS)
    with pytest.warns(yax.YaxWarning, match='does not adapt.*`kernels="embedding"`'):
        yax.sub("//Embed", yax.lora(2), mox)
    both = yax.sub("//TiedHead", yax.lora(2, kernels="embedding"), mox)
    assert_close(yax.merge(both, yax.migrate(both, variables)), variables)


def test_integers_survive_a_cast_of_all_params_or_are_refused():
    def apply(variables, x):
        return nn.Dense(3).apply(jax.tree.map(lambda w: w.astype(jnp.bfloat16), variables), x)

    variables = traced(nn.Dense(3))[1]
    mox = yax.make_mox(apply)(variables, X)
    small = yax.sub("//Dense", yax.quantize(4), mox)
    weights = yax.migrate(small, variables)
    assert_close(small(weights, X), apply(yax.merge(small, weights), X), 0.02)
    fixed_point = yax.reparametrize(lambda k, _: {"n": (k * 4096).astype(jnp.int16)}, lambda s: s["n"] / 4096)
    exact = yax.sub("//Dense", fixed_point, mox)
    weights = yax.migrate(exact, variables)
    assert_close(exact(weights, X), apply(yax.merge(exact, weights), X), 0.02)
    step = yax.make_mox(jax.grad(lambda v, x: apply(v, x).sum(), allow_int=True))(variables, X)
    with pytest.raises(yax.EditError, match="as int16, and it has been cast to bfloat16"):
        yax.sub("//Dense", fixed_point, step)


def test_a_training_step_that_reads_a_kernel_outside_the_model_is_refused_with_a_fix_that_runs():
    def decayed(variables, x):
        return Net().apply(variables, x).sum() + sum((w**2).sum() for w in jax.tree.leaves(variables))

    def tied(variables, x):
        return (Net().apply(variables, x) @ variables["params"]["head"]["kernel"].T).sum()

    variables = traced(Net())[1]
    for loss, recipe in [(decayed, yax.factorize(2)), (tied, yax.lora(2))]:
        with pytest.raises(yax.EditError, match=r"outside any module.*take `jax.grad` of the edited Mox"):
            yax.sub("//Dense", recipe, yax.make_mox(jax.grad(loss))(variables, X))
    tuned = yax.sub("//Dense", yax.lora(2), yax.make_mox(tied)(variables, X))
    weights = randomised(yax.migrate(tuned, variables))
    assert_close(jax.grad(tuned)(weights, X), jax.grad(lambda w: tied(yax.merge(tuned, w), X))(weights), 1e-4)
    with pytest.warns(yax.YaxWarning, match="outside any module"):  # this penalty may be meant for what is stored
        yax.sub("//Dense", yax.lora(2), yax.make_mox(jax.grad(decayed))(variables, X))


def test_a_kernel_that_is_decoded_whole_and_kept_is_reported():
    mox, variables = traced(Own((4, 4), lambda x, w: jax.lax.scan(lambda w, x: (w / 2, x @ w), w, x)[1]))
    with pytest.warns(yax.YaxWarning, match="w is decoded whole for a `scan` and kept"):
        small = yax.sub("//Own", yax.quantize(), mox)
    weights = yax.migrate(small, variables)
    assert_close(small(weights, X), mox(yax.merge(small, weights), X))


def test_nnx_layers_that_share_a_kernel_keep_sharing_it():
    from flax import nnx

    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1)))
    model.layers[1].kernel = model.layers[0].kernel
    small = yax.sub("//Linear", yax.quantize(4), yax.make_mox(model)(X))
    stored, kernel = yax.migrate(small, model), matrices.rounded(model.layers[0].kernel[...], 4)
    first, second = yax.merge(small, stored).layers
    assert first.kernel is second.kernel and small.attrs["param_bytes"] == 8 + 3 * 16
    assert_close((stored(X), first.kernel[...]), (X @ kernel @ kernel, kernel))


@pytest.mark.parametrize("ids", [IDS[0], IDS[0, 0]], ids=["mapped", "one"])
def test_an_equinox_table_and_the_head_that_is_tied_to_it(ids):
    import equinox as eqx

    def run(shared, token):
        embed, head = shared()
        return head(embed(token))

    def apply(shared, ids):
        return jax.vmap(run, (None, 0))(shared, ids) if ids.ndim else run(shared, ids)

    pair = eqx.nn.Embedding(6, 4, key=KEY), eqx.nn.Linear(4, 6, use_bias=False, key=KEY)
    model = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
    small = yax.sub("//Embedding | //Linear", yax.quantize(4), yax.make_mox(apply)(model, ids))
    table = matrices.rounded(pair[0].weight, 4)
    assert_close(small(yax.migrate(small, model), ids), table[ids] @ table.T)

    def embed(table, ids):
        return jax.vmap(table)(ids) if ids.ndim else table(ids)

    tuned = yax.sub("//Embedding", yax.lora(2), yax.make_mox(embed)(pair[0], ids))
    trained = randomised(yax.migrate(tuned, pair[0]))
    table = trained.weight + trained.lora.a @ trained.lora.b
    assert_close((embed(trained, ids), yax.merge(tuned, trained).weight), (table[ids], table))


def test_kernels_that_share_a_path_get_adapters_by_name():
    model = nn.Sequential([Shared()])
    mox, variables = traced(model)
    one = yax.sub("(//Own)[1]", yax.lora(2), mox)
    assert set(yax.migrate(one, variables)["params"]["layers_0"]) == {"up", "down", "lora"}
    for query in ("//Own", "//Shared"):
        both = yax.sub(query, yax.lora(2), yax.sub(query, yax.factorize(3), mox))
        weights = randomised(yax.migrate(both, variables))
        assert set(weights["params"]["layers_0"]) == {"up", "down", "lora_up", "lora_down"}
        assert_close(both(weights, X), model.apply(yax.merge(both, weights), X), 1e-4)


def test_kernels_names_some_of_several():
    mox, _ = traced(nn.MultiHeadAttention(2), normal(3, 4))
    tuned = yax.sub("/*/*", yax.lora(2, kernels=["query", "value"]), mox)
    assert yax.query("//LoRA/@path", tuned) == ("query/lora", "value/lora")
    with pytest.raises(yax.EditError, match=r"no kernel `q`. Its kernels are: query/kernel, key/kernel"):
        yax.sub("/*/*", yax.lora(2, kernels="q"), mox)


def test_lora_on_a_kernel_that_the_model_dequantises():
    class Packed(nn.Module):
        @nn.compact
        def __call__(self, x):
            q = self.param("q", lambda key: jax.random.randint(key, (2, 3), -127, 127, jnp.int8))
            return x @ (jnp.concatenate([q >> 4, q & 15]) * self.param("scale", NORMAL, (3,)))

    variables = Packed().init(KEY, X)
    mox = yax.make_mox(Packed().apply)(variables, X)
    tuned = yax.sub("//Packed", yax.lora(2), mox)
    weights = yax.migrate(tuned, variables)
    weights["params"]["lora"] = adapter = randomised(weights["params"]["lora"])
    assert_close(tuned(weights, X), mox(variables, X) + X @ adapter["a"] @ adapter["b"])
    with pytest.raises(yax.EditError, match="computes its kernel from the integers q"):
        yax.merge(tuned, weights)


@pytest.mark.parametrize("recipe", [yax.quantize(), yax.lora(2), yax.fake_quantize()], ids=repr)
def test_a_matrix_that_is_left_alone_is_named(recipe):
    model = nn.Sequential([Own((2, 4), jnp.add, "positions"), nn.MultiHeadAttention(2)])
    with pytest.warns(yax.YaxWarning, match="leaves layers_0/positions alone"):
        yax.sub("//Sequential", recipe, traced(model)[0])


def test_an_earlier_edit_around_the_module_still_sees_its_kernel():
    mox, variables = traced(Lifted("scan", axis=1))
    rounded = yax.sub("/*/*", yax.fake_quantize(3), mox)
    for edited in (
        yax.sub("//Dense", yax.prune(0.5), rounded),
        yax.sub("/*/*", yax.fake_quantize(3), yax.sub("//Dense", yax.prune(0.5), mox)),
    ):
        weights = yax.migrate(edited, variables)
        assert_close(uncompiled(edited, weights, X), uncompiled(rounded, weights, X))
        assert_close(uncompiled(edited, weights, X), uncompiled(mox, yax.merge(edited, weights), X))


def test_other_edits_work_on_stored_kernels():
    mox, variables = traced(Net())
    thin = yax.sub("//Dense", yax.factorize(2), mox)
    weights = yax.migrate(thin, variables)
    frozen = yax.sub("//Block/Dense", yax.freeze(), yax.sub("//Dense", yax.remat(), thin))
    grads = jax.grad(lambda weights: frozen(weights, X).sum())(weights)["params"]
    assert not grads["block_0"]["dense"]["kernel"]["u"].any() and grads["head"]["kernel"]["u"].any()
    low = yax.sub("//Net", yax.cast(jnp.bfloat16), thin)
    assert set(yax.query("//dot_general/@out_dtype", low)) == {"bfloat16"}
    assert_close(low(weights, X), thin(weights, X), 0.05)
    step = yax.replay(thin, yax.make_mox(jax.grad(lambda v, x: Net().apply(v, x).sum()))(variables, X))
    assert_close(step(weights, X), jax.grad(lambda weights: thin(weights, X).sum())(weights))
    assert shapes(yax.as_module(thin).init(KEY, X)) == shapes(weights)


def test_a_recipe_of_your_own_gets_a_key_for_each_matrix_and_is_saved(tmp_path):
    def store(kernel, key):
        return {"noise": (noise := jax.random.normal(key, kernel.shape[1:])), "rest": kernel - noise}

    def restore(stored):
        return stored["rest"] + stored["noise"]

    mox, variables = traced(Lifted("scan"))
    edited = yax.sub("//Dense", yax.reparametrize(store, restore), mox)
    weights = yax.migrate(edited, variables, 3)
    noise = weights["params"]["layers"]["block"]["dense"]["kernel"]["noise"]
    assert len(set(noise.ravel().tolist())) == noise.size
    assert_close(uncompiled(edited, weights, X), uncompiled(mox, variables, X))
    functions = {"store": store, "restore": restore}
    assert_close(yax.load(yax.save(tmp_path / "all", edited, weights), mox, functions=functions)[1], weights)
    with pytest.warns(yax.YaxWarning, match="does not hold these weights"):
        yax.load(yax.save(tmp_path / "none", edited), mox, variables, functions=functions)


def test_weights_on_the_host_or_without_values_are_converted_too():
    mox, variables = traced(Lifted("scan", axis=1))
    sparse = yax.sub("//Dense", yax.prune(0.5), mox)
    small = yax.sub("//Dense", yax.quantize(4), sparse)
    host = jax.device_get(variables)
    assert {type(leaf) for leaf in jax.tree.leaves(yax.migrate(sparse, host))} == {np.ndarray}
    assert_close(yax.migrate(small, host), expected := yax.migrate(small, variables))
    assert yax.migrate(small, jax.eval_shape(lambda: variables)) == jax.eval_shape(lambda: expected)


def test_a_channel_of_zeros_stays_zero():
    mox, variables = traced(nn.Dense(3))
    variables["params"]["kernel"] *= jnp.array([1, 0, 1])
    for recipe in (yax.quantize(4, 2), yax.dora(2), yax.prune(0.1)):
        edited = yax.sub("//Dense", recipe, mox)
        weights = yax.migrate(edited, variables)
        assert not yax.merge(edited, weights)["params"]["kernel"][:, 1].any()
        grads = jax.grad(lambda w, edited=edited: edited(w, X).sum(), allow_int=True)(weights)
        assert all(jnp.isfinite(g).all() for g in jax.tree.leaves(grads) if g.dtype == jnp.float32)


@needs_cpu_remat
def test_a_quantised_step_holds_one_float_kernel_at_a_time():
    model, x = nn.Sequential([nn.Dense(256) for _ in range(8)]), jnp.ones((2, 256))
    tuned = yax.sub("//Dense", yax.lora(2), yax.sub("//Dense", yax.quantize(4), yax.make_mox(model)(x)))
    adapters, rest = yax.split("//LoRA", tuned, yax.migrate(tuned, jax.eval_shape(model.init, KEY, x)))
    step = jax.jit(jax.grad(lambda adapters, rest: tuned(yax.join(adapters, rest), x).sum()))
    assert step.lower(adapters, rest).compile().memory_analysis().temp_size_in_bytes < 2.5 * 256 * 256 * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: yax.quantize(3), "`bits` is 8 or 4"),
        (lambda: yax.quantize(4, group=0), "`group` is a number"),
        (lambda: yax.quantize(4, group=3), "kernel has 4 inputs.*Pass `group=2`"),
        (lambda: yax.factorize(4), "rank is at most 3"),
        (lambda: yax.factorize(0.5), "`rank` is an int"),
        (lambda: yax.prune(50), "fraction from 0"),
        (lambda: yax.prune("2:8"), "multiple of 8"),
        (lambda: yax.lora(2, kernels=3), "`kernels` is a name"),
        (lambda: yax.after(jnp.sin), "use `wrap`"),
        (lambda: yax.reparametrize(lambda k, _: [k], lambda s: s[0]), "must return a dict"),
        (lambda: yax.reparametrize(lambda k, _: {"a/b": k}, lambda s: s["a/b"]), "Python name"),
        (lambda: yax.reparametrize(lambda k, _: {"w": k}, lambda s: s["w"].T), r"`restore` must.*\(4, 3\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(yax.EditError, match=message):
        yax.sub("//Dense", make(), yax.make_mox(nn.Dense(3))(X))


def test_orders_that_have_no_meaning_are_refused():
    mox, variables = traced(Lifted("scan"))
    small = yax.sub("//Dense", yax.quantize(), mox)
    tuned = yax.sub("//Dense", yax.lora(2), small)
    for make, message in [
        (lambda: yax.sub("//Dense", yax.prune(0.5), small), "is stored by `quantize`. Make this edit first"),
        (lambda: yax.sub("//Dense", yax.quantize(), mox, iterations=0), "Leave out `iterations`"),
        (lambda: yax.merge(tuned, yax.migrate(tuned, variables), since=small), "cannot stay as `quantize` has it"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            make()


def test_a_convolution_whose_window_axes_are_swapped():
    class Swapped(nn.Module):
        @nn.compact
        def __call__(self, x):
            numbers = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 1, 0), (0, 3, 1, 2))
            kernel = self.param("kernel", nn.initializers.normal(1.0), (3, 3, 2, 4))
            return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)

    variables = Swapped().init(KEY, x := normal(1, 4, 4, 2))
    whole = yax.sub("//Swapped", yax.factorize(4), yax.make_mox(Swapped().apply)(variables, x))
    assert_close(whole(yax.migrate(whole, variables), x), Swapped().apply(variables, x), 1e-4)
