"""`diff`: what differs between two trees.

The trees are paired from the roots down: the children of each pair are aligned as the lines of two files are. A pair
gets a row if its fields, types, weights or own FLOPs differ, and a node with no partner gets one for its subtree.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._query.tables.table import frame
from yax_nb._trace.tables import grouped
from yax_nb._tree.attributes import data_arguments, parts_of, plain
from yax_nb._tree.costs import is_container
from yax_nb._tree.naming import kind_of
from yax_nb._tree.node import Work
from yax_nb._tree.nodes import Expr, preorder, walk
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import Literal, Symbol, Weight, describe, path_text

if TYPE_CHECKING:
    import pandas as pd

_LONG_RUN = 200  # past this many siblings, an exact alignment takes too long

Pair = tuple[Expr | None, Expr | None]  # the old node and the new; None on the side that lacks it


class _DiffRow(NamedTuple):
    """Describes one node that was added, removed or changed. `params` and `work` are differences."""

    old: Expr | None
    new: Expr | None
    params: int
    work: Work
    details: Sequence[str] = ()

    @property
    def node(self) -> Expr:
        node = self.new or self.old
        assert node is not None
        return node

    @property
    def status(self) -> str:
        return "added" if self.old is None else "removed" if self.new is None else "changed"


@takes_results
def diff(before: Expr, after: Expr) -> "pd.DataFrame":
    """As `diff` on two files, but on two trees: a row for each node that was added, removed or changed.

    An added or removed subtree is one row, and a changed module's row covers its own primitives.
    `params_change` and `flops_change` add up to the difference between the roots. `xpath` names the node in
    `after`, and `xpath_before` in `before`. Where FLOPs are not all known, `counted_flops_change` has the change
    in those that are, and `uncounted` says what it leaves out.

    >>> changes = yax.diff(mox, yax.sub("//relu", yax.call(jax.nn.gelu), mox))
    >>> list(zip(changes.status, changes.name))
    [('removed', 'relu'), ('added', 'gelu')]
    """
    import pandas as pd

    for tree in (before, after):
        if not isinstance(tree, Expr):
            raise YaxError(
                f"`diff` compares two Moxes, but got a {type(tree).__name__}. Pass what `make_mox`, `sub` or "
                "`%%yax` returned."
            )
    rows = _Comparison(before, after).rows(before, after)
    table = frame([row.node for row in rows], after, columns=("path", "primitive", "type", "name"))
    table.insert(0, "status", pd.Series([row.status for row in rows], dtype="str"))
    del table["xpath"]
    table["params_change"] = pd.Series([row.params for row in rows], dtype="int64")
    flops, counted = [row.work.exact for row in rows], [row.work.counted for row in rows]
    fits = sum(map(abs, counted)) < 2**63  # or their sum would overflow
    table["flops_change"] = pd.Series(flops, dtype=("Int64" if None in flops else "int64") if fits else object)
    if None in flops:
        table["counted_flops_change"] = pd.Series(counted, dtype="int64" if fits else object)
        table["uncounted"] = pd.Series([" ".join(sorted(row.work.uncounted)) for row in rows], dtype="str")
    table["detail"] = pd.Series(["; ".join(row.details) for row in rows], dtype="str")
    table["xpath_before"] = pd.Series([row.old.xpath if row.old else "" for row in rows], dtype="str")
    table["xpath"] = pd.Series([row.new.xpath if row.new else "" for row in rows], dtype="str")
    return table


class _Comparison:
    """Pairs the nodes of two trees, and gives the rows for any pair."""

    def __init__(self, before: Expr, after: Expr) -> None:
        self.children: dict[Expr, list[Pair]] = {}  # by the old node of a pair, the pairs below it
        # A `remat` or a new group is aligned as a sibling of its own children, so it does not seem to replace them.
        known = {node.name for node in walk(before) if node._is_group}
        nodes = (*walk(before), *walk(after))
        self.enclosing = {node for node in nodes if node.tag == "remat" or (node._is_group and node.name not in known)}
        paired, stack = set(), [(before, after)]
        while stack:
            old, new = stack.pop()
            paired |= {old, new}
            self.children[old] = list(_align(list(self._members(old)), list(self._members(new))))
            stack += [(a, b) for a, b in self.children[old] if a and b]
        self.owned = _owned_weights(before, paired) | _owned_weights(after, paired)

    def rows(self, old: Expr | None, new: Expr | None) -> list[_DiffRow]:
        """Returns the rows for a pair and all below it."""
        if old is None or new is None:
            node, sign = (new, 1) if new else (old, -1)
            assert node is not None
            inside = [node] if node in self.enclosing else walk(node)
            params = sum(map(self._params, inside))
            flops, uncounted = Work(0) if node in self.enclosing else node._costs.work
            return [_DiffRow(old, new, sign * params, Work(sign * flops, uncounted))]
        inner = _told_of_rolls([row for pair in self.children[old] for row in self.rows(*pair)], old, new)
        details = list(_differences(self._facts(old, new), self._facts(new, old)))
        # Its own FLOPs are the part of the difference that the rows below it do not explain.
        (flops, uncounted), was, now = Work(0), old._costs.work, new._costs.work
        if new not in self.enclosing:
            flops = now.counted - was.counted - sum(row.work.counted for row in inner)
        if not is_container(old) and (details or was != now):
            uncounted = was.uncounted | now.uncounted
        params = self._params(new) - self._params(old)
        if not (details or flops or uncounted):
            return inner
        # The row of a changed call takes in those of its own primitives.
        if old.tag in ("module_call", "function_call"):
            is_own = [self._owner(row.node) in (old, new) and _is_plumbing(row.node) for row in inner]
            own = [row for row, flag in zip(inner, is_own) if flag]
            inner = [row for row, flag in zip(inner, is_own) if not flag]
            flops += sum(row.work.counted for row in own)
            uncounted = uncounted.union(*(row.work.uncounted for row in own))
            details += _summary(own)
        return [_DiffRow(old, new, params, Work(flops, uncounted), details), *inner]

    def _owner(self, node: Expr) -> Expr | None:
        """Returns the node among whose `_members` this one is."""
        return next((outer for outer in reversed(node._ancestry) if outer not in self.enclosing), None)

    def _members(self, node: Expr) -> Iterator[Expr]:
        """Yields the children to align. Each `enclosing` one is followed by its own, and so has none itself."""
        tops = () if node in self.enclosing else node.children
        return preorder(tops, lambda member: member.children if member in self.enclosing else ())

    def _params(self, node: Expr) -> int:
        return sum(weight.size for weight in self.owned.get(node, ()) if weight.collection == "params")

    def _facts(self, node: Expr, other: Expr) -> dict[str, str]:
        """Returns what is compared of `node`, as texts by name. `other` is its partner."""
        facts = {}
        for name, value in node._params.items():
            facts[name], twin = str(plain(value)), other._params.get(name, value)
            # Two objects that look alike may still differ inside.
            if twin is not value and facts[name] == str(plain(twin)):
                facts.update((name + part, text) for part, text in parts_of(value).items())
        if node._setting.edited_in:
            facts["edited_in"] = str(node._setting.edited_in)
        if node.tag == "scan":
            del facts["num_consts"]  # it counts weights, which have rows of their own
        facts["in"], facts["out"] = _listed(data_arguments(node)), _listed(node.outputs)
        for weight in self.owned.get(node, ()):
            path = (weight.collection, *weight.path[len(node._setting.path) :])
            facts[path_text(path)] = describe(weight.symbol.value)
        return facts


def _listed(symbols: Sequence[Symbol]) -> str:
    return ", ".join(str(symbol.const) if isinstance(symbol, Literal) else describe(symbol.value) for symbol in symbols)


def _is_plumbing(node: Expr) -> bool:
    """Returns whether it is a primitive, or the `remat` in which a stored kernel is restored."""
    if node.tag == "remat":
        return any(child.tag == "optimization_barrier" for child in node.children)
    return not node.children and node.tag not in ("module_call", "function_call")


def _told_of_rolls(rows: list[_DiffRow], old: Expr, new: Expr) -> list[_DiffRow]:
    """Returns the rows with a note on each block that `roll` has put into a new `scan`, and on that scan.

    Such blocks would seem just removed. We know them because the scan beside them holds the first one's path.
    """
    gone = {row.old: row for row in rows if row.old and not row.new and row.old.parent is old and row.old._module_ty}
    notes: dict[Expr, str] = {}
    for scan in (row.node for row in rows if not row.old and row.node.tag == "scan" and row.node.parent is new):
        inside = {(node._module_ty, node._setting.path) for node in walk(scan) if node._module_ty}
        for first in (node for node in gone if (node._module_ty, node._setting.path) in inside):
            like = [node for node in gone if node._module_ty is first._module_ty]
            run = like[like.index(first) :][: scan.params["length"]]
            notes |= dict.fromkeys(run, "rolled into a scan")
            notes.setdefault(scan, f"rolls {len(run)} x {kind_of(first)}")
    return [row._replace(details=[notes[row.node]]) if row.node in notes else row for row in rows]


def _key(node: Expr) -> Hashable:
    """Returns what two nodes must share to be paired."""
    return (
        node.tag,
        node._is_group,
        kind_of(node),
        node.name,
        node._entrypoint,
        node._setting.phase,
        node._setting.branch,
    )


def _align(old: list[Expr], new: list[Expr], coarse: bool = True) -> Iterator[Pair]:
    """Yields the siblings of both trees, paired in order.

    The `coarse` pass lets difflib ignore the common keys of a long list, and so cuts it at its rare members. Each piece
    that differs is then aligned exactly.
    """
    a, b = list(map(_key, old)), list(map(_key, new))
    if a == b or (not coarse and len(a) == len(b) > _LONG_RUN):
        for x, y in zip(old, new):
            yield from [(x, y)] if _key(x) == _key(y) else [(x, None), (None, y)]
        return
    for action, start, stop, low, high in SequenceMatcher(None, a, b, autojunk=coarse).get_opcodes():
        if action == "equal":
            yield from zip(old[start:stop], new[low:high])
        elif action == "replace" and coarse:
            yield from _align(old[start:stop], new[low:high], coarse=False)
        else:
            yield from ((node, None) for node in old[start:stop])
            yield from ((None, node) for node in new[low:high])


def _owned_weights(root: Expr, paired: set[Expr]) -> dict[Expr, list[Weight]]:
    """Assigns each weight to one innermost node that holds it: one that both trees have, if there is one."""

    def rank(node: Expr) -> tuple[int, bool, bool]:
        return len(node._setting.path), not node._helper, node in paired

    owners: dict[Hashable, tuple[Expr, Weight]] = {}
    for node in walk(root):
        for weight in node._held():
            known = owners.get(weight.identity)
            # A model's outermost module has the empty path, as the root does.
            if not known or rank(node) > rank(known[0]) or known[0].parent is None:
                owners[weight.identity] = node, weight
    return grouped(owners.values())


def _differences(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    """Yields a text for each fact that was added, removed or changed."""
    for name in {**old, **new}:
        if name not in old:
            yield f"+{name} {new[name]}"
        elif name not in new:
            yield f"-{name} {old[name]}"
        elif old[name] != new[name]:
            yield f"{name}: {old[name]} -> {new[name]}"


def _summary(rows: Sequence[_DiffRow]) -> list[str]:
    """Returns one detail such as `+mul x2, -add` for these rows, or none if there is no row."""
    signs = {"added": "+", "removed": "-", "changed": "~"}
    counts = Counter(signs[row.status] + row.node.tag for row in rows)
    parts = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    return [", ".join(parts)] if parts else []
