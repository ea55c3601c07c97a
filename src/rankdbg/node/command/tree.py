"""Reads this host's processes from /proc, and ends those below this one."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import time
from typing import Iterable, Iterator, NamedTuple

from rankdbg.common.protocol.messages import CONTAINER_VARIABLE
from rankdbg.common.system.processes import command_line, first_environment
from rankdbg.common.system.signals import SECONDS_TO_END

_PR_SET_CHILD_SUBREAPER = 36
_GATEWAY = "rankdbg-gateway"
_PODMANS_MONITOR = "conmon"
_SECONDS_OF_WARNINGS = 0.2  # what starts later is likely a clean-up that SIGTERM set off


class Descendant(NamedTuple):
    pid: int
    parent: int
    name: str
    group: int
    session: int
    has_ended: bool
    is_stopped: bool


def adopt_orphans() -> None:
    """Keep a process in our tree when its parent ends, so that a job in the background is not lost."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read(pid: int) -> Descendant | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
        state, parent, group, session = tail.split()[:4]
    except (OSError, ValueError):
        return None
    name = os.fsdecode(head.partition(b"(")[2])
    return Descendant(pid, int(parent), name, int(group), int(session), state in b"ZX", state == b"T")


def has_ended(pid: int) -> bool:
    """False also for one that we cannot see."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return (process := read(pid)) is not None and process.has_ended


def is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:
        return False


def ancestors(pid: int) -> Iterator[int]:
    while (process := read(pid)) is not None and process.parent > 1:
        pid = process.parent
        yield pid


def descendants(roots: Iterable[int] | None = None) -> list[Descendant]:
    """Ours, or else the given processes with theirs. A gateway is left out, since it must outlast them."""
    children: dict[int, list[Descendant]] = {}
    for process in map(read, all_pids()):
        if process is not None and process.name != _GATEWAY:
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), []) if roots is None else list(filter(None, map(read, roots)))
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in dict.fromkeys(found) if not process.has_ended]


def is_empty() -> bool:
    """Exact, where a scan of /proc can miss a process whose parent is just ending."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def ever_longer_delays() -> Iterator[float]:
    """Between looks at a job, which changes most at its start."""
    delay = 0.25
    while True:
        yield delay
        delay = min(delay * 1.5, 2.0)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def catches_or_ignores(pid: int, number: int) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            masks = re.findall(rb"(?m)^Sig(?:Cgt|Ign):\s*(\w+)", file.read())
    except OSError:
        return False
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


async def end_all(
    without_warning: list[int], roots: list[int] | None = None, seconds: float = SECONDS_TO_END
) -> None:
    began = time.monotonic()
    warned: set[int] = set()
    while (waited := time.monotonic() - began) < seconds + 1.5:
        found = descendants(roots)
        if is_empty() if roots is None else not found:
            return
        roots = roots and [process.pid for process in found]  # those that are not ours drift off as orphans
        for process in found:
            with contextlib.suppress(OSError):
                if process.name == _PODMANS_MONITOR:
                    continue  # it ends with its container, and cleans up after that
                if process.pid in without_warning or waited >= seconds:
                    os.kill(process.pid, signal.SIGKILL)
                elif process.pid not in warned and waited < _SECONDS_OF_WARNINGS:
                    warned.add(process.pid)
                    _warn(process.pid)
        await asyncio.sleep(0.05)


def _warn(pid: int) -> None:
    """A container's processes have a relay of their own to do that, and `docker run` would do it again."""
    arguments, environment = launch_details(pid)
    if environment.get(CONTAINER_VARIABLE) in (None, os.environ.get(CONTAINER_VARIABLE)):
        if not any(word.startswith(f"--env={CONTAINER_VARIABLE}=") for word in arguments):
            os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)


def launch_details(pid: int) -> tuple[list[str], dict[str, str]]:
    """A process's arguments and its environment at the start. Both are empty if it cannot be read."""
    try:
        return command_line(pid), first_environment(pid)
    except OSError:
        return [], {}


def arguments_of(pid: int) -> list[str]:
    """Unlike its environment, those of another user's process can be read."""
    try:
        return command_line(pid)
    except OSError:
        return []
