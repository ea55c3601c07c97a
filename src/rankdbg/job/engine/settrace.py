"""Events from `sys.settrace`, for Python 3.8 to 3.11. While nothing is armed, no trace function is set."""

from __future__ import annotations

import dis
import sys
import threading
import time
from functools import partial
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Callable

from rankdbg.common.system import signal_errors
from rankdbg.job.engine import frame_locals
from rankdbg.job.engine.cpython import AllThreads, OnDrop, calling
from rankdbg.job.engine.tracer import ALLOWS_ONE_OVERFLOW, Tracer
from rankdbg.job.runtime.frames import all_frames, is_user, real_path
from rankdbg.job.runtime.imports import call_after_import
from rankdbg.job.runtime.live_frames import thread_idents, top_of

# Before 3.11, each event refreshes the snapshot of the frame's variables, and writes it back.
_EVENTS_TAKE_SNAPSHOTS = sys.version_info < (3, 11)
_TRIES_TO_TRACE = 100
_LARGE_LIBRARIES = frozenset(
    {"torch", "torchvision", "triton", "numpy", "scipy", "sympy", "pandas", "sklearn", "matplotlib"}
    | {"transformers", "diffusers", "datasets", "accelerate", "peft", "deepspeed", "lightning", "wandb"}
)


class SettraceBackend:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._dull_files: set[str] = set()
        self._function_names: set[str] = set()
        self._tracing = False
        self._refreshes = 0
        self._threads: set[int] = set()
        self.on_module: Callable[[CodeType], None] = lambda code: None
        self._on_call = self._make_on_call()
        self._raised_at: tuple[int, int] | None = None
        self._all_threads = AllThreads(self._on_call, self._on_event, self._trace_again)

    def refresh(self) -> None:
        self._refreshes += 1
        self._dull_files.clear()
        self._function_names.update(self._tracer.table.function_names)
        needed = self._tracer.is_needed
        if not needed and not self._tracing:
            return
        self._tracing = needed
        threading.settrace(_ForNewThreads(self._on_call, self._adopt_a_new_thread) if needed else None)
        self._threads = thread_idents()
        self._all_threads.set_tracing(needed)
        for frame in all_frames():
            if needed:
                self._follow(frame)
            elif frame.f_trace == self._on_event:
                frame.f_trace = None
        if _EVENTS_TAKE_SNAPSHOTS and not needed:
            self._empty_snapshots()
        if not needed and self._tracer.is_needed:  # since another thread has changed the orders meanwhile
            self.refresh()

    def entry_points(self) -> list[CodeType]:
        return [self._on_call.__code__, self._on_event.__code__]

    def adopt_new_threads(self) -> None:
        """Those that `threading` has not started. Its own adopt themselves as they start."""
        if self._tracing and sys.version_info >= (3, 10) and not vars(threading)["_limbo"]:
            present = thread_idents()
            self._threads &= present
            if present - self._threads:
                self.refresh()

    def _adopt_a_new_thread(self) -> None:
        self._threads.add(get_ident())
        self._all_threads.set_here()

    def adopt_this_thread(self) -> None:
        if self._tracing and sys.gettrace() is None:
            self._all_threads.set_here()

    def _follow(self, frame: FrameType) -> None:
        if self._wants(frame) and type(frame.f_trace) is not _EmptiesSnapshot:
            frame.f_trace = self._on_event

    def _trace_again(self) -> None:
        if self._tracing and sys.gettrace() is None and get_ident() not in self._tracer.exempt:
            self._all_threads.set_here()
            if (frame := sys._getframe().f_back) is not None:
                self._follow(frame)

    def _empty_snapshots(self) -> None:
        frames = all_frames()
        in_an_event = [each.f_back for each in frames if each.f_code in self.entry_points()]
        in_an_event.append(top_of(get_ident()))
        for frame in frames:
            if frame.f_trace is None and frame not in in_an_event and is_user(frame.f_code.co_filename):
                frame_locals.empty_snapshot(frame)

    def _make_on_call(self) -> Any:
        dull_files, function_names = self._dull_files, self._function_names

        def on_call(frame: FrameType, event: str, arg: object) -> Any:
            # Runs for every call of the job: a closure, with nothing to look up but two sets.
            if frame.f_code.co_filename in dull_files and not (
                function_names and frame.f_code.co_name in function_names
            ):
                return None
            try:
                code = frame.f_code
                if code.co_name == "<module>":
                    if self._skip_import(frame):
                        return None
                    self.on_module(code)
                return self._on_event if self._wants(frame) else None
            except RecursionError:
                if ALLOWS_ONE_OVERFLOW:
                    raise
                return None  # the job is about to meet its own
            except Exception as error:
                signal_errors.pass_on(error)
                return None  # the interpreter is shutting down

        return on_call

    def _skip_import(self, frame: FrameType) -> bool:
        """Stop tracing this thread until a large library, which calls no user code, has been imported."""
        spec = frame.f_globals.get("__spec__")
        if type(spec) is not ModuleSpec or spec.name.partition(".")[0] not in _LARGE_LIBRARIES:
            return False
        tracer = self._tracer
        if not all(map(is_user, tracer.table.files)) or tracer.roaming_step_sees(frame.f_code.co_filename):
            return False
        # The callback keeps the trace function, which would otherwise seem lost.
        if not call_after_import(spec, partial(self._after_an_import, sys.gettrace())):
            return False
        sys.settrace(None)
        return True

    def _after_an_import(self, _trace: object) -> None:
        self.adopt_this_thread()

    def _wants(self, frame: FrameType) -> bool:
        tracer, refreshes = self._tracer, self._refreshes
        filename = frame.f_code.co_filename
        if tracer.table.sites(frame) or tracer.roaming_step_sees(filename):
            return True
        if tracer.catching.sees(filename):
            return True
        if real_path(filename) not in tracer.table.files:
            self._dull_files.add(filename)
            if refreshes != self._refreshes:  # another thread changed the orders meanwhile
                self._dull_files.discard(filename)
        return any(step.origin is frame for step in list(tracer.steps.values()))

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        raised_at, self._raised_at = self._raised_at, None
        if event == "line":
            self._tracer.on_line(frame)
        elif event == "exception":
            self._raised_at = (id(frame), frame.f_lasti)
            self._tracer.on_raise(frame, arg[1].with_traceback(arg[2]))
        elif _is_at_a_yield(frame) and raised_at != (id(frame), frame.f_lasti):
            self._tracer.on_yield(frame, arg)
        else:
            self._tracer.on_leave(frame, _operation(frame) == "RETURN_VALUE", arg)
        if _EVENTS_TAKE_SNAPSHOTS and not self._tracing:
            frame.f_trace = _EmptiesSnapshot(calling(partial(_leave_alone, frame)))
        return self._on_event


class _ForNewThreads:
    """A new thread asks whether `threading`'s hook is true, and if so passes it to `sys.settrace`.

    That call raises, and so kills the thread, if another thread is inside it, as one can be while an audit
    hook runs. So this sets the trace function itself when it is asked, and answers no.
    """

    def __init__(self, on_call: Any, set_here: Callable[[], None]) -> None:
        self._on_call = on_call
        self._set_here = set_here

    def __call__(self, frame: FrameType, event: str, arg: object) -> Any:
        return self._on_call(frame, event, arg)

    def __bool__(self) -> bool:
        for _ in range(_TRIES_TO_TRACE):
            try:
                self._set_here()
                break
            except (RuntimeError, SystemError):
                time.sleep(0.001)
        return False


class _EmptiesSnapshot(OnDrop):
    """The `f_trace` of a frame's last event. Python drops it once it has written the snapshot back."""


def _leave_alone(frame: FrameType) -> None:
    frame.f_trace = None
    frame_locals.empty_snapshot(frame)


def _is_at_a_yield(frame: FrameType) -> bool:
    return _operation(frame) == "YIELD_VALUE" or _operation(frame, ahead=1) == "YIELD_FROM"


def _operation(frame: FrameType, ahead: int = 0) -> str:
    code, offset = frame.f_code.co_code, frame.f_lasti + 2 * ahead
    return dis.opname[code[offset]] if 0 <= offset < len(code) else ""
