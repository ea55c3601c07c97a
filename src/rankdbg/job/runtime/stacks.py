"""A thread's frames as the user is shown them."""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

from rankdbg.common.protocol.messages import Frame
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.frames import is_hidden, is_user, place_of, real_path, traceback_of, walk
from rankdbg.job.runtime.threads import caller_of

MAX_FRAMES = 1000

superseded: set[int] = set()  # the ids of calls that have failed, and are being made again


class Entry(NamedTuple):
    frame: FrameType
    line: int

    @property
    def is_library(self) -> bool:
        return not is_user(self.frame.f_code.co_filename)

    def is_in(self, file: str, function: str) -> bool:
        code = self.frame.f_code
        return code.co_name == function and real_path(code.co_filename) == file

    def describe(self) -> Frame:
        place = place_of(self.frame, self.line)
        file, line, function = place["file"], place["line"], place["function"]
        frame: Frame = {"file": file, "line": line, "function": function, "library": self.is_library}
        revision = revisions.outdated(self.frame.f_code)
        return frame if revision is None else {**frame, "revision": revision}


def of_frame(top: FrameType | None) -> list[Entry]:
    return _tidy([Entry(frame, frame.f_lineno) for frame in walk(top)])


def of_error(error: BaseException) -> list[Entry]:
    """The frames that it has passed through, and then their callers. Empty if it was never raised."""
    passed = [Entry(link.tb_frame, link.tb_lineno) for link in traceback_of(error)]
    callers = walk(caller_of(passed[0].frame) if passed else None)
    return _tidy([*reversed(passed), *(Entry(frame, frame.f_lineno) for frame in callers)])


def only_the_users(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.is_library] or entries


def _tidy(entries: list[Entry]) -> list[Entry]:
    shown = []
    for entry in entries:
        filename = entry.frame.f_code.co_filename
        if entry.frame.f_code.co_name == "_bootstrap" and filename.endswith("multiprocessing/process.py"):
            break  # beyond lies what a forked child inherited from its parent
        is_plumbing = is_hidden(filename) or filename.endswith(("<frozen runpy>", "/runpy.py"))
        if not is_plumbing and id(entry.frame) not in superseded:
            shown.append(entry)
    return shown[:MAX_FRAMES]
