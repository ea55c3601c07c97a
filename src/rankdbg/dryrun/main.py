"""The process that builds the sandbox and watches the script in it. It reads JSON, and writes JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import signal
import sys
from typing import NoReturn

from rankdbg.common.system.signals import undo_pythons_ignoring
from rankdbg.common.system.titles import set_title
from rankdbg.dryrun import sandbox, scripts, stand_ins, tracing
from rankdbg.dryrun.messages import DryRunRequest, DryRunResult
from rankdbg.dryrun.watcher import Watcher

_SECONDS = 60
_PR_SET_PDEATHSIG = 1


def _become_the_script(command: list[str], environment: dict[str, str], log: int, failures: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        undo_pythons_ignoring()
        sandbox.give_up_privileges()
        tracing.be_traced()
    except OSError as error:
        os.write(failures, str(error.strerror).encode())
        os._exit(1)
    environment["PATH"] = stand_ins.around(environment.get("PATH", os.defpath))
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno in (errno.ENOEXEC, errno.EACCES):  # a script with no #! line
            os.execvpe("bash", ["bash", *command], environment)
        os.write(2, os.fsencode(f"{command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _dry_run(request: DryRunRequest) -> DryRunResult:
    """Runs as process 1, whose end is the end of all the others."""
    os.setsid()  # `kill 0` must not reach the user's terminal
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cwd, box = os.getcwd(), sandbox.Sandbox(request["scratch"], request["folders"])
    box.enter()
    os.chdir(cwd)
    stand_ins.place(request["environment"].get("PATH", os.defpath))
    for path in request["to_clean"]:
        scripts.clean_in_place(path)
    log = os.open(stand_ins.LOG, os.O_RDWR | os.O_CREAT | os.O_APPEND)
    watcher, (failure, failures) = Watcher(log, request["is_a_batch_job"]), os.pipe()
    script = os.fork()
    if script == 0:
        _become_the_script(request["command"], request["environment"], log, failures)
    os.close(failures)
    status = tracing.follow(script, watcher.on_program, _SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # in this namespace alone
    if cause := os.read(failure, 1000):
        raise OSError(errno.EPERM, cause.decode())
    return {
        "launches": watcher.launches,
        "commands": watcher.commands,
        "scheduler": watcher.scheduler,
        "batch_script": watcher.batch_script,
        "changes": [change for change in box.changes() if change[1] not in request["to_clean"]],
        "status": status,
        "output": watcher.output(),
        "first_output": watcher.first_output or "",
    }


def main() -> None:
    set_title("dryrun", "tries a launch script in a sandbox")
    request: DryRunRequest = json.load(sys.stdin)
    try:
        sandbox.leave_the_namespaces()
        if os.fork() != 0:
            os.wait()
            return
        sandbox.libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        assert os.getpid() == 1
        result: DryRunResult | str = _dry_run(request)
    except OSError as error:
        result = str(error.strerror)
    json.dump(result, sys.stdout, default=dataclasses.asdict)
