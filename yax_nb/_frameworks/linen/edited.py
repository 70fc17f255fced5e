"""A Linen module that runs an edited `apply` on the variables of its own scope.

This is what `as_module` returns. It has the original's variables under the same names, and draws the same random keys,
so it can take the original's place in a parent module.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
from flax.core import unfreeze

from yax_nb._errors import warn
from yax_nb._frameworks.interface import Kwargs
from yax_nb._frameworks.linen.state import entries, set_in
from yax_nb._tree.symbols import KeyPath

# The keywords that `apply` takes for itself, and does not hand to the method.
OF_ONE_APPLY = ("rngs", "mutable", "capture_intermediates")


def edited_module(
    fn: Any, traced: Kwargs, apply: Callable[..., Any], migrate: Callable[..., Any], name: str | None = None
) -> nn.Module | None:
    """Returns a module that runs the edited `apply`, or None unless `fn` is a module's `apply` or a partial of one.

    `traced` are the keywords of the traced call, and `migrate(variables, key)` converts what `init` gives.
    """
    preset: Kwargs = {}
    while isinstance(fn, functools.partial) and not fn.args:
        fn, preset = fn.func, fn.keywords | preset
    original: Any = getattr(fn, "__self__", None)
    if not isinstance(original, nn.Module) or fn.__name__ != "apply":
        return None
    fixed = {key: value for key, value in preset.items() if key not in OF_ONE_APPLY}
    fixed |= {"method": traced["method"]} if "method" in traced else {}

    class Edited(nn.Module):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            assert self.scope is not None
            # The scope's keys are lazy: each layer folds its whole path and its count of draws into them at once.
            kwargs, rngs, mutable = fixed | kwargs, dict(self.scope.rngs), self.scope.mutable
            kwargs["method"] = _CountingMethod(kwargs.get("method"), _DrawCounts.of(self.scope.rng_counters))
            # Under `init`, the original makes its variables, and `migrate` converts them.
            counts_of_init = None
            if self.is_initializing() and not any(self.variables.values()):
                (_, counts_of_init), made = original.init_with_output(rngs, *args, mutable=mutable, **kwargs)
                _put(self, migrate(unfreeze(made), rngs["params"].as_jax_rng() if "params" in rngs else None))
            variables = unfreeze(dict(self.variables))
            if self.is_initializing():
                variables.pop("cache", None)  # `init` takes a whole sequence, and a filled cache only one step
            out = apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
            # `apply` also returns the changed variables, unless nothing is mutable.
            (result, counts), changed = (out, {}) if mutable is False else out
            (counts_of_init or counts).write_to(self.scope.rng_counters)
            if not self.is_initializing():  # which leaves statistics as they start
                _put(self, changed)
            return result

        @nn.nowrap
        def sow(self, col: str, name: str, *args: Any, **kwargs: Any) -> bool:
            if (col, name) == ("intermediates", "__call__"):  # the only public sign of the caller's filter
                warn(
                    f"`capture_intermediates` gets the result of {type(self).__name__}, but none of its layers'. "
                    "For those, call the Mox: `edited(variables, x, capture_intermediates=True)`."
                )
            return super().sow(col, name, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Edited or self.scope is not None:
                return super().__reduce_ex__(protocol)
            return edited_module, (functools.partial(fn, **fixed), {}, apply, migrate, self.name)

    Edited.__name__ = Edited.__qualname__ = f"Edited{type(original).__name__}"
    return Edited(name=name)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _DrawCounts:
    """How often a scope and the scopes in it have drawn from each random stream."""

    items: tuple[tuple[KeyPath, int], ...]

    @classmethod
    def of(cls, counters: Mapping[Any, Any]) -> "_DrawCounts":
        return cls(tuple(entries(counters)))

    def write_to(self, counters: dict[Any, Any]) -> None:
        """Writes in place, since the scopes of a module's fields hold their parts of `counters` already."""
        for path, count in self.items:
            set_in(counters, path, count)


@dataclass(frozen=True)
class _CountingMethod:
    """A `method` for `apply` that goes on from these counts, and also returns the new ones.

    An `apply` counts from zero. In a parent the original would not, in its second call or when `scan` traces it again.
    """

    method: Any
    counts: _DrawCounts

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, _DrawCounts]:
        self.counts.write_to(module.scope.rng_counters)
        if self.method is None or isinstance(self.method, str):
            out = getattr(module, self.method or "__call__")(*args, **kwargs)
        elif isinstance(getattr(self.method, "__self__", None), nn.Module):  # as in `method=model.encode`
            out = self.method.__func__(module, *args, **kwargs)
        else:
            out = self.method(module, *args, **kwargs)
        return out, _DrawCounts.of(module.scope.rng_counters)


def _put(module: nn.Module, variables: Mapping[str, Any]) -> None:
    """Writes these variables into the module's scope, as far as their collections are mutable."""
    for collection, tree in variables.items():
        if module.is_mutable_collection(collection):
            for name, value in tree.items():
                module.put_variable(collection, name, value)
