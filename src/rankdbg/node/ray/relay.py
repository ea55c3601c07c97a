"""The relay on a node of a Ray cluster. The workers are Ray's, so it never ends one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time

from rankdbg.common.domain.ray_packages import JOB_CONFIG_VARIABLE, UNREACHABLE, Originals
from rankdbg.common.protocol.relay import FromAgent, Occupied, RelayToNode, Terminate
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.relay import file_names, files, node, shared, tickets
from rankdbg.node.relay.dialer import Dialer, FirstRelayLink
from rankdbg.node.relay.tickets import UnreachableError

_FIRST_LINK_SECONDS = 8  # the workers wait meanwhile, and Ray gives each a minute to start
_IDLE_SECONDS = 3
_SECONDS_FOR_RAY_TO_STOP = 4
_FIX = (
    "Start rankdbg on a host that the nodes can reach, as with `--ssh HEAD_NODE`. "
    "RANKDBG_ADDRESS and RANKDBG_PORT say where they are to dial."
)


class RayRelay(node.NodeRelay):
    def __init__(self, folder: str) -> None:
        super().__init__(Dialer(ticket=tickets.load(os.path.join(folder, shared.TICKET))))
        self._folder = folder
        self._originals = Originals(os.environ)
        self._submitted: set[int] = set()  # the processes of a submitted job's command

    async def stay_linked(self, link: FirstRelayLink | None = None) -> None:
        try:
            link = await self._first_link()
        except UnreachableError as error:
            await self._turn_the_workers_away(f"{error} {_FIX}")
        except (RankdbgError, ImportError) as error:
            await self._turn_the_workers_away(str(error))
        else:
            await super().stay_linked(link)

    async def _first_link(self) -> FirstRelayLink:
        deadline = time.monotonic() + _FIRST_LINK_SECONDS
        while True:
            try:
                return await self.connect()
            except UnreachableError as error:
                if error.is_refused or time.monotonic() > deadline:
                    raise
            await self.dialer.pause()

    async def _turn_the_workers_away(self, cause: str) -> None:
        """For as long as there are some, so that the next ones need not wait. An agent tells the user."""
        with contextlib.suppress(OSError):
            text = f"{socket.gethostname()} runs without the debugger. {cause}"
            shared.write(os.path.join(self._folder, UNREACHABLE), text)
        self.agents.cut_off(paused=False)
        await asyncio.sleep(_IDLE_SECONDS)
        while self.agents.pids:
            await asyncio.sleep(_IDLE_SECONDS)

    def _is_pointless(self, error: UnreachableError, has_had_a_link: bool) -> bool:
        return error.is_refused or not self.agents.pids

    def on_signal(self, name: str) -> None:
        """It says nothing about the workers, which are in no Slurm step of the session's."""

    def _occupancy(self) -> Occupied:
        return {"type": "occupied", "value": bool(self.agents.pids), "by_ray": True}

    def _obey(self, link: FirstRelayLink, message: RelayToNode) -> None:
        if message["type"] == "files":
            link.send(files.answer(message))
        elif message["type"] == "terminate":
            self._tasks.start(self._end_submitted_commands(message))
        else:
            super()._obey(link, message)
            if message["type"] == "back":
                link.send({"type": "container"})  # a node's libraries may be none of the first host's

    async def _end_submitted_commands(self, message: Terminate) -> None:
        """The first relay asks Ray to, if it can. Ray then ends the job's workers, as after any driver."""
        await asyncio.sleep(_SECONDS_FOR_RAY_TO_STOP)
        if pids := list(self._submitted.intersection(self.agents.pids)):
            await tree.end_all(message["kill"], pids, message["seconds"])

    async def _to_hub(self, wrapped: FromAgent) -> None:
        message = wrapped["message"]
        if message["type"] == "hello":
            environment = tree.launch_details(message["pid"])[1]
            self._originals.learn_from(environment)
            (self._submitted.add if JOB_CONFIG_VARIABLE in environment else self._submitted.discard)(
                message["pid"]
            )
        elif message["type"] in ("left", "reply"):  # these may hold what was read from outside the process
            wrapped = file_names.renamed(wrapped, self._originals.of)
        await super()._to_hub(wrapped)


def main(descriptor: str, folder: str) -> None:
    node.serve_in_the_background(int(descriptor), "links this node's Ray workers", lambda: RayRelay(folder))
