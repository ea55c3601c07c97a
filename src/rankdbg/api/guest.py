"""A session on a job that was started without rankdbg. Leaving it never ends the job."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess

from rankdbg.api import external
from rankdbg.api.host import JobHost
from rankdbg.api.spec import LaunchSpec
from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.messages import AGENTS_SOCKET, JOB_VARIABLE, RELAY_VARIABLE
from rankdbg.common.system.processes import helper
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError
from rankdbg.hub.launch.target import Stdio
from rankdbg.hub.server.hub import Identity
from rankdbg.node.command.injection import name_of_job
from rankdbg.node.entry import main as entry
from rankdbg.node.probes import survey
from rankdbg.node.relay import shared

_SECONDS_FOR_A_NODE = 300
_SECONDS_BETWEEN_LOOKS = 0.05


class CannotEnterError(RankdbgError):
    """The job is there, and can still be looked at from outside."""


class GuestHost(JobHost):
    """The relay runs a stand-in for the command, which ends with the session."""

    def __init__(self, pid: int | None, slurm_job: str | None) -> None:
        self._pid, self._slurm_job = pid, slurm_job or ""
        self._shown = ["Slurm", "job", self._slurm_job] if pid is None else external.arguments_of(pid)
        quiet = subprocess.DEVNULL
        super().__init__(
            LaunchSpec(helper("node.entry.main")), stdio=Stdio(quiet, quiet, quiet, is_detached=True)
        )
        self._options.is_guest = True
        self.has_the_job_ended = False

    async def enter(self) -> None:
        """In place of `prepare` and `start`. It returns once all ranks have joined."""
        await self.prepare()
        await self.start()
        socket = os.path.join(self.folder.path, AGENTS_SOCKET)
        while not (os.path.exists(socket) or self.is_over):
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        job = name_of_job(os.path.join(shared.root(), self.folder.id))
        outcomes = await asyncio.to_thread(self._enter_all, {RELAY_VARIABLE: socket, JOB_VARIABLE: job})
        for each in outcomes:
            if isinstance(each, str):
                raise CannotEnterError(each)
            if failure := each["failure"]:
                raise CannotEnterError(failure["message"], failure["fix"])
        if not self._hub.session.table.ever_had_a_rank:
            raise RankdbgError("That job has no Python process that is a rank.", code="not-found")
        if absent := self._hub.session.table.absent():
            self._hub.events.note(
                f"This session lacks {ranksets.describe(absent)}, which may run on other hosts. "
                "Their timeouts go on during a pause."
            )
        self._watching = BackgroundTasks("Waiting for the job's end", self._hub.log.faults)
        self._watching.start(self._leave_after_the_ranks())

    async def leave(self) -> None:
        self.terminate()
        await self.wait()

    def _enter_all(self, variables: dict[str, str]) -> list[entry.Entered | str]:
        if self._pid is not None:
            return [entry.enter(survey.around(self._pid), variables)]
        return external.on_each_node(
            self._slurm_job, "node.entry.main", json.dumps(variables), _SECONDS_FOR_A_NODE
        )

    async def _leave_after_the_ranks(self) -> None:
        while not self._hub.control.is_ending and not self.is_over:
            if not any(each.alive for each in self._hub.session.table.ranks.values()):
                self.has_the_job_ended = True
                self.terminate()
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _identity(self) -> Identity:
        option = f"--slurm {self._slurm_job}" if self._pid is None else f"--pid {self._pid}"
        return Identity(self.folder.id, self._shown, guest_of=option)
