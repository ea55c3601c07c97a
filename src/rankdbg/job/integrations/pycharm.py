"""Hands this process to PyCharm's Python Debug Server."""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
from typing import Any

from rankdbg.common.system import signal_errors
from rankdbg.job.agent.host import Host
from rankdbg.job.runtime.notes import notes

_tried: set[str] = set()


def install(host: Host) -> None:
    def hand_over() -> None:
        settings = host.state.settings
        if settings is not None and host.state.is_pycharms:
            _connect(settings["pycharm"], settings["roots"])

    host.on_role("Handing this rank to PyCharm", hand_over)
    host.on_launching("Making way for a rank in PyCharm", _disconnect)


def _connect(address: str, roots: list[tuple[str, str]]) -> None:
    """Returns once PyCharm has sent its breakpoints."""
    if address in _tried:
        return
    _tried.add(address)
    try:
        client = importlib.import_module("pydevd_pycharm")
    except ImportError:
        notes.say_once(
            f"{sys.executable} has no pydevd-pycharm, so the job runs without PyCharm. "
            "The Debug Server's dialog names the version to install."
        )
        return
    if roots:
        importlib.import_module("pydevd_file_utils").setup_client_server_paths(list(map(tuple, roots)))
    host, _, port = address.rpartition(":")
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # it prints a traceback before it raises
            client.settrace(host, port=int(port), suspend=False)
    except OSError as error:
        signal_errors.pass_on(error)
        notes.say_once(
            f"Cannot reach PyCharm at {address} ({error.strerror or error}), so the job runs without it. "
            "Start the Python Debug Server first; from another machine, forward its port with `ssh -R`."
        )


def _disconnect() -> None:
    """The server takes one process at a time, so one that starts the ranks must make way."""
    if _tried and "pydevd" in sys.modules:
        pydevd: Any = sys.modules["pydevd"]
        pydevd.stoptrace()
        pydevd.connected = False
    _tried.clear()
