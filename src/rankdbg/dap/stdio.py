"""`rankdbg dap`: one editor's session, on stdin and stdout."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading
from functools import partial

from rankdbg.dap.adapter import Adapter
from rankdbg.dap.jobs import Jobs
from rankdbg.dap.protocol import Connection


async def serve() -> None:
    # Through a socket pair, since stdin may be a pipe, a socket or a file, and asyncio cannot take all.
    ours, theirs = socket.socketpair()
    stdout = os.dup(1)
    os.dup2(2, 1)  # nothing else may write into the protocol
    threading.Thread(target=_pass_requests, args=(theirs,), daemon=True).start()
    answering = threading.Thread(target=_pass_answers, args=(theirs, stdout))
    answering.start()
    connection = Connection(*await asyncio.open_connection(sock=ours))
    await Adapter(connection, Jobs(connection).connect, owns_launched_jobs=True).serve()
    await asyncio.to_thread(answering.join)


def _pass_requests(adapter: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for data in iter(partial(os.read, 0, 1 << 16), b""):
            adapter.sendall(data)
    with contextlib.suppress(OSError):
        adapter.shutdown(socket.SHUT_WR)


def _pass_answers(adapter: socket.socket, stdout: int) -> None:
    with adapter, contextlib.suppress(OSError), open(stdout, "wb") as editor:
        for data in iter(partial(adapter.recv, 1 << 16), b""):
            editor.write(data)
            editor.flush()
