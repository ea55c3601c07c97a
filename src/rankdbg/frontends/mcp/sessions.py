"""A job that the server follows, with what has happened since the last answer."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from rankdbg.api import Job, JobStatus, RankdbgError
from rankdbg.frontends.mcp import answers

_MOST_NOTES = 8
_FIRST_BYTES, _LAST_BYTES = 1000, 2000
_SECONDS_FOR_A_VERDICT = 5


class Session:
    def __init__(
        self,
        job: Job,
        output: BinaryIO | None = None,
        variables: Mapping[str, str] | None = None,
        folder: str = "",
    ) -> None:
        """`output` is given for a job that the server has started."""
        self.job, self._folder = job, folder
        self.is_ours = output is not None
        self._output, self._read = output, 0
        self._environment = {**os.environ, **(variables or {})}
        self._news: deque[str] = deque(maxlen=_MOST_NOTES)
        self._awaited: list[int] = []  # the breakpoints that the job is running to
        self._expressions: Sequence[str] = ()  # for when it gets there
        self._has_a_finding = asyncio.Event()  # since the job was last let run
        self._listening = asyncio.create_task(self._listen())

    @property
    def has_ended(self) -> bool:
        return self.job.exit_status is not None or self._listening.done()

    async def close(self) -> None:
        try:
            await self.job.close()
        finally:
            self._listening.cancel()
            if self._output is not None:
                self._output.close()

    async def aim_at(self, place: str, expressions: Sequence[str]) -> None:
        added = [(await self.job.add_breakpoint(in_folder(place, self._folder))).id] if place else []
        await self._drop_the_breakpoints()
        self.expect(added, expressions)

    def expect(self, breakpoints: list[int], expressions: Sequence[str]) -> None:
        self._awaited, self._expressions = breakpoints, expressions
        self._has_a_finding.clear()

    async def wait(self, seconds: float) -> str:
        """If the time passes first, the next call takes the same wait up."""
        results = []
        with contextlib.suppress(TimeoutError):
            if (status := await self.job.wait_for_stop(seconds)) is not None and status.threads:
                if any(each.fatal or each.reason == "finding" for each in status.threads):
                    with contextlib.suppress(asyncio.TimeoutError):  # the verdict follows the stop
                        await asyncio.wait_for(self._has_a_finding.wait(), _SECONDS_FOR_A_VERDICT)
                await self._drop_the_breakpoints()
                expressions, self._expressions = self._expressions, ()
                results = [await self.evaluate(each, seconds) for each in expressions]
        return await self.answer(*results)

    async def evaluate(self, source: str, seconds: float, level: int = 0) -> str:
        try:
            groups = await self.job.evaluate(source, level=level, all_ranks=True, timeout=seconds)
        except TimeoutError:
            return f"`{source}` was interrupted after {seconds:g} s."
        return answers.values(f"`{source}`:", groups)

    async def answer(self, *results: str) -> str:
        job, status = self.job, await self.job.status()
        await asyncio.sleep(0)  # for the events that came with it
        if self.has_ended:
            known = "an unknown status" if job.exit_status is None else f"status {job.exit_status}"
            state, places = f"has ended, with {known}", []
            following = "`why`, or `run` it again" if self.is_ours else "`list_jobs` or `run`"
        elif job.is_stopped:
            state, places = "is stopped", [answers.places(status), await self._source_at(status)]
            step = "" if any(each.fatal for each in status.threads) else "`step`, "
            following = f"`evaluate`, `compare`, `why`, `stacks`, {step}`run_to` or `end_job`"
        elif not status.threads:
            state, places = "is running, and has no rank", []
            following = "`wait` for it, ask `why`, or `end_job`"
        else:
            state, places = "is running", [answers.places(status)]
            following = "`wait` for it, ask `why` or `stacks`, or `evaluate`, which pauses it"
        news = "\n".join(self._news)
        self._news.clear()
        parts = [f"Job {job.id} {state}.", *results, news, *places, self._new_output(), f"Next: {following}."]
        return answers.joined(parts, self._environment)

    async def _listen(self) -> None:
        async for event in self.job.events():
            if event.finding is not None:
                self._has_a_finding.set()
                lines = [f"  {each.file}:{each.line}" for each in event.finding.where[:3]]
                self._news.append("\n".join([f"Finding ({event.finding.kind}): {event.text}", *lines]))
            elif event.text:
                self._news.append(event.text)

    async def _drop_the_breakpoints(self) -> None:
        for number in self._awaited:
            with contextlib.suppress(RankdbgError):  # a person may have cleared it
                await self.job.remove_breakpoint(number)
        self._awaited = []

    async def _source_at(self, status: JobStatus) -> str:
        if place := status.focused and status.focused.place:
            with contextlib.suppress(RankdbgError):
                return answers.excerpt(await self.job.source(place.file, revision=place.revision), place.line)
        return ""

    def _new_output(self) -> str:
        """Whole lines of its start and its end. A launcher's traceback buries the error before it."""
        if self._output is None:
            return ""
        file = self._output.fileno()
        start, self._read = self._read, os.fstat(file).st_size

        def read(offset: int, size: int) -> str:
            return os.pread(file, size, offset).decode(errors="replace").replace("\r", "\n")

        if self._read - start <= _FIRST_BYTES + _LAST_BYTES:
            text = read(start, self._read - start)
        else:
            first, last = read(start, _FIRST_BYTES), read(self._read - _LAST_BYTES, _LAST_BYTES)
            text = "\n".join([first.rpartition("\n")[0], "[...]", last.partition("\n")[2]])
        return f"New output:\n{text.rstrip()}" if text.strip() else ""


def in_folder(place: str, folder: str) -> str:
    """A file in the job's folder comes before a namesake in the server's."""
    is_there = os.path.isfile(os.path.join(folder, place.partition(":")[0]))
    return os.path.join(folder, place) if is_there else place
