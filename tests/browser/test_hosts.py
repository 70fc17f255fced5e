"""Pages with no kernel at all."""

import nbconvert
import nbformat
from playwright.sync_api import expect
from support import viewer_models as models
from viewer_page import expect_plain_tree_folds

import yax_nb as yax


def saved_cells():
    mox = models.scanned()
    bundles = [{"text/html": mox._repr_html_()}, yax.show(mox)._repr_mimebundle_()[0]]
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    return [nbformat.v4.new_code_cell("mox", outputs=[output]) for output in outputs]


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
