"""The relay's life: it outlives the hub, so that the job never depends on it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys

from rankdbg.relay import injection, tree
from rankdbg.relay.command import CannotStartError, Command
from rankdbg.relay.switchboard import Switchboard
from rankdbg.relay.terminal import JobTerminal
from rankdbg.wire.framing import Message
from rankdbg.wire.link import Link

_SEARCH_SECONDS = 2.0


class Relay:
    def __init__(self, hub: Link) -> None:
        self._hub: Link | None = hub
        self._switchboard = Switchboard(self._to_hub)
        self._terminal: JobTerminal | None = None
        self._server: asyncio.AbstractServer | None = None
        self._ending: asyncio.Future[None] | None = None
        self._order: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        listening = asyncio.ensure_future(self._listen_to_hub())
        await asyncio.wait([listening, self._order], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not self._order.done():
            return
        order = self._order.result()
        try:
            farewell = await self._run_job(order)
        except CannotStartError as error:
            farewell = {"type": "finished", "status": error.exit_status, "error": str(error)}
        finally:
            shutil.rmtree(order["folder"], ignore_errors=True)
        await self._to_hub(farewell)
        hub = self._hub
        self._lose_hub()
        if hub is not None:
            await hub.flush_and_close()
        # What the command left behind still writes to our terminal.
        while self._terminal is not None and not tree.is_empty():
            await asyncio.sleep(1)

    async def _run_job(self, order: Message) -> Message:
        self._switchboard.py_spy = shutil.which(order["py_spy"]) or shutil.which("py-spy")
        socket_path = os.path.join(order["folder"], "agents")
        self._server = await asyncio.start_unix_server(
            self._switchboard.serve_agent, socket_path, backlog=1024
        )
        if order["terminal"]:
            self._terminal = JobTerminal()
            self._terminal.resize(*order["terminal"])
            asyncio.get_running_loop().add_reader(self._terminal.master, self._pass_output)
        tree.adopt_orphans()
        command = Command(
            order["command"],
            injection.environment_with_agent(
                {name: value for name, value in {**os.environ, **order["env"]}.items() if value is not None},
                socket_path,
            ),
            self._terminal.slave if self._terminal else None,
        )
        searching = asyncio.ensure_future(self._look_for_missed_pythons())
        status = await command.status
        telling = asyncio.ensure_future(self._say_if_lingering())
        left = await command.leftovers(self._switchboard.has_ranks)
        telling.cancel()
        searching.cancel()
        if self._ending is not None:
            await self._ending
            left = tree.descendants()
        return {"type": "finished", "status": status, "left": [[each.pid, each.name] for each in left]}

    async def _listen_to_hub(self) -> None:
        assert self._hub is not None
        async for message in self._hub:
            self._obey(message)
        self._lose_hub()

    def _obey(self, message: Message) -> None:
        kind = message["type"]
        if kind == "to":
            self._switchboard.deliver(message["processes"], message["message"])
        elif kind == "start":
            self._order.set_result(message)
        elif kind == "terminate":
            self._ending = self._ending or asyncio.ensure_future(tree.end_all(message["kill"]))
        elif kind == "signal":
            tree.signal_all(message["number"])
        elif kind == "input" and self._terminal is not None:
            self._terminal.type_in(message["data"].encode("latin-1"))
        elif kind == "resize" and self._terminal is not None:
            self._terminal.resize(*message["size"])

    def _lose_hub(self) -> None:
        self._hub = None
        if self._server is not None:
            self._server.close()
        self._switchboard.hang_up()

    async def _to_hub(self, message: Message) -> None:
        self._pass_output()  # what a rank printed before it stopped comes first
        hub = self._hub
        if hub is not None:
            hub.send(message)
            await hub.drain()

    def _pass_output(self) -> None:
        for _ in range(16):
            data = self._terminal.read() if self._terminal else b""
            if not data:
                return
            if self._hub is not None and not self._hub.is_congested:
                self._hub.send({"type": "output", "data": data.decode("latin-1")})
            else:
                with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                    stderr.write(data)

    async def _say_if_lingering(self) -> None:
        await asyncio.sleep(_SEARCH_SECONDS)
        await self._to_hub({"type": "lingering"})

    async def _look_for_missed_pythons(self) -> None:
        suspects: set[int] = set()
        delay = 0.25
        while self._hub is not None:
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, _SEARCH_SECONDS)
            absent = {each.pid for each in tree.descendants() if not self._switchboard.has_joined(each.pid)}
            for pid in absent & suspects:
                reason = injection.why_no_agent(*tree.launch_details(pid))
                if reason is not None:
                    await self._to_hub({"type": "note", "text": reason})
            suspects = absent


async def _serve(hub: socket.socket) -> None:
    await Relay(await Link.over(hub)).run()


def main() -> None:
    # The terminal's signals are for the job and the hub. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    hub = socket.socket(fileno=int(sys.argv[1]))
    hub.set_inheritable(False)
    asyncio.run(_serve(hub))
