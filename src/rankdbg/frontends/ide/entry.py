"""Reads a launch entry, as an editor sends it: ours, or one that was written for debugpy."""

from __future__ import annotations

import io
import os
import shlex
import sys
from pathlib import Path
from typing import TypedDict

from dotenv import dotenv_values

from rankdbg.common.domain.launchers import is_python
from rankdbg.errors import Failure, UsageError
from rankdbg.frontends.ide.launchjson import Entry
from rankdbg.frontends.ide.vscode import DOLLAR


class Order(TypedDict):
    """What `rankdbg run` is to do for the editor."""

    command: list[str]
    options: list[str]
    env: dict[str, str | None]
    cwd: str
    python: str
    is_debugged: bool


class OrderResult(TypedDict, total=False):
    folder: str  # the job's, once its hub listens
    error: Failure


class SharesTheConsole(TypedDict):
    """From now on the adapter hears the job's notices itself, and shows them beside `run`'s output."""

    shares_the_console: bool


def read(entry: Entry) -> Order:
    workspace = str(entry.get("workspaceFolder") or os.getcwd())
    cwd = os.path.join(workspace, os.path.expanduser(str(entry.get("cwd") or "")))
    if not os.path.isdir(cwd):
        raise UsageError(f'"cwd" is {cwd}, and there is no such folder.')
    python = (
        _words(entry, "python", split=False) or _words(entry, "pythonPath", split=False) or [sys.executable]
    )
    variables = entry.get("env") or {}
    if not isinstance(variables, dict):
        raise UsageError('"env" must be an object.', 'For example: {"CUDA_VISIBLE_DEVICES": "0,1"}')
    env = {name: None if value is None else _text(value) for name, value in variables.items()}
    return {
        "command": [*_start(entry, python, cwd), *_words(entry, "args")],
        "options": _words(entry, "options"),
        "env": {**_env_file(os.path.join(workspace, str(entry.get("envFile") or ""))), **env},
        "cwd": cwd,
        "python": python[0],
        "is_debugged": not entry.get("noDebug"),
    }


def runs_elsewhere(entry: Entry) -> bool:
    """Then its files need not be in its "cwd"."""
    return any(flag in str(entry.get("options")) for flag in ("--ssh", "--container", "--cwd"))


def _start(entry: Entry, python: list[str], cwd: str) -> list[str]:
    given = [key for key in ("command", "module", "program", "code") if entry.get(key)]
    if len(given) != 1:
        cause = f"The entry has both {' and '.join(given)}." if given else "The entry names nothing to run."
        raise UsageError(cause, 'Give one of "command", "module" and "program".')
    if given == ["command"]:
        return _words(entry, "command")
    interpreter, target = [*python, *_words(entry, "pythonArgs")], _text(entry[given[0]])
    if given == ["program"]:
        if not (runs_elsewhere(entry) or os.path.exists(os.path.join(cwd, target))):
            raise UsageError(
                f'"program" is {target}, and there is no such file.', "`rankdbg doctor` may say why."
            )
        return ["bash", target] if target.endswith(".sh") and is_python(python[0]) else [*interpreter, target]
    return [*interpreter, "-m" if given == ["module"] else "-c", target]


def _words(entry: Entry, key: str, split: bool = True) -> list[str]:
    value = entry.get(key) or []
    if isinstance(value, str):
        try:
            return shlex.split(_text(value)) if split else [value]
        except ValueError as error:
            raise UsageError(f'Cannot split "{key}": {error}.', "Write it as a list.") from None
    if not isinstance(value, list) or any(isinstance(word, list | dict) for word in value):
        raise UsageError(f'"{key}" must be a list of strings.')
    return [_text(word) for word in value]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).replace(DOLLAR, "$")


def _env_file(path: str) -> dict[str, str | None]:
    """The extension names `.env` whether or not there is one."""
    if not os.path.isfile(path):
        return {}
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = data.decode("utf-16", "replace") if is_wide else data.decode("utf-8-sig", "surrogateescape")
    return {
        name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value is not None
    }
