"""`rankdbg run`: the hub, the relay and a front end, from the job's start to its end."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import TextIO

from rankdbg.cli import frontends
from rankdbg.cli.frontends import FrontEnds
from rankdbg.cli.options import RunOptions
from rankdbg.console import locations, script
from rankdbg.core.paths import Roots, is_windows
from rankdbg.core.session import Options
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub import registry, server
from rankdbg.hub.client import Client
from rankdbg.hub.files import Files
from rankdbg.hub.hub import Hub, Outcome
from rankdbg.hub.registry import JobFolder
from rankdbg.launch import local
from rankdbg.prompt import keyboard
from rankdbg.prompt.prompt import Prompt
from rankdbg.prompt.screen import Screen
from rankdbg.wire.messages import BreakpointSpec

_NO_RANK_JOINED = (
    "No Python process of the job joined the debugger. If the command does start Python, something kept the "
    "agent out: an overwritten PYTHONPATH (install rankdbg in the job's Python, or extend the variable "
    "instead), a cleared environment (env -i, sudo), or python -I, -E or -S."
)


@dataclass
class Plan:
    command: list[str]
    options: RunOptions
    env: dict[str, str | None] = field(default_factory=dict)  # None takes a variable away
    waits_for_editor: bool = False


def run(plan: Plan) -> int:
    return asyncio.run(Run(plan).to_the_end())


class Run:
    def __init__(
        self, plan: Plan, editor: Callable[[Hub, JobFolder], Coroutine[None, None, None]] | None = None
    ) -> None:
        """`editor` runs beside a job that an editor has started."""
        options = plan.options
        self._plan = plan
        self._editor = editor
        self._screen = Screen()
        self._front_ends = FrontEnds(options.commands or [], options.as_json, options.listen, options.gather)
        self._has_prompt = self._front_ends.has_prompt and editor is None
        self._interrupts = 0

    async def to_the_end(self) -> int:
        plan, roots = self._plan, _roots_in(self._plan.options.maps or [])
        port = self._front_ends.bind()
        folder = registry.create()
        try:
            self._hub = hub = Hub(folder.id, plan.command, self._session_options(roots), Files(roots))
            hub.on_output = self._screen.job_output
            for typed in plan.options.breakpoints or ():
                hub.session.breakpoints.add(await self._read_breakpoint(typed), None)
            outcome = await self._serve(folder, port)
        finally:
            folder.remove()
        self._sum_up(outcome)
        return outcome.status

    def _session_options(self, roots: Roots) -> Options:
        options = self._plan.options
        return Options(
            ranks=options.ranks,
            held=self._plan.waits_for_editor or (options.listen is not None and not options.no_wait),
            just_my_code=not options.libraries,
            stop_on_entry=options.stop_on_entry,
            keep_timeouts=options.keep_timeouts,
            hold_seconds=options.hold,
            pycharm=options.pycharm or "",
            roots=list(roots.pairs),
        )

    async def _read_breakpoint(self, typed: str) -> BreakpointSpec:
        wanted, files = locations.parse(typed), self._hub.files
        if wanted.get("file") == "":
            raise UsageError(f"The breakpoint {typed!r} names no file.", "Write FILE:LINE.")
        if "file" in wanted:
            wanted["file"] = await files.jobs_path(locations.find_file(wanted["file"]))
        spec = await files.complete(wanted)
        if spec.get("line") != wanted.get("line"):
            self._screen.note(
                f"Line {wanted['line']} has no code, so the breakpoint is at line {spec['line']}."
            )
        return spec

    async def _serve(self, folder: JobFolder, port: socket.socket | None) -> Outcome:
        plan, hub = self._plan, self._hub
        answers = _take_stdout() if self._front_ends.as_json else sys.stdout
        async with server.serving(hub, folder), frontends.watching(folder, self._screen, port) as client:
            await self._attach(client)
            self._handle_signals()
            link, relay = await local.start(
                plan.command, plan.env, folder.path, _size() if self._has_prompt else None
            )
            job = asyncio.create_task(hub.run(link))
            self._serving_editor = self._editor and asyncio.create_task(self._editor(hub, folder))
            await self._drive(client, answers)
            outcome = await job
            await client.ended.wait()
        if not (self._has_prompt and outcome.left_running):
            relay.wait()
        return outcome

    async def _attach(self, client: Client) -> None:
        options = self._plan.options
        if self._front_ends.commands:
            await client.attach(self._front_ends.gather_seconds)
        elif self._has_prompt:
            await client.attach()
        elif (
            options.listen is None and self._editor is None and (options.breakpoints or options.stop_on_entry)
        ):
            self._screen.note(
                "There is no terminal, so nothing will stop the job. "
                f"Add -x or --listen, or use `rankdbg attach {self._hub.job_id}`."
            )

    async def _drive(self, client: Client, answers: TextIO) -> None:
        front_ends = self._front_ends
        try:
            if front_ends.commands:
                await script.run(client, front_ends.commands, answers, front_ends.as_json)
            elif self._has_prompt:
                await Prompt(client, self._screen, self._type_into_job).run()
        except Exception as error:  # the job matters more than the debugger
            self._screen.note(f"The prompt failed ({error!r}). The job runs on.")
        self._handle_signals()
        with contextlib.suppress(RankdbgError):
            await client.detach()
        if self._has_prompt:
            with keyboard.passed_to(self._type_into_job):
                await client.ended.wait()

    def _type_into_job(self, data: bytes) -> None:
        self._hub.to_relays("input", data=data.decode("latin-1"))

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        handlers = {
            signal.SIGTERM: self._hub.terminate,
            signal.SIGINT: self._on_interrupt,
            signal.SIGHUP: self._hub.terminate,
        }
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, handler)
        if self._has_prompt:
            loop.add_signal_handler(signal.SIGWINCH, lambda: self._hub.to_relays("resize", size=_size()))

    def _on_interrupt(self) -> None:
        """With no prompt to open, Ctrl-C is the job's. A second one ends it."""
        self._interrupts += 1
        if self._interrupts > 1:
            self._hub.terminate()
            return
        self._hub.let_go()
        if self._has_prompt or not _terminal_sent_it_to_the_job():
            self._hub.to_relays("signal", number=signal.SIGINT)

    def _sum_up(self, outcome: Outcome) -> None:
        hub, note = self._hub, self._screen.note
        if outcome.error:
            note(outcome.error)
            return
        if outcome.left_running:
            names = ", ".join(f"{name} (pid {pid})" for pid, name in outcome.left_running)
            note(f"The command left these running, and so do we: {names}.")
        if hub.is_ending:
            note("The job was ended.")
        elif not hub.session.roster.ever_had_a_rank:
            note(_NO_RANK_JOINED)


def _roots_in(maps: list[str]) -> Roots:
    roots = Roots()
    for text in maps:
        users, _, jobs = text.partition("=")
        roots.add(
            users if is_windows(users) else os.path.abspath(os.path.expanduser(users)), os.path.realpath(jobs)
        )
    return roots


def _take_stdout() -> TextIO:
    """Keep stdout for JSON alone, and send the job's to stderr."""
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(2)
    return columns, rows


def _terminal_sent_it_to_the_job() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
