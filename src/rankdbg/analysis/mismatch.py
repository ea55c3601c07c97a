"""Calls that stand in the same position of the same group, and yet do not fit together."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from rankdbg.analysis import frameworks, ties
from rankdbg.analysis.findings import Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex, frames_from, line_of, rank_state, ranks_of
from rankdbg.analysis.waits import Position, logged_position, position_of
from rankdbg.analysis.wording import mismatches as words
from rankdbg.common.domain.collectives import Signature, parse_key, signature
from rankdbg.common.formats.snapshots import Cause, Cohort, Finding, Kind
from rankdbg.common.protocol.messages import LoggedOp

_CALLS_THAT_SHOW_RANKS_IN_STEP = 6
_MAX_FINDINGS = 3


@dataclass
class Row:
    """The calls that have been begun in one position."""

    position: Position
    calls: list[tuple[Cohort, LoggedOp]]

    @property
    def ranks(self) -> frozenset[int]:
        return ranks_of(*(cohort for cohort, _ in self.calls))

    @property
    def signatures(self) -> list[Signature]:
        return signatures_of([op for _, op in self.calls])

    @property
    def is_finished(self) -> bool:
        return all(op["finished"] for _, op in self.calls)


def signatures_of(ops: Sequence[LoggedOp]) -> list[Signature]:
    """The root counts only if all have logged it, which the log of a rank that has died may not."""
    has_roots = all("root" in op for op in ops)
    return [signature(op["op"], op["shapes"], op["dtype"], op["root"] if has_roots else None) for op in ops]


def calls_that_cannot_meet(index: SnapshotIndex) -> Results:
    waiting = index.graph.group_of.keys()
    for row in [each for each in unfinished(index) if not waiting.isdisjoint(each.ranks)][:_MAX_FINDINGS]:
        yield explain(index, row, "hang")


def unfinished(index: SnapshotIndex) -> list[Row]:
    """The first mismatch of each group that some rank has not got past."""
    rows = (row for row in _rows(index) if not row.is_finished)
    return _first_of_each_track(row for row in rows if len(set(row.signatures)) > 1)


def finished_on_a_device(index: SnapshotIndex) -> list[Row]:
    """The first in each group that ranks now wait on. NCCL compares nothing, and hangs in a later call."""
    tracks = {position_of(group.wait)[0] for group in index.graph.groups if group.wait.get("on_device")}
    rows = (row for row in _rows(index) if row.position[0] in tracks and row.is_finished)
    return _first_of_each_track(row for row in rows if len(set(map(_on_the_wire, row.signatures))) > 1)


def explain(index: SnapshotIndex, row: Row, kind: Kind, aftermath: str = "") -> Finding:
    ranks: dict[Signature, set[int]] = {}
    examples: dict[Signature, tuple[Cohort, LoggedOp]] = {}
    for fit, (cohort, op) in zip(row.signatures, row.calls, strict=True):
        ranks.setdefault(fit, set()).update(ranks_of(cohort))
        examples.setdefault(fit, (cohort, op))
    cause, sides = _cause_of(ranks.keys()), [ties.Side(ranks[fit], *examples[fit]) for fit in ranks]
    judgement = ties.judge(index, sides)
    culprits = judgement.culprits
    if culprits == row.ranks and cause != "op-mismatch":
        culprits = {
            rank for fit in ranks if not _is_as_usual(*examples[fit]) for rank in ranks[fit]
        } or culprits
    sides.sort(key=lambda side: (culprits.isdisjoint(side.ranks), min(side.ranks)))
    calls = [words.Side(ranks, op, cohort["stack"]) for ranks, cohort, op in sides if op]
    parted, place = parting(index, culprits, row.ranks - culprits, row.position)
    are_waiting = kind == "hang" and not row.is_finished
    inside, callbacks = frameworks.explain(sides)
    collision = words.mismatch(
        index, cause, calls, are_waiting, is_a_tie=culprits == row.ranks, is_in_a_framework=any(inside)
    )
    lines = [
        line
        for each in calls
        if each.ranks <= culprits
        for line in (each.op, *frames_from(each.op, each.stack)[1:2])
    ]
    sentences = [*judgement.sentences, *collision, *inside, aftermath, parted]
    places = [*callbacks, *judgement.lines, *lines, place]
    return finding(kind, cause, culprits, sentences, places, judgement.step)


def parting(
    index: SnapshotIndex, culprits: Set[int], others: Set[int], position: Position
) -> tuple[str, LoggedOp | None]:
    """Where the two sides began to make their calls from different lines, if that was before `position`."""
    others = others or set(sorted(culprits)[-1:])
    sides, (track, end) = [index.cohorts_of(ranks) for ranks in (culprits - others, others)], position
    if not all(sides) or parse_key(track).route:
        return "", None
    (our_ranks, our_cohort), (their_ranks, their_cohort) = sides[0][0], sides[1][0]
    ours, theirs = (
        {op["seq"]: op for op in each["ops"] if op["track"] == track} for each in (our_cohort, their_cohort)
    )
    first, in_step = None, 0
    for seq in sorted((seq for seq in ours.keys() & theirs.keys() if seq < end), reverse=True):
        is_alike = ties.site_of(ours[seq]) == ties.site_of(theirs[seq])
        first, in_step = (first, in_step + 1) if is_alike else (seq, 0)
        if in_step >= _CALLS_THAT_SHOW_RANKS_IN_STEP:
            break
    if first is None:
        return "", None
    return words.parting([(our_ranks, ours[first]), (their_ranks, theirs[first])]), ours[first]


def _rows(index: SnapshotIndex) -> list[Row]:
    """A call that is only queued is left out: what holds it up comes first, as it would on gloo."""
    calls: dict[Position, list[tuple[Cohort, LoggedOp]]] = {}
    for cohort in index.cohorts:
        state = rank_state(cohort)
        for op in cohort["ops"]:
            if op["track"] and not state.has_queued(op["op"], op["track"], op["seq"]):
                calls.setdefault(logged_position(op), []).append((cohort, op))
    return [Row(position, calls[position]) for position in sorted(calls)]


def _first_of_each_track(rows: Iterable[Row]) -> list[Row]:
    first: dict[str, Row] = {}
    for row in rows:
        first.setdefault(row.position[0], row)
    return list(first.values())


def _on_the_wire(fit: Signature) -> Signature:
    """An int32 and a float32 call give a wrong result, but move the same bytes."""
    width = re.search(r"\d+", fit.dtype)
    return fit._replace(dtype=width[0] if width else "8")


def _cause_of(fits: Set[Signature]) -> Cause:
    if len({fit.op for fit in fits}) > 1:
        return "op-mismatch"
    return "root-mismatch" if len({fit.root for fit in fits}) > 1 else "size-mismatch"


def _is_as_usual(cohort: Cohort, op: LoggedOp) -> bool:
    earlier = [each for each in cohort["ops"] if each["seq"] < op["seq"] and line_of(each) == line_of(op)]
    return bool(earlier) and len(set(signatures_of([*earlier, op]))) == 1
