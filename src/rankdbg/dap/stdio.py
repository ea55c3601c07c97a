"""`rankdbg dap`: one editor's session, on stdin and stdout."""

from __future__ import annotations

import asyncio
import socket

from rankdbg.dap.adapter import Adapter
from rankdbg.dap.jobs import Jobs
from rankdbg.dap.protocol import Connection
from rankdbg.wire import pump


async def serve() -> None:
    ours, theirs = socket.socketpair()
    answering = pump.join_stdio(theirs)
    connection = Connection(*await asyncio.open_connection(sock=ours))
    await Adapter(connection, Jobs(connection).connect, owns_launched_jobs=True).serve()
    await asyncio.to_thread(answering.join)
