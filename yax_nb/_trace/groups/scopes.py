"""The user's `jax.named_scope`s as groups."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

from yax_nb._trace.frames import Hit
from yax_nb._trace.groups.regrouping import Occurrence, Port, bare, positional
from yax_nb._trace.groups.units import Units


def scopes_in(body: Units, units: Sequence[int], weights: Container[Any] = (), depth: int = 0) -> Iterator[Occurrence]:
    """Yields the outermost scopes among these units. Each takes what it reads as its arguments, but for `weights`."""
    # Each `with` makes an entry of its own, so like scopes that follow each other stay apart.
    for entry, run in itertools.groupby(units, lambda unit: [*map(id, body.scopes(unit)[depth : depth + 1])]):
        if entry:
            inside = list(run)
            name, members = body.scopes(inside[0])[depth].name, set(inside)
            given = [Port([var]) for var in body.reads(members) if var not in weights]
            made = [Port([var]) for var in body.gives(members)]
            found = Occurrence(body, members, name, given, positional, made, bare(len(made)))
            found.inner = list(scopes_in(body, inside, weights, depth + 1))
            if all(map(body.transforms, inside)):
                found.refusal = refuse_functions
            yield found


def refuse_functions(hit: Hit) -> str | None:
    if getattr(hit.action.ungated, "source", None) is None:
        return None
    return (
        "it runs under a `jax.vmap` that its own caller applies, so your function would see whole batches. Trace "
        "the function of one example, and map the edited Mox"
    )
