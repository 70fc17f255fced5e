"""Turns edits into the content of `edits.json`, and back.

An entry has an edit's query, its recipe by name with its arguments, its options, and its matches. `load` goes by the
matches. The queries have a checksum, so that someone who changes one by hand learns that this does not work.
"""

import json
import numbers
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import jax

from yax_nb._edit.matching.choices import Chosen
from yax_nb._edit.matching.matches import Match, MatchSite
from yax_nb._edit.records import Edit, Recipe
from yax_nb._edit.replacements.donors import Donor
from yax_nb._edit.replacements.modules import NewModule
from yax_nb._edit.replacements.rules import as_recipe
from yax_nb._errors import YaxError
from yax_nb._files.documents import damaged
from yax_nb._files.values import ValueReader, ValueWriter
from yax_nb._query.xpath import XPath
from yax_nb._recipes.catalogue import RECIPES
from yax_nb._rewrites.grouping.group import Group
from yax_nb._trace.frames import Plan

_RECIPES: dict[str, Callable[..., Recipe]] = {"group": Group, "replace": lambda by: as_recipe(by), **RECIPES}
_NO_NODE = "/*[false()]"  # is saved in the place of a query that cannot be
_OPTIONS = ("resize", "missing_ok", "iterations")
# How a file writes `resize`. Its `true` keeps the corner of each weight, on which stored adapters were trained.
_RESIZE: dict[bool | str, bool | str] = {False: False, True: "keep", "force": "force", "corner": True}
UPGRADE = "Upgrade yax_nb: pull your clone of it, and install that again."
_MATCH = get_type_hints(MatchSite) | {"label": str, "patterns": list}  # a file has these side by side


def written(plans: Sequence[Plan]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the document's entries for these edits, and the arrays that the entries name."""
    writer, entries = ValueWriter(), []
    for plan in plans:
        try:
            entries.append(_entry(plan.edit, _recipe_to_save(plan), writer))
        except (YaxError, RecursionError) as error:
            cause = error if isinstance(error, YaxError) else "Something in it holds itself. Pass it without the cycle."
            raise YaxError(f"The edit of {plan.edit.query} cannot be saved. {cause}") from None
    return {"functions": list(writer.functions()), "edits": entries, "queries": _checksum(entries)}, writer.arrays


def functions_in(edits: Sequence[Edit]) -> dict[str, Any]:
    """Returns the user's own code in these edits, by the names that a file has for it."""
    writer = ValueWriter()
    for edit in edits:
        _entry(edit, edit.recipe, writer)
    return writer.functions()


def _recipe_to_save(plan: Plan) -> Recipe:
    """Returns the edit's recipe, or for a rule the recipes that it chose, so that `load` does not need the rule.

    The rule itself is saved if its choices cannot be. It is also saved if they hold code of the user's, unless all of
    that has plain names and the rule has none.
    """
    if plan.chosen is None:
        return plan.edit.recipe
    writer = ValueWriter()
    try:
        _entry(plan.edit, plan.chosen, writer)
    except YaxError:
        return plan.edit.recipe
    needed, rule = writer.functions(), plan.edit.recipe.arguments.get("fn")
    has_name = getattr(rule, "__name__", "").isidentifier()
    if needed and (has_name or not all(name.isidentifier() for name in needed)):
        return plan.edit.recipe
    return plan.chosen


def _entry(edit: Edit, recipe: Recipe, writer: ValueWriter) -> dict[str, Any]:
    """Returns the JSON for one edit. The query is written first, as `_edit` reads it."""
    query = edit.query
    if isinstance(query, XPath) and not all(
        isinstance(x, str | numbers.Number) for x in jax.tree.leaves(query.variables)
    ):
        query = _NO_NODE  # it holds nodes of this trace, which the matches describe
    options = {name: getattr(edit, name) for name in _OPTIONS} | {"resize": _RESIZE[edit.resize or False]}
    return {
        "query": writer.value(query),
        **_recipe_entry(recipe, edit.matches, writer),
        **writer.fields(options),
        "matches": [{**each.site._asdict(), "label": each.label, "patterns": each.patterns} for each in edit.matches],
        **({"every_use": True} if edit.every_use else {}),
        **({"placed": edit.placed} if edit.placed else {}),
    }


def _recipe_entry(recipe: Recipe, matches: Sequence[Match], writer: ValueWriter) -> dict[str, Any]:
    """Returns a recipe's name and arguments as JSON. The choices of a rule become one recipe for each match."""
    if isinstance(recipe, Chosen):
        recipes = [_recipe_entry(recipe.at(match), (), writer) for match in matches]
        return {"recipe": recipe.label, "arguments": {"text": recipe.text, "recipes": recipes}}
    if isinstance(recipe, NewModule | Donor):
        label, arguments = "replace", {"by": recipe.node if isinstance(recipe, Donor) else recipe.module}
    else:
        label, arguments = recipe.label, recipe.arguments
    assert label in _RECIPES
    return {"recipe": label, "arguments": writer.fields(arguments)}


def _checksum(entries: Sequence[Any]) -> int:
    return zlib.crc32(json.dumps([entry["query"] for entry in entries], sort_keys=True).encode())


def read(
    file: Path, document: Mapping[str, Any], arrays: Mapping[str, Any], functions: Mapping[str, Any], mesh: Any
) -> list[Edit]:
    """Returns the edits in a document. `file` is for messages, and `mesh` is where their sharded arrays go."""
    try:
        if missing := [name for name in document["functions"] if name not in functions]:
            entries = ", ".join(f"{name!r}: {name if name.isidentifier() else '...'}" for name in missing)
            raise YaxError(f"{file} names code of yours, which a file does not hold. Pass `functions={{{entries}}}`.")
        if "queries" in document and document["queries"] != _checksum(document["edits"]):
            raise YaxError(
                f"The edits or queries in {file} have been changed by hand, but `load` goes by the saved matches and "
                "weights. Put them back, and make other edits with `sub`."
            )
        reader = ValueReader(arrays, functions, mesh)
        return [_edit(entry, reader) for entry in document["edits"]]
    except YaxError:
        raise
    except Exception as error:
        raise damaged(file, f"{error} is missing" if isinstance(error, KeyError) else error) from error


def _edit(entry: Any, reader: ValueReader) -> Edit:
    """Reads one entry. A malformed one may raise any exception, which `read` reports as damage."""
    if unknown := entry.keys() - {"query", "recipe", "arguments", "matches", "placed", "every_use", *_OPTIONS}:
        raise ValueError(f"an edit has no {unknown.pop()!r}")
    query = reader.value(entry["query"])  # in the order of writing, by which shared objects are numbered
    matches = tuple(map(_match, entry["matches"]))
    recipe = _recipe(entry, matches, reader)
    options = reader.fields({name: entry[name] for name in _OPTIONS})
    if not (isinstance(query, str | XPath) and matches and type(options["missing_ok"]) is bool):
        raise ValueError("an edit has no query, no matches, or an option that is not true or false")
    options["resize"] = {written: value for value, written in _RESIZE.items()}[options["resize"]]
    options |= {"placed": dict(entry.get("placed", {})), "every_use": entry.get("every_use") is True}
    return Edit(query, recipe, **options, matches=matches)


def _recipe(entry: Any, matches: Sequence[Match], reader: ValueReader) -> Recipe:
    label, arguments = entry["recipe"], entry["arguments"]
    if label == Chosen.label:
        pairs = zip(matches, arguments["recipes"], strict=True)
        return Chosen(str(arguments["text"]), {(m.site, m.label): _recipe(each, (), reader) for m, each in pairs})
    if label not in _RECIPES:
        raise YaxError(f"There is no recipe {label!r} in this release. {UPGRADE}")
    return _RECIPES[label](**reader.fields(arguments))


def _match(fields: Any) -> Match:
    site = {name: value for name, value in fields.items() if name not in ("label", "patterns")}
    is_typed = all(isinstance(fields[name], kind) for name, kind in _MATCH.items())
    # A pattern is a string of 0s and 1s, with a digit for each node at the site: 1 if that is edited.
    if not is_typed or not fields["patterns"] or any(not each or each.strip("01") for each in fields["patterns"]):
        raise ValueError(f"{str(fields)[:200]} is no match")
    return Match(MatchSite(**site), fields["label"], tuple(fields["patterns"]))
