"""Calls that need other ranks and cannot be intercepted. They are recognised by their source text."""

from __future__ import annotations

from typing import Protocol

from rankdbg.common.protocol.messages import Wait
from rankdbg.job.runtime.live_frames import AnyFrame


class WaitProbe(Protocol):
    def wait_at(self, frame: AnyFrame) -> Wait | None:
        """The wait that the frame is in, if its line makes such a call."""

    def guard(self, source: str) -> None:
        """Put the calls in an expression before the gate, which may raise."""


probes: list[WaitProbe] = []


def wait_at(frame: AnyFrame) -> Wait | None:
    return next(filter(None, (each.wait_at(frame) for each in probes)), None)


def guard(source: str) -> None:
    for each in probes:
        each.guard(source)
