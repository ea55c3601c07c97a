"""The way from a container's host to the first relay."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from typing import Mapping, cast

from rankdbg.common.protocol.messages import (
    GATEWAYS_SOCKET,
    RELAY_VARIABLE,
    TICKET_VARIABLE,
    job_in,
)
from rankdbg.common.system.link import Link
from rankdbg.common.system.processes import helper, peer_of
from rankdbg.errors import RankdbgError
from rankdbg.node.relay import tickets
from rankdbg.node.relay.dialer import Dialer, FirstRelayLink
from rankdbg.node.relay.tickets import DialedLink, UnreachableError


class Route:
    """A socket on the first relay's own host, and elsewhere the ticket, as for any node."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        home, self._shared = job_in(environment)
        path = environment.get(RELAY_VARIABLE, "")
        is_at_home = path and home == socket.gethostname()
        self._socket = os.path.join(os.path.dirname(path), GATEWAYS_SOCKET) if is_at_home else ""
        self._ticket = environment.get(TICKET_VARIABLE, "")
        self._dialer: Dialer | None = None
        self.is_local = os.path.exists(self._socket)

    @property
    def exists(self) -> bool:
        """False once the session is over."""
        return any(map(os.path.exists, (self._socket, self._ticket, self._shared)))

    async def connect(self, name: str, host: str, seconds: float) -> FirstRelayLink | None:
        deadline = time.monotonic() + seconds
        try:
            if self.is_local:
                link: DialedLink = Link(*await asyncio.open_unix_connection(self._socket))
                link.expects_beats = False  # the relay may be stopped, with the job
                await tickets.greet(link, name, host, "", "The session")
                return cast(FirstRelayLink, link)
            dialer = self._dialer = self._dialer or await self._make_dialer()
            while self.exists and time.monotonic() < deadline:
                try:
                    return await dialer.connect(name, host)
                except UnreachableError as error:
                    dialer.ask_for_a_tunnel(error.cause)
                await dialer.pause()
        except (OSError, RankdbgError):
            pass
        return None

    async def _make_dialer(self) -> Dialer:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if peer_of(writer.get_extra_info("socket"))[1] == os.geteuid():
                dialer.on_tunnel(Link(reader, writer))
            else:
                writer.close()

        dialer = Dialer(self._shared, tickets.load(self._ticket) if self._ticket else None)
        name = f"rankdbg-{os.urandom(8).hex()}"
        await asyncio.start_unix_server(accept, f"\0{name}")
        dialer.bridge = helper("node.relay.bridge", f"@{name}")
        return dialer
