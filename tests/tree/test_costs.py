"""Parameters and FLOPs against counts made on paper."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from support.tracing_checks import matmul_flops, modules, nodes, of_type, tagged

import yax_nb as yax


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def totals(node):
    return tuple(node.attrs.get(name) for name in ("num_params", "param_bytes", "flops"))


def test_two_dense_layers():
    mox = yax.make_mox(nn.Sequential([nn.Dense(4), nn.Dense(2)]))(array(16, 9))
    assert totals(mox) == (50, 200, 1504)
    assert [totals(node) for node in of_type(mox, "Dense")] == [(40, 160, 1216), (10, 40, 288)]


def test_bytes_follow_the_dtype_and_state_is_no_param():
    model = nn.Sequential([nn.Dense(4, param_dtype=jnp.bfloat16), nn.BatchNorm(True)])
    assert totals(yax.make_mox(model)(array(2, 3)))[:2] == (16 + 8, 16 * 2 + 8 * 4)


def test_a_tied_embedding_counts_once():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(100, 16)
            return embed.attend(embed(ids))

    mox = yax.make_mox(Tied())(array(3, dtype=jnp.int32))
    assert [node.entrypoint for node in of_type(mox, "Embed")] == ["__call__", "attend"]
    assert [node.attrs["num_params"] for node in (mox, *modules(mox))] == [1600] * 4


def test_a_layer_called_twice_counts_its_params_once_and_its_work_twice():
    dense = nn.Dense(4)
    mox = yax.make_mox(nn.Sequential([dense, dense]))(array(2, 4))
    first, second = of_type(mox, "Dense")
    assert first.xpath != second.xpath
    assert totals(first) == totals(second) == (20, 80, 72)
    assert totals(mox) == (20, 80, 144)


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat], ids=["plain", "remat"])
def test_scanned_layers(lift):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(x), None

    stack = nn.scan(lift(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
    mox = yax.make_mox(stack())(array(2, 8))
    (dense,) = of_type(mox, "Dense")
    assert (dense.attrs["repeat"], dense.attrs["num_params"], mox.attrs["num_params"]) == (4, 288, 288)
    assert matmul_flops(mox) == 1024


@pytest.mark.parametrize(
    ("layer", "shape", "flops"),
    [
        (nn.Conv(2, (2, 2), use_bias=False), (1, 4, 4, 1), 256),
        (nn.Conv(2, (2, 2), padding="VALID", use_bias=False), (1, 4, 4, 1), 2 * 18 * 4),
        (nn.Conv(6, (3,), strides=2, feature_group_count=3, use_bias=False), (1, 8, 6), 2 * 24 * 3 * 2),
        (nn.DenseGeneral((2, 3), axis=(-2, -1), use_bias=False), (7, 4, 5), 2 * 42 * 20),
    ],
)
def test_layers(layer, shape, flops):
    assert yax.make_mox(layer)(array(*shape)).attrs["flops"] == flops


@pytest.mark.parametrize("seed", range(12))
def test_a_dilated_input_counts_real_products_only(seed):
    def draw(low, high):
        return tuple(random.integers(low, high, 2).tolist())

    random = np.random.default_rng(seed)
    image, kernel = np.ones((2, 4, *draw(5, 8)), "f"), np.ones((6, 2, *draw(1, 4)), "f")
    layout = draw(1, 4), [draw(-1, 4), draw(0, 4)], (2 + seed % 3, 1 + seed % 2), draw(1, 3)

    def conv(image, kernel):
        return lax.conv_general_dilated(image, kernel, *layout, feature_group_count=2)

    # Each real product of ones adds 1 to the result.
    assert yax.make_mox(conv)(image, kernel).attrs["flops"] == 2 * conv(image, kernel).sum()


def test_the_gradient_of_a_strided_convolution_is_two_more_passes():
    def loss(image, kernel):
        return lax.conv(image, kernel, (4, 4), "VALID").sum()

    step = yax.make_mox(jax.value_and_grad(loss, (0, 1)))(array(1, 3, 8, 8), array(5, 3, 4, 4))
    assert yax.query("//conv_general_dilated/@flops", step) == (2 * 2 * 2 * 5 * 3 * 4 * 4,) * 3


@pytest.mark.parametrize("transform", [lambda fn: fn, lambda fn: jax.grad(fn, (0, 1, 2))], ids=["forward", "gradient"])
def test_cudnn_attention_counts_the_products_of_plain_attention(transform, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 99999)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)

    def traced(implementation):
        attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
        query, key = array(2, 16, 4, 8, dtype=jnp.bfloat16), array(2, 32, 2, 8, dtype=jnp.bfloat16)
        return yax.make_mox(transform(lambda *qkv: attend(*qkv).sum()))(query, key, key)

    fused = yax.query("sum(//*[starts-with(@primitive, 'dot_product_attention')]/@flops)", traced("cudnn"))
    assert fused == matmul_flops(traced("xla")) > 0


def test_scaled_and_ragged_products():
    a, b = (array(2, rows, 64, dtype=jnp.float8_e4m3fn) for rows in (16, 8))
    scales = (array(2, rows, 2, dtype=jnp.float8_e8m0fnu) for rows in (16, 8))
    assert yax.make_mox(jax.nn.scaled_matmul)(a, b, *scales).attrs["flops"] == 2 * 2 * 16 * 8 * 64
    scaled = yax.make_mox(lax.scaled_dot)(array(16, 64, dtype=jnp.bfloat16), array(64, 8, dtype=jnp.bfloat16))
    assert yax.query("//scaled_dot/@flops", scaled) == (2 * 16 * 64 * 8,)
    gradient = jax.grad(lambda x, experts: lax.ragged_dot(x, experts, jnp.array([1, 3])).sum(), (0, 1))
    counts = yax.query("//ragged_dot_general/@flops", yax.make_mox(gradient)(array(4, 6), array(2, 6, 5)))
    assert counts == (2 * 4 * 6 * 5,) * 3


SMALL = {
    "searchsorted": lambda x: jnp.searchsorted(x, x),
    "interp": lambda x: jnp.interp(x, x, x),
    "nonzero": lambda x: jnp.nonzero(x, size=2),
    "unique": lambda x: jnp.unique(x, size=2),
    "histogram": jnp.histogram,
    "choice": lambda x: jax.random.choice(jax.random.key(0), len(x), p=x),
    "special": lambda x: jnp.ldexp(x, 2) + jnp.sinc(x) + jax.scipy.special.ndtri(x),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_operations_have_a_count_that_follows_their_size(name):
    few, many = (yax.make_mox(SMALL[name])(array(size)).attrs["flops"] for size in (8, 64))
    assert 0 < few < many


def test_a_search_counts_each_of_its_steps():
    def flops(size):
        return yax.make_mox(jnp.searchsorted)(array(size), array(10)).attrs["flops"]

    assert flops(255) - flops(127) == flops(127) - flops(63) >= 10


def countdown(x):
    return lax.while_loop(lambda x: x.sum() > 0, lambda x: x - 1, x)


FUNCTIONS = {
    "elementwise": (jnp.tanh, 24),
    "broadcast": (lambda x: x[:, :1] * x, 24),
    "reduction": (lambda x: x.sum(0), 24),
    "cumulative": (lambda x: x.cumsum(1), 24),
    "moving": (lambda x: jnp.concatenate([x.T.reshape(4, 6), x[::-1]]).astype(jnp.float16), 0),
    "batched matmul": (lambda x: jax.vmap(jnp.dot)(x, x), 2 * 4 * 6),
    "pooling": (lambda x: nn.max_pool(x[..., None], (3,), (3,)), 8 * 3),
    "scatter": (lambda x: x.at[0].add(1.0), 6),
    "ragged": (lambda x: lax.ragged_dot(x, jnp.ones((2, 6, 5)), jnp.array([1, 3])), 2 * 4 * 6 * 5),
    "fft": (lambda x: jnp.fft.fft(x.reshape(3, 8)), 3 * 5 * 8 * 3),
    "real fft": (lambda x: jnp.fft.rfft(x.reshape(3, 8)), 3 * 5 * 8 * 3 // 2),
    "scan": (lambda x: lax.scan(lambda c, row: (c + row, None), x[0], x), 24),
    "empty scan": (lambda x: lax.scan(lambda c, _: (c + c, None), x, length=0), 0),
    "dearest branch": (lambda x: lax.switch(0, [jnp.sin, lambda x: x * x + x, lambda x: x], x), 48 + 1),
    "while": (countdown, None),
    "unknown primitive": (lambda x: jnp.linalg.svd(x), None),
    "callback": (lambda x: jax.pure_callback(abs, array(4, 6), x) + 1, None),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules(name):
    fn, flops = FUNCTIONS[name]
    assert yax.make_mox(fn)(array(4, 6)).attrs.get("flops") == flops


def test_an_unknown_count_hides_only_the_totals_that_include_it():
    mox = yax.make_mox(lambda x: jnp.sin(countdown(x)))(array(4, 6))
    assert [node.attrs.get("flops") for node in (mox, *mox.children)] == [None, None, 24]


def partly_known(x):
    return jax.pure_callback(abs, array(4, 6), jax.jit(lambda x: jnp.sin(countdown(x)))(x)) * 2


def test_an_unknown_count_leaves_a_lower_bound_and_its_causes():
    mox = yax.make_mox(partly_known)(array(4, 6))
    bounds = [(node.attrs.get("flops_at_least"), node.attrs.get("uncounted")) for node in (mox, *mox.children)]
    assert bounds == [(48, "pure_callback while"), (24, "while"), (0, "pure_callback"), (None, None)]
    assert yax.query("//*[not(@flops)]", mox) == yax.query("//*[@uncounted]", mox)
    causes = yax.query("//*[not(@flops)][not(*)]", mox)
    assert [node.tag for node in causes] == ["reduce_sum", "gt", "sub", "pure_callback"]


def test_a_diff_gives_the_change_in_what_is_counted():
    changes = yax.diff(yax.make_mox(jnp.cos)(array(4, 6)), yax.make_mox(partly_known)(array(4, 6)))
    assert changes.counted_flops_change.sum() == 48 - 24
    assert list(changes.flops_change.isna()) == list(changes.uncounted != "")
    assert set(changes.uncounted) - {""} == {"pure_callback", "while"}


def test_shard_map_counts_every_device():
    mesh, rows = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
    mox = yax.make_mox(jax.shard_map(jnp.sin, mesh=mesh, in_specs=rows, out_specs=rows))(array(4, 6))
    assert (tagged(mox, "sin")[0].attrs["in_shape"], mox.attrs["flops"]) == ((1, 6), 24)


class Everything(nn.Module):
    """The layers and losses that the zoo lacks."""

    @nn.compact
    def __call__(self, x):
        x = nn.InstanceNorm()(nn.WeightNorm(nn.Dense(4))(x))
        x = nn.SpectralNorm(nn.Dense(4))(nn.PReLU()(x), update_stats=False)
        x = nn.ConvLocal(4, (2,))(nn.Conv(4, (3,), padding="CIRCULAR")(x))
        x = nn.Einsum((4, 4), "btd,de->bte")(jax.image.resize(x, x.shape, "cubic"))
        x = nn.RNN(nn.OptimizedLSTMCell(4))(x, seq_lengths=jnp.array([3, 2]), reverse=True)
        x = jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]
        x = jnp.take_along_axis(jnp.sort(x), jnp.argsort(x), -1) + jnp.linalg.norm(x) + jnp.tril(x).std()
        x = lax.associative_scan(jnp.add, jnp.roll(jnp.repeat(x, 2, 1), 1), axis=1) + jnp.cumprod(x).max()
        noise = jax.random.normal(self.make_rng("params"), x.shape)
        sampled = jax.random.categorical(self.make_rng("params"), x)
        return optax.softmax_cross_entropy_with_integer_labels(x + noise, sampled).mean() + optax.huber_loss(x)


def test_ordinary_training_has_a_count_for_every_primitive():
    optimizer = optax.chain(optax.adafactor(0.1), optax.adamw(0.1))

    def step(key, x):
        variables = Everything().init(key, x)
        grads = jax.grad(lambda v: Everything().apply(v, x, rngs=key).sum())(variables)
        return optimizer.update(grads, optimizer.init(variables), variables)

    mox = yax.make_mox(step)(jax.random.key(0), array(2, 3, 4))
    unknown = {node.tag for node in nodes(mox) if not node.children and "flops" not in node.attrs}
    assert unknown <= {"qr"}  # of the orthogonal initialiser


def test_a_stack_that_a_loop_indexes_counts_whole():
    dense, x = nn.Dense(4), jnp.ones((2, 4))
    stacked = jax.vmap(dense.init, (0, None))(jax.random.split(jax.random.key(0), 3), x)

    def run(stacked, x):
        return jax.lax.fori_loop(0, 3, lambda i, x: dense.apply(jax.tree.map(lambda w: w[i], stacked), x), x)

    assert yax.make_mox(run)(stacked, x).attrs["num_params"] == 60
