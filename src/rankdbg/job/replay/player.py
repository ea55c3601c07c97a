"""Answers a rank's calls from its recording, and notices when the program leaves it."""

from __future__ import annotations

import os
from typing import Any, Callable

from rankdbg.common.formats import recording
from rankdbg.job.collectives import gate
from rankdbg.job.integrations.torch import arrivals, dispatch, fake_world, raw, stand_ins
from rankdbg.job.replay import calls, nondeterminism
from rankdbg.job.runtime.notes import notes

_CALLS_TO_LOOK_AHEAD = 16


class LeftTheRecording(RuntimeError):
    pass


class EndOfRecording(BaseException):
    """Not an Exception, so that the program does not take it for a fault to recover from."""


class Player:
    def __init__(self, reader: recording.Reader, keeps_going: bool) -> None:
        self.has_ended = False
        self._recording = reader
        self._keeps_going = keeps_going
        self._has_left = False
        self._pid = os.getpid()
        fake_world.install(self._answer, always=True)
        nondeterminism.tap_stores(self._read_from_a_store)

    def restore_seeds(self) -> None:
        nondeterminism.tap_seeds(self._seed)

    def say_what_is_left(self) -> None:
        if (entry := self._recording.peek(calls.CHANNEL)) is not None and not self._has_left:
            notes.say_once(f"The program has ended, but the recording has {calls.spell(entry.header)}.")

    def _seed(self, channel: str, live: Callable[[], Any]) -> Any:
        entry = self._recording.take(channel) if os.getpid() == self._pid else None
        return live() if entry is None else entry.header["value"]

    def _read_from_a_store(self, channel: str, live: Callable[[], Any]) -> Any:
        is_typed = gate.is_guarded()  # then the entry stays, for the program
        entry = self._recording.peek(channel) if is_typed else self._recording.take(channel)
        if entry is not None:
            return entry.header["value"]
        if not is_typed:
            self._run_out_of(channel)
        if channel.startswith("store.wait"):
            return None
        return "0" if channel.startswith("store.get") else live()

    def _run_out_of(self, channel: str) -> None:
        if self._recording.peek(calls.CHANNEL) is None:
            self._end(channel)
        else:
            self._leave(f"it calls {channel}, which the recorded rank did not.")

    def _answer(self, call: dispatch.Call) -> Any:
        if gate.is_guarded():
            return stand_ins.answer(call)
        now = calls.describe(call)
        then = self._recorded_as(now)
        if then is None:
            return stand_ins.answer(call)
        if then["checksum"] != raw.checksum(calls.sent_by(call)):
            self._leave(_contrast("sends other data", then, now))
        result = self._recording.take(f"result {then['number']}")
        data = None if result is None else self._recording.payload(result)
        if result is None or data is None:
            if arrivals.public_caller() and call.kind.results and not self._keeps_going:
                # It may never wait.
                return fake_world.finished(call, on_wait=lambda: self._end(calls.spell(now)))
            self._end(calls.spell(now))
            return stand_ins.answer(call)
        start = 0
        for tensor in call.received:
            end = start + tensor.numel() * tensor.element_size()
            raw.fill(tensor, memoryview(data)[start:end])
            start = end
        return fake_world.finished(call, result.header["source"])

    def _recorded_as(self, now: dict[str, Any]) -> dict[str, Any] | None:
        entry = self._recording.peek(calls.CHANNEL)
        if entry is None:
            self._end(calls.spell(now))
            return None
        then = entry.header
        if not calls.are_alike(then, now):
            self._leave(_contrast("is another", then, now))
        # A fix may have dropped calls, changed this one, or added it.
        for ahead in range(_CALLS_TO_LOOK_AHEAD):
            later = self._recording.peek(calls.CHANNEL, ahead)
            if later is not None and calls.are_alike(later.header, now):
                for _ in range(ahead + 1):
                    self._recording.take(calls.CHANNEL)
                return later.header
        if then["op"] == now["op"] and then["place"] == now["place"]:
            self._recording.take(calls.CHANNEL)
        return None

    def _leave(self, how: str) -> None:
        had_left, self._has_left = self._has_left, True
        if not self._keeps_going:
            raise LeftTheRecording(
                f"The program has left the recording: {how}\nWith --keep-going it goes on."
            )
        if not had_left:
            notes.say_once(
                f"The program has left the recording: {how}\nIt goes on, so the values are no longer exact."
            )

    def _end(self, call: str) -> None:
        had_ended, self.has_ended = self.has_ended, True
        if not had_ended:
            rest = (
                "From here on, the values are stand-ins."
                if self._keeps_going
                else "With --keep-going it goes on."
            )
            notes.say_once(f"The recording ends here, with no answer to {call}. {rest}")
        if not self._keeps_going:
            raise EndOfRecording


def _contrast(how: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    return f"call {then['number']} {how}.\n  recorded: {calls.spell(then)}\n  now:      {calls.spell(now)}"
