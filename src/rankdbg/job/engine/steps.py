"""Where a step ends."""

from __future__ import annotations

from types import FrameType
from typing import Callable

from rankdbg.common.protocol.messages import StopReason
from rankdbg.job.engine.breakpoints import COMPREHENSIONS
from rankdbg.job.runtime.frames import is_on_the_way_to_forward, is_plumbing, is_user, may_stop_in


class Step:
    """One thread's order to stop again.

    With an `origin`, the step ends in that frame, and moves to the caller when the frame is left.
    Without one, it ends at the thread's next visible line, wherever that is.
    """

    def __init__(
        self,
        origin: FrameType | None = None,
        *,
        reason: StopReason = "step",
        libraries: bool = False,
        out: bool = False,
        only_when: Callable[[FrameType], bool] | None = None,
        ignores_breakpoints: bool = False,
    ) -> None:
        self.origin = origin
        self.reason = reason
        self.libraries = libraries
        self.out = out
        self.only_when = only_when
        self.ignores_breakpoints = ignores_breakpoints
        self.skips_plumbing = False

    def sees(self, filename: str) -> bool:
        return may_stop_in(filename) if self.libraries else is_user(filename)

    def _may_end_in(self, frame: FrameType) -> bool:
        if not self.sees(frame.f_code.co_filename):
            return False
        return not (self.skips_plumbing and (is_plumbing(frame.f_code) or is_on_the_way_to_forward(frame)))

    def ends_at(self, frame: FrameType) -> bool:
        code = frame.f_code
        if self.origin is not None:
            reached = frame is self.origin and not self.out
        else:
            same_line_again = code.co_name in COMPREHENSIONS and frame.f_lineno == code.co_firstlineno
            reached = self._may_end_in(frame) and not same_line_again
        return reached and (self.only_when is None or self.only_when(frame))

    def leave_origin(self, caller: FrameType | None, returned: bool) -> bool:
        """The origin has returned or raised. Says whether the step ends right now, in the caller."""
        self.only_when = None
        visible = caller is not None and self._may_end_in(caller)
        if self.out and returned and visible:
            return True
        self.out = self.out and returned and caller is not None
        self.origin = caller if visible or self.out else None
        return False
