"""Each interaction with the widget, in JupyterLab. Notebook 7 comes last, on the same server and kernel."""

import re

import lxml.etree
import nbformat
import pytest
from jupyter_driver import Notebook
from playwright.sync_api import expect
from support.viewer_models import NASTY
from viewer_page import Viewer, eventually, expect_plain_tree_folds, show

SELECTED = "[node.attrs['path'] for node in w.selected]"


def test_rows_fold_and_a_run_opens(lab):
    viewer = show(lab)
    expect(viewer.rows).to_have_count(20)
    cells = ["up", "Dense", "f32[2,8,16]", "f32[2,8,64]", "1.09K", "33.8K"]
    expect(viewer.row("up").get_by_role("gridcell")).to_have_text(cells)
    viewer.expect_whole_shapes()
    viewer.row("block_0").dblclick()
    expect(viewer.rows).to_have_count(8)
    viewer.toggle("block_0 … block_31")
    expect(viewer.rows).to_have_count(6)
    expect(viewer.row("block_0 … block_31")).to_contain_text("×32")
    viewer.toggle("block_0 … block_31")
    expect(viewer.table).to_have_attribute("aria-rowcount", str(1 + 6 + 32))
    viewer.toggle("block_1")
    viewer.toggle("block_1")
    viewer.table.evaluate("table => table.scrollTo(0, 1e6)")
    viewer.toggle("block_31")  # not sent ahead, so the kernel is asked
    expect(viewer.table).to_have_attribute("aria-rowcount", str(1 + 6 + 32 + 4))


def test_the_rest_of_a_run_takes_the_place_of_its_row(lab):
    viewer = show(lab)
    viewer.row("31 more like it").click()
    viewer.expect_cursor("block_1")
    expect(viewer.row("block_1")).to_have_attribute("aria-level", "4")
    expect(viewer.row("31 more like it")).to_have_count(0)


def test_primitives_and_helpers_come_and_go(lab):
    viewer = show(lab, "models.scanned()")
    modules = ["apply", "Scanned", "layers", "Dense_0", "relu", "head"]
    expect(viewer.names()).to_have_text(modules)
    expect(viewer.row("layers").locator(".yax-badge")).to_have_text(["scan ×4", "remat"])
    viewer.button("Primitives").click()
    expect(viewer.names()).to_contain_text(["scan", "remat", "layers", "Dense_0", ".squash"])
    viewer.toggle("Dense_0")
    expect(viewer.row("dot_general")).to_be_visible()
    viewer.button("Primitives").click()
    expect(viewer.names()).to_have_text(modules)


def test_a_query_counts_steps_and_filters(lab):
    viewer = show(lab)
    viewer.box.press_sequentially("//Dense[@features=64]")
    expect(viewer.part("count")).to_have_text("1 of 32")
    expect(viewer.names(".yax-match")).to_have_text(["up"])
    expect(viewer.row("31 more like it").locator(".yax-hits")).to_have_text("31")
    eventually(lab, "[w.query, len(w.matches)]", ["//Dense[@features=64]", 32])

    viewer.box.press("Shift+Enter")
    expect(viewer.part("count")).to_have_text("32 of 32")
    expect(viewer.row("block_31")).to_have_attribute("aria-expanded", "true")
    viewer.expect_cursor("up")
    viewer.box.press("Enter")
    viewer.button("Next match").click()
    expect(viewer.part("count")).to_have_text("2 of 32")
    viewer.button("Previous match").click()
    expect(viewer.part("count")).to_have_text("1 of 32")

    viewer.box.fill("//Block[@name='block_5']//softmax")
    viewer.button("Matches only").click()
    expect(viewer.names()).to_have_text(["apply", "Decoder", "block_5", "attn", "softmax"])
    viewer.box.press("Escape")
    expect(viewer.rows).to_have_count(20)


def test_words_values_and_mistakes(lab):
    viewer = show(lab)
    viewer.box.fill("NORM")
    expect(viewer.part("count")).to_have_text("1 of 65")
    viewer.box.fill("//Dense[@features==1]")
    expect(viewer.part("top")).to_contain_text("^")
    expect(viewer.box).to_have_attribute("aria-invalid", "true")
    expect(viewer.rows).to_have_count(20)
    viewer.box.fill("//dense")
    expect(viewer.part("count")).to_have_text("No match")
    expect(viewer.part("answer").first).to_contain_text("Dense")
    viewer.box.fill("count(//Block)")
    expect(viewer.part("answer").first).to_have_text("= 32")


def test_python_sets_the_query_and_the_selection(lab):
    viewer = show(lab, "mox, '//Embed'")
    expect(viewer.names(".yax-match")).to_have_text(["embed", "embed"])
    lab.value(after="w.query = '//gelu'")
    expect(viewer.box).to_have_value("//gelu")
    expect(viewer.part("count")).to_have_text("1 of 32")
    lab.value(after="""w.selected = '//dot_general[@path="block_25/mlp/down"]'""")
    expect(viewer.panel).to_contain_text("block_25/mlp/down")
    viewer.expect_cursor("dot_general")
    lab.value(after="w.selected = ()")
    expect(viewer.panel).to_be_hidden()


def test_a_click_selects_and_links_lead_on(lab):
    viewer = show(lab)
    viewer.row("up").click()
    eventually(lab, SELECTED, ["block_0/mlp/up"])
    expect(viewer.panel.get_by_role("group", name="Weights")).to_contain_text("kernelf32[16,64]")
    expect(viewer.panel.get_by_role("group", name="Fields")).to_contain_text("features64")
    expect(viewer.panel.locator(".yax-token-keyword").first).to_have_text("def")
    viewer.row("down").click(modifiers=["ControlOrMeta"])
    eventually(lab, SELECTED, ["block_0/mlp/up", "block_0/mlp/down"])
    viewer.panel.get_by_role("button", name="add").click()  # the residual, which this view hid
    viewer.expect_cursor("add")
    eventually(lab, "[node.tag for node in w.selected]", ["add"])
    viewer.button("Close").click()
    eventually(lab, SELECTED, [])
    expect(viewer.table).to_be_focused()


def test_copy_buttons(lab):
    viewer = show(lab)
    viewer.row("up").click()
    copied = [viewer.copy(name) for name in ("XPath", "All like it", "%%yax cell")]
    xpath = '//Dense[@path="block_0/mlp/up"]'
    assert copied[:2] == [xpath, "//Dense"]
    assert copied[2].startswith(f"%%yax -m mox -o edited\n{xpath} -> ")


def test_the_keyboard_is_the_grid_s_and_not_the_notebook_s(lab):
    viewer = show(lab)
    viewer.box.click()
    keys = lab.page.keyboard
    for key, name in [
        ("ArrowDown", "apply"),
        ("ArrowDown", "Decoder"),
        ("ArrowRight", "embed"),
        ("End", "embed"),
        ("ArrowUp", "norm"),
        ("ArrowLeft", "Decoder"),
        ("PageDown", "embed"),
        ("PageUp", "apply"),
        ("Home", "apply"),
        ("ArrowRight", "Decoder"),
    ]:
        keys.press(key)
        viewer.expect_cursor(name)
    expect(viewer.table).to_have_attribute("aria-activedescendant", viewer.row("Decoder").get_attribute("id"))
    keys.press("ArrowLeft")
    expect(viewer.rows).to_have_count(2)
    keys.press("*")
    expect(viewer.rows).to_have_count(20)
    keys.press("Enter")
    eventually(lab, "[node.attrs['type'] for node in w.selected]", ["Decoder"])
    keys.type("baxddm")
    keys.press("Escape")
    expect(viewer.panel).to_be_hidden()
    expect(viewer.table).to_be_focused()
    keys.type("/attn")
    expect(viewer.box).to_have_value("attn")
    assert [cell["cell_type"] for cell in lab.cells()] == ["code"]
    keys.press("ArrowDown")
    keys.press("Shift+Enter")  # still runs the cell
    expect(lab.page.locator(".jp-Notebook .jp-Cell")).to_have_count(2)


def test_the_graph_pans_zooms_drills_down_and_downloads(lab):
    viewer = show(lab)
    viewer.row("block_0").click()
    viewer.button("Graph").click()
    sheet, canvas = viewer.part("sheet"), viewer.part("canvas")
    expect(sheet).to_contain_text("softmax")
    before, area = sheet.bounding_box(), canvas.bounding_box()
    lab.page.mouse.move(area["x"] + 20, area["y"] + 100)
    lab.page.mouse.down()
    lab.page.mouse.move(area["x"] + 60, area["y"] + 130)
    lab.page.mouse.up()
    assert sheet.bounding_box()["x"] == pytest.approx(before["x"] + 40, abs=1)
    viewer.button("Zoom in").click()
    assert sheet.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)
    viewer.button("Fit").click()
    assert sheet.bounding_box()["height"] <= area["height"]
    sheet.get_by_text("down", exact=True).click()
    expect(viewer.part("graph-title")).to_have_text("down: Dense")
    viewer.button("Draw what holds this").click()
    expect(viewer.part("graph-title")).to_have_text("mlp: Mlp")
    expect(viewer.part("crumbs")).to_contain_text("block_0")
    expect(sheet).not_to_contain_text("tanh")
    viewer.root.get_by_role("combobox", name="Depth").select_option("3")
    expect(sheet).to_contain_text("tanh")
    with lab.page.expect_download() as download:
        viewer.button("SVG").click()
    assert download.value.suggested_filename == "block_0_mlp_Mlp.svg"
    assert "tanh" in "".join(lxml.etree.parse(download.value.path()).getroot().itertext())
    viewer.button("Tree").click()
    viewer.expect_cursor("mlp")


def test_a_click_in_the_graph_goes_to_what_the_box_says(lab):
    viewer = show(lab, "mox, '//Attention[@path=\"block_25/attn\"]'")
    viewer.button("Graph").click()
    sheet, bar = viewer.part("sheet"), viewer.part("graph-bar")
    expect(sheet).to_contain_text("1 of 32 at block_25/attn")
    viewer.button("Fit").click()
    sheet.get_by_text("1 of 32 at block_25/attn").click()
    expect(bar).to_contain_text("block_25attn: Attention")
    viewer.button("Zoom out").click()
    placed = sheet.get_attribute("style")
    viewer.button("Close").click()
    eventually(lab, "len(w.selected)", 0)
    expect(bar).to_contain_text("block_25attn: Attention")
    expect(sheet).to_have_attribute("style", placed)

    viewer.button("Fit").click()
    sheet.get_by_text(re.compile(r"\+\d+ more")).first.click()
    expect(bar).to_contain_text(re.compile(r"\d+ operations in attn"))
    expect(sheet).to_contain_text("div")
    expect(sheet).not_to_contain_text(re.compile("more|query"))
    viewer.button("Draw what holds this").click()
    expect(bar).to_contain_text("block_25attn: Attention")


def test_a_heat_column_opens_at_the_hottest_node(lab):
    lab.value(after="frame = yax.table('//Mlp', mox).assign(time=[1e-3] * 30 + [9e-3, 1e-3], std=[2.5] + [1.0] * 31)")
    viewer = show(lab, "mox, frame")
    viewer.expect_cursor("mlp")
    expect(viewer.part("cursor").locator(".yax-heat")).to_have_text("9 ms")
    expect(viewer.panel).to_contain_text("block_30/mlp")
    chooser = viewer.root.get_by_role("combobox", name="Heat column")
    chooser.press("ArrowDown")
    expect(viewer.panel).to_contain_text("block_0/mlp")
    expect(viewer.part("cursor").locator(".yax-heat")).to_have_text("2.5")
    expect(chooser).to_be_focused()

    viewer.row("block_1").dblclick()  # a selection of the user's own stays, and its figures follow
    viewer.rows.filter(has_text="Mlp").nth(1).click()
    expect(viewer.panel).to_contain_text("block_1/mlp")
    expect(viewer.part("measured")).to_have_text(re.compile("^std"))
    chooser.press("ArrowUp")
    expect(viewer.part("measured")).to_have_text(re.compile("^time"))
    expect(viewer.panel).to_contain_text("block_1/mlp")


def test_themes(lab):
    viewer = show(lab)
    expect(viewer.root).to_have_css("background-color", "rgb(255, 255, 255)")
    lab.set_theme("Dark")
    expect(viewer.root).to_have_css("background-color", "rgb(17, 17, 17)")
    expect(viewer.root).to_have_attribute("data-theme", "dark")
    lab.set_theme("Light")
    expect(viewer.root).to_have_attribute("data-theme", "light")


def test_a_narrow_output_scrolls_and_cuts_no_shape(lab):
    lab.run("w = yax.show(models.decoder(3, (128, 32768), width=16384, heads=128)); w")
    viewer = Viewer(lab)
    viewer.root.evaluate("root => root.parentElement.style.width = '380px'")
    expect(viewer.row("softmax")).to_contain_text("f32[128,128,32768,32768]")
    viewer.expect_whole_shapes()
    flops = viewer.row("softmax").locator(".yax-flops")
    expect(flops).not_to_be_in_viewport()
    for _ in range(5):
        viewer.table.press("Shift+ArrowRight")
    expect(flops).to_be_in_viewport(ratio=0.9)
    viewer.row("down").locator(".yax-name").click()
    assert viewer.root.evaluate("root => [root.offsetWidth <= 380, root.scrollWidth <= 380]") == [True, True]
    expect(viewer.panel).to_be_visible()
    viewer.expect_cursor("down")


def test_the_cursor_stays_in_a_small_window(lab):
    size = lab.page.viewport_size
    lab.page.set_viewport_size({"width": 700, "height": 700})
    lab.run("yax.show(models.decoder(40, (128, 32768), width=16384, heads=128))")
    viewer = Viewer(lab)
    expect(viewer.row("softmax").locator(".yax-flops")).to_be_in_viewport(ratio=0.9)
    viewer.expect_whole_shapes()
    viewer.row("39 more like it").click()
    for key in ("End", "PageUp", "Home", "PageDown", "ArrowDown"):
        lab.page.keyboard.press(key)
        expect(viewer.part("cursor")).to_be_in_viewport(ratio=0.9)
    viewer.box.fill("block_2*")
    expect(viewer.part("count")).to_have_text("1 of 11")
    for _ in range(4):
        viewer.box.press("Enter")
    viewer.expect_cursor("block_23")
    expect(viewer.box).to_be_in_viewport()
    lab.page.set_viewport_size(size)


def test_widgets_keep_apart_and_a_closed_one_goes(lab):
    lab.run("w = yax.show(models.scanned()); other = yax.show(models.scanned()); display(w, other, w)")
    first, second, again = (Viewer(lab, index) for index in range(3))
    first.box.fill("Dense")
    expect(again.part("count")).to_have_text("1 of 2")
    expect(second.box).to_have_value("")
    lab.value(after="w.close()")
    expect(lab.page.locator(".yax-widget")).to_have_count(1)
    expect(lab.page.locator(".yax-plain:visible")).to_have_count(0)


def test_styles_and_requests_stay_inside(lab):
    viewer = show(lab)
    viewer.row("up").click()
    viewer.button("Graph").click()
    expect(viewer.part("sheet")).to_contain_text("dot_general")
    selectors = lab.page.evaluate(
        """() => {
            const walk = rules => [...rules].flatMap(rule => rule.selectorText ?? walk(rule.cssRules ?? []));
            const own = [...document.styleSheets].filter(sheet => /yax-/.test(sheet.ownerNode.textContent));
            return own.flatMap(sheet => walk(sheet.cssRules));
        }"""
    )
    assert len(selectors) > 50
    assert all(".yax-" in part for selector in selectors for part in re.split(r",(?![^(]*\))", selector))
    assert lab.strays == []


def test_names_stay_text(lab):
    viewer = show(lab, "models.nasty()")
    legible = NASTY.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    expect(viewer.row(legible)).to_be_visible()
    viewer.row("Labelled").click()
    expect(viewer.panel).to_contain_text(legible)
    expect(viewer.panel).to_contain_text("</div><script>alert(2)</script>")
    viewer.box.fill("//*[@label='<b>']/<img src=x>")
    expect(viewer.part("error").first).to_contain_text("<img src=x>")
    viewer.box.fill("")
    viewer.button("Graph").click()
    expect(viewer.part("sheet")).to_contain_text("<img src=x")
    expect(viewer.root.locator("img, script")).to_have_count(0)


def test_a_huge_tree_keeps_few_rows_in_the_page(lab):
    viewer = show(lab, "models.wide(100_000), '//integer_pow'")
    expect(viewer.part("count")).to_have_text("1 of 100,000")
    viewer.box.press("Shift+Enter")
    expect(viewer.part("count")).to_have_text("100,000 of 100,000")
    viewer.table.press("End")
    viewer.expect_cursor("integer_pow")
    expect(viewer.table).to_have_attribute("aria-rowcount", re.compile(r"\d{3,}"))
    assert viewer.rows.count() < 100
    lab.value(after="w.close()")


def test_a_busy_kernel_is_shown_and_loaded_rows_still_fold(lab):
    viewer = show(lab, "models.scanned()")
    # As a running cell would, where widget messages have no thread of their own.
    wait = "import threading; gate = threading.Event(); w.observe(lambda _: gate.wait(4), '_picked')"
    lab.value(after=wait)
    viewer.row("head").click()
    expect(viewer.part("health")).to_contain_text("busy")
    viewer.toggle("layers")
    expect(viewer.rows).to_have_count(4)
    expect(viewer.panel).to_contain_text("head")
    expect(viewer.part("health")).to_be_empty()


def test_the_magics_from_trace_to_edit(lab):
    model = "import flax.linen as nn, jax; model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])"
    lab.value(after=f"{model}; x = jax.numpy.ones((2, 4)); variables = model.init(jax.random.key(0), x)")
    lab.run(
        "%load_ext yax_nb",
        "%yax trace model.apply(variables, x)",
        "%yax query '//module_call[@features=10]'",
        "%yax tree",
        "%yax export model.svg",
        "%%yax -o out\n//relu -> jax.nn.gelu",
    )
    shown = ["".join(str(output.get("data", "")) for output in cell["outputs"]) for cell in lab.cells()]
    assert "yax-plain" in shown[1]
    assert "<table" in shown[2] and "layers_2" in shown[2] and "layers_0" not in shown[2]
    assert "relu" in (lab.path.parent / "model.svg").read_text(encoding="utf-8")
    assert "FLOPs" in shown[5]
    by_hand = "nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(10)]).apply(variables, x)"
    assert lab.value(f"float(abs(out.output - {by_hand}).max())") < 1e-6

    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(3)")
    viewer = Viewer(lab)
    expect(viewer.names()).to_have_text(["apply", "Sequential", "layers_0", "relu", "layers_2"])
    viewer.row("relu").click()
    viewer.row("layers_2").click(modifiers=["ControlOrMeta"])
    expect(viewer.part("title-name")).to_have_text("layers_2")
    lab.run(viewer.copy("%%yax cell"))
    assert lab.value("len(edited.mox.edits)") == 2
    assert lab.value("bool((edited.output == edited.baseline).all())")

    lab.run("model = nn.Sequential([nn.Dense(3)]); variables = model.init(jax.random.key(0), x)", "%yax tree")
    expect(lab.page.get_by_text("Traced again: `model` and `variables` changed.")).to_be_visible()
    expect(Viewer(lab).names()).to_have_text(["apply", "Sequential", "layers_0"])


def test_a_button_draws_an_output_and_another_window_of_it(lab):
    lab.run(
        "import jax.numpy as jnp; ramp = jnp.arange(600.0).reshape(2, 300); ramps = yax.make_mox(jnp.negative)(ramp)",
        "yax.show(ramps, yax.query('//neg', ramps)[0], args=(ramp,))",
    )
    viewer = Viewer(lab)
    expect(viewer.part("tensor")).to_be_empty()
    viewer.button("Output").click()
    expect(viewer.part("tensor-summary")).to_contain_text("min -599")
    expect(viewer.part("histogram").locator("span")).to_have_count(40)
    cells, readout = viewer.part("tile-cells"), viewer.part("readout")
    cells.hover(position={"x": cells.bounding_box()["width"] - 1, "y": 1})
    expect(readout).to_have_text("[0, 298:300] reaches -299")
    start = viewer.root.get_by_label("Start of axis 1")
    start.fill("250")
    start.press("Enter")
    expect(viewer.part("ticks-across")).to_contain_text("250")
    expect(start).to_be_focused()
    cells.hover(position={"x": 1, "y": cells.bounding_box()["height"] - 2})
    expect(readout).to_have_text("[1, 250] = -550")


NAMED = """
import jax.numpy as jnp, support.named_models as named
lm, variables, x, words = named.Decoder(), named.decoder()[1], named.X, list("abcde")
%load_ext yax_nb
%yax trace lm.apply(variables, x);
%yax group attention;
"""


def test_a_cell_of_a_sweep_leads_to_its_head(lab):
    lab.run(NAMED, "%yax sweep --over head --estimate --metric=jnp.sum --tokens words //attention")
    viewer = Viewer(lab)
    lab.page.locator(".yax-heat-map tr", has_text="layers_1").locator("td").nth(2).click()
    expect(viewer.root.get_by_label("Start of head")).to_have_value("2")
    expect(viewer.part("xpath")).to_contain_text("layers_1/self_attn")
    expect(viewer.part("ticks-across")).to_have_text("abcde")
    viewer.button("Overview").click()
    expect(viewer.part("tile")).to_have_text([f"head {head}" for head in range(4)])
    viewer.part("tile-cells").nth(3).click()
    expect(viewer.root.get_by_label("Start of head")).to_have_value("3")
    viewer.button("Graph").click()
    expect(viewer.part("sheet")).to_contain_text(re.compile("query.*key.*value", re.DOTALL))
    viewer.part("crumbs").get_by_role("button", name="layers_1").click()
    expect(viewer.part("graph-title")).to_have_text("layers_1: Layer")


def test_enter_answers_again_when_a_variable_has_changed(lab):
    lab.value(after="n = 10**9")
    viewer = show(lab, "mox, '//Dense[@features > $n]'")
    expect(viewer.part("count")).to_have_text("No match")
    lab.value(after="n = 0")
    viewer.box.press("Enter")
    expect(viewer.part("count")).to_have_text("1 of " + str(lab.value("len(yax.query('Dense', mox))")))


def test_a_small_window_holds_the_whole_widget(lab):
    size = lab.page.viewport_size
    lab.page.set_viewport_size({"width": 700, "height": 700})
    try:
        viewer = show(lab, "models.decoder(126, (128, 32768), width=16384, heads=128)")
        viewer.box.fill("block_100")
        viewer.expect_cursor("block_100")
        viewer.part("cursor").click()
        expect(viewer.panel).to_be_visible()
        assert (
            viewer.root.bounding_box()["height"] <= lab.page.locator(".jp-WindowedPanel-outer").bounding_box()["height"]
        )
        assert viewer.table.evaluate("table => table.scrollWidth <= table.clientWidth")
    finally:
        lab.page.set_viewport_size(size)


def test_a_widget_that_loads_slowly_still_answers(lab):
    """anywidget gives up on the kernel's messages after 2 s."""
    slow = "{'_esm': 'await new Promise(done => setTimeout(done, 2500));' + Viewer._esm}"
    lab.run(f"from yax_nb._views.widget.viewer import Viewer; w = type('Slow', (Viewer,), {slow})(mox); w")
    viewer = Viewer(lab)
    viewer.box.fill("Mlp")
    expect(viewer.part("count")).to_have_text("1 of 32")
    lab.value(after="w.query = 'Attention'")
    expect(viewer.box).to_have_value("Attention")


def expect_one_tree(notebook, kind=".yax-widget, .yax-plain"):
    """With its heat column, and nothing else in the cell's output. Jupyter looks for a lost widget for 2 s."""
    trees = notebook.page.locator(".yax-widget:visible, .yax-plain:visible")
    for pause in (2500, 0):
        expect(trees.and_(notebook.page.locator(kind))).to_have_count(1)
        expect(trees).to_have_count(1)
        expect(trees).to_contain_text("7 ms", use_inner_text=True)
        expect(notebook.page.get_by_text(re.compile("displaying widget|Loading widget"))).to_be_hidden()
        notebook.page.wait_for_timeout(pause)
    return trees


def test_a_saved_notebook_reopens_with_one_tree(lab, browser, server):
    lab.run("small = models.scanned(); yax.show(small, yax.table('//Dense', small).assign(time=[7e-3, 1e-3]))")
    expect_one_tree(lab, ".yax-widget")
    lab.save()
    saved = nbformat.read(lab.path, 4)
    lab.close_tab()

    # A notebook is trusted for its content, so a plain copy is as this one on a new server, with no kernel.
    for name, source in (("trusted", saved.cells[0].source), ("untrusted", "# changed elsewhere")):
        saved.cells[0].source = source
        nbformat.write(saved, copy := lab.path.with_stem(name))
        lab.open_tab(copy, kernelPreference={"shouldStart": False, "canStart": False})
        tree = expect_one_tree(lab, ".yax-plain")
        expect(tree.locator("style")).to_have_count(int(name == "trusted"))
        expect_plain_tree_folds(tree)
        lab.close_tab()
    # ipywidgets' own manager throws in any notebook with a widget and no session.
    lab.errors[:] = [error for error in lab.errors if not re.search(r"'kernel'\)\n.*/jupyterlab-manager/", error)]

    lab.open_tab(lab.path)
    lab.wait_until_idle()
    expect_one_tree(lab)


def test_notebook_7_until_its_kernel_goes_and_after(lab, browser, server):
    lab.run("small = models.scanned(); w = yax.show(small, yax.table('//Dense', small).assign(time=[7e-3, 1e-3])); w")
    lab.save()
    lab.close_tab()
    notebook = Notebook(browser, server, app="notebook", name=lab.path.stem)
    expect_one_tree(notebook)
    notebook.command("notebook:run-all-cells")
    expect_one_tree(notebook, ".yax-widget")
    notebook.save()
    viewer = Viewer(notebook)
    viewer.expect_whole_shapes()
    viewer.box.fill("//Dense")
    expect(viewer.part("count")).to_have_text("1 of 2")
    viewer.row("head").click()
    expect(viewer.part("title-name")).to_have_text("head")
    notebook.page.keyboard.type("baxdd")
    notebook.page.keyboard.press("ArrowUp")
    viewer.expect_cursor("relu")
    eventually(notebook, "[w.query, w.selected[0].name]", ["//Dense", "head"])
    assert len(notebook.cells()) == 1

    notebook.restart()
    viewer.box.fill("relu")
    expect(viewer.part("top")).to_contain_text("The kernel is gone")
    expect(viewer.part("count")).to_be_empty()
    viewer.toggle("layers")
    expect(viewer.rows).to_have_count(4)
    notebook.save()
    notebook.page.reload()
    notebook.wait_until_idle()
    expect_one_tree(notebook, ".yax-plain")
    assert not notebook.strays
    notebook.context.close()

    lab.open_tab(lab.path)
    lab.wait_until_idle()
    expect_one_tree(lab, ".yax-plain")
