"""Carries messages between this host's agents and the hub."""

from __future__ import annotations

import asyncio
import os
from itertools import count
from typing import Awaitable, Callable, Iterable, Union, cast

from rankdbg.common.protocol import requests
from rankdbg.common.protocol.agent import (
    AgentToHub,
    Ask,
    CutOff,
    HubToAgent,
    Join,
    Left,
    Outcome,
    Reply,
    Stopped,
)
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.relay import Describe, FromAgent, Present, RayCall, RayPackage, SlurmCall, Uplink
from rankdbg.common.system.faults import faults
from rankdbg.common.system.link import Link
from rankdbg.common.system.processes import peer_of
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.node.command import tree
from rankdbg.node.probes import external_stack, open_files, process_stats

MAX_AGENTS = 8192
_ABOUT_ITS_ROLE = ("hello", "declare", "launcher", "helper", "world-name", "left")

AgentLink = Link[AgentToHub, HubToAgent]
# Its first message says who calls.
NewLink = Link[Union[AgentToHub, Uplink, SlurmCall, RayCall, Describe], HubToAgent]


class _Agent:
    def __init__(self, link: AgentLink, hello: Join) -> None:
        self.link = link
        self.pid = self.thread = hello["pid"]  # the thread that is the rank, as the kernel numbers it
        self.post_mortem = process_stats.PostMortemReader(self.pid, hello["crash_buffer"])
        self.is_worker = False
        self.has_ended_unseen = False
        self.waits_for_orders = not hello["launcher"]
        self.history: list[AgentToHub] = []  # what a hub that was away must hear again
        self.stops: dict[int, Stopped] = {}  # likewise, by thread


class AgentRouter:
    def __init__(
        self,
        to_hub: Callable[[FromAgent], Awaitable[None]],
        on_uplink: Callable[[NewLink], Awaitable[None]],
        py_spy: str | None,
    ) -> None:
        """`on_uplink` gets each link that leads towards the hub, and returns when it is done with it."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_slurm_call: Callable[[SlurmCall], None] = lambda call: None
        self.on_ray_call: Callable[[RayCall], Awaitable[RayPackage]] | None = None
        self.on_describe: Callable[[NewLink], None] = lambda link: None
        self._to_hub = to_hub
        self._on_uplink = on_uplink
        self._py_spy = py_spy
        self._agents: dict[int, _Agent] = {}
        self._number_of_pid: dict[int, int] = {}
        self._numbers = count(1)
        self._tasks = BackgroundTasks("Carrying an agent's messages")
        self._cut_off: CutOff | None = None
        self._is_hub_stopped = False
        self._has_hung_up = False

    @property
    def pids(self) -> list[int]:
        return list(self._number_of_pid)

    def has_ranks(self) -> bool:
        """Ranks, or launchers that may start some."""
        return any(not agent.is_worker for agent in self._agents.values())

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = writer.get_extra_info("socket")
        # A file's folder guards it, and lets in a job that changes its user. An abstract name has no guard.
        is_guarded = isinstance(connection.getsockname(), str)
        pid, user = peer_of(connection)
        if len(self._agents) < MAX_AGENTS and (is_guarded or user == os.geteuid()):
            self._tasks.start(self._serve(Link(reader, writer), pid))
        else:
            writer.close()

    async def _serve(self, link: NewLink, pid: int) -> None:
        first = await link.receive()
        try:
            if first is None or "type" not in first:
                return
            if first["type"] == "hello":
                # One that came and went while we were stopped has no parent to tell its role by.
                if not (self._has_hung_up or tree.has_ended(pid)):
                    await self._serve_agent(cast(AgentLink, link), first)
            elif first["type"] == "uplink":
                await self._on_uplink(link)
            elif first["type"] == "slurm":
                self.on_slurm_call(first)
            elif (first["type"] == "ray-package" or first["type"] == "ray-job") and self.on_ray_call:
                link.send_encoded(encode(await self.on_ray_call(first)))
            elif first["type"] == "describe":
                self.on_describe(link)
        finally:
            link.close()

    async def _serve_agent(self, link: AgentLink, hello: Join) -> None:
        number, agent = next(self._numbers), _Agent(link, hello)
        known = (self._number_of_pid.get(ancestor) for ancestor in tree.ancestors(agent.pid))
        hello["parent"] = next(filter(None, known), None)
        self._agents[number], self._number_of_pid[agent.pid] = agent, number
        self.on_change()
        if self._cut_off is not None:
            link.send(self._cut_off)
        self._spare_the_wait([agent])
        try:
            await self._pass_on(number, hello)
            async for message in link:
                await self._pass_on(number, message)
        finally:
            del self._agents[number]
            if self._number_of_pid.get(agent.pid) == number:
                del self._number_of_pid[agent.pid]
        if link.error is not None:
            faults.report("Reading an agent's messages", link.error)
        left: Left = {"type": "left", "post_mortem": agent.post_mortem.collect()}
        left["post_mortem"]["runs_on"] |= agent.has_ended_unseen
        await self._to_hub({"type": "from", "process": number, "message": left})
        self.on_change()

    async def _pass_on(self, number: int, message: AgentToHub) -> None:
        agent = self._agents[number]
        if message["type"] == "rank-thread":
            agent.thread = message["native_id"]
            return
        if message["type"] in _ABOUT_ITS_ROLE:
            agent.history[3:] = [*agent.history[3:][-4:], message]  # the first three, and the last five
        elif message["type"] == "stopped":
            agent.stops[message["thread"]] = message
        elif message["type"] == "running":
            agent.stops.pop(message["thread"], None)
        await self._to_hub({"type": "from", "process": number, "message": message})

    def deliver(self, numbers: list[int], message: HubToAgent) -> None:
        agents = {number: self._agents[number] for number in numbers if number in self._agents}
        if message["type"] == "request" and requests.BY_NAME[message["method"]].served_by == "relay":
            self._tasks.start(self._answer_for(agents, message))
            return
        data = encode(message)
        for agent in agents.values():
            agent.link.send_encoded(data)
            agent.waits_for_orders &= message["type"] != "settings"
            if message["type"] == "assign":
                agent.is_worker = message["worker"]
                if agent.is_worker or message["rank"] is not None:
                    agent.post_mortem.follow_memory()
                self.on_change()
            elif message["type"] == "resume":
                agent.stops.pop(message["thread"], None)

    async def _answer_for(self, agents: dict[int, _Agent], request: Ask) -> None:
        """Requests that need no help from the process."""
        pids = [agent.pid for agent in agents.values()]
        threads = {agent.pid: agent.thread for agent in agents.values()}
        outcomes: list[Outcome]
        if request["method"] == requests.USAGE.name:
            usage, oom_kills = process_stats.usage_of(pids, threads), process_stats.oom_kills()
            outcomes = [{"result": usage[pid]} for pid in pids]
            for agent in agents.values():
                agent.post_mortem.oom_kills = oom_kills
        elif request["method"] == requests.CRASH_BUFFER.name:
            outcomes = [{"result": agent.post_mortem.read().get("ops")} for agent in agents.values()]
        elif request["method"] == requests.FILE_USERS.name:
            paths = cast(requests.PathsParams, request["params"])["paths"]
            outcomes = [{"result": open_files.users_of(paths)}] * len(pids)
        elif request["method"] == requests.ARGUMENTS.name:
            outcomes = [{"result": tree.arguments_of(pid)} for pid in pids]
        else:
            is_native = request["method"] == requests.NATIVE_STACKS.name
            outcomes = await asyncio.gather(
                *(external_stack.stacks(self._py_spy, pid, threads[pid], is_native) for pid in pids)
            )
        for number, outcome in zip(agents, outcomes):
            reply: Reply = {"type": "reply", "id": request["id"], **outcome}
            await self._to_hub({"type": "from", "process": number, "message": reply})

    async def wait_for_last_messages(self) -> None:
        """Of processes that have just ended."""
        for _ in range(100):
            if not self.has_ranks():
                return
            await asyncio.sleep(0.01)

    def cut_off(self, paused: bool, cause: str = "") -> None:
        """Let the processes run on until the hub is back. `paused` keeps their deadlines from passing."""
        self._cut_off = {"type": "cut-off", "paused": paused, "cause": ""}
        for place, agent in enumerate(reversed(list(self._agents.values()))):
            agent.link.send({**self._cut_off, "cause": "" if place else cause})
            agent.stops.clear()

    def hold(self) -> None:
        """Keep the stops and breakpoints for a hub that may soon be back. New processes start without."""
        self._cut_off = {"type": "cut-off", "paused": True, "cause": ""}
        for agent in self._agents.values():
            agent.link.send(self._cut_off if agent.waits_for_orders else {"type": "hold"})

    def on_hub_stopped(self, is_stopped: bool) -> None:
        """Meanwhile, new processes start without their orders, and get them later. Paused ones stay so."""
        self._is_hub_stopped = is_stopped
        self._spare_the_wait(self._agents.values())

    def on_continued(self) -> None:
        """A process may have hung up while we were stopped, so its silence is no sign of a crash."""
        for agent in self._agents.values():
            agent.has_ended_unseen = tree.has_ended(agent.pid)

    def _spare_the_wait(self, agents: Iterable[_Agent]) -> None:
        for agent in agents if self._is_hub_stopped else ():
            if agent.waits_for_orders:
                agent.waits_for_orders = False
                agent.link.send({"type": "cut-off", "paused": False, "cause": ""})

    def list_present(self) -> Present:
        self._cut_off = None
        return {
            "type": "present",
            "histories": [(number, each.history) for number, each in self._agents.items()],
            "stops": [
                (number, stop) for number, each in self._agents.items() for stop in each.stops.values()
            ],
        }

    def hang_up(self) -> None:
        """With its link closed, an agent lets its process run as it would without us."""
        self._has_hung_up = True  # also on those whose hello is on its way
        for agent in self._agents.values():
            agent.link.close()
