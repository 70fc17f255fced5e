"""Selections by name, and slips that would select other layers than were meant. Each piece of advice is run."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.named_models import decoder
from support.query_models import paths

import yax_nb as yax

MOX, VARIABLES = decoder()


def in_each(*ends):
    return [f"layers_{index}/{end}" for index in range(3) for end in ends]


Q, QV = in_each("self_attn/q_proj"), in_each("self_attn/q_proj", "self_attn/v_proj")
QKV = in_each(*(f"self_attn/{n}_proj" for n in "qkv"))
PROJ = in_each(*(f"self_attn/{n}_proj" for n in "qkvo"), "mlp/up_proj", "mlp/down_proj")
DENSE = [*PROJ, "lm_head"]


def advice(message):
    return re.search(r"(?:Did you mean|[Ww]rite) `([^`]*)`", str(message))[1]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("q_proj", Q),
        ("  q_proj\r\n", Q),
        ("//q_proj", Q),
        ("Dense", DENSE),
        ("D*se", DENSE),
        ("relu", in_each("mlp")),
        *((text, QV) for text in ("q_proj, v_proj", "v_proj,q_proj,", "q_proj|v_proj", "['q_proj', \"v_proj\"]")),
        (["q_proj", "v_proj"], QV),
        *((text, PROJ) for text in ("*_proj", ".*proj", "//*_proj")),
        ("?_proj", in_each(*(f"self_attn/{n}_proj" for n in "qkvo"))),
        *((text, ["layers_0/mlp"]) for text in ("layers.0.mlp", "layers_0/mlp", "//layers_0.mlp")),
        *((text, in_each("mlp")) for text in ("layers.*.mlp", "//layers_*/mlp", "//Layer[mlp]/Mlp")),
        ("layers_1.**.q_proj", Q[1:2]),
        ("Dense, !lm_head", PROJ),
        ("*_proj, ! mlp, !o_proj", QKV),
        ("//**/Dense", DENSE),
        ("//self_attn/*_proj[@use_bias=False]", QKV),
    ],
    ids=str,
)
def test_names_select(typed, expected):
    assert list(yax.table(typed, MOX).path) == expected


@pytest.mark.parametrize("typed", ["proj", "attn.q_proj", "layers.0.q_proj", "layers.00.mlp", "q_proj.self_attn"])
def test_a_name_is_the_end_of_a_path_in_whole_parts(typed):
    assert yax.query(typed, MOX, missing_ok=True) == ()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ('//Dense["q_proj"]', Q),
        ("//Dense[$name]", Q),
        ('//Dense[("q_proj", "v_proj")]', QV),
        ("//Dense[\"@name='q_proj'\"]", Q),
        ("//Dense[q_proj]", Q),
        ("//Dense[not(lm_head)]", PROJ),
        ("//Dense[use_bias=False]", QKV),
        ("//Dense[not(use_bias)]", QKV),
        ("//Dense[not(features=8)]", PROJ),
        ("//Dense[not(@features < n)]", PROJ),
        ("//Dense[not(@name=lm_head)]", PROJ),
        ("//Dense[contains(@name, q_proj)]", Q),
        ('//Dense[contains(name, "q_")]', Q),
        ('//Dense[matches(".*proj", @name)]', PROJ),
        ('//Dense[@name.endswith("proj")]', PROJ),
        ("//Dense[@out_shape[-1]=8]", ["lm_head"]),
        ("//Dense[@out_shape[2]=128]", in_each("mlp/up_proj")),
        ("q_proj v_proj", QV),
        *((text, PROJ) for text in ("Dense except lm_head", "Dense, -lm_head", "Dense, not(lm_head)")),
        *((text, QV) for text in (".*(q_proj|v_proj)", "(q|v)_proj", "layers.[0-3].self_attn.(q|v)_proj")),
        (r".*\.1\.mlp\..*", PROJ[10:12]),
        ("//Dense[not(layers_0)]", DENSE[6:]),
    ],
)
def test_what_cannot_be_right_is_an_error(typed, expected):
    with pytest.raises(yax.QueryError) as caught:
        yax.sub(yax.XPath(typed, name="q_proj", n=9), yax.lora(2), MOX, missing_ok=True)
    assert paths(yax.query(advice(caught.value), MOX, name="q_proj", n=9)) == expected


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("q_proj, v_prj", QV),
        ("//q_proj | //v_prj", QV),
        ("q_proj | //v_proj", QV),
        ("Dense, !lm_hed", PROJ),
        ('//Dense[@name=["q_proj", "v_prj"]]', QV),
        ('//Dense[@name="q_proj" or @name="v_prj"]', QV),
        ('//Dense[@name!="lm_hed"]', PROJ),
        ("//Dense[not(ancestor::MLP)][not(@use_bias=True)]", QKV),
        ("//Dense[not(@feature=8)]", PROJ),
        ('//Dense[@name="*_proj"]', PROJ),
        (r'//Dense[matches(@path, "layers_0\.mlp")]', PROJ[4:6]),
        ("Q_PROJ", Q),
        ("proj", PROJ),
        ("all-linear", PROJ),
        ("q_proj.kernel", Q),
        ("model.layers.0.mlp", ["layers_0/mlp"]),
        ("layers_0.q_proj", Q[:1]),
        ("count(//Linear)", 19),
        ("sum(//lm_head/@params)", 64 * 8 + 8),
    ],
)
def test_a_part_that_matches_nothing_gets_a_warning(typed, expected):
    with pytest.warns(yax.YaxWarning) as caught:
        found = yax.query(typed, MOX)
    assert yax.query(typed, MOX, missing_ok=True) == yax.query(yax.XPath(typed, missing_ok=True), MOX) == found
    (warning,) = caught
    meant = yax.query(advice(warning.message), MOX)
    assert warning.filename == __file__ and (meant if isinstance(meant, int) else paths(meant)) == expected


@pytest.mark.parametrize("selection", [["q_proj", "v_prj"], ["q_proj", "//Mlp/v_proj"], "//q_proj | //Mlp/v_proj"])
@pytest.mark.parametrize(
    "use",
    [
        lambda selection: yax.sub(selection, yax.skip(), MOX),
        lambda selection: yax.split(selection, MOX, VARIABLES),
        lambda selection: yax.capture(selection, MOX),
        lambda selection: yax.table(selection, MOX),
        lambda selection: yax.to_graphviz(MOX, selection, depth=1),
    ],
)
def test_every_function_tells_of_an_empty_arm(use, selection):
    with pytest.raises(yax.YaxWarning, match="v_pr"):
        use(selection)


def test_what_xpath_selects_stays_but_not_in_silence():
    layer = yax.query("layers_0", MOX)[0]
    assert paths(yax.query("Mlp/Dense", layer)) == PROJ[4:6]
    (top,) = yax.query("Decoder", MOX)
    with pytest.warns(yax.YaxWarning, match="leaves out 18 more") as caught:
        assert paths(yax.query("Dense", top)) == ["lm_head"]
    assert paths(yax.query(advice(caught[0].message), top)) == DENSE


def test_a_layer_is_not_left_out_of_a_module_that_is_edited_whole():
    with pytest.raises(yax.QueryError, match="cannot be left out"):
        yax.sub("Layer, !layers.1.mlp", yax.nf4(), MOX)


def test_or_between_names():
    with pytest.raises(yax.QueryError) as caught:
        yax.sub("q_proj or v_proj", yax.lora(2), MOX)
    assert paths(yax.query(advice(caught.value), MOX)) == QV


@pytest.mark.parametrize("mox", [lambda: decoder(True)[0], lambda: yax.sub("Layer", yax.roll(), MOX)])
def test_a_number_does_not_pick_all_layers_of_a_loop(mox):
    with pytest.raises(yax.EditError, match="iterations=") as caught:
        yax.sub("layers.0.mlp", yax.patch(0), looped := mox())
    assert yax.query(advice(caught.value), looped) == yax.query("Mlp", looped)


def test_a_numbered_sibling_is_not_inside():
    class Both(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="mlp_2")(nn.Dense(2, name="mlp")(x))

    x = jnp.ones(2)
    mox = yax.make_mox(Both().apply)(jax.eval_shape(Both().init, jax.random.key(0), x), x)
    assert yax.query("mlp.*", mox, missing_ok=True) == ()


def test_python_s_len():
    with pytest.raises(yax.QueryError) as caught:
        yax.query("len(//Dense)", MOX)
    assert yax.query(advice(caught.value), MOX) == 19


def test_a_model_with_no_modules_goes_by_its_weights():
    def predict(params, x):
        return jnp.tanh(x @ params["up"]["w"] + params["up"]["b"]) @ params["down"]["w"]

    params = {"up": {"w": jnp.ones((4, 8)), "b": jnp.ones(8)}, "down": {"w": jnp.ones((8, 2))}}
    mox = yax.make_mox(predict, weights=0)(params, jnp.ones((3, 4)))
    assert jax.tree.structure(yax.split("up", mox, params)[0]) == jax.tree.structure({"up": params["up"]})
    adapted = yax.migrate(yax.sub("up", yax.lora(2), mox), params)
    assert ("lora" in adapted["up"], "lora" in adapted["down"]) == (True, False)
    with pytest.raises(yax.EditError, match="several equations"):
        yax.sub("up", yax.wrap(lambda f, *args: 2 * f(*args)), mox)
    nested = {"mlp": params}
    mox = yax.make_mox(lambda params, x: predict(params["mlp"], x), weights=0)(nested, jnp.ones((3, 4)))
    assert all(jax.tree.leaves(yax.mask("mlp", mox, nested)))


def test_an_edit_by_name_is_saved(tmp_path):
    tuned = yax.sub("layers.*.self_attn.q_proj, v_proj", yax.lora(2), MOX)
    yax.save(tmp_path / "run", tuned, yax.migrate(tuned, VARIABLES))
    assert paths(yax.query("//LoRA/..", yax.load(tmp_path / "run", MOX)[0])) == QV
