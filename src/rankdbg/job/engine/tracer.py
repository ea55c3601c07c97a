"""Decides, for each event that the interpreter reports, whether the thread stops."""

from __future__ import annotations

import sys
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple, Protocol, Sequence

from rankdbg.common.protocol.messages import BreakpointSpec, StopReason
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import faults, guard
from rankdbg.job.engine.breakpoints import Breakpoint, BreakpointTable
from rankdbg.job.engine.steps import Step
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.frames import IS_A_GENERATOR, is_user, may_stop_in, traceback_of
from rankdbg.job.runtime.threads import caller_of, owner_of

ALLOWS_ONE_OVERFLOW = sys.version_info < (3, 10)  # at a second, the process aborts
_NOT_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit)


class Hit(NamedTuple):
    frame: FrameType
    reason: StopReason
    breakpoints: Sequence[int] = ()
    text: str = ""
    error: BaseException | None = None
    fatal: bool = False  # the error has ended the program: there is no next line
    returned: Sequence[object] = ()  # the value, after a step out


class Catching(NamedTuple):
    """Which exceptions stop a thread as they are raised."""

    classes: Sequence[str] | None = ()  # None for all
    libraries: bool = False

    @property
    def is_on(self) -> bool:
        return self.classes is None or bool(self.classes)

    def sees(self, filename: str) -> bool:
        if self.libraries and self.classes:
            return may_stop_in(filename)
        return self.is_on and is_user(filename)

    def takes(self, error: BaseException) -> bool:
        if self.classes is None:
            return not isinstance(error, _NOT_ERRORS)
        return any(
            kind.__name__ == name.rpartition(".")[2] for kind in type(error).__mro__ for name in self.classes
        )


class Owner(Protocol):
    """What the tracer needs from the agent. Each is called on the thread that is being traced."""

    def stop(self, hit: Hit) -> None: ...

    def is_true(self, condition: str, frame: FrameType) -> bool: ...

    def quick_test(
        self, condition: str, names: Sequence[str], module: dict[str, Any]
    ) -> Callable[..., object]:
        """Like `is_true`, given a function that returns the frame's variables of these names."""

    def applies(self, spec: BreakpointSpec, frame: FrameType) -> bool:
        """For a breakpoint on a module or a training step: whether this call is the one."""

    def note_a_false_condition(self, spec: BreakpointSpec) -> None: ...

    def log(self, template: str, frame: FrameType) -> None: ...


class Backend(Protocol):
    def refresh(self) -> None:
        """Ask the interpreter for just the events that the tracer needs now."""

    def entry_points(self) -> list[CodeType]:
        """The code that the interpreter calls."""

    def adopt_new_threads(self) -> None: ...

    def adopt_this_thread(self) -> None: ...


class Shortcut(Protocol):
    """Meets breakpoints without the backend's events."""

    @property
    def is_enough(self) -> bool: ...

    def follow_table(self, has_other_code: bool = False) -> None: ...

    def on_line_event(self, frame: FrameType, decide: Callable[[FrameType], Hit | None]) -> Hit | None: ...


class Tracer:
    def __init__(self, owner: Owner, exempt: set[int], make_backend: Callable[[Tracer], Backend]) -> None:
        self.owner = owner
        self.exempt = exempt  # threads that must never stop: ours, and those that are stopped already
        self.table = BreakpointTable([])
        self.catching = Catching()
        self.steps: dict[int, Step] = {}
        self.shortcut: Shortcut | None = None
        self.backend = make_backend(self)

    @property
    def is_needed(self) -> bool:
        if self.steps or self.catching.is_on:
            return True
        return bool(self.table.breakpoints) and not (self.shortcut and self.shortcut.is_enough)

    def configure(self, specs: list[BreakpointSpec], catching: Catching) -> None:
        if specs != [point.spec for point in self.table.breakpoints] or catching != self.catching:
            self.table = BreakpointTable(specs, self.table)
            self.catching = catching
            self._follow_table()

    def on_reload(self) -> None:
        self.table = BreakpointTable([point.spec for point in self.table.breakpoints], self.table)
        self._follow_table(has_other_code=bool(self.table.files))

    def _follow_table(self, has_other_code: bool = False) -> None:
        if self.shortcut is not None:
            with guard("Putting breakpoints into the code"):
                self.shortcut.follow_table(has_other_code)
        self.backend.refresh()

    def set_step(self, ident: int, step: Step | None) -> None:
        if step is not None:
            self.steps[ident] = step
        elif self.steps.pop(ident, None) is None:
            return
        self.backend.refresh()

    def roaming_step_sees(self, filename: str) -> bool:
        return any(step.origin is None and step.sees(filename) for step in list(self.steps.values()))

    def on_line(self, frame: FrameType) -> None:
        if self.is_exempt():
            return
        try:
            decide, shortcut = self._hit_at_line, self.shortcut
            hit = shortcut.on_line_event(frame, decide) if shortcut else decide(frame)
        except RecursionError:
            if ALLOWS_ONE_OVERFLOW:
                raise
            return  # the job is about to meet its own
        except Exception as error:
            faults.report("Checking a breakpoint", error)
            return
        if hit is not None:
            self.owner.stop(hit)

    def on_loop(self, frame: FrameType) -> None:
        step = self.steps.get(owner_of(get_ident()))
        if step is not None and step.reason == "pause" and step.ends_at(frame):
            self.owner.stop(Hit(frame, "pause"))

    def on_leave(self, frame: FrameType, returned: bool, value: object) -> None:
        step = self.steps.get(owner_of(get_ident()))
        if step is None or step.origin is not frame:
            return
        caller = caller_of(frame)
        if step.leave_origin(caller, returned) and caller is not None:
            self.owner.stop(Hit(caller, "step", returned=[value]))
        else:
            self.backend.refresh()

    def on_yield(self, frame: FrameType, value: object) -> None:
        """A step stays in a suspended frame. Only one out of a generator follows the value."""
        step = self.steps.get(owner_of(get_ident()))
        if step is not None and step.out and frame.f_code.co_flags & IS_A_GENERATOR:
            self.on_leave(frame, True, value)

    def on_raise(self, frame: FrameType, error: BaseException) -> None:
        catching = self.catching
        if not catching.sees(frame.f_code.co_filename) or not catching.takes(error) or self.is_exempt():
            return
        if not _was_seen_further_in(error, frame, catching):
            self.owner.stop(Hit(frame, "exception", error=error))

    def is_exempt(self) -> bool:
        ident = get_ident()
        return ident in self.exempt or owner_of(ident) in self.exempt

    def _hit_at_line(self, frame: FrameType) -> Hit | None:
        if revisions.originals and frame.f_lineno == revisions.lines_of_ours.get(id(frame.f_code)):
            return None
        if (hit := self.breakpoint_at(frame)) is not None:
            return hit
        step = self.steps.get(owner_of(get_ident()))
        return Hit(frame, step.reason) if step is not None and step.ends_at(frame) else None

    def breakpoint_at(self, frame: FrameType, is_known_to_be_true: bool = False) -> Hit | None:
        for site in self.table.sites(frame).get(frame.f_lineno, ()):
            if site.is_entered(frame) and (hit := self._try(site.breakpoint, frame, is_known_to_be_true)):
                step = self.steps.get(owner_of(get_ident()))
                if not (step and step.ignores_breakpoints):
                    return hit
        return None

    def _try(self, point: Breakpoint, frame: FrameType, is_known_to_be_true: bool) -> Hit | None:
        spec = point.spec
        hit = Hit(frame, "breakpoint" if "file" in spec else "function breakpoint", [spec["id"]])
        if ("step" in spec or "module" in spec) and not self.owner.applies(spec, frame):
            return None
        condition = spec.get("condition")
        try:
            if condition and not is_known_to_be_true and not self.owner.is_true(condition, frame):
                if not point.has_been_false:
                    point.has_been_false = True
                    self.owner.note_a_false_condition(spec)
                return None
        except Exception as error:
            signal_errors.pass_on(error)
            # Running past a condition with a typo would look like a breakpoint that does not work.
            return hit._replace(text=f"the condition `{condition}` failed: {type(error).__name__}: {error}")
        if not point.count_hit():
            return None
        if spec.get("log_message"):
            self.owner.log(spec["log_message"], frame)
            return None
        return hit


def _was_seen_further_in(error: BaseException, frame: FrameType, catching: Catching) -> bool:
    """True if the exception is only passing through `frame`, and was seen further in."""
    further_in = (link.tb_frame for link in traceback_of(error) if link.tb_frame is not frame)
    return any(catching.sees(each.f_code.co_filename) for each in further_in)
