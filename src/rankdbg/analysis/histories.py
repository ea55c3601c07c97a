"""Finds the event in a rank's past from which a hang or a crash has followed."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from rankdbg.analysis import loops
from rankdbg.analysis.findings import Note, Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex, history_of, line_of
from rankdbg.analysis.wording import histories as words
from rankdbg.common.formats.snapshots import Cohort, Finding, Line
from rankdbg.common.protocol.history import (
    BACKWARD,
    BATCH,
    END_OF_DATA,
    FORWARD,
    ZERO_GRAD,
    Departure,
    Event,
    Raised,
    Unreduced,
)

_MAX_EVENTS = 3
_MAX_JUMPS = 3
_TELLING_CHARACTERS = 80  # of an error, whose text may have been shortened in two ways
_OUT_OF_STEP = ("op-mismatch", "size-mismatch", "root-mismatch", "wait-cycle", "early-exit", "extra-call")


class _Told(NamedTuple):
    sentences: list[str]
    lines: list[Line]
    step: int | None


def with_earlier_events(index: SnapshotIndex, found: Finding) -> Finding:
    """The verdict starts from what happened first, and the collision follows."""
    culprits = set(found["ranks"])
    others, examples = index.of_rank.keys() - culprits, index.cohorts_of(culprits)[:_MAX_EVENTS]
    before = _handled(index, culprits) + [told for each in examples for told in _missing_gradients(*each)]
    after = [told.sentences[0] for told in _handled(index, others)]
    if found["cause"] in _OUT_OF_STEP:
        peers = sorted(index.cohorts_of(others), key=lambda each: -len(each[0]))
        skips = [told for peer in peers[:1] for each in examples for told in _skipped(index, *each, peer)]
        skips += [told for peer in peers[:1] for each in examples for told in _unreduced(*each, peer[1])]
        before += skips or _uneven_data(index)
        after += [] if skips else [words.counts(index.cohorts)]
    before.sort(key=lambda told: told.step or 0)
    # The rule may have given a skip as its evidence already.
    sentences = [*(each for told in before for each in told.sentences), *found["message"].split("\n"), *after]
    lines = [*(each for told in before for each in told.lines), *found["where"]]
    step = min((each.step for each in before if each.step is not None), default=None)
    return found | finding(found["kind"], found["cause"], culprits, dict.fromkeys(sentences), lines, step)


def hidden_exceptions(index: SnapshotIndex) -> Results:
    """With no finding, as when the others run on, a rank may wait in a `finally` for hours."""
    for told in _handled(index, {rank for rank, cohort in index.of_rank.items() if cohort["wait"]}):
        yield Note("hidden-exception", told.sentences[0])


def has_a_mishap(cohort: Cohort, peer: Cohort, since: int) -> bool:
    """Whether something has happened to it, and not to its peer, that takes a rank out of step by itself.

    `since` is its count of calls when both were last in step.
    """
    ours, theirs = history_of(cohort), history_of(peer)
    if ours["handling"] and ours["handling"]["calls"] >= since and not theirs["handling"]:
        return True
    if ours["missing_gradients"] and not theirs["missing_gradients"]:
        return True
    return _skip(cohort, peer) is not None or _own_unreduced(cohort, peer) is not None


def own_departures(cohort: Cohort, peer: Cohort) -> list[Departure]:
    """What both did at the same point, such as the first evaluation, is the program's plan."""
    shared = set(map(_identity_of, _departures(peer)))
    return [each for each in _departures(cohort) if _identity_of(each) not in shared]


def last_shared_departure(cohort: Cohort, peer: Cohort) -> int:
    """The count of calls then. The ranks were still in step."""
    own = own_departures(cohort, peer)
    return max((each["calls"] for each in _departures(cohort) if each not in own), default=0)


def explain_departure(
    index: SnapshotIndex, ranks: Set[int], departure: Departure, error: Raised | None = None
) -> tuple[str, list[Line]]:
    """The lines to look at are what the rank left out, or else what it did in its place."""
    usual, instead = departure["usual"], departure["instead"]
    jump, jumps = _jumps_behind(index, departure, error)
    is_a_skip = departure["turn"] == "known" or bool(jumps)
    lines: list[Line] = [*(jumps if is_a_skip else instead["stack"][:2]), *usual["stack"][:1]]
    return words.departure(ranks, departure, jump, jumps), lines


def explain_leaving(
    index: SnapshotIndex, ranks: Set[int], departure: Departure, peers: Set[int], peer: Cohort
) -> tuple[str, list[Line]]:
    """Empty unless the departure was out of a loop that the peers are still in."""
    if (loop := loops.left_by(index, departure, peer)) is None:
        return "", []
    is_named = bool(_jumps_behind(index, departure, None)[1])
    exits = [] if is_named else loop.exits[:_MAX_JUMPS]
    told = words.left_loop(ranks, loop.head, peers, None if is_named else exits)
    return told, [] if is_named else [*exits, loop.head]


def _jumps_behind(index: SnapshotIndex, departure: Departure, error: Raised | None) -> tuple[str, list[Line]]:
    """The statements that can have cut the loop short, or one of its rounds."""
    usual, instead = departure["usual"], departure["instead"]
    place = next((each for each in usual["stack"] if "loop" in index.branches(each)), None)
    if place is None or departure["turn"] == "sizes" or instead["what"] == END_OF_DATA:
        return "", []
    file, branches = place["file"], index.branches(place)
    first, last = branches["loop"]

    def is_inside(each: Line) -> bool:
        return each["file"] == file and first <= each["line"] <= last

    if not any(map(is_inside, instead["stack"])):
        jump, numbers = "break", branches.get("breaks", [])
    else:
        jump, numbers = "continue", branches.get("continues", []) if departure["turn"] != "new" else []
    raised_at = (each["line"] for each in (error["stack"] if error else ()) if is_inside(each))
    near = next(raised_at, place["line"])
    likeliest = sorted(numbers, key=lambda number: abs(number - near))
    return jump, [{"file": file, "line": number} for number in likeliest[:_MAX_JUMPS]]


def _handled(index: SnapshotIndex, ranks: Set[int]) -> list[_Told]:
    """The exceptions that these ranks have yet to print."""
    alike: dict[object, tuple[set[int], Raised, int | None]] = {}
    for members, cohort in index.cohorts_of(ranks):
        if (error := history_of(cohort)["handling"]) and not _has_ended_with(cohort, error):
            key = (error["text"], str(error["stack"][:1]))
            alike.setdefault(key, (set(), error, _step_of(cohort, error["step"])))[0].update(members)
    return [
        _Told([words.handling(members, error, step)], [*error["stack"][:2]], step)
        for members, error, step in list(alike.values())[:_MAX_EVENTS]
    ]


def _missing_gradients(ranks: list[int], cohort: Cohort) -> list[_Told]:
    if not (missing := history_of(cohort)["missing_gradients"]):
        return []
    return [_Told([words.missing_gradients(ranks, missing)], [*missing["stack"][:1]], missing["step"])]


def _unreduced(ranks: list[int], cohort: Cohort, peer: Cohort) -> list[_Told]:
    if (facts := _own_unreduced(cohort, peer)) is None:
        return []
    # What stands in for `forward` has made the loss, and then a framework has called backward.
    function, stack = facts["function"], facts["stack"][:1]
    maker = function if function and function["function"] != "forward" else None
    lines: list[Line] = [maker] if maker else [*stack, *filter(None, [function])]
    return [_Told([words.unreduced(ranks, facts, maker)], lines, facts["step"])]


def _own_unreduced(cohort: Cohort, peer: Cohort) -> Unreduced | None:
    """Ranks that have left out as many reductions are in step again, and a peer may never make any."""
    ours, theirs = history_of(cohort).get("unreduced"), history_of(peer).get("unreduced")
    if ours is None or "history" not in peer:
        return None
    return None if theirs and theirs["count"] >= min(ours["count"], _backwards(peer)) else ours


def _uneven_data(index: SnapshotIndex) -> list[_Told]:
    """Not if the ranks have done something new together since, as after DDP's `join`."""
    found = loops.uneven_data(index)
    if found is None or last_shared_departure(found.short[0], found.long[0]) > (found.epoch["end"] or 0):
        return []
    return [_Told([words.uneven_data(*found.ranks, found.epoch)], [*found.epoch["stack"][:1]], None)]


def _skipped(
    index: SnapshotIndex, ranks: list[int], cohort: Cohort, others: tuple[list[int], Cohort]
) -> list[_Told]:
    """A caught exception or a skipped pass, which may show only when the epoch ends."""
    peers, peer = others
    error, skip, fewer = _caught(cohort, peer), _skip(cohort, peer), _backwards(peer) - _backwards(cohort)
    sentences, lines = [], list[Line]()
    if error is not None:
        sentences.append(words.caught(ranks, error, _step_of(cohort, error["step"]), fewer, peers))
        lines += error["stack"][:1]
    if skip is not None:
        told, places = explain_departure(index, set(ranks), skip, error)
        sentences += [told, "" if error else words.behind(ranks, fewer, peers)]
        lines = [*places[:1], *lines, *places[1:]]
    first = error or skip
    return [_Told(sentences, lines, _step_of(cohort, first["step"]))] if first else []


def _caught(cohort: Cohort, peer: Cohort) -> Raised | None:
    """The latest that is the rank's own, and after which it fell behind or has just gone another way."""
    history = history_of(cohort)
    shared = {(_kind_of(each), each["step"]) for each in history_of(peer)["caught"]}
    own = [
        each
        for each in history["caught"]
        if (_kind_of(each), each["step"]) not in shared
        and not (history["handling"] and history["handling"]["text"] == each["text"])
        and not _has_ended_with(cohort, each)
    ]
    # Only the first skip is a departure.
    skipped = [each["step"] for each in _skips(cohort) if _backwards(cohort) < _backwards(peer)]
    recent = [each["step"] for each in own_departures(cohort, peer) if each["step"] + 1 >= history["step"]]
    for steps in (skipped, range(min(skipped), history["step"] + 1) if skipped else (), recent):
        if found := [each for each in own if each["step"] in steps]:
            return found[-1]
    return None


def _skip(cohort: Cohort, peer: Cohort) -> Departure | None:
    """Of a rank that has run fewer backwards, by a way that its peer never took."""
    theirs = set(map(_way_of, _skips(peer)))
    own = (each for each in _skips(cohort) if _way_of(each) not in theirs)
    return next(own, None) if _backwards(cohort) < _backwards(peer) else None


def _skips(cohort: Cohort) -> list[Departure]:
    """Where it left out a pass, and began the next round of its loop."""
    return [
        each
        for each in map(_as_seen_later, _departures(cohort))
        if each["turn"] == "known" and _is_a_pass(each["usual"]) and _can_begin_a_round(each["instead"])
    ]


def _as_seen_later(departure: Departure) -> Departure:
    """A skip in the very first round is taken for the pattern, and the second round departs from it."""
    if departure["step"] or departure["times"] > 1 or departure["turn"] != "new":
        return departure
    return {
        **departure,
        "turn": "known",
        "times": 0,
        "usual": departure["instead"],
        "instead": departure["usual"],
    }


def _is_a_pass(event: Event) -> bool:
    """Of training, or the `zero_grad` that comes with it."""
    return event["what"] in (ZERO_GRAD, FORWARD, BACKWARD) and not event["detail"]


def _can_begin_a_round(event: Event) -> bool:
    """A collective may, as when a skipping rank still reports its loss."""
    return event["what"] in (BATCH, ZERO_GRAD, FORWARD) or bool(event["group"])


def _backwards(cohort: Cohort) -> int:
    return history_of(cohort)["backward"]


def _departures(cohort: Cohort) -> list[Departure]:
    return history_of(cohort)["departures"]


def _identity_of(departure: Departure) -> object:
    return (
        departure["calls"],
        _way_of(departure),
        departure["turn"] == "sizes" and departure["instead"]["sizes"],
    )


def _way_of(departure: Departure) -> object:
    event = departure["instead"]
    return event["what"], event["detail"], event["group"], tuple(map(line_of, event["stack"]))


def _step_of(cohort: Cohort, step: int) -> int | None:
    """None in a program that does not train."""
    return step if _backwards(cohort) or history_of(cohort)["forward"] or step else None


def _kind_of(error: Raised) -> str:
    return error["text"].partition(":")[0]


def _has_ended_with(cohort: Cohort, error: Raised) -> bool:
    ending = cohort["ending"]
    return ending is not None and ending["text"].startswith(error["text"][:_TELLING_CHARACTERS])
