"""Tells the user of the slips in a query, and of what it may have meant.

`slips.py` proposes fixes without trying them. Here they are run on the tree, several in a row if need be, so that we
can offer a whole query that works. Only if there is none are the untried fixes mentioned.
"""

import contextlib
import itertools
from collections.abc import Iterator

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
    missing_ok = missing_ok or xpath.missing_ok
    told = list(concerns(xpath, mox, missing_ok))
    if is_arm and not (told or missing_ok or run(xpath, mox)[1]):
        told = [f"`{xpath}` matches nothing. {no_match_hint(xpath, mox)}".rstrip()]
    for message in told:
        warn(message)


def concerns(xpath: XPath, mox: Expr, missing_ok: bool = False) -> Iterator[str]:
    """Yields the warnings of `review`, or raises its error."""
    if look_up(xpath.text, mox):
        return
    term, document = xpath._term, document_of(mox)
    # Names that also work as XPath are read so, which finds only the root's children.
    if isinstance(term, syntax.Names) and (children := document.as_path(term)):
        deeper = {each for name in term.names for each in document.called(name)}.difference(children)
        if deeper and "/" not in xpath.text:
            anywhere, here = (" | ".join(start + name for name in term.names) for start in ("//", "./"))
            yield (
                f"`{xpath}` is XPath for the root's own children, and leaves out {len(deeper)} more below them. "
                f"Write `{anywhere}` for all, or `{here}` for just these."
            )
        return
    # Look in the whole tree: a name that is missing only from this subtree is no misspelling.
    slips = [slip for slip in slips_in(xpath, document_of(mox._root)) if slip.gravity > Gravity.HINT]
    if slips and slips[0].gravity == Gravity.ERROR:
        raise QueryError(f"`{xpath}`: {_advice(xpath, mox, slips)}")
    if slips and not missing_ok:
        yield f"`{xpath}`: {_advice(xpath, mox, slips)}"


def no_match_hint(query: str | XPath, mox: Expr) -> str:
    """Returns sentences on what a query that matched nothing may have meant, or '' if nothing comes to mind."""
    xpath = checked(query, {})
    return _advice(xpath, mox, slips_in(xpath, document_of(mox)))


def _advice(xpath: XPath, mox: Expr, slips: list[Slip]) -> str:
    """Returns the message: whole queries that work, or else the gravest slips and what there is to choose from."""
    if repairs := _repaired(xpath, mox):
        first_reasons = next(iter(repairs.values()))
        return " ".join(dict.fromkeys(first_reasons)) + did_you_mean(repairs)
    sentences = list(dict.fromkeys(f"{slip.reason}{did_you_mean(slip.fixes)}" for slip in slips))
    choices = dict.fromkeys(slip.otherwise for slip in slips[:3] if not slip.fixes)
    return " ".join(sentences[:3]) + "".join(choices)


def _repaired(xpath: XPath, mox: Expr) -> dict[str, tuple[str, ...]]:
    """Returns the queries that work after the fewest changes, each with the reasons for those."""
    # Search breadth first. A level holds the texts that are the same number of changes away from the query.
    level: dict[str, tuple[str, ...]] = {xpath.text.strip(): ()}
    parsed = {text: XPath(text, **xpath._offered) for text in level}  # all texts so far
    while level:
        following: dict[str, tuple[str, ...]] = {}
        for text, reasons in level.items():
            for reason, new in _changes(parsed[text], mox):
                if new not in parsed and len(parsed) <= _MOST_TRIES:
                    with contextlib.suppress(QueryError):  # a fix may not even parse
                        parsed[new] = XPath(new, **xpath._offered)
                        following[new] = (*reasons, reason)
        working = (text for text in following if _works(parsed[text], mox))
        if found := {text: following[text] for text in itertools.islice(working, _MOST_OFFERS)}:
            return found
        level = following
    return {}


def _works(xpath: XPath, mox: Expr) -> bool:
    """Returns whether a query matches something and has nothing to warn of.

    One that has gained a variable with no value cannot be tried, and passes.
    """
    if xpath.variables.keys() != set(xpath.variable_names):
        return True
    try:
        return run(xpath, mox)[1] != [] and not any(slip.gravity for slip in slips_in(xpath, document_of(mox)))
    except QueryError:
        return False


def _changes(xpath: XPath, mox: Expr) -> Iterator[tuple[str, str]]:
    """Yields a reason and a new text for each fix of the gravest slip that has some, or else for two guesses."""
    text = xpath.text
    if slip := next((slip for slip in slips_in(xpath, document_of(mox)) if slip.fixes), None):
        yield from ((slip.reason, new) for new in slip.fixes.values())
        return
    # `//Dense[3]` may mean `(//Dense)[3]`.
    for found in find(r"(?<=[\w*\]])\[\s*(\d+)\s*\]", text):
        yield "Without round brackets, a position counts within each parent.", counted_over_all(text, found, found[1])
    # A single slash, or a name at the very start, may mean `//`.
    for found in find(r"(?<!/)/(?=[\w*])|^(?=[^\W\d])(?![\w-]+\()", text):
        yield "Only `//` searches at every depth.", spliced(text, found, "//")


def value_hint(xpath: XPath) -> str:
    """Returns advice for a query that gives True or False but was meant to give nodes, and "" for any other.

    Those are `//a or //b` for `//a | //b`, and CSS's `a > b` for `//a/b`.
    """
    text = xpath.text.strip()
    match xpath._term:
        case syntax.Chain(("or" | "and", *_), paths) if all(map(_is_path_to_nodes, paths)):
            joints, new = r"\s*(?<![\w@$/:.-])(?:or|and)(?![\w.-])\s*", " | "
        case syntax.Compare(">", left, right) if _is_path_to_nodes(left) and _is_path_to_nodes(right):
            joints, new = r"\s*>\s*/*", "/"
        case _:
            return ""
    # Go from right to left, so that the offsets of the remaining matches stay valid.
    for found in reversed(list(find(joints, text))):
        if is_outside_brackets(text, found.start()):
            is_relative = new != "/" and not text.startswith(("/", "(", "$"), found.end())
            text = spliced(text, found, f"{new}//" if is_relative else new)
    text = text if text.startswith(("/", "(", "$", ".")) else f"//{text}"
    return f"`{xpath}` only gives True or False. For the nodes, write `{text}`."


def _is_path_to_nodes(term: syntax.Term) -> bool:
    return syntax.type_of(term) == "nodes" and not syntax.gives_attributes(term)
