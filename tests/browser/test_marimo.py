"""The widget in marimo, which has neither IPython nor Jupyter's styles."""

import os
import re
import socket
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from jupyter_driver import PATIENCE_S
from playwright.sync_api import expect
from viewer_page import Viewer

NOTEBOOK = """
import marimo

app = marimo.App(width="full")


@app.cell
def _():
    import flax.linen as nn
    import jax.numpy as jnp
    import yax_nb as yax

    model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)])
    yax.show(yax.make_mox(model)(jnp.ones((2, 4))))
    return
"""


@pytest.fixture
def address(tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "marimo", "run", "notebook.py", "--headless", "--host=127.0.0.1", f"--port={port}"]
    folders = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"], str(tmp_path))
    env = {**os.environ, **folders, "MARIMO_SKIP_UPDATE_CHECK": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any(str(port) in line for line in server.stdout), "marimo did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.skipif(version("ipywidgets").startswith("7."), reason="marimo needs the comms of ipywidgets 8.")
def test_the_widget_searches_and_selects_in_marimo_which_imports_nnx(browser, address):
    with browser.new_context() as context:
        page = context.new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page.goto(address)
        expect(page.locator(".yax-row").first).to_be_visible(timeout=PATIENCE_S * 1000)
        viewer = Viewer(SimpleNamespace(page=page))
        viewer.expect_whole_shapes()
        viewer.box.fill("//Dense")
        expect(viewer.part("count")).to_have_text("1 of 2")
        viewer.row("layers_2").click()
        expect(viewer.panel).to_contain_text("kernel")
