"""Hangs on a lock or a file, and ranks that all stand still outside any collective."""

from __future__ import annotations

from collections.abc import Iterator

from rankdbg.analysis import stalls
from rankdbg.analysis.findings import Note, Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex, ranks_of, top_of
from rankdbg.analysis.wording import blockers as words
from rankdbg.analysis.wording import hangs as waits
from rankdbg.common.formats.snapshots import Cause, Cohort, Snapshot, users_frames
from rankdbg.common.protocol.blockers import AWAITED_FILES, LOCKS, BlockerKind, Holder

_MAX_NOTES = 3
_MAY_NEVER_END = ("child", "network", "poll", "sleep", "unknown")  # worth a note, though they may be healthy
_FROM_OUTSIDE = ("input", "network", "child", "nothing")


def lock_held_in_a_call(index: SnapshotIndex) -> Results:
    """A rank holds a lock while it waits for ranks that wait for that lock."""
    for cohort in filter(stalls.is_still, index.cohorts):
        for holder in _holders_of(cohort):
            group = index.graph.group_of.get(holder.get("rank", -1))
            if group is not None and not ranks_of(cohort).isdisjoint(group.missing):
                alike = [each for each in index.cohorts if _path_of(each) == _path_of(cohort)]
                found = stalls.stalls_of(index, ranks_of(*alike))
                sentences = [
                    words.held_in_a_call(holder["rank"]),
                    waits.waits(index, group),
                    *waits.stalls(found),
                ]
                lines = [*index.lines_of(group), *found[0][1].lines]
                yield finding("hang", "lock-cycle", [holder["rank"]], sentences, lines)
                return


def nobody_waits(index: SnapshotIndex) -> Results:
    still = list(filter(stalls.is_still, index.cohorts))
    gone = ranks_of(*(each for each in index.cohorts if each["state"] == "exited"))
    are_all_still = bool(still) and len(ranks_of(*still)) + len(gone) == len(index.of_rank)
    # A short look cannot tell a wait that is about to end from one that never does.
    if not are_all_still or index.occasion != "overdue" or not all("blocker" in each for each in still):
        yield from _notes(index, still)
        return
    causes = [_cause_of(index, each) for each in still]
    found = stalls.stalls_of(index, ranks_of(*still))
    if (cause := _cause_of_all(causes)) is not None:
        stuck = [each for each, its in zip(still, causes, strict=True) if its == cause]
        holders = {each["rank"] for cohort in stuck for each in _holders_of(cohort) if "rank" in each}
        culprits = holders or ranks_of(*stuck)
        found.sort(key=lambda each: each[0].isdisjoint(ranks_of(*stuck)))
        sentences = [*waits.stalls(found), words.have_exited(gone), words.advice(cause)]
        yield finding("hang", cause, culprits, sentences, [line for _, each in found for line in each.lines])
    elif _is_worth_a_note(index, still):
        yield Note("standstill", words.standstill(waits.stalls(found)))
    else:
        yield from _notes(index, still)


def still_holds(then: Snapshot, now: Snapshot) -> bool:
    """Whether the ranks of a standstill all wait for the same things still, or have since been paused."""
    before, after = SnapshotIndex(then).of_rank, SnapshotIndex(now).of_rank

    def is_unchanged(old: Cohort, new: Cohort | None) -> bool:
        if new is None or new["state"] != "running":
            return new is not None and new["state"] == "stopped"
        path = _path_of(new)
        return path == _path_of(old) if path else top_of(new["stack"]) == top_of(old["stack"])

    blocked = [rank for rank, cohort in before.items() if "blocker" in cohort]
    was_a_standstill = bool(blocked) and not any(each["wait"] for each in before.values())
    return was_a_standstill and all(is_unchanged(before[rank], after.get(rank)) for rank in blocked)


def _notes(index: SnapshotIndex, still: list[Cohort]) -> Iterator[Note]:
    if still:
        yield Note("nobody-waits", waits.NOBODY_WAITS)
    for cohort in still[:_MAX_NOTES]:
        yield Note("still-rank", waits.stall(ranks_of(cohort), stalls.stall_of(index, cohort)))


def _cause_of_all(causes: list[Cause | None]) -> Cause | None:
    """A wait that no rank can end is a hang whatever the others do. Any other needs all to be stuck."""
    certain: tuple[Cause, ...] = ("held-lock", "full-pipe")
    possible: tuple[Cause, ...] = ("stale-lock", "lock", "awaited-file") if all(causes) else ()
    return next((each for each in (*certain, *possible) if each in causes), None)


def _cause_of(index: SnapshotIndex, cohort: Cohort) -> Cause | None:
    """None if the wait may well end."""
    blocker, holders = cohort["blocker"], _holders_of(cohort)
    kind = blocker["kind"]
    if stalls.excuse_of(index, cohort) or cohort.get("device") == "busy":
        return None
    if kind in LOCKS and holders:
        return None if any(_may_let_go(index, each) for each in holders) else "held-lock"
    if kind == "lock-file" and "holders" in blocker:  # the kernel's lock has a holder, even if we see none
        return None if blocker.get("is_job_busy") else "stale-lock"
    if kind == "full-pipe":
        return kind
    # A script on its own may wait for anything, and so may a rank whose worker is at work.
    if not _is_distributed(index, cohort) or any(users_frames(each["stack"]) for each in cohort["workers"]):
        return None
    if kind in AWAITED_FILES and not blocker.get("is_job_busy"):
        return "awaited-file"
    return "lock" if kind == "thread" else None


def _may_let_go(index: SnapshotIndex, holder: Holder) -> bool:
    cohort = index.of_rank.get(holder.get("rank", -1))
    if cohort is None:
        return "rank" in holder  # of another world, which is judged by itself
    is_excused = stalls.excuse_of(index, cohort) or cohort.get("device") == "busy"
    return bool(is_excused) or _kind_of(cohort) in _FROM_OUTSIDE


def _is_worth_a_note(index: SnapshotIndex, still: list[Cohort]) -> bool:
    kinds = set(map(_kind_of, still))
    if not kinds.isdisjoint(LOCKS):
        return True
    is_idle = any(stalls.excuse_of(index, each) or not _is_distributed(index, each) for each in still)
    return not is_idle and kinds <= {*_MAY_NEVER_END, *AWAITED_FILES, "thread"}


def _is_distributed(index: SnapshotIndex, cohort: Cohort) -> bool:
    """A process that serves calls, such as a Ray actor, runs none of the user's code between them."""
    top = top_of(cohort["stack"])
    has_peers = len(index.of_rank) > 1 and not cohort["blocker"].get("is_independent")
    return has_peers and top is not None and not top["library"]


def _kind_of(cohort: Cohort) -> BlockerKind:
    return cohort["blocker"]["kind"] if "blocker" in cohort else "unknown"


def _path_of(cohort: Cohort) -> str | None:
    return cohort["blocker"].get("path") if "blocker" in cohort else None


def _holders_of(cohort: Cohort) -> list[Holder]:
    return cohort["blocker"].get("holders", []) if "blocker" in cohort else []
