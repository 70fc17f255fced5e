"""Matches a file's regular expressions in polynomial time. With `re`, twenty characters can take years."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable

Ends = Callable[[str, int], frozenset[int]]  # where a part of a pattern can end, given a text and a start

_MAX_DEPTH = 20
_LITERAL = r"(?:[^\\\[().|*+?{^$]|\\\W)"
_TOKEN = re.compile(
    rf"""(?P<open>\((?:\?(?:[:=!]|P<\w+>))?(?!\?))
    | (?P<repeat>[*+?]|\{{(?:[0-9]+|[0-9]*,[0-9]*)\}})\??(?!\+)
    | (?P<atom>(?:{_LITERAL}(?![*+?{{]))+|{_LITERAL}|[.^$]|\\[AbBdDsSwWZ]|\[\^?\]?(?:[^\]\\]|\\.)*\])
    | [|)]""",
    re.VERBOSE,
)


def matcher(pattern: str) -> Callable[[str], bool]:
    """As `re.compile(pattern).fullmatch`. A `ValueError` for flags, back references and other rarities."""
    tokens: list[re.Match[str]] = []
    position = depth = 0
    while position < len(pattern):
        if not (token := _TOKEN.match(pattern, position)):
            raise ValueError(f"{pattern[position : position + 8]!r} is not supported")
        if (depth := depth + bool(token["open"]) - (token[0] == ")")) > _MAX_DEPTH:
            raise ValueError(f"it has more than {_MAX_DEPTH} nested groups")
        tokens.append(token)
        position = token.end()
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = re.compile(pattern)
            ends = _group(iter(tokens))
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    if not any(token["open"] or token["repeat"] for token in tokens):  # nothing to backtrack over
        return lambda text: bool(compiled.fullmatch(text))
    return lambda text: len(text) in ends(text, 0)


def _group(tokens: Iterable[re.Match[str]]) -> Ends:
    """Takes the tokens up to the closing bracket."""
    branches: list[list[Ends]] = [[]]
    for token in tokens:
        if token[0] == ")":
            break
        if token[0] == "|":
            branches.append([])
        elif token["repeat"]:
            branches[-1].append(_repeat(branches[-1].pop(), token["repeat"]))
        elif token["atom"]:
            branches[-1].append(_atom(re.compile(token[0])))
        elif token[0] in ("(?=", "(?!"):
            branches[-1].append(_lookahead(_group(tokens), token[0] == "(?="))
        else:
            branches[-1].append(_group(tokens))

    @functools.lru_cache(maxsize=1024)
    def ends(text: str, start: int) -> frozenset[int]:
        found: set[int] = set()
        for branch in branches:
            reached = {start}
            for part in branch:
                if not (reached := {end for at in reached for end in part(text, at)}):
                    break
            found |= reached
        return frozenset(found)

    return ends


def _atom(compiled: re.Pattern[str]) -> Ends:
    return lambda text, start: frozenset([found.end()] if (found := compiled.match(text, start)) else [])


def _lookahead(part: Ends, wanted: bool) -> Ends:
    return lambda text, start: frozenset([start] if bool(part(text, start)) == wanted else [])


def _repeat(part: Ends, count: str) -> Ends:
    bounds = {"*": ",", "+": "1,", "?": ",1"}.get(count, count[1:-1]).split(",")
    least, most = int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None

    def ends(text: str, start: int) -> frozenset[int]:
        reached, enough = {start}, len(text) + 1  # further rounds can match only nothing
        for _ in range(min(least, enough)):
            reached = {end for at in reached for end in part(text, at)}
        found = set(reached)
        for _ in range(enough if most is None else most - least):
            if not (reached := {end for at in reached for end in part(text, at)} - found):
                break
            found |= reached
        return frozenset(found)

    return ends
