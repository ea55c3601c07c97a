"""Has gdb run some Python in another process."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile

from rankdbg.errors import RankdbgError

_SCRIPT = os.path.join(os.path.dirname(__file__), "in_gdb.py")
_SETTINGS = (
    "set auto-load off",
    "set auto-solib-add off",  # torch's symbols alone take a minute
    "set debuginfod enabled off",
    "set confirm off",
    "handle all nostop noprint pass",
    "handle SIGINT nostop noprint pass",
)
_SECONDS = 30
_TRIES = 20
_HOW_TO_GET_GDB = (
    "Install one, as with `apt install gdb` or, with no root, `conda install -c conda-forge gdb`."
)
_HOW_TO_GET_RIGHTS = (
    "Root can allow it with `sysctl kernel.yama.ptrace_scope=0`. A container needs `--cap-add SYS_PTRACE`."
)


def check() -> None:
    """On a process of ours, since a gdb that cannot restore this CPU's registers would crash the job."""
    if shutil.which("gdb") is None:
        raise RankdbgError(f"There is no gdb on {os.uname().nodename}.", _HOW_TO_GET_GDB)
    command = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        "import select; print(flush=True); select.select([0], [], [])",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as trial:
        assert trial.stdout is not None
        trial.stdout.readline()
        run_in(trial.pid, "pass")


def run_in(pid: int, source: str) -> None:
    """`source` must end quickly, and hold no quotation mark or backslash. Raises RankdbgError."""
    for _ in range(_TRIES):
        output = _gdb(pid, source)
        if "RANKDBG entered" in output:
            return
        if "ptrace: " in output:
            cause = output.partition("ptrace: ")[2].splitlines()[0].rstrip(".")
            raise RankdbgError(f"gdb may not attach to process {pid}: {cause}.", _HOW_TO_GET_RIGHTS)
        if "RANKDBG busy" not in output:
            lines = [
                each
                for each in output.splitlines()
                if re.match(r"[\w.]*[eE]rror: ", each) or "not supported" in each
            ]
            cause = (lines or output.splitlines() or ["it says nothing"])[0].rstrip(".")
            raise RankdbgError(
                f"gdb cannot run code in process {pid}: {cause}.", f"A newer gdb may. {_HOW_TO_GET_GDB}"
            )
    raise RankdbgError(
        f"In {_TRIES} tries, process {pid} was never at a point where it can be entered safely.", "Try again."
    )


def _gdb(pid: int, source: str) -> str:
    enter = f"python import runpy; runpy.run_path({_SCRIPT!r})['enter'](gdb, {source!r})"
    settings = [word for each in _SETTINGS for word in ("-iex", each)]
    # The job's Python may not be gdb's.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            ["gdb", "-nx", "-batch", *settings, "-p", str(pid), "-ex", enter],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # were it killed in the middle of a call, the job would crash
        )
        try:
            process.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            raise RankdbgError(
                f"Process {pid} does not let go of the GIL.",
                f"gdb (process {process.pid}) leaves by itself once it does. Do not kill gdb before that.",
            ) from None
        output.seek(0)
        return output.read()
