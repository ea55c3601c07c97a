"""The processes below this one, read from /proc."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import signal
import time
from typing import Iterator, NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_END_WILLINGLY = 3.0


class Descendant(NamedTuple):
    pid: int
    parent: int
    name: str


def adopt_orphans() -> None:
    """Keep a process in our tree when its parent ends, so that a job in the background is not lost."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _read(pid: int) -> Descendant | None:
    """None for a process that has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
        state, parent = tail.split()[:2]
    except (OSError, ValueError):
        return None
    return None if state in b"ZX" else Descendant(pid, int(parent), os.fsdecode(head.partition(b"(")[2]))


def ancestors(pid: int) -> Iterator[int]:
    while (process := _read(pid)) is not None and process.parent > 1:
        pid = process.parent
        yield pid


def descendants() -> list[Descendant]:
    children: dict[int, list[Descendant]] = {}
    for name in os.listdir("/proc"):
        if name.isdecimal() and (process := _read(int(name))) is not None:
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def signal_all(number: int) -> None:
    for process in descendants():
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)


async def end_all(without_warning: list[int]) -> None:
    for pid in {process.pid for process in descendants()}.intersection(without_warning):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    signal_all(signal.SIGTERM)
    signal_all(signal.SIGCONT)
    began = time.monotonic()
    while descendants() and (waited := time.monotonic() - began) < _SECONDS_TO_END_WILLINGLY + 1.5:
        if waited > _SECONDS_TO_END_WILLINGLY:
            signal_all(signal.SIGKILL)
        await asyncio.sleep(0.05)


def launch_details(pid: int) -> tuple[list[str], dict[str, str]]:
    """A process's arguments and its environment at the start. Both are empty if it cannot be read."""

    def words(name: str) -> list[str]:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]

    try:
        return words("cmdline"), dict(entry.partition("=")[::2] for entry in words("environ"))
    except OSError:
        return [], {}
