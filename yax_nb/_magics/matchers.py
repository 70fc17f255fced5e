"""IPython's matcher API, which came in 8.6, and as much of it as we use for older ones. Colab has 7.34."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

from IPython.core import completer

HAS_MATCHERS = hasattr(completer, "context_matcher")
CompletionContext: TypeAlias = Any
SimpleMatcherResult: TypeAlias = Any


def _completion(text: str, *, type: str) -> Any:
    return SimpleNamespace(text=text, type=type)


SimpleCompletion: Callable[..., Any] = completer.SimpleCompletion if HAS_MATCHERS else _completion
context_matcher: Callable[..., Any] = completer.context_matcher if HAS_MATCHERS else lambda **_: lambda fn: fn


def add_matcher(shell: Any, matcher: Any) -> None:
    if HAS_MATCHERS:
        shell.Completer.custom_matchers.append(matcher)
    else:  # an old matcher sees one word, and cannot silence the others
        shell.Completer.completions = partial(_completions, matcher, shell.Completer.completions)


def remove_matcher(shell: Any, matcher: Any) -> None:
    if HAS_MATCHERS:
        shell.Completer.custom_matchers.remove(matcher)
    elif getattr(shell.Completer.completions, "args", [None])[0] is matcher:
        shell.Completer.completions = shell.Completer.completions.args[1]


def _completions(matcher: Any, others: Any, text: str, offset: int) -> Iterator[Any]:
    *earlier, line = text[:offset].split("\n")
    found = matcher(SimpleNamespace(full_text=text, cursor_line=len(earlier), text_until_cursor=line))
    start = offset - len(found["matched_fragment"])
    for each in found["completions"]:
        yield completer.Completion(start, offset, each.text, type=each.type, signature="")
    if not (found["completions"] and found["suppress"]):
        yield from others(text, offset)
