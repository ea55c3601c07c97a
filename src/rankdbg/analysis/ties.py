"""Decides which side is at fault where ranks disagree, by their own past and not only by their numbers."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from rankdbg.analysis import histories
from rankdbg.analysis.majority import odd_ones_out
from rankdbg.analysis.snapshot_index import SnapshotIndex, frames_from, history_of, line_of
from rankdbg.analysis.waits import WaitGroup, logged_position, position_of
from rankdbg.analysis.wording import histories as words
from rankdbg.common.domain.collectives import TRANSFERS
from rankdbg.common.formats.snapshots import Cohort, Line, users_frames
from rankdbg.common.protocol.history import BACKWARD, Departure
from rankdbg.common.protocol.messages import LoggedOp

_MAX_SIDES = 8


class Side(NamedTuple):
    """Ranks that agree with each other, and one example with the call at which the sides collide."""

    ranks: Set[int]
    cohort: Cohort
    op: LoggedOp | None


class Judgement(NamedTuple):
    culprits: set[int]  # all, if it is a tie
    sentences: list[str]  # the evidence
    lines: list[Line]
    step: int | None = None  # in which they left their pattern, unless that was the first


class _Window(NamedTuple):
    """In a rank's count of its calls: where it fell out of step with another."""

    start: int
    end: int
    first: LoggedOp | None  # its first call that was out of step. None if that is older than the logs


def side_of(index: SnapshotIndex, group: WaitGroup) -> Side:
    cohort, position = index.of_rank[min(group.ranks)], position_of(group.wait)
    calls = (op for op in cohort["ops"] if op["track"] and logged_position(op) == position)
    return Side(group.ranks, cohort, next(calls, None))


def judge(index: SnapshotIndex, sides: Sequence[Side]) -> Judgement:
    """An earlier event outweighs the majority, and that outweighs a pattern, and that a condition."""
    sides = sorted(sides, key=lambda side: -len(side.ranks))
    everybody = {rank for side in sides for rank in side.ranks}
    windows = [_window(side, sides[at == 0]) for at, side in enumerate(sides[:_MAX_SIDES])]
    departures = _first_departures(sides, windows) if len(sides) <= _MAX_SIDES else {}
    guards = _guards(index, sides, windows) if len(sides) <= _MAX_SIDES else {}
    majority = odd_ones_out({at: side.ranks for at, side in enumerate(sides)})
    suspects = [
        at
        for at, (side, window) in enumerate(zip(sides, windows, strict=False))
        if histories.has_a_mishap(side.cohort, sides[at == 0].cohort, window.start if window else 0)
    ]
    departed = list(departures)
    candidates = (suspects, majority, departed, list(guards))
    odd = next((each for each in candidates if 0 < len(each) < len(sides)), None)
    if odd is None:
        return Judgement(everybody, [], [])
    culprits = {rank for at in odd for rank in sides[at].ranks}
    at, sentences, lines = odd[0], [], list[Line]()
    if at in guards:
        sentences.append(words.guarded(sides[at].ranks, guards[at]))
    departure = None if odd is suspects else departures.get(at)
    if departure is not None:
        told, lines = histories.explain_departure(index, sides[at].ranks, departure)
        peer = next(side for number, side in enumerate(sides) if number not in odd)
        left, heads = histories.explain_leaving(index, sides[at].ranks, departure, peer.ranks, peer.cohort)
        sentences[:0] = [told, left or (words.kept_on(everybody - culprits) if odd is departed else "")]
        lines[:0] = heads
    lines += [guards[at]] if at in guards else []
    return Judgement(culprits, sentences, lines, (departure["step"] or None) if departure else None)


def guard_of(index: SnapshotIndex, side: Side, window: _Window | None = None) -> Line | None:
    """A condition that lets only rank 0 make the side's collective."""
    op, asked_at = side.op, history_of(side.cohort)["asked_at"]
    if (call := op or side.cohort["wait"]) is None or call["op"].lower().endswith(TRANSFERS):
        return None
    stack = side.cohort["stack"]
    places: list[Line] = [*users_frames(stack)] if op is None else [op, *frames_from(op, stack)]
    for each in filter(None, [op, window.first if window else None]):
        places += [each, *asked_at.get(each.get("purpose", ""), ())]
    if window is not None and window.first is not None:
        places += [place for turn in _within(side, window) for place in turn["instead"]["stack"]]
    guards = ((place["file"], index.branches(place).get("guard")) for place in places)
    return next((Line(file=file, line=line) for file, line in guards if line), None)


def _guards(index: SnapshotIndex, sides: list[Side], windows: list[_Window | None]) -> dict[int, Line]:
    found = {at: guard_of(index, *each) for at, each in enumerate(zip(sides, windows, strict=True))}
    return {at: guard for at, guard in found.items() if guard}


def _first_departures(sides: list[Side], windows: list[_Window | None]) -> dict[int, Departure]:
    """Of the sides that left their pattern where the ranks fell out of step."""
    if not all(windows):
        return {}
    # The same call from the same place can only have gone wrong in its sizes.
    is_about_sizes = len({site_of(side.op) for side in sides}) == 1 and all(
        window and window.first is side.op for side, window in zip(sides, windows, strict=True)
    )
    found: dict[int, Departure] = {}
    for at, (side, window) in enumerate(zip(sides, windows, strict=True)):
        assert window is not None
        own = histories.own_departures(side.cohort, sides[at == 0].cohort)
        telling = (each for each in _within(side, window) if each in own)
        if first := next((each for each in telling if (each["turn"] == "sizes") == is_about_sizes), None):
            found[at] = first
    if len(found) > 1 and not any(window and window.first for window in windows):
        earliest = min(each["calls"] for each in found.values())
        return {at: each for at, each in found.items() if each["calls"] == earliest}
    return found


def _within(side: Side, window: _Window) -> list[Departure]:
    departures = history_of(side.cohort)["departures"]
    found = [each for each in departures if window.start <= each["calls"] < window.end]
    # Over a long stretch, only what has added or dropped a collective can have shifted the calls.
    return found if window.first else list(filter(_changes_the_calls, found))


def _changes_the_calls(departure: Departure) -> bool:
    return any(
        each["group"] or each["what"] == BACKWARD for each in (departure["usual"], departure["instead"])
    )


def _window(side: Side, other: Side) -> _Window | None:
    """From the last call that both made in step. Later departures only follow from an earlier shift."""
    if side.op is None or "number" not in side.op:
        return None
    theirs = {logged_position(op): op for op in other.cohort["ops"] if "number" in op}
    our_turns, their_turns = (
        _after_departures(side.cohort, other.cohort),
        _after_departures(other.cohort, side.cohort),
    )
    first, is_shifted = side.op, False
    earlier = [op for op in side.cohort["ops"] if op.get("number", side.op["number"]) < side.op["number"]]
    for op in reversed(earlier):
        if (partner := theirs.get(logged_position(op))) is None:
            continue
        if _are_in_step(op, partner, op["number"] in our_turns or partner["number"] in their_turns):
            return _Window(op["number"], first["number"], first)
        first, is_shifted = op, is_shifted or site_of(op) == site_of(partner)
    if (earlier or [first])[0]["number"] == 1:
        return _Window(0, first["number"], first)
    if is_shifted:
        return _Window(histories.last_shared_departure(side.cohort, other.cohort), first["number"], None)
    return _Window(first["number"] - 1, first["number"], first) if first is side.op else None


def _are_in_step(op: LoggedOp, partner: LoggedOp, is_new: bool) -> bool:
    """A root and its peers, or a sender and a receiver, may meet from different lines time after time."""
    is_a_habit = (op["visit"] > 1 or op["op"] in TRANSFERS) and not is_new
    return op["visit"] == partner["visit"] and (is_a_habit or site_of(op) == site_of(partner))


def _after_departures(cohort: Cohort, peer: Cohort) -> set[int]:
    """The numbers of the calls that came next."""
    return {each["calls"] + 1 for each in histories.own_departures(cohort, peer)}


def site_of(op: LoggedOp | None) -> object:
    return op and (op["op"], op["track"], line_of(op), op.get("purpose"))
