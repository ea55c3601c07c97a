"""Reads a process's stack from outside, for when native code holds the GIL and its agent cannot answer."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import subprocess
import sys

from rankdbg.wire.framing import Message
from rankdbg.wire.messages import Frame

_PY_SPY_SECONDS = 5


def find_py_spy(*candidates: str) -> str | None:
    beside_python = os.path.join(os.path.dirname(sys.executable), "py-spy")
    return next(filter(None, map(shutil.which, (*candidates, beside_python, "py-spy"))), None)


async def main_stack(py_spy: str | None, pid: int) -> Message:
    """A reply like an agent's: with `result`, or with `error`."""
    if py_spy is None:
        return {"error": "py-spy is not installed"}
    command = [py_spy, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    try:
        output = await asyncio.get_running_loop().run_in_executor(None, _output_of, command)
        threads = json.loads(output)
        main = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
    except (OSError, ValueError, LookupError, subprocess.SubprocessError):
        return {"error": "py-spy could not read it either, perhaps for lack of ptrace rights"}
    return {"result": [_frame(pid, each) for each in main["frames"] if "/rankdbg/" not in each["filename"]]}


def _output_of(command: list[str]) -> bytes:
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PY_SPY_SECONDS
    ).stdout


def _frame(pid: int, seen: Message) -> Frame:
    name = seen["filename"]
    file = name if name.startswith("<") else os.path.realpath(os.path.join(f"/proc/{pid}/cwd", name))
    is_library = file.startswith("<") or "-packages/" in file or "/lib/python3" in file
    return {"file": file, "line": seen["line"], "function": seen["name"], "library": is_library}
