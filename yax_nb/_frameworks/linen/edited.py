"""A Linen module that runs an edited `apply` on the variables of its own scope."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax.core import unfreeze

from yax_nb._errors import warn
from yax_nb._frameworks.interface import Kwargs

_OF_ONE_APPLY = ("rngs", "mutable", "capture_intermediates")


def edited_module(
    fn: Any, traced: Kwargs, apply: Callable[..., Any], migrate: Callable[..., Any], name: str | None = None
) -> nn.Module | None:
    preset: Kwargs = {}
    while isinstance(fn, functools.partial) and not fn.args:
        fn, preset = fn.func, fn.keywords | preset
    original: Any = getattr(fn, "__self__", None)
    if not isinstance(original, nn.Module) or fn.__name__ != "apply":
        return None
    fixed = {key: value for key, value in preset.items() if key not in _OF_ONE_APPLY}
    fixed |= {"method": traced["method"]} if "method" in traced else {}

    class Edited(nn.Module):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            assert self.scope is not None
            kwargs, rngs, mutable = fixed | kwargs, _keys(self), self.scope.mutable
            if self.is_initializing() and not any(self.variables.values()):
                made = original.init(rngs, *args, mutable=mutable, **kwargs)
                _put(self, migrate(unfreeze(made), rngs.get("params")))
            variables = unfreeze(dict(self.variables))
            if self.is_initializing():
                variables.pop("cache", None)  # `init` takes a whole sequence, and a filled cache only one step
            out = apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
            if mutable is False:
                return out
            if not self.is_initializing():  # which leaves statistics as they start
                _put(self, out[1])
            return out[0]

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


def _keys(module: Any) -> dict[str, Any]:
    """The scope's own in its first call, so that it draws what the Mox draws. Later calls get new ones."""
    scope = module.scope
    firsts = {name: rng.as_jax_rng() for name, rng in scope.rngs.items() if not scope.rng_counters.get(name)}
    return {name: module.make_rng(name) for name in scope.rngs} | firsts


def _put(module: nn.Module, variables: Mapping[str, Any]) -> None:
    for collection, tree in variables.items():
        for name, value in tree.items() if module.is_mutable_collection(collection) else ():
            module.put_variable(collection, name, value)
