"""Real VS Code (code-server) in Chromium, with the stand-in extension."""

import contextlib
import json
import shutil
import socket
import sys
from pathlib import Path

from support import tools
from support.sandbox import PATIENCE

_SETTINGS = {
    "telemetry.telemetryLevel": "off",
    "update.mode": "none",
    "extensions.autoCheckUpdates": False,
    "extensions.ignoreRecommendations": True,
    "json.schemaDownload.enable": False,
    "chat.disableAIFeatures": True,
    "git.enabled": False,
    "remote.autoForwardPorts": False,
    "workbench.enableExperiments": False,
    "workbench.startupEditor": "none",
    "workbench.colorTheme": "Default Dark Modern",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "debug.toolBarLocation": "docked",
    "window.title": "rankdbg",
    "editor.minimap.enabled": False,
    "terminal.integrated.gpuAcceleration": "off",
}
_SWITCHED_OFF = ("telemetry", "update-check", "workspace-trust", "proxy")


@contextlib.contextmanager
def browser_page(width=1500, height=860):
    """It can reach nothing but loopback."""
    tools.package("playwright")
    from playwright.sync_api import sync_playwright

    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tools.program("chromium"), args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(PATIENCE * 1000)
        yield page


class VSCode:
    def __init__(self, box):
        program, home = Path(tools.conda_program("code-server", "code-server")), box.runtime / "code"
        shutil.copytree(Path(__file__).with_name("extension"), home / "extensions/stand-in")
        (home / "User").mkdir()
        (home / "User/settings.json").write_text(json.dumps(_SETTINGS))
        listener = box.cleanups.enter_context(socket.create_server(str(home / "test"), family=socket.AF_UNIX))
        listener.settimeout(PATIENCE)
        places = [
            "--config",
            home / "config",
            "--user-data-dir",
            home,
            "--extensions-dir",
            home / "extensions",
        ]
        server = box.spawn(
            [
                program,
                "--bind-addr=127.0.0.1:0",
                "--auth=none",
                *places,
                *(f"--disable-{x}" for x in _SWITCHED_OFF),
            ],
            env={
                "PATH": f"{program.parent}:/usr/bin:/bin",
                "HOME": str(home),
                "EXTENSIONS_GALLERY": "{}",
                "TEST_SOCKET": str(home / "test"),
                "TEST_PYTHON": sys.executable,
            },
        )
        address = server.stdout.wait_for(r"listening on (http://\S+)")[1]
        self.page = box.cleanups.enter_context(browser_page())
        box.cleanups.callback(lambda: print(self.page.locator("body").inner_text()))  # shown on failure
        self.page.goto(f"{address}?folder={box.folder}")
        connection = box.cleanups.enter_context(listener.accept()[0])
        connection.settimeout(PATIENCE)
        self._extension = box.cleanups.enter_context(connection.makefile("rw"))

    def order(self, *words):
        print(json.dumps(words), file=self._extension, flush=True)

    def debug(self, action):
        self.order("command", f"workbench.action.debug.{action}")

    def event(self, name):
        """The adapter's next event of that name."""
        for message in map(json.loads, self._extension):
            assert message.get("success", True) or message["command"] != "launch", message
            if message.get("event") == name:
                return message.get("body")
        raise AssertionError("VS Code has gone")

    def wait_for_row(self, pane, text):
        self.page.locator(f".debug-{pane} .monaco-list-row", has_text=text).first.wait_for()
