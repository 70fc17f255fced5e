"""Tab completion in `%yax` lines and `%%yax` cells."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.commands import COMMANDS
from yax_nb._magics.core import is_root
from yax_nb._magics.lines import Line, unquoted
from yax_nb._magics.matchers import Offer
from yax_nb._magics.replacements import RECIPES
from yax_nb._magics.result import Result
from yax_nb._magics.rules import CELL_OPTIONS, unfinished_rule
from yax_nb._magics.scope import Scope
from yax_nb._magics.session import Session
from yax_nb._query.completions import completions
from yax_nb._rewrites.grouping.group import NAMED_PATTERNS
from yax_nb._tree.nodes import Mox

_LINE_MAGIC = re.compile(r"\s*(?:[\w.,\s]+=\s*)?%yax\s+(.*)")
_CELL_MAGIC = re.compile(r"\s*%%yax\b(.*)")
_NAMED = re.compile(r"(?:^|\s)-m[\s=]+([^\W\d]\w*)\s")

_NOTHING: Offer = ("", [], "")


def offer_for(typed: str, scope: Scope, session: Session) -> Offer:
    try:
        return _offer(typed, scope, session)
    except YaxError:  # nothing is traced, or the line has a mistake that running it will explain
        return _NOTHING


def _offer(typed: str, scope: Scope, session: Session) -> Offer:
    def mox(line: str) -> Mox | None:
        named = _NAMED.search(line + " ")
        return session.peek(named[1] if named else None, scope)

    if header := _CELL_MAGIC.match(typed):
        if header.end() == len(typed):
            return _option(header[1], CELL_OPTIONS, scope) or _in_python(header[1], scope)
        xpath, python = unfinished_rule(typed[header.end() :])
        if python is None:
            return _in_xpath(xpath, mox(header[1]), scope)
        word = re.search(r"(?<![\w.])\w*\Z", python)
        return _in_replacement(python, word[0]) if word else _NOTHING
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
    if offer := _option(" " + rest, command.known, scope):
        return offer
    if name.lower() in ("use", "diff") and (word := re.search(r"(?:^|\s)(\w*)\Z", rest)):
        return _moxes(word[1], scope)
    if "REPL" in command.takes and any(rest.startswith("->", at) for at, _ in unquoted(rest)):
        return _in_python(rest, scope, RECIPES)
    # The mark stands for the cursor: whichever word swallows it is the one being typed.
    line = Line("%yax", rest + "\0")
    line.take_options(command.known, "")
    if command.takes.startswith(("FILE", "FOLDER")):
        line.take_word()
        line.take_options(command.known, "")
    if not command.takes_xpath:
        return _in_python(rest, scope) if command.takes and line.rest else _NOTHING
    xpath = line.rest or line.options.get("--root") or ""
    return _in_xpath(xpath[:-1], mox(rest), scope) if xpath.endswith("\0") else _NOTHING


def _in_replacement(python: str, word: str) -> Offer:
    """Recipes and their keywords come alone if one fits, since IPython would put `locals` before `lora`."""
    called = re.search(r"(\w+)\((?:[^()]*,)?\s*\w*\Z", python)
    if called and called[1] in RECIPES:
        words = [f"{name}=" for name in inspect.signature(RECIPES[called[1]]).parameters]
        return _starting(word, words, "param" if any(each.startswith(word) for each in words) else "function")
    is_first = python.strip() == word and any(name.startswith(word) for name in RECIPES)
    return _starting(word, [*RECIPES, "node"], "keyword" if is_first else "function")


def _option(text: str, known: Any, scope: Scope) -> Offer | None:
    """For an option's name or value, if the text ends in one."""
    if word := re.search(r"(?<=\s)-[\w-]*\Z", text):
        return _starting(word[0], known, "keyword")
    found = re.search(r"(?<=\s)(-[\w-]+)(=|\s+)([\w.]*)\Z", text)
    option = found and known.get(found[1])
    if not (found and option and option.value) or (option.may_be_bare and found[2] != "="):
        return None
    if found[1] == "-m":
        return _moxes(found[3], scope)
    return _in_python(found[3], scope) if option.value in ("FUNCTION", "DICT", "N", "AXES", "LIST") else None


def _moxes(word: str, scope: Scope) -> Offer:
    names = (name for name, value in scope.own_items() if is_root(value) or type(value) is Result)
    return word, sorted(name for name in names if name.startswith(word)), "instance"


def _in_python(text: str, scope: Scope, more: Iterable[str] = ()) -> Offer:
    """IPython completes no Python in a magic's line."""
    found = re.search(r"(?<![\w.)\]\"'])(?:[^\W\d][\w.]*)?\Z", text)
    if found is None:
        return _NOTHING
    if "." in (word := found[0]):
        endings = [each.rpartition(".")[2] for each in scope.shell.Completer.attr_matches(word)]
        return (last := word.rpartition(".")[2]), [each for each in endings if last or each[:1] != "_"], "property"
    names = {*more, *(name for name, _ in scope.own_items() if name not in scope.shell.user_ns_hidden)}
    return word, sorted(name for name in names if str(name).startswith(word)), "instance"


def _starting(word: str, names: Any, kind: str) -> Offer:
    return word, [name for name in names if name.startswith(word.lower())], kind


def _in_xpath(text: str, mox: Mox | None, scope: Scope) -> Offer:
    if re.search(r"[${]\w*\Z", text):
        return _in_python(text, scope)
    if mox is None:
        return _NOTHING
    text = text.lstrip()
    text = text[1:] if text[:1] in "\"'" else text
    words = completions(text, mox)
    unclosed = re.sub(r""""[^"]*"|'[^']*'""", "", text)
    quoted = re.search(r"""["']([^"']*)\Z""", unclosed)
    return quoted[1] if quoted else re.split(r"[^\w.-]", text)[-1], words, "property"
