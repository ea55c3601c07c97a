"""Sees every program that a script starts, by whatever path, before it runs its first instruction."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import stat
import time
from typing import Callable, Iterator

from rankdbg.common.system.processes import command_line, first_environment, stat_fields, status_of
from rankdbg.dryrun.launches import ProcessStart
from rankdbg.dryrun.sandbox import libc

_TRACEME, _PEEKDATA, _POKEDATA, _CONT, _SETOPTIONS = 0, 2, 5, 7, 0x4200
_FOLLOW_FORKS_THREADS_AND_EXECS = 2 | 4 | 8 | 16
_EVENT_EXEC = 4
_WAIT_FOR_THREADS_TOO = 0x40000000
_POLL_SECONDS = 0.002
_SETTLING_SECONDS = 1.0
_STUCK_SECONDS = 3.0


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> int:
    libc.ptrace.restype = ctypes.c_long
    return int(libc.ptrace(*map(ctypes.c_long, (request, pid, address, data))))


def be_traced() -> None:
    if _ptrace(_TRACEME, 0) != 0:
        raise OSError(ctypes.get_errno(), "ptrace is not permitted")
    os.kill(os.getpid(), signal.SIGSTOP)


class NewProgram:
    """A process that stands at its start."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.since = time.monotonic()
        self.start = ProcessStart(command_line(pid), first_environment(pid), os.readlink(f"/proc/{pid}/cwd"))
        self.executable = os.readlink(f"/proc/{pid}/exe")

    def make_python_do_nothing(self) -> None:
        """It then succeeds, where a signal would fail the script. Its first argument becomes `-c0`."""
        address = int(_stat(self.pid)[45]) + len(os.fsencode(self.start.words[0])) + 1
        word = ctypes.c_long(_ptrace(_PEEKDATA, self.pid, address))
        ctypes.memmove(ctypes.byref(word), b"-c0\0", 4)
        if _ptrace(_POKEDATA, self.pid, address, word.value) != 0:
            os.kill(self.pid, signal.SIGKILL)

    @property
    def lineage(self) -> list[int]:
        return [self.pid, *_ancestors(self.pid)]

    def is_read_by_the_script(self) -> bool:
        """As in `$(python port.py | tail -1)`: a shell above it waits for what it prints."""
        line = self.lineage
        outputs = {target for pid in line for name, target, _ in _pipes_of(pid) if name == "1"}
        return any(reads and target in outputs for pid in line[1:] for _, target, reads in _pipes_of(pid))

    @property
    def has_settled(self) -> bool:
        """A shell that is still building a pipeline holds both ends of each pipe."""
        is_late = time.monotonic() - self.since > _SETTLING_SECONDS
        return is_late or all(_stat(pid)[0] in b"SZ" for pid in _ancestors(self.pid))


def follow(first: int, on_program: Callable[[NewProgram], bool], seconds: float) -> int | None:
    """Until all have ended or are stuck, or `on_program` says False. Returns the first one's status."""
    os.waitpid(first, os.WUNTRACED)
    _ptrace(_SETOPTIONS, first, 0, _FOLLOW_FORKS_THREADS_AND_EXECS)
    _ptrace(_CONT, first)
    began = moved = time.monotonic()
    held: list[NewProgram] = []
    exit_status = None
    while (now := time.monotonic()) - began < seconds and now - moved < _STUCK_SECONDS:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG | _WAIT_FOR_THREADS_TOO)
        except ChildProcessError:
            break
        if pid == 0:
            while held and held[0].has_settled:
                if not on_program(held[0]):
                    return exit_status
                _ptrace(_CONT, held.pop(0).pid)
            time.sleep(_POLL_SECONDS)
        elif not os.WIFSTOPPED(status):
            if pid == first:
                exit_status = status_of(status)
        elif status >> 16 == _EVENT_EXEC:
            with contextlib.suppress(OSError):  # unless the script has just killed it
                held.append(NewProgram(pid))
        else:
            is_ours = os.WSTOPSIG(status) in (signal.SIGTRAP, signal.SIGSTOP)
            _ptrace(_CONT, pid, 0, 0 if is_ours else os.WSTOPSIG(status))
        if pid != 0 or any(_stat(other)[0] in b"RD" for other in _others()):
            moved = time.monotonic()
    return exit_status


def _others() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal() and name != "1"]


def _stat(pid: int) -> list[bytes]:
    """The state, the parent, and so forth. A process that has gone is a zombie with no parent."""
    with contextlib.suppress(OSError):
        if fields := stat_fields(pid):
            return fields
    return [b"Z", b"0"]


def _ancestors(pid: int) -> Iterator[int]:
    while (pid := int(_stat(pid)[1])) > 1:
        yield pid


def _pipes_of(pid: int) -> Iterator[tuple[str, str, bool]]:
    """Each with its descriptor, its name, and whether this is the end that reads."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{name}"
            if (target := os.readlink(path)).startswith("pipe:"):
                yield name, target, bool(os.lstat(path).st_mode & stat.S_IRUSR)
