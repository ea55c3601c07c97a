"""Follows the waits to their root."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set

from rankdbg.analysis import frameworks, histories, mismatch, stalls, ties
from rankdbg.analysis.findings import Note, Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex, ranks_of, top_of
from rankdbg.analysis.waits import WaitGroup, position_of, ranks_in
from rankdbg.analysis.wording import hangs as words
from rankdbg.analysis.wording.histories import guarded
from rankdbg.common.domain.collectives import JAX_SHUTDOWN, TRANSFERS
from rankdbg.common.formats.snapshots import Cause, Finding, Kind

_MAX_NOTES = 3
# Torch may record a call under the name of another of its family, as gloo does a reduce_scatter.
_FAMILIES = (("all_gather",), ("all_reduce", "reduce", "barrier"), ("broadcast",), ("all_to_all",))
_Describe = Callable[[SnapshotIndex, list[WaitGroup], Set[int]], list[str]]


def wait_cycle(index: SnapshotIndex) -> Results:
    if cycle := index.graph.cycles():
        yield _among(index, "wait-cycle", cycle, words.cycle)


def _among(index: SnapshotIndex, cause: Cause, groups: list[WaitGroup], describe: _Describe) -> Finding:
    """Where all wait, and some are at fault."""
    sides = [ties.side_of(index, group) for group in groups]
    judgement = ties.judge(index, sides)
    odd = [group for group in groups if group.ranks <= judgement.culprits]
    inside, callbacks = frameworks.explain(sides)
    sentences = [*judgement.sentences, *describe(index, groups, judgement.culprits), *inside]
    lines = [*callbacks, *judgement.lines, *(line for group in odd[:20] for line in index.lines_of(group))]
    return finding("hang", cause, judgement.culprits, sentences, lines, judgement.step)


def missing_ranks(index: SnapshotIndex) -> Results:
    roots = index.graph.roots()
    if absent := roots - index.of_rank.keys():
        yield finding("hang", "never-joined", absent, words.never_joined(index, absent), [])
    gone = {rank for rank in roots - absent if index.of_rank[rank]["state"] == "exited"}
    if gone:
        yield after_an_exit(index, gone, _waiting_for(index, gone), "hang")
    present = roots - absent - gone
    if stalled := {rank for rank in present if not stalls.excuse_of(index, index.of_rank[rank])}:
        yield _stalled_ranks(index, stalled)
    yield from excuses(index, present)


def excuses(index: SnapshotIndex, awaited: Iterable[int], waiting: str = "") -> Results:
    """A note for those of the awaited ranks that are not to blame. `waiting` says who awaits them."""
    alike: dict[tuple[stalls.Excuse, str], set[int]] = {}
    for ranks, cohort in index.cohorts_of(awaited):
        if excuse := stalls.excuse_of(index, cohort):
            alike.setdefault((excuse, str(top_of(cohort["stack"]))), set()).update(ranks)
    for (excuse, _), excused in list(alike.items())[:_MAX_NOTES]:
        yield Note(excuse, words.excuse(index, excuse, excused, waiting))


def after_an_exit(index: SnapshotIndex, gone: set[int], groups: list[WaitGroup], kind: Kind) -> Finding:
    """Either those who have gone left too early, or the few who stay make a call too many."""
    stay, first = ranks_in(groups), groups[0]
    guard = ties.guard_of(index, ties.side_of(index, first)) if len(stay) <= len(gone) else None
    has_cause_to_leave = histories.has_a_mishap(index.of_rank[min(gone)], index.of_rank[min(stay)], since=0)
    if (
        (len(stay) < len(gone) or guard)
        and not has_cause_to_leave
        and first.wait["op"] != "init_process_group"
    ):
        parted, place = mismatch.parting(index, stay, gone, position_of(first.wait))
        sentences = [
            *words.extra_call(index, stay, first, gone),
            guarded(stay, guard) if guard else "",
            parted,
        ]
        return finding(kind, "extra-call", stay, sentences, [*index.lines_of(first), guard, place])
    cohort = index.of_rank[min(gone)]
    top, last = top_of(cohort["stack"]), cohort["ops"][-1] if cohort["ops"] else None
    parted, place = mismatch.parting(index, gone, stay, position_of(first.wait))
    effect = words.waits(index, first) if kind == "hang" else words.failed_in(index, stay, first)
    return finding(
        kind, "early-exit", gone, [words.early_exit(gone, top, last), effect, parted], [top, last, place]
    )


def no_rank_missing(index: SnapshotIndex) -> Results:
    groups = index.graph.groups
    if not groups:
        return
    is_counted = bool(groups[0].wait["key"])
    ended = [group for group in groups if group.wait["op"] == JAX_SHUTDOWN]
    if ended and (stay := [group for group in groups if group not in ended]):
        yield _after_an_end(index, ranks_in(ended), stay)
    elif len(groups) > 1 and not is_counted:
        yield _among(index, "different-calls", groups, words.different_calls)
    elif sides := next(filter(None, (_unlike_calls_in(index, group) for group in groups)), None):
        yield _among(index, "different-calls", sides, words.different_calls)
    elif is_counted and any(index.of_rank[rank]["is_moving"] for rank in index.graph.group_of):
        yield Note("slow-call", words.slow_call(index))
    else:
        has_tags = {group.wait["op"] for group in groups} == set(TRANSFERS)
        yield finding("hang", "no-rank-missing", [], words.no_rank_missing(index, has_tags), [])


def _unlike_calls_in(index: SnapshotIndex, group: WaitGroup) -> list[WaitGroup]:
    """Calls from before an attach are counted, but may be in no log. Empty if they may fit together."""
    sides: dict[tuple[str, ...], WaitGroup] = {}
    for ranks, cohort in index.cohorts_of(group.ranks):
        wait = cohort["wait"] or group.wait
        if (family := next((each for each in _FAMILIES if wait["op"].startswith(each)), None)) is None:
            return []
        sides.setdefault(family, WaitGroup(wait)).ranks.update(ranks)
    return list(sides.values()) if len(sides) > 1 else []


def _after_an_end(index: SnapshotIndex, ended: set[int], groups: list[WaitGroup]) -> Finding:
    """Like `after_an_exit`, for ranks that cannot exit before the others do."""
    stay, lines = ranks_in(groups), index.lines_of(groups[0])
    if len(stay) < len(ended):
        return finding("hang", "extra-call", stay, words.extra_call(index, stay, groups[0], ended), lines)
    return finding(
        "hang", "early-exit", ended, [words.early_end(ended), *words.all_waits(index, groups)], lines
    )


def stuck_loader(index: SnapshotIndex) -> Results:
    if loading := [each for each in index.cohorts if stalls.is_still(each) and stalls.stuck_workers(each)]:
        culprits, stall = ranks_of(*loading), stalls.stall_of(index, loading[0])
        yield finding("hang", stall.cause, culprits, [words.stall(culprits, stall)], stall.lines)


def _stalled_ranks(index: SnapshotIndex, culprits: set[int]) -> Finding:
    found = stalls.stalls_of(index, culprits)
    first = _waiting_for(index, culprits)[0]
    parted, place = mismatch.parting(index, culprits, first.ranks, position_of(first.wait))
    sentences = [*words.stalls(found), *words.waits_for(index, culprits), parted]
    lines = [line for _, stall in found for line in stall.lines]
    return finding("hang", found[0][1].cause, culprits, sentences, [*lines, place])


def _waiting_for(index: SnapshotIndex, ranks: set[int]) -> list[WaitGroup]:
    return [group for group in index.graph.groups if not ranks.isdisjoint(group.missing)]
