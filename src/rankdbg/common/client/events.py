"""What the hub tells its clients unasked."""

from __future__ import annotations

from typing import Literal, TypedDict, Union

from rankdbg.common.client.calls import ReplyMessage, Status
from rankdbg.common.formats.snapshots import Finding


class NoteEvent(TypedDict):
    event: Literal["note"]
    text: str


class LogEvent(TypedDict):
    event: Literal["log"]
    lines: list[tuple[int | None, str]]  # each with its rank


class FindingsEvent(TypedDict):
    event: Literal["findings"]
    findings: list[Finding]
    sources: dict[str, dict[str, str]] | None


class StoppedEvent(TypedDict):
    event: Literal["stopped"]
    status: Status


class JoinedEvent(TypedDict):
    """Threads have stopped after the stop was reported."""

    event: Literal["joined"]
    threads: list[str]
    status: Status


class SlowEvent(TypedDict):
    """A step has not ended yet."""

    event: Literal["slow"]
    threads: list[str]
    status: Status


class ResumedEvent(TypedDict):
    event: Literal["resumed"]
    stepping: bool


class ChangedEvent(TypedDict):
    """The status is out of date."""

    event: Literal["changed"]


class ExitedEvent(TypedDict):
    event: Literal["exited"]
    code: int | None  # None if the hub was lost, or rankdbg has not started the job
    status: Status


Event = Union[
    NoteEvent,
    LogEvent,
    FindingsEvent,
    StoppedEvent,
    JoinedEvent,
    SlowEvent,
    ResumedEvent,
    ChangedEvent,
    ExitedEvent,
]
HubToClient = Union[ReplyMessage, Event]
