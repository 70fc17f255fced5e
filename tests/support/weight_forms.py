"""Each recipe on weights, with a decoder that is written by hand from the layouts in docs/reference/weights.md.

yax_nb has no part in a decoder. They are JAX functions, so the model on a decoded kernel also gives the gradients
that the stored arrays must get.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from support import matrices

RANK, ALPHA = 2, 3


@dataclasses.dataclass(frozen=True)
class Axes:
    """Which axes of a kernel count its matrices, their inputs and their outputs, in the order of flattening."""

    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    stack: tuple[int, ...] = ()

    @property
    def order(self):
        return (*self.stack, *self.inputs, *self.outputs)

    def sizes(self, axes):
        return [self.shape[axis] for axis in axes]

    def to_matrices(self, kernel):
        fan_in = math.prod(self.sizes(self.inputs))
        return kernel.transpose(self.order).reshape(*self.sizes(self.stack), fan_in, -1)

    def to_kernel(self, stacked):
        return stacked.reshape(self.sizes(self.order)).transpose(np.argsort(self.order).tolist())

    def to_factor(self, a):
        """An adapter's `a`, which has the input axes in the kernel's order, as matrices."""
        first = len(self.stack)
        inputs = [first + sorted(self.inputs).index(axis) for axis in self.inputs]
        return a.transpose(*range(first), *inputs, a.ndim - 1).reshape(*a.shape[:first], -1, RANK)

    def stacked(self, depth):
        """The axes of `depth` such kernels, with the layers first."""
        inputs, outputs, stack = (tuple(axis + 1 for axis in axes) for axes in (self.inputs, self.outputs, self.stack))
        return Axes((depth, *self.shape), inputs, outputs, (0, *stack))


@dataclasses.dataclass(frozen=True)
class Step:
    """One recipe. Whatever their order, what is stored is restored first, then rounded, and then adapted."""

    recipe: Any
    stage: str  # "arrays" stores a dict, and "in place" keeps the layout; or "rounding", or "adapter"
    decode: Callable  # gives matrices, from what is stored for them. An adapter's takes its arrays too
    effect: Callable = np.asarray  # what becomes of one matrix of the unedited model


def dequantized(stored, bits):
    q, scale = stored["q"].astype(jnp.int32), stored["scale"]
    if bits == 4:
        byte = q % 256
        halves = jnp.stack([byte % 16, byte // 16], axis=-2)
        q = jnp.where(halves < 8, halves, halves - 16).reshape(*q.shape[:-2], -1, q.shape[-1])
    if scale.ndim < q.ndim:
        return q * scale[..., None, :]
    groups = q.reshape(*scale.shape[:-1], -1, q.shape[-1])
    return (groups * scale[..., None, :]).reshape(q.shape)


def rounded(matrix, bits, group=None):
    """A channel of zeros stays as it is."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(matrices.rounded(matrix, bits, group))


def quantize(bits, group=None):
    return Step(
        yax.quantize(bits, group),
        "arrays",
        lambda stored: dequantized(stored, bits),
        lambda matrix: rounded(matrix, bits, group),
    )


def nf4(group):
    def decode(stored):
        codes, scale = stored["codes"].astype(jnp.int32), stored["scale"]
        codes = jnp.stack([codes % 16, codes // 16], axis=-2).reshape(*codes.shape[:-2], -1, codes.shape[-1])
        return jnp.float32(matrices.NF4_LEVELS)[codes] * jnp.repeat(scale, group, axis=-2)

    return Step(yax.nf4(group), "arrays", decode, lambda matrix: matrices.best_nf4(matrix, group))


def prune(amount):
    return Step(
        yax.prune(amount),
        "in place",
        lambda stored: jnp.where(stored == 0, 0, stored),
        lambda matrix: matrices.pruned(matrix, amount),
    )


def factorize(rank):
    return Step(
        yax.factorize(rank),
        "arrays",
        lambda stored: stored["u"] @ stored["v"],
        lambda matrix: matrices.truncated(matrix, rank),
    )


def fake_quantize(bits):
    def straight_through(stacked):
        fixed = jax.lax.stop_gradient(stacked)
        step = jnp.abs(fixed).max(-2, keepdims=True) / (2 ** (bits - 1) - 1)
        return jnp.round(fixed / jnp.where(step == 0, 1, step)) * step + (stacked - fixed)

    return Step(yax.fake_quantize(bits), "rounding", straight_through, lambda matrix: rounded(matrix, bits))


def store_with_gain(kernel, key):
    gain = 1 + jnp.abs(kernel).mean(0)
    return {"direction": kernel / gain, "gain": gain}


def restore_with_gain(stored):
    return stored["direction"] * stored["gain"][..., None, :]


def product_with_gain(x, stored):
    return (x @ stored["direction"]) * stored["gain"]


def with_gain(product=None):
    return Step(yax.reparametrize(store_with_gain, restore_with_gain, product=product), "arrays", restore_with_gain)


def store_stretched(kernel, key):
    return jnp.arcsinh(3 * kernel)


def restore_stretched(stored):
    return (jnp.exp(stored) - jnp.exp(-stored)) / 6


def update(stacked, adapter):
    return ALPHA / RANK * adapter["a"] @ adapter["b"].reshape(*stacked.shape[:-2], RANK, -1)


def with_lora(stacked, adapter):
    return stacked + update(stacked, adapter)


def with_dora(stacked, adapter):
    magnitude = adapter["magnitude"].reshape(*stacked.shape[:-2], -1)
    return matrices.decomposed(stacked, update(stacked, adapter), magnitude)


LORA = Step(yax.lora(RANK, ALPHA), "adapter", with_lora)
DORA = Step(yax.dora(RANK, ALPHA), "adapter", with_dora)
STRETCHED = Step(yax.reparametrize(store_stretched, restore_stretched), "in place", restore_stretched)

# The steps of each form, in the order of their edits.
FORMS = {
    "int8": (quantize(8),),
    "int4": (quantize(4, group=2),),
    "prune": (prune(0.25),),
    "factorize": (factorize(2),),
    "reparametrize": (with_gain(),),
    "own_product": (with_gain(product_with_gain),),
    "in_place": (STRETCHED,),
    "fake_quantize": (fake_quantize(4),),
    "lora": (LORA,),
    "dora": (DORA,),
    "int4+lora": (quantize(4, group=2), LORA),
    "lora+int4": (LORA, quantize(4, group=2)),
    "prune+int4": (prune(0.25), quantize(4)),
    "factorize+int8": (factorize(2), quantize(8)),
    "fake_quantize+lora": (fake_quantize(4), LORA),
    "int8+dora": (quantize(8), DORA),
    "nf4+lora": (nf4(2), LORA),
}


def at_stage(steps, *stages):
    return [step for step in steps if step.stage in stages]


def restored(steps, stored):
    """A later recipe stores what an earlier one has left: the kernel, or each of the matrices in its dict."""
    if not steps:
        return stored
    first, *later = steps
    if first.stage == "in place":
        return first.decode(restored(later, stored))
    return first.decode({name: restored(later, part) for name, part in stored.items()})


def decoded(steps, axes, stored, adapter):
    """The kernel that the unedited model needs, from the array or dict in its place and the arrays of its adapter."""
    stacked = stored if isinstance(stored, dict) else axes.to_matrices(stored)
    stacked = restored(at_stage(steps, "arrays", "in place"), stacked)
    for step in at_stage(steps, "rounding"):
        stacked = step.decode(stacked)
    for step in at_stage(steps, "adapter"):
        stacked = step.decode(stacked, adapter | {"a": axes.to_factor(adapter["a"])})
    return axes.to_kernel(stacked)


def approximated(steps, axes, kernel):
    """What `decoded` must give straight after `migrate`."""
    stacked = axes.to_matrices(np.asarray(kernel))
    for step in at_stage(steps, "arrays", "in place") + at_stage(steps, "rounding"):
        stacked = np.asarray(matrices.each(step.effect, stacked))
    return axes.to_kernel(stacked)


def subtree(params, path):
    """From arrays by their paths, the array at `path`, or else nested dicts of those below it."""
    if path in params:
        return params[path]
    names = {other.removeprefix(f"{path}/").split("/")[0] for other in params if other.startswith(f"{path}/")}
    return {name: subtree(params, f"{path}/{name}") for name in sorted(names)}


def trained(params, seed=0):
    """Other values for the floats. Zeros stay, as they do after `prune`, but an adapter's `b` is no longer zero."""
    rng = np.random.default_rng(seed)

    def moved(path, array):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        noise = rng.normal(size=array.shape).astype(array.dtype)
        return jnp.asarray(0.2 * noise if path.endswith("lora/b") else np.asarray(array) * (1 + 0.1 * noise))

    return {path: moved(path, params[path]) for path in sorted(params)}
