"""How long each rank has stood still, and how long it has waited."""

from __future__ import annotations

from dataclasses import dataclass

from rankdbg.analysis import movement
from rankdbg.common.protocol.messages import Wait
from rankdbg.common.protocol.requests import Position, Usage
from rankdbg.hub.core.model import Process


@dataclass(frozen=True)
class Sample:
    """One look at a rank."""

    taken_at: float
    wait: Wait | None = None
    position: Position | None = None  # None while the agent is silent
    usage: Usage | None = None
    was_asked: bool = True  # of the ranks that wait, only some are
    wait_number: int = 0

    def is_of_the_same_wait(self, later: Sample | Process) -> bool:
        is_unbroken = self.wait and later.wait and later.wait["key"] and self.wait_number == later.wait_number
        return self.wait == later.wait or bool(is_unbroken)

    @property
    def is_on_device(self) -> bool:
        return self.position is not None and self.position.get("on_device", False)

    @property
    def is_on_a_lock(self) -> bool:
        return self.position is not None and self.position.get("on_a_lock", False)


@dataclass(frozen=True)
class Reading:
    sample: Sample  # the latest
    still_since: float
    waiting_since: float

    def is_still_for(self, seconds: float) -> bool:
        return self.sample.taken_at - self.still_since >= seconds

    def has_waited_for(self, seconds: float) -> bool:
        return self.sample.wait is not None and self.sample.taken_at - self.waiting_since >= seconds


Samples = dict[Process, Sample]
Readings = dict[Process, Reading]


def updated(readings: Readings, samples: Samples) -> Readings:
    return {rank: _next_reading(readings.get(rank), sample) for rank, sample in samples.items()}


def _next_reading(before: Reading | None, new: Sample) -> Reading:
    now = new.taken_at
    if before is None or _has_moved(before.sample, new):
        return Reading(new, now, now)
    return Reading(
        new,
        still_since=now if _has_worked(before.sample, new) else before.still_since,
        waiting_since=before.waiting_since if before.sample.is_of_the_same_wait(new) else now,
    )


def _has_moved(old: Sample, new: Sample) -> bool:
    if new.wait is not None and new.wait["key"] and old.is_of_the_same_wait(new):
        return False  # it is in the same call, though a loop that polls it has several lines
    return (old.position and old.position["position"]) != (new.position and new.position["position"])


def _has_worked(old: Sample, new: Sample) -> bool:
    """In doubt it has, so that a rank is never called stuck for lack of evidence."""
    if not new.was_asked:
        return False
    if old.usage is None or new.usage is None:
        return True
    spins = old.is_on_device and new.is_on_device
    polls = old.is_on_a_lock and new.is_on_a_lock
    return movement.has_worked(old.usage, new.usage, new.taken_at - old.taken_at, spins, polls)
