"""The relay in a container. The first agent there starts it, or the gateway does, for `docker exec`."""

from __future__ import annotations

import array
import asyncio
import contextlib
import json
import os
import shutil
import socket
import time
from typing import Any, cast

from rankdbg.common.domain import launchers
from rankdbg.common.formats.snapshots import users_frames
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.agent import HubToAgent
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import AGENTS_SOCKET, CONTAINER_VARIABLE, MOUNTS_VARIABLE
from rankdbg.common.protocol.relay import FromAgent, NodeToRelay, RelayToNode, Terminate
from rankdbg.common.system import paths, pump
from rankdbg.common.system.link import Link
from rankdbg.common.system.signals import PASSED_ON, ignore_the_jobs_signals
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.common.system.titles import set_title
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.containers import folder
from rankdbg.node.containers.files import ContainerFiles
from rankdbg.node.probes import external_stack
from rankdbg.node.relay import file_names, files, node, shared, tickets
from rankdbg.node.relay.dialer import Dialer, FirstRelayLink
from rankdbg.node.relay.tickets import DialedLink

_OUR_FOLDER = os.path.dirname(paths.PACKAGE)


class GatewayDialer(Dialer):
    """Its folder is the mounted one. Or it has none, and the one link that it is given."""

    def __init__(self, sockets: str = "", given: socket.socket | None = None) -> None:
        super().__init__(sockets)
        self.mounts: list[tuple[str, str]] = []
        self._given = given

    async def connect(self, name: str, host: str) -> FirstRelayLink:
        connection, self._given = self._given, None
        if connection is None and not self.shared:
            raise RankdbgError("Its link has ended.")
        if connection is None:
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.connect(os.path.join(self.shared, folder.LINK))
            except OSError as error:
                connection.close()
                raise RankdbgError(
                    f"It cannot reach its host through {self.shared}: {error.strerror}."
                ) from None
        link: DialedLink = await Link.over(connection)
        link.expects_beats = False  # a socket's end is never missed
        self.mounts = (await tickets.greet(link, name, host, "", "The container's host")).get("mounts", [])
        return cast(FirstRelayLink, link)

    def ask_for_a_tunnel(self, cause: str) -> None:
        """The gateway does that."""


class ContainerRelay(node.NodeRelay):
    def __init__(self, dialer: Dialer) -> None:
        super().__init__(dialer, external_stack.find_py_spy(os.path.join(_OUR_FOLDER, "py-spy")))
        self._token = os.environ[CONTAINER_VARIABLE]
        self._files = ContainerFiles([], self._send)
        self._endings = BackgroundTasks("Ending a container's ranks")
        self._file_searches: set[int] = set()

    async def stay_linked(self, link: FirstRelayLink | None = None) -> None:
        await super().stay_linked(link)
        await self._endings.finish()

    async def connect(self) -> FirstRelayLink:
        link, dialer = await super().connect(), self.dialer
        mounts = (
            dialer.mounts if isinstance(dialer, GatewayDialer) else json.loads(os.environ[MOUNTS_VARIABLE])
        )
        self._files = ContainerFiles(mounts, self._send)
        for pid in self.agents.pids:
            self._files.on_process(pid, launchers.program_in(tree.arguments_of(pid)))
        return link

    def on_signal(self, name: str) -> None:
        if not isinstance(self.dialer, GatewayDialer):  # behind a gateway, no Slurm step reaches us
            super().on_signal(name)

    def processes(self) -> list[tree.Descendant]:
        """The job's. Under `docker exec` or Apptainer, others are in sight too."""
        pids = tree.all_pids()
        marked = [pid for pid in pids if tree.launch_details(pid)[1].get(CONTAINER_VARIABLE) == self._token]
        return [
            each for each in tree.descendants([*marked, *self.agents.pids]) if each.name != "rankdbg-relay"
        ]

    def _obey(self, link: FirstRelayLink, message: RelayToNode) -> None:
        if message["type"] == "files":
            link.send(files.answer({**message, "about": self._files.inside(str(message["about"]))}))
        elif message["type"] == "terminate":
            self._endings.start(self._end(message))
        elif message["type"] == "command-ended":
            self._tasks.start(self._say_when_all_have_ended())
        elif message["type"] == "signal" and isinstance(self.dialer, GatewayDialer):
            self._pass_on(message["name"])
        elif message["type"] == "to":
            super()._obey(link, {**message, "message": self._for_the_agents(message["message"])})
        else:
            super()._obey(link, message)
            if message["type"] == "back":
                link.send({"type": "container"})

    def _for_the_agents(self, message: HubToAgent) -> HubToAgent:
        if message["type"] == "request" and message["method"] == requests.FIND_FILE.name:
            self._file_searches.add(message["id"])
        if message["type"] != "settings":
            return file_names.renamed(message, self._files.inside)
        message = file_names.renamed(message, self._files.find)
        settings = message["settings"]
        if (recording := settings["recording"]) is not None:
            if mounted := self._files.mounted(recording["folder"]):
                recording["folder"] = mounted
            elif not os.path.isdir(recording["folder"]):
                settings["recording"] = None
                text = f"--record: {recording['folder']} is not mounted in the container. Name one that is."
                self._send({"type": "note", "text": text})
        settings["roots"] = self._files.roots_for(settings["roots"])
        return message

    async def _to_hub(self, wrapped: FromAgent) -> None:
        message = wrapped["message"]
        if message["type"] == "hello":
            self._files.on_process(message["pid"], message["command"])
            self._deposit_crash_buffer(message["pid"], message["crash_buffer"])
        elif message["type"] == "ending":
            for frame in users_frames(message.get("stack", [])):
                self._files.send_if_unmounted(frame["file"])
        elif message["type"] == "reply" and message["id"] in self._file_searches and "result" in message:
            message["result"] = list(map(self._files.outside, cast(Any, message["result"])))
        await super()._to_hub(file_names.renamed(wrapped, self._files.outside))

    def _send(self, message: NodeToRelay) -> None:
        is_of_agents = message["type"] == "present"
        super()._send(file_names.renamed(message, self._files.outside) if is_of_agents else message)

    def _deposit_crash_buffer(self, pid: int, descriptor: int | None) -> None:
        """With the gateway, since we die in the same instant as the container's first process."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as gateway:
            gateway.connect(os.path.join(self.dialer.shared, folder.CRASH_BUFFERS))
            with open(f"/proc/{pid}/fd/{descriptor}", "rb") as buffer:
                attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [buffer.fileno()]))]
                gateway.sendmsg([b"%d" % pid], attached, socket.MSG_DONTWAIT)

    def _pass_on(self, name: str) -> None:
        """To the outermost Pythons and the shells around them. What they have started is their business."""
        pythons = set(self.agents.pids)
        for process in self.processes():
            if pythons.isdisjoint(tree.ancestors(process.pid)) and process.parent not in pythons:
                tree.send(process.pid, PASSED_ON[name])

    async def _say_when_all_have_ended(self) -> None:
        for delay in tree.ever_longer_delays():
            if not self.processes():
                break
            await asyncio.sleep(delay)
        await self.agents.wait_for_last_messages()
        self._send({"type": "ended"})

    async def _end(self, message: Terminate) -> None:
        """The first process is the engine's to end. If the gateway has frozen it, nobody waits for it."""
        if pids := [each.pid for each in self.processes() if each.pid != 1]:
            await tree.end_all(message["kill"], pids, message["seconds"])
        await self.agents.wait_for_last_messages()
        first_is_saving = any(each.pid == 1 and not each.is_stopped for each in self.processes())
        if isinstance(self.dialer, GatewayDialer) and not first_is_saving:
            self._send({"type": "ended"})


def main(descriptor: str, shared_folder: str) -> None:
    """The folder is a gateway's, or else the one that all nodes share."""
    has_a_gateway = folder.LINK in (shared.names_in(shared_folder) or ())
    dialer = GatewayDialer if has_a_gateway else Dialer
    purpose = "links this container's ranks to their job"
    node.serve_in_the_background(int(descriptor), purpose, lambda: ContainerRelay(dialer(shared_folder)))


def visit(token: str) -> None:
    """For `docker exec`. The gateway is at the far end of stdin and stdout."""

    async def serve() -> list[int]:
        ours, theirs = socket.socketpair()
        relay = ContainerRelay(GatewayDialer(given=ours))
        await asyncio.start_unix_server(relay.agents.accept, address, backlog=1024)
        os.write(1, encode({"folder": _OUR_FOLDER, "socket": address}))
        pump.join_stdio(theirs)
        relay.look_for_missed_pythons(lambda: [each.pid for each in relay.processes()])
        await relay.stay_linked()
        return relay.agents.pids

    address, os.environ[CONTAINER_VARIABLE] = os.path.join(_OUR_FOLDER, AGENTS_SOCKET), token
    try:
        ignore_the_jobs_signals()
        set_title("relay", "links this container's ranks to their job")
        pythons = asyncio.run(serve())
        os.unlink(address)
        shutil.rmtree(paths.SITE_FOLDER)
        while not all(map(tree.has_ended, pythons)):
            time.sleep(1)  # an agent may still import its parts
    finally:
        shutil.rmtree(_OUR_FOLDER, ignore_errors=True)
