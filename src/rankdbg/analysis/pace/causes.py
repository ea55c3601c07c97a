"""Says why a world is slow. It takes two rounds, since only a few ranks are asked for their stacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from statistics import median_low

from rankdbg.analysis.findings import finding
from rankdbg.analysis.pace import links, profiles
from rankdbg.analysis.pace import wording as words
from rankdbg.analysis.pace.lateness import (
    ALMOST_ALWAYS,
    LEAST_SHARE,
    MOSTLY,
    OUTLIER,
    Lateness,
    LateStep,
    Table,
    lateness_in,
    table_of,
    worked,
)
from rankdbg.analysis.pace.profiles import Node
from rankdbg.common.formats.snapshots import Cause, Finding, users_frames
from rankdbg.common.protocol.messages import Frame
from rankdbg.common.protocol.pace import StepTime, Timings

LEAST_STEPS = 10
_MOST_OF_IT = 0.6  # of the delay, for a cause to explain it
_LEAST_SAMPLES = 6
_LEAST_PAUSES = 4  # steps with a collection or a compilation
_FAINT = 0.02  # of a step
_LARGER = 1.1
_STARVED, _LEAST_LOADING = 0.4, 10_000  # of a step, and in microseconds
_COMPILING = 0.25  # of the time

# Each part of a step that is timed by itself, and whether it counts though it comes only now and then.
_PARTS: list[tuple[Cause, str, bool]] = [
    ("garbage-collection", "collecting", True),
    ("recompilation", "compiling", True),
    ("slow-loader", "loading", False),
]


@dataclass
class Suspicion:
    """What the timings alone show."""

    cause: Cause | None  # None if the stacks must tell
    ranks: set[int]
    lateness: Lateness | None  # None if all ranks are slow alike
    is_faint: bool = False  # the steps vary as much as the delay, so only a line can confirm it

    def samples_wanted(self, table: Table) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """The steps for each late rank, and for each punctual one."""
        if self.lateness is None:
            return {min(self.ranks): [each.step for each in table[min(self.ranks)]]}, {}
        late: dict[int, list[int]] = {}
        punctual: dict[int, list[int]] = {}
        for step in self.lateness.late:
            late.setdefault(step.rank, []).append(step.time.step)
            punctual.setdefault(step.peer, []).append(step.time.step)
        return late, punctual


class Inquiry:
    def __init__(self, timings: Mapping[int, Timings], hosts: Mapping[int, str]) -> None:
        self.table = table_of(timings)
        self.steps = [each.step for each in next(iter(self.table.values()), [])]
        self.is_on_a_device = any(each["is_on_a_device"] for each in timings.values())
        self._timings = timings
        self._hosts = hosts
        self.suspicion = self._suspect() if self.steps else None

    def _suspect(self) -> Suspicion | None:
        alike: dict[str | None, Table] = {}
        for rank, row in self.table.items():
            if (peers := self._timings[rank]["peers"]) != "":
                alike.setdefault(peers, {})[rank] = row
        found = filter(None, (self._straggler(table) for table in alike.values() if len(table) > 1))
        worst = max(found, key=lambda each: each.lateness.delay if each.lateness else 0, default=None)
        faint = filter(None, (_faintly_late(table) for table in alike.values() if len(table) > 1))
        return worst or _of_all(self.table) or next(faint, None)

    def _straggler(self, table: Table) -> Suspicion | None:
        lateness = lateness_in(table)
        is_usual = len(lateness.late) >= MOSTLY * len(self.steps)
        for cause, part, may_be_rare in _PARTS:
            explained = lateness.only(partial(_is_down_to, part))
            least = _LEAST_PAUSES if may_be_rare else MOSTLY * len(self.steps)
            if len(explained.late) >= least and explained.is_costly:
                return Suspicion(cause, _culprits(explained), explained)
        if is_usual and (usual := _without_outliers(lateness)).is_costly:
            return Suspicion("uneven-batches" if _has_more_to_do(usual) else None, _culprits(usual), usual)
        return self._crowded(table) if any(row[-1].queued for row in table.values()) else None

    def is_anybody_late(self) -> bool:
        """For whatever reason."""
        lateness = lateness_in(self.table, counts_the_queue=True)
        return lateness.is_costly and len(lateness.late) >= MOSTLY * len(self.steps)

    def _crowded(self, table: Table) -> Suspicion | None:
        """Ranks that share the same cores are all as crowded as each other, whoever happens to be late."""
        if len({self._cores_of(rank) for rank in table}) < 2:
            return None
        lateness = lateness_in(table, counts_the_queue=True)
        ranks = lateness.regulars(ALMOST_ALWAYS)
        lateness = lateness.only(lambda step: step.rank in ranks)
        is_the_queues = lateness.extra(attrgetter("queued")) >= _MOST_OF_IT * lateness.delay
        is_telling = is_the_queues and lateness.is_costly and self._stands_apart(lateness)
        return Suspicion("busy-host", ranks, lateness) if is_telling else None

    def _cores_of(self, rank: int) -> tuple[str, str]:
        return self._hosts[rank], self._timings[rank]["cores"]

    def _stands_apart(self, lateness: Lateness) -> bool:
        return all(self._cores_of(step.rank) != self._cores_of(step.peer) for step in lateness.late)

    def conclude(self, extra: Node, in_a_worker: Frame | None = None) -> Finding | None:
        """`extra` holds the samples that the suspicion wanted."""
        suspicion = self.suspicion
        found = suspicion and self._explain(suspicion, extra, in_a_worker)
        return found or (links.slow_link(self._timings, self.table) if self.steps else None)

    def _explain(self, suspicion: Suspicion, extra: Node, in_a_worker: Frame | None) -> Finding | None:
        cause, ranks, lateness = suspicion.cause, suspicion.ranks, suspicion.lateness
        if lateness is None:
            assert cause is not None
            return self._alike(cause, ranks, extra, in_a_worker)
        path = profiles.heaviest_path(extra, _MOST_OF_IT * lateness.delay)
        least = LEAST_SHARE * sum(step.time.total for step in lateness.late)
        if cause is None and (own := profiles.own_line(extra, max(least, lateness.delay / 3))):
            cause, path = "slow-line", own
        elif not suspicion.is_faint:
            cause = cause or self._by_the_stacks(lateness, path, extra)
        if cause is None:
            return None
        ranks = {step.rank for step in lateness.late} if suspicion.is_faint else ranks
        frames = [each.frame for each in path if each.frame] if cause in words.WITH_A_LINE else []
        in_its_line = min(path[-1].extra, lateness.delay) if path else 0
        hosts = sorted({self._hosts[rank] for rank in ranks})
        sentences = [
            words.keeps_waiting(ranks, lateness),
            *words.because(cause, ranks, lateness, frames, in_its_line, hosts),
            words.worker(in_a_worker),
            words.MAY_BE_A_SYNC * (cause == "slow-line" and self.is_on_a_device),
        ]
        return finding("slow", cause, ranks, sentences, [in_a_worker, *_lines(frames)], self.steps[-1])

    def _by_the_stacks(self, lateness: Lateness, path: list[Node], root: Node) -> Cause | None:
        """A slower processor lengthens every line, and so most the one that is most of the step anyway."""
        if path and path[-1].samples >= _LEAST_SAMPLES:
            line = path[-1]
            is_its_own = line.late >= 2 * line.punctual
            is_a_part = line.punctual <= _MOST_OF_IT * root.punctual and line.extra >= 0.8 * root.extra
            has_the_evidence = line.samples >= 10 * _LEAST_SAMPLES and bool(lateness.regulars(ALMOST_ALWAYS))
            if is_its_own or (is_a_part and has_the_evidence):
                return "slow-line"
        has_its_own_processor = self.is_on_a_device or self._stands_apart(lateness)
        would_show_a_line = root.samples * lateness.delay >= _LEAST_SAMPLES * max(root.late, 1)
        is_sure = has_its_own_processor and would_show_a_line and lateness.regulars(ALMOST_ALWAYS)
        return "slow-device" if is_sure else None

    def _alike(self, cause: Cause, ranks: set[int], root: Node, in_a_worker: Frame | None) -> Finding:
        row = self.table[min(ranks)]
        spent = sum(each.loading if cause == "slow-loader" else each.compiling for each in row)
        frames = [each.frame for each in profiles.heaviest_path(root, _MOST_OF_IT * spent) if each.frame]
        sentences = [*words.all_alike(cause, ranks, spent, row, frames), words.worker(in_a_worker)]
        return finding("slow", cause, ranks, sentences, [in_a_worker, *_lines(frames)], self.steps[-1])


def _faintly_late(table: Table) -> Suspicion | None:
    lateness = lateness_in(table, share=_FAINT)
    ranks = lateness.regulars()
    lateness = lateness.only(lambda step: step.rank in ranks)
    return Suspicion(None, ranks, _without_outliers(lateness), is_faint=True) if lateness.late else None


def _is_down_to(part: str, step: LateStep) -> bool:
    return step.extra(attrgetter(part)) >= _MOST_OF_IT * step.extra(worked)


def _without_outliers(lateness: Lateness) -> Lateness:
    """A checkpoint among the late steps would outweigh what they usually spend their time on."""
    usual = median_low(step.extra(worked) for step in lateness.late)
    return lateness.only(lambda step: step.extra(worked) <= OUTLIER * usual)


def _culprits(lateness: Lateness) -> set[int]:
    return lateness.regulars() or {step.rank for step in lateness.late}


def _has_more_to_do(lateness: Lateness) -> bool:
    """Attention grows with the square of the length."""
    sizes = [(step.time.elements, step.peers_time.elements) for step in lateness.late]
    if sum(own >= _LARGER * theirs > 0 for own, theirs in sizes) < ALMOST_ALWAYS * len(sizes):
        return False
    more = sum(own for own, _ in sizes) / sum(theirs for _, theirs in sizes)
    return lateness.delay <= (1.25 * more**2 - 1) * sum(worked(step.peers_time) for step in lateness.late)


def _of_all(table: Table) -> Suspicion | None:
    """What is slow with no need for a comparison."""
    if ranks := {rank for rank, row in table.items() if _keeps_compiling(row)}:
        return Suspicion("recompilation", ranks, None)
    ranks = {rank for rank, row in table.items() if _is_starved(row)}
    return Suspicion("slow-loader", ranks, None) if ranks else None


def _keeps_compiling(row: list[StepTime]) -> bool:
    often = sum(each.compiling > _COMPILING * each.total for each in row) >= _LEAST_PAUSES
    return often and sum(each.compiling for each in row) >= _COMPILING * sum(each.total for each in row)


def _is_starved(row: list[StepTime]) -> bool:
    starved = (each.loading - each.queued >= max(_STARVED * each.total, _LEAST_LOADING) for each in row)
    return sum(starved) >= MOSTLY * len(row)


def _lines(frames: list[Frame]) -> list[Frame]:
    """The user's, innermost first."""
    return users_frames(frames)[::-1][:2]
