"""What a query that matches nothing may have meant. A whole query is offered only once it is seen to match."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from yax_nb._errors import QueryError
from yax_nb._query import syntax
from yax_nb._query.document import Document, document_of
from yax_nb._query.rewriting import counted_over_all, find, spliced
from yax_nb._query.syntax import Compare, Const, FunctionTerm, Path, Step
from yax_nb._query.texts import spellings, text_of
from yax_nb._query.tokens import did_you_mean, nearest
from yax_nb._query.xpath import XPath, run
from yax_nb._tree.naming import ALIASES, kind_of, quote
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text

MAX_VALUES, MAX_KINDS = 6, 10
_MOST_TRIES, _MOST_OFFERS = 24, 3
# What the libraries call one thing, and the primitives that stand for functions which leave no node.
_SYNONYMS = tuple(
    names.split()
    for names in (
        "Dense Linear DenseGeneral LinearGeneral",
        "Conv Conv1d Conv2d Conv3d",
        "ConvTranspose ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        "Embed Embedding",
        "MultiHeadDotProductAttention MultiHeadAttention SelfAttention",
        "max_pool MaxPool MaxPool1d MaxPool2d reduce_window_max",
        "avg_pool AvgPool AvgPool1d AvgPool2d reduce_window_sum",
        "matmul dot einsum dot_general",
    )
)


class _Slip(NamedTuple):
    reason: str
    fixes: Mapping[str, str] = {}  # each new part, and the whole query with it
    otherwise: str = ""  # said if no whole query is found


def no_match_hint(selection: Any, mox: Expr) -> str:
    """Sentences on what a query that matched nothing may have meant, or '' if nothing comes to mind."""
    if not isinstance(selection, str | XPath):
        return ""
    xpath, document = selection if isinstance(selection, XPath) else XPath(selection), document_of(mox)
    if found := _repaired(xpath, mox):
        reasons = dict.fromkeys(next(iter(found.values())))
        return " ".join(reasons) + did_you_mean(found)
    slips = _slips(xpath, document)
    said = (f"{slip.reason}{did_you_mean(slip.fixes) or slip.otherwise}" for slip in slips)
    return " ".join(list(dict.fromkeys(said))[:3])


def _repaired(xpath: XPath, mox: Expr) -> dict[str, tuple[str, ...]]:
    """The queries that match after the fewest changes, each with the reasons for those."""
    level: dict[str, tuple[str, ...]] = {xpath.text.strip(): ()}
    seen = set(level)
    while level:
        following: dict[str, tuple[str, ...]] = {}
        for text, reasons in level.items():
            for reason, new in _changes(text, document_of(mox), xpath._offered):
                if new not in seen and len(seen) <= _MOST_TRIES and _parses(new):
                    seen.add(new)
                    following[new] = (*reasons, reason)
        working = (text for text in following if _works(XPath(text, **xpath.variables), mox))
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
    """The value of a variable that the query did not use is not known, so one that gains such a variable passes."""
    if xpath.variables.keys() != set(xpath.variable_names):
        return True
    found = run(xpath, mox)[1]
    return isinstance(found, list) and bool(found)


def _changes(text: str, document: Document, variables: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The fixes of the first slip that has some. Only without one is it worth guessing."""
    xpath = XPath(text, **dict.fromkeys(variables))
    if slip := next((slip for slip in _slips(xpath, document) if slip.fixes), None):
        yield from ((slip.reason, new) for new in slip.fixes.values())
        return
    for found in find(r"(?<=[\w*\]])\[\s*(\d+)\s*\]", text):
        yield "Without round brackets, a position counts within each parent.", counted_over_all(text, found, found[1])
    for found in find(r"(?<!/)/(?=[\w*])|^(?=[^\W\d])", text):
        yield "Only `//` searches at every depth.", spliced(text, found, "//")


def _slips(xpath: XPath, document: Document) -> Iterator[_Slip]:
    text, explained = xpath.text.strip(), list[Step]()
    for part in syntax.parts(xpath._term):
        match part:
            case Compare(_, Path(_, (*_, Step("attribute", name))), Path(None, (Step("child", word) as step,))):
                explained.append(step)
                yield _bare_word(text, part.operator, name, word, document, word in xpath._offered)
            case Compare("=", Path(_, (*_, Step("attribute", name))), Const(value)):
                if name in document.attribute_names:
                    yield from _value_slip(text, name, value, document)
            case FunctionTerm("is-a", (Const(str() as name),)):
                if name.rpartition(".")[2] not in document.class_names:
                    near = nearest(name, document.class_names)
                    yield _Slip(f"No module is a `{name}`.", {new: _requoted(text, name, new) for new in near})
            case FunctionTerm("is-a", (Path(None, (Step("child", word) as step,)),)):
                explained.append(step)
                yield _Slip("The name needs quotes.", _renamed(text, word, [f'"{word}"'], r"(is-a\s*\(\s*)"))
            case Step("attribute", name) if name not in ("*", "node()", *document.attribute_names):
                near = [f"@{each}" for each in nearest(name, document.attribute_names)]
                yield _Slip(f"No node has `@{name}`.", _renamed(text, f"@{name}", near))
            case Step(axis, name) if axis != "attribute" and name != "*" and not name.endswith(")"):
                if name not in document.names and part not in explained:
                    yield _name_slip(text, name, document)
    for found in find(r"(?<=[\w*\])])\[\s*(0|-\d{1,9})\s*\]", text):
        test = "1" if (back := -int(found[1])) == 0 else "last()" if back == 1 else f"last() - {back - 1}"
        new = counted_over_all(text, found, test)
        yield _Slip("Positions start at `[1]`, and the last is `[last()]`.", {new: new})


def _renamed(text: str, old: str, news: Iterable[str], before: str = r"()(?<![\w.@$-])") -> dict[str, str]:
    found = next(find(rf"{before}{re.escape(old)}(?![\w.(-])", text), None)
    return {new: spliced(text, found, text[found.start() : found.end(1)] + new) for new in news} if found else {}


def _requoted(text: str, old: str, new: str) -> str:
    return re.sub(rf"""(["']){re.escape(old)}\1""", lambda _: quote(new), text)


def _bare_word(text: str, operator: str, name: str, word: str, document: Document, is_variable: bool) -> _Slip:
    values, before = document.values(name), r"([=<>]\s*)"
    is_text = operator in ("=", "!=") and not (values and all(isinstance(each, int | float) for each in values))
    if word in map(text_of, values) or (is_text and not is_variable):
        return _Slip("Text needs quotes.", _renamed(text, word, [f'"{word}"'], before))
    passing = "" if is_variable else f", and `{word}=...` passed with the query"
    return _Slip(f"A variable needs a `$`{passing}.", _renamed(text, word, [f"${word}"], before))


def _name_slip(text: str, name: str, document: Document) -> _Slip:
    reason, (head, _, last) = f"Nothing is called `{name}`.", name.rpartition(".")
    kinds = document.names.keys() - ALIASES
    near = nearest(last, kinds)
    in_other_case = [each for each in near if each.lower() == last.lower()]
    alike = [each for names in _SYNONYMS if last.lower() in map(str.lower, names) for each in names if each in kinds]
    paths = {path_text(node._setting.path) for node in document.nodes if node._module_ty} if head else ()
    if any(node.name == name for node in document.nodes):
        near = [*in_other_case, f'*[@name="{name}"]']
    elif name in document.attribute_names:
        near = [*in_other_case, f"@{name}"]
    elif (path := name.replace(".", "/")) in paths:
        near = [f'module_call[@path="{path}"][not(@helper)]']
    elif head and (head.partition(".")[0] in kinds or last in document.attribute_names):
        reason = "Steps are joined by slashes, not by dots."
        near = [f"{head}/@{last}" if last in document.attribute_names else f"{head}//{last}"]
    else:
        near = in_other_case or alike or near
        if last == "attention":
            reason += ' `yax.group("attention", mox)` makes such nodes.'
        elif last.islower() and not in_other_case and (alike or not near):
            reason += f" If that is a plain function, `yax.group({name}, mox)` makes nodes of its calls."
    return _Slip(reason, _renamed(text, name, near), _kinds_here(document))


def _kinds_here(document: Document) -> str:
    calls = (node for node in document.nodes[2:] if node.tag in ("module_call", "function_call"))
    kinds = list(dict.fromkeys(map(kind_of, sorted(calls, key=lambda node: node._module_ty is None))))
    kinds = [f"`{kind}`" for kind in kinds or map(kind_of, document.nodes[2:]) if kind in document.names]
    return f" There are: {_some(list(dict.fromkeys(kinds)), MAX_KINDS)}." if kinds else ""


def _some(texts: list[str], most: int) -> str:
    return ", ".join(texts[:most]) + (", …" if len(texts) > most else "")


def _value_slip(text: str, name: str, value: Any, document: Document) -> Iterator[_Slip]:
    texts = list(map(text_of, document.values(name)))
    if texts and not set(spellings(value, name)) & set(texts):
        reason, fixes = f"No `@{name}` is {value!r}.", {}
        if isinstance(value, str):
            fixes = {new: _requoted(text, value, new) for new in nearest(value, texts)}
        elif isinstance(value, tuple) and set(spellings(list(value), name)) & set(texts):
            reason, new = f"{reason} For any of several values, write a list.", f"@{name}={list(value)}"
            found = next(find(rf"@{re.escape(name)}\s*=\s*\([^()]*\)", text), None)
            fixes = {new: spliced(text, found, new)} if found else {}
        yield _Slip(reason, fixes, f" It takes: {_some(texts, MAX_VALUES)}.")
