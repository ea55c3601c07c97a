"""`rankdbg run`: a job and a front end, with the terminal and the signals that they share."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from typing import NamedTuple, TextIO

from rankdbg.api.client import Client
from rankdbg.api.host import JobHost, Terminal
from rankdbg.common.system.signals import stop_waking_the_loop
from rankdbg.common.system.tasks import first_of
from rankdbg.errors import RankdbgError
from rankdbg.frontends.cli import frontends, placement
from rankdbg.frontends.cli.detaching import Detacher
from rankdbg.frontends.cli.frontends import FrontEnds
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.cli.signals import Signals
from rankdbg.frontends.console import script
from rankdbg.frontends.prompt import keyboard
from rankdbg.frontends.prompt.screen import Screen


class Editor(NamedTuple):
    """One that has started the job."""

    python: str
    debugs: bool
    serve: Callable[[JobHost], Coroutine[None, None, None]]  # runs beside the job
    shows_the_notices: Callable[[], bool]  # in the very console that has our output


def run(options: RunOptions) -> int:
    placement.settle(options)
    while True:
        attempt = Run(options)
        status = attempt.runner.run(attempt.to_the_end())
        if attempt.restart_with is None:
            return status
        options.breakpoints = attempt.restart_with


class Run:
    def __init__(self, options: RunOptions, editor: Editor | None = None) -> None:
        self._options = options
        self._editor = editor
        self._screen = Screen()
        self._starts_detached = options.detach and editor is None
        options.wait_for_attach |= self._starts_detached
        self._front_ends = FrontEnds(options)
        self._has_prompt = self._front_ends.has_prompt and editor is None and not options.detach
        self._user_has_left = asyncio.Event()  # by `detach`, or by logging out
        self._prompting: asyncio.Task[list[str] | None] | None = None
        self.restart_with: list[str] | None = None
        self._host = JobHost(
            options,
            terminal=Terminal(_size, self._screen.job_output) if self._has_prompt else None,
            awaits_editor=bool(editor and editor.debugs)
            or (options.listen is not None and not options.no_wait),
            starts_detached=self._starts_detached,
        )
        self._signals = Signals(self._host, self._has_prompt, self._close_the_prompt, self._on_logout)
        self._detacher = Detacher(self._host, self._screen, self._signals)
        self.runner = self._detacher.runner

    async def to_the_end(self) -> int:
        host, editor, port = self._host, self._editor, self._front_ends.bind()
        answers = _take_stdout() if self._options.as_json else sys.stdout
        is_muted = editor.shows_the_notices if editor else None
        async with host, frontends.watching(host.folder, self._screen, port, is_muted) as client:
            await host.prepare()
            await self._attach(client)
            self._signals.handle()
            await host.start(editor.python if editor else None)
            self._serving_editor = editor and asyncio.create_task(editor.serve(host))
            if self._starts_detached:
                await self._detacher.detach_once_started(client)
            else:
                await self._drive(client, answers)
            await host.wait()
            await client.ended.wait()
        summary = host.sum_up()
        for note in summary.sentences:
            self._screen.note(note)
        if self._detacher.has_detached:
            self._screen.note(f"The job has ended, with status {summary.status}.")
        stop_waking_the_loop()
        return summary.status

    async def _attach(self, client: Client) -> None:
        options = self._options
        if options.commands:
            await client.attach(options.gather)
        elif self._has_prompt:
            await client.attach()
        elif (options.breakpoints or options.stop_on_entry) and not (
            options.listen is not None or options.wait_for_attach or self._editor
        ):
            self._screen.note(
                "There is no terminal, so nothing will stop the job. Add -x, --listen or --wait-for-attach, "
                f"or use `rankdbg attach {self._host.folder.id}`."
            )
        if options.wait_for_attach:
            client.listeners.append(partial(self._detacher.say_if_unattended, options.hold))

    async def _drive(self, client: Client, answers: TextIO) -> None:
        options, to_job = self._options, self._host.send_input
        if self._host.target.is_remote and not self._has_prompt:
            keyboard.pass_on_stdin(to_job)
        try:
            if options.commands:
                await script.run(client, options.commands, answers, options.as_json)
            elif self._has_prompt:
                prompt = frontends.prompt(client, self._screen, to_job, self._signals.on_control_z)
                self._prompting = asyncio.create_task(prompt)
                with contextlib.suppress(asyncio.CancelledError):
                    self.restart_with = await self._prompting
                    self._user_has_left.set()
        except Exception as error:  # the job matters more than the debugger
            self._screen.note(f"The prompt failed ({error!r}). The job runs on.")
        self._signals.handle()
        with contextlib.suppress(RankdbgError):
            await client.detach()
        if self._has_prompt:
            with keyboard.passed_to(to_job):
                await first_of(client.ended.wait(), self._user_has_left.wait())
            if not client.ended.is_set():
                await self._detacher.detach()

    def _on_logout(self) -> None:
        self._user_has_left.set()
        self._close_the_prompt()

    def _close_the_prompt(self) -> None:
        if self._prompting is not None:
            self._prompting.cancel()


def _take_stdout() -> TextIO:
    """Keep stdout for JSON alone, and send the job's to stderr."""
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(2)
    return columns, rows
