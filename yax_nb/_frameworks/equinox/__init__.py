"""Equinox: a model is an immutable pytree, and its state is passed in and out.

`calls.py` tags modules and follows their calls. This file adds how weights are laid out, how a module is saved, and how
`freeze` holds the statistics in a `State`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.equinox.calls import Arrays, EquinoxCalls, is_index
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs, Spread, Store, homes_below
from yax_nb._frameworks.objects import Tag
from yax_nb._frameworks.placement import Stack
from yax_nb._frameworks.pytrees import children_of, is_atomic
from yax_nb._frameworks.registry import is_state
from yax_nb._tree.symbols import KeyPath, plain_keys


class _Equinox(EquinoxCalls):
    """The adapter. `interface.py` and `objects.py` say what each method is for."""

    library, namespace, evaluation = eqx, "equinox", "`eqx.nn.inference_mode`"
    own_scopes, state_types = ("eqx.",), (eqx.nn.State,)

    def is_fixed(self, name: str, has_parts: bool) -> bool:
        is_bias_flag = name.startswith("use_") and name.endswith("_bias")
        return is_bias_flag or name == "depth" or super().is_fixed(name, has_parts)

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store | None:
        leaves = jax.tree.leaves((args, kwargs), is_leaf=lambda value: is_state(value) or is_atomic(value))
        states = list(filter(is_state, leaves))
        return _Statistics(host, states) if states and host and host.model.framework is self else None

    def bundle(self, arrays: Mapping[str, Any], spread: Spread, kernel: Any, is_adapter: bool = False) -> Any:
        return self.copy(LoRA(arrays["a"], arrays["b"]) if is_adapter else Arrays(), None, arrays)

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        return [] if is_index(value) else children_of(value)

    def rewrite(self, model: Any, changes: Mapping[KeyPath, Any]) -> Any:
        fields = {
            name: paths.rewrite(vars(model).get(name), below) for name, below in paths.by_first_key(changes).items()
        }
        return self.copy(model, self.tag_of(model), fields)

    def instantiate(self, module: Any, place: Callable[[Any], Any], near: Any, stack: Stack) -> Any:
        if any(map(is_index, self.modules(module))):
            raise EditError(
                f"{type(module).__name__} keeps statistics, for which the model's `State` has no place. Put it in "
                "with `eqx.tree_at`, and make the state anew."
            )
        return self.copy(jax.tree.map(place, module), (self.tag_of(module) or Tag())._replace(is_added=True))

    def can_assemble(self, cls: type) -> bool:
        return issubclass(cls, eqx.Module) and not self.is_plumbing(cls)

    def parts(self, value: Any) -> dict[str, Any]:
        self.require_unedited(value)
        return {name: part for name, part in vars(value).items() if not name.startswith("__")}

    def assemble(self, cls: type, parts: dict[str, Any]) -> Any:
        module: Any = object.__new__(cls)
        vars(module).update(parts)
        return self.copy(module, None)

    def mask(self, model: Any, picked: set[KeyPath]) -> Any:
        return jax.tree.map_with_path(lambda keys, _: plain_keys(keys) in picked, model)

    def split(self, model: Any, picked: set[KeyPath]) -> tuple[Any, Any]:
        return eqx.partition(model, self.mask(model, picked))

    def join(self, picked: Any, rest: Any) -> Any:
        return eqx.combine(picked, rest) if self.is_module(rest) else None


class LoRA(eqx.Module):
    """Holds an adapter beside the kernel that it adapts."""

    a: jax.Array
    b: jax.Array


class _Statistics(Store):
    """The `State` arguments of a call. Their updates are in its result, so there is nothing to carry out."""

    def __init__(self, host: Host, states: list[eqx.nn.State]) -> None:
        self.host, self.states = host, states

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        self.before = jax.tree.map(lambda x: x, self.states[0])  # a state that has been set cannot be read
        return host, args, kwargs

    def hold(self, out: Any, changes: dict[Any, Any], is_held: Callable[[Held], bool]) -> tuple[Any, dict[Any, Any]]:
        """Puts the old values of the held statistics back into each `State` in the result."""
        host = self.host
        leaves = jax.tree.leaves_with_path(host.module, is_leaf=is_index)
        found = [(plain_keys(keys), leaf) for keys, leaf in leaves if is_index(leaf)]
        indices = [
            index
            for path, index in found
            if is_held(Held("batch_stats", (*host.path, *path), None, homes=homes_below(host.homes, path)))
        ]

        def held(value: Any) -> Any:
            if not is_state(value):
                return value
            return jax.tree.map(lambda x: x, value).update(self.before.substate(indices))

        return jax.tree.map(held, out, is_leaf=is_state), changes


FRAMEWORK = _Equinox()
