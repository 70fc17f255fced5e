"""What we know about JAX's primitives, by their names.

Many passes follow an array through the primitives that leave something about it unchanged. They all take their
classes from here, so a new primitive is added once. A pass that needs a different class writes the difference where it
uses it, with the reason. A primitive that is in no class is unknown, and every pass must be safe with that.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These classes move data. Each of `SAME_LAYOUT`, `VIEWS` and `MOVES` contains the one before it.

# The result has the value, the type and the gradient of the operand.
IDENTITIES = _names("copy name sharding_constraint stage")
# Every element keeps its index, but it may be rounded, go to another device or lose its gradient.
SAME_LAYOUT = IDENTITIES | _names("convert_element_type device_put pvary reshard stop_gradient yax_guard")
# These reorder, merge, split, add or drop axes. They lose no element, and their params alone say where each one goes.
LAYOUT = _names("broadcast_in_dim reshape squeeze transpose")
# A view of a weight still counts as that weight. `dynamic_slice` is how a loop takes one layer from a stack.
VIEWS = SAME_LAYOUT | _names("dynamic_slice reshape rev squeeze transpose")
# These build their result from elements of their operands, with no arithmetic.
MOVES = VIEWS | LAYOUT | _names("concatenate gather pad slice split stack unstack")
# These read their first operand at indices that are known only at run time.
LOOKUPS = _names("dynamic_slice gather")

# These classes compute.

# A layer multiplies by its kernel with one of these. In a plain product no third operand assigns rows to experts.
PLAIN_PRODUCTS = _names("conv_general_dilated dot_general")
PRODUCTS = PLAIN_PRODUCTS | {"ragged_dot_general"}
# This arithmetic treats each element alone, and costs one FLOP for each. Edits under `vmap` rely on the former.
ELEMENTWISE = _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count
    pow random_gamma_grad reduce_precision regularized_incomplete_beta rem round rsqrt shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""")
# These remove the axes in their param `axes`.
AXIS_REDUCTIONS = _names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
# These accumulate along their param `axis`.
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
# These combine the elements along an axis of an array or of a mesh.
REDUCTIONS = _names("""
    pmax pmax_scatter pmin pmin_scatter psum psum_invariant pxor reduce reduce_scatter unreduced_pmax
    unreduced_pmin unreduced_psum unreduced_reduce_scatter
""").union(AXIS_REDUCTIONS, CUMULATIVE)

# Each element of the result comes from the elements at the same index in the operands, which may be broadcast.
# `device_put` is left out, since one equation of it may move several unrelated arrays.
SAME_AXES = ELEMENTWISE | (SAME_LAYOUT - {"device_put"}) | _names("imag real select_n")
# These move, choose, order or generate data. They do no floating-point arithmetic, so they cost no FLOPs.
FREE = MOVES | _names("""
    after_all all_gather all_gather_invariant all_gather_reduced all_to_all approx_top_k axis_index
    bitcast_convert_type broadcast_to check complex create_linear create_token dce_sink debug_callback
    debug_print dynamic_update_slice empty empty2 empty_ref free_ref freeze from_edtype get imag
    inspect_sharding iota iota_2x32_shape layout_constraint lu_pivots_to_permutation new_ref
    optimization_barrier pbroadcast philox2x32 philox4x32 pin platform_index ppermute precv preduced psend
    ragged_all_to_all random_bits random_clone random_fold_in random_gamma random_poisson random_seed
    random_split random_unwrap random_wrap real reduced_vary_cast reduced_vary_cast_p relayout
    rng_bit_generator rng_uniform scatter select_n shape_assertion sort swap threefry2x32 threefry4x32 tie
    tile to_edtype top_k unpin vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint
    yax_announce yax_iteration zeros_like
""")

# These run their bodies in a loop, or choose one of them.
CONTROL_FLOW = _names("cond scan while")
