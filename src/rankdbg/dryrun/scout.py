"""Follows a command to each place where it would start Python, and starts a probe there instead.

Each step is a process of its own. A carrier such as `srun` is run for real, with the next scout behind it.
Anything else runs only in the sandbox, which shows what comes next: another carrier, or the job's Python.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from rankdbg.common.domain import containers, launchers
from rankdbg.common.protocol.messages import job_in
from rankdbg.common.system import paths
from rankdbg.common.system.processes import first_environment
from rankdbg.common.system.signals import undo_pythons_ignoring
from rankdbg.dryrun import batch, carriers, prefixes, shipping
from rankdbg.dryrun.discover import DryRun, NoSandboxError, NotFlatError, ScheduledError, discover
from rankdbg.dryrun.launches import Launch
from rankdbg.dryrun.messages import ANY_MODULE, ANY_PYTHON
from rankdbg.dryrun.options import value_of
from rankdbg.dryrun.prefixes import Prefix
from rankdbg.errors import RankdbgError, UsageError

MARK = "rankdbg-scout "
_MAX_STEPS = 16
_MAX_TEXT = 400  # srun mixes the lines of different nodes if they are long
_BY_HAND = (
    "Name the script's environment yourself, and leave the script out: "
    "`rankdbg doctor --module NAME --conda ENV -- srun -N2 /path/to/python`, or the parts that you need."
)
_ALLOW_A_SANDBOX = (
    "To allow a sandbox, start the container with `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)
_IN_A_CONTAINER = f"Put the job's Python in place of the script. {_ALLOW_A_SANDBOX}"


@dataclass(frozen=True)
class Request:
    command: list[str]  # what is left of the user's
    probe: list[str]  # Python's arguments. Those of the launch are added
    entry_point: list[str] = field(default_factory=list)  # a container's, which precedes the command
    batch_script: str | None = None  # its text, and then the command's first word is only its name
    is_in_a_batch_job: bool = False
    is_in_a_container: bool = False
    steps: int = 0


class _Step(NamedTuple):
    words: list[str]
    stdin: str = ""


def command_for(request: Request, has_bash: bool) -> list[str]:
    """It starts a scout on any host with a Python."""
    return shipping.under_any_python(pack(request), has_bash, python_named_in(request.command))


def pack(request: Request) -> str:
    return shipping.pack(["rankdbg.dryrun.scout", "rankdbg.dryrun.main"], asdict(request))


def python_named_in(command: list[str]) -> list[str]:
    """By the full path of a Python or a launcher. It may be the only one on its host."""
    first = command[0] if command and os.path.isabs(command[0]) else ""
    if os.path.basename(first) in launchers.MODULES:
        return [os.path.join(os.path.dirname(first), "python")]
    return [first] * prefixes.is_interpreter(first)


def _say(name: str, status: str, message: str, fix: str = "") -> None:
    check = [name, status, message[:_MAX_TEXT], fix, socket.gethostname()]
    os.write(1, f"\n{MARK}{json.dumps(check)}\n".encode())


def _next_step(request: Request, scratch: str) -> _Step:
    if request.steps > _MAX_STEPS:
        raise UsageError("The command keeps starting itself again.", _BY_HAND)
    if request.entry_point:
        return _behind_the_entry_point(request, scratch)
    command = request.command
    if request.batch_script is not None:
        return _behind_a_script(
            request, [_as_slurm_saves(request.batch_script, scratch), *command[1:]], scratch
        )
    if command in ([], [ANY_PYTHON]):
        return _probe(request, Launch("", os.getcwd()))
    if prefix := prefixes.first_in(command):
        return _through(prefix, request)
    if prefixes.is_interpreter(command[0]):
        try:
            return _probe(request, discover(command).launches[0], command[0])
        except NotFlatError:  # it names no program
            return _probe(request, Launch("", os.getcwd()), command[0])
    if os.path.isfile(command[0]) and not shutil.which(command[0]):  # srun and `uv run` look here too
        command = [*["python"] * command[0].endswith(".py"), os.path.abspath(command[0]), *command[1:]]
    return _behind_a_script(request, command, scratch)


def _as_slurm_saves(text: str, scratch: str) -> str:
    """As a copy, so that `dirname $0` misleads the script just as it will in the job."""
    path = os.path.join(scratch, "slurm_script")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
        file.write(os.fsencode(text))
    return path


def _behind_the_entry_point(request: Request, scratch: str) -> _Step:
    whole = replace(request, command=[*request.entry_point, *request.command], entry_point=[])
    try:
        return _next_step(whole, scratch)
    except NoSandboxError as error:
        message = f"The entry point {request.entry_point[0]} was left out, since no sandbox can be made here"
        _say("script", "warn", f"{message} ({error.why}).", _ALLOW_A_SANDBOX)
    command = request.command if request.command and shutil.which(request.command[0]) else []
    return _next_step(replace(request, command=command, entry_point=[]), scratch)


def _behind_a_script(request: Request, command: list[str], scratch: str) -> _Step:
    name = shlex.join(request.command[:2])
    try:
        dry_run = _dry_run(command, request.is_in_a_batch_job)
    except ScheduledError as error:
        program = os.path.basename(error.start.words[0])
        _take_on({**dict.fromkeys(os.environ), **error.start.environment}, error.start.cwd)
        if (prefix := prefixes.first_in(error.start.words)) is None:
            raise UsageError(f"The job starts through {program}, which is not followed.", _BY_HAND) from None
        _tell_of(name, f"goes on through {program}", error.complaints)
        return _through(prefix, request, error.batch_script)
    launch = [*dry_run.launches, *filter(_is_distributed, dry_run.launches)][-1]
    if launch.target.partition(".")[0] == "rankdbg" and launch.args[:1] == ["run"] and "--" in launch.args:
        _take_on(launch.env, launch.cwd)
        _tell_of(name, "goes on through rankdbg run", dry_run.complaints)
        rest = launch.args[launch.args.index("--") + 1 :]
        return _next_step(replace(request, command=rest, batch_script=None, steps=request.steps + 1), scratch)
    if not dry_run.is_direct:
        _tell_of(
            name, f"starts {'Python' if launch.module == ANY_MODULE else launch.target}", dry_run.complaints
        )
    for warning in dry_run.warnings:
        _say("script", "warn", warning, "If it works outside the sandbox, ignore this.")
    if dry_run.installs:
        message = "The script installs things first, and the checks do not see those."
        _say("script", "warn", message, "Run those lines once yourself, and check again.")
    return _probe(request, launch)


def _dry_run(command: list[str], is_in_a_batch_job: bool) -> DryRun:
    try:
        return discover(command, is_in_a_batch_job)
    except (ScheduledError, NoSandboxError):
        raise
    except NotFlatError as error:
        # It may be a wrapper, which sets things up for its arguments.
        python = ["-m", ANY_MODULE] if launchers.is_python(command[-1]) else [ANY_PYTHON]
        try:
            return discover([*command, *python], is_in_a_batch_job)
        except ScheduledError:
            raise
        except NotFlatError:
            raise error from None


def _is_distributed(launch: Launch) -> bool:
    return launchers.find(launch.module or launch.program) is not None


def _tell_of(name: str, outcome: str, complaints: list[str]) -> None:
    _say("script", "ok", f"In the sandbox, `{name}` {outcome}.")
    for line in complaints:
        fix = "Correct that line, unless it only needs the network or an earlier step's result."
        _say("script", "warn", f"Before that, it prints: {line}", fix)


def _through(prefix: Prefix, request: Request, batch_script: str | None = None) -> _Step:
    """`batch_script` is what a script gave to sbatch, perhaps from a file that only the sandbox had."""
    for name in carriers.DROPPED_VARIABLES:
        os.environ.pop(name, None)
    sudo: list[str] = []
    inner = prefixes.first_in(prefix.rest) if prefix.name == "sudo" else None
    if inner is not None and inner.name in containers.ENGINES:  # often all that sudo allows
        sudo, prefix = prefix.carrying([]), inner
    following = replace(
        request,
        command=prefix.rest,
        batch_script=None,
        is_in_a_container=request.is_in_a_container or prefix.enters_a_container,
        steps=request.steps + 1,
    )
    if prefix.name == "sbatch":
        return _submit(prefix, following, batch_script or batch.script_of(prefix))
    if prefix.makes_a_container:
        following = _as_the_image_starts(prefix, following, sudo)
    elif prefix.name in containers.APPTAINERS and prefix.verb == "run":
        following = replace(following, entry_point=["/.singularity.d/runscript"])
    has_bash = os.path.exists("/bin/bash") and not prefix.enters_a_container
    return _Step([*sudo, *prefix.carrying(command_for(following, has_bash))])


def _submit(sbatch: Prefix, request: Request, script: str | None) -> _Step:
    """The relay follows the job as it does any other: it passes on the log, and cancels the job at Ctrl-C."""
    if script is None:
        raise UsageError("sbatch is given no script.", "Name its file, or use `doctor -- srun -N2`.")
    if request.is_in_a_batch_job:
        raise UsageError("The batch job only submits another one.", "Give `doctor` that one.")
    _, folder = job_in(os.environ)
    shims = [each for each in os.get_exec_path(first_environment()) if paths.SHIM_SUFFIX in each]
    shim = shutil.which("sbatch", path=os.pathsep.join(shims))
    if not (os.path.isdir(folder) and shim):
        raise UsageError(
            "rankdbg cannot follow a job that is submitted from there.",
            "sbatch must be on PATH as rankdbg starts: use --ssh for a login node, and --module for Slurm.",
        )
    if os.sep in sbatch.program[0]:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sbatch.program[0])])
    sbatch = replace(sbatch, program=[shim])
    request = replace(
        request, command=request.command or ["the batch script"], batch_script=script, is_in_a_batch_job=True
    )
    command = command_for(request, os.path.exists("/bin/bash") and not sbatch.enters_a_container)
    return _Step(*batch.submission(sbatch, script, command, os.path.join(folder, "doctor.log")))


def _as_the_image_starts(engine: Prefix, request: Request, sudo: list[str]) -> Request:
    (image,) = engine.operands
    if (given := value_of(engine.options, "--entrypoint")) is not None:
        is_a_list = engine.name == "podman" and given.startswith("[")
        return replace(request, entry_point=json.loads(given) if is_a_list else [given] * bool(given))
    question = [*sudo, *engine.program, "image", "inspect", "--format={{json .Config}}", image]
    answer = subprocess.run(question, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if answer.returncode != 0:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"Cannot inspect {image}: {cause}", f"`{engine.name} pull {image}` must come first.")
    config = json.loads(answer.stdout) or {}
    command = request.command or config.get("Cmd") or []
    return replace(request, entry_point=config.get("Entrypoint") or [], command=command)


def _probe(request: Request, launch: Launch, named: str = "") -> _Step:
    """`named` is the Python that the command itself asks for."""
    _take_on(launch.env, launch.cwd)
    names = [name for name, module in launchers.MODULES.items() if module == launch.module]
    if names and not (named or launch.python or any(map(shutil.which, names))):
        fix = "Activate the environment that has it first."
        _say("start", "fail", f"{names[0]} is not on the PATH with which the job would start it.", fix)
    python = named or launch.python or shutil.which("python") or "python3"
    return _Step([python, *launch.python_args, *request.probe, *launch.args])


def _take_on(variables: dict[str, str | None], folder: str) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif name:
            os.environ[name] = value
    while not os.path.isdir(folder):  # the script has made it, in the sandbox
        folder = os.path.dirname(folder)
    os.chdir(folder)
    os.environ["PWD"] = folder


def _become(step: _Step) -> None:
    with tempfile.TemporaryFile() as stdin:
        stdin.write(os.fsencode(step.stdin))
        stdin.seek(0)
        os.dup2(stdin.fileno(), 0)
    undo_pythons_ignoring()
    try:
        os.execvp(step.words[0], step.words)
    except OSError as error:
        raise UsageError(
            f"Cannot run {step.words[0]}: {error.strerror}.", "Install it, or activate what has it."
        ) from None


def main(fields: dict[str, object], scratch: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    request = Request(**fields)  # type: ignore[arg-type]
    try:
        try:
            step = _next_step(request, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _become(step)
    except NoSandboxError as error:
        _say("start", "fail", error.cause, _IN_A_CONTAINER if request.is_in_a_container else _BY_HAND)
    except NotFlatError as error:
        _say("start", "fail", error.cause, f"If that happens only in the sandbox, do without it. {_BY_HAND}")
    except RankdbgError as error:
        _say("start", "fail", error.cause, error.fix)
