"""Carries out what the checks decide."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from rankdbg.analysis.findings import Note
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.agent import CheckMessage
from rankdbg.common.system.faults import Faults
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.hub.core import checks
from rankdbg.hub.core.model import Process, Send
from rankdbg.hub.core.session import Session


class CheckRunner:
    def __init__(
        self,
        session: Session,
        send: Callable[[Send], None],
        keep: Callable[[Finding], Awaitable[None]],
        note: Callable[[Note], None],
        advance: Callable[[], None],
        faults: Faults,
    ) -> None:
        self._checks = checks.Checks(session)
        self._send = send
        self._keep = keep
        self._note = note
        self._advance = advance
        self._tasks = BackgroundTasks("Announcing a check's finding", faults)

    def on_message(self, process: Process, message: CheckMessage) -> None:
        for command in self._checks.on_message(process, message):
            if isinstance(command, Send):
                self._send(command)
            elif isinstance(command, Note):
                self._note(command)
            else:
                self._tasks.start(self._announce(command))
                self._advance()

    async def finish(self) -> None:
        await self._tasks.finish()

    async def _announce(self, command: checks.PendingFinding) -> None:
        await asyncio.sleep(command.seconds)
        await self._keep(command.finding())
        self._advance()
