"""Runs the probe wherever the job would run, and checks the editor's entries."""

from __future__ import annotations

import base64
import json
import os
import re
import shlex
import socket
import subprocess
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rankdbg.doctor import checks, probe
from rankdbg.doctor.checks import Check, Facts
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.ide import lint, vscode
from rankdbg.ide.launchjson import LaunchFile
from rankdbg.rehearsal import launches, scripts
from rankdbg.rehearsal.launches import Launch
from rankdbg.rehearsal.rehearse import NotFlatError, rehearse, require_runnable
from rankdbg.relay import injection

_FIND_PYTHON = 'exec "$(command -v python || command -v python3 || echo python)" "$@"'
_RANKS_FLAG = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]gpus|num[-_]processes)[= ](\d+)")
_PORT_FLAG = re.compile(r"--(?:master|main[-_]process)[-_]port[= ](\S+)")
_STAND_IN = "rankdbg_probe"


@dataclass
class _Place:
    """How to start the job's Python."""

    prefix: list[str]
    env: dict[str, str] = field(
        default_factory=lambda: injection.environment_with_agent(os.environ, os.devnull)
    )
    ranks: int | None = None
    port: str | None = None


def examine(prefix: list[str]) -> list[Check]:
    place = _place_for(prefix)
    reports, output = _probe(place)
    counts = Counter(facts["host"] for facts in reports)
    hosts = {facts["host"]: facts for facts in reports if "python" in facts}
    found = [
        check for host in sorted(hosts) for check in checks.of_host(hosts[host], place.ranks or counts[host])
    ]
    if not hosts:
        cause = f"`{shlex.join([*prefix, 'python'])}` did not run: {output}"
        found.append(Check("start", "fail", cause, "Make that command work first.", socket.gethostname()))
    return found + [check._replace(host=socket.gethostname()) for check in _entries()]


def _place_for(prefix: list[str]) -> _Place:
    """A job's own command is read, as by `config --plain`, and never run."""
    if not prefix:
        return _Place([])
    require_runnable(prefix)
    is_launcher = os.path.basename(prefix[0]) in launches.LAUNCHER_MODULES or "-m" in prefix[1:2]
    if not (
        is_launcher or scripts.named_in(prefix) in prefix[:2] or any(each.endswith(".py") for each in prefix)
    ):
        return _Place(prefix)
    try:
        last = rehearse(
            [*prefix, "python", "-m", _STAND_IN] if prefix[-1].endswith(".sh") and _wraps(prefix) else prefix
        ).launches[-1]
    except NotFlatError as error:
        raise UsageError(
            str(error), "Give `doctor` only what comes before python, such as `srun -N2`."
        ) from None
    return _Place(prefix) if last.module == _STAND_IN else _place_of(last)


def _wraps(prefix: list[str]) -> bool:
    return re.search(r'(?m)^\s*(exec )?"\$@"', scripts.read(prefix[-1])) is not None


def _place_of(launch: Launch) -> _Place:
    place = _Place([launch.python] if launch.python else [])
    for name, value in launch.env.items():
        if value is None:
            place.env.pop(name, None)
        elif name != "PYTHONPATH" or not _extends_pythonpath(value):
            place.env[name] = value
    words = " ".join(launch.args)
    ranks, port = _RANKS_FLAG.search(words), _PORT_FLAG.search(words)
    place.ranks, place.port = int(ranks[1]) if ranks else None, port[1] if port else None
    return place


def _extends_pythonpath(value: str) -> bool:
    """Where the variable was unset, extending it leaves an empty entry."""
    return {*os.environ.get("PYTHONPATH", "").split(os.pathsep)} <= {*value.split(os.pathsep)}


def _probe(place: _Place) -> tuple[list[Facts], str]:
    packed = base64.b64encode(zlib.compress(Path(probe.__file__).read_bytes())).decode()
    code = f"import base64, zlib; exec(zlib.decompress(base64.b64decode('{packed}')))"
    prefix, words = place.prefix, ["-c", code, json.dumps({"port": place.port})]
    if not (prefix and launches.is_python(prefix[-1])):
        words = ["sh", "-c", _FIND_PYTHON, "sh", *words]
    if prefix and os.path.basename(prefix[0]) in ("ssh", "pdsh"):
        words = [shlex.join(words)]  # they hand their words to a shell
    try:
        done = subprocess.run(
            [*prefix, *words], env=place.env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        return [], str(error.strerror)
    reports = [
        json.loads(line.partition(probe.MARK)[2]) for line in done.stdout.splitlines() if probe.MARK in line
    ]
    return reports, " / ".join(done.stderr.strip().splitlines()[-3:]) or f"status {done.returncode}"


def _entries() -> Iterator[Check]:
    if not vscode.LAUNCH_FILE.exists():
        return
    try:
        file = LaunchFile(vscode.LAUNCH_FILE)
    except RankdbgError as error:
        yield Check("launch.json", "fail", error.cause, "Correct that line.")
        return
    flaws = [
        (index, flaw) for index, entry in enumerate(file.entries) for flaw in lint.flaws_in(entry, Path.cwd())
    ]
    for index, flaw in flaws:
        entry = f'"{file.entries[index].get("name")}" (line {file.line_of(index)})'
        yield Check("launch.json", "fail" if flaw.is_fatal else "warn", f"{entry} {flaw.cause}.", flaw.fix)
    if not flaws:
        yield Check("launch.json", "ok", f"No flaw found in {vscode.LAUNCH_FILE}.")
