"""Makes the screenshots in docs/images: `python docs/screenshots.py`. Downloads distilgpt2."""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "tests" / "browser"))

from jupyter_driver import Notebook, Server, chromium  # noqa: E402
from viewer_page import Viewer  # noqa: E402

SETUP = """
import jax.numpy as jnp, yax_nb as yax
from support import viewer_models
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

model = FlaxGPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
ids = tokenizer("The capital of France is the city of", return_tensors="np").input_ids

def distilgpt2(params, ids):
    return model(ids, params=params).logits

mox = yax.make_mox(distilgpt2)(model.params, ids)
decoder = viewer_models.decoder(32, (8, 2048), width=4096, vocab=32000, heads=32, dtype=jnp.bfloat16)
"""
HERO = """\
%load_ext yax_nb
%yax trace distilgpt2(model.params, ids);
%yax tree //FlaxConv1D[@features > 768]"""

REPORT = """\
%%yax -o tuned
FlaxConv1D -> quantize(8)
c_attn, attn.c_proj -> lora(rank=4)"""
SWEEP = """\
heads = yax.group("attention", mox)
city = tokenizer.encode(" Paris")[0]
yax.sweep("//attention", yax.patch(0), heads, lambda logits: logits[0, -1, city], over=2)(model.params, ids)"""


def save(notebook, name, locator=None):
    notebook.page.mouse.move(0, 0)
    notebook.page.wait_for_timeout(500)
    image = Image.open(io.BytesIO((locator or notebook.page).screenshot())).convert("RGB")
    with_palette(image).save(DOCS / "images" / f"{name}.png", optimize=True)


def with_palette(image):
    """Keeps the 256 commonest colours exactly. Pillow's own palettes merge the pale backgrounds."""
    pixels = np.asarray(image, np.int32) @ [65536, 256, 1]
    codes, where, counts = np.unique(pixels, return_inverse=True, return_counts=True)
    colours = np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=1)
    merit = counts * (16 + np.ptp(colours, axis=1))  # a small vivid patch counts for more than a grey
    palette = colours[np.argsort(-merit)[:256]]
    nearest = np.square(colours[:, None] - palette).sum(axis=2).argmin(axis=1)
    small = Image.fromarray(nearest[where].reshape(pixels.shape).astype(np.uint8))
    small.putpalette(palette.ravel().tolist())
    return small


def take(notebook):
    notebook.value(after=SETUP)
    notebook.run(HERO)
    viewer = Viewer(notebook)
    viewer.row("c_fc").click()
    expect(viewer.panel).to_contain_text("kernel")
    save(notebook, "widget")

    notebook.run("%yax group attention;\n%yax tree attention")
    viewer = Viewer(notebook)
    viewer.row("attention").click()
    viewer.panel.get_by_role("button", name="Attention", exact=True).click()
    expect(viewer.part("tile")).to_have_count(12)
    save(notebook, "viewer-values", viewer.root)

    notebook.page.set_viewport_size({"width": 1440, "height": 1000})
    notebook.run("yax.show(decoder, '//softmax')")
    viewer = Viewer(notebook)
    viewer.row("attn").click()
    viewer.button("Graph").click()
    expect(viewer.part("sheet")).to_contain_text("softmax")
    save(notebook, "viewer-graph", viewer.root)

    notebook.run("%yax trace distilgpt2(model.params, ids);")
    notebook.run(REPORT)
    save(notebook, "report", notebook.page.locator(".jp-Cell").first)

    notebook.run(SWEEP)
    save(notebook, "sweep-heads", notebook.page.locator(".jp-OutputArea-output").last.locator("table"))

    notebook.set_theme("Dark")
    notebook.run('yax.show(yax.sub(\'//*[@name="query" or @name="value"]\', yax.lora(8), decoder))')
    save(notebook, "viewer-dark", Viewer(notebook).root)

    notebook.run("yax.show(mox, yax.profile(mox)(model.params, ids))")
    save(notebook, "viewer-heat", Viewer(notebook).root)


if __name__ == "__main__":
    expect.set_options(timeout=60_000)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, chromium() as browser:
        take(Notebook(browser, server, size=(1500, 900), scale=1.5, name="distilgpt2"))
