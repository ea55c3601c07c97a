"""Whether a hang that was announced outlasts the pause that followed. A look at a paused rank blames nobody.

A rank that stood still and has since stopped has run a line. That is progress, unless it only polls.
"""

from __future__ import annotations

from collections.abc import Set

from rankdbg.analysis import stalls
from rankdbg.analysis.snapshot_index import SnapshotIndex, top_of
from rankdbg.common.formats.snapshots import Cohort, Line, Snapshot, users_frames
from rankdbg.common.protocol.blockers import AWAITED_FILES, LOCKS
from rankdbg.common.protocol.messages import Wait

_POLLING = ("poll", *AWAITED_FILES, *LOCKS)


def still_holds(before: Snapshot, after: Snapshot, culprits: Set[int]) -> bool:
    """Some ranks are paused, no culprit has got on, and the ranks that waited wait in the same calls."""
    then, now = SnapshotIndex(before), SnapshotIndex(after)
    waits = {rank: each["wait"] for rank, each in then.of_rank.items() if each["wait"]}
    if not waits or not culprits | waits.keys() <= then.of_rank.keys() & now.of_rank.keys():
        return False
    return (
        all(_still_waits(then.of_rank[rank], now.of_rank[rank], wait) for rank, wait in waits.items())
        and any(now.of_rank[rank]["state"] == "stopped" for rank in culprits | waits.keys())
        and all(_is_as_stuck(then, then.of_rank[rank], now.of_rank[rank]) for rank in culprits)
    )


def _still_waits(old: Cohort, new: Cohort, wait: Wait) -> bool:
    """The pause stops a rank that polls its call. Then only its log shows that the call is unfinished."""
    if new["state"] != "stopped":
        return new["wait"] == wait
    unfinished = ((op["track"], op["seq"]) for op in new["ops"] if not op["finished"])
    return new["progress"] == old["progress"] and (wait["key"], wait["seq"]) in unfinished


def _is_as_stuck(then: SnapshotIndex, old: Cohort, new: Cohort) -> bool:
    is_at_its_line = top_of(new["stack"]) == top_of(old["stack"])
    if new["state"] != "stopped":
        return is_at_its_line and stalls.is_still(new)
    if workers := stalls.stuck_workers(old):  # a DataLoader polls its queue
        return is_at_its_line and stalls.stuck_workers(new) == workers
    if "blocker" not in old or old["blocker"]["kind"] not in _POLLING:
        return False
    is_in_a_library = any(frame["library"] for frame in new["stack"][:1])
    return (is_at_its_line and is_in_a_library) or _is_in_its_loop(then, old, new)


def _is_in_its_loop(then: SnapshotIndex, old: Cohort, new: Cohort) -> bool:
    """A loop with a collective in it does not count, since that is the job's own."""
    frame = next((each for each in users_frames(old["stack"]) if "loop" in then.branches(each)), None)
    if frame is None:
        return False
    file, (first, last) = frame["file"], then.branches(frame)["loop"]

    def is_inside(place: Line) -> bool:
        return place["file"] == file and first <= place["line"] <= last

    calls = [*old["ops"], *(place for each in then.cohorts if each["wait"] for place in each["stack"])]
    return any(map(is_inside, new["stack"])) and not any(map(is_inside, calls))
