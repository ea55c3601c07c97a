"""Runs a job's hub in this process, and has a relay start the job."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass

from rankdbg.analysis.diff.runs import Run
from rankdbg.api import locations
from rankdbg.api.records import RecordKeeper
from rankdbg.api.spec import LaunchSpec, check_names, maps_of, size_in, target_of, variables_of
from rankdbg.api.summary import Summary, summarize
from rankdbg.common.domain import containers, ranksets
from rankdbg.common.formats.snapshots import Report
from rankdbg.common.protocol.messages import BreakpointSpec, Recording, Tracing
from rankdbg.common.protocol.requests import REAL_PATHS
from rankdbg.common.system.link import RelayLink
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub.core.options import Options
from rankdbg.hub.launch.launcher import RelayLauncher
from rankdbg.hub.launch.target import Stdio
from rankdbg.hub.server import server
from rankdbg.hub.server.hub import Identity, JobOutcome, build_hub
from rankdbg.node.directory import history, registry
from rankdbg.node.relay import shared
from rankdbg.report import files as report_files
from rankdbg.report import traces

_SHORTEST_HANG_SECONDS = 0.5
_RELATIVE_SCRIPT = re.compile(r"[^\s=/-][^\s=]*\.(py|sh|sbatch|slurm)")
_OUR_OWN = Stdio()
_USUAL_STEPS = "0-9"


@dataclass(frozen=True)
class Terminal:
    """Gives the job a terminal of its own, so that a prompt can have the real one."""

    size: Callable[[], tuple[int, int]]
    show: Callable[[bytes], None]


class JobHost:
    """Inside `async with`, the hub takes clients. `prepare` and then `start` get the job going.

    Leaving the block does not end the job: it runs on without the debugger.
    """

    def __init__(
        self,
        spec: LaunchSpec,
        *,
        stdio: Stdio = _OUR_OWN,
        terminal: Terminal | None = None,
        awaits_editor: bool = False,
        starts_detached: bool = False,
        ends_with_us: bool = False,
    ) -> None:
        if not spec.command or not spec.command[0]:
            raise UsageError("There is no command to run.", 'Give one, such as ["python", "train.py"].')
        report_files.check_names(list(spec.reports))
        self.target = target_of(spec)
        self._spec = spec
        self._stdio = stdio
        self._terminal = terminal
        self._options = _options_for(spec, awaits_editor)
        self._ticket = self._checked_ticket()
        self._reference = traces.load(spec.against) if spec.against else None
        self._trace = traces.TraceWriter(spec.trace) if spec.trace else None
        self._options.tracing = _tracing_for(spec, self._reference)
        self._starts_detached = starts_detached
        self._ends_with_us = ends_with_us
        self._has_started = False
        self._missing_script = ""
        self._outcome: JobOutcome | None = None

    async def __aenter__(self) -> JobHost:
        async with contextlib.AsyncExitStack() as stack:
            self.folder = folder = registry.create()
            stack.callback(shared.remove, os.path.join(shared.root(), folder.id))  # if the relay is killed
            stack.callback(folder.remove)
            self._named = identity = self._identity()
            if self._starts_detached:
                output = self._open_output()
                self._stdio = Stdio(subprocess.DEVNULL, output, output, is_detached=True)
            self._launcher = RelayLauncher(self.target, self._stdio)
            stack.callback(self._launcher.close)
            link = await self._reach_the_relay()
            self._hub = hub = build_hub(
                identity,
                self._options,
                link,
                remote=self.target.name if self.target.is_remote else None,
                on_output=self._show_output,
            )
            hub.tracing.begin(self._trace, self._reference)
            stack.push_async_callback(self._part_from_the_relay)
            self._record = RecordKeeper(hub, self._spec)
            hub.findings.on_change += [self._on_findings, self._record.on_findings]
            self._tasks = BackgroundTasks("Keeping the job's record", hub.log.faults)
            stack.callback(self._tasks.cancel)
            self._running = asyncio.create_task(hub.run(self._launcher.reconnect))
            stack.callback(self._running.cancel)
            await stack.enter_async_context(server.serving(hub, folder))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def _identity(self) -> Identity:
        return Identity(self.folder.id, list(self._spec.command), self._spec.name)

    async def _reach_the_relay(self) -> RelayLink:
        return await self._launcher.start_relay(
            self.folder.id, self._spec.command[0], self._terminal is not None
        )

    async def _part_from_the_relay(self) -> None:
        self._hub.router.disconnect()
        outcome = self._outcome
        if outcome is None:
            stays = self._has_started
        else:  # it keeps the terminal for what is left running
            stays = self._terminal is not None and bool(outcome.left_running or outcome.error)
        if not stays:
            await self._launcher.wait_for_the_relay()

    async def prepare(self) -> None:
        """Find the job's folder and its breakpoints' files. Clients that are connected get the notes."""
        hub = self._hub
        await hub.files.settle(self.target.cwd, maps_of(self._spec), self._launcher.mounts)
        self._options.roots = list(hub.files.roots.pairs)
        self._options.recording = self._recording()
        for typed in self._spec.breakpoints:
            hub.session.breakpoints.add(await self._read_breakpoint(typed), None)

    async def start(self, editors_python: str | None = None) -> None:
        """`editors_python` is given if an editor has filled the command with this machine's paths."""
        command = list(self._spec.command)
        if editors_python is not None and self.target.is_remote:
            command = [await self._remote_word(word, editors_python) for word in command]
        if self.target.is_remote:
            self._missing_script = await self._script_that_is_not_there(command)
        self._has_started = True
        self._hub.router.send_to_first(
            {
                "type": "start",
                "id": self.folder.id,
                "command": command,
                "env": variables_of(self._spec),
                "folder": str(self.folder.path),
                "ticket": self._ticket,
                "py_spy": os.path.join(sysconfig.get_path("scripts"), "py-spy"),
                "terminal": self._terminal.size() if self._terminal else None,
                "ends_with_hub": self._ends_with_us,
            },
        )
        self._hub.control.tell_the_link_grace()
        self._tasks.start(self._record.keep_up_to_date())

    def output_file(self) -> str:
        """Where the job's output goes once the session has left its terminal. The first call makes it."""
        if not self._named.output:
            os.close(self._open_output())
        return self._named.output

    def _open_output(self) -> int:
        name, flags = f"rankdbg-{self.folder.id}.out", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        for folder in (os.curdir, history.folder()):
            with contextlib.suppress(OSError):
                os.makedirs(folder, 0o700, exist_ok=True)
                descriptor = os.open(os.path.join(folder, name), flags, 0o600)
                self._named.output = os.path.abspath(os.path.join(folder, name))
                return descriptor
        raise RankdbgError(f"Cannot make {name} for the job's output, here or in {history.folder()}.")

    def on_left_the_terminal(self) -> None:
        self._hub.router.send_to_first({"type": "detached", "pid": os.getpid(), "output": self.output_file()})

    @property
    def is_over(self) -> bool:
        return self._running.done()

    @property
    def has_client(self) -> bool:
        return self._hub.session.has_client

    @property
    def has_only_batch_jobs(self) -> bool:
        """The command has submitted them, and ended."""
        return self._hub.allocations.are_all_that_is_left

    async def wait(self) -> None:
        self._outcome = await self._running

    def sum_up(self) -> Summary:
        """After `wait`. Writes the reports and the record for the last time."""
        assert self._outcome is not None
        summary = summarize(self._outcome, self._hub, self._spec, self._missing_script)
        summary.notes[:0] = self._write_reports()
        is_unknown = bool(summary.error) and summary.status == RankdbgError.exit_status
        self._record.on_end(None if is_unknown else summary.status, summary.sentences)
        return summary

    @property
    def report(self) -> Report:
        """All that has been found so far."""
        return self._hub.findings.report

    def terminate(self, *, quietly: bool = False) -> None:
        self._hub.control.terminate(quietly=quietly)

    def stop_awaiting_editor(self) -> None:
        self._hub.control.release_hold()

    def pass_on_signal(self, name: str, *, to_group: bool) -> bool:
        """Says whether the clients were detached for it. `to_group` sends it as a terminal would."""
        control = self._hub.control
        if name == "SIGINT" and self._hub.allocations.jobs and not control.was_interrupted:
            self._hub.events.note("Another Ctrl-C cancels the job.")
        return control.pass_on_signal(name, to_group)

    def suspend(self) -> None:
        self._hub.control.suspend()

    def resume(self) -> None:
        """Call it whenever this process has been stopped, also without `suspend`."""
        self._hub.control.resume()

    def send_input(self, data: bytes) -> None:
        """For a job that does not share our stdin. No data ends the input."""
        self._hub.router.send_to_first({"type": "input", "data": data.decode("latin-1")})

    def resize(self) -> None:
        if self._terminal is not None:
            self._hub.router.send_to_all({"type": "resize", "size": self._terminal.size()})

    def _show_output(self, stream: int, data: bytes) -> None:
        if self._terminal is None:
            self._stdio.write(stream, data)
        else:
            self._terminal.show(data)

    def _checked_ticket(self) -> str | None:
        ticket = self._spec.ticket
        if ticket and not self.target.is_remote:
            ticket = os.path.abspath(ticket)
            if os.path.isdir(ticket) or not os.access(os.path.dirname(ticket), os.W_OK):
                raise UsageError(f"--ticket: cannot write {ticket}.", "Name a file in a folder that exists.")
        return ticket

    def _recording(self) -> Recording | None:
        spec, is_remote = self._spec, self.target.is_remote
        if spec.record is None:
            return None
        folder = os.path.join(self._hub.files.cwd if is_remote else os.getcwd(), spec.record)
        if not is_remote:
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
            except OSError as error:
                raise UsageError(f"--record: cannot make the folder {folder}: {error.strerror}.") from None
        return {"folder": folder, "ranks": spec.record_ranks, "limit": size_in(spec.record_limit)}

    async def _read_breakpoint(self, typed: str) -> BreakpointSpec:
        wanted, files = locations.parse(typed), self._hub.files
        if wanted.get("file") == "":
            raise UsageError(f"The breakpoint {typed!r} names no file.", "Write FILE:LINE.")
        if "file" in wanted:
            try:
                wanted["file"] = await locations.find_for_job(wanted["file"], files)
            except UsageError as error:
                if error.code != "not-found" or not containers.names_a_container(self._spec.command):
                    raise
                return files.leave_to_the_container(wanted, error)
        spec = await files.complete(wanted)
        if spec.get("line") != wanted.get("line"):
            self._hub.events.note(
                f"Line {wanted['line']} has no code, so the breakpoint is at line {spec['line']}."
            )
        return spec

    async def _script_that_is_not_there(self, command: list[str]) -> str:
        """It explains a failure, and causes none: the command may change folder first, or make the file."""
        scripts = list(filter(_RELATIVE_SCRIPT.fullmatch, command[1:]))[:1]
        return "" if all(await self._hub.router.ask_about_files(REAL_PATHS, scripts)) else scripts[0]

    async def _remote_word(self, word: str, editors_python: str) -> str:
        if word == editors_python:
            (exists,) = await self._hub.router.ask_about_files(REAL_PATHS, [word])
            return word if exists else self._launcher.python
        if os.path.isabs(word) and os.path.isfile(word):
            return await self._hub.files.jobs_path(word)
        return word

    def _on_findings(self) -> None:
        for failure in self._write_reports():  # at once, since a hung job is often killed
            self._hub.events.note(failure)

    def _write_reports(self) -> list[str]:
        """Returns what went wrong."""
        failures = []
        for name in self._spec.reports:
            with self._hub.log.faults.guard("Writing the report"):
                try:
                    report_files.save(self.report, name)
                except RankdbgError as error:
                    failures.append(str(error))
        return failures


def _options_for(spec: LaunchSpec, awaits_editor: bool) -> Options:
    return Options(
        ranks=spec.ranks,
        awaits_client=awaits_editor,
        waits_for_attach=spec.wait_for_attach,
        link_grace=spec.link_grace if spec.ssh else 0,
        just_my_code=not spec.libraries,
        catch=list(spec.catch),
        retry=list(spec.retry),
        stop_on_entry=spec.stop_on_entry,
        keep_timeouts=spec.keep_timeouts,
        hold_seconds=spec.hold,
        hang_after=max(spec.hang_after, _SHORTEST_HANG_SECONDS),
        grace=spec.grace,
        aborts_on_hang=spec.on_hang == "abort",
        checks=check_names(spec),
        offline=spec.offline,
        pycharm=spec.pycharm or "",
    )


def _tracing_for(spec: LaunchSpec, reference: Run | None) -> Tracing | None:
    if not (spec.trace or reference):
        return None
    usual = ranksets.spell(reference.numbers) if reference and reference.numbers else _USUAL_STEPS
    return {"steps": spec.trace_steps or usual, "is_compared": reference is not None}
