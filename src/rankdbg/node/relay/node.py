"""The relay on each further node. An agent starts it, or `rankdbg run --join` does."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from typing import Callable, cast

from rankdbg.common.protocol.agent import Fault
from rankdbg.common.protocol.relay import FromAgent, NodeToRelay, Occupied, RayCall, RayPackage, RelayToNode
from rankdbg.common.system.faults import faults, guard, keep_locally, to_stderr
from rankdbg.common.system.processes import helper
from rankdbg.common.system.signals import PASSED_ON, ignore_the_jobs_signals
from rankdbg.common.system.tasks import BackgroundTasks, report_loop_faults
from rankdbg.common.system.titles import set_title
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.command.forwarding import Forwarder
from rankdbg.node.probes import external_stack, missed_pythons
from rankdbg.node.relay import ray_package, shared
from rankdbg.node.relay.agent_router import AgentRouter, NewLink
from rankdbg.node.relay.dialer import Dialer, FirstRelayLink
from rankdbg.node.relay.tickets import DialedLink, UnreachableError

_FIRST_LINK_SECONDS = 30
# While we are cut off, a rank elsewhere may be paused. For this long, that must not time ours out.
_DOUBT_SECONDS = 900


class NodeRelay:
    def __init__(self, dialer: Dialer, py_spy: str | None = None) -> None:
        self.agents = AgentRouter(self._to_hub, self._on_tunnel, py_spy or external_stack.find_py_spy())
        self.agents.on_change = self._say_if_occupied
        self.agents.on_ray_call = self._on_ray_call
        self.runs_a_command = False
        self.forwarder: Forwarder | None = None  # for that command
        self.dialer = dialer
        self._name = os.urandom(6).hex()
        self._tasks = BackgroundTasks("Ending this node's ranks")
        self._searching = BackgroundTasks("Looking for Pythons that run without the debugger")
        self._link: FirstRelayLink | None = None
        self._is_heard = False
        self._said_occupied: bool | None = None
        self._is_session_over = self._has_said_why = False
        faults.deliver = self._report_fault
        report_loop_faults("A node's relay")

    async def stay_linked(self, link: FirstRelayLink | None = None) -> None:
        """Returns when the job is over, or the session."""
        since, has_had_a_link, has_given_up, cause = time.monotonic(), False, False, "No ticket has come."
        while True:
            try:
                link = link or await self.connect()
            except UnreachableError as error:
                cause = error.cause
                if self._is_pointless(error, has_had_a_link):
                    self._say("The session is gone, so this node's command runs on without the debugger.")
                    break
                self.dialer.ask_for_a_tunnel(cause)
            except (RankdbgError, ImportError) as error:
                self.agents.cut_off(False, f"{socket.gethostname()} runs without the debugger. {error}")
                break
            if link is not None:
                await self._serve(link)
                if self._is_session_over:
                    break
                link, since, has_had_a_link, has_given_up = None, time.monotonic(), True, False
                self.agents.cut_off(paused=True)
            elif not has_given_up and time.monotonic() - since > (
                _DOUBT_SECONDS if has_had_a_link else _FIRST_LINK_SECONDS
            ):
                has_given_up = True
                self.agents.cut_off(False, f"{socket.gethostname()} runs without the debugger. {cause}")
            await self.dialer.pause()
        self.agents.hang_up()

    def _is_pointless(self, error: UnreachableError, has_had_a_link: bool) -> bool:
        if self.dialer.shared:
            return shared.names_in(self.dialer.shared) is None or not self.agents.pids
        return error.is_refused and has_had_a_link

    async def connect(self) -> FirstRelayLink:
        return await self.dialer.connect(self._name, socket.gethostname())

    async def _on_tunnel(self, link: NewLink) -> None:
        self.dialer.on_tunnel(cast(DialedLink, link))
        await asyncio.Event().wait()  # the link is closed by whoever uses it

    async def _serve(self, link: FirstRelayLink) -> None:
        self._link = link
        async for message in link:
            with guard("Obeying the hub"):
                self._obey(link, message)
        link.close()
        self._link, self._is_heard = None, False
        if link.error is not None:
            faults.report("Reading the hub's messages", link.error)

    def _obey(self, link: FirstRelayLink, message: RelayToNode) -> None:
        roots = None if self.runs_a_command else self.agents.pids
        if message["type"] == "to":
            self.agents.deliver(message["processes"], message["message"])
        elif message["type"] == "back":
            self._is_heard, self._said_occupied = True, None
            self.agents.on_hub_stopped(False)
            self._send(self.agents.list_present())
            self._say_if_occupied()
        elif message["type"] == "held":
            self._is_heard = False
            self.agents.hold()
        elif message["type"] == "away":
            self._is_heard = False
            self.agents.cut_off(paused=False)
        elif message["type"] == "bye":
            self._is_session_over = True
            self._say("The session is over, so this node's command runs on without the debugger.")
        elif message["type"] == "terminate":
            self._say("The session has ended the job, after `quit`, `rankdbg stop` or --on-hang abort.")
            self._tasks.start(tree.end_all(message["kill"], roots, message["seconds"]))
        elif message["type"] == "hub-stopped":
            self.agents.on_hub_stopped(message["value"])
        elif message["type"] == "signal":
            forwarder, name = self.forwarder, message["name"]
            if forwarder is not None and not forwarder.has_passed_on(name):  # a scheduler signals each node
                self._say(f"The session has got {name}, and passes it on to this node's command.")
                forwarder.pass_on(name, to_group=False)

    def _say(self, why: str) -> None:
        """To the terminal of `run --join`, which sees nothing of the session. The first cause is the one."""
        if self.runs_a_command and not self._has_said_why:
            self._has_said_why = True
            to_stderr(why)

    def look_for_missed_pythons(self, candidates: Callable[[], list[int]]) -> None:
        async def look() -> None:
            async for cause in missed_pythons.causes(candidates):
                while not self._is_heard:
                    await asyncio.sleep(1)
                self._send({"type": "missed", "text": cause})

        self._searching.start(look())

    def on_signal(self, name: str) -> None:
        if self.agents.has_ranks():
            self._send({"type": "signalled", "name": name})

    def _say_if_occupied(self) -> None:
        occupancy = self._occupancy()
        if self._link is not None and occupancy["value"] != self._said_occupied:
            self._said_occupied = occupancy["value"]
            self._link.send(occupancy)

    def _occupancy(self) -> Occupied:
        return {"type": "occupied", "value": self.runs_a_command or self.agents.has_ranks()}

    async def _on_ray_call(self, call: RayCall) -> RayPackage:
        """Only the first relay follows a submitted job."""
        if call["type"] == "ray-job":
            return {}
        if self.dialer.ticket is None:
            return {"refusal": "Its driver is in a container. Start rankdbg inside that container."}
        return await ray_package.answer(self.dialer.ticket, call["job"])

    async def _to_hub(self, message: FromAgent) -> None:
        if self._link is not None and self._is_heard:
            self._link.send(message)
            await self._link.drain()

    def _send(self, message: NodeToRelay) -> None:
        if self._link is not None and self._is_heard:
            self._link.send(message)

    def _report_fault(self, fault: Fault) -> None:
        (self._link.send if self._link is not None and self._is_heard else keep_locally)(fault)

    async def leave(self) -> None:
        if self._link is not None:
            await self._link.flush_and_close()


def serve_in_the_background(descriptor: int, purpose: str, make: Callable[[], NodeRelay]) -> None:
    """For the agent that has bound the socket, and waits for this process to end."""

    async def serve() -> None:
        node = make()
        node.dialer.bridge = helper("node.relay.bridge", "@" + listener.getsockname()[1:].decode(), "uplink")
        for name, number in PASSED_ON.items():
            asyncio.get_running_loop().add_signal_handler(number, node.on_signal, name)
        await asyncio.start_unix_server(node.agents.accept, sock=listener, backlog=1024)
        node.look_for_missed_pythons(missed_pythons.of_our_job)
        await node.stay_linked()

    if os.fork():
        os._exit(0)
    listener = socket.socket(fileno=descriptor)
    listener.listen(1024)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    ignore_the_jobs_signals()  # it leaves after the ranks, so that their end is seen
    set_title("relay", purpose)
    with guard("This node's relay"):
        asyncio.run(serve())


def main(descriptor: str, shared_folder: str) -> None:
    purpose = f"links this node's ranks to job {os.path.basename(shared_folder)}"
    serve_in_the_background(int(descriptor), purpose, lambda: NodeRelay(Dialer(shared_folder)))
