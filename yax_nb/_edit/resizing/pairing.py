"""Pairs the primitives of the edited trace with those of the old one, and gives each pair of values its axes.

Primitives are paired by their place in the source. That need not be right to be safe: wherever two paired primitives
take values that are not a pair, the function has changed, and that is a doubt unless the edit has put the value there.
"""

from collections.abc import Hashable, Iterable, Iterator

import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._edit.resizing.primitives import Doubt, PairedOp
from yax_nb._edit.resizing.widths import Width
from yax_nb._jaxpr.likeness import are_equal
from yax_nb._trace.folding.spans import module_frame, span_of
from yax_nb._trace.recording import Recording, primitives
from yax_nb._trace.running.actions import Instead
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import PLAIN_PRODUCTS
from yax_nb._tree.symbols import Literal, Symbol, Var, is_key, shape_of

# The params that follow from the sizes, or that a rule reads from both traces. All others must be equal in a pair.
_SIZE_PARAMS = frozenset(
    {"shape", "new_sizes", "sizes", "slice_sizes", "feature_group_count"}
    | {"start_indices", "limit_indices", "strides", "padding_config"}
)
# One trace may have these where the other has not: a resized weight is no longer frozen, say.
_IGNORED = frozenset({"stop_gradient", "convert_element_type"})


class Pairing:
    """The forward pass of the old trace beside that of the edited one. Its sets hold values of the edited one."""

    def __init__(self, draft: Draft, edited: Recording) -> None:
        self.before, self.after = draft.recording, edited
        self.doubts: list[Doubt] = []
        self.altered: set[Symbol] = set()  # replaced or narrowed, so that nobody expects them to be what they were
        self.unpaired: set[Expr] = set()  # the primitives of the edited trace that have no partner
        self._widths: dict[tuple[Symbol, Symbol], list[Width]] = {}
        self.results: set[Symbol] = set()  # the floats that a model returns in the shape that they had
        self.data = _data_in(edited.mox)  # the values that depend on the inputs
        nodes = (*walk(self.before.mox), *walk(edited.mox))
        self._aliases = {node.outputs[0]: node.arguments[0] for node in nodes if node.tag in _IGNORED}

        # Pair the primitives, leaving out the code that the edit has taken out or put in.
        gone = {node for node in draft.matches if _is_replaced(node, draft)}
        added = [node for node in walk(edited.mox) if getattr(span_of(node).frame, "added", None) is draft.plan]
        self._replaced = {self._plain(symbol): node for node in gone for symbol in node.outputs}
        self._added = {self._plain(symbol): node for node in added for symbol in node.outputs}
        own = (node for node in primitives(edited.mox) if span_of(node).context.owner.added is not draft.plan)
        pairs = list(self._pair(primitives(self.before.mox, gone), own))

        # `twins` maps a new value to its old one: an argument by its path, and a result by its primitive.
        by_path = {about.path: symbol for symbol, about in self.before.inputs.about.items()}
        self.twins = {new: by_path[about.path] for new, about in edited.inputs.about.items() if about.path in by_path}
        self.twins.update(twins for old, new in pairs for twins in zip(new.outputs, old.outputs))
        # Relate the axes of all pairs, and collect the doubts.
        self._follow(pairs)
        self._doubt_zeros([new for _, new in pairs if _fails_at_zero(new)])
        for old, new in zip(_model_calls(self.before.mox), _model_calls(edited.mox)):
            if not is_initialising(new):
                self._note_results(old, new)

    def known_widths(self, new: Symbol) -> list[Width] | None:
        """Returns the axes of a value, if a paired primitive has met it."""
        return self._widths.get((self.twins[new], new))

    def _plain(self, symbol: Symbol) -> Symbol:
        """Returns the value that this one is, apart from casts and `stop_gradient`."""
        return self._plain(self._aliases[symbol]) if symbol in self._aliases else symbol

    def _pair(self, olds: Iterable[Expr], news: Iterable[Expr]) -> Iterator[tuple[Expr, Expr]]:
        """Pairs each new primitive with the first old one that is like it and still free."""
        waiting = grouped((_likeness(node), node) for node in olds)
        for node in (node for node in news if node._setting.phase == "forward" and node.tag not in _IGNORED):
            if candidates := waiting[_likeness(node)]:
                yield candidates.pop(0), node
            else:
                self.unpaired.add(node)

    def _follow(self, pairs: list[tuple[Expr, Expr]]) -> None:
        """Applies the rule of each pair of primitives to its axes."""
        wholes: list[Width] = []
        choices: list[PairedOp] = []
        for index, (old, new) in enumerate(pairs):
            if self._wraps_index(pairs[index - 1][1], new) and _array_shapes(old) == _array_shapes(new):
                continue
            operands = [self._widths_of(*values, new) for values in zip(old.arguments, new.arguments)]
            results = [self._widths_of(*values, new) for values in zip(old.outputs, new.outputs)]
            pair = PairedOp(old, new, operands, results, self.data, self.doubts, wholes)
            if _chooses_a_class(new):
                choices.append(pair)
            else:
                pair.follow()
        for pair in choices:  # they come last, so that they check where the entries go and do not decide it
            pair.pin(pair.operands[0][pair.new.params["axes"][0]])
            pair.follow()
        for whole in wholes:
            _ = whole.sources  # solving an axis reports its conflicts

    def _doubt_zeros(self, fragile: list[Expr]) -> None:
        """Doubts new rows that start at zero if the model divides by something made of them, such as a norm."""
        widened = {new for (_, new), widths in self._widths.items() if any(each.new > each.old for each in widths)}
        fragile = [node for node in fragile if self._plain(_divisor(node)) in widened - self.data]
        if not fragile:
            return
        for (_, weight), widths in self._widths.items():
            if any(width.starts_at_zero for width in widths):
                made = {weight, *dependents([self.after.mox], {weight})}
                for node in (node for node in fragile if _divisor(node) in made):
                    cause = "has no finite value or gradient where the new rows of a weight start at zero"
                    self.doubts.append(Doubt(node.outputs, node, cause, is_scrambled=True))
                    for width in widths:
                        width.starts_at_zero = False  # so that a forced edit can be trained

    def _note_results(self, old: Expr, new: Expr) -> None:
        """Notes the floats that a model returns in their old shape. A scalar counts, as it need not be a loss."""
        for before, after in zip(old.outputs, new.outputs):
            if shape_of(before.value) == shape_of(after.value) and jnp.issubdtype(after.value.dtype, jnp.inexact):
                self.results.add(after)
                self._widths_of(before, after, new)

    def _wraps_index(self, previous: Expr, node: Expr) -> bool:
        """Whether it adds the length of a table to negative token ids. A longer table leaves the other ids alone."""
        if (previous.tag, node.tag) != ("lt", "add"):
            return False
        ids = node.arguments[0]
        return ids is previous.arguments[0] and ids in self.data and jnp.issubdtype(ids.value.dtype, jnp.integer)

    def _widths_of(self, old: Symbol, new: Symbol, reader: Expr) -> list[Width]:
        """Returns the axes of two values in the same place. The first call also accounts for their sources."""
        old, new = self._plain(old), self._plain(new)
        if (old, new) not in self._widths:
            widths = self._widths[old, new] = list(map(Width, shape_of(old.value), shape_of(new.value)))
            if any(width.new < width.old for width in widths):
                self.altered.add(new)
            if new in self.after.inputs.about:
                for width in widths:
                    width.rows = (width,)
            if self.twins.get(new) is not old:
                self._explain(old, new, reader)
        return self._widths[old, new]

    def _explain(self, old: Symbol, new: Symbol, reader: Expr) -> None:
        """Accounts for two values that are neither the same argument nor the results of paired primitives."""
        constants = _constant(old, self.before), _constant(new, self.after)
        if self._is_fresh(old, new):
            self.altered.add(new)
        elif constants[0] is not None and constants[1] is not None:
            if not are_equal(*constants):
                cause = "takes a constant that depends on the size, as a mean or 1/sqrt(d) does"
                self.doubts.append(Doubt([new], reader, cause, is_scrambled=False))
        elif not self._hand_on(old, new, reader):
            cause = "gets its input from other code than before"
            self.doubts.append(Doubt([new], reader, cause, shape_of(old.value) != shape_of(new.value)))

    def _is_fresh(self, old: Symbol, new: Symbol) -> bool:
        """Whether a replacement makes `new`, by a product of its own or from arguments that have not been resized."""
        if new not in self._added:
            return False
        if any(node.tag in (*PLAIN_PRODUCTS, "gather") for node in walk(self._added[new])):
            return True
        return old in self._replaced and _array_shapes(self._replaced[old]) == _array_shapes(self._added[new])

    def _hand_on(self, old: Symbol, new: Symbol, reader: Expr) -> bool:
        """Joins values that cross the edge of a loop, a branch or a call to their sources. Says if that went well."""
        if not 0 < len(old._sources) == len(new._sources):
            return False
        widths = self._widths[old, new]
        for sources in zip(old._sources, new._sources):
            outer = self._widths_of(*sources, reader)
            # A scan takes the first axis away, or adds it.
            if [w.sizes for w in outer if w.is_resized] != [w.sizes for w in widths if w.is_resized]:
                return False
            for theirs, ours in zip(reversed(outer), reversed(widths)):
                if theirs.sizes == ours.sizes:
                    theirs.join(ours)
                    ours.rows = theirs.rows if len(new._sources) == 1 else ()
                elif theirs.is_resized or ours.is_resized:
                    return False
        return True


def is_initialising(node: Expr) -> bool:
    """Whether it is part of an `init`, which `generate` calls for its cache. The weights there are not the user's."""
    span = span_of(node)
    return any(frame.top.initializes for frame in (span.frame or span.context.owner).modules())


def _chooses_a_class(node: Expr) -> bool:
    """Whether the model's caller picks a class or a token. A wider head is meant to give it more to pick from."""
    return node.tag == "argmax" and not any(span_of(node).context.owner.modules())


def _fails_at_zero(node: Expr) -> bool:
    """Whether the primitive or its derivative is not finite where its `_divisor` is zero."""
    if node.tag == "integer_pow":
        return node.params["y"] < 0
    return node.tag in ("div", "sqrt", "rsqrt", "cbrt", "pow", "log")


def _divisor(node: Expr) -> Symbol:
    """Returns the operand that the primitive or its derivative divides by."""
    return node.arguments[1 if node.tag == "div" else 0]


def _likeness(node: Expr) -> Hashable:
    """Returns what two primitives must share to be a pair."""
    settings = [(k, x) for k, x in node.params.items() if k not in _SIZE_PARAMS and isinstance(x, int | float | tuple)]
    ranks = tuple(len(shape_of(symbol.value)) for symbol in (*node.arguments, *node.outputs))
    return node._setting.phase, node._setting.path, span_of(node).spot, node.tag, repr(settings), ranks


def _is_replaced(node: Expr, draft: Draft) -> bool:
    """Whether the edit takes this match out, rather than wrapping it."""
    if node._module_ty and node._setting.path in draft.plan.vacated:
        return True
    return any(isinstance(draft.plan.actions.get(anchor), Instead) for anchor in draft.anchors.get(node, ()))


def _model_calls(root: Mox) -> list[Expr]:
    """Returns the outermost calls of modules in the forward pass."""
    modules = (node for node in walk(root) if node._module_ty and node._setting.phase == "forward")
    return [node for node in modules if module_frame(node).outermost is None]


def _data_in(root: Mox) -> set[Symbol]:
    """Returns the values that depend on what the function or a model in it is given, other than weights and keys."""
    given = {symbol for node in (root, *_model_calls(root)) for symbol in node.arguments}
    given -= {weight.symbol for weight in root.weights}
    given = {symbol for symbol in given if not is_key(symbol.value)}
    return given | dependents([root], given)


def _constant(symbol: Symbol, recording: Recording) -> object:
    """Returns the value of a literal or a closed-over constant, and None for any other variable."""
    if isinstance(symbol, Var):
        return recording.consts.get(symbol)
    assert isinstance(symbol, Literal)
    return symbol.const


def _array_shapes(node: Expr) -> list[tuple[int, ...]]:
    """Returns the shapes of the operands that are no scalars."""
    return [shape for symbol in node.arguments if (shape := shape_of(symbol.value))]
