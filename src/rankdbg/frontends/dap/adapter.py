"""One editor's session."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Literal, get_type_hints

from rankdbg.api.client import Client, status_from
from rankdbg.api.results import JobStatus, ThreadStatus
from rankdbg.common.client.events import Event
from rankdbg.common.protocol.framing import ProtocolError
from rankdbg.common.protocol.messages import StepKind
from rankdbg.common.protocol.requests import RETRY_POINT
from rankdbg.errors import JobEndedError, RankdbgError
from rankdbg.frontends.console import mending, notices
from rankdbg.frontends.console.reply import plain
from rankdbg.frontends.dap import advice, arguments
from rankdbg.frontends.dap.breakpoints import BreakpointRequests
from rankdbg.frontends.dap.inspection import InspectionRequests
from rankdbg.frontends.dap.jobs import Jobs
from rankdbg.frontends.dap.paths import PathMap
from rankdbg.frontends.dap.protocol import Body, Connection, Envelope, checked
from rankdbg.frontends.dap.threads import Threads

# Finds or starts the job. It gets the whole entry for a `launch`, and None for an `attach`.
Connector = Callable[[Body | None, arguments.SessionKeys, arguments.Initialize], Awaitable[Client]]

CAPABILITIES: Body = {
    "supportsConfigurationDoneRequest": True,
    "supportsConditionalBreakpoints": True,
    "supportsHitConditionalBreakpoints": True,
    "supportsFunctionBreakpoints": True,
    "supportsLogPoints": True,
    "supportsEvaluateForHovers": True,
    "supportsClipboardContext": True,
    "supportsSetVariable": True,
    "supportsSetExpression": True,
    "supportsCompletionsRequest": True,
    "completionTriggerCharacters": [".", ":"],
    "supportsDelayedStackTraceLoading": True,
    "supportsExceptionInfoRequest": True,
    "supportsTerminateRequest": True,
    "supportTerminateDebuggee": True,
    "supportsCancelRequest": True,
    "supportsRestartFrame": True,
    "exceptionBreakpointFilters": [
        {"filter": "raised", "label": "Raised Exceptions", "default": False},
        {"filter": "uncaught", "label": "Uncaught Exceptions", "default": True},
    ],
}
_SHOWN_WHEN_THEY_FAIL = ("launch", "attach", "next", "stepIn", "stepOut", "restartFrame", "setVariable")
# After a stop the editor asks questions by itself. Later ones show that the user is there.
_EDITORS_OWN_SECONDS = 5.0


class Adapter:
    """Requests that change the job, and the hub's events, are handled one at a time in their order.

    Requests that only look run beside them, so that a slow expression holds up nothing.
    """

    def __init__(self, connection: Connection, connector: Connector, jobs: Jobs | None = None) -> None:
        """Without `jobs`, a `launch` only attaches to a job that is another's."""
        self._connection = connection
        self._connector = connector
        self._jobs = jobs
        self._has_launched = False
        self._is_debugging = True
        self._inbox: asyncio.Queue[Envelope | Event | Literal["ready"] | None] = asyncio.Queue()
        self._threads = Threads(connection)
        self._editor = arguments.Initialize()
        self._has_spoken_dap = False
        self._client: Client | None = None
        self._breakpoints: BreakpointRequests | None = None
        self._inspection: InspectionRequests | None = None
        self._inspecting: dict[asyncio.Task[None], Envelope] = {}
        self._stopped_at = math.inf
        self._is_configured = False
        self._has_said_goodbye = False

    async def serve(self) -> None:
        reading = asyncio.create_task(self._read())
        try:
            while (message := await self._inbox.get()) is not None:
                if isinstance(message, Envelope):
                    await self._dispatch(message)
                    if message.command == "disconnect":
                        break
                elif message == "ready":
                    self._connection.event("initialized")
                else:
                    with contextlib.suppress(JobEndedError):
                        await self._on_hub_event(message)
        finally:
            for task in (reading, *self._inspecting):
                task.cancel()
            if self._client is not None:
                await self._client.close()
            await self._connection.close()

    async def _read(self) -> None:
        try:
            while (message := await self._connection.receive()) is not None:
                if message.type == "request":
                    self._inbox.put_nowait(message)
                else:
                    self._connection.settle(message)
        except ProtocolError as error:
            if self._has_spoken_dap:  # what never spoke DAP gets no answer
                self._connection.event("output", category="important", output=f"rankdbg hangs up: {error}.\n")
        self._connection.settle(None)
        self._inbox.put_nowait(None)

    async def _dispatch(self, request: Envelope) -> None:
        name = f"on_{request.command}"
        if time.monotonic() - self._stopped_at > _EDITORS_OWN_SECONDS:
            self._stopped_at = math.inf
            with contextlib.suppress(JobEndedError):
                await self._job.touch()
        if look := getattr(self._inspection, name, None):
            task = asyncio.create_task(self._answer(request, look))
            self._inspecting[task] = request
            task.add_done_callback(self._inspecting.pop)
        elif handler := getattr(self, name, None) or getattr(self._breakpoints, name, None):
            await self._answer(request, handler)
        else:
            cause = "needs a job: send `attach` first" if self._client is None else "is not supported"
            error = RankdbgError(f"The request `{request.command}` {cause}.", code="refused")
            self._connection.refuse(request, error, show_user=False)

    async def _answer(self, request: Envelope, handler: Callable[[object], Awaitable[Body | None]]) -> None:
        """A handler's annotation says what its arguments must be."""
        show_user = request.command in _SHOWN_WHEN_THEY_FAIL
        try:
            kind = get_type_hints(handler)["given"]
            given = checked(request.arguments or {}, kind, f"the arguments of `{request.command}`")
            self._connection.respond(request, await handler(given))
        except RankdbgError as error:
            self._connection.refuse(request, error, show_user=show_user)
        except Exception as error:  # the editor waits for an answer, and the session can go on
            fault = RankdbgError(f"rankdbg failed at `{request.command}`: {error!r}", code="internal")
            self._connection.refuse(request, fault, show_user=show_user)

    @property
    def _job(self) -> Client:
        if self._client is None:
            raise RankdbgError("No job is attached.", "Send `attach` first.", code="refused")
        return self._client

    # Requests

    async def on_initialize(self, given: arguments.Initialize) -> Body:
        self._editor, self._has_spoken_dap = given, True
        return CAPABILITIES

    async def on_attach(self, given: arguments.SessionKeys) -> None:
        await self._begin(None, given)

    async def on_launch(self, given: Body) -> None:
        await self._begin(given, checked(given, arguments.SessionKeys, "the entry"))

    async def _begin(self, launch: Body | None, keys: arguments.SessionKeys) -> None:
        if self._client is not None:
            raise RankdbgError("This session already has a job.", code="refused")
        client = self._client = await self._connector(launch, keys, self._editor)
        self._has_launched = launch is not None and self._jobs is not None
        self._is_debugging = not (self._has_launched and keys.no_debug)
        client.listeners.append(self._inbox.put_nowait)
        paths = PathMap(client, speaks_uris=self._editor.path_format == "uri")
        await paths.learn(keys)
        self._breakpoints = BreakpointRequests(client, paths, self._editor)
        self._inspection = InspectionRequests(client, self._threads, paths, self._editor)
        if keys.just_my_code is False:
            await client.configure({"just_my_code": False})
        if keys.stop_on_entry:
            await client.configure({"stop_on_entry": True})
        self._inbox.put_nowait("ready")  # so that `initialized` follows the response

    async def on_configurationDone(self, given: arguments.NoArguments) -> None:
        self._is_configured = True
        if self._is_debugging:
            await self._job.attach()
        await self._job.configure({"awaits_client": False})
        await self._job.sync()
        self._inbox.put_nowait({"event": "changed"})

    async def on_threads(self, given: arguments.NoArguments) -> Body:
        if self._client is not None:
            self._threads.update(await self._client.status())
        return {"threads": self._threads.as_list()}

    async def on_continue(self, given: arguments.NoArguments) -> Body:
        await self._job.resume()
        return {"allThreadsContinued": True}

    async def on_pause(self, given: arguments.NoArguments) -> None:
        if self._job.is_stopped:
            await self._job.interrupt()
        await self._job.pause()

    async def on_cancel(self, given: arguments.CancelRequest) -> None:
        # Only what was typed: editors cancel hovers freely, and an interrupt hits all that is under way.
        cancelled = (each.arguments for each in self._inspecting.values() if each.seq == given.request_id)
        if any(isinstance(each, dict) and each.get("context") == "repl" for each in cancelled):
            await self._job.interrupt()

    async def on_next(self, given: arguments.OfThread) -> None:
        await self._step("over", given)

    async def on_stepIn(self, given: arguments.OfThread) -> None:
        await self._step("into", given)

    async def on_stepOut(self, given: arguments.OfThread) -> None:
        await self._step("out", given)

    async def _step(self, kind: StepKind, given: arguments.OfThread) -> None:
        await self._job.focus(self._threads.find(given.thread_id).id)
        await self._job.step({"kind": kind})

    async def on_restartFrame(self, given: arguments.InFrame) -> None:
        """With the edits that have been saved."""
        assert self._inspection is not None
        thread, frame = await self._inspection.frame_of(given.frame_id)
        await self._job.focus(thread)
        point = await self._job.ask_one(thread, RETRY_POINT({}))
        if point is None or point["function"] != frame["function"]:
            fix = (
                f"Restart {point['function']}."
                if point
                else f'Add "--retry", "{frame["function"]}" to the entry\'s options.'
            )
            raise RankdbgError(f"{frame['function']} cannot be restarted here.", fix, code="refused")
        if said := plain(mending.describe(await self._job.reload())):
            self._connection.event("output", category="console", output=f"{said}\n")
        await self._job.retry(stops=True)

    async def on_terminate(self, given: arguments.NoArguments) -> None:
        await self._job.terminate()

    async def on_disconnect(self, given: arguments.Disconnect) -> None:
        if self._client is None:
            return
        if self._has_launched if given.terminate_debuggee is None else given.terminate_debuggee:
            await self._client.terminate()
            await self._client.ended.wait()
        else:
            with contextlib.suppress(JobEndedError):
                await self._client.detach()
        self._say_it_is_over()

    # Events

    async def _on_hub_event(self, event: Event) -> None:
        send = self._connection.event
        if event["event"] == "exited":
            if self._jobs is not None:
                await self._jobs.pass_on_the_summary()
            self._say_it_is_over()
        elif event["event"] in ("note", "log", "slow", "findings"):
            if event["event"] == "note":
                event = {"event": "note", "text": advice.with_colons(event["text"])}
            send("output", category="console", output=plain(notices.describe(event)) + "\n")
        elif not self._is_configured:
            return
        elif event["event"] == "stopped":
            status = status_from(event["status"])
            self._report_stops(status, {status.focus}, allThreadsStopped=True)
        elif event["event"] == "joined":
            self._report_stops(status_from(event["status"]), set(event["threads"]), preserveFocusHint=True)
        elif event["event"] == "resumed":
            assert self._inspection is not None
            self._inspection.forget()
            # Also for a step: VS Code moves its focus to any thread that it still thinks is paused.
            first = next((each["id"] for each in self._threads.as_list()), 1)
            send("continued", threadId=first, allThreadsContinued=True)
            self._threads.update(await self._job.status())
        elif event["event"] == "changed":
            renamed = self._threads.update(await self._job.status())
            if renamed and self._editor.supports_invalidated_event:
                send("invalidated", areas=["threads"])

    def _report_stops(self, status: JobStatus, thread_ids: Collection[str | None], **flags: bool) -> None:
        self._threads.update(status)
        self._stopped_at = time.monotonic()
        for thread in status.threads:
            if thread.id in thread_ids:
                self._report_stop(thread, flags)

    def _report_stop(self, thread: ThreadStatus, flags: dict[str, bool]) -> None:
        if thread.detail and thread.reason not in ("", "exception"):
            self._connection.event("output", category="important", output=f"rankdbg: {thread.detail}\n")
        self._connection.event(
            "stopped",
            threadId=self._threads.number_of(thread),
            reason=self._reason_for(thread, is_late="preserveFocusHint" in flags),
            hitBreakpointIds=thread.breakpoints,
            **({"text": thread.detail} if thread.detail else {}),
            **flags,
        )

    def _reason_for(self, thread: ThreadStatus, is_late: bool) -> str:
        # nvim-dap answers a second `stopped` with `continue`, unless its reason is a pause.
        if is_late and "neovim" in (self._editor.client_id, self._editor.misspelt_client_id):
            return "pause"
        return thread.reason or "pause"

    def _say_it_is_over(self) -> None:
        if self._has_said_goodbye:
            return
        self._has_said_goodbye = True
        if self._job.exit_status is not None:
            self._connection.event("exited", exitCode=self._job.exit_status)
        self._connection.event("terminated")
