"""A link to a job's hub, with all that a front end can do. `Job` is its public face."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar, cast

import msgspec

from rankdbg import __version__
from rankdbg.api import locations
from rankdbg.api.results import Breakpoint, JobStatus, RankGroup, ThreadStatus, group_of
from rankdbg.common.client import calls
from rankdbg.common.client.calls import BoundCall
from rankdbg.common.client.events import Event, HubToClient
from rankdbg.common.domain import ranksets, slurm_ids, stack_views
from rankdbg.common.domain.members import merged
from rankdbg.common.formats.snapshots import Report
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.messages import BreakpointSpec, Frame, JobSummary, StepOrder, Value
from rankdbg.common.protocol.requests import Query, Style
from rankdbg.common.system.link import Link
from rankdbg.errors import ErrorCode, JobEndedError, RankdbgError, UsageError
from rankdbg.report import files

R = TypeVar("R")
T = TypeVar("T")

_NO_FOCUS = ("No rank is in focus.", "Pause the job, or focus on one: at the prompt, with `rank N`.")


@dataclass(frozen=True)
class Answer(Generic[R]):
    """One thread's answer to a request."""

    thread: str
    rank: int
    within: str
    result: R | None = None
    error: str = ""
    code: ErrorCode | None = None
    output: str = ""  # what the code printed


def status_from(record: calls.Status) -> JobStatus:
    return msgspec.convert(record, JobStatus)


def value_groups(answers: Sequence[Answer[Value | None]]) -> list[RankGroup[str]]:
    def said(answer: Answer[Value | None]) -> tuple[str | None, str, ErrorCode | None, str]:
        value = answer.result["text"] if answer.result else None if answer.error else "None"
        return value, answer.error, answer.code, answer.output

    return [group_of(group, *said(group[0])) for group in merged(answers, said)]


def check_may_end(job: JobSummary) -> None:
    """For a job that was started without us, `terminate` ends only the session."""
    if job.get("guest_of"):
        raise UsageError("rankdbg has not started that job, and does not end it.", "Use `kill` or `scancel`.")


class Client:
    def __init__(self, link: Link[HubToClient, calls.CallMessage]) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        self.exit_status: int | None = None  # stays None if the hub was lost, or is only a guest
        self.ended = asyncio.Event()
        self._link = link
        self._ids = count(1)
        self._replies: dict[int, asyncio.Future[calls.ReplyMessage | None]] = {}
        self._halted = asyncio.Event()
        self._status: calls.Status = {
            "phase": "",
            "threads": [],
            "focus": None,
            "group": [],
            "narrowed": None,
        }
        self._other_release = ""  # the hub's, if it speaks another protocol
        self._has_paused = False
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def over(cls, link: Link[HubToClient, calls.CallMessage]) -> Client:
        """When it returns, the hub's events reach the client."""
        client = cls(link)
        try:
            await client._exchange_versions()
        except BaseException:
            link.close()
            raise
        return client

    async def _exchange_versions(self) -> None:
        try:
            theirs = await self._call(calls.HELLO({"protocol": calls.PROTOCOL, "release": __version__}))
        except JobEndedError:
            raise
        except RankdbgError:
            theirs = {"protocol": 1, "release": "0.1.0"}  # which does not know the call
        self._other_release = "" if theirs["protocol"] == calls.PROTOCOL else theirs["release"]

    async def close(self) -> None:
        await self._link.flush_and_close()
        await self._reading

    # The session

    async def describe(self) -> JobSummary:
        return await self._call(calls.DESCRIBE({}))

    async def attach(self, gather_seconds: float | None = None) -> None:
        await self._call(calls.ATTACH(gather_seconds))

    async def detach(self) -> None:
        await self._call(calls.DETACH({}))

    async def leave(self) -> None:
        """Detach from a job that is another's. Its own terminal must not be left at a pause of ours."""
        await self.detach()
        if self._has_paused:
            await self.resume()

    async def configure(self, changes: calls.Configuration) -> None:
        await self._call(calls.CONFIGURE(changes))

    async def caught(self) -> list[str]:
        """The exception classes that stop the job where they are raised."""
        return await self._call(calls.CAUGHT({}))

    async def touch(self) -> None:
        """Say that the user is there, so that a failed job is held for as long as they like."""
        await self._call(calls.TOUCH({}))

    async def sync(self) -> None:
        """Return once the ranks have taken in all that was sent to them."""
        await self._call(calls.SYNC({}))

    async def terminate(self) -> None:
        """Only begins it: `ended` tells when the job is gone."""
        with contextlib.suppress(JobEndedError):
            await self._call(calls.TERMINATE({}))

    # Stops and steps

    @property
    def is_stopped(self) -> bool:
        return self._halted.is_set() and not self.ended.is_set()

    async def next_halt(self) -> JobStatus:
        """Wait until the job is stopped or has ended."""
        await self._halted.wait()
        return status_from(self._status)

    async def status(self) -> JobStatus:
        """After the job's end, the last."""
        return status_from(self._status) if self.ended.is_set() else await self.live_status()

    async def live_status(self) -> JobStatus:
        return await self._call_for(JobStatus, calls.STATUS({}))

    async def focused(self) -> ThreadStatus:
        if found := await self._call_for(list[ThreadStatus], calls.FOCUSED({})):
            return found[0]
        raise RankdbgError(*_NO_FOCUS, code="refused")

    async def group(self) -> list[ThreadStatus]:
        status = await self.live_status()
        if not (group := set(status.group)):
            raise RankdbgError(*_NO_FOCUS, code="refused")
        return [thread for thread in status.threads if thread.id in group]

    async def resume(self) -> None:
        await self._call(calls.RESUME({}))

    async def pause(self) -> None:
        self._has_paused |= not self.is_stopped
        await self._call(calls.PAUSE({}))

    async def step(self, order: StepOrder) -> None:
        await self._call(calls.STEP(order))

    async def focus(self, thread: str) -> None:
        await self._call(calls.FOCUS(thread))

    async def focus_on_rank(self, rank: int, within: str = "") -> None:
        """On the part of it that `within` names, or else on one that is stopped."""
        threads = [
            each
            for each in (await self.live_status()).threads
            if each.rank == rank and each.state != "exited" and within in ("", each.within or "main")
        ]
        if not threads:
            name = f"{rank} {within}".strip()
            raise RankdbgError(
                f"There is no live rank {name}.", "`status` lists the ranks.", code="not-found"
            )
        await self.focus(min(threads, key=lambda each: each.state != "stopped").id)

    async def narrow(self, ranks: str) -> None:
        await self._call(calls.NARROW(ranks))

    async def narrow_to_tasks(self, wanted: str) -> None:
        """Those of a Slurm array, by their id."""
        threads = (each for each in (await self.status()).threads if each.state != "exited")
        ranks = {each.rank for each in threads if slurm_ids.overlap(wanted, each.task)}
        if not ranks:
            raise UsageError(f"Slurm job {wanted} has no live rank.", "`squeue --me` shows which tasks run.")
        await self.narrow(ranksets.spell(ranks))

    # Files and breakpoints

    async def source(self, file: str) -> str:
        return await self._call(calls.SOURCE(file))

    async def running_source(self, file: str, revision: int | None = None) -> str:
        return await self._call(calls.RUNNING_SOURCE({"file": file, "revision": revision}))

    async def reload(self) -> list[calls.ReloadedGroup]:
        return await self._call(calls.RELOAD({}))

    async def retry(self, stops: bool = False) -> calls.Retried:
        return await self._call(calls.RETRY(stops))

    async def jobs_path(self, path: str) -> str:
        return await self._call(calls.JOBS_PATH(path))

    async def users_path(self, file: str) -> str | None:
        return await self._call(calls.USERS_PATH(file))

    async def breakpoints(self) -> list[Breakpoint]:
        listed = await self._call(calls.BREAKPOINTS({}))
        return [msgspec.convert({**each["spec"], "hits": each["hits"]}, Breakpoint) for each in listed]

    async def locate(self, typed: str, level: int = 0) -> BreakpointSpec:
        """Read a breakpoint as people type it. A bare line is in the focused thread's frame at `level`."""
        spec = locations.parse(typed)
        if spec.get("file") == "":
            spec["file"] = (await self.frame(level))["file"]
        elif "file" in spec:
            known = None
            if not os.path.exists(spec["file"]):
                with contextlib.suppress(RankdbgError):
                    thread = await self.focused()
                    known = await self.ask_one(thread.id, requests.FIND_FILE({"name": spec["file"]}))
            spec["file"] = await locations.find_for_job(spec["file"], self, known)
        return spec

    async def add_breakpoint(self, spec: BreakpointSpec) -> Breakpoint:
        return await self._call_for(Breakpoint, calls.ADD_BREAKPOINT(spec))

    async def change_breakpoint(self, changes: BreakpointSpec) -> Breakpoint:
        return await self._call_for(Breakpoint, calls.CHANGE_BREAKPOINT(changes))

    async def remove_breakpoints(self, ids: list[int]) -> None:
        await self._call(calls.REMOVE_BREAKPOINTS(ids))

    # Looking at the ranks

    async def stack(self, thread: str) -> list[Frame]:
        return await self.ask_one(thread, requests.STACK({"libraries": False, "named": False}))

    async def whole_stack(self, thread: str) -> list[Frame]:
        """With each frame's details."""
        return await self.ask_one(thread, requests.STACK({"libraries": True, "named": True}))

    async def focused_stack(self) -> list[Frame]:
        """The whole of it."""
        if frames := await self.whole_stack((await self.focused()).id):
            return frames
        raise RankdbgError("The rank in focus is running no Python code.", code="refused")

    async def frame(self, level: int) -> Frame:
        frames = await self.focused_stack()
        return frames[stack_views.at_level(frames, level)]

    async def frame_facts(self, level: int) -> requests.FrameFacts:
        return await self.ask_one((await self.focused()).id, requests.FRAME_FACTS({"level": level}))

    async def stacks(
        self, threads: Sequence[ThreadStatus], libraries: bool, named: bool = False
    ) -> list[Answer[list[Frame]]]:
        """Of those that are alive."""
        live = [thread.id for thread in threads if thread.state not in ("exited", "lost")]
        return await self.ask(live, requests.STACK({"libraries": libraries, "named": named})) if live else []

    async def native_stacks(self, threads: Sequence[ThreadStatus]) -> list[Answer[list[Frame]]]:
        """Of the ranks' own threads."""
        live = [
            each.id for each in threads if each.state not in ("exited", "lost") and each.id.endswith("/0")
        ]
        return await self.ask(live, Query(requests.NATIVE_STACKS.name, {}))

    async def evaluate(
        self, source: str, level: int, style: Style = "plain", all_ranks: bool = False
    ) -> list[Answer[Value | None]]:
        """On the group, or on all that stand still. A statement has no result."""
        chosen = (await self.live_status()).threads if all_ranks else await self.group()
        threads = [each.id for each in chosen if not all_ranks or each.state in ("stopped", "waiting")]
        return await self.ask(threads, requests.EVALUATE({"source": source, "level": level, "style": style}))

    async def compare(self, source: str, level: int) -> calls.ComparedValues:
        """Across the ranks that the user has not narrowed away, in the focused thread's function."""
        narrowed, thread = (await self.live_status()).narrowed, await self.focused()
        return await self.compare_with_peers(
            {
                "thread": thread.id,
                "level": level,
                "source": source,
                "style": "plain",
                "ranks": narrowed or "all",
            }
        )

    async def compare_with_peers(self, params: calls.CompareParams) -> calls.ComparedValues:
        return await self._call(calls.COMPARE(params))

    async def compare_locals(self, thread: str, level: int) -> calls.ComparedLocals:
        return await self._call(calls.COMPARE_LOCALS({"thread": thread, "level": level}))

    async def why(self) -> Report:
        if self._other_release:
            return files.checked(await self._call_for(object, calls.WHY({})), "The job's report")
        return await self._call(calls.WHY({}))

    async def slow(self, steps: int, watches: bool) -> list[calls.Slowness]:
        """To watch, the job must run. That ends early if it stops."""
        return await self._call(calls.SLOW({"steps": steps, "watches": watches}))

    async def interrupt(self) -> None:
        """Ends the expressions that are under way."""
        await self._call(calls.INTERRUPT({}))

    async def ask(self, threads: list[str], query: Query[R]) -> list[Answer[R]]:
        # The results go unchecked: a hub brings its own agents, and thousands of stacks are slow to copy.
        asked: calls.AskParams = {"threads": threads, "request": query.name, "params": dict(query.params)}
        return await self._call_for(list[Answer[R]], calls.ASK(asked))

    async def ask_one(self, thread: str, query: Query[R]) -> R:
        (answer,) = await self.ask([thread], query)
        if answer.error:
            raise RankdbgError(answer.error, code=answer.code)
        return cast(R, answer.result)

    # The link

    async def _call(self, call: BoundCall[R]) -> R:
        return await self._call_for(call.result_type, call)

    async def _call_for(self, kind: type[T], call: BoundCall[R]) -> T:
        """`kind` has the fields of the call's result, or some of them."""
        if self.ended.is_set():
            raise JobEndedError
        if self._other_release and not call.is_stable:
            raise calls.other_release(self._other_release)
        number = next(self._ids)
        self._link.send({"id": number, "method": call.name, "params": call.params})
        future = self._replies[number] = asyncio.get_running_loop().create_future()
        reply = await future
        if reply is None:
            raise JobEndedError
        if error := reply.get("error"):
            raise RankdbgError(error) if isinstance(error, str) else RankdbgError.from_failure(error)
        try:
            return msgspec.convert(reply["result"], kind)
        except msgspec.ValidationError as flaw:
            raise RankdbgError(
                f"Cannot read the hub's answer to {call.name}: {flaw}.", code="internal"
            ) from None

    async def _read(self) -> None:
        try:
            async for message in self._link:
                if "event" in message:
                    self._on_event(cast(Event, message))
                else:
                    reply = cast(calls.ReplyMessage, message)
                    self._settle(reply["id"], reply)
                if self.ended.is_set():
                    break
        finally:  # also after a listener's fault, so that nobody waits for ever
            self._link.close()
            for number in list(self._replies):
                self._settle(number, None)
            if not self.ended.is_set():
                self._on_event({"event": "exited", "code": None, "status": self._status})

    def _settle(self, number: int, reply: calls.ReplyMessage | None) -> None:
        future = self._replies.pop(number)
        if not future.done():
            future.set_result(reply)

    def _on_event(self, event: Event) -> None:
        if event["event"] == "stopped" or event["event"] == "exited":
            self._halted.set()
        elif event["event"] == "resumed":
            self._halted.clear()
            self._has_paused &= event["stepping"]  # the next stop may be somebody else's
        if event["event"] == "exited":
            self.exit_status = event["code"]
            self.ended.set()
        self._status = cast("calls.Status", event.get("status", self._status))
        for listener in list(self.listeners):
            listener(event)
