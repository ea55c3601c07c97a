"""The hub's end of a client's link: it serves the table in `common.client.calls`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import TypeVar

import msgspec

from rankdbg import __version__
from rankdbg.common.client import calls
from rankdbg.common.client.calls import HubCall
from rankdbg.common.client.events import HubToClient
from rankdbg.common.domain import ranksets, stack_views
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.messages import BreakpointSpec, Frame
from rankdbg.common.system.link import Link
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub.core import views
from rankdbg.hub.core.model import RefusedError, Thread
from rankdbg.hub.core.session import GRACE_SECONDS, Phase
from rankdbg.hub.server import comparison, sources
from rankdbg.hub.server.hub import Hub
from rankdbg.hub.server.mending import Mending
from rankdbg.hub.server.requests import Response

P = TypeVar("P")
R = TypeVar("R")

_ANSWER_SECONDS = 3.0

_client_numbers = count(1)


class CallServer:
    def __init__(self, hub: Hub, link: Link[calls.CallMessage, HubToClient]) -> None:
        self._hub = hub
        self._session = session = hub.session
        self._link = link
        self._number = next(_client_numbers)
        self._speaks_our_protocol = False
        self._handlers: dict[str, Callable[[object], object]] = {}
        mending = Mending(session, hub.files, hub.requests, hub.events.note)

        self._on(calls.HELLO)(self._hello)
        self._on(calls.DESCRIBE)(lambda _: hub.describe())
        self._on(calls.WHY)(lambda _: hub.findings.why())
        self._on(calls.TERMINATE)(lambda _: hub.control.terminate(quietly=True))
        self._on(calls.ATTACH)(self._attach)
        self._on(calls.DETACH)(lambda _: session.detach(self._number))
        self._on(calls.CONFIGURE)(self._configure)
        self._on(calls.CAUGHT)(lambda _: session.options.catch)
        self._on(calls.TOUCH)(lambda _: session.failures.on_touch())
        self._on(calls.SYNC)(lambda _: self._sync())
        self._on(calls.FOCUSED)(lambda _: views.focused(session.selection, session.table.wait_graph()))
        self._on(calls.STATUS)(lambda _: session.status())
        self._on(calls.RESUME)(lambda _: session.resume())
        self._on(calls.PAUSE)(lambda _: session.pause())
        self._on(calls.STEP)(session.step)
        self._on(calls.FOCUS)(lambda thread: session.selection.set_focus(self._thread(thread)))
        self._on(calls.NARROW)(lambda ranks: session.selection.narrow(ranksets.parse_or_all(ranks)))
        self._on(calls.SOURCE)(hub.files.source)
        self._on(calls.RUNNING_SOURCE)(lambda params: hub.files.running_source(**params))
        self._on(calls.RELOAD)(lambda _: mending.reload())
        self._on(calls.RETRY)(mending.retry)
        self._on(calls.JOBS_PATH)(hub.files.jobs_path)
        self._on(calls.USERS_PATH)(hub.files.users_path)
        self._on(calls.BREAKPOINTS)(lambda _: self._breakpoints())
        self._on(calls.ADD_BREAKPOINT)(self._add_breakpoint)
        self._on(calls.CHANGE_BREAKPOINT)(self._change_breakpoint)
        self._on(calls.REMOVE_BREAKPOINTS)(self._remove_breakpoints)
        self._on(calls.ASK)(self._ask)
        self._on(calls.INTERRUPT)(lambda _: self._interrupt())
        self._on(calls.SLOW)(hub.pace.slow)
        self._on(calls.COMPARE)(self._compare)
        self._on(calls.COMPARE_LOCALS)(self._compare_locals)

    def _on(self, call: HubCall[P, R]) -> Callable[[Callable[[P], R | Awaitable[R]]], None]:
        def register(handler: Callable[[P], R | Awaitable[R]]) -> None:
            def handle(params: object) -> object:
                if not (call.is_stable or self._speaks_our_protocol):
                    raise calls.other_release(__version__)
                return handler(msgspec.convert(params, call.types[0]))

            self._handlers[call.name] = handle

        return register

    async def serve(self) -> None:
        answering = BackgroundTasks("Answering a call", self._hub.log.faults)
        self._link.trace = self._hub.log.tracer(f"client {self._number}")
        self._hub.events.clients.add(self._link)
        try:
            async for message in self._link:
                answering.start(self._answer(message))
        finally:
            self._hub.events.clients.discard(self._link)
            self._link.close()
            self._detach()
        # Calls that were still under way may have attached it, or set breakpoints.
        await answering.finish()
        self._detach()

    def _detach(self) -> None:
        self._session.detach(self._number)
        self._hub.control.advance()

    async def _answer(self, message: calls.CallMessage) -> None:
        method = message["method"]
        try:
            if method not in self._handlers:
                raise calls.other_release(__version__)
            result = self._handlers[method](message["params"])
            self._hub.control.advance()  # its events go out before its reply
            if inspect.isawaitable(result):
                try:
                    result = await result
                finally:
                    self._hub.control.advance()
            self._link.send({"id": message["id"], "result": result})
            return
        except RankdbgError as refusal:
            error = refusal
        except Exception as fault:
            self._hub.log.faults.report(f"The call `{method}`", fault)
            error = RankdbgError(f"rankdbg's hub failed at {method}: {fault!r}", code="internal")
        self._link.send(
            {"id": message["id"], "error": error.as_failure() if self._speaks_our_protocol else str(error)}
        )

    def _hello(self, theirs: calls.Versions) -> calls.Versions:
        self._speaks_our_protocol = theirs["protocol"] == calls.PROTOCOL
        return {"protocol": calls.PROTOCOL, "release": __version__}

    def _attach(self, gather_seconds: float | None) -> None:
        self._session.attach(self._number, GRACE_SECONDS if gather_seconds is None else gather_seconds)
        if self._session.phase is Phase.STOPPED:
            self._link.send({"event": "stopped", "status": self._session.status()})

    def _configure(self, changes: calls.Configuration) -> None:
        self._session.configure(self._number, changes)

    def _breakpoints(self) -> list[calls.ListedBreakpoint]:
        points = self._session.breakpoints.all()
        return [{"spec": point.spec, "hits": point.hits} for point in points if not point.is_spent]

    async def _add_breakpoint(self, spec: BreakpointSpec) -> BreakpointSpec:
        return self._session.breakpoints.add(await self._hub.files.complete(spec), self._number)

    def _change_breakpoint(self, changes: BreakpointSpec) -> BreakpointSpec:
        sources.check_conditions(changes)
        if (spec := self._session.breakpoints.change(changes)) is None:
            raise UsageError(
                f"There is no breakpoint {changes['id']}.", "`break` lists them.", code="not-found"
            )
        return spec

    def _remove_breakpoints(self, ids: list[int]) -> None:
        self._session.breakpoints.remove_where(lambda point: point.spec["id"] in ids)

    async def _sync(self) -> None:
        table = self._session.table
        ranks = [each.main for each in (*table.live_ranks(), *table.live_helpers())]
        await self._hub.requests.ask(ranks, requests.PING({}), 1.0)

    async def _ask(self, asked: calls.AskParams) -> list[calls.ThreadAnswer]:
        threads = [self._thread(thread) for thread in asked["threads"]]
        request, params = requests.BY_NAME[asked["request"]], asked["params"]
        # Named first, since a thread that moves on meanwhile loses its name.
        answers: list[calls.ThreadAnswer] = [
            {"thread": each.id, "rank": each.process.rank or 0, "within": each.within} for each in threads
        ]
        if request is requests.STACK:
            wanted = bool(params["libraries"]), bool(params.get("named"))
            return _filled(answers, await self._hub.unresponsive.stacks(threads, *wanted))
        if request is requests.NATIVE_STACKS:
            return _filled(answers, await self._hub.unresponsive.native_stacks(threads))
        seconds = _seconds_for_user_code(params, threads) if request.runs_user_code else _ANSWER_SECONDS
        return _filled(answers, await self._hub.requests.ask(threads, request(params), seconds))

    async def _interrupt(self) -> None:
        asker, processes = self._hub.requests, self._session.table.processes
        busy = [processes[each].main for each in asker.busy_processes() if each in processes]
        await asker.ask(busy, requests.INTERRUPT({}), _ANSWER_SECONDS)
        await asker.give_up_after(
            _ANSWER_SECONDS,
            RankdbgError("it is in native code, and cannot be interrupted", code="no-answer").as_failure(),
        )

    async def _compare(self, params: calls.CompareParams) -> calls.ComparedValues:
        like = await self._frame(params)
        peers, running = self._peers_of(params["thread"], ranksets.parse_or_all(params["ranks"]))
        compared = await comparison.compare(
            self._hub.requests,
            peers,
            {"source": params["source"], "like": like, "style": params["style"]},
            _seconds_for_user_code(params, peers),
        )
        return {**compared, "running": [*map(comparison.name_of, running)]}

    async def _compare_locals(self, params: calls.FrameParams) -> calls.ComparedLocals:
        like = await self._frame(params)
        peers, _ = self._peers_of(params["thread"], None)
        return await comparison.compare_locals(self._hub.requests, peers, like)

    def _peers_of(self, thread_id: str, ranks: frozenset[int] | None) -> tuple[list[Thread], list[Thread]]:
        """Main threads that stand still, or else stopped workers; and those left out, since they run."""
        thread = self._thread(thread_id)
        peers, running = [thread], []
        for each in self._session.selection.threads():
            is_chosen = ranks is None or each.process.rank in ranks
            if each != thread and is_chosen and bool(each.within) == bool(thread.within):
                if each.stop is not None or each.process.wait is not None:
                    peers.append(each)
                elif each.process.is_reachable:
                    running.append(each)
        return peers, running

    async def _frame(self, params: calls.FrameParams) -> Frame:
        (stack,) = await self._hub.unresponsive.stacks([self._thread(params["thread"])], params["level"] < 0)
        if stack.error is not None:
            raise RankdbgError.from_failure(stack.error)
        if not stack.result:
            raise RefusedError("The rank in focus is running no Python code.")
        return stack.result[stack_views.at_level(stack.result, params["level"])]

    def _thread(self, thread_id: str) -> Thread:
        process_id, _, number = thread_id.rpartition("/")
        table = self._session.table
        process = table.processes.get(process_id) or next(
            (rank for rank in table.ranks.values() if rank.id == process_id), None
        )
        if process is None:
            raise RankdbgError("That process has exited.", code="process-exited")
        return Thread(process, int(number))


def _filled(answers: list[calls.ThreadAnswer], responses: list[Response[R]]) -> list[calls.ThreadAnswer]:
    for answer, response in zip(answers, responses, strict=True):
        answer["result"] = response.result
        if response.error is not None:
            answer["error"], answer["code"] = response.error["message"], response.error["code"]
        if response.output:
            answer["output"] = response.output
    return answers


def _seconds_for_user_code(params: Mapping[str, object], threads: list[Thread]) -> float | None:
    """No limit for what the user typed, if all threads are stopped: the user can interrupt those."""
    is_typed = params.get("style", "glance") != "glance"
    return None if is_typed and all(thread.stop for thread in threads) else comparison.USER_CODE_SECONDS
