"""Finds each node's value in the reference of `compare`, whose keys are xpaths or another library's paths.

The two models need not spell their paths alike, and one may scan the layers that the other lists. So paths are compared
as words, a common prefix is guessed, and a scanned node is also sought under each layer's number.
"""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._analyse.values.taps import TapPoint
from yax_nb._errors import YaxError
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, is_module, kept_on_node, walk
from yax_nb._tree.symbols import path_text

Words = tuple[str, ...]
# The groups of a node's `xpath`: its test, path and position.
_XPATH = re.compile(r"""\(?//(.*)\[@path=["'](.*)["']\](?:\)\[(\d+)\])?""")


class _Known(NamedTuple):
    """Holds one entry of the reference."""

    test: str | None  # what its xpath asks of a node beside the path; None for a bare path
    position: int  # among the nodes of that kind at that path
    value: Any


def words_of(path: str) -> Words:
    """Splits a path, so that `layers.0.mlp`, `layers/0/mlp` and `layers_0/mlp` give the same words."""
    return tuple(filter(None, re.split(r"[./]|_(?=\d+(?:[./]|$))", path)))


class Reference:
    """Indexes the reference's values by the words of their paths."""

    def __init__(self, values: Any, nodes: Sequence[Expr]) -> None:
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise YaxError(
                "`reference` is a dict of arrays by path, or the values of a `capture`, which come second: "
                f"`_, reference = capture(selection, original)(*args)`. Got a {type(values).__name__}."
            )
        self._values, self._entries = values, defaultdict[Words, list[_Known]](list)
        for key, value in values.items():
            found = _XPATH.fullmatch(key)
            test, path, position = found.groups() if found else (None, key, None)
            self._entries[words_of(path)].append(_Known(test, int(position or 1), value))
        # Each pair is what to take off our paths, and what to put in its place. An xpath has our own paths.
        self._prefixes = (
            [((), ())] if any(map(_XPATH.fullmatch, values)) else [self._likeliest_prefixes(nodes), ((), ())]
        )

    def _likeliest_prefixes(self, nodes: Sequence[Expr]) -> tuple[Words, Words]:
        """Returns what our paths or the keys have in front, as PyTorch's have `model.`, if that makes more agree."""

        def without_numbers(words: Words) -> Words:
            return tuple(word for word in words if not word.isdigit())

        ours = {without_numbers(_words(node)) for node in nodes}
        theirs = set(map(without_numbers, self._entries))
        votes: Counter[tuple[Words, Words]] = Counter({((), ()): len(ours & theirs)})
        votes.update(((), key[:at]) for key in theirs for at in range(1, len(key)) if key[at:] in ours)
        votes.update((path[:at], ()) for path in ours for at in range(1, len(path)) if path[at:] in theirs)
        most = max(votes.values())
        best = [pair for pair, count in votes.items() if count == most]
        if len(best) > 1 and ((), ()) not in best:
            one, other = (".".join(ours + theirs) for ours, theirs in sorted(best)[:2])
            raise YaxError(f"The paths under `{one}` and `{other}` fit equally well. Compare one part at a time.")
        return min(best)

    def arrays_for(self, site: TapPoint) -> dict[int, Any] | str:
        """Returns arrays by the index of the result that each stands for, or else why there are none."""
        node, leading = site.node, tuple(axis.size for axis in site.axes)
        order = jax.tree.leaves(site.assemble(range(len(site.atoms))))
        why = "the reference has no value for it, or one for another number of calls"
        # A device's share may lie along any axis, so there the shape tells nothing of the order.
        fits = operator.eq if "shard_map" in node._setting.transforms else _is_regrouping
        for layers in self._candidates(node, math.prod(leading)):
            arrays = {}
            for index, *parts in zip(order, *map(_leaves, layers)):
                wanted = site.atoms[index].aval
                if jnp.issubdtype(wanted.dtype, jnp.inexact):
                    array = np.stack(list(map(_array, parts))) if len(parts) > 1 else _array(parts[0])
                    if fits(array.shape, leading + wanted.shape):
                        arrays[index] = array.reshape(leading + wanted.shape)
                    elif not arrays:
                        why = f"it gives {leading + wanted.shape}, and the reference has {array.shape}"
                        break
            if arrays:
                return arrays
        return why

    def _candidates(self, node: Expr, length: int) -> Iterator[list[Any]]:
        """Yields a value for the whole node, or one for each iteration of the scans around it."""
        if node.parent is None and node.xpath in self._values:
            yield [self._values[node.xpath]]
        block = next((each for each in (*node._ancestry, node) if each._blocks), None)
        for ours, theirs in self._prefixes:
            if (words := _words(node))[: len(ours)] != ours:
                continue
            paths = [[words]]
            if block is not None:
                paths.insert(0, [words_of(path_text(path)) + words[len(_words(block)) :] for path in block._blocks])
            elif length > 1:  # a scan of the model's own has no number in its path
                for at in range(1, len(words) + 1):
                    paths.insert(1, [(*words[:at], str(n), *words[at:]) for n in range(length)])
            for each in paths:
                values = [self._value(node, theirs + path[len(ours) :]) for path in each]
                if all(value is not None for value in values):
                    yield values

    def _value(self, node: Expr, words: Words) -> Any:
        """Returns the reference's value for this call under the path `words`, or None if it has no sure one."""
        if (own := _XPATH.fullmatch(node.xpath)) is None:
            return None
        entries = self._entries.get(words, [])
        fitting = [entry for entry in entries if entry.test == own[1]]
        if not fitting and (is_module(node) or node._reading):  # an edit may have put another type in its place
            fitting = [
                entry for entry in entries if entry.test is None or (entry.test[0].isupper() and is_module(node))
            ]
        # Of a module that is called several times, each call has an xpath with its number.
        alike = _alike(node._root)[own[1], own[2]] if not node._setting.added else [node]
        values = {entry.position: entry.value for entry in fitting}
        is_hook = any(entry.test is None for entry in fitting)  # it has kept only one of the calls
        if max(values, default=0) > len(alike) or (is_hook and len(alike) > 1):
            return None
        return values.get(alike.index(node) + 1)


@kept_on_node
def _alike(root: Expr) -> dict[tuple[str, str], list[Expr]]:
    """Returns the model's own nodes by their kind and path, as their xpaths have those."""
    own = (node for node in walk(root) if not node._setting.added)
    return grouped(((parts[1], parts[2]), node) for node in own if (parts := _XPATH.fullmatch(node.xpath)))


def _leaves(value: Any) -> list[Any]:
    """Returns the arrays of a value. Transformers' outputs are mappings that JAX does not know."""
    is_foreign = isinstance(value, Mapping) and type(value) is not dict
    return jax.tree.leaves(tuple(value.values()) if is_foreign else value)


def _words(node: Expr) -> Words:
    return words_of(path_text(node._setting.path))


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):  # PyTorch's
        value = value.detach().cpu().float()
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _is_regrouping(one: Sequence[int], other: Sequence[int]) -> bool:
    """Returns whether one shape only merges axes of the other, as when heads are kept apart or not."""
    ours, theirs = ({math.prod(shape[:at]) for at in range(len(shape) + 1)} for shape in (one, other))
    return math.prod(one) == math.prod(other) and (ours <= theirs or theirs <= ours)
