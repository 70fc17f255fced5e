"""`fit`: look at the peak, make the cheapest edit that lowers it, and look again.

The search is greedy, because each look costs a compilation. An attempt is a small record, `Edits`, from which `_make`
builds the Mox anew. So the rewrites always come before the checkpoints, in whatever order they were chosen.
"""

import functools
import itertools
import math
import numbers
import re
import warnings
from typing import Any, NamedTuple

import jax

from yax_nb._analyse.calls import Grads, is_inexact
from yax_nb._analyse.compiled.cards import card_named
from yax_nb._analyse.compiled.peak import peak_by_module
from yax_nb._analyse.compiled.program import Compiled
from yax_nb._analyse.fitting.cures import ATTENTION, LOSS, REMAT, Cures
from yax_nb._edit.substitute import sub
from yax_nb._errors import EditError, YaxError, YaxWarning, warn
from yax_nb._recipes.catalogue import RECIPES
from yax_nb._tree.nodes import Mox, has_backward_pass, require_root, walk
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import bytes_of

COMPILATIONS = 8  # the most that one search makes, with that of the unedited Mox
_GPU_SHARE = 0.75  # of a card's memory, JAX takes this much by default
# The groups are the number, the unit's letter, and the `i` of a binary unit.
_AMOUNT = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


class Edits(NamedTuple):
    """Describes a choice of edits."""

    rewrites: tuple[str, ...] = ()  # the names of recipes
    checkpoints: tuple[int, ...] = ()  # how many blocks get one: of the outermost, then of the blocks in those


class Attempt(NamedTuple):
    """Holds a choice of edits, with XLA's plan for it."""

    edits: Edits
    mox: Mox
    program: Compiled
    change: str  # what is new since the attempt before


@takes_results
def fit(mox: Mox, budget: int | float | str | None = None, *, grads: Grads = True, device: str | None = None) -> Mox:
    """Returns the Mox with the cheapest edits that bring its gradient within `budget`. It needs no weights.

    `budget` is for one device's arguments, results and scratch: bytes, a text such as "16 GiB", or by default the
    device's memory. The edits are `flash_attention`, `chunk_loss` and `remat`, which keep the function and its weights.
    XLA's plan confirms the result, in at most 8 compilations. `grads` and `device` are as in `memory`.

    >>> yax.fit(mox, "1 MiB").edits
    ()
    """
    return Search(mox, budget, grads, device).run()[-1].mox


class Search:
    """Carries out one run of `fit`. The magic also prints its attempts."""

    def __init__(self, mox: Mox, budget: Any, grads: Grads, device: str | None) -> None:
        self.mox, self.grads, self.device = require_root(mox), grads, device
        self.budget = _memory_of(device) if budget is None else _bytes_in(budget)
        self._edited = functools.cache(self._make)
        self._refusals: dict[str, str] = {}  # by recipe
        self._wanted: set[str] = set()  # the recipes that have had a share in a peak

    def run(self) -> list[Attempt]:
        """Returns the attempts that each lowered the memory, of which the last one fits."""
        from tqdm.auto import tqdm

        with tqdm(total=COMPILATIONS, desc="fit: compiling", unit="plan", leave=False) as progress:
            kept = [Attempt(Edits(), self.mox, Compiled(self.mox, self.grads, self.device), "unedited")]
            # `useless` has the recipes that did not lower the present peak.
            useless, left = set[str](), COMPILATIONS - 1
            while kept[-1].program.needed > self.budget:
                if not left or (choice := self._choose(kept[-1], useless, is_last=left == 1)) is None:
                    raise self._failure(kept[-1], useless)
                name, edits, change = choice
                try:
                    with warnings.catch_warnings(record=True, action="always", category=YaxWarning) as caught:
                        edited = self._edited(edits)
                except EditError as error:
                    self._refusals[name] = str(error)
                    continue
                progress.set_description(f"fit: {binary(kept[-1].program.needed)}, trying {change}", refresh=False)
                progress.update()
                program, left = Compiled(edited, self.grads, self.device), left - 1
                if program.needed < kept[-1].program.needed:
                    kept.append(Attempt(edits, edited, program, change))
                    useless.clear()  # the peak has moved
                    for each in caught:  # those of an edit that is not kept would only confuse
                        warn(str(each.message))
                else:
                    useless.add(name)
            progress.update(left + 1)  # in a notebook, a bar that is closed before its end turns red
        return kept

    def _choose(self, last: Attempt, useless: set[str], is_last: bool) -> tuple[str, Edits, str] | None:
        """Returns the cheapest edit that takes on a good part of the peak: its name, all edits then, and its text."""
        peak, cures, excess = peak_by_module(last.program), Cures(last.mox), last.program.needed - self.budget
        # Work out how much of the peak each recipe that is still on offer could take on.
        names = [name for name in (ATTENTION, LOSS) if name not in last.edits.rewrites]
        names += [REMAT] if cures.blocks and (self.grads or has_backward_pass(self.mox)) else []
        shares = {name: 0 for name in names if name not in useless and name not in self._refusals}
        for node, size in peak.items():
            shares.update((name, shares[name] + size) for name in set(cures.of(node)) & shares.keys())
        self._wanted |= {name for name, share in shares.items() if share}
        if not shares:
            return None
        name = next(name for name, share in shares.items() if share >= min(excess, max(shares.values()) / 4))
        if name != REMAT:
            return name, last.edits._replace(rewrites=(*last.edits.rewrites, name)), f"`{name}`"
        # A checkpoint frees at most what its block has alive, so no fewer blocks would do.
        freed = itertools.accumulate(sum(map(peak.__getitem__, walk(block))) for block in cures.blocks)
        count = next((at for at, size in enumerate(freed, 1) if size >= excess and not is_last), len(cures.blocks))
        *outer, before = last.edits.checkpoints or (0,)
        # Once every block of a level has a checkpoint, we go on with the blocks inside them.
        if before and before == len(Cures(self._edited(Edits(last.edits.rewrites, tuple(outer)))).blocks):
            outer, before = [*outer, before], 0
        text = f"`remat` on {before + count} {'inner ' if outer else ''}block{'s' if before + count > 1 else ''}"
        return name, last.edits._replace(checkpoints=(*outer, before + count)), text

    def _make(self, edits: Edits) -> Mox:
        """Returns the Mox with these edits. It makes the last one, on top of the cached Mox with the others."""
        if edits.checkpoints:
            cures = Cures(self._edited(edits._replace(checkpoints=edits.checkpoints[:-1])))
            return sub(cures.query(cures.blocks[: edits.checkpoints[-1]]), RECIPES[REMAT](), cures.mox)
        if edits.rewrites:
            return sub("/*", RECIPES[edits.rewrites[-1]](), self._edited(Edits(edits.rewrites[:-1])))
        return self.mox

    def _failure(self, least: Attempt, useless: set[str]) -> YaxError:
        """Returns the error for a budget that is out of reach, with what else the user could try."""
        program, mox = least.program, self.mox
        made = ", ".join(f"`{edit.recipe.label}`" for edit in least.mox.edits[len(mox.edits) :]) or "no edit"
        lines = [
            f"The least that `fit` reached is {binary(program.needed)}, with {made}, and the budget is "
            f"{binary(self.budget)}. Of that, {binary(program.arguments)} are arguments and {binary(program.scratch)} "
            "scratch. These would save more, but change what is computed or trained:"
        ]
        floats = [x for x in (weight.symbol.value for weight in mox.weights) if is_inexact(x)]
        matrices = [x for x in floats if x.ndim > 1]
        share = program.arguments / (sum(bytes_of(symbol.value) for symbol in mox.inputs) or 1)  # of each device
        if self.grads and floats:
            saved = binary(share * sum(map(bytes_of, floats)))
            lines.append(
                f"- `lora`, training the adapters alone: up to {saved} of gradients, and their optimiser state"
            )
        # `nf4` takes 0.5625 bytes for each element, with its scales.
        if matrices:
            lines.append(
                f"- `nf4`: about {binary(share * sum(bytes_of(x) - 0.5625 * x.size for x in matrices))} of weights"
            )
        products = (node for node in walk(mox) if node.tag == "dot_general")
        if any(node.arguments[0].value.dtype.itemsize > 2 for node in products):
            lines.append(f"- `cast(jnp.bfloat16)`: up to {binary(program.scratch / 2)} of scratch")
        lines.append("- a smaller batch, or more devices")
        if has_backward_pass(mox) and LOSS in self._refusals:
            self._refusals[LOSS] = "It cannot reach a loss that the trace differentiates. For that, fit the loss alone."
        lines += (f"`{name}` was refused. {why}" for name, why in self._refusals.items() if name in self._wanted)
        lines += (f"With more of `{name}`, XLA planned no less." for name in sorted(useless & self._wanted))
        if self.grads and not Cures(mox).blocks:
            lines.append(
                "`remat` found no repeated block. A layer that is a function needs a `jax.named_scope` for that."
            )
        return YaxError("\n".join(lines))


def _memory_of(device: str | None) -> int:
    """Returns the default budget: what JAX may use of this card, or of this machine's first device."""
    import psutil

    if device is not None:
        return int(_GPU_SHARE * card_named(device).memory * 2**20)
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def _bytes_in(budget: Any) -> int:
    """Parses a budget, and raises unless it is a size of at least 256 bytes."""
    size = float(budget) if isinstance(budget, numbers.Real) else math.nan
    if isinstance(budget, str) and (found := _AMOUNT.fullmatch(budget)):
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())
    if not 256 <= size < math.inf:
        raise YaxError(
            f'The budget is a number of bytes, or a size with its unit such as "16 GiB". Got {budget!r:.40}.'
        )
    return int(size)


def binary(size: float) -> str:
    """Returns a number of bytes in the units that a GPU's memory is given in."""
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
