"""Hangs on a GPU that no missing rank explains."""

from __future__ import annotations

from rankdbg.analysis import hangs, mismatch, stalls
from rankdbg.analysis.findings import Note, Results, finding
from rankdbg.analysis.majority import odd_ones_out
from rankdbg.analysis.snapshot_index import SnapshotIndex, line_of, ranks_of, top_of
from rankdbg.analysis.waits import ranks_in
from rankdbg.analysis.wording import devices as words
from rankdbg.analysis.wording.hangs import stalls as describe_stalls
from rankdbg.common.formats.snapshots import Cohort


def unfinished_call(index: SnapshotIndex) -> Results:
    """All ranks have begun a call, and it does not end. Any other rank waits behind them."""
    graph = index.graph
    begun = [group for group in graph.groups if not group.missing and group.wait.get("on_device")]
    ranks = ranks_in(begun)
    if not begun or not graph.roots() <= ranks or any(index.of_rank[rank]["is_moving"] for rank in ranks):
        return
    if (
        not begun[0].wait["key"]
        and len(graph.groups) > 1
        and any(each.wait["called_at"] for each in graph.groups)
    ):
        return  # seen from outside: some stand in a collective, and the others elsewhere
    if index.occasion == "asked":
        yield Note("busy-device", words.may_be_slow(index, begun))
    elif earlier := mismatch.finished_on_a_device(index):
        yield mismatch.explain(index, earlier[0], "hang", words.after_a_mismatch(index, begun[0]))
    else:
        lines = [line for group in begun for line in (*index.lines_of(group), group.wait["place"])]
        silent = [each for each in index.cohorts if each["holds_gil"]]
        lines += [top_of(each["stack"]) for each in silent]
        sentences = words.unfinished_call(index, begun, set(ranks_of(*silent)))
        yield finding("hang", "unfinished-call", [], sentences, lines)


def unseen_call(index: SnapshotIndex) -> Results:
    """No rank is known to wait, yet most stand still on a busy device: as in pynccl, or a graph's replay."""
    busy = list(filter(_waits_for_its_device, index.cohorts))
    others = [each for each in index.cohorts if each["state"] != "exited" and not _waits_for_its_device(each)]
    if not busy or len(ranks_of(*busy)) < len(ranks_of(*others)):
        return
    sides = _by_line(busy)
    waiting = words.waits_at(index, sides)
    if excused := [each for each in others if stalls.excuse_of(index, each)]:
        yield from hangs.excuses(index, ranks_of(*excused), waiting[0])
    elif index.occasion == "asked":
        yield Note("busy-device", words.may_be_a_long_kernel(waiting))
    elif others:
        found = stalls.stalls_of(index, ranks_of(*others))
        sentences = [*describe_stalls(found), *waiting, words.UNSEEN_CALL]
        lines = [line for _, stall in found for line in stall.lines]
        yield finding("hang", "unseen-call", ranks_of(*others), sentences, lines)
    else:
        odd = [sides[at] for at in odd_ones_out(dict(enumerate(sides)))]
        tops = [top_of(index.of_rank[min(ranks)]["stack"]) for ranks in odd or sides]
        culprits = {rank for ranks in odd for rank in ranks}
        yield finding("hang", "unseen-call", culprits, words.unseen_call(index, sides, odd), tops)


def _waits_for_its_device(cohort: Cohort) -> bool:
    return stalls.is_still(cohort) and cohort.get("device") == "busy"


def _by_line(cohorts: list[Cohort]) -> list[set[int]]:
    """The ranks that stand at each line, the fewest first."""
    sides: dict[object, set[int]] = {}
    for cohort in cohorts:
        top = top_of(cohort["stack"])
        sides.setdefault(top and line_of(top), set()).update(ranks_of(cohort))
    return sorted(sides.values(), key=len)
