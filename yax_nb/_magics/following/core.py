"""The arguments of a call as the magics hold them, and how one Mox is related to another."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from yax_nb._analyse.calls import with_new_refs
from yax_nb._frameworks.objects import object_framework
from yax_nb._frameworks.pytrees import is_tracer, take_arrays
from yax_nb._trace.arguments import take_call
from yax_nb._trace.recording import recording_of
from yax_nb._trace.traces import traces_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text


class CallArguments(NamedTuple):
    """The positional and keyword arguments of one call. Paths into them start with a position or a keyword."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def by_key(self) -> dict[int | str, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    def arrays(self) -> dict[KeyPath, Any]:
        signature, arrays, _ = take_call(*self)
        return dict(zip(signature.paths, arrays))

    def identities(self) -> dict[KeyPath, int]:
        """Returns the `id` of each array, which tells whether `migrate` has replaced it."""
        return {path: id(array) for path, array in self.arrays().items()}

    def settings(self) -> Hashable:
        """Returns a key that changes with the settings of the models in this call, as when a dropout is turned off."""
        signature, _, _ = take_call(*self)
        return signature.objects.key if signature.objects else None

    def obstacle(self) -> str | None:
        """Returns why this call cannot be run, or None if it can."""
        for path, array in self.arrays().items():
            if isinstance(array, jax.ShapeDtypeStruct):
                return f"argument {path_text(path)} is only a shape"
            if isinstance(array, jax.Array) and not is_tracer(array) and array.is_deleted():
                return f"argument {path_text(path)} has been deleted or donated"
        return None

    def in_own_containers(self) -> "CallArguments":
        """Returns the same arrays in new containers, since the user may put other arrays into theirs."""
        arrays, template = take_arrays(tuple(self))
        return CallArguments(*template.fill(arrays))

    def copy(self) -> "CallArguments":
        """Returns the same arrays in new objects and refs, so that a run updates nothing of the user's."""
        signature, arrays, _ = take_call(*self)
        return CallArguments(*signature.fill(with_new_refs(arrays))[:2])


class FrozenCall:
    """A call as it is at this moment, whatever becomes of its containers and objects."""

    def __init__(self, call: CallArguments) -> None:
        self._signature, self._arrays, _ = take_call(*call)

    def thaw(self) -> CallArguments:
        """Builds the arguments as they were, in new containers and objects."""
        return CallArguments(*self._signature.fill(self._arrays)[:2])

    def form(self, mox: Mox) -> tuple[Any, ...]:
        """Returns its structure, shapes, dtypes and meshes.

        `mox` knows the dicts of weights, whose order is ignored.
        """
        signature, unordered = self._signature, recording_of(mox).unordered
        named = [each if isinstance(each, jax.NamedSharding) else None for each in signature.shardings]
        orders = {path: keys for path, keys in signature.orders.items() if path not in unordered}
        return signature.template.treedef, signature.avals, named, orders

    def statics(self) -> list[Any]:
        """Returns all in it that is no array: settings, functions, and the classes of its objects."""
        template = self._signature.template
        return [template.statics, template.treedef, self._signature.objects]


class Original(NamedTuple):
    """The model that an edit was made from, for `%yax compare`. It keeps no weight alive that the edit has freed."""

    mox: Mox  # before the first of the edits
    weights: dict[KeyPath, weakref.ref[Any]]  # by path among its arguments
    settings: Hashable  # of the edited call, for as long as the two models are in the same mode


def stateful_owner(fn: Any) -> Any:
    """Returns the model that `fn` is or is a method of, if that holds its weights. Its Mox takes it first."""
    owner = fn.__self__ if hasattr(fn, "__func__") else fn
    return owner if object_framework(owner) else None


def is_root(value: Any) -> bool:
    """Whether the value is a whole trace, and not a node inside one."""
    # Not `isinstance`, which would wake any lazy proxy in the namespace.
    return type(value) is Mox and value._recording is not None


def is_same(first: Mox, second: Mox) -> bool:
    """Whether they are one Mox, or traces of it for two kinds of call."""
    return traces_of(first) is traces_of(second)


def has_loaded_edits(mox: Mox, original: Mox) -> bool:
    """Whether `load` has made one of the edits that lead from `original` to `mox`."""
    loaded = recording_of(mox).program.provenance.loaded_edits
    return any(edit.token in loaded for edit in mox.edits[len(original.edits) :])


def leads_to(original: Mox, mox: Mox) -> bool:
    """Whether `mox` is `original` or an edit of it."""
    old = recording_of(original)
    plans, count = recording_of(mox).program.plans, len(original.edits)
    # An edit has the original's plans first, and its next plan was made on that very trace.
    is_edit = len(plans) > count and plans[:count] == old.program.plans and plans[count].before is old.signature
    return is_edit or is_same(mox, original)
