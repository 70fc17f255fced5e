"""A use of a weight in NNX."""

import jax
from flax import nnx

import yax_nb as yax


class Layer(nnx.Module):
    def __init__(self, use, kernel):
        self.use, self.kernel = use, nnx.Param(kernel)

    def __call__(self, x, is_used):
        return self.use.layer(x, self.kernel[...], is_used)

    def other(self, x):
        return self.use.layer(x, self.kernel[...], True)


def lifted(lift, step, layer, x):
    if lift == "scan":
        return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layer, x)
    if lift == "vmap":
        return nnx.vmap(step, in_axes=(0, None))(layer, x)
    return nnx.remat(step)(layer, x) if lift == "remat" else step(layer, x)


class Net(nnx.Module):
    def __init__(self, use, kernel, bias):
        self.use, self.bias, self.layer = use, nnx.Param(bias), Layer(use, kernel)

    def __call__(self, x, is_used):
        return run(self, lambda layer, x: layer(x, is_used), x, is_used)

    def other(self, x):
        return run(self, lambda layer, x: layer.other(x), x, True)


def run(net, step, x, is_used):
    def call(x):
        return lifted(net.use.lift, step, net.layer, x)

    return net.use.parent(x + net.bias[...], call, lambda: kernel_of(net), is_used)


def called(net, x, is_used):
    return net(x, is_used)


def build(use, kernel, bias):
    return called, Net(use, kernel, bias)


def trace(function, net, x, is_used):
    return yax.make_mox(net)(x, is_used)


def other(function, net, x):
    return net.other(x)


def kernel_of(net):
    return net.layer.kernel[...]


def params_of(net):
    return jax.tree.leaves(nnx.state(net, nnx.Param))
