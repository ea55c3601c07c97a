"""`rankdbg dap`: one editor's session, on stdin and stdout."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket

from rankdbg.common.system import pump
from rankdbg.frontends.dap.adapter import Adapter
from rankdbg.frontends.dap.jobs import Jobs
from rankdbg.frontends.dap.protocol import Connection


async def serve() -> None:
    ours, theirs = socket.socketpair()

    def stop_reading(*_: object) -> None:
        with contextlib.suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)

    signal.signal(signal.SIGINT, stop_reading)  # nvim-dap's goodbye. It warns of any status but 0
    answering = pump.join_stdio(theirs)
    connection = Connection(*await asyncio.open_connection(sock=ours))
    jobs = Jobs(connection)
    await Adapter(connection, jobs.connect, jobs).serve()
    await asyncio.to_thread(answering.join)
