"""Tells the user's code from libraries and from our own."""

from __future__ import annotations

import contextlib
import os
import sys
from functools import lru_cache
from types import CodeType, FrameType, TracebackType
from typing import Callable, Iterator

from rankdbg.common.domain import libraries
from rankdbg.common.protocol.messages import RAY_ORIGINALS_VARIABLE, Frame, Place
from rankdbg.common.system import paths
from rankdbg.job.runtime.live_frames import AnyFrame, FrameCopy, copy_stack, threads_with_frames, top_of
from rankdbg.job.runtime.threads import caller_of

# A code object's flags. An idle agent does without `inspect`, which has them too.
IS_A_FUNCTION, HAS_ARGS, HAS_KWARGS, IS_NESTED, IS_A_GENERATOR = 0x1, 0x4, 0x8, 0x10, 0x20
IS_RESUMABLE = IS_A_GENERATOR | 0x80 | 0x200  # or a coroutine, or an asynchronous generator

_OWN_ROOT = paths.PACKAGE + os.sep
_LIBRARY_ROOTS = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (os.path.dirname(os.__file__), os.path.dirname(sys.executable or os.__file__))
)

_MODULE_PY = "/torch/nn/modules/module.py"
_MODULE_PLUMBING = ("_wrapped_call_impl", "_call_impl", "inner", "__getattr__")

# Relative file names in code objects date from before any chdir.
_start_folder = os.sep
with contextlib.suppress(OSError):
    _start_folder = os.getcwd()

# The path of each of a notebook's cells, by the kernel's name for it and by every path that it has had.
cell_paths: dict[str, str] = {}

# A file that Ray has copied goes by the name of the user's own.
_original_of: Callable[[str], str] = str
if RAY_ORIGINALS_VARIABLE in os.environ:
    from rankdbg.common.domain.ray_packages import Originals

    _original_of = Originals(os.environ).of


@lru_cache(maxsize=None)
def real_path(filename: str) -> str:
    if filename in cell_paths:
        return cell_paths[filename]
    if filename.startswith("<"):
        return filename
    return _original_of(os.path.realpath(os.path.join(_start_folder, filename)))


def is_hidden(filename: str) -> bool:
    """Our own code and the import machinery: never shown, never stopped in."""
    return filename.startswith((_OWN_ROOT, "<frozen importlib"))


def may_stop_in(filename: str) -> bool:
    """The user's code or a library's, if it has a file to show."""
    return not (filename.startswith("<") or is_hidden(filename))


@lru_cache(maxsize=None)
def is_user(filename: str) -> bool:
    if not may_stop_in(filename):
        return False
    path = real_path(filename)
    return not (path.startswith(_LIBRARY_ROOTS) or libraries.is_library(path))


def is_plumbing(code: CodeType) -> bool:
    """A library's function that only passes a call on: a decorator's, or one of `nn.Module`'s own."""
    if code.co_filename.endswith(_MODULE_PY) and code.co_name in _MODULE_PLUMBING:
        return True
    is_a_wrapper = code.co_flags & IS_NESTED or code.co_name == "__call__"
    takes_anything = code.co_flags & HAS_ARGS and code.co_flags & HAS_KWARGS
    return bool(is_a_wrapper and takes_anything) and not is_user(code.co_filename)


def is_on_the_way_to_forward(frame: FrameType) -> bool:
    """In `nn.Module`'s plumbing, or in a library's hook that it has called."""
    for each in walk(frame):
        code = each.f_code
        if code.co_name == "forward" or is_user(code.co_filename):
            return False
        if code.co_filename.endswith(_MODULE_PY) and code.co_name in _MODULE_PLUMBING:
            return True
    return False


def walk(frame: AnyFrame | None) -> Iterator[AnyFrame]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = caller_of(frame)


def all_frames() -> list[FrameType]:
    """Only in order to change them. `live_frames` says what holding them can do to a running thread."""
    return [frame for ident in threads_with_frames() for frame in walk(top_of(ident))]


def copies_of_all_frames() -> list[FrameCopy]:
    return [frame for ident in threads_with_frames() for frame in walk(copy_stack(ident))]


def traceback_of(error: BaseException | None) -> Iterator[TracebackType]:
    """From where the exception is now to where it was raised."""
    link = None if error is None else error.__traceback__
    while link is not None:
        yield link
        link = link.tb_next


def innermost_user_frame(frame: AnyFrame | None) -> AnyFrame | None:
    """The user's innermost frame or, if all code is library code, the innermost that is not ours."""
    outer = frame
    while outer is not None:
        if is_user(outer.f_code.co_filename):
            return outer
        outer = outer.f_back or caller_of(outer)
    return next((each for each in walk(frame) if not is_hidden(each.f_code.co_filename)), None)


def place_in(code: CodeType, line: int | None = None) -> Place:
    """With no line, where it is defined."""
    line = line or code.co_firstlineno
    return {"file": real_path(code.co_filename), "line": line, "function": code.co_name}


def frame_in(code: CodeType, line: int | None) -> Frame:
    place, library = place_in(code, line), not is_user(code.co_filename)
    return {"file": place["file"], "line": place["line"], "function": place["function"], "library": library}


def place_of(frame: AnyFrame, line: int | None = None) -> Place:
    return place_in(frame.f_code, line or frame.f_lineno)


def call_path(frame: FrameType) -> tuple[Place | None, tuple[object, ...]]:
    """`user_place`, and what tells this way of getting there from others.

    That is the user's line, the line that called it, and the functions of the libraries below.
    """
    path: list[object] = []
    outer: FrameType | None = frame
    while outer is not None:  # each collective pays for this loop
        code = outer.f_code
        if is_user(code.co_filename):
            place, caller = place_of(outer), outer.f_back
            return place, (code.co_filename, place["line"], caller and caller.f_lineno, *path)
        path.append(code.co_name)
        outer = outer.f_back or caller_of(outer)
    return user_place(frame), tuple(path)


def user_place(frame: AnyFrame | None) -> Place | None:
    found = innermost_user_frame(frame)
    return None if found is None else place_of(found)
