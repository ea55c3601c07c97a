"""A snapshot, arranged for questions."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from rankdbg.analysis.waits import RankState, WaitGraph, WaitGroup
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Branches, Cohort, Line, Snapshot, users_frames
from rankdbg.common.protocol.history import History, blank_history
from rankdbg.common.protocol.messages import Frame


class SnapshotIndex:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.cohorts = snapshot["cohorts"]
        self.occasion = snapshot.get("occasion", "overdue")
        self.of_rank = {rank: cohort for cohort in self.cohorts for rank in ranks_of(cohort)}

    @cached_property
    def graph(self) -> WaitGraph:
        states = {rank: rank_state(cohort) for rank, cohort in self.of_rank.items()}
        return WaitGraph(states, have_lasted=True)

    def by_world(self) -> list[SnapshotIndex]:
        """One for each world, and one for the processes that are in none."""
        worlds = [ranksets.parse(each) for each in self.snapshot.get("worlds", ())]
        if not worlds:
            return [self]
        return [
            self._restricted_to(ranks) for ranks in (*worlds, frozenset(self.of_rank).difference(*worlds))
        ]

    def source(self, place: Line) -> str:
        return self.snapshot["sources"].get(place["file"], {}).get(str(place["line"]), "")

    def branches(self, place: Line) -> Branches:
        return self.snapshot.get("branches", {}).get(place["file"], {}).get(str(place["line"]), {})

    def cohorts_of(self, ranks: Iterable[int]) -> list[tuple[list[int], Cohort]]:
        found: dict[int, tuple[list[int], Cohort]] = {}
        for rank in sorted(ranks):
            if (cohort := self.of_rank.get(rank)) is not None:
                found.setdefault(id(cohort), ([], cohort))[0].append(rank)
        return list(found.values())

    def lines_of(self, group: WaitGroup) -> list[Line]:
        """Where the group's call was made, and from where that function was called."""
        place = group.wait["called_at"] or group.wait["place"]
        return [place, *frames_from(place, self.of_rank[min(group.ranks)]["stack"])[1:2]] if place else []

    def _restricted_to(self, ranks: Iterable[int]) -> SnapshotIndex:
        cohorts: list[Cohort] = [
            {**cohort, "ranks": ranksets.spell(members)} for members, cohort in self.cohorts_of(ranks)
        ]
        return SnapshotIndex({**self.snapshot, "cohorts": cohorts, "worlds": []})


def ranks_of(*cohorts: Cohort) -> frozenset[int]:
    sets = [ranksets.parse(cohort["ranks"]) for cohort in cohorts]
    return sets[0] if len(sets) == 1 else frozenset().union(*sets)


def rank_state(cohort: Cohort) -> RankState:
    has_exited = cohort["state"] == "exited"
    return RankState(cohort["wait"], cohort["progress"], cohort.get("started", {}), has_exited)


def history_of(cohort: Cohort) -> History:
    """An empty one for ranks that keep none, or that were seen from outside."""
    return cohort.get("history") or blank_history()


def telling_frames(stack: list[Frame]) -> list[Frame]:
    """The user's, without the `main()` at the foot of the script."""
    frames = users_frames(stack)
    return frames[:-1] if [frame["function"] for frame in frames[-2:]] == ["main", "<module>"] else frames


def frames_from(place: Line, stack: list[Frame]) -> list[Frame]:
    """Empty unless the stack still stands at `place`."""
    frames = telling_frames(stack)
    return frames if frames and line_of(frames[0]) == line_of(place) else []


def top_of(stack: list[Frame]) -> Frame | None:
    return next(iter(users_frames(stack) or stack), None)


def line_of(place: Line) -> tuple[str, int]:
    return place["file"], place["line"]
