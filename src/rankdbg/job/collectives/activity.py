"""Notices that the rank is waiting for others."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from rankdbg.common.formats.crash_buffer import crash_buffer
from rankdbg.common.protocol.messages import Place, Wait
from rankdbg.job.collectives import probes
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.frames import innermost_user_frame, user_place, walk

if TYPE_CHECKING:
    from rankdbg.common.protocol import agent

_STILL_SECONDS = 0.03
# Where no counts say whom the rank waits for, only time tells waiting from working.
_STILL_SECONDS_WITHOUT_COUNTS = 0.4


class Activity:
    """A rank is waiting when it has unfinished work and its stack stays the same.

    It need not stand in the collective: under NCCL the call returns at once, and the rank blocks later.
    """

    def __init__(self) -> None:
        self._positions: list[tuple[object, object]] = []
        self._place: Place | None = None
        self._still_since = 0.0
        self._calls = 0
        self._reported: tuple[Wait | None, int, dict[str, int]] | None = (None, 0, {})

    def start_over(self) -> None:
        self._positions, self._reported = [], None

    def begin_epoch(self) -> None:
        """A counted wait holds until its count is reached. Any other must be seen anew."""
        wait = self._reported and self._reported[0]
        if wait and wait["key"]:
            self.report_again()
        else:
            self.start_over()

    def report_again(self) -> None:
        self._reported = None

    def sample(self, unfinished: list[Op], epoch: int) -> agent.Activity | None:
        """Look once. Returns a report if the hub's picture is out of date."""
        wait = self._current_wait(unfinished)
        # A rank that makes call after call stays silent, unless somebody is looking.
        quiet = self._calls == oplog.calls or clock.is_paused
        self._calls = oplog.calls
        # How far the device is behind matters only once the host has stopped running ahead.
        started = oplog.started() if quiet or wait else {}
        if self._reported is not None:
            reported_wait, *reported_counts = self._reported
            if wait == reported_wait and (reported_counts == [self._calls, started] or not quiet):
                return None
        self._reported = (wait, self._calls, started)
        return {
            "type": "activity",
            "wait": wait,
            "progress": oplog.progress.copy(),
            "started": started,
            "epoch": epoch,
        }

    def _current_wait(self, unfinished: list[Op]) -> Wait | None:
        top = threads.copy_of_top_frame(threads.rank_ident())
        if top is None:
            return None
        crash_buffer.see(user_place(top))
        op = next((each for each in unfinished if each.has_begun), None)
        wait = probes.wait_at(top) if op is None else op.as_wait()
        outer = walk(innermost_user_frame(top))
        call, now = wait and (wait, oplog.calls), time.monotonic()
        position = (call, [(frame.frame_id, frame.f_lineno) for frame in outer])
        if position not in self._positions:
            # A loop that polls a work has two lines: its test, and a sleep. The launch is not one of them.
            may_poll = wait and wait["key"] and self._place != wait["called_at"]
            is_second_line = may_poll and [each[0] for each in self._positions] == [call]
            self._positions = [*self._positions, position] if is_second_line else [position]
            self._still_since, self._place = self._still_since if is_second_line else now, user_place(top)
        needed = _STILL_SECONDS if wait and wait["key"] else _STILL_SECONDS_WITHOUT_COUNTS
        if wait is None or now - self._still_since < needed:
            return None
        return {**wait, "place": self._place or wait["called_at"]}
