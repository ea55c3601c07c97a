"""Takes the session of `run` off its terminal: at `detach`, at a logout, or from the start."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from pathlib import Path

from rankdbg.api.client import Client, status_from
from rankdbg.api.host import JobHost
from rankdbg.common.client.events import Event
from rankdbg.errors import JobEndedError, RankdbgError
from rankdbg.frontends.cli.background import Runner
from rankdbg.frontends.cli.signals import Signals
from rankdbg.frontends.console import overview
from rankdbg.frontends.prompt.screen import Screen

_SECONDS_TO_FAIL = 2.0


class Detacher:
    def __init__(self, host: JobHost, screen: Screen, signals: Signals) -> None:
        self.runner = Runner()
        self.has_detached = False
        self._host = host
        self._screen = screen
        self._signals = signals

    async def detach(self) -> None:
        try:
            output = self._host.output_file()
            await self.runner.leave_the_terminal(
                output, lambda: self._screen.note(f"The job's output goes to {output}.")
            )
        except (RankdbgError, OSError) as error:
            self._screen.note(f"The session stays at this terminal: {error}")
            return
        self.has_detached = True
        self._signals.forget_the_terminal()
        self._host.on_left_the_terminal()
        # Whoever attaches gets the notices first-hand, and would read them twice in that file.
        self._screen.become_a_log(is_muted=lambda: self._host.has_client)

    async def detach_once_started(self, client: Client) -> None:
        """A command that fails at once, as sbatch does at a wrong option, does so in the user's sight."""
        self._host.send_input(b"")
        early: list[Event] = []
        client.listeners.append(early.append)
        give_up_at = time.monotonic() + _SECONDS_TO_FAIL
        with contextlib.suppress(JobEndedError):
            while time.monotonic() < give_up_at and not self._host.has_only_batch_jobs:
                if (await client.describe())["state"] != "running":
                    break
                await asyncio.sleep(0.05)
        client.listeners.remove(early.append)
        print(self._host.folder.id, flush=True)
        if client.ended.is_set():
            self._screen.job_output(Path(self._host.output_file()).read_bytes())
            return
        await self.detach()
        for event, listener in itertools.product(early, client.listeners):
            listener(event)  # again, so that the file tells the whole story

    def say_if_unattended(self, hold: float, event: Event) -> None:
        if event["event"] == "stopped" and not self._host.has_client:
            job = self._host.folder.id
            self._screen.show(overview.summarize(status_from(event["status"]).threads).shown)
            self._screen.note(f"The job waits up to {hold:g} s (--hold) for `rankdbg attach {job}`.")
