"""`sys._current_frames` and `sys._current_exceptions`, without the ways in which they can harm the job.

Whoever holds a frame while its call returns keeps its variables alive, and later destroys them on the wrong
thread. One of torch's guards then resets its own thread's dispatcher in the middle of another op. So a
thread that may be running is read through copies, and they are made without letting go of the GIL.
"""

from __future__ import annotations

import operator
import sys
from functools import lru_cache
from gc import disable, enable, isenabled
from importlib import import_module
from itertools import chain, compress, islice, takewhile
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Callable, Iterable, Iterator, TypeVar, cast

from rankdbg.common.system import paths

_caller_of, _code_and_line_of = operator.attrgetter("f_back"), operator.attrgetter("f_code", "f_lineno")


class FrameCopy:
    """Where a call stood at one moment. It holds none of its variables."""

    __slots__ = ("_thread", "f_back", "f_code", "f_lineno", "frame_id")

    def __init__(
        self, thread: int, frame_id: int, code: CodeType, line: int, caller: FrameCopy | None
    ) -> None:
        self._thread, self.frame_id = thread, frame_id
        self.f_code, self.f_lineno, self.f_back = code, line, caller

    def original(self) -> FrameType | None:
        """None if the call has returned."""
        is_it = self.frame_id.__eq__
        found = _read_stack(self._thread, lambda frames: compress(frames, map(is_it, map(id, frames))))
        return next((each for each in found if each.f_code is self.f_code), None)


AnyFrame = TypeVar("AnyFrame", FrameType, FrameCopy)


def copy_stack(ident: int, caller: FrameCopy | None = None) -> FrameCopy | None:
    """The copy of a thread's top frame. `caller` comes beyond its outermost."""
    top = None
    calls = _read_stack(ident, lambda frames: zip(map(id, frames), map(_code_and_line_of, frames)))
    for frame_id, (code, line) in reversed(calls):
        top = FrameCopy(ident, frame_id, code, line, top or caller)
    return top


def top_of(ident: int) -> FrameType | None:
    """A thread's top frame, and for this thread the first that is not ours.

    A function that held its own frame would be a cycle, which keeps the job's frames and tensors alive too.
    """
    if ident != get_ident():
        return next(iter(_read_stack(ident, lambda frames: islice(frames, 1))), None)
    own = sys._getframe().f_back
    while own is not None and own.f_code.co_filename.startswith(f"{paths.PACKAGE}/"):
        own = own.f_back
    return own


def threads_with_frames() -> set[int]:
    return _keys_of(sys._current_frames) if can_see_all_threads() else {get_ident()}


def thread_idents() -> set[int]:
    """From Python 3.10, also the native threads that are idle."""
    return _keys_of(getattr(sys, "_current_exceptions", sys._current_frames))


def exception_handled_by(ident: int) -> Any:
    """From Python 3.10, and as a tuple before 3.12.

    Until 3.12 Python may collect garbage while it borrows an exception, and a destructor lets that be freed.
    """
    return without_collecting(_entry_of(ident, sys._current_exceptions))[0]


def can_see_all_threads() -> bool:
    """`sys._current_frames` corrupts the memory of a subinterpreter that has a GIL of its own."""
    return sys.version_info < (3, 12) or len(_list_interpreters()()) <= 1


@lru_cache(maxsize=None)
def _list_interpreters() -> Callable[[], list[object]]:
    try:
        module = import_module("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
    except ImportError:  # then the job has no way to make one from Python
        return list
    return cast("Callable[[], list[object]]", module.list_all)


def _read_stack(ident: int, read: Callable[[list[FrameType]], Iterator[Any]]) -> list[Any]:
    """`read` gets a list that is yet to be filled, innermost first. What it returns must run no bytecode.

    Python 3.11 makes a frame's object when it is first asked for, and may collect garbage just then. If a
    destructor lets the frame's thread run on, the object is written into whatever has taken its place. So
    every caller is asked for here, whatever `read` wants.
    """
    if can_see_all_threads():
        top = _entry_of(ident, sys._current_frames)
    else:
        top = _results([sys._getframe] if ident == get_ident() else [])
    frames: list[FrameType] = []
    take: Iterator[Any] = filter(
        None, map(frames.append, takewhile(bool, chain(top, map(_caller_of, frames))))
    )
    return without_collecting(chain(take, read(frames), filter(None, _results([frames.clear]))))


def _keys_of(by_thread: Callable[[], dict[int, Any]]) -> set[int]:
    return cast("set[int]", without_collecting(map(set, _results([by_thread])))[0])


def _entry_of(ident: int, by_thread: Callable[[], dict[int, Any]]) -> Iterator[Any]:
    return map(operator.methodcaller("get", ident), _results([by_thread]))


def without_collecting(work: Iterator[Any]) -> list[Any]:
    """All of it runs in C, in one call of `list`. So no other thread sees or switches the collector."""
    to_switch_off = iter([disable])
    off, on = filter(None, _results(to_switch_off)), filter(None, _results([enable]))
    steps = {True: chain(off, work, on), False: work}
    try:
        return list(chain.from_iterable(map(steps.__getitem__, _results([isenabled]))))
    finally:
        if not operator.length_hint(to_switch_off):
            list(on)  # unless `work` has raised, this is used up


def _results(functions: Iterable[Any]) -> Iterator[Any]:
    return map(operator.methodcaller("__call__"), functions)
