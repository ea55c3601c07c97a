"""A thread's frames as the user is shown them."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import Iterable, NamedTuple, TypeVar

from rankdbg.common.protocol.messages import Frame
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.frames import frame_in, is_hidden, is_user, real_path, traceback_of, walk
from rankdbg.job.runtime.threads import caller_of, copy_of_top_frame

T = TypeVar("T")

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
        return _describe(self.frame.f_code, self.line or self.frame.f_lineno)


def describe_thread(ident: int) -> list[Frame]:
    """It may be running."""
    shown = _shown((each, each.f_code, each.frame_id) for each in walk(copy_of_top_frame(ident)))
    return [_describe(each.f_code, each.f_lineno) for each in shown]


def of_frame(top: FrameType | None) -> list[Entry]:
    return _tidy([Entry(frame, frame.f_lineno) for frame in walk(top)])


def of_error(error: BaseException) -> list[Entry]:
    """The frames that it has passed through, and then their callers. Empty if it was never raised."""
    passed = [Entry(link.tb_frame, link.tb_lineno) for link in traceback_of(error)]
    callers = walk(caller_of(passed[0].frame) if passed else None)
    return _tidy([*reversed(passed), *(Entry(frame, frame.f_lineno) for frame in callers)])


def only_the_users(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.is_library] or entries


def _describe(code: CodeType, line: int) -> Frame:
    frame = frame_in(code, line)
    revision = revisions.outdated(code)
    return frame if revision is None else {**frame, "revision": revision}


def _tidy(entries: list[Entry]) -> list[Entry]:
    return _shown((each, each.frame.f_code, id(each.frame)) for each in entries)


def _shown(calls: Iterable[tuple[T, CodeType, int]]) -> list[T]:
    """Each comes with its code, and its frame's id."""
    shown = []
    for call, code, frame_id in calls:
        filename = code.co_filename
        if code.co_name == "_bootstrap" and filename.endswith("multiprocessing/process.py"):
            break  # beyond lies what a forked child inherited from its parent
        is_plumbing = is_hidden(filename) or filename.endswith(("<frozen runpy>", "/runpy.py"))
        if not is_plumbing and frame_id not in superseded:
            shown.append(call)
    return shown[:MAX_FRAMES]
