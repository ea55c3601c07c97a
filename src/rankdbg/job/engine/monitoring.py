"""Events from `sys.monitoring`, for Python 3.12 and later. Code without a breakpoint runs at full speed."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from rankdbg.common.system import signal_errors
from rankdbg.job.engine.tracer import Tracer
from rankdbg.job.runtime.frames import all_frames

_monitoring: Any = vars(sys)["monitoring"]
_events = _monitoring.events
_UNASSIGNED_TOOL_IDS = (4, 3)  # DEBUGGER_ID stays free for an editor's own debugger


class MonitoringBackend:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._watched: dict[int, CodeType] = {}
        self._tool = next(tool for tool in _UNASSIGNED_TOOL_IDS if _monitoring.get_tool(tool) is None)
        _monitoring.use_tool_id(self._tool, "rankdbg")
        self._callbacks: dict[int, Any] = {
            _events.PY_START: self._on_start,
            _events.PY_RESUME: self._on_start,
            _events.LINE: self._on_line,
            _events.JUMP: self._on_jump,
            _events.PY_RETURN: self._on_return,
            _events.PY_YIELD: self._on_yield,
            _events.PY_UNWIND: self._on_unwind,
            _events.RAISE: self._on_raise,
        }
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(self._tool, event, callback)

    def refresh(self) -> None:
        tracer = self._tracer
        watched, self._watched = self._watched, {}
        for code in watched.values():
            _monitoring.set_local_events(self._tool, code, 0)
        everywhere = _events.PY_START | _events.PY_RESUME if tracer.is_needed else 0
        if tracer.steps:
            everywhere |= _events.PY_UNWIND
        if tracer.catching.is_on:
            everywhere |= _events.RAISE
        _monitoring.set_events(self._tool, everywhere)
        _monitoring.restart_events()
        for frame in all_frames():
            self._watch(frame)

    def entry_points(self) -> list[CodeType]:
        return [callback.__code__ for callback in self._callbacks.values()]

    def adopt_new_threads(self) -> None:
        """Monitoring covers every thread by itself."""

    def adopt_this_thread(self) -> None:
        """Monitoring covers every thread by itself."""

    def _watch(self, frame: FrameType) -> None:
        tracer, code = self._tracer, frame.f_code
        wanted = _events.LINE if tracer.table.sites(frame) else 0
        if tracer.roaming_step_sees(code.co_filename):
            wanted |= _events.LINE | _events.JUMP
        origins = [step.origin for step in list(tracer.steps.values())]
        if any(origin is not None and origin.f_code is code for origin in origins):
            wanted |= _events.LINE | _events.PY_RETURN | _events.PY_YIELD
        if wanted:
            self._watched[id(code)] = code
            _monitoring.set_local_events(self._tool, code, wanted)

    def _on_start(self, code: CodeType, offset: int) -> Any:
        try:
            self._watch(sys._getframe(1))
        except RecursionError:
            return None  # the job is about to meet its own
        except Exception as error:
            signal_errors.pass_on(error)
            return None  # the interpreter is shutting down
        return _monitoring.DISABLE

    def _on_line(self, code: CodeType, line: int) -> Any:
        frame = sys._getframe(1)
        if not self._tracer.steps and line not in self._tracer.table.sites(frame):
            return _monitoring.DISABLE
        self._tracer.on_line(frame)
        return None

    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        """A loop on one line has no line events, and could not be paused without this."""
        if target > source or _line_at(code, source) != _line_at(code, target):
            return _monitoring.DISABLE
        self._tracer.on_loop(sys._getframe(1))
        return None

    def _on_return(self, code: CodeType, offset: int, value: object) -> None:
        self._tracer.on_leave(sys._getframe(1), True, value)

    def _on_yield(self, code: CodeType, offset: int, value: object) -> None:
        self._tracer.on_yield(sys._getframe(1), value)

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        self._tracer.on_leave(sys._getframe(1), False, None)

    def _on_raise(self, code: CodeType, offset: int, error: BaseException) -> None:
        self._tracer.on_raise(sys._getframe(1), error)


def _line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)
