"""The files that this process has loaded."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from rankdbg.job.runtime.frames import is_user, real_path

without_a_module: set[str] = set()  # the files of code that came in a pickle or from a notebook
reloaded_at: dict[str, float] = {}


def namespaces() -> list[dict[str, Any]]:
    """Of the plain modules. A lazy one may load as soon as it is looked at."""
    return [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]


def loaded_files() -> dict[str, str]:
    """Each module's file, with that of its cached bytecode."""
    files = {each.get("__file__"): each.get("__cached__") or "" for each in namespaces()}
    for file in [*sys.argv[:1], *without_a_module.copy()]:  # `__main__` loses its file when it ends
        files.setdefault(file, "")
    return {file: cache for file, cache in files.items() if isinstance(file, str)}


def users_files() -> set[str]:
    candidates = (each for each in loaded_files() if each.endswith(".py") and "site-packages" not in each)
    return set(map(real_path, filter(is_user, candidates)))


def saved_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0
