"""Hooks our completions into IPython: as a matcher since 8.6, and around all others before that. Colab has 7.34."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from IPython.core import completer

# The text that is being completed, the words that may replace it, and what they are.
Offer = tuple[str, list[str], str]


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
