"""The file systems that this process sees."""

from __future__ import annotations

import re


def mount_table() -> dict[str, str]:
    """Each mount point, with its kind of file system."""
    with open("/proc/self/mounts", errors="surrogateescape") as file:
        rows = [line.split(" ") for line in file]
    return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2] for row in rows}
