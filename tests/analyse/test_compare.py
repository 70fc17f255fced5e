"""`compare`, against errors worked out by hand from Flax's own intermediates."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support.named_models import Decoder, X, decoder

import yax_nb as yax

MOX, VARIABLES = decoder()
PARTS = ["self_attn/q_proj", "self_attn/k_proj", "self_attn/v_proj", "self_attn/o_proj", "mlp/up_proj", "mlp/down_proj"]
DENSE = [*(f"layers_{index}/{part}" for index in range(3) for part in PARTS), "lm_head"]


@jax.jit
def outputs(variables):
    found = Decoder().apply(variables, X, capture_intermediates=True)[1]["intermediates"]
    return {"/".join(path[:-1]): value for path, (value,) in flatten_dict(found).items()}


def as_pytorch_has(values):
    return {
        "model." * (path != "lm_head") + path.replace("layers_", "layers.").replace("/", "."): np.asarray(x)
        for path, x in values.items()
        if path
    }


def relative(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def spoiled():
    """One kernel is transposed, as happens in a port."""
    variables = jax.tree.map(np.asarray, VARIABLES)
    layer = variables["params"]["layers_1"]["self_attn"]["o_proj"]
    layer["kernel"] = layer["kernel"].T
    return variables


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_port_from_pytorch(is_scanned):
    variables, theirs, ours = spoiled(), outputs(VARIABLES), outputs(spoiled())
    if is_scanned:
        layers = [variables["params"].pop(f"layers_{index}") for index in range(3)]
        variables["params"]["layers"] = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)
    rows = yax.compare("Dense", decoder(is_scanned)[0], as_pytorch_has(theirs))(variables, X)
    paths = [path.replace("layers/", f"layers_{at}/") for path, at in zip(rows.path, rows.iteration)]
    assert paths == DENSE
    np.testing.assert_allclose(rows.error, [relative(ours[path], theirs[path]) for path in DENSE], atol=1e-5)
    np.testing.assert_allclose(rows.largest, [abs(ours[path] - theirs[path]).max() for path in DENSE], atol=1e-4)
    assert [path for path, own in zip(paths, rows.own) if own > 1e-4] == ["layers_1/self_attn/o_proj"]


@pytest.mark.parametrize(
    "rule",
    [("Layer", yax.remat()), ("Layer", yax.roll()), ("Mlp", yax.wrap(lambda f, x: f(x))), ("*_proj", yax.lora(2))],
    ids=["remat", "roll", "wrap", "lora"],
)
def test_an_edit_that_moves_or_wraps_nodes(rule):
    selection = "Dense, Mlp, Layer"
    _, reference = yax.capture(selection, MOX)(VARIABLES, X)
    small = yax.sub(*rule, plain := yax.sub("up_proj", yax.nf4(), MOX))
    weights = yax.migrate(small, VARIABLES)
    rows, theirs = yax.compare(selection, small, reference)(weights, X), outputs(VARIABLES)
    assert len(rows) == len(reference) and list(rows.type[5:8]) == ["Dense", "Mlp", "Layer"]
    assert rows.error.iloc[-1] == pytest.approx(relative(small(weights, X), theirs["lm_head"]), rel=1e-3)
    assert list(rows[rows.own > 1e-4].name) == ["up_proj"] * 3
    # Its own error is that of its decoded kernel, on the original's input.
    layer = yax.merge(plain, yax.migrate(plain, VARIABLES))["params"]["layers_2"]["mlp"]["up_proj"]
    given = theirs["layers_1"] + theirs["layers_2/self_attn"]
    expected = relative(given @ layer["kernel"] + layer["bias"], theirs["layers_2/mlp/up_proj"])
    assert rows[rows.name == "up_proj"].own.iloc[-1] == pytest.approx(expected, rel=1e-3)


def test_each_call_of_a_module_and_only_the_branch_that_ran():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.Dense(64)
            x = layer(layer(x))
            return jax.lax.cond(x.sum() > 1e9, jnp.sin, jnp.cos, x)

    variables = {"params": {"Dense_0": VARIABLES["params"]["layers_0"]["self_attn"]["o_proj"]}}
    mox = yax.make_mox(Twice().apply)(variables, X)
    _, reference = yax.capture("Dense, sin, cos", mox)(variables, X)
    low = yax.sub("Dense", yax.cast(jnp.bfloat16), mox)
    rows = yax.compare("Dense, sin, cos", low, reference)(variables, X)
    assert len(rows) == 3 and 1e-4 < rows.error.min() < rows.error.max() < 2e-2
    with pytest.raises(yax.YaxError, match="no value"):  # a hook keeps only one of the calls
        yax.compare("Dense", mox, {"Dense_0": X})(variables, X)


def test_what_cannot_be_compared_is_told():
    reference = dict(outputs(VARIABLES))
    reference["lm_head"] = np.moveaxis(reference["lm_head"], -1, 1)
    reference[DENSE[0]] = reference[DENSE[0]].reshape(2, 5, 4, 16)  # with its heads apart, it is the same
    del reference[DENSE[1]]
    with pytest.warns(yax.YaxWarning, match=r"2 of the 19 nodes.*lm_head.*\(2, 8, 5\).*moveaxis"):
        rows = yax.compare("Dense", MOX, reference)(VARIABLES, X)
    assert list(rows.path) == [DENSE[0], *DENSE[2:-1]] and rows.error.max() < 1e-5
    with pytest.raises(yax.YaxError, match="which come second"):
        yax.compare("Dense", MOX, (X, reference))


def test_masks_and_large_values():
    x = np.float32([-np.inf, 3e30, 4e30])
    mox = yax.make_mox(jnp.negative)(x)
    _, reference = yax.capture("//neg", mox)(x)
    run = yax.compare("//neg", mox, reference)
    assert run(2 * x).error.item() == pytest.approx(1) and run(x).error.item() == 0
    assert np.isnan(run(x * np.nan).error.item())


def test_repeated_nodes_are_paired_by_their_numbers_or_not_at_all():
    def chain(x):
        return functools.reduce(lambda x, _: jnp.sin(x), range(11), x)

    mox = yax.make_mox(chain)(X)
    reference = dict(sorted(yax.capture("sin", mox)(X)[1].items()))  # `[10]` sorts before `[2]`
    assert yax.compare("sin", mox, reference)(X).error.max() < 1e-6
    with pytest.raises(yax.YaxError, match="another number of calls"):
        yax.compare("sin", yax.sub("(//sin)[1]", yax.skip(), mox), reference)(X)


def test_two_prefixes_that_fit_are_refused():
    reference = {f"{side}.lm_head": X for side in ("encoder", "decoder")}
    with pytest.raises(yax.YaxError, match="`decoder` and `encoder` fit equally"):
        yax.compare("lm_head", MOX, reference)


def test_rolled_blocks_are_paired_in_the_order_of_their_calls():
    class Shuffled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return functools.reduce(lambda x, name: nn.Dense(64, name=name)(x), ["d_0", "d_2", "last"], x)

    own = [VARIABLES["params"][f"layers_{at}"]["self_attn"]["o_proj"] for at in range(3)]
    variables = {"params": dict(zip(["d_0", "d_2", "last"], own))}
    mox = yax.make_mox(Shuffled().apply)(variables, X)
    rolled = yax.sub("Dense", yax.roll(), mox)
    rows = yax.compare("Dense", rolled, yax.capture("Dense", mox)(variables, X)[1])(yax.migrate(rolled, variables), X)
    assert list(rows.iteration) == [0, 1, 2] and rows.error.max() < 1e-5
