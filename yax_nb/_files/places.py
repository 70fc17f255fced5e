"""The names of weights in a file. They are the same wherever a traced call takes those weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from yax_nb._edit.plan import plans_of
from yax_nb._edit.storage import collection_roots, outermost_calls
from yax_nb._errors import EditError
from yax_nb._frameworks.paths import holder_path
from yax_nb._trace.arguments import Signature
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import KeyPath, path_text, starts_with
from yax_nb._weights.locating import shapes_at

Shapes = Mapping[str, Any]
_MOST_LISTED = 8


def arguments_of(signature: Signature) -> dict[Any, Any]:
    args, kwargs = signature.abstract()
    return dict(enumerate(args)) | kwargs


def _roots(recording: Recording) -> dict[KeyPath, KeyPath]:
    """Where each collection or model lies among the arguments, and what the names of its weights begin with."""
    found = (item for carried in outermost_calls(recording) for item in collection_roots(carried).items())
    roots: dict[KeyPath, KeyPath] = {root: (collection,) for collection, root in found}
    return roots | {frame.model.location: () for frame in recording.module_frames if frame.model.location}


def named(recording: Recording, prefix: KeyPath, tree: Any, paths: Iterable[KeyPath]) -> dict[str, KeyPath]:
    """These paths in `tree`, which is the part of the arguments at `prefix`. A box adds nothing to a name."""
    roots = {root: start for root, start in _roots(recording).items() if starts_with(root, prefix)}
    if len(set(roots.values())) < len(roots):
        roots = {}  # several models, which only their places tell apart
    names: dict[str, KeyPath] = {}
    for path in paths:
        whole = (*prefix, *holder_path(tree, path))
        root = next((root for root in roots if starts_with(whole, root)), prefix)
        name = path_text((*roots.get(root, ()), *whole[len(root) :]))
        if names.setdefault(name, path) != path:
            raise EditError(f"Two weights would have the name {name} in a file. Give one of them another key.")
    return names


def models(recording: Recording, *, only_params: bool = True) -> list[dict[str, list[int]]]:
    """For each model in the call: the shapes of its weights before any edit. Caches differ from trace to trace."""
    plans = plans_of(recording)
    signature = plans[0].before if plans else recording.signature
    arguments = arguments_of(signature)
    state = {each.argument for each in recording.mox._held() if only_params and each.collection != "params"}
    return [
        {
            path_text(holder_path(arguments, (*root, *path))[len(root) :]): list(shape)
            for path, shape in shapes_at(signature, root).items()
            if (*root, *path) not in state
        }
        for root, start in _roots(recording).items()
        if start in ((), ("params",))
    ]


def differences(saved: Shapes, here: Shapes) -> list[str]:
    """Of what was saved from what is here."""
    return [
        f"{name} has the shape {tuple(shape)} in the file and {tuple(here[name])} here"
        if name in here
        else f"{name} is only in the file"
        for name, shape in saved.items()
        if name not in here or tuple(here[name]) != tuple(shape)
    ]


def listed(items: Iterable[str]) -> str:
    lines = list(items)
    more = [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + more) + "\n"
