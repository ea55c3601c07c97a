"""Builds the hub from its parts, and runs it from the job's start to its end."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from rankdbg.common.protocol.messages import JobSummary
from rankdbg.common.system.link import RelayLink
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError
from rankdbg.hub.core import no_ranks
from rankdbg.hub.core.allocations import Allocations
from rankdbg.hub.core.breakpoints import target_of
from rankdbg.hub.core.loading import Loading
from rankdbg.hub.core.options import Options
from rankdbg.hub.core.session import Phase, Session
from rankdbg.hub.server.checks import CheckRunner
from rankdbg.hub.server.collector import Collector
from rankdbg.hub.server.control import Control
from rankdbg.hub.server.dispatch import Dispatcher
from rankdbg.hub.server.events import Events
from rankdbg.hub.server.files import Files, RemoteFiles
from rankdbg.hub.server.findings import Findings
from rankdbg.hub.server.job_log import JobLog
from rankdbg.hub.server.pace import PaceWatch
from rankdbg.hub.server.requests import Requests
from rankdbg.hub.server.router import FIRST, Router
from rankdbg.hub.server.sampler import Sampler
from rankdbg.hub.server.scenes import Scenes
from rankdbg.hub.server.tracing import Tracing
from rankdbg.hub.server.unresponsive import Unresponsive

# Runs the command where the relay is, and returns the link that it makes, if any.
Redial = Callable[[list[str]], Awaitable[RelayLink | None]]

_ABORTED = 124
_REDIAL_SECONDS = 2.0


@dataclass
class JobOutcome:
    status: int
    error: str = ""  # why the command did not start, or why its status is unknown
    left_running: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class Identity:
    id: str
    command: list[str]
    name: str = ""
    output: str = ""  # the file that takes it, once the session has left its terminal
    guest_of: str = ""  # such as `--pid 12`, for a job that was started without us


@dataclass(frozen=True)
class Hub:
    identity: Identity
    session: Session
    allocations: Allocations
    files: Files
    router: Router
    requests: Requests
    unresponsive: Unresponsive
    control: Control
    findings: Findings
    pace: PaceWatch
    tracing: Tracing
    events: Events
    log: JobLog
    _loading: Loading
    _checks: CheckRunner
    _dispatcher: Dispatcher

    async def run(self, redial: Redial) -> JobOutcome:
        """Serve the relays until the job is over."""
        while (outcome := await self._serve_link()) is None:
            self._dispatcher.on_link_lost()
            if not await self._reconnect(redial):
                outcome = JobOutcome(
                    RankdbgError.exit_status,
                    "The relay cannot be reached. The job runs on, without the debugger.",
                )
                break
        if not outcome.error:
            await self._conclude(has_failed=outcome.status != 0)
        if self.findings.has_aborted:
            outcome.status = _ABORTED
        self.router.send_to_first({"type": "heard"})
        self._dispatcher.on_job_over()
        if self.session.is_watched and self.session.table.ever_had_a_rank and not self.control.is_ending:
            self._point_out_unhit_breakpoints()
        code = None if self.session.options.is_guest else outcome.status  # a guest sees only its stand-in's
        self.events.tell({"event": "exited", "code": code, "status": self.session.status()})
        return outcome

    def why_no_rank_joined(self) -> str:
        """Empty if one did."""
        table, causes = self.session.table, self._dispatcher.missed_pythons
        return "" if table.ever_had_a_rank else no_ranks.explain(causes, table.ever_had_a_launcher)

    def describe(self) -> JobSummary:
        session, identity = self.session, self.identity
        state = "stopped" if session.phase is Phase.STOPPED else "running"
        return {
            "id": identity.id,
            "name": identity.name,
            "command": shlex.join(identity.command),
            "state": self.allocations.state
            or ("waiting for an editor" if session.options.awaits_client else state),
            "awaits_editor": session.options.awaits_client,
            "ranks": len(session.table.live_ranks()),
            "slurm": list(self.allocations.jobs),
            "slurm_jobs": list(self.allocations.jobs.values()),
            "output": identity.output,
            "guest_of": identity.guest_of,
        }

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Keeps watch on the job in the background."""
        watchers = {
            "silent ranks": self.unresponsive.watch,
            "hangs": self.findings.watch,
            "time limits": self._watch_time_limits,
        }
        with contextlib.ExitStack() as stack:
            for name, watch in watchers.items():
                tasks = BackgroundTasks(f"Watching for {name}", self.log.faults)
                tasks.start(watch())
                stack.callback(tasks.cancel)
            yield

    async def _serve_link(self) -> JobOutcome | None:
        """None if the link is lost before the job is over."""
        async for message in self.router.messages():
            if message["type"] == "finished":
                left = [(pid, command) for pid, command in message.get("left", ())]
                return JobOutcome(message["status"], message.get("error", ""), left)
            with self.log.faults.guard("Handling a message"):
                self._dispatcher.on_relay_message(FIRST, message)
        return None

    async def _reconnect(self, redial: Redial) -> bool:
        way = self._dispatcher.reconnect
        if way is None:
            return False
        grace = self.control.link_grace
        meanwhile = f"stays at any stop for up to {grace:g} s (--link-grace)" if grace else "runs on"
        self.events.note(f"The link is lost. The job {meanwhile}, and writes its output to {way['log']}.")
        while (link := await redial(way["command"])) is None:
            if self.control.is_ending:
                return False
            await asyncio.sleep(_REDIAL_SECONDS)
        self.router.connect(link)
        self.control.tell_the_link_grace()
        self.events.note("The link is back.")
        return True

    async def _conclude(self, has_failed: bool) -> None:
        async def serve() -> None:
            await self._serve_link()
            self.router.disconnect()

        serving = asyncio.create_task(serve())  # the relay stays, for the source of a finding's lines
        with self.log.faults.guard("Explaining the job's end"):
            await self._checks.finish()
            await self.pace.finish()
            await self.tracing.finish()
            await self.findings.conclude(has_failed)
        serving.cancel()

    async def _watch_time_limits(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self.session.phase is Phase.STOPPED:
                for warning in self.allocations.warnings_for_a_pause(time.monotonic()):
                    self.events.note(warning)

    def _point_out_unhit_breakpoints(self) -> None:
        for point in self.session.breakpoints.all():
            spec = point.spec
            if point.hits == 0 and not (spec.get("log_message") or spec.get("disabled")):
                self.events.note_once(
                    f"The breakpoint at {target_of(spec)} never stopped the job.{self._loading.excuse(spec)}"
                )


def build_hub(
    identity: Identity,
    options: Options,
    link: RelayLink,
    *,
    remote: str | None = None,
    on_output: Callable[[int, bytes], None] = lambda stream, data: None,
) -> Hub:
    """`remote` names the job's place, if it does not see our files."""
    session, allocations, loading, events = (
        Session(options, time.monotonic),
        Allocations(),
        Loading(),
        Events(),
    )
    log = JobLog(identity.id, events.note_once)
    router = Router(link, log)
    files = (
        Files(router, events.note_once, log.faults)
        if remote is None
        else RemoteFiles(router, remote, events.note_once, log.faults)
    )
    requests = Requests(router.send_to_agents)
    control = Control(session, router, events, log.faults)
    unresponsive = Unresponsive(session, requests, files.source, control.advance)
    sampler = Sampler(session, requests, unresponsive)
    collector = Collector(session, requests, unresponsive, identity.command)
    scenes = Scenes(session.table, requests, router.send_to_agents, log.faults)
    findings = Findings(
        session, allocations, sampler, collector, scenes, files.source, control, events, log.faults
    )
    checks = CheckRunner(
        session, router.send_to_agents, findings.add, findings.add_note, control.advance, log.faults
    )
    pace = PaceWatch(session, requests, findings, control.advance, log.faults)
    tracing = Tracing(session, router.send_to_agents, findings, events.note_once, control.advance, log.faults)
    dispatcher = Dispatcher(
        session,
        allocations,
        loading,
        router,
        files,
        requests,
        control,
        findings,
        checks,
        pace,
        tracing,
        events,
        log,
        on_output,
    )
    return Hub(
        identity,
        session,
        allocations,
        files,
        router,
        requests,
        unresponsive,
        control,
        findings,
        pace,
        tracing,
        events,
        log,
        loading,
        checks,
        dispatcher,
    )
