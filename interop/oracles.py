"""What the results should be, worked out with JAX, Flax and NumPy alone."""

import collections
import fnmatch
import math

import flax.linen as nn
import jax
import jax.extend
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def flat(tree):
    return flatten_dict(tree, sep="/")


def nested(leaves):
    return unflatten_dict(leaves, sep="/")


def random_params(shapes):
    """No weight is zero or one, and activations stay of order one."""
    rng = np.random.default_rng(0)

    def fill(path, shape):
        if len(shape) > 1 and not path.endswith("bias"):
            return rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape)
        return rng.normal(0 if path.endswith("bias") else 1, 0.1, shape)

    return nested({path: fill(path, leaf.shape).astype(np.float32) for path, leaf in flat(shapes).items()})


def size(params, under=""):
    return sum(leaf.size for path, leaf in flat(params).items() if path.startswith(under))


def compiled(fn, params, inputs, gradients):
    """Compiles (params, inputs) -> (result, the gradient of a random projection of it, or None)."""

    def projected(params, inputs):
        result = fn(params, inputs)
        return (result * np.random.default_rng(0).normal(size=result.shape).astype(np.float32)).sum(), result

    def both(params, inputs):
        return jax.grad(projected, has_aux=True)(params, inputs)[::-1] if gradients else (fn(params, inputs), None)

    return jax.jit(both).lower(params, inputs).compile()


def assert_same(actual, expected):
    """Structure, dtypes and integers exactly; floats up to float32's rounding, at the scale of each array."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    # Some gradients, such as that of a key's bias, are zero but for the rounding of larger ones.
    floor = 1e-6 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual)):
        where = jax.tree_util.keystr(path)
        assert np.isfinite(want).all(), where
        tolerance = 1e-4 * np.abs(want).max() + floor if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=where, strict=True)


def distance(actual, expected):
    return np.linalg.norm(np.float32(actual) - np.float32(expected)) / np.linalg.norm(np.float32(expected))


def equations(fn, *args):
    """All equations of the plain jaxpr, also the nested ones."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def products(fn, *args):
    """How many products there are of each primitive and operands, as in `dot_general float32[2,3] float32[3]`."""
    return collections.Counter(
        " ".join([equation.primitive.name, *(operand.aval.str_short() for operand in equation.invars[:2])])
        for equation in equations(fn, *args)
        if equation.primitive.name in PRODUCTS
    )


def module_calls(fn, *args):
    """The class and path of each `__call__`, in the order in which Flax runs them."""
    calls = []

    def note(method, args, kwargs, context):
        if context.method_name == "__call__":
            calls.append((type(context.module).__name__, "/".join(context.module.path)))
        return method(*args, **kwargs)

    jax.clear_caches()  # or an `nn.jit` in the model would not run its modules again
    with nn.intercept_methods(note):
        jax.eval_shape(fn, *args)
    return calls


def intermediates(model, params):
    """What each block returns, by path."""

    def is_block(module, method):
        return type(module).__name__ in model.blocks and method == "__call__"

    _, state = jax.jit(lambda *args: model.apply(*args, capture_intermediates=is_block))(params, model.inputs)
    return {path.removesuffix("/__call__"): value for path, (value,) in flat(state["intermediates"]).items()}


class Layout:
    """A kernel as `(experts, inputs, outputs)`."""

    def __init__(self, shape, inputs, has_experts):
        experts, inputs = (0,) * has_experts, inputs or tuple(range(len(shape) - 1))
        groups = experts, inputs, tuple(axis for axis in range(len(shape)) if axis not in (*experts, *inputs))
        self.order, self.sizes = sum(groups, ()), [tuple(shape[axis] for axis in axes) for axes in groups]

    def matrices(self, kernel):
        return np.transpose(kernel, self.order).reshape([math.prod(each) for each in self.sizes])

    def kernel(self, matrices):
        return matrices.reshape(sum(self.sizes, ())).transpose(np.argsort(self.order).tolist())


def layouts(kernels, params):
    return {
        path: Layout(kernel.shape, axes, pattern in kernels.experts)
        for path, kernel in flat(params).items()
        for pattern, axes in kernels.axes.items()
        if fnmatch.fnmatch(path, pattern)
    }


def changed(kernels, params, fn):
    """With `fn` of each `(inputs, outputs)` matrix."""
    leaves = flat(params)
    for path, layout in layouts(kernels, params).items():
        leaves[path] = layout.kernel(np.float32([fn(matrix) for matrix in layout.matrices(leaves[path])]))
    return nested(leaves)


def rounded(matrix):
    step = np.abs(matrix).max(0) / np.float32(7)
    return np.rint(matrix / step) * step


def truncated(matrix):
    u, values, v = np.linalg.svd(np.float64(matrix))
    return (u[:, :2] * values[:2]) @ v[:2]


def with_gap(matrix):
    """A random matrix's second and third singular values may nearly tie, and then rounding decides its truncation."""
    return (matrix + truncated(matrix)) / 2


def halved(matrix):
    return np.where(np.abs(matrix) > np.median(np.abs(matrix)), matrix, 0)


class Adapters:
    """The factors of LoRA or DoRA, matched to the kernels that should have them."""

    def __init__(self, kernels, params, adapters, scale):
        self.params, self.scale, self.layouts = params, scale, layouts(kernels, params)
        self.places = {}
        for path, layout in self.layouts.items():
            # Modules that share a scope have their adapters under one path, and differ in their inputs.
            found = [
                name.removesuffix("/a")
                for name, a in flat(adapters).items()
                if name.endswith("/a")
                and path.startswith(name.partition("/lora")[0] + "/")
                and a.shape[:-1] == layout.sizes[0] + layout.sizes[1]
            ]
            assert len(found) == 1, f"{path} should have one adapter"
            self.places[path] = found[0]
        assert sorted(self.places.values()) == sorted({name.rpartition("/")[0] for name in flat(adapters)})

    def merged(self, adapters):
        params, adapters = flat(self.params), flat(adapters)
        for path, layout in self.layouts.items():
            matrices = layout.matrices(params[path])
            a, b, magnitude = (adapters.get(f"{self.places[path]}/{name}") for name in ("a", "b", "magnitude"))
            experts, inputs, outputs = matrices.shape
            matrices = matrices + self.scale * a.reshape(experts, inputs, -1) @ b.reshape(experts, -1, outputs)
            if magnitude is not None:
                matrices *= magnitude.reshape(experts, 1, outputs) / (matrices**2).sum(1, keepdims=True) ** 0.5
            params[path] = layout.kernel(matrices)
        return nested(params)
