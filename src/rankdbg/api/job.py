"""A job as programs see it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Literal, TypeVar

import msgspec

from rankdbg.api.client import Client, check_may_end, value_groups
from rankdbg.api.deadline import deadline
from rankdbg.api.results import (
    Breakpoint,
    Comparison,
    Diagnosis,
    Difference,
    Finding,
    JobEvent,
    JobStatus,
    Location,
    RankGroup,
    diagnosis_of,
    group_of,
)
from rankdbg.common.client.events import Event
from rankdbg.common.domain.members import merged
from rankdbg.errors import JobEndedError, RankdbgError, UsageError

T = TypeVar("T")

_MAX_UNREAD_EVENTS = 1000
_STEPS = ("over", "into", "out")


class Job:
    """From `launch` or `attach`. Use it in `async with`, or call `close`.

    Steps and expressions act on the group: the ranks that stand at the same line as the rank in focus.
    Each `timeout` is in seconds, and None waits for ever. Once it has passed, the call raises
    TimeoutError and can be made again. Every error is a RankdbgError, whose `code` says what kind it is.
    """

    def __init__(self, job_id: str, client: Client) -> None:
        self.id = job_id
        self._client = client
        self._events: deque[JobEvent] = deque(maxlen=_MAX_UNREAD_EVENTS)
        self._has_news = asyncio.Event()
        self._misses_a_node = False
        self._interrupting: asyncio.Task[None] | None = None
        client.listeners.append(self._on_event)

    async def __aenter__(self) -> Job:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, *, timeout: float | None = 60) -> None:
        """End a job from `launch`. One from `attach` runs on, without our breakpoints."""
        with deadline(timeout, f"job {self.id} to let go"):
            await self._leave()

    @property
    def exit_status(self) -> int | None:
        """As `rankdbg run` gives it. None while the job runs, if its hub was lost, and with a `pid`."""
        return self._client.exit_status

    @property
    def is_stopped(self) -> bool:
        """Whether it stands at a stop, and so can step."""
        return self._client.is_stopped

    async def status(self, *, timeout: float | None = None) -> JobStatus:
        """Where every rank is, whether the job is stopped or not."""
        with deadline(timeout, "the job's status"):
            return await self._client.status()

    async def wait_for_stop(self, timeout: float | None = None) -> JobStatus | None:
        """For a breakpoint, an uncaught exception or a finding. None means that the job has ended.

        A launcher that waits for a missing node has no rank to stop, so that finding's status lists none.
        """
        with deadline(timeout, "a stop"):
            while not (self._client.is_stopped or self._client.ended.is_set()):
                if self._misses_a_node:
                    status, self._misses_a_node = await self._client.status(), False
                    if not status.threads:  # else the node has come since
                        return status
                else:
                    await self._news()
            return await self._next_stop()

    async def events(self, timeout: float | None = None) -> AsyncIterator[JobEvent]:
        """What has happened and was not read yet, until the job ends. `timeout` is for each event."""
        while True:
            with deadline(timeout, "an event"):
                while not (self._events or self._client.ended.is_set()):
                    await self._news()
                if not self._events:
                    await self._wind_up()
            if not self._events:
                return
            yield self._events.popleft()

    async def resume(self, *, timeout: float | None = None) -> None:
        """Let every rank run. It returns at once; `wait_for_stop` waits."""
        with deadline(timeout, "the job to resume"):
            await self._client.resume()

    async def pause(self, *, timeout: float | None = None) -> JobStatus | None:
        """Stop every rank at its next line, and wait as `wait_for_stop` does."""
        with deadline(timeout, "the pause"):
            if not self._client.is_stopped:
                if not (await self._client.describe())["ranks"]:
                    raise RankdbgError("No rank is running, so there is nothing to pause.", code="refused")
                await self._client.pause()
            return await self._next_stop()

    async def step(
        self, kind: Literal["over", "into", "out"] = "over", *, timeout: float | None = None
    ) -> JobStatus | None:
        """Step the group, and wait as `wait_for_stop` does. After a timeout the step goes on."""
        if kind not in _STEPS:
            raise UsageError(f"There is no step {kind!r}.", f"Choose from {', '.join(_STEPS)}.")
        with deadline(timeout, "the step to end"):
            await self._client.step({"kind": kind})
            return await self._next_stop()

    async def focus(self, rank: int, *, timeout: float | None = None) -> None:
        """Make the group the ranks that stand at this rank's line."""
        with deadline(timeout, "the focus to move"):
            await self._client.focus_on_rank(rank)

    async def add_breakpoint(self, place: str, *, timeout: float | None = None) -> Breakpoint:
        """`place` is written as for `rankdbg run -b`: `train.py:30 if RANK == 0`, or `Model.forward`."""
        with deadline(timeout, "the breakpoint"):
            added = await self._client.add_breakpoint(await self._client.locate(place))
            await self._client.sync()
            return added

    async def breakpoints(self, *, timeout: float | None = None) -> list[Breakpoint]:
        """All that are set, also by others who are attached."""
        with deadline(timeout, "the breakpoints"):
            return await self._client.breakpoints()

    async def remove_breakpoint(self, number: int, *, timeout: float | None = None) -> None:
        """By its `id`."""
        with deadline(timeout, "the breakpoint's removal"):
            if all(each.id != number for each in await self._client.breakpoints()):
                raise UsageError(f"There is no breakpoint {number}.", code="not-found")
            await self._client.remove_breakpoints([number])
            await self._client.sync()

    async def stacks(
        self, *, libraries: bool = False, timeout: float | None = None
    ) -> list[RankGroup[tuple[Location, ...]]]:
        """Of all live ranks, whether they are stopped or not. The innermost frame comes first."""
        with deadline(timeout, "the stacks"):
            answers = await self._client.stacks((await self._client.live_status()).threads, libraries)
        groups = []
        for rows in merged(answers, lambda answer: (answer.error, str(answer.result))):
            first = rows[0]
            frames = None if first.error else msgspec.convert(first.result, tuple[Location, ...])
            groups.append(group_of(rows, frames, first.error, first.code))
        return groups

    async def source(self, file: str, *, revision: int | None = None, timeout: float | None = None) -> str:
        """The text that the job runs, for a `Location`'s file and revision, whatever was saved since."""
        with deadline(timeout, file):
            return await self._client.running_source(file, revision)

    async def evaluate(
        self, source: str, *, level: int = 0, all_ranks: bool = False, timeout: float | None = None
    ) -> list[RankGroup[str]]:
        """Run Python on the group, `level` frames up. Each value is the text that the prompt would show.

        With `all_ranks`, each rank that is stopped or waiting runs it, `level` frames up its own stack.
        An exception is a group's `error`, and is not raised. A timeout interrupts the code.
        """
        with deadline(timeout, f"`{source}`"):
            return value_groups(
                await self._run_code(partial(self._client.evaluate, all_ranks=all_ranks), source, level)
            )

    async def compare(self, source: str, *, level: int = 0, timeout: float | None = None) -> Comparison:
        """Group all ranks that stand still by the exact content of a value, and say how they differ."""
        with deadline(timeout, f"the comparison of `{source}`"):
            compared = await self._run_code(self._client.compare, source, level)
        groups: list[RankGroup[str]] = []
        differences = []
        for each in compared["groups"]:
            value, error = (None, each["text"]) if each["code"] else (each["text"], "")
            groups.append(group_of(each["members"], value, error, each["code"]))
            ranks = groups[-1].ranks
            differences += [Difference(ranks, part["path"], part["text"]) for part in each["differences"]]
        running = tuple(member.rank for member in compared["running"])
        return Comparison(tuple(groups), tuple(differences), tuple(compared["skipped"]), running)

    async def why(self, *, timeout: float | None = None) -> Diagnosis:
        """Name the rank and the line behind a hang, a crash or a failed check.

        For a job from `launch` it also works after the end, and then gives what was found during the run.
        """
        with deadline(timeout, "the diagnosis"):
            return await self._diagnose()

    async def terminate(self, *, timeout: float | None = None) -> None:
        """End the job, with every process that it started. One that rankdbg has not started is refused."""
        with deadline(timeout, f"job {self.id} to end"):
            with contextlib.suppress(JobEndedError):
                check_may_end(await self._client.describe())
            await self._client.terminate()
            await self._client.ended.wait()
            await self._wind_up()

    async def _news(self) -> None:
        self._has_news.clear()
        await self._has_news.wait()

    async def _next_stop(self) -> JobStatus | None:
        status = await self._client.next_halt()
        if self._client.ended.is_set():
            await self._wind_up()
            return None
        return status

    async def _diagnose(self) -> Diagnosis:
        return diagnosis_of(await self._client.why())

    async def _wind_up(self) -> None:
        """What is left to do once the job has ended."""

    async def _leave(self) -> None:
        try:
            with contextlib.suppress(JobEndedError):
                await self._client.leave()
        finally:
            await self._client.close()

    async def _run_code(self, run: Callable[[str, int], Awaitable[T]], source: str, level: int) -> T:
        """Code that nobody waits for any more is interrupted, or its rank could answer nothing else."""
        if level < 0:
            raise UsageError(f"`level` cannot be {level}.", "The innermost frame is 0.")
        if self._interrupting is not None:
            await asyncio.shield(self._interrupting)  # it hits all that is under way
        try:
            return await run(source, level)
        except asyncio.CancelledError:
            self._interrupting = asyncio.create_task(self._interrupt())
            raise

    async def _interrupt(self) -> None:
        with contextlib.suppress(RankdbgError):
            await self._client.interrupt()

    def _on_event(self, event: Event) -> None:
        if event["event"] == "note":
            self._events.append(JobEvent("note", event["text"]))
        elif event["event"] == "log":
            for rank, text in event["lines"]:
                self._events.append(JobEvent("log", text, () if rank is None else (rank,)))
        elif event["event"] == "findings":
            for finding in msgspec.convert(event["findings"], list[Finding]):
                self._events.append(JobEvent("finding", finding.message, finding.ranks, finding))
                self._misses_a_node |= finding.cause == "rendezvous"
        elif event["event"] == "stopped":
            ranks = {each["rank"] for each in event["status"]["threads"] if each["state"] == "stopped"}
            self._events.append(JobEvent("stopped", ranks=tuple(sorted(ranks))))
        self._has_news.set()
