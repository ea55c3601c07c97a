"""Starts our own helpers, and asks the system about a process."""

from __future__ import annotations

import os
import socket
import sys
import time

from rankdbg.common.system import paths

_RUN = "import sys; _, p, m, *a = sys.argv; sys.path.append(p); __import__(m); sys.modules[m].main(*a)"
_START_FIELD = 19  # among `stat_fields`


def helper(name: paths.Helper, *arguments: object) -> list[str]:
    """A command that calls the module's `main`. It is isolated from the user's files and variables."""
    module = f"rankdbg.{name}"
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        _RUN,
        os.path.dirname(paths.PACKAGE),
        module,
        *map(str, arguments),
    ]


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket."""
    record = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(record[:4], sys.byteorder), int.from_bytes(record[4:8], sys.byteorder)


def stat_fields(pid: int | str = "self") -> list[bytes]:
    """Those of /proc/PID/stat after the name, which may hold spaces."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def is_stopped(pid: int) -> bool:
    """As by Ctrl-Z or SIGSTOP."""
    try:
        return stat_fields(pid)[:1] == [b"T"]
    except OSError:
        return False


def status_of(wait_status: int) -> int:
    """As a shell gives it."""
    return 128 + os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def started_at() -> float:
    """When this process began, on the clock of `time.time`. It is rounded up."""
    ticks = int(stat_fields()[_START_FIELD]) + 1
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def command_line(pid: int | str = "self") -> list[str]:
    return _words(pid, "cmdline")


def first_environment(pid: int | str = "self") -> dict[str, str]:
    """As the process was given it. Python changes the locale in its own copy."""
    return dict(entry.partition("=")[::2] for entry in _words(pid, "environ") if entry)


def _words(pid: int | str, name: str) -> list[str]:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
