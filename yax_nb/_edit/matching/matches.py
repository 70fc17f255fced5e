"""What an edit matched, as plain data by which another trace of the model finds the same nodes.

A query alone cannot do that: `(//Dense)[1]` and `//*[@flops>1e6]` mean other nodes in a decoding step.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from yax_nb._trace.folding.spans import module_frame
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import path_text


class MatchSite(NamedTuple):
    """The calls of one method of a module, or the equations of one kind in such calls."""

    model: str  # the type of the outermost module; empty outside any
    path: str
    method: str
    kind: str
    is_module: bool

    def __str__(self) -> str:
        where = f"`{self.method}` of {self.path or self.model}" if self.model else "the traced function"
        if self.is_module and not self.model:
            return where
        return f"{self.kind} ({where})" if self.is_module else f"{self.kind} in {where}"


class Match(NamedTuple):
    """Says which of the nodes at one site an edit has edited."""

    site: MatchSite
    label: str  # what a rule chose there; empty if the edit has no rule
    # A string for each round, with "1" for a node that was edited and "0" for one that was not. So ("01",) means the
    # second of two. Rounds that are all alike share one string.
    patterns: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        """Whether every node at the site was edited."""
        return "0" not in "".join(self.patterns)


Rounds = list[list[Expr]]  # the nodes at one site, with a list for each call around them


def sites_of(nodes: Sequence[Expr], kinds: Container[str]) -> dict[MatchSite, Rounds]:
    """Groups the nodes of these kinds by site, and then by round.

    For an equation, a round is one call of its module. For a module, it is one call of its model.
    """
    found: dict[MatchSite, dict[object, list[Expr]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        if (kind := kind_of(node)) in kinds:
            owner = next(each for each in (node, *reversed(node._ancestry)) if isinstance(each, Mox))
            top = None if owner.is_ephemeral else module_frame(owner).top
            model, method = (top.module_ty.__name__, owner.entrypoint) if top else ("", "")
            site = MatchSite(model, path_text(owner._setting.path), method, kind, node is owner)
            found[site][top if node is owner else owner].append(node)
    return {site: list(rounds.values()) for site, rounds in found.items()}


def matches_of(labels: Mapping[Expr, str], nodes: Sequence[Expr]) -> tuple[Match, ...]:
    """Returns the record of the edited nodes, which are the keys of `labels`. `nodes` are all those of the trace."""
    matches = []
    for site, rounds in sites_of(nodes, set(map(kind_of, labels))).items():
        for label in {labels[node]: None for each in rounds for node in each if node in labels}:
            patterns = tuple("".join("1" if labels.get(node) == label else "0" for node in each) for each in rounds)
            matches.append(Match(site, label, patterns[:1] if len(set(patterns)) == 1 else patterns))
    return tuple(matches)


def find(match: Match, rounds: Rounds, selected: Container[Expr]) -> list[Expr] | None:
    """Returns the nodes that a match stands for in another trace, or None if that cannot be told.

    `rounds` are the nodes at its site there. Where their number has changed, the query's selection decides.
    """
    if match.site.is_module and match.is_whole:
        return [node for nodes in rounds for node in nodes]
    patterns = match.patterns * len(rounds) if len(match.patterns) == 1 else match.patterns
    if len(patterns) != len(rounds):
        return None
    found = []
    for pattern, nodes in zip(patterns, rounds):
        picked = [node for node in nodes if node in selected]
        if len(pattern) == len(nodes):
            found += [node for node, flag in zip(nodes, pattern) if flag == "1"]
        elif len(picked) == (len(nodes) if match.is_whole else pattern.count("1")) or (
            picked and len(picked) == len(pattern) and match.is_whole
        ):
            found += picked  # other code runs here, and only the query can tell its nodes apart
        else:
            return None
    return found
