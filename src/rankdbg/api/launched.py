"""A job whose hub this program runs."""

from __future__ import annotations

import asyncio
import contextlib

from rankdbg.api import directory
from rankdbg.api.client import Client
from rankdbg.api.guest import GuestHost
from rankdbg.api.host import JobHost
from rankdbg.api.job import Job
from rankdbg.api.results import Diagnosis, JobEvent, JobStatus, diagnosis_of
from rankdbg.api.spec import LaunchSpec
from rankdbg.errors import JobEndedError, RankdbgError
from rankdbg.hub.launch.target import Stdio


class LaunchedJob(Job):
    _hosting: asyncio.Task[None]

    def __init__(self, host: JobHost, client: Client) -> None:
        super().__init__(host.folder.id, client)
        self._host = host
        self._error = ""

    @classmethod
    async def start(cls, spec: LaunchSpec, stdio: Stdio, ends_with_us: bool) -> LaunchedJob:
        async with contextlib.AsyncExitStack() as stack:
            host = await stack.enter_async_context(JobHost(spec, stdio=stdio, ends_with_us=ends_with_us))
            client = await stack.enter_async_context(directory.connected(host.folder))
            job = cls(host, client)
            await host.prepare()
            await client.attach(spec.gather)
            await host.start()
            host.send_input(b"")
            job._hosting = asyncio.create_task(job._host_to_the_end(stack.pop_all()))
        return job

    @classmethod
    async def enter(cls, pid: int) -> LaunchedJob:
        """Its host never ends the job, so closing it only leaves."""
        async with contextlib.AsyncExitStack() as stack:
            host = GuestHost(pid, None)
            await stack.enter_async_context(host)
            client = await stack.enter_async_context(directory.connected(host.folder))
            job = cls(host, client)
            await host.enter()
            await client.attach(LaunchSpec.gather)
            job._hosting = asyncio.create_task(job._host_to_the_end(stack.pop_all()))
        return job

    async def _host_to_the_end(self, stack: contextlib.AsyncExitStack) -> None:
        async with stack:
            await self._host.wait()
            await self._client.ended.wait()
        summary = self._host.sum_up()
        self._error = summary.error
        self._events.extend(JobEvent("note", note) for note in filter(None, [*summary.notes, summary.error]))
        if summary.lack_of_ranks:
            self._events.append(JobEvent("no-ranks", summary.lack_of_ranks))

    async def _wind_up(self) -> None:
        await asyncio.shield(self._hosting)

    async def _next_stop(self) -> JobStatus | None:
        stop = await super()._next_stop()
        if self._error:
            raise RankdbgError(self._error)
        return stop

    async def _diagnose(self) -> Diagnosis:
        try:
            return await super()._diagnose()
        except JobEndedError:
            return diagnosis_of(self._host.report)

    async def _leave(self) -> None:
        if not self._client.ended.is_set():
            self._host.terminate(quietly=True)
        await self._wind_up()
