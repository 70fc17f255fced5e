"""`roll`: finds the runs of blocks in a selection, and plans the stacking of their weights.

A run is a row of blocks of one type that one module, their holder, calls in turn. This file checks what the tree and
the weights show. Whether the blocks compute the same is checked in each trace, by `rolling.py`.
"""

import itertools
from collections.abc import Hashable
from typing import Any

import jax

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.records import Recipe, require_module
from yax_nb._edit.weights.claims import Claim, claim, is_within
from yax_nb._edit.weights.contractions import is_adapter
from yax_nb._edit.weights.storage import Storage, is_update, lifts_of, views_of
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.stacks import holders
from yax_nb._query.selection import select
from yax_nb._rewrites.roll.rolling import LABEL, LikeBlocks, Rolled, Rolling, has_arrays
from yax_nb._rewrites.roll.stacking import Stacked
from yax_nb._trace.folding.spans import hits_at, module_frame
from yax_nb._trace.frames import Action, Anchor
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.symbols import KeyPath, describe, path_text, starts_with

_USED_OUTSIDE = (
    "is also used outside the module that runs the blocks, {use}, which would get the whole stack. Leave that block "
    "out, or roll a trace of the model alone and write that use for the stacked weights."
)


def roll() -> Recipe:
    """As writing the loop with `lax.scan`: the selected run of like blocks is compiled once, however long it is.

    `migrate` stacks their weights under the first block's name, and `merge` takes them apart again. Values,
    gradients, random numbers and state stay as they were. Blocks that differ are refused, with the difference.

    >>> deep = nn.Sequential([nn.Dense(4) for _ in range(3)])
    >>> weights = deep.init(jax.random.key(0), x)
    >>> rolled = yax.sub("//Dense", yax.roll(), yax.make_mox(deep.apply)(weights, x))
    >>> jax.tree.map(jnp.shape, yax.migrate(rolled, weights))
    {'params': {'layers_0': {'bias': (3, 4), 'kernel': (3, 4, 4)}}}
    """
    return _Roll()


class _Roll(Recipe):
    """The recipe that `roll` returns."""

    label = LABEL

    def action(self, node: Expr, draft: Draft) -> Action:
        if draft.plan.edit.iterations is not None:
            raise EditError(
                "`roll` stacks the weights for all iterations, so it takes no `iterations`. Leave that out."
            )
        runs = draft.once(_Roll, lambda: _Runs(draft))
        if has_arrays(module_frame(module := require_module(node, LABEL))):
            runs.add(module)
        return runs.action


class _Runs:
    """Sorts the matches, which come in the order of their calls, into runs."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.action = draft, Rolled()
        self._blocks: set[Hashable] = set()  # the instances that have been added
        # For each call of a holder: the latest block, its run, and the stacks of that run's weights.
        self._latest: dict[Mox, tuple[Mox, LikeBlocks, list[Stacked]]] = {}
        # The instance of each call, by the call's general name.
        self._instances = grouped((module_frame(each).names[0].general, instance_of(each)) for each in draft.modules)

    def add(self, node: Mox) -> None:
        """Adds a block to its holder's latest run, or starts a new run with it."""
        holder = _holder(node)
        for outer in (each for each in node._ancestry[1:] if isinstance(each, Mox) and is_module(each)):
            if instance_of(outer) in self._blocks and outer._setting.path != node._setting.path:
                raise EditError(f"{node.xpath} lies in {outer.xpath}, which is selected too. Roll one, then the other.")
        path = node._setting.path[len(holder._setting.path) :]
        rolling = self._rolling(holder)
        is_known = instance_of(node) in self._blocks
        self._blocks.add(instance_of(node))
        previous, run, stacks = self._latest.get(holder) or (None, LikeBlocks([]), [])
        if path in run.blocks:  # called again
            self._latest[holder] = previous if previous in node._ancestry else node, run, stacks
            return
        gap = _gap(previous, node) if previous else None
        if previous is None or gap:
            run.alone = run.alone or gap
            run = LikeBlocks([], gap)
            stacks = [] if is_known else self._stacks(node, holder)  # a block that is known has its stacks already
            self.draft.add(converted=stacks)
            self.action.stacks += stacks
            rolling.runs.append(run)
        run.blocks.append(path)
        self._latest[holder] = node, run, stacks
        if not is_known:
            self._add_weights(node, holder, stacks)
        if previous and not gap and any(plan.forms for plan in self.draft.earlier):
            _require_same_forms(previous, node)

    def _rolling(self, holder: Mox) -> Rolling:
        """Returns the action at a run's holder. It is due at all such calls, unless some have other weights."""
        name = module_frame(holder).names[0]
        is_shared = len(set(self._instances[name.general])) > 1
        anchor = Anchor(name.exact if is_shared else name.general)
        action = self.draft.once((Rolling, anchor), Rolling)
        self.draft.add(actions={anchor: action}, by_call=is_shared)
        return action

    def _places(self, node: Mox) -> dict[KeyPath, KeyPath]:
        """Returns where each collection of a block's weights is among the arguments, by where it starts."""
        storage = Storage.of(node, self.draft)
        own = storage.own_path(node._setting.path)
        given = {w.collection for w in node._held() if w.argument or w.collection == "params"}
        places = () if module_frame(node).top.initializes else (storage.place(name, own) for name in sorted(given))
        return {place[: -len(own)]: place for place in places}

    def _stacks(self, node: Mox, holder: Mox) -> list[Stacked]:
        """Returns an empty stack for each collection of a block's weights."""
        return [Stacked(module_frame(node).model.framework, _stack_axis(node, holder), []) for _ in self._places(node)]

    def _add_weights(self, node: Mox, holder: Mox, stacks: list[Stacked]) -> None:
        """Adds a block's weights to the stacks. Raises unless they are like the first block's, and are not tied."""
        # Only the call that holds the blocks sees their weights apart. An optimiser follows the stack.
        method = module_frame(holder).names[0].general
        terms = Claim(lambda reader: is_within(reader, method) or is_update(reader), _USED_OUTSIDE)
        claim(node, node._held(), terms, self.draft)
        places, arguments = list(self._places(node).values()), self.draft.arguments
        if len(places) != len(stacks):
            raise _unlike(node, "It has other collections of variables than the block before")
        for place, stack in zip(places, stacks):
            stack.blocks.append(place)
            if len(stack.blocks) == 1:
                continue
            pair = paths.read(arguments, stack.blocks[0]), paths.read(arguments, place)
            ours, theirs = (dict(holders(stack.framework, *each)) for each in (pair, pair[::-1]))
            for path in (*ours, *theirs, *stack.below):
                forms = [jax.tree.map(describe, each.get(path)) for each in (ours, theirs)]
                if path not in ours or jax.tree.flatten(forms[0]) != jax.tree.flatten(forms[1]):
                    first, own = (", ".join(jax.tree.leaves(form)) or "missing" for form in forms)
                    own = "boxed otherwise" if own == first else own
                    raise _unlike(node, f"Its {path_text(path)} is {own}, and that of the first block is {first}")
            stack.below = list(ours)
            self._require_untied(node, stack)
            self.draft.add(dropped=[(*place, *path) for path in ours])

    def _require_untied(self, node: Mox, stack: Stacked) -> None:
        """Raises if stacking would untie a variable of the first or the latest block.

        A layer of a stack is no variable of its own, so it can be tied only as the other layers are.
        """
        arguments, root = self.draft.arguments, module_frame(node).model.location
        if root is None:
            return
        ends = stack.blocks[0], stack.blocks[-1]
        aliases = self.draft.once((_Runs, root), lambda: _aliases(stack.framework, paths.read(arguments, root), root))

        def owner(path: KeyPath) -> int:
            return id(paths.read(arguments, path[:-1]))

        for below, (block, other) in itertools.product(stack.below, [ends, ends[::-1]]):
            found, twins = (aliases.get(id(paths.read(arguments, (*each, *below))), []) for each in (block, other))
            owners = {owner(path) for path in found if starts_with(path, block)}
            for path in found:
                if starts_with(path, block):
                    is_kept = (*other, *path[len(block) :]) in twins
                else:  # through another name for one of the block's modules
                    is_kept = owner(path) in owners and not any(starts_with(path, each) for each in stack.blocks)
                if not is_kept:
                    raise EditError(
                        f"{path_text((*block, *below)[len(root) :])} and {path_text(path[len(root) :])} are one "
                        "variable, and stacking would untie them. Leave that block out, or tie all blocks alike."
                    )


def _require_same_forms(previous: Mox, node: Mox) -> None:
    """Raises unless earlier edits have given the kernels of two blocks the same forms and adapters.

    The blocks are compared on plain kernels, and the loop then decodes all layers as the first.
    """

    def forms(block: Mox) -> list[tuple[Any, ...]]:
        top, start = module_frame(block).top, block._setting.path[len(module_frame(block).model.prefix) :]
        found = ((path[len(start) :], form) for path, form in top.forms if starts_with(path, start))
        own = [(path, form.recipe, form.name, bool(form.scopes), form.iterations) for path, form in found]
        edits = (hit for each in walk(block) if is_adapter(each) for hit in hits_at(each))
        return [*own, *(((), hit.plan.edit.recipe, hit.action) for hit in edits)]

    for ours, theirs in itertools.zip_longest(forms(previous), forms(node)):
        if not (ours and theirs and ours[1].is_same(theirs[1]) and (ours[0], ours[2:]) == (theirs[0], theirs[2:])):
            raise _unlike(node, f"It and the block before differ in `{(ours or theirs)[1].label}`")


def _aliases(framework: Framework, model: Any, root: KeyPath) -> dict[int, list[KeyPath]]:
    """Returns all paths of each variable object, by its id. Bare arrays are values, and tie nothing."""
    return grouped((id(holder), (*root, *path)) for path, holder in holders(framework, model) if not is_array(holder))


def _stack_axis(node: Mox, holder: Mox) -> int:
    """Returns the axis along which a block's weights are stacked.

    That is the first which the holder's code sees, since the scans and vmaps around it take theirs away.
    """
    if not (depth := len(lifts_of(holder))):
        return 0
    seen: dict[Hashable, tuple[int, ...] | None] = {}
    for each in (each for each in walk(node) if isinstance(each, Mox) and len(lifts_of(each)) == depth):
        for view in (view for view in views_of(each) if view.weight.path[:-1] == each._setting.path):
            seen.setdefault(view.weight[:2], view.stack_axes)
    axes = next(iter(seen.values()), None if node._held() else ())
    if axes is None or set(seen.values()) - {tuple(range(len(axes)))}:
        raise EditError(
            f"{node.xpath} runs inside a `scan` or `vmap`, and its variables are not all stacked for that along their "
            "first axes, so there is no place for another. Roll a trace of the module that holds it."
        )
    return len(axes)


def _holder(node: Mox) -> Mox:
    """Returns the innermost call of a module that has the block among its parts."""
    frame = module_frame(node)
    for outer in reversed(node._ancestry):
        if isinstance(outer, Mox) and is_module(outer) and module_frame(outer).model is frame.model:
            path = outer._setting.path
            if path != frame.path and starts_with(frame.path, path):
                return outer
    raise EditError(
        f"`roll` works on blocks that one module holds and calls in turn, and no module calls {node.xpath}. Select "
        "the blocks themselves, and trace the model that has the loop."
    )


def _gap(previous: Mox, node: Mox) -> str | None:
    """Returns why `node` starts a new run, or None. A module that stands between two blocks is no part of either."""
    if previous.module_ty is not node.module_ty:
        return f"{previous.xpath} and {node.xpath} are of different types"
    # Follow the earlier block's results through the nodes between the two, under their innermost common parent.
    shared = [a for a, b in zip(previous._ancestry, node._ancestry) if a is b]
    ours, theirs = ((*each._ancestry, each)[len(shared)] for each in (previous, node))
    siblings = shared[-1].children
    reached: dict[Any, Expr | None] = dict.fromkeys(ours.outputs)  # each with a module that it has come through
    for between in siblings[siblings.index(ours) + 1 : siblings.index(theirs)]:
        if sources := [reached[symbol] for symbol in between.arguments if symbol in reached]:
            module = next(filter(None, (*sources, *filter(is_module, walk(between)))), None)
            reached.update(dict.fromkeys(between.outputs, module))
    if module := next(filter(None, map(reached.get, theirs.arguments)), None):
        return f"{module.xpath} stands between {previous.xpath} and {node.xpath}"
    takes = [[describe(symbol.value) for symbol in each.arguments[:1]] for each in (previous, node)]
    if takes[0] != takes[1]:
        return f"{previous.xpath} takes {''.join(takes[0])} and {node.xpath} takes {''.join(takes[1])}"
    return None


def _unlike(node: Mox, cause: str) -> EditError:
    """Returns the error for a block that differs. It suggests a query for the longest stretch with like weights."""
    kind = node.xpath.removeprefix("(").partition("[@path=")[0]
    blocks = list(enumerate(select(kind, node._root), 1))
    stretches = itertools.groupby(blocks, lambda pair: [describe(weight.symbol.value) for weight in pair[1].weights])
    places = max(([place for place, _ in stretch] for _, stretch in stretches), key=len)
    fix = f", as in `({kind})[position() >= {places[0]} and position() <= {places[-1]}]`"
    return EditError(
        f"{node.xpath} cannot be rolled with the blocks before it. {cause}. Select only blocks that are alike"
        f"{fix if 1 < len(places) < len(blocks) else ''}."
    )
