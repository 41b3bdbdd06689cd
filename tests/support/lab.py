"""A real JupyterLab in chromium. The server listens on loopback only, and wants a token.

With TRAINNB_SCREENSHOTS naming a folder, `Notebook.photograph` leaves pictures there.
"""

import json
import os
import secrets
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
from helpers import kill, wait_for
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 1000 * int(os.environ.get("TRAINNB_PATIENCE", 180))
SIZE = {"width": 1440, "height": 1400}
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-sync "
QUIET += "--disable-background-networking --disable-component-update"
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
OPTIONS = """--ip=127.0.0.1 --port=0 --no-browser --allow-root --expose-app-in-browser
--LabApp.extension_manager=readonly --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate
--ServerApp.jpserver_extensions=jupyter_lsp=False""".split()


def _listening(process):
    return [connection.laddr for connection in process.net_connections() if connection.status == "LISTEN"]


@contextmanager
def serve(root, home):
    """The address and token of a JupyterLab that serves the folder `root`, and keeps its own files in `home`."""
    token = secrets.token_hex(16)
    for name, values in SETTINGS.items():
        file = home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    env = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
    env |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython"), "HF_HUB_OFFLINE": "1"}
    with open(home / "lab.log", "w") as log:
        command = [sys.executable, "-m", "jupyterlab", *OPTIONS]
        server = psutil.Popen(command, cwd=root, env=os.environ | env, stdout=log, stderr=log)
    try:
        wait_for(lambda: server.poll() is not None or _listening(server), period=0.2)
        assert server.poll() is None, (home / "lab.log").read_text()
        [(host, port)] = _listening(server)
        assert host == "127.0.0.1"
        yield f"http://{host}:{port}", token
    finally:
        if server.poll() is None:
            kill([*server.children(recursive=True), server])


class Lab:
    """The one page in which notebooks are opened. `elsewhere` lists what it has asked of any other server."""

    def __init__(self, page, root, address, token):
        self.page, self.root, self.address, self.elsewhere = page, root, address, []
        own = (address, "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(own) or self.elsewhere.append(request.url))
        page.goto(f"{address}/lab?token={token}")
        self._wait()
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def _wait(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("async () => { await jupyterapp.restored }")

    def reload(self):
        """Load the page again. Open notebooks come back as they were last saved, with their kernels."""
        self.page.wait_for_timeout(1000)  # JupyterLab stores its layout a moment after a change.
        self.page.reload()
        self._wait()

    def create(self, path, *cells):
        """Write a notebook of code `cells`, and open it. Its kernel works in its folder."""
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, path)
        return self.open(path)

    def open(self, path):
        notebook = Notebook(self, path)
        self.page.evaluate(
            "async path => { await jupyterapp.commands.execute('docmanager:open', {path}) }", notebook.name
        )
        return notebook.show()

    def close_all(self):
        """Close every notebook unsaved, and end its kernel."""
        self.page.evaluate("""async () => {
            for (const panel of [...jupyterapp.shell.widgets("main")]) if (panel.context) panel.dispose();
            await jupyterapp.serviceManager.sessions.shutdownAll();
        }""")


class Notebook:
    """An open notebook. `page` is Playwright's."""

    def __init__(self, lab, path):
        self.page, self.path, self.name = lab.page, Path(path), str(Path(path).relative_to(lab.root))
        self._panel = f"[...jupyterapp.shell.widgets('main')].find(one => one.context?.path == {json.dumps(self.name)})"

    def evaluate(self, body):
        """Run the body of an asynchronous JavaScript function, in which `panel` is this notebook's."""
        return self.page.evaluate(f"async () => {{ const panel = {self._panel}; {body} }}")

    def show(self):
        """Bring it to the front, and wait for its kernel."""
        self.page.wait_for_function(f"!!{self._panel}?.sessionContext.session?.kernel")
        self.evaluate("jupyterapp.shell.activateById(panel.id); await panel.sessionContext.session.kernel.info")
        return self

    def cell(self, index):
        return self.page.locator(f"#{self.evaluate('return panel.id')} .jp-CodeCell").nth(index)

    def run(self, index, wait=True):
        """Run a cell, and give it. Without `wait`, that is as soon as it has been sent to the kernel."""
        self.show()
        self.page.wait_for_function(f"jupyterapp.shell.currentWidget == {self._panel}")
        command = f"{'await' * wait} jupyterapp.commands.execute('notebook:run-cell')"
        self.evaluate(f"panel.content.activeCellIndex = {index}; {command}")
        return self.cell(index)

    def save(self):
        self.evaluate("await panel.context.save()")

    def restart(self):
        self.evaluate("await panel.sessionContext.restartKernel()")

    def photograph(self, part, name):
        """Leave `name-light-1024.png` and the like of the locator `part`, if TRAINNB_SCREENSHOTS is set."""
        if not (folder := os.environ.get("TRAINNB_SCREENSHOTS")):
            return
        for theme in ("dark", "light"):
            self.page.emulate_media(color_scheme=theme)
            expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme.title()}")
            expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
            for width in (1024, 1440):
                self.page.set_viewport_size({**SIZE, "width": width})
                self.page.wait_for_timeout(1000)  # Charts follow the theme and the width.
                part.screenshot(path=Path(folder, f"{name}-{theme}-{width}.png"))


@contextmanager
def jupyterlab(root, home):
    """A `Lab` for notebooks anywhere below `root`."""
    with serve(root, home) as (address, token), sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET.split(), timeout=PATIENCE_MS
        )
        page = browser.new_page(viewport=SIZE, permissions=["clipboard-read", "clipboard-write"])
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())
        expect.set_options(timeout=PATIENCE_MS)
        yield Lab(page, root, address, token)
        browser.close()
