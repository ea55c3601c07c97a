"""When a container's first process ends, the kernel kills the relay in there. The gateway speaks for it."""

from __future__ import annotations

import array
import asyncio
import contextlib
import os
import socket
from typing import Iterator

from rankdbg.common.domain.roots import Roots
from rankdbg.common.formats import crash_buffer
from rankdbg.common.protocol.agent import AgentToHub, CrashRecord, PostMortem
from rankdbg.common.protocol.relay import FromAgent, NodeToRelay
from rankdbg.node.probes import process_stats
from rankdbg.node.relay import file_names


class CrashBuffers:
    """The relay sends each process's, as a descriptor."""

    def __init__(self, mailbox: socket.socket | None) -> None:
        self._descriptors: dict[bytes, int] = {}
        if mailbox is not None:
            asyncio.get_running_loop().add_reader(mailbox, self._receive, mailbox)

    def _receive(self, mailbox: socket.socket) -> None:
        pid, attached, _, _ = mailbox.recvmsg(16, socket.CMSG_LEN(array.array("i").itemsize))
        for _, _, data in attached:
            self.drop(pid)
            (self._descriptors[pid],) = array.array("i", data)

    def read(self, pid: bytes) -> CrashRecord:
        with contextlib.suppress(KeyError, OSError, ValueError):
            return crash_buffer.read(self._descriptors[pid])
        return {}

    def drop(self, pid: bytes) -> None:
        if pid in self._descriptors:
            os.close(self._descriptors.pop(pid))


class Unreported:
    """The processes of one relay whose end it has not reported."""

    def __init__(self, buffers: CrashBuffers, mounts: list[tuple[str, str]]) -> None:
        self.pids: dict[int, bytes] = {}  # by the relay's numbers
        self._buffers = buffers
        self._names = Roots(mounts)
        self._oom_kills = process_stats.oom_kills()

    def see(self, message: NodeToRelay) -> None:
        if message["type"] == "from":
            self._see(message["process"], message["message"])
        elif message["type"] == "unmounted":
            self._names.add(message["path"], message["file"])
        elif message["type"] == "present":
            for number, history in message["histories"]:
                for each in history:
                    self._see(number, each)

    def _see(self, number: int, message: AgentToHub) -> None:
        if message["type"] == "hello":
            self.pids[number] = b"%d" % message["pid"]
        elif message["type"] == "left" and "post_mortem" in message:
            self._buffers.drop(self.pids.pop(number, b""))
        elif message["type"] == "reply":  # so that an old kill is not taken for the cause
            self._oom_kills = process_stats.oom_kills()

    def post_mortems(self, status: int | None) -> Iterator[FromAgent]:
        """`status` is the container's, and so that of its first process."""
        first = None if status is None else status - 128 if status > 128 else status << 8
        for number, pid in self.pids.items():
            post_mortem: PostMortem = {
                **file_names.renamed(self._buffers.read(pid), lambda file: self._names.to_user(file) or file),
                "wait_status": first if pid == b"1" else None,
                "oom": status == 137 and process_stats.oom_kills() > self._oom_kills,
                "runs_on": False,
            }
            yield {"type": "from", "process": number, "message": {"type": "left", "post_mortem": post_mortem}}
