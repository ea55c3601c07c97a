"""A job on this machine."""

from __future__ import annotations

import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

from rankdbg.errors import RankdbgError
from rankdbg.wire.link import Link

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_RUN_RELAY = "import sys; sys.path.append(sys.argv[2]); from rankdbg.relay.main import main; main()"


async def start(
    command: list[str], env: dict[str, str | None], folder: Path, terminal: tuple[int, int] | None
) -> tuple[Link, subprocess.Popen[bytes]]:
    """With `terminal` (columns, rows), the job gets a terminal of its own. Without, it shares our streams."""
    if sys.platform != "linux":
        raise RankdbgError("Jobs can be debugged only on Linux.")
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.set_inheritable(True)
        # Isolated, so that nothing in the user's folder or PYTHONPATH can break it.
        relay = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _RUN_RELAY, str(theirs.fileno()), _PACKAGE_PARENT],
            close_fds=False,
            start_new_session=terminal is not None,
        )
    link = await Link.over(ours)
    link.send(
        {
            "type": "start",
            "command": command,
            "env": env,
            "folder": str(folder),
            "terminal": terminal,
            "py_spy": str(Path(sysconfig.get_path("scripts"), "py-spy")),
        }
    )
    return link, relay
