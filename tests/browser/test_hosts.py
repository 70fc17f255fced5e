"""Notebook 7, a kernel that has gone, and pages with no kernel at all."""

import nbconvert
import nbformat
from jupyter_driver import Notebook
from playwright.sync_api import expect
from support import viewer_models as models
from viewer_page import eventually, show

import yax_nb as yax


def expect_plain_tree_folds(tree):
    dense = tree.locator("b", has_text="Dense_0")
    expect(dense).to_be_visible()
    layers = tree.locator("summary", has_text="layers")
    assert dense.bounding_box()["x"] > layers.locator("b").bounding_box()["x"]
    expect(layers).to_contain_text("f32[2,8] → f32[2,8] 288")
    layers.click()
    expect(dense).to_be_hidden()


def test_notebook_7_until_its_kernel_goes(browser, server):
    notebook = Notebook(browser, server, app="notebook")
    notebook.run("import yax_nb as yax, support.viewer_models as models")
    viewer = show(notebook, "models.scanned()")
    viewer.expect_whole_shapes()
    viewer.box.fill("//Dense")
    expect(viewer.part("count")).to_have_text("1 of 2")
    viewer.row("head").click()
    expect(viewer.panel).to_contain_text("kernel")
    notebook.page.keyboard.type("baxdd")
    notebook.page.keyboard.press("ArrowUp")
    viewer.expect_cursor("relu")
    eventually(notebook, "[w.query, w.selected[0].name]", ["//Dense", "head"])
    assert len(notebook.cells()) == 1

    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    viewer.box.fill("relu")
    expect(viewer.part("health")).to_contain_text("The kernel is gone")
    viewer.toggle("layers")
    expect(viewer.rows).to_have_count(4)
    assert not notebook.strays
    notebook.close()


def saved_cells():
    mox = models.scanned()
    bundles = [{"text/html": mox._repr_html_()}, yax.show(mox)._repr_mimebundle_()[0]]
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    return [nbformat.v4.new_code_cell("mox", outputs=[output]) for output in outputs]


def test_an_untrusted_notebook(browser, server):
    notebook = Notebook(browser, server, cells=saved_cells())
    trees = notebook.page.locator(".yax-plain")
    expect(trees).to_have_count(2)
    expect(trees.locator("style")).to_have_count(0)
    for tree in trees.all():
        expect_plain_tree_folds(tree)
    notebook.close()


def test_nbconvert_and_export_offline(browser, tmp_path):
    converted, _ = nbconvert.HTMLExporter().from_notebook_node(nbformat.v4.new_notebook(cells=saved_cells()))
    yax.export(models.scanned(), tmp_path / "model.html")
    with browser.new_context(offline=True, java_script_enabled=False, color_scheme="dark") as context:
        page = context.new_page()
        for html, count in ((converted, 2), ((tmp_path / "model.html").read_text(encoding="utf-8"), 1)):
            page.set_content(html)
            expect(page.locator(".yax-plain")).to_have_count(count)
            for tree in page.locator(".yax-plain").all():
                starts = tree.locator("li samp:visible").evaluate_all("all => all.map(one => one.offsetLeft)")
                assert len(set(starts)) == 2
                expect_plain_tree_folds(tree)
        expect(page.locator(".yax-plain")).to_have_css("background-color", "rgb(18, 18, 18)")
