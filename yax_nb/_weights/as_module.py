"""`as_module`: an edited Mox as a module of its framework."""

import functools
from typing import Any

from yax_nb._errors import EditError
from yax_nb._frameworks.registry import frameworks
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._weights.migration import migrate_initial


@takes_results
def as_module(edited: Mox) -> Any:
    """For a Mox of a module's `apply`: a module whose call is the edited computation.

    Its `init(key, x)` gives `migrate(edited, model.init(key, x), key)`, and its `apply` takes those variables. It
    can be a submodule, and be lifted by `scan` or `remat`.

    >>> tuned = yax.as_module(yax.sub("//Dense", yax.lora(2), mox))
    >>> fresh = tuned.init(jax.random.key(1), x)
    >>> sorted(fresh["params"]["layers_0"]), tuned.apply(fresh, x).shape
    (['bias', 'kernel', 'lora'], (3, 2))
    """
    recording = recording_of(edited)
    if any(plan.extra_inputs for plan in recording.program.plans):
        raise EditError(
            "This Mox takes extra inputs for a node of another trace, which the model's `init` does not. "
            "Pass a module or `call(fn)` as the replacement."
        )
    fn, kwargs = recording.program.fn, recording.signature.abstract()[1]
    for framework in frameworks():
        module = framework.as_module(fn, kwargs, edited, functools.partial(migrate_initial, edited))
        if module is not None:
            return module
    raise EditError(
        f"`as_module` needs a trace of a module's `apply`, and this one is of `{edited.entrypoint}`. Take the edits "
        "there: `as_module(replay(edited, make_mox(model)(x)))`. A model that holds its weights needs none: "
        "`migrate(edited, model)` is the edited module."
    )
