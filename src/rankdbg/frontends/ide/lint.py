"""Finds the launch entries that cannot work."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rankdbg.common.domain import launchers
from rankdbg.frontends.ide.entry import runs_elsewhere
from rankdbg.frontends.ide.launchjson import Entry
from rankdbg.frontends.ide.vscode import SHIM


class Flaw(NamedTuple):
    is_fatal: bool
    cause: str
    fix: str


def flaws_in(entry: Entry, workspace: Path) -> Iterator[Flaw]:
    if entry.get("type") not in ("debugpy", "python"):
        return
    if entry["type"] == "python":
        yield Flaw(False, 'has the deprecated "type": "python"', 'Write "type": "debugpy".')
    for key in ("python", "pythonPath"):
        if module := launchers.MODULES.get(os.path.basename(str(entry.get(key)))):
            fix = f'Remove "{key}", write "module": "{module}", and move the script into "args".'
            yield Flaw(True, f"has {os.path.basename(str(entry[key]))} as its interpreter", fix)
    if module := launchers.MODULES.get(str(entry.get("module"))):
        fix = f'Write "module": "{module}".'
        yield Flaw(True, f"has the command {entry['module']} as its module", fix)
    if entry.get("module") and entry.get("program"):
        yield Flaw(True, 'has both "module" and "program"', 'Move the program into "args".')
    args = _strings_in(entry.get("args"))
    for word in args:
        if word.startswith("--") and " " in word.partition("=")[0]:
            yield Flaw(
                False, f'passes "{word}" as one argument', "Make the option and its value two strings."
            )
    yield from _missing_paths(entry, args, workspace)


def _missing_paths(entry: Entry, args: list[str], workspace: Path) -> Iterator[Flaw]:
    def resolved(text: object, base: Path) -> Path | None:
        text = text.replace("${workspaceFolder}", str(workspace)) if isinstance(text, str) else ""
        return base / os.path.expanduser(text) if text and "${" not in text and "\0" not in text else None

    cwd = resolved(entry.get("cwd") or ".", workspace)
    paths = [cwd, resolved(entry.get("debugAdapterPath"), workspace)]
    if os.sep in str(entry.get("python")):
        paths.append(resolved(entry["python"], workspace))
    if cwd is not None and os.path.isdir(cwd) and not runs_elsewhere(entry):
        command = _strings_in(entry.get("command"))
        args_name_the_script = not entry.get("program") or launchers.find(str(entry["program"]))
        words = [*command, *(args if args_name_the_script else [])]
        script = next((word for word in words if word.endswith((".py", ".sh")) and "=" not in word), None)
        paths += [resolved(entry.get("program"), cwd), resolved(script, cwd)]
    for path in paths:
        if path is None or os.path.exists(path):
            continue
        if real := in_its_true_case(path):
            yield Flaw(True, f"names {path}, which differs in letter case from the file", f"Write {real}.")
        else:
            fix = "Run `rankdbg config` again." if path.name == SHIM.name else "Correct the path."
            yield Flaw(True, f"names {path}, which does not exist", fix)


def _strings_in(value: object) -> list[str]:
    return [word for word in value if isinstance(word, str)] if isinstance(value, list) else []


def in_its_true_case(path: Path) -> Path | None:
    found = Path(path.anchor)
    for part in Path(os.path.normpath(path)).parts[1:]:
        try:
            names = [part] if (found / part).exists() else os.listdir(found)
        except OSError:
            return None
        name = next((name for name in names if name.casefold() == part.casefold()), None)
        if name is None:
            return None
        found /= name
    return found
