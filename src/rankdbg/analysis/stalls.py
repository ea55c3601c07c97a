"""Why a rank that waits for no other rank stands still, or only seems to."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

from rankdbg.analysis.snapshot_index import SnapshotIndex, telling_frames, top_of
from rankdbg.common.domain import locks
from rankdbg.common.formats.snapshots import Cohort, users_frames
from rankdbg.common.protocol.blockers import Blocker
from rankdbg.common.protocol.messages import Frame, NamedStack

_WAITS_FOR_RAY = re.compile(  # as FILE:FUNCTION
    r"/ray/(_private/worker\.py:(get|wait)$|_private/object_ref_generator\.py:|data/|dag/|experimental/|util/client/)"
)

Excuse = Literal["paused-rank", "lost-rank", "slow-rank", "remote-work", "busy-device", "busy-holder"]


class HelperAt(NamedTuple):
    name: str
    top: Frame


@dataclass
class Stall:
    """Ranks whose stalls are equal share a sentence."""

    cause: Literal["stall", "stuck-loader", "stuck-kernel", "gil", "lock"]
    top: Frame | None  # None if the stack cannot be read
    lines: list[Frame] = field(compare=False)  # to look at
    helpers: list[HelperAt] = field(default_factory=list)  # the workers or threads that it may wait for
    op: str = ""  # the call that it waits in
    inside: Frame | None = None  # the library's frame that it stands in
    blocker: Blocker | None = None
    native: list[Frame] = field(default_factory=list)


def excuse_of(index: SnapshotIndex, cohort: Cohort) -> Excuse | None:
    """Why waiting for these ranks is no hang."""
    if cohort["state"] == "stopped":
        return "paused-rank"
    if cohort["state"] == "lost":
        return "lost-rank"
    if cohort["is_moving"]:
        return "slow-rank"
    if _waits_for_ray(cohort):
        return "remote-work"
    if "blocker" in cohort and any(each["is_moving"] for each in cohort["blocker"].get("holders", ())):
        return "busy-holder"
    # A short look cannot tell a long kernel from one that never ends.
    return "busy-device" if index.occasion == "asked" and cohort.get("device") == "busy" else None


def is_still(cohort: Cohort) -> bool:
    return cohort["state"] in ("running", "waiting") and not cohort["is_moving"]


def stuck_workers(cohort: Cohort) -> list[NamedStack]:
    if not any(frame["function"] in ("_try_get_data", "_get_data") for frame in cohort["stack"]):
        return []
    # An idle one stands in its queue.
    fetching = ("fetch", "<listcomp>")
    return [
        each
        for each in cohort["workers"]
        if users_frames(each["stack"]) or any(frame["function"] in fetching for frame in each["stack"])
    ]


def stall_of(index: SnapshotIndex, cohort: Cohort) -> Stall:
    top, wait = top_of(cohort["stack"]), cohort["wait"]
    if top is None:
        return Stall("stall", None, [])
    lines, innermost = telling_frames(cohort["stack"])[:2] or [top], cohort["stack"][0]
    if workers := _located(stuck_workers(cohort)):
        return Stall("stuck-loader", top, [*(each.top for each in workers), top], workers[:3])
    if cohort["holds_gil"]:
        return Stall("gil", top, lines, native=cohort.get("native", []))
    if cohort.get("device") == "busy":
        return Stall("stuck-kernel", top, lines)
    if wait is not None:
        return Stall("stall", top, lines, op=wait["op"])
    blocker = cohort.get("blocker")
    is_for_a_file = blocker is not None and "path" in blocker
    if not is_for_a_file and locks.waits_for_a_thread(innermost["file"], index.source(innermost)):
        threads = _located(cohort["threads"])
        return Stall("lock", top, [top, *(each.top for each in threads)], threads[:3])
    inside = None if innermost is top else innermost
    return Stall("stall", top, lines, inside=inside, blocker=blocker, native=cohort.get("native", []))


def stalls_of(index: SnapshotIndex, ranks: Iterable[int]) -> list[tuple[set[int], Stall]]:
    """Each distinct stall, with its ranks."""
    found: list[tuple[set[int], Stall]] = []
    for members, cohort in index.cohorts_of(ranks):
        stall = stall_of(index, cohort)
        if alike := next((those for those, other in found if other == stall), None):
            alike.update(members)
        else:
            found.append((set(members), stall))
    return found


def _waits_for_ray(cohort: Cohort) -> bool:
    """The work may be in a process that has no agent, so no evidence can show that there is none."""
    inside = takewhile(lambda frame: frame["library"], cohort["stack"])
    places = (f"{frame['file']}:{frame['function']}" for frame in inside)
    return cohort["wait"] is None and any(map(_WAITS_FOR_RAY.search, places))


def _located(helpers: list[NamedStack]) -> list[HelperAt]:
    return [HelperAt(each["name"], top) for each in helpers if (top := top_of(each["stack"]))]
