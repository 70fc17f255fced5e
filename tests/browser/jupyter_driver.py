"""A real Jupyter server on loopback, and its notebooks in Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
PATIENCE_S = 120  # for what is slow on a loaded machine: starting, and importing JAX


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
            yield browser


class Server:
    """Serves JupyterLab and Notebook from `folder`, and reads none of the user's settings."""

    def __init__(self, folder):
        self.folder, self.token = Path(folder), secrets.token_hex(16)

    def __enter__(self):
        names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
        folders = {name: str(self.folder / f".{name.lower()}") for name in names}
        path = os.pathsep.join(str(Path(__file__).parents[up]) for up in (1, 2))  # the tests, and this checkout
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={self.folder}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.news_url=None",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        settings = Path(folders["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab/apputils-extension")
        settings.mkdir(parents=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        log = self.folder / ".server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options],
                env={**os.environ, **folders, "PYTHONPATH": path},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            for file in Path(folders["JUPYTER_RUNTIME_DIR"]).glob("jpserver-*.json"):
                with contextlib.suppress(json.JSONDecodeError):  # half written
                    self.url = json.loads(file.read_text())["url"]
                    return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"Jupyter did not start:\n{log.read_text()}")

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE_S)


class Notebook:
    """An open notebook. `errors` gets uncaught errors and alerts, `strays` requests to other hosts.

    With the `name` of one that is open elsewhere, it shares that one's file and kernel.
    """

    def __init__(self, browser, server, app="lab", cells=(), size=(1280, 1000), scale=1, name=None):
        name = name or uuid.uuid4().hex
        kernel = {"name": "python3", "display_name": "Python 3"}
        cells = list(cells) or [nbformat.v4.new_code_cell()]
        self.path = server.folder / f"{name}.ipynb"
        if not self.path.exists():
            nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.path)
        self.errors, self.strays = [], []
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.page = page = self.context.new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), self._refuse)
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.on("dialog", lambda dialog: (self.errors.append(dialog.message), dialog.dismiss()))
        route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
        page.goto(f"{server.url}{route}/{name}.ipynb?token={server.token}", timeout=PATIENCE_S * 1000)
        self.wait_until_idle()
        if app == "lab":
            page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def close(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.context.close()

    def wait_until_idle(self):
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        self.page.wait_for_function(f"() => {idle}", timeout=PATIENCE_S * 1000)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def close_tab(self):
        """In JupyterLab. The kernel lives on."""
        self.page.evaluate("jupyterapp.shell.currentWidget.dispose()")

    def open_tab(self, path, **options):
        self.command("docmanager:open", path=path.name, **options)
        self.page.wait_for_function("name => jupyterapp.shell.currentWidget?.context?.path === name", arg=path.name)

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def command(self, name, **args):
        self.page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, args])

    def run(self, *sources):
        """Replaces all cells with these and runs them. Fails if one raises."""
        self.page.evaluate(
            """sources => {
                const model = jupyterapp.shell.currentWidget.content.model.sharedModel;
                const old = model.cells.length;
                const cell = source => ({cell_type: "code", source, metadata: {trusted: true}});
                model.insertCells(0, sources.map(cell));
                model.deleteCellRange(sources.length, sources.length + old);
            }""",
            sources,
        )
        self.command("notebook:run-all-cells")
        outputs = [output for cell in self.cells() for output in cell["outputs"]]
        failures = ["\n".join(output["traceback"]) for output in outputs if output["output_type"] == "error"]
        assert not failures, failures[0]

    def cells(self):
        return self.page.evaluate("jupyterapp.shell.currentWidget.content.model.toJSON().cells")

    def value(self, expression="None", after=""):
        """The JSON value of a Python expression, once the code `after` has run in the kernel."""
        reply = self.page.evaluate(
            """async ([code, value]) => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                return (await kernel.requestExecute({code, user_expressions: {value}}).done).content;
            }""",
            [after, f"__import__('json').dumps({expression}).encode().hex()"],
        )
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return json.loads(bytes.fromhex(result["data"]["text/plain"].strip("'")))

    def set_theme(self, shade):
        self.command("apputils:change-theme", theme=f"JupyterLab {shade}")
        self.page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {shade}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _refuse(self, route):
        self.strays.append(route.request.url)
        route.abort()
