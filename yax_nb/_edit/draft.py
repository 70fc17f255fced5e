"""`Draft`: an edit in the making, which the recipes of one `sub` work on together.

A plan never changes. A recipe adds to the draft, which then holds a new plan, so a recipe must not keep
`draft.plan`. The plan that counts is the one of the last `program`. The draft also caches what recipes need to know
about the old trace, so that an edit with a thousand matches works it out once.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from yax_nb._trace.folding.spans import anchors_of, holdings_of, module_frame
from yax_nb._trace.forms.form import Form
from yax_nb._trace.frames import Action, Anchor, Plan
from yax_nb._trace.program import Program
from yax_nb._trace.recording import Recording
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass, walk
from yax_nb._tree.symbols import KeyPath

T = TypeVar("T")


class Draft:
    """Holds the trace that is edited, and the plan so far."""

    def __init__(self, recording: Recording, edit: Any) -> None:
        self.recording, self.plan = recording, Plan(edit, recording.signature)
        self.matches: Sequence[Expr] = ()  # the selected nodes, in the forward pass
        self.extra_inputs: list[Any] = []  # the types of the arguments that the edit appends to the call
        # For each new module that declares its weights when called: a node of its model, and its path there.
        self.new_modules: list[tuple[Mox, KeyPath]] = []
        self.configured: set[KeyPath] = set()  # modules that may have gained variables
        self.is_gated = False  # the edit is on in some iterations or runs only
        self.collected: dict[Callable[..., Mapping[Expr, Action]], Any] = {}  # see `collect`
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns `make()`, which runs only the first time that this `sub` asks for `key`."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def collect(self, finish: Callable[[T, "Draft"], Mapping[Expr, Action]], make: Callable[[], T]) -> T:
        """Returns a collection for all matches. After the last, `finish` gets it, and may return more actions."""
        return self.collected.setdefault(finish, make())

    def add(self, **more: Any) -> None:
        """Adds to these fields of the plan: a tuple gets longer, and a flag, a set or a mapping is joined by `|`."""
        for name, value in more.items():
            old = getattr(self.plan, name)
            more[name] = (*old, *value) if isinstance(old, tuple) else old | value
        self.plan = dataclasses.replace(self.plan, **more)

    def program(self) -> Program:
        """Returns the function with the plan so far, to which the forms belong from now on."""
        old = self.recording.program
        for form in self.plan.forms:
            form.plan = self.plan
        return Program(old.fn, (*old.plans, self.plan), provenance=old.provenance.after(self.plan.token))

    def calls_of(self, node: Mox) -> frozenset[tuple[Hashable, Hashable]]:
        """Returns the family and name of each outermost call of the node's model on the same weights."""
        return frozenset(self._model_calls[_model_of(node)])

    def add_form(self, form: Form) -> None:
        """Adds a form. If a like model runs on other weights in this trace, the form is tied to its own calls."""

        def applying() -> set[tuple[Hashable, Hashable]]:
            frames = map(module_frame, self.modules)
            return {(each.names[0].family, each.names[0].top) for each in frames if not each.top.initializes}

        families = {family for family, _ in form.kernel.calls}
        others = self.once(Draft.add_form, applying) - form.kernel.calls
        form.is_by_call = any(family in families for family, _ in others)
        self.add(forms=[form], by_call=form.is_by_call)

    def note_added(self, node: Mox, path: KeyPath) -> None:
        """Notes a new module or weight in the node's model, for all calls of that model on the same weights."""
        known = self.plan.added_paths
        self.add(added_paths={call: known.get(call, frozenset()) | {path} for call in self.calls_of(node)})

    def note_resized(self, node: Mox, path: KeyPath) -> None:
        """Notes a weight of an old module in the node's model that gets a new shape, or is new to that module."""
        place = module_frame(node).names[0].family, path[:-1]
        self.add(resized={place: self.plan.resized.get(place, frozenset()) | {path[-1]}})

    @cached_property
    def _model_calls(self) -> Mapping[Hashable, list[tuple[Hashable, Hashable]]]:
        names = ((node, module_frame(node).names[0]) for node in self.modules)
        return grouped((_model_of(node), (name.family, name.top)) for node, name in names)

    @cached_property
    def arguments(self) -> dict[Any, Any]:
        """The arguments of the traced call by position and keyword, with abstract arrays."""
        args, kwargs = self.recording.signature.abstract()
        return {**dict(enumerate(args)), **kwargs}

    @cached_property
    def nodes(self) -> list[Expr]:
        """The nodes of the forward pass in document order, the root first."""
        return [node for node in walk(self.recording.mox) if node._setting.phase == "forward"]

    @cached_property
    def modules(self) -> list[Mox]:
        """The calls of modules in the forward pass."""
        return [node for node in self.nodes[1:] if isinstance(node, Mox)]

    @cached_property
    def anchors(self) -> dict[Expr, list[Anchor]]:
        """The anchors that take in each node, from the most general to the most exact."""
        return anchors_of(self.nodes)

    @cached_property
    def is_differentiated(self) -> bool:
        return has_backward_pass(self.recording.mox)

    @cached_property
    def earlier(self) -> list[Plan]:
        """The plans in force in the trace, also those of a Mox or a migrated model that it calls."""
        return [*self.recording.foreign_plans, *self.recording.program.plans]

    @cached_property
    def taken(self) -> set[KeyPath]:
        """The paths that a new module cannot have: those in use, and those at which an earlier edit would catch it."""
        return self._with_parents({n._setting.path for n in self.nodes} | {w.path for w in self.recording.mox.weights})

    def taken_in(self, node: Mox) -> set[KeyPath]:
        """As `taken`, but only in the model of `node`. Another set of weights may have the same paths."""
        key = _weights_key(node)

        def paths() -> set[KeyPath]:
            modules = {each._setting.path for each in self.modules if _weights_key(each) == key}
            return self._with_parents(modules | {view.weight.path for view in holdings_of(node).model.views})

        return self.once((Draft.taken_in, key), paths)

    def _with_parents(self, paths: set[KeyPath]) -> set[KeyPath]:
        """Returns these paths and those that earlier edits have vacated, with all their prefixes."""
        paths = paths.union(*(plan.vacated for plan in self.earlier))
        return {path[:length] for path in paths for length in range(len(path) + 1)}


def _weights_key(node: Mox) -> Hashable:
    """Returns a key that is equal for the calls of a model on one set of weights."""
    views = holdings_of(node).model.views
    return views[0].weight.identity if views else None


def _model_of(node: Mox) -> Hashable:
    return module_frame(node).names[0].family, _weights_key(node)


def instance_of(node: Mox) -> tuple[Hashable, Hashable]:
    """Returns a key that is equal for the calls of one module on one set of weights."""
    return module_frame(node).names[0].instance, _weights_key(node)
