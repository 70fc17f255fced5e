import os
from pathlib import Path

import pytest
from jupyter_driver import CHROMIUM, Notebook, Server, chromium
from playwright.sync_api import expect

expect.set_options(timeout=30_000)

SETUP = "import yax_nb as yax, support.viewer_models as models; mox = models.decoder(32)"


def pytest_configure(config):
    config.addinivalue_line("markers", "browser: drives a real Jupyter in Chromium")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)
            item.add_marker(pytest.mark.xdist_group("browser"))


# Playwright keeps an event loop running, which must be gone before other tests start theirs.
@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("The browser tests need Chromium on PATH: `apt-get install chromium`.")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture(scope="module")
def shared_lab(browser, server):
    notebook = Notebook(browser, server)
    yield notebook
    notebook.close()


@pytest.fixture
def lab(shared_lab):
    """JupyterLab, with `yax`, `models` and `mox` (a 32-layer decoder) in its kernel."""
    shared_lab.value(after=f"if 'models' not in dir(): {SETUP}")  # a test may have restarted the kernel
    shared_lab.errors.clear()
    yield shared_lab
    # anywidget says this of a page that stalls for 2 s, as on a busy machine. The widget works all the same.
    assert not [error for error in shared_lab.errors if "[anywidget] Failed to initialize" not in error]
    assert not shared_lab.strays
