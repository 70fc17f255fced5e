"""An identity primitive that leaves notes in a jaxpr, and that has no node in the tree.

Most notes say which values enter and leave a call. One kind offers a GPU another way to compute the value.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from yax_nb._jaxpr import compat

SCOPE_PREFIX = "yax:"
# Opened right after a named scope of a framework's own, which is thereby left out of `@scope`.
NOT_THE_USERS = f"{SCOPE_PREFIX}framework"

# Operands after the first are the call's variables. A marker of their own would be dead code,
# which JAX removes when it differentiates a jit, scan or remat.
marker_p = core.Primitive(compat.MARKER)
marker_p.def_impl(lambda x, *_, **__: x)
marker_p.def_abstract_eval(lambda x, *_, **__: x)
mlir.register_lowering(marker_p, lambda _, x, *__, **___: [x])


def mark(x: Any, role: str, index: Any, variables: Sequence[Any] = ()) -> Any:
    """Returns `x`, and leaves a note on it in the jaxpr.

    `role` is `in`, `out`, `tangent` or `empty`, and `index` counts the arrays of that role. With the role `call`,
    `index` describes a call of a function that has just returned. The param `mapped` collects, for each operand, the
    axes that `vmap` adds.
    """
    return marker_p.bind(x, *variables, role=role, index=index, mapped=((),) * (1 + len(variables)))


def or_on_gpu(x: Any, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Returns `x`. A program for a GPU computes `fn(*operands)` in its place, which must be the same value.

    The choice is made when JAX lowers the program, so the tree and the gradient are the same on every platform.
    """
    return marker_p.bind(x, *operands, role="gpu", index=fn, mapped=((),))


def _lower_for_gpu(context: Any, x: Any, *operands: Any, role: str, index: Any, **_: Any) -> Sequence[Any]:
    if role != "gpu":
        return [x]
    return mlir.lower_fun(lambda _, *operands: index(*operands), multiple_results=False)(context, x, *operands)


mlir.register_lowering(marker_p, _lower_for_gpu, platform="cuda")


def is_call_note(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a marker with the role `call`, whose result nothing reads."""
    return eqn.primitive is marker_p and eqn.params["role"] == "call"


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    """Marks the tangent of a call's result too, so that its gradient can be found after transposition."""
    tangent = tangents[0]
    primal = marker_p.bind(*primals, **params)
    if params["role"] == "out" and not isinstance(tangent, ad.Zero):
        tangent = mark(tangent, "tangent", params["index"])
    return primal, tangent


def _transpose(cotangent: Any, _: Any, *variables: Any, index: int, **__: Any) -> list[Any]:
    if not isinstance(cotangent, ad.Zero):
        cotangent = mark(cotangent, "tangent", index)
    return [cotangent, *(None for _ in variables)]


def _batch(args: Any, dims: Any, *, mapped: Any, **params: Any) -> tuple[Any, Any]:
    """Notes the new axis of each operand in `mapped`, and shifts those that are there already."""
    if params["role"] == "gpu":  # that way was chosen for the operands' old shapes
        return args[0], dims[0]
    mapped = tuple(
        axes if dim is None else (*(axis + (axis >= dim) for axis in axes), dim) for axes, dim in zip(mapped, dims)
    )
    return marker_p.bind(*args, mapped=mapped, **params), dims[0]


ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose
batching.primitive_batchers[marker_p] = _batch


def renamed(atoms: Sequence[Any], names: Mapping[Any, Any]) -> list[Any]:
    """Returns `atoms`, with the variables that `names` has replaced. A literal cannot be hashed."""
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def strip(jaxpr: Any, *, keeps_scopes: bool = False) -> Any:
    """Returns `jaxpr` without markers and our named scopes, which is what `jax.make_jaxpr` gives for the function.

    The markers of `or_on_gpu` stay, since they choose what is lowered. With `keeps_scopes`, our scopes stay too.
    """
    stripped: dict[Any, Any] = {}

    @functools.cache
    def clean(name_stack: Any) -> Any:
        kept = tuple(entry for entry in name_stack.stack if keeps_scopes or not entry.name.startswith(SCOPE_PREFIX))
        return dataclasses.replace(name_stack, stack=kept)

    def visit(jaxpr: Any) -> Any:
        aliases: dict[Any, Any] = {}  # for the result of each dropped marker, what it marked

        eqns, changed = [], False
        for eqn in jaxpr.eqns:
            if eqn.primitive is marker_p and eqn.params["role"] != "gpu":
                (aliases[eqn.outvars[0]],) = renamed(eqn.invars[:1], aliases)
                continue
            params, info = compat.map_bodies(visit, eqn, stripped), eqn.source_info
            name_stack = clean(info.name_stack)
            changed = changed or params is not eqn.params or len(name_stack) != len(info.name_stack)
            info = info.replace(name_stack=name_stack)
            eqns.append(eqn.replace(invars=renamed(eqn.invars, aliases), params=params, source_info=info))
        return jaxpr.replace(eqns=eqns, outvars=renamed(jaxpr.outvars, aliases)) if changed or aliases else jaxpr

    return visit(jaxpr)
