"""Code is saved as a name, which never stands for other code."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_near, normal
from support.saved_models import MOX, VARIABLES, X, by_hand

import yax_nb as yax


def cube(x):
    return x**3


def scaling(factor):
    def scaled(x):
        return factor * x

    return scaled


def names_in(folder):
    return json.loads((folder / "edits.json").read_text())["functions"]


def calling(fn, mox=MOX):
    return yax.sub("//relu", yax.call(fn), mox)


def test_the_error_gives_the_argument_that_loads(tmp_path):
    yax.save(tmp_path, calling(cube))
    with pytest.raises(yax.YaxError, match="names code of yours") as raised:
        yax.load(tmp_path, MOX, VARIABLES)
    edited, weights = yax.load(tmp_path, MOX, VARIABLES, **eval(f"dict({str(raised.value).split('`')[1]})"))
    assert_near(edited(weights, X), by_hand(VARIABLES, cube))


def test_only_a_plain_definition_has_a_name_that_a_namespace_can_answer(tmp_path):
    older = {}
    exec("def cube(x): return x**3\nold = cube\ndef cube(x): return x", older)
    exec("def make(k):\n def scaled(x): return k * x\n return scaled\nscaled = make(2)", older)
    for fn in (older["scaled"], scaling(2), lambda x: -x, jax.vmap(cube), jax.jit(cube), older["old"]):
        yax.save(tmp_path, calling(fn))
        with pytest.raises(yax.YaxError, match="names code of yours"):
            yax.load(tmp_path, MOX, functions={"cube": cube, "scaled": scaling(3), "<lambda>": abs})
    assert names_in(yax.save(tmp_path, calling(scaling(2)))) == ["scaled(factor=2)"]
    assert names_in(yax.save(tmp_path, calling(lambda x, by=2: x + by))) == ["lambda x, by=2: x + by (by=2)"]
    edited, _ = yax.load(tmp_path, MOX, functions={names_in(tmp_path)[0]: cube})  # the user's word counts
    assert_near(edited(VARIABLES, X), by_hand(VARIABLES, cube))


def test_two_functions_of_one_name_are_numbered(tmp_path):
    first, second = {}, {}
    exec("def around(f, x): return f(x) + 1", first)
    exec("def around(f, x): return f(x) * 2", second)
    edited = yax.sub("(//Dense)[2]", yax.wrap(second["around"]), yax.sub("//relu", yax.wrap(first["around"]), MOX))
    assert names_in(yax.save(tmp_path, edited)) == ["around #1", "around #2"]
    edited, _ = yax.load(tmp_path, MOX, functions={"around #1": first["around"], "around #2": second["around"]})
    assert_near(edited(VARIABLES, X), 2 * by_hand(VARIABLES, lambda x: np.maximum(x, 0) + 1))


def test_an_initialiser_is_named_with_its_settings(tmp_path):
    new = nn.Dense(3, kernel_init=nn.initializers.normal(0.02), bias_init=nn.initializers.ones, dtype=jnp.float16)
    (name,) = names_in(yax.save(tmp_path, yax.sub("(//Dense)[2]", new, MOX, resize=True)))
    assert "stddev=0.02" in name


def test_what_cannot_come_back_is_refused_at_once(tmp_path):
    with pytest.raises(yax.YaxError, match=r"//relu cannot be saved.*holds arrays.*functools.partial"):
        yax.save(tmp_path / "new", calling(scaling(normal(8))))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["os.system", "this", "jax.numpy.load", "jax.numpy.save", "jax.numpy.__builtins__"])
def test_a_file_names_nothing_beyond_the_table(name, tmp_path):
    file = yax.save(tmp_path, calling(jax.nn.gelu)) / "edits.json"
    file.write_text(file.read_text().replace("jax.nn.gelu", name))
    with pytest.raises(yax.YaxError, match="not among JAX's functions"):
        yax.load(tmp_path, MOX)
