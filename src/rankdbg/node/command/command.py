"""The user's command, from its start to the moment when the job is over."""

from __future__ import annotations

import asyncio
import errno
import os
import signal
import subprocess
import time
from typing import Callable, Mapping, Optional, Sequence

from rankdbg.common.domain import launchers
from rankdbg.common.system.processes import status_of
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree, witness

_Stdio = Sequence[Optional[int]]  # None where the command inherits ours

# Once the command has ended, these may yet start ranks. Anything else that it left behind is a daemon.
_STARTERS = ("sh", "bash", "dash", "zsh", *launchers.SCHEDULERS)
_SECONDS_FOR_STARTERS = 10.0
_SECONDS_FOR_OTHERS = 1.0


class CannotStartError(RankdbgError):
    def __init__(self, cause: str, fix: str, exit_status: int) -> None:
        super().__init__(cause, fix)
        self.exit_status = exit_status  # a shell's: 127 for not found, 126 for not runnable


class CommandNotFoundError(CannotStartError):
    def __init__(self, name: str) -> None:
        fix = "Check the spelling, and activate the environment that has it."
        super().__init__(f"Command not found: {name}.", fix, 127)
        self._name = name

    def for_another_host(self) -> str:
        """There, neither the folder nor the environment is the one that the user is in."""
        host = os.uname().nodename
        if os.sep in self._name:
            return f"There is no {self._name} on {host}, from {os.getcwd()}. Name the folder with --cwd."
        return (
            f"Command not found on {host}: {self._name}. Your login files may not be read there, "
            "so name its environment with --conda or --module, or give its full path."
        )


class JobCommand:
    def __init__(
        self, words: list[str], environment: Mapping[str, str], streams: _Stdio = (None, None, None)
    ) -> None:
        loop = asyncio.get_running_loop()
        self.status: asyncio.Future[int] = loop.create_future()
        self.on_killed: Callable[[int, int], None] = lambda pid, number: None  # for any child of ours
        self._process = _start(words, environment, streams)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()

    @property
    def pid(self) -> int | None:
        """None once it has ended."""
        return None if self.status.done() else self._process.pid

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid == self.pid:
                self._process.returncode = status_of(status)
                self.status.set_result(self._process.returncode)
            if os.WIFSIGNALED(status):
                self.on_killed(pid, os.WTERMSIG(status))

    async def leftovers(self, has_ranks: Callable[[], bool]) -> list[tree.Descendant]:
        """Wait for the ranks that the ended command left running, or is about to. Returns the rest."""
        idle_since = time.monotonic()
        while not tree.is_empty():
            left = [each for each in tree.descendants() if each.name != "scontrol"]  # that one is ours
            if has_ranks():
                idle_since = time.monotonic()
            may_start = any(each.name.startswith(_STARTERS) or each.name.endswith(".sh") for each in left)
            timeout = _SECONDS_FOR_STARTERS if may_start else _SECONDS_FOR_OTHERS
            if time.monotonic() - idle_since > timeout:
                return left
            await asyncio.sleep(0.1)
        return []


def _start(words: list[str], environment: Mapping[str, str], streams: _Stdio) -> subprocess.Popen[bytes]:
    stdin, stdout, stderr = streams

    def run(arguments: list[str]) -> subprocess.Popen[bytes]:
        # Other descriptors stay open: the command may name them, as in `<(...)`.
        return subprocess.Popen(
            arguments,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,
            preexec_fn=witness.unblock_signals,
        )

    name = words[0]
    try:
        return run(words)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell would run itself
            return run(["bash" if os.path.exists("/bin/bash") else "sh", *words])
        raise _explain(name, error) from None


def _explain(name: str, error: OSError) -> CannotStartError:
    runner = "python" if name.endswith(".py") else "bash"
    if error.errno != errno.ENOENT:
        return CannotStartError(f"Cannot run {name}: {error.strerror}.", f"Try `{runner} {name}`.", 126)
    if os.path.isfile(name):
        cause = "its #! line names no program here" if os.sep in name else "it is not on PATH"
        return CannotStartError(f"Cannot run {name}: {cause}.", f"Try `{runner} {name}`.", 127)
    if "=" in name:
        return CannotStartError(f"{name} is not a command.", f"Put `env` before it: env {name} ...", 127)
    if " " in name:
        return CannotStartError(f"Command not found: {name}.", "Give the command without quotes.", 127)
    return CommandNotFoundError(name)
