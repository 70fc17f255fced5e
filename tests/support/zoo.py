"""Small Linen models of the kinds that people really train, each with a call and its variables."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from support.checks import numpy_normal


class MLP(nn.Module):
    widths: tuple[int, ...] = (8, 3)

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class ResBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(x.shape[-1], (3, 3), use_bias=False)(x)
        return nn.relu(x + nn.BatchNorm(use_running_average=not train)(y))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.max_pool(nn.Conv(4, (3, 3), name="stem")(x), (2, 2), (2, 2))
        for _ in range(2):
            x = ResBlock()(x, train)
        x = nn.Dropout(0.25, deterministic=not train)(x.mean((1, 2)))
        return nn.Dense(3, name="head")(x)


class Block(nn.Module):
    """A pre-norm transformer layer. With a `memory` it attends to that too."""

    decode: bool = False

    @nn.compact
    def __call__(self, x, mask=None, memory=None):
        attention = functools.partial(nn.MultiHeadDotProductAttention, num_heads=2)
        x = x + attention(decode=self.decode, name="attn")(nn.LayerNorm()(x), mask=mask)
        if memory is not None:
            x = x + attention(name="cross")(nn.LayerNorm()(x), memory)
        hidden = nn.gelu(nn.Dense(2 * x.shape[-1], name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1], name="down")(hidden)


class Seq2Seq(nn.Module):
    """Decodes one token with a cache. One embedding serves both inputs and the output."""

    def setup(self):
        self.embed = nn.Embed(11, 8)
        self.encoder = Block()
        self.decoder = Block(decode=True)

    def encode(self, source):
        return self.encoder(self.embed(source), nn.make_attention_mask(source != 0, source != 0))

    def __call__(self, source, target):
        memory = self.encode(source)
        return self.embed.attend(self.decoder(self.embed(target), memory=memory))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        return Block(name="block")(x, mask), None


class ScannedDecoder(nn.Module):
    depth: int = 3

    @nn.compact
    def __call__(self, ids):
        layers = nn.scan(
            nn.remat(Layer),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        x, _ = layers(name="layers")(nn.Embed(11, 8, name="embed")(ids), nn.make_causal_mask(ids))
        return nn.Dense(11, use_bias=False, name="head")(nn.RMSNorm()(x))


class MixtureOfExperts(nn.Module):
    """Mixes the best two of four experts, and sows the router's load."""

    @nn.compact
    def __call__(self, x):
        scores, chosen = jax.lax.top_k(nn.Dense(4, name="router")(x), 2)
        gates = jnp.einsum("tk,tke->te", nn.softmax(scores), nn.one_hot(chosen, 4))
        self.sow("losses", "load", gates.mean(0))
        experts = nn.vmap(MLP, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=4)
        return jnp.einsum("te,etd->td", gates, experts((8, x.shape[-1]), name="experts")(x))


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(nn.RNN(nn.LSTMCell(4))(x)[:, -1])


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.silu(nn.GroupNorm(2)(nn.Conv(4, (3, 3), name="down")(x)))
        low = nn.Conv(6, (3, 3), name="middle")(nn.avg_pool(skip, (2, 2), (2, 2)))
        up = nn.ConvTranspose(4, (2, 2), (2, 2), name="up")(low)
        return nn.Conv(1, (1, 1), name="out")(jnp.concatenate([skip, up], -1))


def random_variables(model, *args, **kwargs):
    """As `model.init`, but nothing is compiled and no param is zero. Other state starts at ones or zeros."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *args, **kwargs))
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        if path[0].key == "params":
            return jax.device_put(rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype))
        return jax.device_put(np.full(leaf.shape, path[0].key == "batch_stats", leaf.dtype))

    return jax.tree.map_with_path(fill, shapes)


@dataclasses.dataclass(eq=False)
class Specimen:
    """`model.apply(variables, *args, **kwargs)` is a call that works."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    init_args: tuple[Any, ...] | None = None

    @functools.cached_property
    def variables(self):
        variables = random_variables(self.model, *(self.init_args or self.args))
        return {name: tree for name, tree in variables.items() if name != "losses"}


_IDS = np.array([[3, 1, 4, 0], [5, 9, 0, 0]], np.int32)
_DROPOUT = {"dropout": np.array([0, 7], np.uint32)}

ZOO = {
    "mlp": Specimen(MLP(), (numpy_normal(2, 5),)),
    "resnet": Specimen(
        ResNet(), (numpy_normal(2, 4, 4, 3),), {"train": True, "mutable": ["batch_stats"], "rngs": _DROPOUT}
    ),
    "seq2seq": Specimen(Seq2Seq(), (_IDS, _IDS[:, :1]), {"mutable": ["cache"]}, init_args=(_IDS, _IDS)),
    "scanned": Specimen(ScannedDecoder(), (_IDS,)),
    "experts": Specimen(MixtureOfExperts(), (numpy_normal(5, 6),), {"mutable": ["losses"]}),
    "lstm": Specimen(LSTM(), (numpy_normal(2, 3, 5),)),
    "unet": Specimen(UNet(), (numpy_normal(1, 4, 4, 2),)),
}
