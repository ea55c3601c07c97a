"""Holds an exception that leaves a function which --retry names, and makes the call again."""

from __future__ import annotations

import contextlib
import os
import sys
from functools import partial
from threading import get_ident
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rankdbg.common.protocol.edits import RetryPoint
from rankdbg.common.system.faults import guard
from rankdbg.job.agent import random_states
from rankdbg.job.agent.hooks import Hooks
from rankdbg.job.agent.state import AgentState
from rankdbg.job.code import live, loading, variants
from rankdbg.job.code.instrumenter import instrumenter, set_hook
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.engine import frame_locals
from rankdbg.job.engine.functions import is_short_for
from rankdbg.job.engine.steps import Step
from rankdbg.job.runtime import revisions, stacks, threads
from rankdbg.job.runtime.frames import (
    HAS_ARGS,
    HAS_KWARGS,
    IS_A_FUNCTION,
    IS_RESUMABLE,
    is_hidden,
    is_user,
    real_path,
)
from rankdbg.job.runtime.notes import notes

if TYPE_CHECKING:
    from rankdbg.job.agent.debugger import Debugger

_FEATURE = "Holding a call for `retry`"
_CAN_BE_LEFT = ("breakpoint", "function breakpoint", "step", "pause", "entry")


class _Restart(BaseException):
    """Unwinds a call that was stopped halfway."""


class _Call:
    """What a call began with."""

    def __init__(self, frame: FrameType, counts: dict[str, int]) -> None:
        code, given = frame.f_code, frame_locals.read(frame)
        self.code, self.counts, self.progress = code, counts, oplog.progress.copy()
        self.random_states = random_states.save()
        self.function: FunctionType | None = None  # set once it is to be called again
        self.stops_at_its_start = False
        names = iter(code.co_varnames)
        self.args = [given[next(names)] for _ in range(code.co_argcount)]
        self.kwargs = {name: given[name] for _, name in zip(range(code.co_kwonlyargcount), names)}
        self.args += given[next(names)] if code.co_flags & HAS_ARGS else ()
        self.kwargs.update(given[next(names)] if code.co_flags & HAS_KWARGS else {})
        self.free = {name: given[name] for name in code.co_freevars if name in given}
        self.globals = frame.f_globals

    def is_of(self, function: FunctionType) -> bool:
        is_a_successor = revisions.lineage_of(function.__code__) == revisions.lineage_of(self.code)
        return is_a_successor and function.__globals__ is self.globals

    def take_new_defaults(self, function: FunctionType) -> None:
        """An argument that is the old default is taken to have been left out."""
        names, defaults = self.code.co_varnames[: self.code.co_argcount], live.defaults_of(function)

        def renewed(name: str, value: object) -> object:
            return defaults.get(name, value) if revisions.was_a_default(self.code, name, value) else value

        self.args[: len(names)] = map(renewed, names, self.args[: len(names)])
        self.kwargs = {name: renewed(name, value) for name, value in self.kwargs.items()}

    def shared_variables(self, function: FunctionType) -> int:
        """Tells closures of one code apart."""
        count = 0
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):
                count += name in self.free and cell.cell_contents is self.free[name]
        return count


class Retries:
    def __init__(self, state: AgentState, debugger: Callable[[], Debugger], hooks: Hooks) -> None:
        self._state, self._debugger, self._hooks = state, debugger, hooks
        self._names = list(state.settings["retry"]) if state.settings else []
        self._found: set[str] = set()
        self._calls: dict[int, list[_Call | None]] = {}  # by thread, the innermost last
        self._again: dict[int, _Call] = {}
        set_hook(variants.AROUND_A_CALL, lambda: self)
        set_hook(variants.CALL_AGAIN, self._call_again)
        loading.follow(self._on_load)
        if not hasattr(sys.modules["__main__"], "__file__"):
            loading.follow_the_main_script()
        hooks.exiting.subscribe(_FEATURE, self._name_those_never_found)

    def __enter__(self) -> None:
        call = None
        with guard(_FEATURE):
            call = _Call(sys._getframe(1), self._counts())
        self._calls.setdefault(get_ident(), []).append(call)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        ident = get_ident()
        try:
            is_a_failure = isinstance(error, Exception) and not isinstance(error, StopIteration)
            if error is not None and is_a_failure and self._state.has_client and ident not in threads.exempt:
                with guard(_FEATURE):
                    self._hold(error)
        finally:
            call = self._calls[ident].pop()
        if call is None or call.function is None or error is None:
            return False
        self._again[ident] = call
        return True

    def point(self, thread: int) -> RetryPoint | None:
        if (call := self._call_of(thread)) is None:
            return None
        effects = {name: count - call.counts.get(name, 0) for name, count in self._counts().items()}
        return {
            "function": call.code.co_name,
            "progress_before": call.progress,
            "progress": oplog.progress.copy(),
            "effects": effects,
        }

    def arm(self, thread: int, stops: bool) -> None:
        """The call is made again as soon as the thread is let go."""
        call, suspension = self._call_of(thread), self._debugger().suspended[thread]
        assert call is not None
        functions = filter(call.is_of, live.functions_in([real_path(call.code.co_filename)]))
        function = max(functions, key=call.shared_variables, default=None)
        if function is None:
            raise LookupError(f"the function {call.code.co_name} no longer exists")
        call.take_new_defaults(function)
        call.function, call.stops_at_its_start = function, stops
        if suspension.hit.error is None:
            suspension.then = _restart

    def _call_of(self, thread: int) -> _Call | None:
        suspension, calls = self._debugger().suspended.get(thread), self._calls.get(threads.ident_of(thread))
        if suspension is None or not calls or suspension.ident != threads.ident_of(thread):
            return None
        return calls[-1] if suspension.is_after_an_error or suspension.hit.reason in _CAN_BE_LEFT else None

    def _hold(self, error: BaseException) -> None:
        notes.say_once(
            "The call is held. Mend it, and type `reload` and `retry`. `continue` lets the exception go on."
        )
        self._debugger().stop_after(error, fatal=False)

    def _call_again(self) -> Any:
        frame, call = sys._getframe(1), self._again.pop(get_ident())
        assert call.function is not None
        with guard(_FEATURE):
            for name in (
                frame_locals.read(frame).keys() - frame.f_code.co_freevars - set(frame.f_code.co_cellvars)
            ):
                frame_locals.store(frame, name, None)  # they may hold the memory that the call has lacked
            random_states.restore(call.random_states)
            if call.stops_at_its_start:
                is_there = partial(_is_in, call.function)
                step = Step(reason="entry", libraries=True, only_when=is_there)
                self._debugger().tracer.set_step(get_ident(), step)
        stacks.superseded.add(id(frame))
        try:
            return call.function(*call.args, **call.kwargs)
        finally:
            stacks.superseded.discard(id(frame))

    def _counts(self) -> dict[str, int]:
        return {name: count for counter in self._hooks.counters for name, count in counter().items()}

    def _on_load(self, module: CodeType) -> None:
        if is_hidden(module.co_filename):
            return
        folders = os.path.splitext(module.co_filename)[0].split(os.sep)
        matches = [
            (name, code)
            for path, code in _functions_in(module, folders)
            for name in self._names
            if is_short_for(name, path) and ("." in name or is_user(code.co_filename))
        ]
        plain = [code for _, code in matches if not code.co_flags & IS_RESUMABLE]
        instrumenter.retried.update(map(revisions.lineage_of, plain))
        codes = instrumenter.apply_inside(module) if plain else []
        held = {revisions.lineage_of(each) for each in codes if instrumenter.met_in(each).is_retried}
        for name, code in matches:
            self._found.add(name)
            if revisions.lineage_of(code) not in held:
                notes.say_once(
                    f"--retry cannot hold {name}: it is a generator, or its source is not to be had."
                )

    def _name_those_never_found(self) -> None:
        for name in self._names if self._state.rank == 0 and not self._state.is_worker else ():
            if name not in self._found:
                fix = "" if "." in name else " For one in a library, name its class or module too."
                notes.say_once(f"--retry has found no function {name}.{fix}")


def _restart() -> None:
    raise _Restart


def _is_in(function: FunctionType, frame: FrameType) -> bool:
    return frame.f_code is function.__code__


def _functions_in(code: CodeType, path: list[str]) -> Iterator[tuple[list[str], CodeType]]:
    for each in code.co_consts:
        if type(each) is CodeType:
            if each.co_flags & IS_A_FUNCTION:
                yield [*path, each.co_name], each
            yield from _functions_in(each, [*path, each.co_name])
