"""What a rule chose at each match. A replay must choose the same, and a file holds the choices themselves."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from yax_nb._edit.matching.matches import Match, MatchSite, matches_of, sites_of
from yax_nb._edit.records import Edit, Recipe
from yax_nb._errors import EditError
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr

Choices = dict[Expr, Recipe | None]  # the recipe at each match; None where a rule has left the node as it is

_NOTHING = "nothing"


class Chosen(Recipe):
    """Stands for a rule, as the recipes that it chose. `replay` gives each match its own."""

    label = "chosen"
    text: str  # the Python of that rule
    recipes: Mapping[tuple[MatchSite, str], Recipe]  # by the site and label of a match

    def at(self, match: Match) -> Recipe:
        return self.recipes[match.site, match.label]

    def choose(self, node: Expr) -> None:
        return None

    def __repr__(self) -> str:
        return self.text


def chosen_by(edit: Edit, choices: Choices) -> Chosen | None:
    """Returns what the edit's rule chose. None if it is no rule, or chose things that one match cannot tell apart."""
    if isinstance(edit.recipe, Chosen) or all(recipe is edit.recipe for recipe in choices.values()):
        return None
    recipes: dict[tuple[MatchSite, str], Recipe] = {}
    for site, rounds in sites_of(list(choices), set(map(kind_of, choices))).items():
        for recipe in filter(None, map(choices.get, itertools.chain(*rounds))):
            if not recipes.setdefault((site, _label(recipe, edit)), recipe).is_same(recipe):
                return None
    is_whole = all((match.site, match.label) in recipes for match in edit.matches)
    return Chosen(_label(edit.recipe, None), recipes) if is_whole else None


def _label(recipe: Recipe | None, edit: Edit | None) -> str:
    """Returns the text by which a choice is compared between traces. It is empty for the edit's own recipe."""
    if edit and recipe is edit.recipe:
        return ""
    return _NOTHING if recipe is None else re.sub(r" at 0x[0-9a-f]+", "", repr(recipe))


def checked_matches(edit: Edit, choices: Choices, nodes: Sequence[Expr]) -> tuple[Match, ...]:
    """Returns the matches for the record.

    An edit that has matches already is being replayed, and is refused if its rule now chooses something else.
    """
    if isinstance(edit.recipe, Chosen):
        return edit.matches
    matches = matches_of({node: _label(recipe, edit) for node, recipe in choices.items()}, nodes)
    before, now = _labels(edit.matches), _labels(matches)
    if site := next((site for site in now if site in before and now[site] != before[site]), None):
        raise EditError(
            f"The edit of {edit.query} put {' and '.join(before[site])} at {site}, and in this trace its rule chooses "
            f"{' and '.join(now[site])}. Let the rule go by what is the same in every trace, such as `@path`."
        )
    return edit.matches or tuple(match for match in matches if match.label != _NOTHING)


def _labels(matches: Iterable[Match]) -> dict[MatchSite, list[str]]:
    return grouped((match.site, match.label) for match in sorted(matches))
