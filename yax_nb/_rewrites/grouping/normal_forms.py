"""Gives each value a form that is the same however its arithmetic is spelled, and differs if it computes otherwise.

Sums and products are flattened and sorted, with their constants gathered. Nothing is cancelled or multiplied out.
Transposes and broadcasts vanish: each leaf says which axis of the whole each of its own runs along.
"""

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._jaxpr import axes, compat, markers
from yax_nb._jaxpr.graph import Op, Value, source
from yax_nb._tree.primitives import LAYOUT, SAME_AXES

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"})
POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_HINTS = frozenset({"sharding", "out_sharding", "weak_type", "precision", "preferred_element_type", "accuracy"})
_MOST_FACTORS = 8

# For each axis of a value, the axis of the whole that it runs along; None if its size is 1.
Labels = tuple[int | None, ...]
Term = int  # the number of a form in `Terms`


class TooLarge(Exception):
    """Ends a comparison whose form has grown past the limits. The two sides then count as different."""


class Terms:
    """Numbers the forms, so that equal forms have one number. Both sides of a comparison share it.

    A form is a tuple that starts with its kind, as `("constant", number)`, `("sum", offset, terms)` and `("product",
    scale, ((term, power), ...))` do.
    """

    def __init__(self) -> None:
        self.forms: list[Any] = []
        self._numbers: dict[Hashable, Term] = {}
        self._constants = [0.0, 1.0]

    def __call__(self, *form: Hashable) -> Term:
        if form not in self._numbers:
            self._numbers[form] = len(self.forms)
            self.forms.append(form)
        return self._numbers[form]

    def snap(self, number: float, dtype: jax.typing.DTypeLike) -> float:
        """Returns an earlier constant that is nearly this number, or else the number.

        Without that, `x / 3` and `x * (1 / 3)` would differ in the last bit.
        """
        tolerance = 2 * float(jnp.finfo(jnp.promote_types(dtype, jnp.float32)).eps)
        self._constants.append(number)
        return next((each for each in self._constants if math.isclose(each, number, rel_tol=tolerance)), number)


class Normaliser:
    """Works out the forms of one graph's values. It stops at `arguments`, and gives up after `most_ops` ops."""

    def __init__(self, terms: Terms, arguments: Sequence[Value], most_ops: float = math.inf) -> None:
        self.terms, self._most_ops = terms, most_ops
        self.arguments = {source(value): at for at, value in reversed(list(enumerate(arguments)))}
        self.ops: dict[Op, None] = {}  # those that it has gone through, as an ordered set
        self.notes: dict[str, None] = {}  # its constants and settings, for telling how two differ
        self._term = functools.cache(self._make)

    def whole(self, value: Value) -> Hashable:
        """Returns a key that is equal for values with the same form, shape and dtype."""
        labels = tuple(None if size == 1 else at for at, size in enumerate(value.shape))
        return self._term(value, labels), value.shape, str(value.aval.dtype)

    def _make(self, value: Value, labels: Labels) -> Term:
        """Returns the term for a value whose axes have these labels. `_term` caches it."""
        terms, op, long = self.terms, value.maker, tuple(label for label in labels if label is not None)
        if (at := self.arguments.get(source(value))) is not None:
            return terms("argument", at, long)
        if op is None:
            if value.const is None or isinstance(value.const, jax.core.Tracer):
                return terms("unknown", value)
            array = np.asarray(value.const).astype(value.aval.dtype)
            return self._constant(array.item(), array.dtype) if array.size == 1 else terms("array", _bytes(array), long)
        self.ops[op] = None
        if len(self.ops) > self._most_ops:
            raise TooLarge
        if op.is_identity:
            return self._term(op.operands[0], labels)
        if op.name in LAYOUT and (moved := _moved(op, labels)):
            return self._term(op.operands[0], moved[0])
        if op.name in SAME_AXES and (moved := _moved(op, labels)):
            return self._elementwise(op, list(map(self._term, op.operands, moved)))
        if op.name == "dot_general":
            return self._product_of_arrays(op, labels)
        # Any other op equals only the same primitive with the same settings, on operands in the same layout.
        operands = tuple(map(self.whole, op.operands))
        return terms(op.name, self._settings(op), operands, list(op.results).index(value), long)

    def _constant(self, number: Any, dtype: jax.typing.DTypeLike) -> Term:
        self.notes[f"{number:.7g}"] = None
        return self.terms("constant", self.terms.snap(number, dtype) if isinstance(number, float) else number)

    def _elementwise(self, op: Op, operands: list[Term]) -> Term:
        """Returns the term for an elementwise op. Arithmetic on floats becomes sums and products."""
        dtype, name = op.results[0].aval.dtype, op.name
        if name == "convert_element_type":
            if op.operands[0].aval.dtype == dtype:
                return operands[0]
            if (form := self.terms.forms[operands[0]])[0] == "constant":
                return self._constant(np.asarray(form[1]).astype(dtype).item(), dtype)
        if jnp.issubdtype(dtype, jnp.floating):
            power = op.params["y"] if name == "integer_pow" else POWERS.get(name)
            if name in ("add", "sub"):
                return self._sum(
                    [operands[0], operands[1] if name == "add" else self._negated(operands[1], dtype)], dtype
                )
            if name == "neg":
                return self._negated(operands[0], dtype)
            if name in ("mul", "div"):
                return self._product(1, [(operands[0], 1), (operands[1], 1 if name == "mul" else -1)], dtype)
            if name == "pow" and (form := self.terms.forms[operands[1]])[0] == "constant":
                power = form[1]
            if power and abs(power) == 0.5:
                return self._product(1, [(operands[0], power)], dtype)
            if power and abs(power) <= _MOST_FACTORS and power == int(power):
                return self._product(1, [(operands[0], math.copysign(1, power))] * int(abs(power)), dtype)
        return self.terms(name, self._settings(op), *(sorted(operands) if name in COMMUTATIVE else operands))

    def _negated(self, term: Term, dtype: jax.typing.DTypeLike) -> Term:
        return self._product(-1, [(term, 1)], dtype)

    def _product(self, scale: float, factors: list[tuple[Term, float]], dtype: jax.typing.DTypeLike) -> Term:
        """Returns the term for `scale` times these terms, each to its power, with inner products flattened."""
        flat: list[tuple[Term, float]] = []
        for term, power in factors:
            form = self.terms.forms[term]
            if form[0] == "constant" and (form[1] > 0 or power == 1 or (form[1] and power == -1)):
                scale *= form[1] ** power
            elif form[0] == "product" and abs(power) == 1 and form[1]:
                scale *= form[1] ** power
                flat += ((inner, own * power) for inner, own in form[2])
            else:
                flat.append((term, power))
        if len(flat) > _MOST_FACTORS**2:
            raise TooLarge
        scale = self.terms.snap(scale, dtype)
        if not flat:
            return self.terms("constant", scale)
        is_single = scale == 1 and len(flat) == 1 and flat[0][1] == 1
        return flat[0][0] if is_single else self.terms("product", scale, tuple(sorted(flat)))

    def _sum(self, operands: list[Term], dtype: jax.typing.DTypeLike) -> Term:
        """Returns the term for the sum of these, with inner sums flattened and the constants added up."""
        offset, flat = 0.0, list[Term]()
        for term in operands:
            form = self.terms.forms[term]
            offset += form[1] if form[0] in ("constant", "sum") else 0
            if form[0] != "constant":
                flat += form[2] if form[0] == "sum" else [term]
        if len(flat) > _MOST_FACTORS**2:
            raise TooLarge
        offset = self.terms.snap(offset, dtype)
        if not flat:
            return self.terms("constant", offset)
        return flat[0] if (offset, len(flat)) == (0, 1) else self.terms("sum", offset, tuple(sorted(flat)))

    def _product_of_arrays(self, op: Op, labels: Labels) -> Term:
        """Returns the term for a `dot_general`. Each summed pair of axes gets a label, so the sides may be swapped."""
        inner = list(map(list, _moved(op, labels) or ()))
        summed = [pair for pair in zip(*op.params["dimension_numbers"][0]) if op.operands[0].shape[pair[0]] != 1]
        first = 1 + max((label for label in labels if label is not None), default=-1)
        for label, pair in enumerate(summed, first):
            inner[0][pair[0]] = inner[1][pair[1]] = label
        self.notes[f"`dot_general` along {tuple(map(tuple, op.params['dimension_numbers'][0]))}"] = None
        sizes = tuple(op.operands[0].shape[pair[0]] for pair in summed)
        operands = sorted(self._term(value, tuple(own)) for value, own in zip(op.operands, inner))
        return self.terms("dot_general", str(op.results[0].aval.dtype), first, sizes, *operands)

    def _settings(self, op: Op) -> Hashable:
        """Returns a key for what an op does to its operands, without the params that are only hints."""
        if op.has_effects or op.is_control:
            return op  # like no other
        if bodies := compat.bodies(op.eqn):
            texts = (re.sub(r" at 0x\w+", "", str(markers.strip(body.jaxpr))) for body in bodies)
            return *texts, *(body.jaxpr.debug_info.func_src_info for body in bodies)
        settings = {key: _plain(value) for key, value in op.params.items() if key not in _HINTS}
        shown = ", ".join(f"{key}={value}" for key, value in settings.items())
        self.notes[f"`{op.name}({shown})`" if shown else f"`{op.name}`"] = None
        return tuple(settings.items())


def _moved(op: Op, labels: Labels) -> list[Labels] | None:
    """Returns the labels of each operand, or None if axes are merged or split."""
    inner: list[list[int | None]] = [[None] * len(value.shape) for value in op.operands]
    for at, label in enumerate(labels):
        if label is not None:
            if (along := axes.carried(op, at)) is None:
                return None
            for own, axis in zip(inner, along):
                if axis is not None:
                    own[axis] = label
    return list(map(tuple, inner))


def _plain(value: Any) -> Hashable:
    """Returns a param as a value that is equal across traces. JAX demands that each can be hashed already."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if hasattr(value, "eqns"):  # as the sum of a scatter
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _bytes(array: Any) -> Hashable:
    """Returns a key for an array's contents, which ignores its axes of size 1."""
    return str(array.dtype), tuple(size for size in array.shape if size != 1), array.tobytes()
