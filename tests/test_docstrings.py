"""Each public name has typed arguments, and a docstring whose example runs."""

import doctest
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from IPython.core.interactiveshell import InteractiveShell

import yax_nb as yax


@pytest.fixture(scope="module")
def names():
    """What the package's own docstring says that the examples may use."""
    model, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((3, 4))
    variables = model.init(jax.random.key(0), x)
    mox = yax.make_mox(model.apply)(variables, x)
    return {"yax": yax, "jax": jax, "jnp": jnp, "nn": nn, "model": model, "x": x, "variables": variables, "mox": mox}


@pytest.mark.parametrize("name", yax.__all__)
def test_the_example_runs(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = {"shell": InteractiveShell(ipython_dir=str(tmp_path))} if "ipython" in name else {}
    example = doctest.DocTestParser().get_doctest(getattr(yax, name).__doc__, names | shell, name, None, 0)
    report = []
    result = doctest.DocTestRunner().run(example, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def test_arguments_are_typed():
    functions = filter(inspect.isfunction, (getattr(yax, name) for name in yax.__all__))
    untyped = {
        parameter.name
        for function in functions
        for parameter in inspect.signature(function).parameters.values()
        if parameter.annotation in (Any, parameter.empty) and parameter.kind < parameter.VAR_POSITIONAL
    }
    assert untyped == {"x", "weights", "picked", "rest"}  # any pytree
