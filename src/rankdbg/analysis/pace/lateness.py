"""Who is late in which step.

All ranks leave a collective at about the same time. So the one that has worked longest between its waits is
the one that the others have waited for, and no clocks need agree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from rankdbg.common.protocol.pace import StepTime, Timings

WINDOW = 40
LEAST_SHARE = 0.1  # of a step
LEAST_MICROSECONDS = 2000
OUTLIER = 5  # times the usual
MOSTLY, ALMOST_ALWAYS = 0.6, 0.85  # of the steps

Table = dict[int, list[StepTime]]  # by rank, with the same steps for all


class LateStep(NamedTuple):
    """The latest rank of a step, beside one that was on time."""

    rank: int
    time: StepTime
    peer: int
    peers_time: StepTime
    late_ranks: list[int]

    def extra(self, part: Callable[[StepTime], int]) -> int:
        return part(self.time) - part(self.peers_time)


@dataclass
class Lateness:
    """Among ranks that do the same work."""

    table: Table
    late: list[LateStep]

    @property
    def steps(self) -> list[int]:
        return [each.step for each in next(iter(self.table.values()))]

    @cached_property
    def total(self) -> int:
        """A step that is long for some other reason, such as a checkpoint, counts as a usual one."""
        row, late = next(iter(self.table.values())), {step.time.step for step in self.late}
        usual = median_low(each.total for each in row)
        return sum(
            usual if each.total > OUTLIER * usual and each.step not in late else each.total for each in row
        )

    @cached_property
    def delay(self) -> int:
        return self.extra(worked)

    @cached_property
    def counts(self) -> Counter[int]:
        return Counter(rank for step in self.late for rank in step.late_ranks)

    def regulars(self, share: float = MOSTLY) -> set[int]:
        return {rank for rank, count in self.counts.items() if count >= share * len(self.steps)}

    def extra(self, part: Callable[[StepTime], int]) -> int:
        return sum(step.extra(part) for step in self.late)

    def only(self, is_kept: Callable[[LateStep], bool]) -> Lateness:
        return Lateness(self.table, list(filter(is_kept, self.late)))

    @property
    def is_costly(self) -> bool:
        """The others must really have waited, in this step or the next."""
        peers = Counter(step.peer for step in self.late).most_common(1)
        waited = sum(each.waited for rank, _ in peers for each in self.table[rank])
        return bool(self.late) and self.delay >= LEAST_SHARE * self.total and waited >= self.delay / 4


def worked(time: StepTime) -> int:
    return time.total - time.waited


def table_of(timings: Mapping[int, Timings]) -> Table:
    """The latest steps that all ranks have timed."""
    rows = {rank: {each[0]: each for each in timing["steps"]} for rank, timing in timings.items()}
    shared = sorted(set.intersection(*map(set, rows.values())))[-WINDOW:] if rows else []
    return {rank: [StepTime._make(row[step]) for step in shared] for rank, row in rows.items()}


def lateness_in(table: Table, counts_the_queue: bool = False, share: float = LEAST_SHARE) -> Lateness:
    """Time spent waiting for a core is the machine's noise, unless it `counts_the_queue`."""
    late, ranks = [], list(table)
    for times in zip(*table.values(), strict=True):
        work = list(map(worked, times))
        peer = sorted(range(len(work)), key=work.__getitem__)[len(work) // 4]
        own = work if counts_the_queue else [a - b.queued for a, b in zip(work, times, strict=True)]
        limit = work[peer] + share * max(times[peer].total, LEAST_MICROSECONDS / LEAST_SHARE)
        if places := [at for at, each in enumerate(own) if each >= limit]:
            latest = max(places, key=own.__getitem__)
            late_ranks = [ranks[at] for at in places]
            late.append(LateStep(ranks[latest], times[latest], ranks[peer], times[peer], late_ranks))
    return Lateness(table, late)
