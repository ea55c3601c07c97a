"""Stops the job's threads, holds them, and lets them go as the hub says."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from queue import SimpleQueue
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence, cast

from rankdbg.common.protocol.messages import MAIN_THREAD, BreakpointSpec, Frame, StepOrder
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import guard
from rankdbg.job.agent.loaded_files import LoadedFiles
from rankdbg.job.agent.log_points import LogQueue
from rankdbg.job.agent.state import AgentState
from rankdbg.job.collectives import probes
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.engine import frame_locals
from rankdbg.job.engine.steps import Step
from rankdbg.job.engine.tracer import Catching, Hit, Tracer
from rankdbg.job.runtime import revisions, stacks, threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.errors import describe_error
from rankdbg.job.runtime.frames import is_on_the_way_to_forward, is_plumbing, is_user
from rankdbg.job.runtime.live_frames import can_see_all_threads, threads_with_frames
from rankdbg.job.runtime.notes import notes
from rankdbg.job.values import evaluation, frame_names, viewers

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import FrameFacts

if sys.version_info >= (3, 12):
    from rankdbg.job.engine.monitoring import MonitoringBackend as Backend
else:
    from rankdbg.job.engine.planted import Planter
    from rankdbg.job.engine.settrace import SettraceBackend as Backend

# How long a pause looks for the user's own code before a line of any library will do.
_PAUSE_IN_USER_CODE_SECONDS = 0.3


class Suspension:
    """A stopped thread. It runs what it is handed, so that expressions see its thread-local state."""

    def __init__(self, hit: Hit, entries: list[stacks.Entry]) -> None:
        self.hit = hit
        self.ident = get_ident()
        self.is_after_an_error = False  # that has unwound its frames
        self.entries = entries
        self.then: Callable[[], None] | None = None  # runs as the thread goes on, and may raise
        self._inbox: SimpleQueue[Callable[[], None] | StepOrder | None] = SimpleQueue()

    def submit(self, task: Callable[[], None]) -> None:
        self._inbox.put(task)

    def release(self, order: StepOrder | None) -> None:
        self._inbox.put(order)

    def serve(self) -> StepOrder | None:
        while callable(item := self._inbox.get()):
            item()
        return item


class Debugger:
    """`is_true`, `log` and the stops run on the job's threads, the rest on the agent's."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self.suspended: dict[int, Suspension] = {}
        self.tracer = Tracer(self, threads.exempt, Backend)
        self.entry_points = self.tracer.backend.entry_points()
        self.planter = None
        if sys.version_info < (3, 12) and state.may_plant:
            self.planter = self.tracer.shortcut = Planter(self.tracer)
            cast(Backend, self.tracer.backend).on_module = self.planter.on_load
            self.entry_points.append(Planter.on_spot.__code__)
        self._paused_at = 0.0
        self._finders: dict[str, frame_names.ModuleFinder] = {}
        self._start_log_queue()
        self._files = LoadedFiles(state.started_at)

    def _start_log_queue(self) -> None:
        self._log_queue = LogQueue(self._state.channel)
        self._state.flush_log_points = self._log_queue.flush

    def start_over(self) -> None:
        """For a new hub, which knows only the texts that run now."""
        self._start_log_queue()
        self._files.forget_reports()
        revisions.count_from_the_latest()

    def forget_parent(self) -> None:
        """After a fork: the child has the parent's orders, but none of its other threads."""
        self.suspended.clear()
        self._start_log_queue()
        if self.planter is not None:
            self.planter.forget_parent()
        self.cancel_steps()
        self.tracer.configure([], Catching())

    def follow_settings(self) -> None:
        state = self._state
        self._log_queue.loggers = state.settings["loggers"] if state.settings else 1
        self.tracer.configure(state.breakpoints(), Catching(state.caught(), not state.just_my_code))
        if not state.has_client:
            self.cancel_steps()
            for thread in list(self.suspended):
                self.resume(thread, None)

    def resume(self, thread: int, order: StepOrder | None) -> None:
        suspension = self.suspended.pop(thread, None)
        if suspension is not None:
            suspension.release(order)

    def halt(self, thread: int) -> None:
        """Stop a running thread at its next line."""
        if thread not in self.suspended:
            self._paused_at = time.monotonic()
            libraries = not self._state.just_my_code
            self.tracer.set_step(threads.ident_of(thread), Step(reason="pause", libraries=libraries))

    def stop_at_entry(self, is_first_line: Callable[[FrameType], bool]) -> None:
        self.tracer.set_step(get_ident(), Step(reason="entry", libraries=True, only_when=is_first_line))

    def cancel_steps(self) -> None:
        for ident, step in list(self.tracer.steps.items()):
            if step.reason != "entry" or not self._state.has_client:
                self.tracer.set_step(ident, None)

    def give_up_step(self, ident: int) -> None:
        """For a thread that may never reach another line. The hub would wait for its stop."""
        if ident in self.tracer.steps:
            self.tracer.set_step(ident, None)
            self._state.send({"type": "running", "thread": threads.number_of(ident)})

    def report_files(self, is_last_look: bool = False) -> None:
        files = {spec["file"] for spec in self._state.breakpoints() if "file" in spec}
        if files and not self._state.is_worker and (news := self._files.news(files, is_last_look)):
            self._state.send({"type": "files", "files": news})

    def tick(self) -> None:
        self._log_queue.tick()
        self.report_files()
        self.tracer.backend.adopt_new_threads()
        if self.planter is not None:
            self.planter.tick()
        for ident, step in list(self.tracer.steps.items()):
            if can_see_all_threads() and ident not in threads_with_frames():
                self.give_up_step(ident)
            elif step.reason == "pause" and not step.libraries and self._is_lost_in_a_library():
                step.libraries = True
                self.tracer.backend.refresh()

    def _is_lost_in_a_library(self) -> bool:
        # A rank that is blocked on its peers is better stopped when it is back in the user's code.
        if oplog.unfinished():
            self._paused_at = max(self._paused_at, time.monotonic() - _PAUSE_IN_USER_CODE_SECONDS / 2)
        return time.monotonic() - self._paused_at > _PAUSE_IN_USER_CODE_SECONDS

    def stack(self, thread: int, libraries: bool = False) -> list[stacks.Entry]:
        whole, shown = self._stacks(thread)
        return whole if libraries else shown

    def _stacks(self, thread: int) -> tuple[list[stacks.Entry], list[stacks.Entry]]:
        """All of its frames, and those that are shown by default."""
        suspension = self.suspended.get(thread)
        if suspension is not None:
            return suspension.entries, self._shown_of(suspension.entries, suspension.hit)
        entries = stacks.of_frame(threads.top_frame(threads.ident_of(thread)))
        return entries, self._shown_of(entries, None)

    def _shown_of(self, entries: list[stacks.Entry], hit: Hit | None) -> list[stacks.Entry]:
        # Whoever stops inside a library wants to see it.
        is_in_a_library = hit is not None and hit.error is None and entries[0].is_library
        return entries if is_in_a_library or not self._state.just_my_code else stacks.only_the_users(entries)

    def frame_at(self, thread: int, level: int) -> FrameType:
        return _at_level(*self._stacks(thread), level)

    def describe_stack(self, thread: int, libraries: bool, named: bool) -> list[Frame]:
        whole, shown = self._stacks(thread)
        if not named:
            return [entry.describe() for entry in (whole if libraries else shown)]
        frames = frame_names.describe(whole, shown)
        return [each for each in frames if libraries or each["level"] >= 0 or each.get("role") == "model"]

    def facts(self, thread: int, level: int) -> FrameFacts:
        whole, shown = self._stacks(thread)
        if not whole:
            return {"arguments": [], "locals": [], "globals": [], "lines": [0, 0]}
        return frame_names.facts_of(_at_level(whole, shown, level))

    def jump(self, thread: int, line: int) -> None:
        """On the stopped thread."""
        suspension = self.suspended.get(thread)
        if suspension is None:
            raise ValueError("this rank is not stopped")
        frame = suspension.hit.frame
        frame.f_lineno = line  # type: ignore[misc]
        suspension.entries[0] = stacks.Entry(frame, frame.f_lineno)
        self._announce(thread, Hit(frame, "step"), suspension.entries[0])

    def applies(self, spec: BreakpointSpec, frame: FrameType) -> bool:
        if "step" in spec:
            is_training = all(viewer.is_training() for viewer in viewers.viewers)
            return is_training and frame_names.module_entered(frame) is not None
        name = spec["module"]
        if name not in self._finders:
            self._finders[name] = frame_names.ModuleFinder(name)
        return self._finders[name].is_entered(frame)

    def is_true(self, condition: str, frame: FrameType) -> bool:
        return bool(evaluation.peek(condition, frame, self._state.names))

    def quick_test(
        self, condition: str, names: Sequence[str], module: dict[str, Any]
    ) -> Callable[..., object]:
        return evaluation.quick_test(condition, names, module, lambda: self._state.names)

    def note_a_false_condition(self, spec: BreakpointSpec) -> None:
        self._state.send({"type": "condition-false", "id": spec["id"]})

    def log(self, template: str, frame: FrameType) -> None:
        self._log_queue.log(lambda: evaluation.fill_in(template, frame, self._state.names))

    def stop_here(self, frame: FrameType) -> None:
        self.stop(Hit(frame, "breakpoint"))

    def stop_for_a_finding(self, frame: FrameType, text: str) -> None:
        self.stop(Hit(frame, "finding", text=text))

    def stop_after(self, error: BaseException, fatal: bool = True) -> None:
        """Hold this thread in the frames that `error` has unwound."""
        if entries := stacks.of_error(error):
            self.stop(Hit(entries[0].frame, "exception", error=error, fatal=fatal), entries)

    def stop(self, hit: Hit, entries: list[stacks.Entry] | None = None) -> None:
        ident = get_ident()
        owner = threads.owner_of(ident)
        if threads.number_of(owner) in self.suspended:  # with several GPUs, each has a delegate
            owner = ident
        if hit.reason == "step" and not self._await_the_device(owner):
            return
        thread = threads.number_of(owner)
        suspension = Suspension(hit, entries or stacks.of_frame(hit.frame))
        suspension.is_after_an_error = entries is not None
        self.tracer.steps.pop(owner, None)
        try:
            threads.exempt.add(ident)
            if hit.frame.f_trace is not None:  # that may go while the thread stands here
                frame_locals.in_an_event.add(id(hit.frame))
            self.suspended[thread] = suspension
            # Asked only now, so that a detach cannot slip in between and leave us here.
            if not self._state.has_client or not suspension.entries:
                return
            shown = self.stack(thread) if thread in self.suspended else suspension.entries
            _remark_on(shown[0].frame)
            self._announce(thread, hit, shown[0])
            with _alarm_suspended():
                order = suspension.serve()
            if order is not None:  # frames that an error has unwound have no next line
                step = (
                    Step()
                    if entries and order["kind"] != "catch-up"
                    else self._step_for(order, suspension.entries, hit)
                )
                self.tracer.steps[owner] = step
        finally:
            try:
                if self.suspended.pop(thread, None) is not None:  # a signal handler raised
                    self._state.send({"type": "running", "thread": thread})
                    if (error := sys.exc_info()[1]) is not None and signal_errors.signal_behind(error):
                        notes.deliver(
                            f"A signal's handler has raised {type(error).__name__}, so this rank runs on."
                        )
                self.tracer.backend.refresh()
            finally:
                frame_locals.in_an_event.discard(id(hit.frame))
                threads.exempt.discard(ident)
        if suspension.then is not None:
            suspension.then()

    def _await_the_device(self, owner: int) -> bool:
        """A step over a collective ends once that is done, also where the call only enqueued it.

        Meanwhile the rank is seen to wait, so its peers catch up. Says whether the step is still wanted.
        """
        while self._state.has_client and (owner in self.tracer.steps or clock.is_paused):
            device = oplog.device_state() if oplog.awaits_the_device() else None
            if device is None or not device.is_busy:
                break
            time.sleep(0.01)
        return owner in self.tracer.steps

    def _announce(self, thread: int, hit: Hit, top: stacks.Entry) -> None:
        with signal_errors.suppress(Exception):
            sys.__stdout__.flush()  # type: ignore[union-attr]
        if thread == MAIN_THREAD:
            self._state.activity.start_over()
        self._state.tell_of_new_files()
        self._state.send(
            {
                "type": "stopped",
                "thread": thread,
                "name": threads.name_of(threads.ident_of(thread)),
                "reason": hit.reason,
                "place": top.describe(),
                "breakpoints": list(hit.breakpoints),
                "text": hit.text if hit.error is None else describe_error(hit.error),
                "fatal": hit.fatal,
                "progress": oplog.progress.copy(),
                "started": oplog.started(),
            }
        )

    def _step_for(self, order: StepOrder, entries: list[stacks.Entry], hit: Hit) -> Step:
        frame = _at_level(entries, self._shown_of(entries, hit), order.get("level", 0))
        step = self._step_from(frame, order)
        step.skips_plumbing = not (is_plumbing(frame.f_code) or is_on_the_way_to_forward(frame))
        return step

    def _step_from(self, frame: FrameType, order: StepOrder) -> Step:
        libraries = not self._state.just_my_code or not is_user(frame.f_code.co_filename)
        kind = order["kind"]
        if kind == "into":
            return Step(libraries=libraries)
        if kind == "catch-up":
            return Step(libraries=libraries, only_when=_has_entered(order, frame), ignores_breakpoints=True)
        if kind == "until":
            line = order.get("line") or frame.f_lineno + 1
            return Step(frame, libraries=libraries, only_when=lambda reached: reached.f_lineno >= line)
        return Step(frame, libraries=libraries, out=kind == "out")


def _remark_on(frame: FrameType) -> None:
    with guard("Remarking on a stop"):
        for remark in filter(None, (viewer.remark_at_a_stop(frame) for viewer in viewers.viewers)):
            notes.say_once(remark)


@contextlib.contextmanager
def _alarm_suspended() -> Iterator[None]:
    """A time limit of the job's does not count a pause."""
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        if left:
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def _at_level(whole: list[stacks.Entry], shown: list[stacks.Entry], level: int) -> FrameType:
    if not whole:
        raise LookupError("this thread is running no Python code")
    return (whole[max(level, -len(whole))] if level < 0 else shown[min(level, len(shown) - 1)]).frame


def _has_entered(order: StepOrder, start: FrameType) -> Callable[[FrameType], bool]:
    """Tells when the rank has made the call that another one waits for."""
    key, calls = order.get("key"), oplog.calls
    if key:
        return lambda _frame: oplog.progress.get(key, 0) >= order["seq"]

    # Nothing says which call that is, so take the next one.
    passed_probed_call = probes.wait_at(start) is not None

    def has_called(frame: FrameType) -> bool:
        nonlocal passed_probed_call
        if passed_probed_call or oplog.calls > calls:
            return True
        passed_probed_call = probes.wait_at(frame) is not None
        return False

    return has_called
