"""What a rule chose at each match, which must be the same when the edit is replayed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from yax_nb._edit.matches import Match, Site, matches_of
from yax_nb._edit.records import Edit, Recipe
from yax_nb._errors import EditError
from yax_nb._tree.nodes import Expr

Choices = dict[Expr, Recipe | None]

_NOTHING = "nothing"


def checked_matches(edit: Edit, choices: Choices, nodes: Sequence[Expr]) -> tuple[Match, ...]:
    """The matches for the record. One that has them already is being replayed."""

    def label(recipe: Recipe | None) -> str:
        if recipe is edit.recipe:
            return ""
        return _NOTHING if recipe is None else re.sub(r" at 0x[0-9a-f]+", "", repr(recipe))

    matches = matches_of({node: label(recipe) for node, recipe in choices.items()}, nodes)
    before, now = _labels(edit.matches), _labels(matches)
    for site in (site for site in now if site in before and now[site] != before[site]):
        raise EditError(
            f"The edit of {edit.query} put {' and '.join(before[site])} at {site}, and in this trace its rule chooses "
            f"{' and '.join(now[site])}. Let the rule go by what is the same in every trace, such as `@path`."
        )
    return edit.matches or tuple(match for match in matches if match.label != _NOTHING)


def _labels(matches: Iterable[Match]) -> dict[Site, list[str]]:
    found = defaultdict(list)
    for match in sorted(matches):
        found[match.site].append(match.label)
    return found
