"""Gets the agent into the job's Pythons, and says why when that has failed."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import Mapping

from rankdbg.wire.messages import AGENT_VARIABLE, CARRIED_PREFIXES, JOB_VARIABLE, RELAY_VARIABLE

SITE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "agent", "site")
SHIM_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shims")
PYTHON_VARIABLE = "RANKDBG_PYTHON"

# Open MPI does not carry PYTHONPATH over ssh, and its two ways to ask for that abort the job if the user
# has the other. So each rank starts through this, which can hold no `$`, and is split at spaces.
_OPEN_MPI_FORK_AGENT = "/bin/bash -c .\t<(printenv\tOMPI_RANKDBG_START) rankdbg"
_START_OF_AN_OPEN_MPI_RANK = (
    'site=${OMPI_RANKDBG_AGENT%/*}; [[ :$PYTHONPATH: = *:"$site":* ]] || '
    "export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}; "
    'type -P "$1" >/dev/null || set -- "./$1" "${@:2}"; exec "$@"'
)
_PYTHON = re.compile(r"python[\d.]*t?")
_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOqsuvx]*[EIS]\w*")


def environment_with_agent(base: Mapping[str, str], relay_socket: str, shared: str = "") -> dict[str, str]:
    ours = {
        AGENT_VARIABLE: os.path.join(SITE_FOLDER, "sitecustomize.py"),
        JOB_VARIABLE: f"{os.uname().nodename}:{shared}",
    }
    environment = {
        **base,
        **{prefix + name: value for prefix in CARRIED_PREFIXES for name, value in ours.items()},
        RELAY_VARIABLE: relay_socket,
        "PYTHONPATH": with_site_folder(base.get("PYTHONPATH")),
    }
    if shared and os.path.exists("/bin/bash"):
        environment["OMPI_RANKDBG_START"] = _START_OF_AN_OPEN_MPI_RANK
        environment.setdefault("OMPI_MCA_orte_fork_agent", _OPEN_MPI_FORK_AGENT)
    if shared and shutil.which("sbatch", path=base.get("PATH")):
        environment["PATH"] = os.pathsep.join([SHIM_FOLDER, base.get("PATH", os.defpath)])
        environment[PYTHON_VARIABLE] = sys.executable
    return environment


def with_site_folder(pythonpath: str | None) -> str:
    return os.pathsep.join(filter(None, [SITE_FOLDER, pythonpath]))


def why_no_agent(arguments: list[str], environment: Mapping[str, str]) -> str | None:
    """For a process that has not joined: the cause and the fix, if it is a Python that should have."""
    if len(arguments) < 2 or not _PYTHON.fullmatch(os.path.basename(arguments[0])) or "-c" in arguments[1:4]:
        return None
    python = arguments[0]
    if RELAY_VARIABLE not in environment:
        return (
            f"{python} runs without the debugger: it was started with a cleared environment (env -i, sudo). "
            f"Pass {RELAY_VARIABLE}, {AGENT_VARIABLE} and PYTHONPATH on to it."
        )
    if _IGNORES_PYTHONPATH.fullmatch(arguments[1]):
        return f"{python} runs without the debugger, because of its {arguments[1]} flag. Leave the flag out."
    if SITE_FOLDER not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return (
            f"{python} runs without the debugger: the script overwrites PYTHONPATH, and that Python has no "
            "rankdbg installed. Install rankdbg there, or extend the variable: PYTHONPATH=...:$PYTHONPATH."
        )
    return None
