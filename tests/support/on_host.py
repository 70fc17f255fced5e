"""As `uncompiled`, with NumPy for the common primitives. For tests of many shapes, which XLA compiles one by one."""

import string

import jax
import jax.numpy as jnp
import numpy as np

from support import uncompiled

DTYPES = {"float32", "int32", "bool"}
ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sin", "cos", "sqrt", "square")},
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or},
    **{
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    },
    **dict.fromkeys(("stop_gradient", "convert_element_type", "copy"), lambda x: x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(np.int32(which), cases),
}


def on_host(fn, *args):
    """As `jax.jit(fn)(*args)`."""
    with np.errstate(all="ignore"):
        return jax.tree.map(jnp.asarray, uncompiled.uncompiled(fn, *args, bind=bound))


def bound(eqn, args):
    if {str(atom.aval.dtype) for atom in (*eqn.invars, *eqn.outvars)} <= DTYPES and len(eqn.outvars) == 1:
        out, arrays = eqn.outvars[0].aval, [np.asarray(x, atom.aval.dtype) for x, atom in zip(args, eqn.invars)]
        if (result := computed(eqn.primitive.name, arrays, eqn.params, out)) is not None:
            return [np.broadcast_to(result, out.shape).astype(out.dtype)]
    return args if eqn.primitive.name == "optimization_barrier" else uncompiled.bound(eqn, args)


def computed(name, arrays, params, out):
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](*arrays)
    match name, arrays:
        case "div", [x, y] if out.dtype == np.float32:
            return x / y
        case "integer_pow", [x]:
            return x ** params["y"]
        case "reshape" | "squeeze", [x] if name == "squeeze" or params["dimensions"] is None:
            return x.reshape(out.shape)
        case "transpose", [x]:
            return x.transpose(params["permutation"])
        case "broadcast_in_dim", [x] if list(kept := params["broadcast_dimensions"]) == sorted(kept):
            return np.expand_dims(x, [at for at in range(out.ndim) if at not in kept])
        case "iota", []:
            return np.indices(out.shape)[params["dimension"]]
        case "slice", [x] if not params["strides"]:
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"]))]
        case "concatenate", _:
            return np.concatenate(arrays, params["dimension"])
        case "reduce_sum" | "reduce_max", [x]:
            return getattr(np, name.removeprefix("reduce_"))(x, tuple(params["axes"]))
        case "dot_general", [x, y]:
            return product(x, y, *params["dimension_numbers"])
    return None


def product(x, y, summed, shared):
    left, right = list(string.ascii_lowercase[: x.ndim]), list(string.ascii_uppercase[: y.ndim])
    for ours, theirs in (*zip(*summed), *zip(*shared)):
        right[theirs] = left[ours]
    kept = [*(left[at] for at in shared[0]), *(each for each in left + right if (left + right).count(each) == 1)]
    return np.einsum("{},{}->{}".format(*map("".join, (left, right, kept))), x, y)
