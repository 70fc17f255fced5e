"""Tells the user of the slips in a query, and what it may have meant. A query is offered once it is seen to work."""

import itertools
from collections.abc import Iterator
from typing import Any

from yax_nb._errors import QueryError, warn
from yax_nb._query.advice.slips import Gravity, Slip, slips_in
from yax_nb._query.engine.document import document_of
from yax_nb._query.language import syntax
from yax_nb._query.language.rewriting import counted_over_all, find, is_outside_brackets, spliced
from yax_nb._query.language.tokens import did_you_mean
from yax_nb._query.xpath import XPath, checked, look_up, run
from yax_nb._tree.nodes import Expr

_MOST_TRIES, _MOST_OFFERS = 24, 3


def review(xpath: XPath, mox: Expr, *, missing_ok: bool = False, is_arm: bool = False) -> None:
    """Refuses a query that cannot be right, and warns of a part that matches nothing in the whole tree.

    `is_arm` says that it is one of several in a list, so that nothing else would show if it matched nothing.
    """
    told = list(concerns(xpath, mox, missing_ok := missing_ok or xpath.missing_ok))
    if is_arm and not (told or missing_ok or run(xpath, mox)[1]):
        told = [f"`{xpath}` matches nothing. {no_match_hint(xpath, mox)}".rstrip()]
    for message in told:
        warn(message)


def concerns(xpath: XPath, mox: Expr, missing_ok: bool = False) -> Iterator[str]:
    """Yields the warnings of `review`, or raises its error."""
    if look_up(xpath.text, mox):
        return
    term, document = xpath._term, document_of(mox)
    if isinstance(term, syntax.Names) and (near := document.as_path(term)):
        more = {each for name in term.names for each in document.called(name)}.difference(near)
        if more and "/" not in xpath.text:
            anywhere, here = (" | ".join(start + name for name in term.names) for start in ("//", "./"))
            yield (
                f"`{xpath}` is XPath for the root's own children, and leaves out {len(more)} more below them. "
                f"Write `{anywhere}` for all, or `{here}` for just these."
            )
        return
    slips = [slip for slip in slips_in(xpath, document_of(mox._root)) if slip.gravity > Gravity.HINT]
    if slips and slips[0].gravity == Gravity.ERROR:
        raise QueryError(f"`{xpath}`: {_advice(xpath, mox, slips)}")
    if slips and not missing_ok:
        yield f"`{xpath}`: {_advice(xpath, mox, slips)}"


def no_match_hint(selection: Any, mox: Expr) -> str:
    """Returns sentences on what a selection that matched nothing may have meant, or '' if nothing comes to mind."""
    if isinstance(selection, list | tuple):
        return " ".join(no_match_hint(each, mox) for each in selection[:2])
    if not isinstance(selection, str | XPath):
        return ""
    xpath = checked(selection, {})
    return _advice(xpath, mox, slips_in(xpath, document_of(mox)))


def _advice(xpath: XPath, mox: Expr, slips: list[Slip]) -> str:
    if found := _repaired(xpath, mox):
        reasons = dict.fromkeys(next(iter(found.values())))
        return " ".join(reasons) + did_you_mean(found)
    said = (f"{slip.reason}{did_you_mean(slip.fixes)}" for slip in slips)
    lists = (slip.otherwise for slip in slips[:3] if not slip.fixes)
    return " ".join(list(dict.fromkeys(said))[:3]) + "".join(dict.fromkeys(lists))


def _repaired(xpath: XPath, mox: Expr) -> dict[str, tuple[str, ...]]:
    """Returns the queries that work after the fewest changes, each with the reasons for those."""
    level: dict[str, tuple[str, ...]] = {xpath.text.strip(): ()}
    seen = set(level)
    while level:
        following: dict[str, tuple[str, ...]] = {}
        for text, reasons in level.items():
            for reason, new in _changes(XPath(text, **xpath._offered), mox):
                if new not in seen and len(seen) <= _MOST_TRIES and _parses(new):
                    seen.add(new)
                    following[new] = (*reasons, reason)
        working = (text for text in following if _works(XPath(text, **xpath._offered), mox))
        if found := {text: following[text] for text in itertools.islice(working, _MOST_OFFERS)}:
            return found
        level = following
    return {}


def _parses(text: str) -> bool:
    try:
        return bool(XPath(text))
    except QueryError:
        return False


def _works(xpath: XPath, mox: Expr) -> bool:
    """A query that has gained a variable with no value cannot be tried, and passes."""
    if xpath.variables.keys() != set(xpath.variable_names):
        return True
    try:
        return run(xpath, mox)[1] != [] and not any(slip.gravity for slip in slips_in(xpath, document_of(mox)))
    except QueryError:
        return False


def _changes(xpath: XPath, mox: Expr) -> Iterator[tuple[str, str]]:
    """Yields the fixes of the gravest slip that has some. Only without one is it worth guessing."""
    text = xpath.text
    if slip := next((slip for slip in slips_in(xpath, document_of(mox)) if slip.fixes), None):
        yield from ((slip.reason, new) for new in slip.fixes.values())
        return
    for found in find(r"(?<=[\w*\]])\[\s*(\d+)\s*\]", text):
        yield "Without round brackets, a position counts within each parent.", counted_over_all(text, found, found[1])
    for found in find(r"(?<!/)/(?=[\w*])|^(?=[^\W\d])(?![\w-]+\()", text):
        yield "Only `//` searches at every depth.", spliced(text, found, "//")


def value_hint(xpath: XPath) -> str:
    """For a query that gives True or False, and looks as if it were to give nodes."""
    text = xpath.text.strip()
    match xpath._term:
        case syntax.Chain(("or" | "and", *_), paths) if all(map(_is_path_to_nodes, paths)):
            joints, new = r"\s*(?<![\w@$/:.-])(?:or|and)(?![\w.-])\s*", " | "
        case syntax.Compare(">", left, right) if _is_path_to_nodes(left) and _is_path_to_nodes(right):
            joints, new = r"\s*>\s*/*", "/"
        case _:
            return ""
    for found in reversed(list(find(joints, text))):
        if is_outside_brackets(text, found.start()):
            is_relative = new != "/" and not text.startswith(("/", "(", "$"), found.end())
            text = spliced(text, found, new + "//" * is_relative)
    text = text if text.startswith(("/", "(", "$", ".")) else f"//{text}"
    return f"`{xpath}` only gives True or False. For the nodes, write `{text}`."


def _is_path_to_nodes(term: syntax.Term) -> bool:
    return syntax.type_of(term) == "nodes" and not syntax.gives_attributes(term)
