"""Which processes of this host have a file open. It reads only /proc, so a dead mount cannot block it."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator

from rankdbg.common.protocol.requests import FileUser
from rankdbg.node.command import tree
from rankdbg.node.probes.process_stats import usage_of

_MAX_USERS = 256


def users_of(paths: list[str]) -> list[FileUser]:
    """As far as this user may see them."""
    found = [
        (process, path, details)
        for pid in tree.all_pids()
        for path, details in _opened_by(pid, set(paths))
        if (process := tree.read(pid))
    ][:_MAX_USERS]
    usage = usage_of(list({process.pid for process, _, _ in found}))
    return [
        {
            "path": path,
            "pid": process.pid,
            "ancestors": list(tree.ancestors(process.pid)),
            "name": process.name,
            "writes": any(
                int(flags, 8) & os.O_ACCMODE for flags in re.findall(r"(?m)^flags:\s*(\d+)", details)
            ),
            "has_lock": "\nlock:" in details,
            "usage": usage[process.pid],
        }
        for process, path, details in found
    ]


def _opened_by(pid: int, paths: set[str]) -> Iterator[tuple[str, str]]:
    """Each with what the kernel says of its descriptor."""
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (path := os.readlink(f"/proc/{pid}/fd/{number}")) in paths:
                    with open(f"/proc/{pid}/fdinfo/{number}") as file:
                        yield path, file.read()
