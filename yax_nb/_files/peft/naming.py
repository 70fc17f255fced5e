"""Pairs the dotted names of our layers with PyTorch's.

The user's `names` says how (`translated`). Without it, `load` lets the two differ by a prefix (`by_suffix`).
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from yax_nb._errors import EditError

Names = Mapping[str, str] | Callable[[str], str] | None
_EXAMPLE = '`names={"^layers": "model.layers"}`'


def some(items: Iterable[str]) -> str:
    """Returns the first few items in sorted order, for a message."""
    ordered = sorted(items)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")


def translated(ours: Iterable[str], names: Names) -> dict[str, str]:
    """Returns PyTorch's name for each of ours. The replacements of a dict are all made, in its order."""
    if not (names is None or callable(names) or isinstance(names, Mapping)):
        raise EditError(f"`names` is a function or a dict of replacements, such as {_EXAMPLE}, not {names!r:.60}.")
    found, sources = {}, defaultdict(list)
    for own in ours:
        name = names(own) if callable(names) else _replaced(own, names or {})
        if not isinstance(name, str):
            raise EditError(f"`names` gives {name!r:.60} for {own}. Return a dotted name, which may be the same.")
        found[own] = name
        sources[name].append(own)
    for name, several in sources.items():
        if len(several) > 1:
            raise EditError(f"`names` takes {some(several)} to one name, {name}. Give each layer its own.")
    return found


def _replaced(name: str, replacements: Mapping[str, str]) -> str:
    for pattern, replacement in replacements.items():
        try:
            name = re.sub(pattern, replacement, name)
        except (re.error, TypeError) as error:
            raise EditError(
                f"In `names`, {pattern!r}: {replacement!r} is no pattern and replacement: {error}."
            ) from None
    return name


def by_suffix(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Returns PyTorch's name for each of ours: one of `theirs` that differs only by a prefix, or else its own."""
    ending: dict[str, list[str]] = defaultdict(list)  # our names, by each of their suffixes
    for own in ours:
        for suffix in _suffixes(own):
            ending[suffix].append(own)
    found: dict[str, str] = {}
    for name in sorted(theirs):
        # Best is the same name, then ours that end in it, and last the longest of ours that it ends in.
        fitting = [name] if name in ours else ending.get(name) or [x for x in _suffixes(name) if x in ours][:1]
        if len(fitting) > 1:
            raise EditError(f"The adapter's {name} may be {some(fitting)} here. Say which, as in {_EXAMPLE}.")
        for own in fitting:
            if found.setdefault(own, name) != name:
                raise EditError(
                    f"Both {found[own]} and {name} of the adapter end like {own} here. Trace the class that it was "
                    f"trained on, or say which is meant, as in {_EXAMPLE}."
                )
    return {own: found.get(own, own) for own in ours}


def _suffixes(name: str) -> list[str]:
    """Returns `a.b.c`, `b.c` and `c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def unknown_layers(theirs: Collection[str], known: Collection[str]) -> EditError:
    """Returns the error for an adapter on layers that this trace lacks."""
    near = "".join(f"The nearest is {own}. " for own in difflib.get_close_matches(min(theirs)[:200], known, n=1))
    return EditError(
        f"The adapter is for {some(theirs)}, and this trace calls no layer by that name. {near}Trace the class that "
        "the adapter was trained on, in a call that runs these layers. If PyTorch has other names for them, as "
        f"Transformers 5 has for ViT, DINOv2, BEiT and CLIP, take ours to those, as in {_EXAMPLE}."
    )
