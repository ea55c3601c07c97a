"""What `ps` and `top` show for our helper processes."""

from __future__ import annotations

import contextlib
import os

from rankdbg.common.system.processes import stat_fields

_ARGUMENTS_FIELD = 45  # of /proc/PID/stat, counted from after the name


def set_title(role: str, purpose: str) -> None:
    """Writes over the command line, which Python has copied by now. It cannot grow past its old length."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(f"rankdbg-{role}")
    with contextlib.suppress(OSError, ValueError):
        start, end = map(int, stat_fields()[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
        title = os.fsencode(f"rankdbg-{role}: {purpose}")[: end - start - 1]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(title.ljust(end - start, b"\0"))
