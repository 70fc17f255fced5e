"""Seeded random uses of a weight: views, control flow, rules and consumers, composed around one kernel.

Each is checked as a cell of the matrix is, with a random form and mode. `support.random_edits` runs them by the
thousand. A part is a function of `x`, with three rows of four, and of a square kernel.
"""

import dataclasses
import random

import jax
import jax.numpy as jnp
from jax import lax

from support import weight_matrix, weight_uses
from support.kits import framework_of
from support.weight_forms import FORMS
from support.weight_uses import Use, tokens

# Each gives a matrix like the kernel, with its inputs still first. So no lookup disputes the kernel's layout.
VIEWS = {
    "scaled": lambda x, w: 0.7 * w,
    "shifted": lambda x, w: w + 0.1 * jnp.outer(x[0], x[1]),
    "tanh": lambda x, w: jnp.tanh(w),
    "normed": lambda x, w: w * lax.rsqrt((w * w).sum(0) + 0.5),
    "masked": lambda x, w: jnp.where(x[0] > -0.3, w, 0),
    "triangle": lambda x, w: jnp.tril(w),
    "transposed twice": lambda x, w: (w.T * jnp.arange(1, 5) / 3).T,
    "reshaped twice": lambda x, w: w.reshape(2, 8).reshape(4, 4),
    "broadcast": lambda x, w: jnp.broadcast_to(w, (2, 4, 4))[1],
    "reversed": lambda x, w: w[::-1],
    "halves swapped": lambda x, w: jnp.concatenate(jnp.split(w, 2, axis=1)[::-1], axis=1),
    "padded": lambda x, w: jnp.pad(w[1:], ((0, 1), (0, 0)), constant_values=0.2),
    "stopped": lambda x, w: lax.stop_gradient(w),
    "vjp rule": lambda x, w: weight_uses.with_tenth_of_gradient(w),
    "jvp rule": lambda x, w: weight_uses.squashed(w),
    "out of jit": lambda x, w: jax.jit(lambda w: w)(w),
    "out of remat": lambda x, w: jax.checkpoint(lambda w: w)(w),
    "out of cond": lambda x, w: lax.cond(x[0, 0] > 0.1, lambda: w, lambda: -w),
    "out of scan": lambda x, w: lax.scan(lambda w, _: (0.9 * w, None), w, length=2)[0],
    "rows out of scan": lambda x, w: lax.scan(lambda _, row: (None, row), None, w)[1],
}

# Each gives an array like `x`.
CONSUMERS = {
    "product": lambda x, w: x @ w,
    "transposed product": lambda x, w: x @ w.T,
    "product from the left": lambda x, w: (w.T @ x.T).T,
    "einsum": lambda x, w: weight_uses.by_heads(x, w.reshape(4, 2, 2)),
    "convolution": lambda x, w: weight_uses.convolved(x, w[None]),
    "lookup": lambda x, w: x * w[tokens(x)],
    "one-hot": weight_uses.one_hot,
    "part": weight_uses.slice_of_the_inputs,
    "square": lambda x, w: x @ (w @ w),
    "elementwise": lambda x, w: x * w[:3],
    "penalty": lambda x, w: x * (w**2).mean(),
    "product with vjp": weight_uses.product_with_vjp,
    "product with jvp": weight_uses.product_with_jvp,
    "feedback": weight_uses.read_in_the_backward_pass,
}


def in_branch(part):
    return lambda x, w: lax.cond(x[0, 1] > -0.5, part, lambda x, w: 0.5 * x, x, w)


def closed_over_by_jit(part):
    return lambda x, w: jax.jit(lambda x: part(x, w))(x)


def constant_of_scan(part):
    return lambda x, w: lax.scan(lambda h, _: (x + jnp.tanh(part(h, w)), None), x, length=2)[0]


def carried(part, change):
    def step(_, carry):
        x, w = carry
        return x + jnp.tanh(part(x, w)), change(w)

    return lambda x, w: lax.fori_loop(0, 2, step, (x, w))[0]


def scanned_copies(part):
    return lambda x, w: lax.map(lambda each: part(x, each), jnp.stack([w, 0.5 * w])).mean(0)


def mapped_inputs(part):
    return lambda x, w: jax.vmap(part, (0, None))(jnp.stack([x, 0.5 - x]), w).mean(0)


def mapped_copies(part):
    return lambda x, w: jax.vmap(part, (None, 0))(x, jnp.stack([w, 0.5 * w])).mean(0)


def gradient_of_input(part):
    return jax.grad(lambda x, w: 0.5 * jnp.sin(part(x, w)).sum())


def step_on_kernel(part):
    return lambda x, w: x @ (w - 0.1 * jax.grad(lambda w: jnp.sin(part(x, w)).sum())(w))


def with_rule(part):
    """The backward pass runs the part again, and halves the kernel's gradient."""

    def backward(saved, g):
        x_grad, w_grad = jax.vjp(part, *saved)[1](g)
        return x_grad, 0.5 * w_grad

    ruled = jax.custom_vjp(lambda x, w: part(x, w))
    ruled.defvjp(lambda x, w: (part(x, w), (x, w)), backward)
    return ruled


# Each makes a part of a part.
TRANSFORMS = {
    "jit": jax.jit,
    "closure of jit": closed_over_by_jit,
    "remat": jax.checkpoint,
    "cond": in_branch,
    "constant of scan": constant_of_scan,
    "steady carry": lambda part: carried(part, lambda w: w),
    "changing carry": lambda part: carried(part, lambda w: 0.5 * w + 0.1),
    "scan over copies": scanned_copies,
    "vmap over inputs": mapped_inputs,
    "vmap over copies": mapped_copies,
    "gradient of input": gradient_of_input,
    "step on kernel": step_on_kernel,
    "custom_vjp": with_rule,
}


def drawn(rng, depth):
    """A part with that many levels above its consumers, and its description."""
    if depth == 0:
        name = rng.choice(list(CONSUMERS))
        return CONSUMERS[name], name
    part, text = drawn(rng, depth - 1)
    kind = rng.choice(["view", "view", "transform", "transform", "sequence"])
    if kind == "view":
        name = rng.choice(list(VIEWS))
        return lambda x, w: part(x, VIEWS[name](x, w)), f"{name} > {text}"
    if kind == "transform":
        name = rng.choice(list(TRANSFORMS))
        return TRANSFORMS[name](part), f"{name}({text})"
    second, second_text = drawn(rng, rng.randrange(depth))
    return lambda x, w: second(x + jnp.tanh(part(x, w)), w), f"[{text}, then {second_text}]"


def cell_of(seed):
    """The plain product comes first, and so gives the kernel its layout."""
    rng = random.Random(f"use {seed}")
    part, text = drawn(rng, rng.randint(1, 4))

    def in_layer(x, w):
        return jnp.tanh(x @ w) + part(x, w)

    def in_parent(x, call, read):
        return jnp.tanh(call(x)) + part(x, read())

    if rng.random() < 0.25:
        use = Use(f"in the parent: {text}", in_parent=in_parent, tolerance=3e-4)
    else:
        lift = rng.choice(["", "", "", "scan", "vmap", "remat"])
        use = Use(f"in the layer, under {lift or 'no lift'}: {text}", in_layer=in_layer, lift=lift, tolerance=3e-4)
    mode = rng.choice(["traced", *weight_matrix.MODES])
    return weight_matrix.Cell(use, rng.choice(list(FORMS)), framework_of(seed), mode)


def _check_in_its_layout(cell):
    """A product with a kernel that data has gone into decides the layout, so the kernel may be read as transposed.

    The whole cell must then hold for that layout.
    """
    try:
        weight_matrix.check(cell)
    except AssertionError:
        if not any(name in cell.use.name for name in ("shifted", "masked", "step on kernel")):
            raise
        layout = weight_uses.Layout(weight_uses.TRANSPOSED.axes, cell.use.layout.plain)
        weight_matrix.check(cell._replace(use=dataclasses.replace(cell.use, layout=layout)))


def check(seed):
    cell = cell_of(seed)
    try:
        _check_in_its_layout(cell)
    except Exception as error:
        error.add_note(f"use {seed}: {cell.form}, {cell.framework}, {cell.mode}, {cell.use}")
        raise
