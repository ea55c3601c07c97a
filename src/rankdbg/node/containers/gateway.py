"""Our process beside a container. It carries the links of the relays in there, and outlives them.

The shim starts it, and then becomes the user's own command. So signals, the terminal and the exit status
never pass through us.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import os
import socket
import time
from typing import Callable, cast

from rankdbg.common.protocol.relay import Admission, Greeting, NodeToRelay, RelayToNode, Signal
from rankdbg.common.system.faults import faults, guard, to_stderr
from rankdbg.common.system.link import Link
from rankdbg.common.system.signals import ignore_the_jobs_signals
from rankdbg.common.system.tasks import BackgroundTasks, report_loop_faults
from rankdbg.common.system.titles import set_title
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.containers.container import Container
from rankdbg.node.containers.post_mortems import CrashBuffers, Unreported
from rankdbg.node.containers.route import Route
from rankdbg.node.relay.dialer import FirstRelayLink

_LINK_SECONDS = 30
_SECONDS_THE_COMMAND_WAITS = 3.0  # for our link, so that the session does not end without us
_SECONDS_FOR_A_DETACHED_START = 10.0
_SECONDS_FOR_A_BACKGROUND_START = 1.0
_SECONDS_FOR_THE_COMMAND_TO_PASS_A_SIGNAL_ON = 0.5
_SECONDS_FOR_THE_STATUS = 5.0
_GREETING_SECONDS = 5

InnerLink = Link[NodeToRelay, RelayToNode]


class Gateway:
    def __init__(self, container: Container, route: Route, command: int) -> None:
        self._container = container
        self._route = route
        self._command = command  # the pid of `docker run` or its like
        self._tasks = BackgroundTasks("Debugging in a container")
        self._own_link: FirstRelayLink | None = None
        self._is_linked = asyncio.Event()
        self._crash_buffers = CrashBuffers(container.crash_buffers)
        self._inner_links: dict[InnerLink, bool] = {}  # each with whether it has ranks
        self._is_occupied = True
        self._has_ranks = False  # when we last heard
        self._owes_an_explanation = True  # until an agent comes
        self._is_session_over = False
        self._ending: asyncio.Future[None] | None = None
        self._is_emptied = False  # the relay has ended all that it can, or we are not to wait for that

    async def run(self, shim: socket.socket) -> None:
        report_loop_faults("A container's gateway")
        self._tasks.start(self._listen_to_the_session())
        try:
            options = await self._container.open(
                lambda *streams: self._tasks.start(self._serve(Link(*streams)))
            )
        except RankdbgError as error:
            await self._wait_for_our_link()
            self._explain(f"The command in {self._container.title} runs without the debugger. {error}")
        else:
            await self._wait_for_our_link()
            with shim, contextlib.suppress(OSError):
                shim.sendall(json.dumps(options).encode())
            await self._accompany_the_container()
        for link in self._inner_links:
            link.send({"type": "bye"})
            link.close()
        is_in_use = self._ending is None and (self._has_ranks or not tree.has_ended(self._command))
        await self._container.tidy_up(is_in_use)
        if self._own_link is not None:
            await self._own_link.flush_and_close()

    async def _wait_for_our_link(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._is_linked.wait(), _SECONDS_THE_COMMAND_WAITS)

    async def _accompany_the_container(self) -> None:
        self._tasks.start(self._look_for_missed_pythons())
        await self._until_called_off_or(lambda: tree.has_ended(self._command))
        status = self._container.status()
        if status is None and not self._container.is_detached:
            for link in self._inner_links:
                link.send({"type": "command-ended"})
        await self._wait_for_the_ranks(status)
        if not self._is_called_off:
            self._explain(self._container.why_nothing_joined(status is not None and not status.done()))
        if status is not None:  # a Python may yet start, while the job does other things
            self._is_occupied = status.done() or self._is_called_off  # then we are about to tidy up
            self._send({"type": "occupied", "value": self._is_occupied})
            await self._until_called_off_or(status.done)
        if self._ending is not None:
            await self._ending

    @property
    def _is_called_off(self) -> bool:
        return self._is_session_over or self._ending is not None

    async def _until_called_off_or(self, is_true: Callable[[], bool]) -> None:
        await _until(lambda: is_true() or self._is_called_off)

    async def _wait_for_the_ranks(self, status: asyncio.Future[int | None] | None) -> None:
        """Also for those that are about to start."""
        is_detached, idle_since = self._container.is_detached, time.monotonic()
        seconds = _SECONDS_FOR_A_DETACHED_START if is_detached else _SECONDS_FOR_A_BACKGROUND_START

        def is_over() -> bool:
            nonlocal idle_since
            if any(self._inner_links.values()):
                idle_since = time.monotonic()
            has_ended = self._is_emptied if status is None else status.done() and not self._inner_links
            return has_ended or time.monotonic() - idle_since > seconds

        await self._until_called_off_or(is_over)

    async def _listen_to_the_session(self) -> None:
        """On a link of our own, since the container may have no Python yet."""
        name = os.urandom(6).hex()
        while self._route.exists:
            link = self._own_link = await self._route.connect(name, socket.gethostname(), _LINK_SECONDS)
            if link is not None:
                faults.deliver = link.send
                link.send({"type": "occupied", "value": self._is_occupied})
                self._is_linked.set()
                async for message in link:
                    if message["type"] != "terminate" or not self._inner_links:  # which get it too
                        self._heed(message)
            if self._route.is_local or self._is_session_over:
                break
            await asyncio.sleep(1)
        self._is_session_over = True

    def _heed(self, message: RelayToNode) -> None:
        if message["type"] == "bye":
            self._is_session_over = True
        elif message["type"] == "terminate":
            if message["seconds"] == 0:
                self._is_emptied = True
            self._ending = self._ending or asyncio.ensure_future(self._end(message["seconds"]))

    async def _end(self, seconds: float) -> None:
        """The engine keeps the deadline, since Slurm may kill us first."""
        stopping = asyncio.ensure_future(self._stop(seconds))
        await _until(lambda: self._is_emptied or (stopping.done() and not self._inner_links), seconds + 2)
        await self._stop(0)

    async def _stop(self, seconds: float) -> None:
        # The engine may still be starting the container. The relay kills the command before long.
        deadline = time.monotonic() + seconds + 2
        while True:
            is_the_last_try = tree.has_ended(self._command) or time.monotonic() > deadline
            if await self._container.stop(seconds) or is_the_last_try:
                return
            await asyncio.sleep(0.1)

    async def _serve(self, caller: Link[Greeting, Admission]) -> None:
        try:
            greeting = await asyncio.wait_for(caller.receive(), _GREETING_SECONDS)
            if greeting is None:
                return
            self._owes_an_explanation = False
            inner = cast(InnerLink, caller)
            inner.expects_beats = False  # `docker pause` is no reason to hang up
            inner.keep_alive()
            self._inner_links[inner] = True
            self._is_emptied = False
            outer = await self._route.connect(str(greeting["node"]), str(greeting["host"]), _LINK_SECONDS)
            if outer is not None:
                mounts = await self._container.mounts()
                caller.send({"welcome": True, "mounts": mounts})
                await self._carry(inner, outer, Unreported(self._crash_buffers, mounts))
        finally:
            self._inner_links.pop(cast(InnerLink, caller), None)
            caller.close()

    async def _carry(self, inner: InnerLink, outer: FirstRelayLink, unreported: Unreported) -> None:
        status = self._container.status()
        inwards = asyncio.ensure_future(self._carry_inwards(inner, outer))
        async for message in inner:
            unreported.see(message)
            if message["type"] == "ended":
                self._is_emptied = True
                continue
            if message["type"] == "occupied":
                self._inner_links[inner] = self._has_ranks = message["value"]
            outer.send(message)
            await outer.drain()
        self._is_emptied = True
        self._has_ranks &= self._is_session_over  # else the relay has ended with them
        if status is not None and unreported.pids and not inwards.done():
            with contextlib.suppress(asyncio.TimeoutError):  # then only the relay has died
                code = await asyncio.wait_for(asyncio.shield(status), _SECONDS_FOR_THE_STATUS)
                for post_mortem in unreported.post_mortems(code):
                    outer.send(post_mortem)
        await outer.flush_and_close()
        inwards.cancel()

    async def _carry_inwards(self, inner: InnerLink, outer: FirstRelayLink) -> None:
        async for message in outer:
            if message["type"] == "terminate":
                await self._container.freeze_its_first_process(is_noisy=1 in message["kill"])
            self._heed(message)
            if message["type"] == "signal":
                self._tasks.start(self._pass_on(inner, message))
            else:
                inner.send(message)
        inner.close()

    async def _pass_on(self, inner: InnerLink, message: Signal) -> None:
        """`docker run` does so itself. `docker exec` just dies, and `docker run -d` has gone long ago."""
        await asyncio.sleep(_SECONDS_FOR_THE_COMMAND_TO_PASS_A_SIGNAL_ON)
        if tree.has_ended(self._command) and message["name"] != "SIGHUP":  # a container outlasts a logout
            inner.send(message)

    async def _look_for_missed_pythons(self) -> None:
        """One that is seen twice has had the time to join."""
        suspicion = None
        for seconds in (1, 2, 2, 4, 8, 15, 30, 60, 60, 60):
            await asyncio.sleep(seconds)
            cause = await self._container.why_a_python_is_missing() if self._owes_an_explanation else None
            self._explain(cause if cause == suspicion else None)
            suspicion = cause

    def _explain(self, text: str | None) -> None:
        if text and self._owes_an_explanation:
            self._owes_an_explanation = False
            self._send({"type": "missed", "text": text})

    def _send(self, message: NodeToRelay) -> None:
        if self._own_link is not None:
            self._own_link.send(message)


async def _until(is_true: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not is_true() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def start(container: Container, route: Route) -> list[str]:
    """Returns the options for the user's command, which the caller must then become. Empty if we fail."""
    command, (shim, gateway) = os.getpid(), socket.socketpair()
    if child := os.fork():
        gateway.close()
        with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
        with shim, shim.makefile("rb") as answer:
            return list(json.loads(answer.read() or "[]"))

    async def run() -> None:
        await Gateway(container, route, command).run(gateway)

    try:
        os.setsid()
        ignore_the_jobs_signals()
        set_title("gateway", f"links {container.title} to its job")
        if not os.fork():  # the user's command must have no child that it does not know of
            shim.close()
            _let_go_of_the_jobs_descriptors()
            with guard("Debugging in a container"):
                asyncio.run(run())
    finally:
        os._exit(0)


def _let_go_of_the_jobs_descriptors() -> None:
    """Somebody may wait for their end, as in `$(docker run -d ...)`. Our own are not inheritable."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor < 3 or os.get_inheritable(descriptor):
                os.dup2(nothing, descriptor)


def tell_the_user(route: Route, text: str) -> None:
    """Through the session, since the job may be reading its command's stderr."""

    async def tell() -> bool:
        link = await route.connect(os.urandom(6).hex(), socket.gethostname(), _SECONDS_THE_COMMAND_WAITS)
        if link is not None:
            link.send({"type": "missed", "text": text})
            await link.receive()  # closing with unread messages could lose ours
            await link.flush_and_close()
        return link is not None

    if not asyncio.run(tell()):
        to_stderr(text)
