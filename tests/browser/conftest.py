"""A real Jupyter server on the loopback address, and a real browser. Needs the `browser` extra, and Chromium."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import psutil
import pytest

import nbgpu

PACKAGE = Path(nbgpu.__file__).parent
PATIENCE_MS = 90_000
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "completer-extension/manager": {"providerTimeout": PATIENCE_MS},  # On a busy machine, Jedi needs over a second.
    "notebook-extension/tracker": {"windowingMode": "none"},  # Every cell is in the page, seen or not.
}
IS_IDLE = "jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
NUMBERS = itertools.count()


class Server:
    def __init__(self, home):
        self.folder, self.token = home / "notebooks", secrets.token_hex()
        self.folder.mkdir()
        shutil.copytree(PACKAGE / "notebook" / "lab_extension", home / "data" / "labextensions" / "nbgpu")
        for name, values in SETTINGS.items():
            path = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(values))
        folders = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
        paths = {"JUPYTER_PATH": str(home / "data"), "IPYTHONDIR": str(home), "PYTHONPATH": str(PACKAGE.parent)}
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--notebook-dir={self.folder}"),
            *("--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"),
            "--JupyterNotebookApp.expose_app_in_browser=True",
        ]
        log = home / "server.log"
        with log.open("w") as file:
            self.process = psutil.Popen(
                [sys.executable, "-m", "jupyterlab", *options],
                env={**os.environ, **folders, **paths, "JUPYTER_TOKEN": self.token},
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self._runtime, self._log = home / "runtime", log

    def wait(self):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while "is running at" not in self._log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.1)
        self.url = json.loads(next(self._runtime.glob("jpserver-*.json")).read_text())["url"]

    def trust(self, name):
        address = f"{self.url}api/contents/{name}/trust?token={self.token}"
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, b"").close()

    def stop(self):
        family = [*self.process.children(recursive=True), self.process]
        for process in family:
            process.kill()
        psutil.wait_procs(family, timeout=10)


class Notebook:
    """An open notebook. `interface` is "lab" or "notebook"."""

    def __init__(self, server, browser, interface, cells):
        self.server, self.name = server, f"test{next(NUMBERS)}.ipynb"
        self.write(self.name, cells)
        self.page = browser.new_page(viewport={"width": 1100, "height": 1400})
        self.page.set_default_timeout(PATIENCE_MS)
        route = {"lab": f"lab/workspaces/{self.name[:-6]}/tree", "notebook": "notebooks"}[interface]
        self.page.goto(f"{server.url}{route}/{self.name}?token={server.token}")
        self.cells = self.page.locator(".jp-NotebookPanel").first.locator(".jp-Cell")
        self.cells.first.locator(".cm-content").wait_for()
        if interface == "lab":
            self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.wait_for_function(IS_IDLE)

    def interrupt_if_busy(self):
        if not self.page.evaluate(IS_IDLE):
            self.command("notebook:interrupt-kernel")
            self.page.wait_for_function(IS_IDLE)

    def write(self, name, cells):
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(
            nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.server.folder / name
        )

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [name, arguments]
        )

    def use_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def add_cell(self, source):
        count = self.cells.count()
        self.page.evaluate(
            """source => {
              const notebook = jupyterapp.shell.currentWidget.content;
              notebook.model.sharedModel.addCell({ cell_type: "code", source, metadata: { trusted: true } });
              notebook.activeCellIndex = notebook.widgets.length - 1;
              notebook.deselectAll();
            }""",
            source,
        )
        return self.cells.nth(count)

    def type_in_new_cell(self, text):
        cell = self.add_cell("")
        cell.locator(".cm-content").click()
        self.page.keyboard.type(text)
        return cell

    def start(self, source):
        """Runs a new last cell, and returns its outputs at once."""
        cell = self.add_cell(source)
        self.page.evaluate("() => { window.running = jupyterapp.commands.execute('notebook:run-cell'); }")
        return cell.locator(".jp-Cell-outputArea")

    def run(self, source):
        """The same, once the cell has ended."""
        outputs = self.start(source)
        self.page.wait_for_function("window.running.then(() => true)")
        return outputs


@pytest.fixture(scope="package")  # Playwright runs an event loop, which other tests must not find.
def open_notebook(tmp_path_factory):
    for library in ("jupyterlab", "notebook"):
        pytest.importorskip(library, reason="needs the `browser` extra")
    api = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "the browser tests need Chromium on the PATH"
    api.expect.set_options(timeout=PATIENCE_MS / 3)
    server = Server(tmp_path_factory.mktemp("jupyter"))
    try:
        with api.sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program, args=QUIET)
            server.wait()
            yield lambda interface, cells: Notebook(server, browser, interface, cells)
    finally:
        server.stop()


@pytest.fixture(scope="module")
def opened(open_notebook, request):
    """One notebook for a whole test module, which has run that module's `FIRST_CELLS`."""
    notebook = open_notebook("lab", [""])
    for source in request.module.FIRST_CELLS:
        notebook.run(source)
    yield notebook
    notebook.page.close()
