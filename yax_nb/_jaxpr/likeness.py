"""Whether several equations compute the same, in their values and in their derivative rules."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import Address
from yax_nb._jaxpr.markers import marker_p
from yax_nb._tree.attributes import plain
from yax_nb._tree.symbols import describe

# Each equation that folds another number into a key in each row, with those numbers. By its body and its index there.
Seeds = dict[tuple[Address, int], tuple[Any, Any]]


class Unlike(Exception):
    """What the first row does at `eqn`, and what another does in its place."""

    def __init__(self, eqn: Any, row: int, first: str, other: str) -> None:
        self.eqns = [eqn] if eqn else []  # that one, and those around it
        self.row, self.first, self.other = row, first, other


def require_alike(eqns: Sequence[Any], place: tuple[Address, int], seeds: Seeds | None, rules: bool = True) -> None:
    """Of one equation from each row, or None where that has ended: all but where their operands come from."""
    first, form = eqns[0], _form(eqns[0])
    for row, eqn in enumerate(eqns[1:], 1):
        if _form(eqn) != form:
            raise Unlike(first or eqn, row, _text(first), _text(eqn))
    settings = list(map(_settings, eqns))
    for row, own in enumerate(settings[1:], 1):
        for name in own.keys() | settings[0].keys():
            if not _same_setting(ours := settings[0].get(name), theirs := own.get(name)):
                raise Unlike(first, row, *(f"`{_name(first)}` with {name}={plain(x)}" for x in (ours, theirs)))
    is_open = not compat.has_custom_rule(first) and not compat.is_opaque(first)
    try:
        for branch, bodies in enumerate(zip(*map(compat.bodies, eqns), strict=True)):
            _require_same_bodies(bodies, (*place[0], (place[1], branch)), seeds if is_open else None, rules)
        if rules and compat.has_custom_rule(first):
            _require_same_rules(eqns)
    except Unlike as error:
        error.eqns.append(first)
        raise


def require_same_constants(eqn: Any, values: Sequence[Any]) -> None:
    for row, value in enumerate(values):
        if not are_equal(values[0], value):
            texts = [str(np.asarray(x)) if not np.shape(x) else f"a {describe(x)}" for x in (values[0], value)]
            other = "other values in it" if texts[0] == texts[1] else texts[1]
            raise Unlike(eqn, row, f"the constant {texts[0]}" + (f" in `{_name(eqn)}`" if eqn else ""), other)


def is_seed(eqn: Any, operand: int) -> bool:
    """As a module's path is folded into the key of its random stream."""
    return eqn.primitive.name == "random_fold_in" and operand == 1


def are_equal(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    with jax.ensure_compile_time_eval():
        a, b = (np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in (a, b))
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _require_same_bodies(bodies: Sequence[compat.Body], address: Address, seeds: Seeds | None, rules: bool) -> None:
    if all(body.jaxpr is bodies[0].jaxpr and not body.consts for body in bodies):
        return
    names = list(map(_numbered, bodies))

    def require_same_operands(eqn: Any, index: int, rows: Sequence[Sequence[Any]]) -> None:
        for operand, atoms in enumerate(zip(*rows, strict=True)):
            found = [_named(atom, known) for atom, known in zip(atoms, names)]
            for row, each in enumerate(found):
                if each[0] != found[0][0]:
                    raise Unlike(eqn, row, f"one operand of `{_name(eqn)}`" if eqn else "one result", "another")
            values = [value for _, value in found]
            if found[0][0] is None and eqn and is_seed(eqn, operand) and seeds is not None:
                seeds[address, index] = eqn, np.array(values, atoms[0].aval.dtype)
            elif found[0][0] is None:
                require_same_constants(eqn, values)

    steps = [[item for item in enumerate(body.jaxpr.eqns) if item[1].primitive is not marker_p] for body in bodies]
    for column in itertools.zip_longest(*steps, fillvalue=(0, None)):
        index, eqns = column[0][0], [eqn for _, eqn in column]
        require_alike(eqns, (address, index), seeds, rules)
        require_same_operands(eqns[0], index, [eqn.invars for eqn in eqns])
    require_same_operands(None, 0, [body.jaxpr.outvars for body in bodies])


def _numbered(body: compat.Body) -> dict[Any, tuple[int | None, Any]]:
    """Each variable's number in the order of their making, or else its constant value. Markers make none."""
    known: dict[Any, tuple[int | None, Any]] = {var: (None, x) for var, x in zip(body.jaxpr.constvars, body.consts)}
    numbers = itertools.count()
    known.update(
        (var, (next(numbers), None)) for var in (*body.jaxpr.constvars, *body.jaxpr.invars) if var not in known
    )
    for eqn in body.jaxpr.eqns:
        for var in eqn.outvars:
            known[var] = _named(eqn.invars[0], known) if eqn.primitive is marker_p else (next(numbers), None)
    return known


def _named(atom: Any, known: dict[Any, tuple[int | None, Any]]) -> tuple[int | None, Any]:
    return (None, atom.val) if isinstance(atom, core.Literal) else known[atom]


def _require_same_rules(eqns: Sequence[Any]) -> None:
    """A rule may close over what the function never shows, as the factor of a gradient reversal."""

    def derivative(eqn: Any) -> compat.Body:
        def call(*operands: Any) -> list[Any]:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            return [x for x in results if jax.dtypes.issubdtype(x.dtype, np.inexact)]

        def pulled(*operands: Any) -> Any:
            results, pull = jax.vjp(lambda *own: call(*operands[:fixed], *own), *operands[fixed:])
            return pull(results)

        fixed = eqn.params.get("num_consts", 0)
        return compat.body_of(jax.make_jaxpr(pulled)(*(atom.aval for atom in eqn.invars)))

    try:
        _require_same_bodies(list(map(derivative, eqns)), (), None, rules=False)
    except Unlike as error:
        error.first += f", in the derivative rule of `{_name(eqns[0])}`"
        raise


def _form(eqn: Any) -> list[Any]:
    """Its primitive, and the types of its operands and results."""
    if eqn is None:
        return []
    operands = [(atom.aval.shape, atom.aval.dtype) if hasattr(atom.aval, "shape") else atom.aval for atom in eqn.invars]
    return [eqn.primitive, *operands, *(_without_mesh(var.aval) for var in eqn.outvars)]


def _without_mesh(aval: Any) -> Any:
    """A plain input has no mesh in its type, and gets that of the weights in the first block."""
    if isinstance(aval, jax.core.ShapedArray) and not any(aval.sharding.spec):
        return aval.shape, aval.dtype, aval.weak_type
    return aval


def _settings(eqn: Any) -> dict[str, Any]:
    """Less the bodies, and the functions that each trace makes anew: derivative rules and a `remat`'s policy."""
    if compat.has_custom_rule(eqn):
        return {}
    hidden = ("policy",) if compat.tag_of(eqn) == "remat" else ()
    params = compat.params_of(eqn).items()
    if compat.bodies(eqn):
        return {name: value for name, value in params if name not in hidden and not _is_body(value)}
    # What is left is JAX's own, as the sum of a scatter.
    return {name: str(value) if _is_body(value) else value for name, value in params}


def _is_body(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_body, value))
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr | jax.stages.Traced)


def _same_setting(a: Any, b: Any) -> bool:
    return are_equal(a, b) if isinstance(a, np.ndarray | jax.Array) else a is b or bool(a == b)


def _name(eqn: Any) -> str:
    return compat.function_name(eqn) if compat.tag_of(eqn) == "function_call" else compat.tag_of(eqn)


def _text(eqn: Any) -> str:
    if eqn is None:
        return "nothing more"
    operands, results = (", ".join(describe(atom.aval) for atom in atoms[:3]) for atoms in (eqn.invars, eqn.outvars))
    return f"`{_name(eqn)}` from ({operands}) to {results}"
