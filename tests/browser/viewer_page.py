"""One widget on a page, as a user finds things in it."""

import re

from playwright.sync_api import expect


class Viewer:
    def __init__(self, notebook, index=0):
        self.root = notebook.page.locator(".yax-widget").nth(index)
        self.table = self.root.get_by_role("treegrid")
        self.box = self.root.get_by_role("textbox", name="Query")
        self.panel = self.root.get_by_role("region", name="Details")
        self.rows = self.part("row")
        expect(self.rows.first).to_be_visible()

    def part(self, name):
        return self.root.locator(f".yax-{name}")

    def button(self, name):
        return self.root.get_by_role("button", name=name)

    def row(self, name):
        label = self.root.page.locator(".yax-name .yax-label", has_text=re.compile(f"^{re.escape(name)}$"))
        return self.rows.filter(has=label).first

    def toggle(self, name):
        self.row(name).locator(".yax-twisty").click()

    def names(self, which=""):
        return self.root.locator(f".yax-row{which} .yax-name .yax-label")

    def copy(self, name):
        self.button(name).click()
        expect(self.button("Copied")).to_be_visible()
        text = self.root.page.evaluate("navigator.clipboard.readText()")
        expect(self.button("Copied")).to_have_count(0)
        return text

    def expect_cursor(self, name):
        expect(self.names(".yax-cursor")).to_have_text(name)
        expect(self.part("cursor")).to_be_in_viewport()

    def expect_whole_shapes(self):
        """No shape leaves its cell, and the cells of a column start at one place."""
        faults = self.rows.evaluate_all(
            """rows => rows.flatMap(row => [...row.children].filter((cell, i) => {
                const box = cell.getBoundingClientRect();
                const last = cell.matches('.yax-in, .yax-out') && cell.lastElementChild;
                const top = rows[0].children[i].getBoundingClientRect();
                return box.left !== top.left || (last && last.getBoundingClientRect().right > box.right);
            }).map(cell => cell.textContent))"""
        )
        assert faults == []


def expect_plain_tree_folds(tree):
    """A static tree of `models.scanned()`."""
    dense = tree.locator("b", has_text="Dense_0")
    expect(dense).to_be_visible()
    layers = tree.locator("summary", has_text="layers")
    assert dense.bounding_box()["x"] > layers.locator("b").bounding_box()["x"]
    expect(layers).to_contain_text("f32[2,8] → f32[2,8] 288")
    layers.click()
    expect(dense).to_be_hidden()


def show(notebook, arguments="mox"):
    notebook.run(f"w = yax.show({arguments}); w")
    return Viewer(notebook)


def eventually(notebook, expression, expected):
    """The page's messages and a test's own requests reach the kernel by different threads."""
    for _ in range(100):
        if notebook.value(expression) == expected:
            break
        notebook.page.wait_for_timeout(100)
    assert notebook.value(expression) == expected
