"""JupyterLab in Chromium."""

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


@contextmanager
def _server(home):
    token, runtime = secrets.token_hex(8), home / "runtime"
    env = os.environ | {"HOME": str(home), "JUPYTER_RUNTIME_DIR": str(runtime)}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--port=0"),
        *("--ip=127.0.0.1", "--expose-app-in-browser", f"--IdentityProvider.token={token}"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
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
    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate("a => void jupyterapp.commands.execute(...a)", [name, arguments])

    def start(self, index):
        """Runs a cell, and returns its output area."""
        self.page.evaluate("i => jupyterapp.shell.currentWidget.content.activeCellIndex = i", index)
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index).locator(".jp-OutputArea")


@contextmanager
def open_lab(chromium, home, sources):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, home / "test.ipynb")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with _server(home) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 1500})
        page.set_default_timeout(PATIENCE_S * 1000)
        page.goto(f"{url}lab/tree/test.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        yield Lab(page)
        browser.close()
