"""Follows the Slurm jobs that the command starts: their state, their log and their end."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from dataclasses import dataclass
from itertools import filterfalse
from typing import Awaitable, Callable

from rankdbg.common.domain.claims import task_in
from rankdbg.common.protocol.relay import RelayToHub
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.node.command import tree
from rankdbg.node.slurm import slurm
from rankdbg.node.slurm.slurm import JobId

_LOG_SECONDS = 0.2
_COMPLETING_SECONDS = 5
_CHUNK_BYTES = 1 << 16
_UNKNOWN_STATUS = 125
_ENDING = ("COMPLETING", "CANCELLED")


@dataclass
class _Log:
    stream: int
    shown: int = 0  # bytes


class Batch:
    def __init__(
        self, to_hub: Callable[[RelayToHub], Awaitable[None]], show: Callable[[int, bytes], None]
    ) -> None:
        self._to_hub = to_hub
        self._show = show
        self._tasks = BackgroundTasks("Following Slurm")
        self._statuses: dict[JobId, int | None] = {}  # of those that were submitted
        self._known: set[JobId] = set()
        self._logs: dict[str, _Log] = {}  # by path; those that may still grow
        self._shown: dict[str, int] = {}  # of the others, which a later or requeued task may write again
        self._running: dict[JobId, dict[str, str]] = {}  # each task's number, with its nodes
        # What is cancelled while the command runs is the command's affair, so it alone gives the status.
        self._spares_all = True
        self._spared: set[str] = set()  # by number
        self.has_steps = False  # the command has called srun
        # Not a task's plain number, since the last task has that of the whole array.
        self._own = JobId(task_in(os.environ) or os.environ.get("SLURM_JOB_ID", ""))
        if self._own.number:
            self._watch(self._own)
        elif shutil.which("squeue"):
            self._tasks.start(self._look_for_allocations())
        self._tasks.start(self._follow_logs())

    @property
    def unfinished(self) -> list[JobId]:
        return [job for job, status in self._statuses.items() if status is None]

    @property
    def status(self) -> int:
        return next(filter(None, self._statuses.values()), 0)

    def running(self, has_command_ended: bool) -> dict[str, str]:
        """The number of each job or task on this cluster that the command runs things in, with its nodes."""

        def is_used(job: JobId) -> bool:
            return job in self._statuses or (not has_command_ended and (job != self._own or self.has_steps))

        jobs = (job for job in self._running if is_used(job) and not job.cluster)
        return {number: nodes for job in jobs for number, nodes in self._running[job].items()}

    def on_submitted(self, job: JobId) -> None:
        self._statuses[job] = None
        self._watch(job)

    def on_command_ended(self) -> None:
        async def ask_what_is_ending() -> None:
            answers = await asyncio.gather(*map(slurm.records_of, self.unfinished))
            if self._spares_all:
                records = (each for answer in answers for each in answer or ())
                self._spared.update(each["JobId"] for each in records if each["JobState"] in _ENDING)
                self._spares_all = False

        self._tasks.start(ask_what_is_ending())

    async def tell_how_allocations_ended(self) -> None:
        """Those of srun and salloc, whose ranks have not crashed if they were cancelled."""
        for job in self._running.keys() - {self._own, *self._statuses}:
            gives_up_at = time.monotonic() + _COMPLETING_SECONDS
            records = await slurm.records_of(job) or []
            while (
                any(each["JobState"] == "COMPLETING" for each in records) and time.monotonic() < gives_up_at
            ):
                await asyncio.sleep(0.5)
                records = await slurm.records_of(job) or []
            for each in records:
                if each["JobState"] == "CANCELLED":
                    await self._to_hub({"type": "slurm", "job": slurm.view_of(each)})

    async def cancel(self) -> None:
        """An allocation of srun's or salloc's ends with that process."""
        jobs, self._spares_all = self.unfinished, False
        for one in {job.cluster: job for job in jobs}.values():
            numbers = [job.number for job in jobs if job.cluster == one.cluster]
            if complaint := await slurm.ask("scancel", *one.options, *numbers):
                await self._to_hub({"type": "note", "text": complaint.strip()})

    def let_go(self) -> None:
        self._tasks.cancel()
        self._running.clear()
        self._statuses = {job: status or 0 for job, status in self._statuses.items()}

    def _watch(self, job: JobId) -> None:
        if job not in self._known:
            self._known.add(job)
            self._tasks.start(self._follow(job))

    async def _follow(self, job: JobId) -> None:
        submitted_at = changed_at = time.time()
        records: dict[str, slurm.Record] = {}  # by number. Slurm forgets an array's first tasks as it runs
        while True:
            answer = await slurm.records_of(job)
            if answer == [] or (answer is None and job not in self._statuses):
                break
            answer = sorted(answer or (), key=lambda each: int(each["JobId"]))
            news = [each for each in answer if each != records.get(each["JobId"])]
            if any(each["JobState"] != records.get(each["JobId"], {}).get("JobState") for each in news):
                changed_at = time.time()
            records.update((each["JobId"], each) for each in answer)
            if self._spares_all:
                self._spared.update(each["JobId"] for each in news if each["JobState"] == "CANCELLED")
            self._running[job] = {
                slurm.id_for_steps(each): each.get("NodeList", "")
                for each in records.values()
                if each["JobState"] == "RUNNING"
            }
            if job in self._statuses:
                self._mind_logs(
                    [*filter(slurm.is_over, news), *filterfalse(slurm.is_over, answer)], submitted_at
                )
            for each in news:
                await self._to_hub(
                    {"type": "slurm", "job": slurm.view_of(each, job.cluster, job in self._statuses)}
                )
            if answer and all(map(slurm.is_over, answer)):
                break
            # The controller serves the whole cluster, so ask less and less often.
            await asyncio.sleep(min(0.5 + (time.time() - changed_at) / 30, 10))
        self._running.pop(job, None)
        if job in self._statuses:
            self._statuses[job] = max(map(self._status_of, records.values()), default=_UNKNOWN_STATUS)

    def _status_of(self, record: slurm.Record) -> int:
        if record["JobState"] == "CANCELLED" and record["JobId"] in self._spared:
            return 0
        return slurm.status_of(record) if slurm.is_over(record) else _UNKNOWN_STATUS

    def _mind_logs(self, records: list[slurm.Record], submitted_at: float) -> None:
        """Those that have ended come first, so a file that several tasks share stays open."""
        for record in records:
            for stream, key in ((1, "StdOut"), (2, "StdErr")):
                path = record.get(key, "").replace("%N", record.get("BatchHost", ""))
                with contextlib.suppress(OSError):
                    # An earlier job's log stays until this one starts.
                    if record["JobState"] != "PENDING" and os.stat(path).st_mtime > submitted_at - 2:
                        log = self._logs.setdefault(path, _Log(stream, self._shown.get(path, 0)))
                        self._pass_on(path, log, is_complete=slurm.is_over(record))
                        if slurm.is_over(record):
                            self._shown[path] = self._logs.pop(path).shown

    def _pass_on(self, path: str, log: _Log, is_complete: bool) -> None:
        """While several tasks run, only whole lines, so that theirs do not run into each other."""
        is_alone = is_complete or sum(map(len, self._running.values())) < 2
        with contextlib.suppress(OSError), open(path, "rb") as file:
            log.shown = log.shown if os.fstat(file.fileno()).st_size >= log.shown else 0
            while data := os.pread(file.fileno(), _CHUNK_BYTES, log.shown):
                end = max(map(data.rfind, b"\r\n")) + 1
                if not (is_alone or end or len(data) == _CHUNK_BYTES):
                    break
                data = data if is_alone else data[: end or None]
                self._show(log.stream, data)
                log.shown += len(data)

    async def _follow_logs(self) -> None:
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            for path, log in self._logs.items():
                self._pass_on(path, log, is_complete=False)

    async def _look_for_allocations(self) -> None:
        """srun and salloc tell only their user which job is theirs. Slurm knows the session that asked."""
        seen: set[int] = set()
        for delay in tree.ever_longer_delays():
            await asyncio.sleep(delay)
            askers = {
                each.pid: each.session for each in tree.descendants() if each.name in ("srun", "salloc")
            }
            if askers.keys() - seen:
                fields = "JobID:30,AllocSID:30,BatchFlag:5"
                output = await slurm.ask("squeue", "-h", "-u", str(os.getuid()), "-O", fields)
                wanted = [[str(session), "0"] for session in askers.values()]
                ours = [row[0] for row in map(str.split, output.splitlines()) if row[1:] in wanted]
                for job in ours:
                    self._watch(JobId(job))
                if ours or delay > 1:
                    seen.update(askers)
