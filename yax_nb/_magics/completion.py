"""Tab completion in `%yax` lines and `%%yax` cells.

`offer_for` works out from the text before the cursor whether that is in a command, an option, a query or Python.
`add_matcher` hooks it into IPython. Completion never traces: a Mox that is known to be outdated offers nothing.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from IPython.core import completer

from yax_nb._errors import YaxError
from yax_nb._magics.cell.result import Result
from yax_nb._magics.following.core import is_root
from yax_nb._magics.line.commands import COMMANDS
from yax_nb._magics.parsing.lines import Line, Option, unquoted
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.parsing.replacements import RECIPES
from yax_nb._magics.parsing.rules import CELL_OPTIONS, unfinished_rule
from yax_nb._magics.session import Session
from yax_nb._query.advice.completions import completions
from yax_nb._rewrites.grouping.group import NAMED_PATTERNS
from yax_nb._tree.nodes import Mox

_LINE_MAGIC = re.compile(r"\s*(?:[\w.,\s]+=\s*)?%yax\s+(.*)")
_CELL_MAGIC = re.compile(r"\s*%%yax\b(.*)")
_NAMED = re.compile(r"(?:^|\s)-m[\s=]+([^\W\d]\w*)\s")

# The text that is being completed, the words that may replace it, and IPython's name for their kind.
# An offer of the kind "function" is shown beside IPython's own completions. Any other replaces them.
Offer = tuple[str, list[str], str]
_NOTHING: Offer = ("", [], "")


def offer_for(typed: str, namespace: Namespace, session: Session) -> Offer:
    """Returns the completions for `typed`, which is the cell up to the cursor."""
    try:
        return _offer(typed, namespace, session)
    except YaxError:  # nothing is traced, or the line has a mistake that running it will explain
        return _NOTHING


def _offer(typed: str, namespace: Namespace, session: Session) -> Offer:
    def mox(line: str) -> Mox | None:
        named = _NAMED.search(line + " ")
        return session.peek(named[1] if named else None, namespace)

    # In a `%%yax` cell, the cursor is in the first line or on one side of a rule's arrow.
    if header := _CELL_MAGIC.match(typed):
        if header.end() == len(typed):
            return _option(header[1], CELL_OPTIONS, namespace) or _in_python(header[1], namespace)
        xpath, python = unfinished_rule(typed[header.end() :])
        if python is None:
            return _in_xpath(xpath, mox(header[1]), namespace)
        word = re.search(r"(?<![\w.])\w*\Z", python)
        return _in_replacement(python, word[0]) if word else _NOTHING
    # In a `%yax` line come the command, its options, and then a query or Python.
    if not (found := _LINE_MAGIC.fullmatch(typed.rpartition("\n")[2])):
        return _NOTHING
    name, space, rest = found[1].partition(" ")
    if not space:
        return _starting(name, COMMANDS, "magic")
    command = COMMANDS.get(name.lower())
    if command is None:
        return _NOTHING
    if name.lower() == "group" and (word := re.fullmatch(r"\s*(?:-m[\s=]+\w+\s+)?(\w*)", rest)):
        return _starting(word[1], NAMED_PATTERNS, "function")
    if offer := _option(" " + rest, command.known, namespace):
        return offer
    if name.lower() in ("use", "diff") and (word := re.search(r"(?:^|\s)(\w*)\Z", rest)):
        return _moxes(word[1], namespace)
    if "REPL" in command.takes and any(rest.startswith("->", at) for at, _ in unquoted(rest)):
        return _in_python(rest, namespace, RECIPES)
    # The mark stands for the cursor: whichever word swallows it is the one being typed.
    line = Line("%yax", rest + "\0")
    line.take_options(command.known, "")
    if command.takes.startswith(("FILE", "FOLDER")):
        line.take_word()
        line.take_options(command.known, "")
    if not command.takes_xpath:
        return _in_python(rest, namespace) if command.takes and line.rest else _NOTHING
    xpath = line.rest or line.options.get("--root") or ""
    return _in_xpath(xpath[:-1], mox(rest), namespace) if xpath.endswith("\0") else _NOTHING


def _in_replacement(python: str, word: str) -> Offer:
    """Completes the right side of a rule, which ends in `word`.

    Recipes and their keywords come alone if one fits, since IPython would put `locals` before `lora`.
    """
    called = re.search(r"(\w+)\((?:[^()]*,)?\s*\w*\Z", python)
    if called and called[1] in RECIPES:
        words = [f"{name}=" for name in inspect.signature(RECIPES[called[1]]).parameters]
        return _starting(word, words, "param" if any(each.startswith(word) for each in words) else "function")
    is_first = python.strip() == word and any(name.startswith(word) for name in RECIPES)
    return _starting(word, [*RECIPES, "node"], "keyword" if is_first else "function")


def _option(text: str, known: Mapping[str, Option], namespace: Namespace) -> Offer | None:
    """Completes an option's name or value. Returns None if the text ends in neither."""
    if word := re.search(r"(?<=\s)-[\w-]*\Z", text):
        return _starting(word[0], known, "keyword")
    found = re.search(r"(?<=\s)(-[\w-]+)(=|\s+)([\w.]*)\Z", text)
    option = known.get(found[1]) if found else None
    if not (found and option and option.value) or (option.may_be_bare and found[2] != "="):
        return None
    if found[1] == "-m":
        return _moxes(found[3], namespace)
    return _in_python(found[3], namespace) if option.value in ("FUNCTION", "DICT", "N", "AXES", "LIST") else None


def _moxes(word: str, namespace: Namespace) -> Offer:
    """Offers the variables that hold a Mox or a `%%yax` result."""
    names = (name for name, value in namespace.own_items() if is_root(value) or type(value) is Result)
    return word, sorted(name for name in names if name.startswith(word)), "instance"


def _in_python(text: str, namespace: Namespace, more: Iterable[str] = ()) -> Offer:
    """Completes a variable, an attribute or one of `more`, since IPython completes no Python in a magic's line."""
    found = re.search(r"(?<![\w.)\]\"'])(?:[^\W\d][\w.]*)?\Z", text)
    if found is None:
        return _NOTHING
    if "." in (word := found[0]):
        endings = [each.rpartition(".")[2] for each in namespace.shell.Completer.attr_matches(word)]
        last = word.rpartition(".")[2]
        return last, [each for each in endings if last or not each.startswith("_")], "property"
    names = {*more, *(name for name, _ in namespace.own_items() if name not in namespace.shell.user_ns_hidden)}
    return word, sorted(name for name in names if str(name).startswith(word)), "instance"


def _starting(word: str, names: Iterable[str], kind: str) -> Offer:
    return word, [name for name in names if name.startswith(word.lower())], kind


def _in_xpath(text: str, mox: Mox | None, namespace: Namespace) -> Offer:
    """Completes a query from the tree, or a variable after `$` or `{`."""
    if re.search(r"[${]\w*\Z", text):
        return _in_python(text, namespace)
    if mox is None:
        return _NOTHING
    text = re.sub(r"""^\s*["']?""", "", text)  # the whole query may stand in quotes
    # Inside a string that is still open, all of that string is being completed.
    unclosed = re.sub(r""""[^"]*"|'[^']*'""", "", text)
    quoted = re.search(r"""["']([^"']*)\Z""", unclosed)
    return quoted[1] if quoted else re.split(r"[^\w.-]", text)[-1], completions(text, mox), "property"


# Hooks our completions into IPython: as a matcher since 8.6, and around all others before that. Colab has 7.34.


def add_matcher(completers: Any, offer: Callable[[str], Offer]) -> Callable[[], None]:
    """Has a shell's `Completer` call `offer` with the text before the cursor. Returns a function that undoes that."""
    if not hasattr(completer, "context_matcher"):
        return _wrap_completions(completers, offer)

    @completer.context_matcher(identifier="yax_nb", priority=100)
    def matcher(context: Any) -> Any:
        earlier = context.full_text.split("\n")[: context.cursor_line]
        fragment, words, kind = offer("\n".join([*earlier, context.text_until_cursor]))
        return {
            "completions": [completer.SimpleCompletion(word, type=kind) for word in words],
            "matched_fragment": fragment,
            "suppress": kind != "function",  # recipes stand beside Python's own names
        }

    completers.custom_matchers.append(matcher)
    return partial(completers.custom_matchers.remove, matcher)


def _wrap_completions(completers: Any, offer: Callable[[str], Offer]) -> Callable[[], None]:
    """An old matcher sees one word and cannot silence the others, so this wraps the method that runs them all."""
    others = completers.completions

    def completions(text: str, offset: int) -> Iterator[Any]:
        fragment, words, kind = offer(text[:offset])
        for word in words:
            yield completer.Completion(offset - len(fragment), offset, word, type=kind, signature="")
        if not words or kind == "function":
            yield from others(text, offset)

    def undo() -> None:
        if completers.completions is completions:
            completers.completions = others

    completers.completions = completions
    return undo
