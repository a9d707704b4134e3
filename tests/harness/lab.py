"""JupyterLab or Notebook 7 in Chromium."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from .waiting import PATIENCE_S, eventually

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
_APPS = {
    "lab": ("jupyterlab", "lab/tree"),
    "notebook": ("notebook", "notebooks"),
}
_LAB_OPTIONS = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_NOTEBOOK = "(window.jupyterapp?.shell.currentWidget)"


@contextmanager
def _server(home, module):
    token, runtime = secrets.token_hex(8), home / ".runtime"
    env = os.environ | {"HOME": str(home), "JUPYTER_RUNTIME_DIR": str(runtime)}
    settings = home / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (page := home / ".jupyter/labconfig").mkdir(exist_ok=True)
    (page / "page_config.json").write_text('{"buildCheck": false}')  # It takes seconds.
    command = [
        *(sys.executable, "-m", module, "--no-browser", "--allow-root", "--port=0"),
        *("--ip=127.0.0.1", "--expose-app-in-browser", f"--IdentityProvider.token={token}"),
        *_LAB_OPTIONS,
    ]
    server = subprocess.Popen(command, cwd=home, env=env)
    try:
        info = runtime / f"jpserver-{server.pid}.json"
        eventually(lambda: info.exists() and info.read_text().endswith("}"))
        yield json.loads(info.read_text())["url"], token
    finally:
        server.terminate()
        server.wait()


class Lab:
    """A page that shows `test.ipynb`."""

    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate("a => void jupyterapp.commands.execute(...a)", [name, arguments])

    def select(self, index):
        self.page.evaluate(f"i => {_NOTEBOOK}.content.activeCellIndex = i", index)

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index).locator(".jp-OutputArea")

    def start(self, index):
        """Runs a cell, and returns its output area."""
        # In one step: a prompt that has just closed takes the focus back to its own cell.
        run = "jupyterapp.commands.execute('notebook:run-cell')"
        self.page.evaluate(f"i => {{ {_NOTEBOOK}.content.activeCellIndex = i; {run}; }}", index)
        return self.output(index)

    def wait_for_kernel(self, status="idle"):
        self.page.wait_for_function(
            f"{_NOTEBOOK}?.sessionContext?.kernelDisplayStatus == '{status}'"
        )

    def save(self):
        """Returns once the file is written."""
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")

    def reload(self):
        """Without saving. It does not wait for the kernel, which may be busy."""
        self.page.reload()
        self.page.wait_for_function(f"{_NOTEBOOK}?.sessionContext?.session?.kernel != null")
        self.page.evaluate("jupyterapp.restored.then(() => {})")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def set_theme(self, theme):
        """`light` or `dark`."""
        name = f"JupyterLab {theme.title()}"
        self.command("apputils:change-theme", theme=name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        # Jupyter hides its shell until the next frame, and nothing hidden takes the focus.
        self.page.wait_for_function("jupyterapp.shell.isVisible")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def open_lab(chromium, home, sources, app="lab", kernel="python3"):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel}
    nbformat.write(notebook, home / "test.ipynb")
    expect.set_options(timeout=PATIENCE_S * 1000)
    module, route = _APPS[app]
    with _server(home, module) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 1500})
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("dialog", lambda dialog: dialog.accept())  # leaving with unsaved changes
        page.goto(f"{url}{route}/test.ipynb?token={token}")
        lab = Lab(page)
        lab.wait_for_kernel()
        yield lab
        browser.close()
