"""Diagnoses the job when it seems to hang, when its ranks have ended and when asked, and keeps the news."""

from __future__ import annotations

import asyncio
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable

from rankdbg.analysis import paused_hangs, standstill
from rankdbg.analysis.crashes import job_to_ask_about
from rankdbg.analysis.diagnosis import diagnose, with_world_and_task
from rankdbg.analysis.findings import Note
from rankdbg.common.formats.snapshots import FORMAT, Cohort, Finding, Report, Snapshot
from rankdbg.common.protocol.agent import Ending, Left
from rankdbg.common.system.faults import Faults
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.hub.core import readings
from rankdbg.hub.core.allocations import Allocations
from rankdbg.hub.core.exit_log import ExitLog
from rankdbg.hub.core.hang_detector import Abort, Announce, Command, HangDetector, TakeSample, TakeSnapshot
from rankdbg.hub.core.measures import LatestMeasures
from rankdbg.hub.core.model import Process
from rankdbg.hub.core.session import Session
from rankdbg.hub.server.collector import Collector
from rankdbg.hub.server.control import Control
from rankdbg.hub.server.events import Events
from rankdbg.hub.server.sampler import Sampler
from rankdbg.hub.server.scenes import Scenes
from rankdbg.report.excerpts import add_sources

_SECONDS_OF_A_LOOK = 1.0
_SECONDS_OF_A_GLANCE = 0.4
_SECONDS_BETWEEN_GLANCES = 2.0
_SECONDS_FOR_SLURM = 60.0  # it gives a job 30 to end, and is asked every 10 at least
_SECONDS_OF_SLURMS_ANSWER = 0.5
_RANKS_IN_A_LARGE_JOB = 256
_MAX_FINDINGS = 100


class Findings:
    def __init__(
        self,
        session: Session,
        allocations: Allocations,
        sampler: Sampler,
        collector: Collector,
        scenes: Scenes,
        read_source: Callable[[str], Awaitable[str]],
        control: Control,
        events: Events,
        faults: Faults,
    ) -> None:
        self._report = _report_of([], None)
        self.measures = LatestMeasures()
        self.has_aborted = False
        self.on_change: list[Callable[[], None]] = []
        self._session = session
        self._allocations = allocations
        self._sampler = sampler
        self._collector = collector
        self._scenes = scenes
        self._read_source = read_source
        self._control = control
        self._events = events
        self._tasks = BackgroundTasks("Explaining a rank's end", faults)
        self._detector = HangDetector(session, time.monotonic)
        self._exits = ExitLog()
        # Whether these mean anything is known only once the job has succeeded or failed.
        self._undecided: deque[dict[int, Cohort]] = deque(maxlen=_MAX_FINDINGS)
        self._before_a_timeout: Snapshot | None = None
        self._failed_helpers: deque[Snapshot] = deque(maxlen=_MAX_FINDINGS)
        self._ended_worlds: list[tuple[set[Process], Snapshot]] = []  # for `why`
        self._notes_of_checks: list[Note] = []
        self._announced = -1, self._report  # the latest unasked look, and the session's epoch then
        self._is_over = False
        self._glanced_at = -_SECONDS_BETWEEN_GLANCES

    @property
    def report(self) -> Report:
        return self._with_measures(self._report)

    def _with_measures(self, report: Report) -> Report:
        culprits = {rank for each in report["findings"] for rank in each["ranks"]}
        return {**report, **self.measures.for_a_report(culprits)}

    # How ranks end

    def on_hello(self) -> None:
        """A process that comes after all ranks have ended belongs to a new launch."""
        table, ended = self._session.table, self._exits.of_rank
        if ended and not table.live_ranks() and table.ranks.keys() <= ended.keys():
            self._conclude_early(self._exits.take_all())

    def conclude_ended_worlds(self) -> None:
        """Those that others outlive. Their labels may be used again before the job is over."""
        table = self._session.table
        is_outlived = table.helpers or any(rank.is_in_a_notebook for rank in table.ranks.values())
        for block in table.worlds.blocks() or ([frozenset(table.ranks)] if is_outlived else []):
            ranks = block & table.ranks.keys()
            has_ended = not any(table.ranks[rank].alive for rank in ranks)
            if has_ended and (records := self._exits.take_if_complete(ranks)):
                self._ended_worlds = [
                    *self._listed_ended_worlds(),
                    ({table.ranks[rank] for rank in ranks}, self._conclude_early(records)),
                ]

    def _listed_ended_worlds(self) -> list[tuple[set[Process], Snapshot]]:
        listed = set(self._session.table.ranks.values())
        return [(ranks, snapshot) for ranks, snapshot in self._ended_worlds if ranks <= listed]

    def _conclude_early(self, records: dict[int, Cohort]) -> Snapshot:
        if any(each["ending"] and each["ending"].get("may_be_owners") for each in records.values()):
            self._undecided.appendleft(records)
        snapshot = self._snapshot_of(records, has_job_failed=False)
        self._tasks.start(self._conclude_after_slurms_answer(snapshot))
        return snapshot

    async def _conclude_after_slurms_answer(self, snapshot: Snapshot) -> None:
        """Ranks that seem to have crashed may have been cancelled."""
        job, began = job_to_ask_about(snapshot), time.monotonic()
        # The job that we run in ourselves does not count as cancelled until we have ended.
        while (
            job not in ("", os.environ.get("SLURM_JOB_ID"))
            and self._allocations.may_turn_out_cancelled(job, began + _SECONDS_OF_SLURMS_ANSWER)
            and not self._is_over
            and time.monotonic() < began + _SECONDS_FOR_SLURM
        ):
            await asyncio.sleep(0.1)
        await self._conclude(snapshot)

    def _snapshot_of(self, records: dict[int, Cohort], has_job_failed: bool) -> Snapshot:
        return {**self._collector.of_ended_job(records), "has_job_failed": has_job_failed}

    def on_ending(self, process: Process, message: Ending) -> None:
        self._exits.on_ending(process, message)
        if message.get("waits"):
            self._scenes.on_failure(process, message, self._exits.first_failure_of(process))

    def on_left(self, process_id: str, process: Process | None, message: Left) -> None:
        for label, record in self._exits.on_left(process_id, process, message).items():
            if record["ending"] and record["ending"]["how"] == "exception":
                self._failed_helpers.append(self._collector.of_ended_job({label: record}))
            else:
                self._conclude_early({label: record})

    def on_passed_on(self, process_id: str) -> None:
        self._exits.on_passed_on(process_id)

    def on_recovered(self, process_id: str) -> None:
        self._exits.on_recovered(process_id)

    def on_nearly_overdue(self) -> None:
        async def glance() -> None:
            self._before_a_timeout = {**await self._look(_SECONDS_OF_A_GLANCE), "occasion": "timeout"}

        if time.monotonic() - self._glanced_at > _SECONDS_BETWEEN_GLANCES:
            self._glanced_at = time.monotonic()
            self._tasks.start(glance())

    async def conclude(self, has_failed: bool) -> None:
        """When the job is over. A helper's exception mostly passes on another failure, so it comes last.

        But it does explain why the job has failed, and why its ranks were then ended.
        """
        self._is_over = True
        await self._scenes.finish()
        await self._tasks.finish()
        is_unexplained = has_failed and not self._failed_helpers
        last, *earlier = [
            self._snapshot_of(records, is_unexplained) for records in (self._exits.of_rank, *self._undecided)
        ]
        await self._conclude(last)
        for snapshot in (*earlier, *self._failed_helpers) if has_failed else ():
            if not any(each["kind"] == "crash" for each in self._report["findings"]):
                await self._conclude(snapshot)

    async def _conclude(self, snapshot: Snapshot) -> None:
        endings = [each["ending"] for each in snapshot["cohorts"] if each["ending"]]
        if not endings or self._control.is_ending or self._control.was_interrupted:
            return
        report, earlier = await self._diagnose(snapshot), self._before_a_timeout
        if min(endings, key=lambda ending: ending["order"])["how"] == "timeout" and earlier is not None:
            hang = await self._diagnose(earlier)
            report = (
                hang if hang["findings"] else {**hang, "findings": report["findings"], "snapshot": snapshot}
            )
            for note in report["notes"]:
                self._events.note_once(note)
        await self._keep(report)

    # Hangs

    async def watch(self) -> None:
        """Carries out what the hang detector decides, until the job is being ended."""
        while not self._control.is_ending:
            await asyncio.sleep(self._detector.wake_at - time.monotonic())
            commands = deque(self._detector.advance())
            while commands and not self._control.is_ending:
                commands += await self._carry_out(commands.popleft())

    async def _carry_out(self, command: Command) -> list[Command]:
        match command:
            case TakeSample():
                return self._detector.on_samples(await self._sampler.take())
            case TakeSnapshot(readings, seconds):
                snapshot = await self._collector.of_live_job(readings, self._exits.of_rank, seconds)
                return self._detector.on_report(await self._diagnose(snapshot))
            case Announce(report, notes, pauses):
                for note in notes:
                    self._events.note_once(note)
                self._announced = self._session.epoch, report
                if (news := await self._keep(report)) and pauses:
                    self._session.stop_for_a_finding(news[0]["ranks"])
                    self._control.advance()
            case Abort():
                self.has_aborted = True
                self._control.terminate(quietly=True)
        return []

    # What others ask for

    async def why(self) -> Report:
        is_large = len(self._session.table.ranks) > _RANKS_IN_A_LARGE_JOB
        report = await self._diagnose(
            await self._look(_SECONDS_OF_A_GLANCE if is_large else _SECONDS_OF_A_LOOK)
        )
        if not report["findings"] and self._has_not_moved_since_a_hang(report):
            report = {**self._announced[1], "findings": self._announced[1]["findings"].copy()}
        for _, snapshot in self._listed_ended_worlds():
            ended = await self._diagnose(snapshot)
            if report["findings"]:
                report["findings"] += ended["findings"]
            elif ended["findings"]:
                report = ended
        for records in self._exits.of_failed_helpers():
            if not report["findings"]:
                report = await self._diagnose(self._collector.of_ended_job(records))
        report["findings"] += [
            each for each in self._report["findings"] if each["kind"] not in ("hang", "crash")
        ]
        await self._add_findings_sources(report)
        return self._with_measures(_with_notes(report, self._notes_of_checks))

    def _has_not_moved_since_a_hang(self, now: Report) -> bool:
        """A short look blames nobody for a wait on a file, and a pause may have stopped the ranks."""
        epoch, then = self._announced
        if epoch != self._session.epoch or not (then["findings"] and then["snapshot"] and now["snapshot"]):
            return False
        before, after = then["snapshot"], now["snapshot"]
        culprits = {rank for each in then["findings"] for rank in each["ranks"]}
        return standstill.still_holds(before, after) or paused_hangs.still_holds(before, after, culprits)

    async def add(self, finding: Finding) -> None:
        """One that a check has made."""
        snapshot = self._collector.of_ended_job({})
        await self._keep(_report_of([with_world_and_task(finding, snapshot)], snapshot))

    def add_note(self, note: Note) -> None:
        """One that a check has made."""
        self._notes_of_checks.append(note)
        _with_notes(self._report, [note])
        self._events.note_once(note.text)
        for tell in self.on_change:
            tell()

    async def _look(self, seconds: float) -> Snapshot:
        first, _ = await asyncio.gather(self._sampler.take(), asyncio.sleep(seconds))
        second = await self._sampler.take()
        both = readings.updated(readings.updated({}, first), second)
        snapshot = await self._collector.of_live_job(both, self._exits.of_rank, seconds * 0.9)
        return {**snapshot, "occasion": "overdue" if self._detector.is_overdue_on_device(second) else "asked"}

    async def _diagnose(self, snapshot: Snapshot) -> Report:
        await add_sources(snapshot, self._read_source)
        if cancelled := self._allocations.cancelled():
            snapshot["cancelled"] = cancelled
        return diagnose(snapshot)

    async def _add_findings_sources(self, report: Report) -> None:
        if report["snapshot"] is not None:
            lines = [line for each in report["findings"] for line in each["where"]]
            await add_sources(report["snapshot"], self._read_source, lines)

    async def _keep(self, report: Report) -> list[Finding]:
        """Announces the findings that are new, and returns them."""
        kept = self._report
        known = list(map(_identity_of, kept["findings"]))
        news = [each for each in report["findings"] if _identity_of(each) not in known]
        if not news or len(known) > _MAX_FINDINGS:
            return []
        kept["findings"] += news
        if kept["snapshot"] is None or not kept["snapshot"]["cohorts"]:
            self._report = kept = _with_notes({**report, "findings": kept["findings"]}, self._notes_of_checks)
        await self._add_findings_sources(kept)
        sources = kept["snapshot"]["sources"] if kept["snapshot"] else None
        self._events.tell({"event": "findings", "findings": news, "sources": sources})
        for tell in self.on_change:
            tell()
        return news


def _with_notes(report: Report, notes: list[Note]) -> Report:
    report["notes"] = [*report["notes"], *(note.text for note in notes)]
    report["note_codes"] = [*report.get("note_codes", ()), *(note.code for note in notes)]
    return report


def _identity_of(finding: Finding) -> object:
    """A hang's cause may be told more exactly later, and it is still the same hang."""
    cause = finding["kind"] if finding["kind"] in ("hang", "crash") else (finding["kind"], finding["cause"])
    return cause, finding["ranks"], finding["where"], finding.get("task")


def _report_of(findings: list[Finding], snapshot: Snapshot | None) -> Report:
    return {"format": FORMAT, "findings": findings, "notes": [], "note_codes": [], "snapshot": snapshot}
