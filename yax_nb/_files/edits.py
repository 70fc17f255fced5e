"""Edits as the content of `edits.json`."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import jax

from yax_nb._edit.donors import Donor
from yax_nb._edit.matches import Match
from yax_nb._edit.modules import NewModule
from yax_nb._edit.records import Edit, Recipe
from yax_nb._edit.rules import as_recipe
from yax_nb._errors import YaxError
from yax_nb._files.documents import damaged
from yax_nb._files.values import Reader, Writer
from yax_nb._query.xpath import XPath
from yax_nb._recipes.catalogue import RECIPES
from yax_nb._recipes.grouping.group import Group

_RECIPES: dict[str, Callable[..., Recipe]] = {"group": Group, "replace": lambda by: as_recipe(by)}
_RECIPES.update(RECIPES)
_NO_NODE = "/*[false()]"
_OPTIONS = ("resize", "missing_ok", "iterations")
_MATCH = {name: get_origin(hint) or hint for name, hint in get_type_hints(Match).items()}


def written(edits: Sequence[Edit]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The document's entries, and the arrays that they name."""
    writer, entries = Writer(), []
    for edit in edits:
        try:
            entries.append(_entry(edit, writer))
        except (YaxError, RecursionError) as error:
            cause = error if isinstance(error, YaxError) else "Something in it holds itself. Pass it without the cycle."
            raise YaxError(f"The edit of {edit.query} cannot be saved. {cause}") from None
    return {"functions": writer.functions(), "edits": entries}, writer.arrays


def _entry(edit: Edit, writer: Writer) -> dict[str, Any]:
    recipe = edit.recipe
    if isinstance(recipe, NewModule | Donor):
        label, arguments = "replace", {"by": recipe.node if isinstance(recipe, Donor) else recipe.module}
    else:
        label, arguments = recipe.label, recipe.arguments
    assert label in _RECIPES
    if isinstance(query := edit.query, XPath) and not all(map(_is_plain, jax.tree.leaves(query.variables))):
        query = _NO_NODE  # it holds nodes of this trace, which the matches describe
    return {
        "query": writer.value(query),
        "recipe": label,
        "arguments": writer.fields(arguments),
        **writer.fields({name: getattr(edit, name) for name in _OPTIONS}),
        "matches": [match._asdict() for match in edit.matches],
    }


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | numbers.Number)


def read(
    file: Path, document: Mapping[str, Any], arrays: Mapping[str, Any], functions: Mapping[str, Any], mesh: Any
) -> list[Edit]:
    try:
        if missing := [name for name in document["functions"] if name not in functions]:
            entries = ", ".join(f"{name!r}: {name if name.isidentifier() else '...'}" for name in missing)
            raise YaxError(f"{file} names code of yours, which a file does not hold. Pass `functions={{{entries}}}`.")
        reader = Reader(arrays, functions, mesh)
        return [_edit(entry, reader) for entry in document["edits"]]
    except YaxError:
        raise
    except Exception as error:
        raise damaged(file, f"{error} is missing" if isinstance(error, KeyError) else error) from error


def _edit(entry: Any, reader: Reader) -> Edit:
    for name in entry.keys() - {"query", "recipe", "arguments", "matches", *_OPTIONS}:
        raise ValueError(f"an edit has no {name!r}")
    if entry["recipe"] not in _RECIPES:
        raise YaxError(f"There is no recipe {entry['recipe']!r} in this release. Upgrade: `pip install -U yax_nb`.")
    query = reader.value(entry["query"])  # in the order of writing, by which shared objects are numbered
    recipe = _RECIPES[entry["recipe"]](**reader.fields(entry["arguments"]))
    options = reader.fields({name: entry[name] for name in _OPTIONS})
    matches = tuple(map(_match, entry["matches"]))
    if not (isinstance(query, str | XPath) and matches and all(type(options[name]) is bool for name in _OPTIONS[:2])):
        raise ValueError("an edit has no query, no matches, or an option that is not true or false")
    return Edit(query, recipe, **options, matches=matches)


def _match(fields: Any) -> Match:
    match: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    is_typed = all(isinstance(match[name], kind) for name, kind in _MATCH.items())
    if not is_typed or not match["patterns"] or any(not each or each.strip("01") for each in match["patterns"]):
        raise ValueError(f"{str(fields)[:200]} is no match")
    return Match(**match)
