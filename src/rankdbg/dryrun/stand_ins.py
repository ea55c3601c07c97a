"""Small scripts that take the place of programs in the sandbox, where the real ones would wait or fail."""

from __future__ import annotations

import os
import shutil

from rankdbg.common.domain import containers, launchers
from rankdbg.dryrun import sandbox
from rankdbg.dryrun.launches import ProcessStart
from rankdbg.dryrun.messages import ANY_MODULE, ANY_PYTHON

_FOLDER = "/dev/rankdbg"
LOG, INPUT = f"{_FOLDER}/log", f"{_FOLDER}/input"
_FIRST, _LAST = f"{_FOLDER}/first", f"{_FOLDER}/last"  # on PATH: before the real programs, and behind them

GO_ELSEWHERE = ("ssh", "pdsh", *containers.TOOLS, "tmux", "screen")
# A failure ends many scripts.
SUCCEED_AT_ONCE = ("sleep", "pkill", "killall", "scancel", "wget", "curl", "scp", *GO_ELSEWHERE)
_ASK_THE_CONTROLLER = ("squeue", "sinfo", "sacct", "sacctmgr", "sstat")
_INSTRUCTED = ("srun", "sbatch")

_SUDO = 'while [ "${1#-}" != "$1" ]; do case $1 in -u|-g) shift;; esac; shift; done; exec env "$@"'
_SCONTROL = (
    f'case $* in *" host"*) PATH=${{PATH#*{_FIRST}:}} exec scontrol "$@";; esac'  # needs no controller
)
_OBEY = f"[ ! -f {_FOLDER}/for-$$ ] || . {_FOLDER}/for-$$"
_FIND_PYTHON = f'exec "$(command -v python || command -v python3 || echo python)" -m {ANY_MODULE}'


def place(path: str) -> None:
    for folder, names in ((_FIRST, SUCCEED_AT_ONCE), (_LAST, (*launchers.SCHEDULERS, *launchers.MODULES))):
        os.makedirs(folder)
        for name in names:
            _write(f"{folder}/{name}", _OBEY if name in _INSTRUCTED else "")
    _write(f"{_FIRST}/sudo", _SUDO)
    if shutil.which("scontrol", path=path):  # scripts ask whether there is a Slurm
        for name in _ASK_THE_CONTROLLER:
            _write(f"{_FIRST}/{name}", "")
        _write(f"{_FIRST}/scontrol", _SCONTROL)
    _write(ANY_PYTHON, _FIND_PYTHON)
    # Over the real files, since scripts call them by their full paths, and modules put their folder first.
    for name in _INSTRUCTED:
        for real in {os.path.realpath(os.path.join(folder, name)) for folder in path.split(os.pathsep)}:
            if os.path.isfile(real) and os.path.basename(real) == name:  # else it serves other names too
                sandbox.cover(real, f"{_LAST}/{name}")


def instruct(pid: int, line: str) -> None:
    """Says what the stand-in for srun or sbatch does, before it has begun."""
    _write(f"{_FOLDER}/for-{pid}", line)


def command_behind(start: ProcessStart) -> list[str] | None:
    """If the process is a stand-in: the words with which the script has called it."""
    path = start.words[1] if len(start.words) > 1 else ""
    name = os.path.basename(path)
    if path.startswith((_FIRST, _LAST)):
        return [name, *start.words[2:]]
    path = os.path.join(start.cwd, path)
    if name in _INSTRUCTED and os.path.exists(path) and os.path.samefile(path, f"{_LAST}/{name}"):
        return [path, *start.words[2:]]
    return None


def around(path: str) -> str:
    return os.pathsep.join([_FIRST, path, _LAST])


def removed_from(start: ProcessStart) -> ProcessStart:
    if "PATH" not in start.environment:
        return start
    folders = [each for each in start.environment["PATH"].split(os.pathsep) if each not in (_FIRST, _LAST)]
    return start._replace(environment={**start.environment, "PATH": os.pathsep.join(folders)})


def _write(path: str, body: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
        file.write(os.fsencode(f"#!/bin/sh\n{body}\n"))
