"""What a thread that sleeps is polling for, as the loop around its sleep shows."""

from __future__ import annotations

import ast
import os
import time
from itertools import islice
from typing import TYPE_CHECKING

from rankdbg.job.engine import frame_locals
from rankdbg.job.runtime import source_paths
from rankdbg.job.runtime.frames import walk
from rankdbg.job.runtime.live_frames import FrameCopy
from rankdbg.job.runtime.source_paths import Names, name_of

if TYPE_CHECKING:
    from rankdbg.common.protocol.blockers import Blocker

_TESTS = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "access"}
_CLAIMS = {"open", "mkdir", "makedirs", "touch"}  # they fail while the file is there
_LOCKS = {"flock", "lockf"}
_LISTINGS = {"listdir", "glob", "iterdir"}
_ASIDES = set(
    """
    sleep time monotonic perf_counter random uniform print debug info warn warning format join joinpath Path
    str int len all any sum min max list range fileno close get_rank get_world_size
    """.split()  # noqa: SIM905
)
_CALLERS = 3  # the sleep may be in a function of its own


def of_sleeper(top: FrameCopy) -> Blocker:
    for frame in islice(walk(top), _CALLERS):
        around = source_paths.statements_around(frame.f_code, frame.f_lineno or 0)
        if loop := next((each for each in around if isinstance(each, (ast.While, ast.For))), None):
            return _of_loop(loop, frame)
    return {"kind": "sleep"}


def for_a_lock_file(path: str) -> Blocker | None:
    try:
        return {"kind": "lock-file", "path": path, "age": max(round(time.time() - os.stat(path).st_mtime), 0)}
    except OSError:
        return None


def _of_loop(loop: ast.While | ast.For, frame: FrameCopy) -> Blocker:
    nodes = list(ast.walk(loop))
    can_break = any(isinstance(each, (ast.Break, ast.Return, ast.Raise)) for each in nodes)
    if not can_break and isinstance(loop, ast.For):
        return {"kind": "sleep"}
    if not can_break and isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant):
        return {"kind": "nothing"}
    # A loop that does anything else may be the job's work, which only looks for a file on the side.
    others = {name_of(each) for each in nodes if isinstance(each, ast.Call)}
    others -= _TESTS | _CLAIMS | _LOCKS | _LISTINGS | _ASIDES
    if any(not name.endswith(("Error", "Exception", "Timeout")) for name in others):
        return {"kind": "poll"}
    if (running := frame.original()) is None:
        return {"kind": "unknown"}
    names = {**running.f_globals, **frame_locals.read(running)}
    # A loop goes on while its own test holds, and until one in its body does.
    parts = [(loop.test, False)] if isinstance(loop, ast.While) else []
    found = (
        _of_call(call, seen, is_negated, "FileExistsError" in _caught_in(nodes) or "O_EXCL" in ast.dump(call))
        for part, is_inverse in (*parts, *((each, True) for each in loop.body))
        for call, seen, is_negated in source_paths.calls_in(part, names, is_inverse)
    )
    return next(filter(None, found), None) or {"kind": "poll"}


def _caught_in(nodes: list[ast.AST]) -> str:
    return " ".join(
        ast.dump(each.type) for each in nodes if isinstance(each, ast.ExceptHandler) and each.type
    )


def _of_call(call: ast.Call, names: Names, awaits_it: bool, is_exclusive: bool) -> Blocker | None:
    name = name_of(call)
    owner = source_paths.path_in(call.func.value, names) if isinstance(call.func, ast.Attribute) else None
    path = owner or (source_paths.path_in(call.args[0], names, name in _LOCKS) if call.args else None)
    if path is None:
        return None
    if name in _LOCKS:
        return {"kind": "lock", "path": path}
    if name in _LISTINGS:
        return {"kind": "files", "path": path}
    if name in _TESTS and awaits_it:
        return None if os.path.exists(path) else {"kind": "file", "path": path}
    return for_a_lock_file(path) if name in _TESTS or (name in _CLAIMS and is_exclusive) else None
