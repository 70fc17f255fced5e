"""Parameters and FLOPs, counted from shapes alone. docs/attributes.md states the rules."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from yax_nb._tree.symbols import Symbol, Weight, shape_of

if TYPE_CHECKING:
    from yax_nb._tree.nodes import Expr


class Costs(NamedTuple):
    weights: tuple[Weight, ...]
    num_params: int
    param_bytes: int
    flops: int | None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count
    pow random_gamma_grad reduce_precision regularized_incomplete_beta rem round rsqrt shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""")
REDUCTIONS = _names("""
    argmax argmin cumlogsumexp cummax cummin cumprod cumsum pmax pmax_scatter pmin pmin_scatter psum
    psum_invariant pxor reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_scatter
    reduce_sum reduce_xor unreduced_pmax unreduced_pmin unreduced_psum unreduced_reduce_scatter
""")
# Moving, choosing, ordering and generating data: no floating-point arithmetic.
FREE = _names("""
    after_all all_gather all_gather_invariant all_gather_reduced all_to_all approx_top_k axis_index
    bitcast_convert_type broadcast_in_dim broadcast_to check complex concatenate convert_element_type copy
    create_token dce_sink debug_callback debug_print device_put dynamic_slice dynamic_update_slice empty
    empty2 empty_ref free_ref freeze from_edtype gather get imag inspect_sharding iota iota_2x32_shape
    layout_constraint name new_ref optimization_barrier pad pbroadcast philox2x32 philox4x32 platform_index
    ppermute precv preduced psend pvary ragged_all_to_all random_bits random_clone random_fold_in random_gamma
    random_poisson random_seed random_split random_unwrap random_wrap real reduced_vary_cast
    reduced_vary_cast_p relayout reshape reshard rev rng_bit_generator rng_uniform scatter select_n
    sharding_constraint slice sort split squeeze stack stage stop_gradient swap threefry2x32 threefry4x32 tile
    to_edtype top_k transpose unstack vary_unreduced_cast vary_unreduced_cast_p zeros_like
    yax_announce yax_guard yax_iteration
""")
CONTAINERS = _names("module_call function_call scan while cond remat shard_map")


def total(node: "Expr") -> Costs:
    held = node._held()
    if not node.children and not held:
        return Costs((), 0, 0, _flops(node))
    weights: dict[Hashable, Weight] = {}
    for weight in itertools.chain(held, *(child._costs.weights for child in node.children)):
        weights.setdefault(weight.identity, weight)
    params = [weight for weight in weights.values() if weight.is_counted]
    return Costs(tuple(weights.values()), sum(w.size for w in params), sum(map(_bytes, params)), _flops(node))


def _bytes(weight: Weight) -> int:
    return weight.size * weight.symbol.value.dtype.itemsize


def _flops(node: "Expr") -> int | None:
    if node.tag in CONTAINERS:
        by_branch: dict[int | None, int] = defaultdict(int)
        for child in node.children:
            if child._costs.flops is None:
                return None
            by_branch[child._setting.branch] += child._costs.flops
        return max(by_branch.values(), default=0)
    if node.tag in FREE:
        return 0
    rule, setting = _RULES.get(node.tag), node._setting
    if rule is None or setting.repeat is None:
        return None
    return rule(node) * setting.repeat * setting.shards


def _size(symbol: Symbol) -> int:
    return math.prod(shape_of(symbol.value))


def _dot(node: "Expr") -> int:
    (contracted, _), _ = node._params["dimension_numbers"]
    return 2 * _size(node.outputs[0]) * math.prod(node.arguments[0].value.shape[axis] for axis in contracted)


def _ragged_dot(node: "Expr") -> int:
    # Each row of the left operand meets one group of the right.
    numbers = node._params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    free = (size for axis, size in enumerate(node.arguments[1].value.shape) if axis not in shared)
    return 2 * _size(node.arguments[0]) * math.prod(free)


def _conv(node: "Expr") -> int:
    kernel = node.arguments[1].value.shape
    _, *window = node._params["dimension_numbers"].rhs_spec
    return 2 * _size(node.outputs[0]) * math.prod(kernel[axis] for axis in window)


def _fft(node: "Expr") -> int:
    """The customary 5 n log2(n) for each complex transform, and half of that for a real one."""
    points, source, result = math.prod(node._params["fft_lengths"]), node.arguments[0], node.outputs[0]
    factor = 5 if source.value.dtype == result.value.dtype else 2.5
    return round(factor * max(_size(source), _size(result)) * math.log2(points or 1))


def _windows(index: int | None) -> Callable[["Expr"], int]:
    """A reduction over each window. One window belongs to each element of the result, or of an operand."""

    def rule(node: "Expr") -> int:
        windows = node.outputs[0] if index is None else node.arguments[index]
        return _size(windows) * math.prod(node._params["window_dimensions"])

    return rule


_RULES: dict[str, Callable[["Expr"], int]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _conv,
    "fft": _fft,
    "select_and_scatter_add": _windows(0),
    "addupdate": lambda node: _size(node.arguments[1]),
    **dict.fromkeys(("fma", "fmuladd"), lambda node: 2 * _size(node.outputs[0])),
    **dict.fromkeys(ELEMENTWISE, lambda node: _size(node.outputs[0])),
    **dict.fromkeys(REDUCTIONS, lambda node: sum(map(_size, node.arguments[: len(node.outputs)]))),
    **dict.fromkeys(
        _names("reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add"),
        _windows(None),
    ),
    **dict.fromkeys(
        _names("scatter-add scatter-sub scatter-mul scatter-min scatter-max"),
        lambda node: _size(node.arguments[2]),
    ),
}
