"""A use of a weight in Linen."""

import flax.linen as nn
import jax

import yax_nb as yax
from support.weight_uses import DEPTH, Use

STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


class Layer(nn.Module):
    use: Use

    def setup(self):
        self.kernel = self.param("kernel", nn.initializers.zeros, self.use.layout.axes.shape)

    def __call__(self, x, is_used):
        return self.use.layer(x, self.kernel, is_used)

    def other(self, x):
        return self.use.layer(x, self.kernel, True)


def lifted(lift, step, layer, x):
    if lift == "scan":
        return nn.scan(lambda layer, x, _: (step(layer, x), None), length=DEPTH, **STACKED)(layer, x, None)[0]
    if lift == "vmap":
        return nn.vmap(step, in_axes=None, axis_size=DEPTH, **STACKED)(layer, x)
    return nn.remat(step)(layer, x) if lift == "remat" else step(layer, x)


class Net(nn.Module):
    use: Use

    def setup(self):
        self.bias = self.param("bias", nn.initializers.zeros, (4,))
        self.layer = Layer(self.use)

    def __call__(self, x, is_used):
        return run(self, lambda layer, x: layer(x, is_used), x, is_used)

    def other(self, x):
        return run(self, lambda layer, x: layer.other(x), x, True)


def run(net, step, x, is_used):
    def call(x):
        return lifted(net.use.lift, step, net.layer, x)

    return net.use.parent(x + net.bias, call, lambda: kernel_of(net.variables), is_used)


def build(use, kernel, bias):
    return Net(use).apply, {"params": {"bias": bias, "layer": {"kernel": kernel}}}


def trace(function, weights, x, is_used):
    return yax.make_mox(function)(weights, x, is_used)


def other(function, weights, x):
    return function(weights, x, method="other")


def kernel_of(weights):
    return weights["params"]["layer"]["kernel"]


def params_of(weights):
    return jax.tree.leaves(weights["params"])
