"""Checks that a recipe on weights means `edited(stored, x) == original(decode(stored), x)`, however a weight is used.

A cell of the matrix is a use, a form, a framework and a mode. The mode says where the use is:

traced   in the call that was traced
static   only under another value of a static argument. What was traced is a plain product
method   only in a method that was not traced
"""

import functools
import itertools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from support.checks import normal, numpy_normal, pairs
from support.kits import FRAMEWORKS, kit_of
from support.on_host import on_host
from support.weight_forms import FORMS, approximated, decoded, subtree, trained
from support.weight_models import models_of
from support.weight_uses import USES, Use

MODES = ("traced", "static", "method")
KERNEL = "layer/kernel"
X = normal(3, 4)


class Cell(NamedTuple):
    use: Use
    form: str
    framework: str
    mode: str

    def __str__(self):
        return "-".join(map(str, self))


def cells_of(use):
    """A loss is a function, and so has no other method."""
    modes = MODES[:2] if use.in_loss else MODES
    return [Cell(use, form, framework, mode) for framework, mode, form in itertools.product(FRAMEWORKS, modes, FORMS)]


def all_cells():
    return [cell for use in USES.values() for cell in cells_of(use)]


def pairings(cell):
    return set(itertools.combinations((cell.form, cell.framework, cell.mode), 2))


def sample(seed=0):
    """Each use with two forms, once traced and once not. Any two of a form, a framework and a mode meet somewhere."""
    chosen, met = [], set()
    for use in USES.values():
        cells = cells_of(use)
        random.Random(f"{seed} {use}").shuffle(cells)
        for is_traced in (True, False):
            fitting = [cell for cell in cells if (cell.mode == "traced") == is_traced]
            best = max(fitting, key=lambda cell: len(pairings(cell) - met))
            chosen.append(best)
            met |= pairings(best)
            cells = [cell for cell in cells if cell.form != best.form]
    return chosen


@functools.lru_cache(maxsize=2)
def original(use, framework, is_traced):
    """The unedited function, its weights, and its Mox."""
    models = models_of(framework)
    kernel, bias = (jnp.asarray(0.4 * numpy_normal(*shape, seed=3)) for shape in (use.axes.shape, (4,)))
    function, weights = models.build(use, kernel, bias)
    if not use.in_loss:
        return function, weights, models.trace(function, weights, X, is_traced)

    def loss(weights, x, is_used):
        y = function(weights, x, is_used)
        return use.in_loss(y, models.kernel_of(weights), models.params_of(weights)) if is_used else y.mean()

    return loss, weights, yax.make_mox(loss)(weights, X, is_traced)


def query_for(step, cell):
    """An adapter on one of a kernel's traced uses adapts that use alone, so its selection holds them all."""
    is_read_outside = cell.mode == "traced" and (cell.use.in_parent or cell.use.in_loss)
    is_layer_called = cell.use.name != "parent_bypasses_the_layer"
    return "//Net" if is_read_outside and (step.stage == "adapter" or not is_layer_called) else "//Layer"


def by_hand(cell, params):
    """The params of the unedited model, from those that are stored."""
    adapter = subtree(params, "layer/lora") or subtree(params, "lora")
    kernel = decoded(FORMS[cell.form], cell.use.axes, subtree(params, KERNEL), adapter)
    return {"bias": params["bias"], KERNEL: kernel}


def differentiated(fn, params, is_forward_only):
    """The output of `fn(params, X)`, and its derivatives for `X` and for the floats among the params."""
    floats = {path: array for path, array in params.items() if jnp.issubdtype(array.dtype, jnp.floating)}

    def loss(floats, x, params):
        out = fn(params | floats, x)
        return sum(jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(out)), out

    derivative = jax.jacfwd if is_forward_only else jax.grad
    (grads, x_grad), out = on_host(derivative(loss, (0, 1), has_aux=True), floats, X, params)
    return {"output": out, "gradients": grads, "gradient of x": x_grad}


def assert_agree(got, expected, tolerance, what):
    """The tolerance is relative to each array's largest value, and a NaN agrees with nothing."""
    names = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(expected)]
    for name, (a, b) in zip(names, pairs(got, expected)):
        a, b = np.asarray(a), np.asarray(b)
        assert np.isfinite(b).all(), f"The oracle is not finite: {name}"
        bound = tolerance * max(1, np.abs(b).max())
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=f"{what}: {name}", strict=True)


def check(cell):
    """Compares `migrate`, values, gradients and `merge` with the unedited model on a kernel decoded by hand."""
    use, steps, kit = cell.use, FORMS[cell.form], kit_of(cell.framework)
    function, weights, edited = original(use, cell.framework, cell.mode == "traced")
    for step in steps:
        edited = yax.sub(query_for(step, cell), step.recipe, edited)
    migrated = yax.migrate(edited, weights)
    decode = functools.partial(by_hand, cell)

    # The factors are rounded, and not their product, so that stack is only near to what is worked out here.
    closeness = 2e-2 if cell.form == "factorize+int8" else 1e-4
    wanted = approximated(steps, use.axes, kit.params(weights)[KERNEL])
    assert_agree(on_host(decode, kit.params(migrated))[KERNEL], wanted, closeness, "migrate")

    params = trained(kit.params(migrated))

    def results(function, weights, convert=dict):
        def run(params, x):
            filled = kit.with_params(weights, convert(params))
            if cell.mode == "method":
                return models_of(cell.framework).other(function, filled, x)
            return function(filled, x, True)

        return differentiated(run, params, use.is_forward_only)

    expected = results(function, weights, decode)
    if cell.mode != "method" or not kit.carries_edits:
        assert_agree(results(edited, migrated), expected, use.tolerance, "the Mox")
    # A loss is no part of the model, so only its Mox knows of it.
    if kit.carries_edits and not use.in_loss:
        assert_agree(results(function, migrated), expected, use.tolerance, "the migrated model")

    merged = yax.merge(edited, kit.with_params(migrated, params))
    assert jax.tree.structure(merged) == jax.tree.structure(weights)
    assert_agree(kit.params(merged), on_host(decode, params), 1e-5, "merge")
