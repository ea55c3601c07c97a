"""Says why a Python process of the job has no agent."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Mapping

from rankdbg.common.domain import launchers
from rankdbg.common.protocol.messages import (
    AGENT_VARIABLE,
    CONTAINER_VARIABLE,
    JOB_VARIABLE,
    RELAY_VARIABLE,
    RESTORE_VARIABLE,
    SIGNS_OF_A_JOB,
)
from rankdbg.common.system import paths

_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOPqRsuvx]*[EIS]\w*")
_RUNS_CODE = re.compile(r"-[bBdEiIOPqRsSuvx]*c")
_TOO_OLD = re.compile(r"python(2[\d.]*|3\.[0-7])")
_LONGEST_VALUE = 80


def why_no_agent(arguments: list[str], environment: Mapping[str, str], process: str = "") -> str | None:
    """For a process that has no agent: the cause and the fix, if it is a Python that should have one.

    `process` is its folder in /proc, if it still runs on this host.
    """
    if len(arguments) < 2 or not launchers.is_python(arguments[0]):
        return None
    options, _ = launchers.split_python(arguments)
    if any(map(_RUNS_CODE.fullmatch, options)):
        return None
    if process and environment.get(CONTAINER_VARIABLE) != os.environ.get(CONTAINER_VARIABLE):
        return None  # it has a relay of its own, though Podman and Apptainer leave it in our sight
    cause = (
        _in_the_program(options, process)
        or _in_the_variables(environment)
        or (process and _in_the_files(environment["PYTHONPATH"], process))
    )
    return f"{arguments[0]} runs without the debugger: {cause}" if cause else None


def _in_the_program(options: list[str], process: str) -> str | None:
    with contextlib.suppress(OSError):
        if process and _TOO_OLD.fullmatch(name := os.path.basename(os.readlink(f"{process}/exe"))):
            return f"it is {name}, which is too old. Use Python 3.8 or newer."
    flag = next(filter(_IGNORES_PYTHONPATH.fullmatch, options), None)
    return flag and f"its {flag} flag keeps the agent out. Leave the flag out."


def _in_the_variables(environment: Mapping[str, str]) -> str | None:
    if not any(name in environment for name in SIGNS_OF_A_JOB):
        if environment.get("SLURM_EXPORT_ENV", "").upper() in ("NONE", "NIL"):
            return (
                "Slurm's --export has dropped our variables. Call srun and sbatch by name, not by their path."
            )
        return (
            "it was started with a cleared environment, as by `env -i`. "
            f"Pass {RELAY_VARIABLE}, {AGENT_VARIABLE}, {JOB_VARIABLE} and PYTHONPATH on to it."
        )
    value = environment.get("PYTHONPATH")
    if value is not None and any(map(_is_ours, value.split(os.pathsep))):
        return None
    deed = "unsets PYTHONPATH" if value is None else f"overwrites PYTHONPATH with {value[:_LONGEST_VALUE]!r}"
    if environment.get(RESTORE_VARIABLE) == "0":
        return (
            f"the script {deed}, and {RESTORE_VARIABLE}=0 leaves it so. "
            "Install rankdbg there, or unset that variable."
        )
    bash_env = environment.get("BASH_ENV", "")
    if bash_env and "RANKDBG" not in bash_env and bash_env != environment.get("RANKDBG_BASH_ENV", bash_env):
        return (
            f"the script {deed}, and our repair is not read, since BASH_ENV has become {bash_env}. A login "
            "shell does that: in place of `bash -l`, begin the script with `source /etc/profile`."
        )
    return (
        f"the script {deed} in a way that cannot be undone, and that Python has no rankdbg installed. "
        "Install rankdbg there, or extend the variable: PYTHONPATH=...:$PYTHONPATH."
    )


def _in_the_files(pythonpath: str, process: str) -> str | None:
    """As that process sees them, which may be in a container."""
    for folder in pythonpath.split(os.pathsep):
        seen = f"{process}/{'root' if os.path.isabs(folder) else 'cwd'}/{folder}"
        has_one = any(os.path.exists(f"{seen}/sitecustomize{end}") for end in (".py", "/__init__.py"))
        if _is_ours(folder):
            is_hidden = not has_one and os.path.isdir(f"{process}/cwd")  # else it has just ended
            return f"it cannot see {folder}. Install rankdbg in a folder that it sees." if is_hidden else None
        if has_one:
            return (
                f"the sitecustomize in {folder or '.'} comes before ours on PYTHONPATH. "
                "Put that folder last, or install rankdbg in that Python."
            )
    return None


def _is_ours(folder: str) -> bool:
    return os.path.normpath(folder).endswith(paths.SITE_SUFFIX)
