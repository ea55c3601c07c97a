"""From a command to the launches that it makes."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from typing import Mapping, TypeVar

from rankdbg.common.domain import launchers
from rankdbg.common.protocol.messages import (
    AGENT_VARIABLE,
    RESTORE_VARIABLE,
    SIGNS_OF_A_JOB,
)
from rankdbg.common.system.processes import helper
from rankdbg.dryrun import inert, launches, scripts
from rankdbg.dryrun.launches import Launch, ProcessStart
from rankdbg.dryrun.messages import DryRunRequest, DryRunResult
from rankdbg.errors import RankdbgError, UsageError

_SANDBOX_SECONDS = 90
_MAX_STEPS_LISTED = 12
_MAX_COMPLAINTS = 3
# As shells, Lmod, Environment Modules and conda say it.
_SOMETHING_IS_MISSING = re.compile(
    r"not found$|No such file|module\(s\) are unknown|Unable to locate a modulefile|Conda\w*Error|"
    r"Could not find conda environment|CommandNotFoundError"
)
_INSTALLS = re.compile(r"venv |(pip[\d.]*|conda) (.* )?(install|create|update)( |$)")
_HIDDEN = "RANKDBG_HIDDEN_"

T = TypeVar("T")


class NotFlatError(RankdbgError):
    """No module or program with arguments can stand for the command."""


class ScheduledError(NotFlatError):
    def __init__(self, start: ProcessStart, batch_script: str | None = None, output: str = "") -> None:
        name = os.path.basename(start.words[0])
        super().__init__(f"The job starts through {name}, which a flat entry cannot stand for.")
        self.start = start
        self.batch_script = batch_script
        self.complaints = _complaints_in(output)


class NoSandboxError(NotFlatError):
    def __init__(self, why: str, consequence: str) -> None:
        super().__init__(f"No sandbox can be made here ({why}), {consequence}.")
        self.why = why


@dataclass
class DryRun:
    launches: list[Launch]
    left_out: list[str] = field(default_factory=list)  # what else the script does: "writes x.json"
    warnings: list[str] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)  # of things that were missing before the first launch
    is_direct: bool = False  # the command is the launch itself
    installs: bool = False  # packages or an environment, which the sandbox does not really do


def discover(command: list[str], is_a_batch_job: bool = False) -> DryRun:
    """Raises NotFlatError."""
    require_runnable(command)
    environment, script = dict(os.environ), scripts.named_in(command)
    if _is_a_launch(command[0]):
        dry_run = DryRun(_launches_among([ProcessStart(command, environment, os.getcwd())]), is_direct=True)
    else:
        dry_run = _in_a_sandbox(command, script, environment, is_a_batch_job)
    text = scripts.read(script) if script else ""
    distinct: list[Launch] = []
    for launch in dry_run.launches:
        whole = {name: value or "" for name, value in launch.env.items()}
        launch = replace(launch, env=launches.changes(environment, whole, text))
        if launch not in distinct:
            distinct.append(launch)
    if not distinct:
        raise NotFlatError("The command starts no Python file or module.")
    return replace(dry_run, launches=distinct)


def require_runnable(command: list[str]) -> None:
    first, *rest = command
    is_shell = os.path.basename(first) in ("sh", "bash")
    if is_shell and rest and not rest[0].startswith("-") and not os.path.exists(rest[0]):
        raise UsageError(f"There is no file {rest[0]}.", "Check its path from this folder.")
    if not (_is_a_launch(first) or shutil.which(first) or (os.sep in first and os.path.isfile(first))):
        fix = f"Try `bash {first}`." if os.path.isfile(first) else "Check the spelling, and use no quotes."
        raise UsageError(f"Command not found: {first}.", fix)


def _is_a_launch(word: str) -> bool:
    is_launcher = os.path.basename(word) in launchers.MODULES
    has_its_name = launchers.is_python(word) or launchers.is_scheduler(word)  # as `./sbatch.sh` has
    return is_launcher or (has_its_name and not scripts.is_named_by(word))


def _launches_among(starts: list[ProcessStart]) -> list[Launch]:
    found = []
    for start in starts:
        if launchers.is_scheduler(start.words[0]):
            raise ScheduledError(start)
        parse = launches.parse_python if launchers.is_python(start.words[0]) else launches.parse_launcher
        if (launch := parse(start)) is not None:
            found.append(replace(launches.with_its_module(launch), env=dict(start.environment)))
    return found


def _in_a_sandbox(
    command: list[str], script: str | None, environment: dict[str, str], is_a_batch_job: bool
) -> DryRun:
    folders = [os.getcwd(), os.path.dirname(os.path.realpath(script or "x")), os.path.expanduser("~")]
    folders = [os.path.realpath(folder) for folder in folders if os.path.isdir(folder)]
    # Its neighbours too, since it may source them.
    nearby = {os.path.realpath(script or "."), *glob.glob(os.path.join(glob.escape(folders[1]), "*.sh"))}
    # Under `rankdbg run`, a Python in the sandbox would wait for a relay that it cannot reach.
    hidden = {_HIDDEN + name if name in SIGNS_OF_A_JOB else name: each for name, each in environment.items()}
    with tempfile.TemporaryDirectory(prefix="rankdbg-") as scratch:
        result = _ask_the_sandbox(
            {
                "command": command,
                "environment": hidden,
                "folders": folders,
                "to_clean": sorted(filter(scripts.flaw_of, nearby)),
                "scratch": scratch,
                "is_a_batch_job": is_a_batch_job,
            }
        )
    if isinstance(result, str):
        return _without_a_sandbox(command, script, environment, result)
    if start := result["scheduler"]:
        start = start._replace(environment=_revealed(start.environment))
        raise ScheduledError(start, result["batch_script"], result["first_output"])
    last_lines = " / ".join(result["output"].strip().splitlines()[-2:])
    if result["status"] is None:
        ending = "did not come to its end in the sandbox"
    else:
        ending = f"ended with status {result['status']} in the sandbox" + (last_lines and f" ({last_lines})")
    if result["status"] != 0 and not result["launches"]:
        raise NotFlatError(f"The script {ending}, before any launch.")
    warnings = [] if result["status"] == 0 else [f"The script {ending}, so later launches may be missing."]
    found = [replace(launch, env=_revealed(launch.env)) for launch in result["launches"]]
    installs = any(map(_INSTALLS.match, result["commands"]))
    return DryRun(
        found, _steps_in(result), warnings, _complaints_in(result["first_output"]), installs=installs
    )


def _revealed(environment: Mapping[str, T]) -> dict[str, T]:
    """Under their own names again, unless the script has cleared them."""
    return {name[len(_HIDDEN) * name.startswith(_HIDDEN) :]: value for name, value in environment.items()}


def _complaints_in(output: str) -> list[str]:
    lines = (line.strip() for line in output.splitlines() if _SOMETHING_IS_MISSING.search(line))
    return list(dict.fromkeys(lines))[:_MAX_COMPLAINTS]


def _ask_the_sandbox(request: DryRunRequest) -> DryRunResult | str:
    """Or why there is none."""
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        output = subprocess.run(
            helper("dryrun.main"),
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_SANDBOX_SECONDS,
        )
        answer = json.loads(output.stdout)
    except subprocess.TimeoutExpired:
        return "a file system does not answer"
    except ValueError:
        return output.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if isinstance(answer, str):
        return answer
    result: DryRunResult = answer
    result["launches"] = [Launch(**each) for each in answer["launches"]]
    result["scheduler"] = answer["scheduler"] and ProcessStart(*answer["scheduler"])
    return result


def _steps_in(result: DryRunResult) -> list[str]:
    steps = [f"runs {command}" for command in dict.fromkeys(result["commands"])]
    paths = {path: verb for verb, path in reversed(result["changes"]) if "__pycache__" not in path}
    for path, verb in sorted(paths.items()):
        if verb == "makes a fresh folder" and not os.path.exists(path):
            verb = "makes the folder"
        inside = os.path.relpath(path)
        steps.append(f"{verb} {path if inside.startswith('..') else inside}")
    more = len(steps) - _MAX_STEPS_LISTED
    return [*steps[:_MAX_STEPS_LISTED], f"and {more} more"] if more > 1 else steps


def _without_a_sandbox(
    command: list[str], script: str | None, environment: dict[str, str], why: str
) -> DryRun:
    if command[0] == "env":
        script, text, arguments = "the command", " ".join(map(_quote_keeping_name, command[1:])), []
    elif (inline := scripts.inline_in(command)) is not None and shutil.which("bash"):
        script, text, arguments = "the command", inline, command[4:]
    elif script is not None and script in command[:2] and shutil.which("bash"):
        text, arguments = scripts.read(script), command[command.index(script) + 1 :]
    else:
        raise NoSandboxError(why, "so the command is not tried")
    line = inert.first_unproven_line(text)
    if line is not None:
        name = "the batch script" if os.path.basename(script) == "slurm_script" else script
        raise NoSandboxError(why, f"and line {line} of {name} may change something")
    return DryRun(
        _launches_among(list(map(_with_the_agent, inert.run(text, script, arguments, environment))))
    )


def _with_the_agent(start: ProcessStart) -> ProcessStart:
    """In a job, hooks in the shell put our folder back on PYTHONPATH. An inert run has no hooks."""
    site = os.path.dirname(start.environment.get(AGENT_VARIABLE, ""))
    folders = start.environment.get("PYTHONPATH", "")
    if site in folders or start.environment.get(RESTORE_VARIABLE) == "0":
        return start
    return start._replace(environment={**start.environment, "PYTHONPATH": f"{site}:{folders}".rstrip(":")})


def _quote_keeping_name(word: str) -> str:
    name, equals, value = word.partition("=")
    return name + equals + shlex.quote(value) if equals and name.isidentifier() else shlex.quote(word)
