"""A use of a weight in Equinox."""

import equinox as eqx
import jax

import yax_nb as yax
from support.weight_uses import Use


class Layer(eqx.Module):
    use: Use = eqx.field(static=True)
    kernel: jax.Array

    def __call__(self, x, is_used):
        return self.use.layer(x, self.kernel, is_used)

    def other(self, x):
        return self.use.layer(x, self.kernel, True)


def lifted(lift, step, layer, x):
    if lift == "scan":
        stack, rest = eqx.partition(layer, eqx.is_array)
        return jax.lax.scan(lambda x, each: (step(eqx.combine(each, rest), x), None), x, stack)[0]
    if lift == "vmap":
        return eqx.filter_vmap(step, in_axes=(eqx.if_array(0), None))(layer, x)
    return eqx.filter_checkpoint(step)(layer, x) if lift == "remat" else step(layer, x)


class Net(eqx.Module):
    use: Use = eqx.field(static=True)
    bias: jax.Array
    layer: Layer

    def __call__(self, x, is_used):
        return run(self, lambda layer, x: layer(x, is_used), x, is_used)

    def other(self, x):
        return run(self, lambda layer, x: layer.other(x), x, True)


def run(net, step, x, is_used):
    def call(x):
        return lifted(net.use.lift, step, net.layer, x)

    return net.use.parent(x + net.bias, call, lambda: kernel_of(net), is_used)


def called(net, x, is_used):
    return net(x, is_used)


def build(use, kernel, bias):
    return called, Net(use, bias, Layer(use, kernel))


def trace(function, net, x, is_used):
    return yax.make_mox(net)(x, is_used)


def other(function, net, x):
    return net.other(x)


def kernel_of(net):
    return net.layer.kernel


def params_of(net):
    return jax.tree.leaves(eqx.filter(net, eqx.is_inexact_array))
