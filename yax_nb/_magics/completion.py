"""Tab completion in `%yax` lines and `%%yax` cells."""

import re
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._magics.commands import COMMANDS
from yax_nb._magics.lines import Line
from yax_nb._magics.matchers import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher
from yax_nb._magics.replacements import RECIPES
from yax_nb._magics.rules import CELL_OPTIONS, unfinished_rule
from yax_nb._magics.scope import Scope
from yax_nb._magics.session import Session
from yax_nb._query.hints import completions
from yax_nb._tree.nodes import Mox

_LINE_MAGIC = re.compile(r"\s*(?:[\w.,\s]+=\s*)?%yax\s+(.*)")
_CELL_MAGIC = re.compile(r"\s*%%yax\b(.*)")
_NAMED = re.compile(r"(?:^|\s)-m[\s=]+([^\W\d]\w*)\s")

# The text that is being completed, the words that may replace it, and what they are.
Offer = tuple[str, list[str], str]
_NOTHING: Offer = ("", [], "")


def make_matcher(shell: Any, session: Session) -> Any:
    @context_matcher(identifier="yax_nb", priority=100)
    def matcher(context: CompletionContext) -> SimpleMatcherResult:
        earlier = context.full_text.split("\n")[: context.cursor_line]
        typed = "\n".join([*earlier, context.text_until_cursor])
        try:
            fragment, words, kind = _offer(typed, Scope(shell), session)
        except YaxError:  # nothing is traced, or the line has a mistake that running it will explain
            fragment, words, kind = _NOTHING
        return {
            "completions": [SimpleCompletion(word, type=kind) for word in words],
            "matched_fragment": fragment,
            "suppress": kind != "function",  # recipes stand beside Python's own names
        }

    return matcher


def _offer(typed: str, scope: Scope, session: Session) -> Offer:
    def mox(line: str) -> Mox | None:
        named = _NAMED.search(line + " ")
        return session.peek(named[1] if named else None, scope)

    if header := _CELL_MAGIC.match(typed):
        if header.end() == len(typed):
            return _option(header[1], CELL_OPTIONS)
        xpath, python = unfinished_rule(typed[header.end() :])
        if python is None:
            return _in_xpath(xpath, mox(header[1]))
        word = re.search(r"(?<![\w.])\w*\Z", python)
        return _starting(word[0], [*RECIPES, "node"], "function") if word else _NOTHING
    if not (found := _LINE_MAGIC.fullmatch(typed.rpartition("\n")[2])):
        return _NOTHING
    name, space, rest = found[1].partition(" ")
    if not space:
        return _starting(name, COMMANDS, "magic")
    command = COMMANDS.get(name.lower())
    if command is None:
        return _NOTHING
    if (offer := _option(" " + rest, command.known))[1] or not command.takes_xpath:
        return offer
    # The mark stands for the cursor: whichever word swallows it is the one being typed.
    line = Line("%yax", rest + "\0")
    line.take_options(command.known, "")
    if command.takes.startswith("FILE"):
        line.take_word()
        line.take_options(command.known, "")
    xpath = line.rest or line.options.get("--root") or ""
    return _in_xpath(xpath[:-1], mox(rest)) if xpath.endswith("\0") else _NOTHING


def _option(text: str, known: Any) -> Offer:
    word = re.search(r"(?<=\s)-[\w-]*\Z", text)
    return _starting(word[0], known, "keyword") if word else _NOTHING


def _starting(word: str, names: Any, kind: str) -> Offer:
    return word, [name for name in names if name.startswith(word.lower())], kind


def _in_xpath(text: str, mox: Mox | None) -> Offer:
    if mox is None:
        return _NOTHING
    text = text.lstrip()
    text = text[1:] if text[:1] in "\"'" else text
    words = completions(text, mox)
    unclosed = re.sub(r""""[^"]*"|'[^']*'""", "", text)
    quoted = re.search(r"""["']([^"']*)\Z""", unclosed)
    return quoted[1] if quoted else re.split(r"[^\w.-]", text)[-1], words, "property"
