"""A stream of messages under asyncio, for the relay, the hub and its clients."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import AsyncIterator, Mapping

from rankdbg.wire.framing import Decoder, Message, ProtocolError, encode

_CONGESTED_BYTES = 16 * 1024 * 1024


class Link:
    """Iterating yields messages until the peer goes away or stops making sense."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connected: socket.socket) -> Link:
        return cls(*await asyncio.open_connection(sock=connected))

    async def __aiter__(self) -> AsyncIterator[Message]:
        decoder = Decoder()
        with contextlib.suppress(OSError, ProtocolError):
            while data := await self._reader.read(1 << 16):
                for message in decoder.feed(data):
                    yield message

    @property
    def is_congested(self) -> bool:
        """The peer has stopped reading."""
        return self._writer.transport.get_write_buffer_size() > _CONGESTED_BYTES

    def send(self, message: Mapping[str, object]) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.close()

    async def flush_and_close(self) -> None:
        self._writer.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), 2)
