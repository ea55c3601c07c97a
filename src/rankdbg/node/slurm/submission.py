"""Stands in front of `sbatch` and `srun`: it gets the agent past `--export`, and reports the job's id."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from typing import NoReturn

from rankdbg.common.domain import containers
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import AGENT_VARIABLE, JOB_VARIABLE, RELAY_VARIABLE
from rankdbg.common.protocol.relay import SlurmCall
from rankdbg.common.system.paths import SHIM_SUFFIX, SITE_FOLDER
from rankdbg.common.system.titles import set_title
from rankdbg.node.command import injection, pythonpath

_DIRECTIVE = re.compile(rb"^#SBATCH[ \t](?:[^#\n]*[ \t])?--export[= \t]+[\"']?([^\s\"']+)", re.MULTILINE)
_HEADER = re.compile(rb"(?:[ \t]*(?:#.*)?\n)*")
_SUBMITTED = re.compile(rb"(?:Submitted batch job )?(\d+)\b(?:(?: on cluster |;)(\S+))?")
_RELAY_SECONDS = 10
_OUR_VARIABLES = (RELAY_VARIABLE, AGENT_VARIABLE, JOB_VARIABLE, *pythonpath.VARIABLES)


def with_our_variables(export: str) -> str:
    """No secret is among them."""
    items = [] if export.upper() in ("NONE", "NIL") else export.split(",")
    paths = [item.partition("=")[2] for item in items if item.startswith("PYTHONPATH=")]
    exports_all = "ALL" in map(str.upper, items)
    if SITE_FOLDER not in export and (paths or not (exports_all or "PYTHONPATH" in items)):
        items = [item for item in items if not item.startswith("PYTHONPATH=")]
        items.append(f"PYTHONPATH={injection.with_site_folder(paths[-1] if paths else None)}")
    ours = () if exports_all else _OUR_VARIABLES
    return ",".join([*items, *(name for name in ours if name not in items)])


def _take_export(options: list[str]) -> tuple[str | None, list[str]]:
    """The value of `--export`, and the other options."""
    export, others, words = None, [], iter(options)
    for word in words:
        if word.startswith("--export="):
            export = word.partition("=")[2]
        elif word == "--export":
            export = next(words, None)
        else:
            others.append(word)
    return export, others


def _as_under_nil(environment: dict[str, str]) -> dict[str, str]:
    """For `--export=ALL`. A list of names would make sbatch load the login environment, which NIL forbids."""
    kept = {
        name: value
        for name, value in environment.items()
        if name.startswith(("SLURM", "SBATCH_", "_SLURM_SPANK")) or name in _OUR_VARIABLES
    }
    return {**kept, "PYTHONPATH": SITE_FOLDER, "SLURM_EXPORT_ENV": with_our_variables("NIL")}


def _with_the_shims_of_the_nodes(environment: dict[str, str], text: bytes) -> dict[str, str]:
    """A login node often lacks the engine, and a module hides its shim. Not if the script looks for it."""
    wanted = [
        tool
        for tool in containers.TOOLS
        if re.search(rb"\b%b .*\b(run|exec)\b" % tool.encode(), text)
        and not re.search(rb"\b(command -v|which|type|hash) .*\b%b\b" % tool.encode(), text)
        and SHIM_SUFFIX not in (shutil.which(tool, path=environment.get("PATH")) or "")
    ]
    return injection.with_shims(environment, wanted)


def _is_a_script(program: str) -> bool:
    """A site's wrapper of sbatch may need the whole environment."""
    return _script_among([program])[1] is not None


def _script_among(words: list[str]) -> tuple[int, bytes | None]:
    for place, word in enumerate(words):
        if os.path.isfile(word):
            with contextlib.suppress(OSError), open(word, "rb") as file:
                if (text := file.read(1 << 16)).startswith(b"#!"):
                    return place, text
    return len(words), None


def _program_among(words: list[str]) -> int:
    """Where srun's own options surely end. What comes later is the program's, even `--export`."""
    pairs = enumerate(zip(["", *words], words))
    return next(
        (at for at, (before, word) in pairs if word[:1] != "-" and (before[:1] != "-" or shutil.which(word))),
        len(words),
    )


def _tell_the_relay(job: str = "", cluster: str = "") -> None:
    call: SlurmCall = {"type": "slurm", "job": job, "cluster": cluster}
    with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as relay:
        relay.settimeout(_RELAY_SECONDS)
        relay.connect(os.environ[RELAY_VARIABLE])
        relay.sendall(encode(call))
        relay.recv(1)


def _submit(sbatch: str, words: list[str], environment: dict[str, str]) -> int:
    end, script = _script_among(words)
    options = [word for word in words[:end] if word not in ("-Q", "--quiet")]  # they would hide the id
    is_quiet, piped = len(options) < end, None
    if script is None and not os.isatty(0) and all(map(_takes_no_script, ["", *words], words)):
        script = piped = sys.stdin.buffer.read()
    environment = _with_the_shims_of_the_nodes(environment, script or os.fsencode(" ".join(words)))
    header = _HEADER.match(script or b"")
    asked = [os.fsdecode(each) for each in _DIRECTIVE.findall(header[0] if header else b"")]
    export, options = _take_export(options)
    export = export or environment.get("SBATCH_EXPORT") or (asked[-1] if asked else None)
    if export and export.upper() == "NIL" and not _is_a_script(sbatch):
        options, environment = ["--export=ALL", *options], _as_under_nil(environment)
    elif export:
        options = [f"--export={with_our_variables(export)}", *options]
    stdin = None if piped is None else subprocess.PIPE
    command = [sbatch, *options, *words[end:]]
    with subprocess.Popen(
        command, env=environment, stdin=stdin, stdout=subprocess.PIPE, close_fds=False
    ) as process:
        if process.stdin is not None:
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(piped or b"")
        for line in process.stdout or ():
            if submitted := _SUBMITTED.match(line):
                _tell_the_relay(*map(os.fsdecode, submitted.groups(b"")))
            if not is_quiet:
                os.write(1, line)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _takes_no_script(before: str, word: str) -> bool:
    if word.startswith(("--wrap", "--help", "--usage", "--version", "/dev/fd/")) or word in ("-h", "-V"):
        return False
    return word.startswith("-") or before.startswith("-")


def sbatch(real: str, words: list[str], environment: dict[str, str]) -> NoReturn:
    set_title("sbatch", "learns the id of the job that sbatch submits")
    sys.exit(_submit(real, words, environment))


def srun(real: str, words: list[str], environment: dict[str, str]) -> NoReturn:
    _tell_the_relay()
    environment = _with_the_shims_of_the_nodes(environment, os.fsencode(" ".join(words)))
    end = _program_among(words)
    export, options = _take_export(words[:end])
    export = export or environment.get("SRUN_EXPORT_ENV") or environment.get("SLURM_EXPORT_ENV")
    ours = [f"--export={with_our_variables(export)}"] if export else []
    os.execve(real, ["srun", *ours, *options, *words[end:]], environment)
