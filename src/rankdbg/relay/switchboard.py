"""Carries messages between this host's agents and the hub."""

from __future__ import annotations

import asyncio
from itertools import count
from typing import Awaitable, Callable, NamedTuple

from rankdbg.relay import outside, tree
from rankdbg.wire.framing import Message, encode
from rankdbg.wire.link import Link


class Member(NamedTuple):
    link: Link
    pid: int
    is_worker: bool = False


class Switchboard:
    def __init__(self, to_hub: Callable[[Message], Awaitable[None]]) -> None:
        self._to_hub = to_hub
        self._members: dict[int, Member] = {}
        self._number_of_pid: dict[int, int] = {}
        self._numbers = count(1)
        self._readings: set[asyncio.Future[None]] = set()
        self.py_spy: str | None = None

    def has_ranks(self) -> bool:
        """Ranks, or launchers that may start some."""
        return any(not member.is_worker for member in self._members.values())

    def has_joined(self, pid: int) -> bool:
        return pid in self._number_of_pid

    async def serve_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link, number = Link(reader, writer), next(self._numbers)
        try:
            async for message in link:
                if message.get("type") == "hello":
                    self._admit(number, link, message)
                await self._to_hub({"type": "from", "process": number, "message": message})
        finally:
            link.close()
            member = self._members.pop(number, None)
            if member is not None:
                if self._number_of_pid.get(member.pid) == number:
                    del self._number_of_pid[member.pid]
                await self._to_hub({"type": "from", "process": number, "message": {"type": "left"}})

    def _admit(self, number: int, link: Link, hello: Message) -> None:
        pid = hello["pid"]
        known = (self._number_of_pid.get(ancestor) for ancestor in tree.ancestors(pid))
        hello["parent"] = next(filter(None, known), None)
        self._members[number] = Member(link, pid)
        self._number_of_pid[pid] = number

    def deliver(self, numbers: list[int], message: Message) -> None:
        data = encode(message)
        for number in numbers:
            member = self._members.get(number)
            if member is not None and message.get("method") == "stack_from_outside":
                reading = asyncio.ensure_future(self._answer_for(number, member.pid, message["id"]))
                self._readings.add(reading)
                reading.add_done_callback(self._readings.discard)
            elif member is not None:
                member.link.send_encoded(data)
                if message["type"] == "assign":
                    self._members[number] = member._replace(is_worker=message["worker"])

    async def _answer_for(self, number: int, pid: int, request: int) -> None:
        reply = {"type": "reply", "id": request, **await outside.main_stack(self.py_spy, pid)}
        await self._to_hub({"type": "from", "process": number, "message": reply})

    def hang_up(self) -> None:
        """With its link closed, an agent lets its process run as it would without us."""
        for member in self._members.values():
            member.link.close()
