"""Ways in which a model may use a weight, written once for all frameworks.

The model is a `Net` whose one child, a `Layer`, holds the kernel. A `Use` gives the code of the layer, of its parent,
or of a loss around both. `x` has three rows of four features.

A recipe reads a kernel's layout from a product or a lookup. So a use that has none, or has several that disagree,
begins with a plain product.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.weight_forms import Axes

DEPTH = 2  # of a stack of layers


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: Axes
    plain: Callable  # the usual product or lookup with such a kernel, as a function of `x` and the kernel


def tokens(x):
    return (x[:, 0] > 0) + 2 * (x[:, 1] > 0)


def convolved(x, w, spec="WIO", **options):
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", dimension_numbers=("NWC", spec, "NWC"), **options)[0]


def by_heads(x, w):
    return jnp.einsum("bi,ihs->bhs", x, w).reshape(x.shape)


def from_heads(x, w):
    return jnp.einsum("bhs,hso->bo", x.reshape(-1, 2, 2), w)


def by_experts(x, w):
    return jnp.einsum("ebi,eio->ebo", jnp.stack([x, jnp.sin(x)]), w).sum(0)


MATRIX = Layout(Axes((4, 4), (0,), (1,)), lambda x, w: x @ w)
WIDE = Layout(Axes((4, 8), (0,), (1,)), lambda x, w: x @ w)
TRANSPOSED = Layout(Axes((4, 4), (1,), (0,)), lambda x, w: x @ w.T)
TABLE = Layout(Axes((4, 4), (0,), (1,)), lambda x, w: x * w[tokens(x)])
TO_HEADS = Layout(Axes((4, 2, 2), (0,), (1, 2)), by_heads)
FROM_HEADS = Layout(Axes((2, 2, 4), (0, 1), (2,)), from_heads)
FILTER = Layout(Axes((2, 4, 4), (0, 1), (2,)), convolved)
# In a stored matrix the input channels of one tap are neighbours, wherever the filter has them.
FILTER_OUT_FIRST = Layout(Axes((4, 4, 2), (2, 1), (0,)), functools.partial(convolved, spec="OIW"))
GROUPED_FILTER = Layout(Axes((2, 2, 4), (0, 1), (2,)), functools.partial(convolved, feature_group_count=2))
EXPERTS = Layout(Axes((2, 4, 4), (1,), (2,), (0,)), by_experts)


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    name: str
    layout: Layout = MATRIX
    in_layer: Callable | None = None  # of `x` and the kernel; by default the layout's plain product
    in_parent: Callable | None = None  # of `x`, a function that calls the layer, and one that reads its kernel
    in_loss: Callable | None = None  # of the model's output, the kernel, and a list of all params
    lift: str = ""  # the framework's own "scan", "vmap" or "remat" around the layer
    tolerance: float = 1e-4
    is_forward_only: bool = False  # JAX has no reverse mode for it

    def __repr__(self):
        return self.name

    @property
    def is_stacked(self):
        return self.lift in ("scan", "vmap")

    @property
    def axes(self):
        return self.layout.axes.stacked(DEPTH) if self.is_stacked else self.layout.axes

    def layer(self, x, kernel, is_used):
        """The layer's code. Unless `is_used`, the whole model is the plain product."""
        return self.in_layer(x, kernel) if is_used and self.in_layer else self.layout.plain(x, kernel)

    def parent(self, x, call, read, is_used):
        return self.in_parent(x, call, read) if is_used and self.in_parent else call(x)


USES = {}


def use(place="in_layer", **fields):
    """Lists the function as a use, under its name."""

    def register(fn):
        USES[fn.__name__] = Use(fn.__name__, **{place: fn}, **fields)
        return fn

    return register


# Plain products, in each layout and under each of the framework's own transforms.

for plain in [
    Use("plain_product"),
    Use("transposed", TRANSPOSED),
    Use("lookup", TABLE),
    Use("einsum_to_heads", TO_HEADS),
    Use("einsum_from_heads", FROM_HEADS),
    Use("convolution", FILTER),
    Use("convolution_with_outputs_first", FILTER_OUT_FIRST),
    Use("grouped_convolution", GROUPED_FILTER),
    Use("all_experts", EXPERTS),
    Use("lifted_scan", lift="scan"),
    Use("lifted_vmap", lift="vmap"),
]:
    USES[plain.name] = plain


# Loops, branches and other transforms.


@use()
def constant_of_a_scan(x, w):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0]


@use()
def carry_that_changes(x, w):
    """Fast weights: only the first step has the kernel itself."""
    return lax.scan(lambda fast, row: (0.5 * fast + 0.1 * jnp.outer(row, row), row @ fast), w, x)[1]


@use()
def carry_that_stays(x, w):
    return lax.fori_loop(0, 2, lambda _, carry: (jnp.tanh(carry[0] @ carry[1]), carry[1]), (x, w))[0]


@use()
def carries_that_swap(x, w):
    def step(carry, row):
        first, second = carry
        return (second, first), row @ first

    return lax.scan(step, (w, jnp.eye(4)), x)[1]


@use()
def rows_that_are_scanned(x, w):
    return lax.scan(lambda h, row: (jnp.tanh(h + row), None), x @ w, w)[0]


@use(is_forward_only=True)
def while_loop(x, w):
    def step(carry):
        count, h = carry
        return count + 1, jnp.tanh(h @ w)

    return lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]


@use()
def bound_of_a_while_loop(x, w):
    """The kernel decides how often the loop runs."""
    limit = lax.stop_gradient(w)
    count = lax.while_loop(lambda count: count < 20 * (limit**2).sum(), lambda count: count + 1, 0.0)
    return x @ w * count / 100


@use()
def both_branches(x, w):
    def branched(is_first):
        return lax.cond(is_first, lambda w: x @ w, lambda w: jnp.sin(x @ (w * w)), w)

    return branched(x.sum() > 0) + 2 * branched(x.sum() <= 0)


@use()
def result_of_a_branch(x, w):
    def chosen(is_first):
        return lax.cond(is_first, lambda: w, lambda: 2 * w + 1)

    return x @ w + jnp.sin(x @ chosen(x.sum() > 0)) * (x @ chosen(x.sum() <= 0))


@use()
def under_remat(x, w):
    return jax.checkpoint(lambda x, w: jnp.sin(x @ w) * w[0])(x, w)


@use()
def through_jit(x, w):
    y, same = jax.jit(lambda x, w: (x @ w, w))(x, w)
    return jax.jit(lambda y: jnp.tanh(y) @ same)(y)


@use()
def vmap_over_examples(x, w):
    return jax.vmap(lambda row: jnp.tanh(row @ w))(x)


@use()
def vmap_over_columns(x, w):
    return x @ w + jax.vmap(lambda column: jnp.sin(x @ column), in_axes=1, out_axes=1)(w)


# Rules for derivatives, and derivatives inside the model. No rule is the true derivative, so losing one shows.


@jax.custom_vjp
def with_tenth_of_gradient(w):
    return w


with_tenth_of_gradient.defvjp(lambda w: (w, None), lambda _, g: (0.1 * g,))


@jax.custom_vjp
def product_with_vjp(x, w):
    return x @ w


product_with_vjp.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ jnp.tanh(saved[1]).T, 2 * saved[0].T @ g),
)


@jax.custom_jvp
def product_with_jvp(x, w):
    return x @ w


@product_with_jvp.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return x @ w, 0.5 * dx @ w + 3 * x @ dw


@jax.custom_jvp
def squashed(w):
    return jnp.tanh(w)


squashed.defjvps(lambda dw, result, w: dw)


@jax.custom_vjp
def with_feedback(y, w):
    return y


with_feedback.defvjp(lambda y, w: (y, w), lambda w, g: (g @ w, jnp.zeros_like(w)))


@use()
def scaled_gradient(x, w):
    return x @ with_tenth_of_gradient(w)


@use()
def product_in_custom_vjp(x, w):
    return product_with_vjp(x, w)


@use()
def product_in_custom_jvp(x, w):
    return product_with_jvp(x, w)


@use()
def straight_through_rule(x, w):
    return x @ squashed(w)


@use()
def read_in_the_backward_pass(x, w):
    return with_feedback(x @ w, w)


@use()
def inner_gradient_of_input(x, w):
    return jax.grad(lambda x: jnp.sin(x @ w).sum())(x)


@use()
def inner_step_on_the_kernel(x, w):
    return x @ (w - 0.1 * jax.grad(lambda w: jnp.sin(x @ w).sum())(w))


@use()
def inner_hessian(x, w):
    return x @ jax.hessian(lambda row: jnp.sin(row @ w).sum())(x[0])


@use()
def kernel_as_a_tangent(x, w):
    y, dy = jax.jvp(lambda w: jnp.sin(x @ w), (w,), (w,))
    return y + dy


@use()
def stopped_in_one_use(x, w):
    return jnp.tanh(x @ w) @ lax.stop_gradient(w)


@use()
def stopped_in_the_first_use(x, w):
    return jnp.tanh(x @ lax.stop_gradient(w)) @ w


# Work on the kernel before its product.


@use()
def scaled_and_shifted(x, w):
    return x @ (0.5 * w + 0.25)


@use()
def weight_norm(x, w):
    return x @ (w * lax.rsqrt((w * w).sum(0) + 0.01))


@use()
def spectral_norm(x, w):
    y, right = x @ w, jnp.ones(4) @ w
    left = lax.stop_gradient(w @ right)
    return y / (1 + jnp.abs(left @ w @ lax.stop_gradient(right)))


@use(layout=FILTER)
def standardised_filter(x, w):
    return convolved(x, (w - w.mean((0, 1))) * lax.rsqrt(w.var((0, 1)) + 0.01))


@use()
def softmax_of_the_kernel(x, w):
    return x @ jax.nn.softmax(w, axis=0)


@use()
def masked_by_a_constant(x, w):
    return x @ (w * np.tri(4, dtype=np.float32))


@use()
def masked_by_data(x, w):
    return x @ jnp.where(x[0, :, None] > x[1], w, 0)


@use()
def modulated_for_each_example(x, w):
    return x @ w + jnp.einsum("bi,bio->bo", x, w * jnp.cos(x)[:, :, None])


@use()
def updated_in_places(x, w):
    return x @ w + jnp.sin(x @ w.at[1].set(x[0]))


@use(tolerance=1e-2)
def cast_to_half(x, w):
    return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)


@use()
def cast_to_integers(x, w):
    return x @ w + x @ (3.3 * w).astype(jnp.int32).astype(jnp.float32)


# Parts of the kernel.


@use(layout=WIDE)
def split_into_gates(x, w):
    value, gate = jnp.split(w, 2, axis=1)
    return (x @ value) * jnp.tanh(x @ gate)


@use()
def slice_of_the_inputs(x, w):
    return x[:, :3] @ w[1:]


@use(layout=WIDE)
def slice_by_data(x, w):
    return x @ lax.dynamic_slice_in_dim(w, 1 + tokens(x)[0], 4, axis=1)


@use()
def joined_and_reversed(x, w):
    return x @ w + (x @ jnp.concatenate([w[::-1], jnp.eye(4)], axis=1))[:, 2:6]


@use()
def reshaped_across_its_axes(x, w):
    return x @ w + (x[:, :2] @ w.reshape(2, 8))[:, 2:6]


@use(layout=TABLE)
def one_hot(x, w):
    return x * (jax.nn.one_hot(tokens(x), 4) @ w)


@use(layout=TABLE)
def lookup_out_of_range(x, w):
    return x * jnp.take(w, jnp.array([1, 9, -1]), axis=0, mode="fill", fill_value=0.5)


@use(layout=TRANSPOSED)
def lookup_of_columns(x, w):
    return x @ w.T + jnp.take(w, tokens(x), axis=1).T * jnp.diagonal(w)


@use(layout=EXPERTS)
def expert_for_each_example(x, w):
    return by_experts(x, w) + jnp.sin(jnp.einsum("bi,bio->bo", x, w[tokens(x) % 2]))


@use(layout=EXPERTS)
def experts_by_index(x, w):
    return jnp.tanh(x @ w[0]) @ w[1]


@use(layout=EXPERTS)
def ragged_experts(x, w):
    return lax.ragged_dot(x, w, jnp.array([1, 2]))


# Several uses of one kernel, and uses that are no product.


@use(layout=TABLE)
def tied_table(x, w):
    return jnp.tanh(x + w[tokens(x)]) @ w.T


@use()
def tied_to_its_transpose(x, w):
    return jnp.tanh(x @ w) @ w.T


@use()
def squared(x, w):
    return x @ w + x @ (w @ w)


@use()
def solved_and_inverted(x, w):
    regular = w + 4 * jnp.eye(4)
    return x @ w + jnp.linalg.solve(regular, x.T).T + x @ jnp.linalg.inv(regular)


@use()
def returned(x, w):
    return x @ w, w


@use()
def penalty_in_the_layer(x, w):
    return x @ w, (w**2).sum()


@use(lift="scan")
def normed_under_lifted_scan(x, w):
    return x @ w + weight_norm(x, w)


@use(lift="remat")
def scanned_under_lifted_remat(x, w):
    return constant_of_a_scan(x, w) + w[0]


# Uses outside the layer.


@use("in_parent")
def called_twice(x, call, read):
    return call(jnp.tanh(call(x)))


@use("in_parent")
def parent_reads_the_shape(x, call, read):
    kernel = read()
    return call(x.astype(kernel.dtype)) * kernel.shape[0] / kernel.ndim


@use("in_parent")
def parent_multiplies_too(x, call, read):
    return jnp.tanh(call(x)) @ read().T


@use("in_parent")
def parent_bypasses_the_layer(x, call, read):
    return x @ read()


@use("in_parent", layout=TABLE)
def parent_ties_the_table(x, call, read):
    return call(x) @ read().T


@use("in_parent")
def penalty_in_the_parent(x, call, read):
    return call(x), (read() ** 2).sum()


@use("in_parent", lift="scan")
def parent_reads_one_of_a_stack(x, call, read):
    return call(x) * read()[1, 0]


@use("in_loss")
def penalty_in_the_loss(y, kernel, params):
    return y.mean() + 0.3 * (kernel**2).sum()


@use("in_loss")
def penalty_on_all_params(y, kernel, params):
    return y.mean() + 0.3 * sum((param**2).sum() for param in params)
