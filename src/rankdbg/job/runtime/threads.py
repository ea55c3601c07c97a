"""Our own threads, and the names and numbers of the job's."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from _thread import start_new_thread
from sys import gettrace, settrace  # by name, since pydevd replaces them with ones that complain
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from rankdbg.common.protocol.messages import AGENT_THREAD, MAIN_THREAD
from rankdbg.job.runtime.live_frames import AnyFrame, FrameCopy, copy_stack, top_of

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_ASYNCHRONOUS = signal.valid_signals() - _FAULTS

# On a device, backward runs on a thread of autograd's while its caller waits. That thread is the caller's
# delegate: its frames continue the caller's stack, and its stops and steps are the caller's.
delegates: set[int] = set()
delegating: list[int] = []  # the threads that wait for them

# Threads that must not stop: ours, and the job's while they are inside our code.
exempt: set[int] = set()

_rank_ident: int | None = None  # None for the main thread


def start_hidden(target: Callable[[], None]) -> None:
    """Start a thread that `threading` does not list, that is never traced, and that takes no signal."""

    def run() -> None:
        ident = threading.get_ident()
        exempt.add(ident)
        set_trace_here(None)
        try:
            target()
        finally:
            exempt.discard(ident)

    # It inherits the mask. Were it to set its own, a signal could come first.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ASYNCHRONOUS)
        start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def name_as_ours() -> None:
    """So that the calling thread's work is not taken for the job's."""
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "wb") as name:
        name.write(AGENT_THREAD.encode())


def set_trace_here(trace: Any) -> None:
    """The old one goes only afterwards, in this frame. It would otherwise seem to be lost."""
    old = gettrace()
    if old is not trace:
        settrace(trace)


def aside(work: Callable[[], T]) -> Future[T]:
    """Run what may block on a hidden thread, which the caller can leave behind."""
    from concurrent.futures import Future

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    start_hidden(run)
    return future


def main_ident() -> int:
    return threading.main_thread().ident or 0


def rank_ident() -> int:
    """The thread that stands for the process: the main one, unless a framework runs its loop elsewhere."""
    return _rank_ident or main_ident()


def set_rank_ident(ident: int | None) -> None:
    global _rank_ident
    _rank_ident = ident


def owner_of(ident: int) -> int:
    """The thread that a delegate works for. With several in backward at once, nothing says which."""
    owners = delegating[:] if ident in delegates else []
    return owners[0] if len(owners) == 1 else ident


def copy_of_top_frame(ident: int) -> FrameCopy | None:
    top = copy_stack(ident)
    return next(filter(None, (copy_stack(each, top) for each in _delegates_of(ident))), top)


def top_frame(ident: int) -> FrameType | None:
    """Only for the sake of its variables. `live_frames` says what holding it can do to a running thread."""
    return next(filter(None, map(top_of, [*_delegates_of(ident), ident])), None)


def _delegates_of(ident: int) -> list[int]:
    return [each for each in list(delegates) if each != ident and owner_of(each) == ident]


def caller_of(frame: AnyFrame) -> AnyFrame | None:
    if frame.f_back is not None or not (delegating and delegates) or isinstance(frame, FrameCopy):
        return frame.f_back
    for ident in list(delegates):
        outermost = top_of(ident)
        while outermost is not None and outermost.f_back is not None:
            outermost = outermost.f_back
        if outermost is frame and owner_of(ident) != ident:
            return top_of(owner_of(ident))
    return None


def number_of(ident: int) -> int:
    return MAIN_THREAD if ident == rank_ident() else ident


def ident_of(number: int) -> int:
    return rank_ident() if number == MAIN_THREAD else number


def native_id_of(ident: int) -> int | None:
    """After a fork, `threading` still has the parent's for the main thread."""
    if ident == main_ident():
        return os.getpid()
    return getattr(getattr(threading, "_active", {}).get(ident), "native_id", None)


def name_of(ident: int) -> str:
    """Empty for the rank's thread. Unlike `current_thread`, it leaves no record of a native thread."""
    if ident == rank_ident():
        return ""
    if (known := getattr(threading, "_active", {}).get(ident)) is not None:
        return str(known.name)
    is_this_one = ident == threading.get_ident()  # only a thread itself can tell its native id
    return f"native thread {threading.get_native_id()}" if is_this_one else "a native thread"
