"""A start of a Python program, taken apart."""

from __future__ import annotations

import glob
import os
import re
import shutil
from dataclasses import dataclass, field, replace
from typing import Mapping, NamedTuple

from rankdbg.common.domain import launchers
from rankdbg.dryrun import scripts

_FLAGS = re.compile(r"-(?P<switches>[bBdEhiIOPqRsSuvVx]*)(?:(?P<option>[cmWX])(?P<value>.*))?", re.DOTALL)
_SHELLS_OWN = re.compile(r"_|SHLVL|PWD|OLDPWD|BASH_FUNC_.*|PYENV_.*|_CE_.*|__?LMOD.*|_ModuleTable.*")
_MAX_CONSOLE_SCRIPT_BYTES = 1000


class ProcessStart(NamedTuple):
    """What a process was started with."""

    words: list[str]
    environment: dict[str, str]
    cwd: str


@dataclass(frozen=True)
class Launch:
    """It has a module or a program."""

    python: str
    cwd: str
    python_args: list[str] = field(default_factory=list)
    module: str = ""
    program: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str | None] = field(default_factory=dict)  # None takes a variable away

    @property
    def target(self) -> str:
        return self.module or os.path.basename(self.program)


def parse_python(start: ProcessStart) -> Launch | None:
    """None if the interpreter is given no module and no file, as with -c."""
    python, *rest = start.words
    found = shutil.which(python, path=start.environment.get("PATH")) if os.sep not in python else None
    python = os.path.normpath(os.path.join(start.cwd, found or python)) if found or os.sep in python else ""
    flags: list[str] = []
    while rest and rest[0].startswith("-"):
        match = _FLAGS.fullmatch(rest.pop(0))
        if match is None or match[0] == "-" or match["option"] == "c":
            return None
        if match["switches"]:
            flags.append("-" + match["switches"])
        if match["option"]:
            value = match["value"] or (rest.pop(0) if rest else "")
            if match["option"] == "m":
                return Launch(python, start.cwd, flags, module=value, args=rest)
            flags += ["-" + match["option"], value]
    return Launch(python, start.cwd, flags, program=rest[0], args=rest[1:]) if rest else None


def parse_launcher(start: ProcessStart) -> Launch:
    """For `torchrun ...` that was not run, so that no #! line has named its Python."""
    name, *args = start.words
    path = shutil.which(name, path=start.environment.get("PATH"))
    python = shutil.which("python", path=os.path.dirname(path)) if path else None
    return Launch(python or "", start.cwd, module=launchers.MODULES[os.path.basename(name)], args=args)


def with_its_module(launch: Launch) -> Launch:
    """A console script lies in one environment's bin folder, while its module is the same in all."""
    if not launch.program or launch.program.endswith(".py"):
        return launch
    path = os.path.join(launch.cwd, launch.program)
    module = launchers.MODULES.get(os.path.basename(path)) or _module_behind(path)
    return replace(launch, module=module, program="") if module else launch


def _module_behind(script: str) -> str | None:
    """Only if `python -m` would call the same function."""
    text = scripts.read(script)
    match = re.search(r"^from ([\w.]+) import (\w+)$", text, re.MULTILINE)
    if match is None or len(text) > _MAX_CONSOLE_SCRIPT_BYTES:
        return None
    prefix = glob.escape(os.path.dirname(os.path.dirname(script)))
    files = glob.glob(f"{prefix}/lib/python*/*-packages/{match[1].replace('.', '/')}.py")
    guard = rf"""^if __name__ == ["']__main__["']:.*\n\s+(sys\.exit\()?{match[2]}\(\)"""
    return match[1] if any(re.search(guard, scripts.read(file), re.MULTILINE) for file in files) else None


def changes(before: Mapping[str, str], after: Mapping[str, str], script: str) -> dict[str, str | None]:
    """Also what `script` sets to the value that it has here already: an editor may not have it."""
    assigned = set(re.findall(r"(?m)^[^#\n]*?\bexport\s+(\w+)|^\s*(\w+)=", script))
    names = {name for pair in assigned for name in pair} - {"PATH"}
    return {
        name: after.get(name)
        for name in sorted({*before, *after})
        if (before.get(name) != after.get(name) or name in names) and not _SHELLS_OWN.fullmatch(name)
    }
