"""This rank's past, as far as it explains why ranks fall out of step.

It is also kept in the crash buffer, since gloo answers many a mismatch with an abort.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any, Hashable

from rankdbg.common.domain import failures
from rankdbg.common.formats import redaction
from rankdbg.common.formats.crash_buffer import crash_buffer
from rankdbg.common.protocol.history import (
    BACKWARD,
    FORWARD,
    STEP,
    Departure,
    Epoch,
    Event,
    History,
    MissingGradients,
    Raised,
    Unreduced,
)
from rankdbg.common.protocol.messages import Place
from rankdbg.job.collectives import gate
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.collectives.pattern import MAX_SITES, Pattern, Site
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.errors import describe_failure
from rankdbg.job.runtime.frames import call_path, is_user, place_of, traceback_of, user_place, walk
from rankdbg.job.runtime.live_frames import can_see_all_threads, exception_handled_by

_MAX_DEPARTURES = 12
_MAX_CAUGHT = 4
_MAX_EPOCHS = 8
_MAX_REQUESTS = 24
_MAX_FRAMES = 4
_MAX_NAMES = 4
_MAX_CHARACTERS = 300
_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit)
_PLAIN = (str, bytes, int, float, type(None), BaseException)


class Recorder:
    """The rank's thread writes here, and the agent's thread reads."""

    def __init__(self) -> None:
        self.clear()
        oplog.on_forgetting.append(self.clear)

    def clear(self) -> None:
        self.step = 0
        self._counts = {FORWARD: 0, BACKWARD: 0}
        self._pattern = Pattern()
        self._departures: deque[Departure] = deque(maxlen=_MAX_DEPARTURES)
        self._caught: deque[Raised] = deque(maxlen=_MAX_CAUGHT)
        self._handling: Raised | None = None  # at the latest event
        self._handled: object = None  # tells that exception from others, without keeping it alive
        self._missing_gradients: MissingGradients | None = None
        self._unreduced: deque[Unreduced] = deque(maxlen=2)  # the latest may be taken back
        self._epochs: list[tuple[int, Epoch]] = []  # each with the id of its iterator
        self._asked_at: dict[str, list[Place]] = {}

    def mark(self, what: str, detail: str = "") -> None:
        """The calling thread has come to this point of the training loop."""
        if is_the_ranks_own():
            self._visit((what, detail, call_path(sys._getframe(1))[1]), what, detail, oplog.calls)
            if what in self._counts:
                self._counts[what] += 1
                self._save_counts()

    def counts(self) -> dict[str, int]:
        return {BACKWARD: self._counts[BACKWARD], STEP: self.step}

    def begin_step(self, step: int) -> None:
        self.step = step
        self._save_counts()

    def call(self, op: Op) -> None:
        """The calling thread has just issued this."""
        if is_the_ranks_own():
            name = op.wait["op"]
            site = self._visit((name, op.counter, op.purpose, op.path), name, op.purpose, op.number - 1, op)
            op.visit = site.visits if site else 0

    def raised(self, error: BaseException) -> None:
        """Whether somebody catches it shows later, when the rank lives on or ends with it."""
        if is_the_ranks_own():
            if record := self._describe(error, oplog.calls):
                self._add_caught(record)
            self._save()  # also for a lost peer, since batches are not saved one by one

    def look_for_an_exception(self) -> None:
        """For a place that handlers tend to call."""
        if (error := sys.exc_info()[1]) is not None and _is_the_users(error):
            self.raised(error)

    def lacks_gradients(self, names: list[str]) -> None:
        """After a backward of a DDP model. With no names, all is well again."""
        if names or self._missing_gradients:
            known: MissingGradients = {
                "step": self.step,
                "calls": oplog.calls,
                "names": names[:_MAX_NAMES],
                "count": len(names),
                "stack": _stack_from(sys._getframe(1)),
            }
            self._missing_gradients = known if names else None
            self._save()

    def reduces_nothing(self, function: Place | None) -> None:
        """After a backward that DDP awaited."""
        count = self._unreduced[-1]["count"] + 1 if self._unreduced else 1
        stack = _stack_from(sys._getframe(1))
        self._unreduced.append(
            {"step": self.step, "calls": oplog.calls, "count": count, "stack": stack, "function": function}
        )
        self._save()

    def may_reduce_after_all(self) -> None:
        """A further backward begins, so that one may have been another model's."""
        if self._unreduced:
            self._unreduced.pop()
            self._save()

    def count_batches(self, iterator: int, batches: int, has_ended: bool) -> None:
        """The DataLoader's iterator with this id has been asked for a batch, and has given so many."""
        if not is_the_ranks_own():
            return
        epoch = next((each for key, each in reversed(self._epochs) if key == iterator), None)
        if epoch is None or batches < epoch["batches"] + (not has_ended):
            stack = _stack_from(sys._getframe(1))[:2]
            epoch = {"step": self.step, "calls": oplog.calls, "stack": stack, "batches": 0, "end": None}
            self._epochs = [*self._epochs[1 - _MAX_EPOCHS :], (iterator, epoch)]
        epoch["batches"] = batches
        if has_ended and epoch["end"] is None:
            epoch["end"] = oplog.calls
            self._save()

    def ask_for(self, purpose: str) -> None:
        """The calling code asks a library for a collective that it will make later."""
        newest = list(self._asked_at.items())[1 - _MAX_REQUESTS :]
        self._asked_at = {**dict(newest), purpose: _stack_from(sys._getframe(1))[:2]}
        self._save()

    def now(self) -> History | None:
        """For the agent's thread. None if there is nothing to tell."""
        history = self._as_history()
        if sys.version_info >= (3, 10) and can_see_all_threads():
            history["handling"] = self._handled_now(exception_handled_by(threads.rank_ident()))
        return history if self._pattern.sites or history["handling"] else None

    def _visit(self, key: Hashable, what: str, detail: str, calls: int, op: Op | None = None) -> Site | None:
        error, pattern = sys.exc_info()[1], self._pattern
        if error is not None or self._handled is not None:
            self._follow_handling(error, calls)
        site = pattern.sites.get(key)
        if site is None:
            if len(pattern.sites) >= MAX_SITES:
                pattern.lose_track()
                return None
            site = pattern.add(key, _event(what, detail, op))
        deviation = pattern.visit(site, op and (op.shapes, op.dtype, op.root))
        if deviation is not None:
            turn, usual, times = deviation
            moment: Departure = {
                "step": self.step,
                "calls": calls,
                "turn": turn,
                "usual": usual.event,
                "times": times,
                "instead": _event(what, detail, op),
            }
            self._departures.append(moment)
            self._save()
        return site

    def _follow_handling(self, error: BaseException | None, calls: int) -> None:
        if _identity_of(error) != self._handled:
            self._handled = _identity_of(error)
            self._handling = None if error is None else self._describe(error, calls)
            if self._handling is not None and _is_the_users(error):
                self._add_caught(self._handling)
            self._save()

    def _handled_now(self, found: Any) -> Raised | None:
        """A library's own exception is its control flow, unless the rank has made a call in the handler."""
        error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        if error is not None and _identity_of(error) == self._handled:
            return self._handling
        return self._describe(error, oplog.calls) if _is_the_users(error) else None

    def _add_caught(self, record: Raised) -> None:
        """One exception may be seen where it is made, where it passes and where it is handled."""
        if record not in self._caught:
            self._caught.append(record)

    def _describe(self, error: BaseException, calls: int) -> Raised | None:
        if isinstance(error, _NO_ERRORS):
            return None
        # A tensor's text would wait for its device.
        is_plain = all(isinstance(each, _PLAIN) for each in error.args)
        text = describe_failure(error) if is_plain else type(error).__name__
        if failures.means_a_peer_has_gone(text):
            return None
        line = redaction.scrub(text, os.environ).partition("\n")[0]
        shown = line if len(line) <= _MAX_CHARACTERS else f"{line[:_MAX_CHARACTERS]}..."
        stack = _stack_of(error)
        return {"step": self.step, "calls": calls, "text": shown, "stack": stack}

    def _as_history(self) -> History:
        history: History = {
            "forward": self._counts[FORWARD],
            "backward": self._counts[BACKWARD],
            "step": self.step,
            "departures": list(self._departures),
            "caught": list(self._caught),
            "handling": self._handling,
            "missing_gradients": self._missing_gradients,
            "asked_at": self._asked_at,
        }
        if unreduced := list(self._unreduced):
            history["unreduced"] = unreduced[-1]
        if self._epochs:
            history["epochs"] = [each.copy() for _, each in self._epochs]
        return history

    def _save_counts(self) -> None:
        crash_buffer.keep_counts(self._counts[FORWARD], self._counts[BACKWARD], self.step)

    def _save(self) -> None:
        crash_buffer.keep_history(self._as_history())


def is_the_ranks_own() -> bool:
    """Other threads would blur the pattern, and what the user types is not the job's."""
    return threads.owner_of(get_ident()) == threads.rank_ident() and not gate.is_guarded()


def _event(what: str, detail: str, op: Op | None) -> Event:
    return {
        "what": what,
        "detail": detail,
        "group": op.as_logged()["group"] if op else "",
        "sizes": op.describe_sizes() if op else "",
        "stack": _stack_from(sys._getframe(1)),
    }


def _stack_from(frame: FrameType) -> list[Place]:
    return _users_places(frame) or list(filter(None, [user_place(frame)]))


def _users_places(frame: FrameType) -> list[Place]:
    users = (place_of(each) for each in walk(frame) if is_user(each.f_code.co_filename))
    return list(islice(users, _MAX_FRAMES))


def _identity_of(error: BaseException | None) -> object:
    return None if error is None else (id(error), type(error), id(error.args))


def _stack_of(error: BaseException) -> list[Place]:
    """A traceback ends where the exception is now. Only that thread can safely walk on from there."""
    entries = list(traceback_of(error))
    users = [each for each in entries if is_user(each.tb_frame.f_code.co_filename)]
    stack = [place_of(each.tb_frame, each.tb_lineno) for each in reversed(users)]
    if is_the_ranks_own() and not users:
        return _stack_from(sys._getframe(1))
    if is_the_ranks_own() and (caller := entries[0].tb_frame.f_back):
        stack += _users_places(caller)
    return stack[:_MAX_FRAMES]


def _is_the_users(error: BaseException | None) -> bool:
    return any(is_user(each.tb_frame.f_code.co_filename) for each in traceback_of(error))


history = Recorder()
