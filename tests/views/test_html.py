import re

import jax
import jax.numpy as jnp
import lxml.html
import pytest
from support import viewer_models as models

import yax_nb as yax
from yax_nb._views.html import CELL_ROWS, PAGE_ROWS, to_html, to_page


@pytest.fixture(scope="module")
def decoder():
    return models.decoder(32)


def entries(html, only_open=False):
    tree = lxml.html.fromstring(html)
    found = tree.xpath("//li/div | //summary")
    if only_open:
        found = [entry for entry in found if not entry.xpath("ancestor::li[1]/ancestor::details[not(@open)]")]
    return found


def lines(html, only_open=True):
    """What a reader sees with no styles at all."""
    return [
        "  " * (len(entry.xpath("ancestor::li")) - 1) + " ".join(entry.text_content().split())
        for entry in entries(html, only_open)
    ]


def test_reads_without_styles():
    assert lines(models.scanned()._repr_html_()) == [
        "apply Mox f32[2,8] → f32[2,2] 306 params 1.22K FLOPs",
        "  Scanned Scanned f32[2,8] → f32[2,2] 306 params 1.22K FLOPs",
        "    layers scan ×4 remat Cell f32[2,8] → f32[2,8] 288 params 1.15K FLOPs",
        "      Dense_0 Dense f32[2,8] → f32[2,8] 288 params 1.09K FLOPs",
        "      relu function f32[2,8] → f32[2,8] 64 FLOPs",
        "    head Dense f32[2,8] → f32[2,2] 18 params 68 FLOPs",
    ]


def test_a_leaf_module_opens_to_its_primitives():
    assert "dot_general" in [line.split()[0] for line in lines(to_html(models.scanned()), only_open=False)]


def test_a_decoder_opens_on_one_block(decoder):
    shown = [line.strip() for line in lines(to_html(decoder))]
    assert len(shown) == 20
    assert shown[3].startswith("block_0 … block_31 ×32 Block f32[2,8,16] → f32[2,8,16] 102K params")
    assert shown[-3].startswith("31 more like it")


def test_a_plain_function_shows_its_primitives():
    mox = yax.make_mox(lambda x: jnp.sin(x) + 1)(jnp.ones(3))
    assert [line.split()[0] for line in lines(to_html(mox))] == ["<lambda>", "sin", "add"]


def test_any_node_can_be_the_top(decoder):
    (mlp,) = yax.query('//Mlp[@path="block_3/mlp"]', decoder)
    assert [line.split()[0] for line in lines(mlp._repr_html_())] == ["mlp", "up", "gelu", "down"]
    leaf = yax.query(".//dot_general", mlp)[0]
    assert lines(to_html(leaf)) == ["dot_general f32[2,8,16] +1 → f32[2,8,64] 32.8K FLOPs"]


def test_highlighted_nodes_are_revealed_even_if_primitive(decoder):
    nodes = yax.query('//dot_general[@path="block_20/mlp/up"] | //Block[@name="block_7"]', decoder)
    html = to_html(decoder, nodes)
    marked = [mark.text_content() for entry in entries(html, True) for mark in entry.iter("mark")]
    assert marked == ["block_7", "dot_general"]
    assert "2 of 2 matches shown" in html


@pytest.mark.parametrize(("write", "rows", "size"), [(to_html, CELL_ROWS, 150e3), (to_page, PAGE_ROWS, 2.5e6)])
def test_size_is_bounded_and_the_cut_is_told(write, rows, size):
    mox = models.chain(6000)
    html = write(mox, yax.query("//*", mox))
    assert rows / 2 < len(entries(html)) <= rows + 1
    assert len(html.encode()) < size
    assert "Left out" in html
    assert f"{html.count('<mark>'):,} of 6,001 matches shown" in html


def test_a_page_holds_every_module_of_a_decoder(decoder):
    page = to_page(decoder)
    assert page.startswith("<!DOCTYPE html>")
    assert sum(line.split()[0] == "query" for line in lines(page, only_open=False)) == 32


@pytest.mark.parametrize("write", [to_html, to_page])
def test_names_stay_text_and_nothing_is_fetched(write):
    html = write(models.nasty())
    tree = lxml.html.fromstring(html)
    assert not tree.xpath("//img | //script | //link | //*[@src or @href or @onerror]")
    assert not re.search(r"url\(|@import", html)
    assert "<img src=x onerror=alert(1)>\"'&amp;\\ \\x1b\\u202e 層" in tree.xpath("//b/text()")


def test_a_lower_bound_says_so_and_names_what_it_leaves_out():
    mox = yax.make_mox(lambda x: jax.pure_callback(abs, x, jnp.sin(x)))(jnp.ones(8))
    assert [line.split()[-2] for line in lines(to_html(mox))[:1]] == ["≥8"]
    assert "≥8 FLOPs (uncounted: pure_callback)" in to_html(mox)


def test_unknown_flops_are_not_shown_as_none():
    mox = yax.make_mox(lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2, x))(jnp.ones(()))
    assert lines(to_html(mox))[0].endswith("? FLOPs")
