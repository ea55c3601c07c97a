"""Looks at every rank once: where it stands, and what it has used."""

from __future__ import annotations

import asyncio
import time

from rankdbg.common.protocol.requests import POSITION, USAGE
from rankdbg.hub.core.readings import Sample, Samples
from rankdbg.hub.core.session import Session
from rankdbg.hub.server.requests import Requests
from rankdbg.hub.server.unresponsive import Unresponsive

_ANSWER_SECONDS = 1.0
_WAITERS_ASKED = 64


class Sampler:
    def __init__(self, session: Session, requests: Requests, unresponsive: Unresponsive) -> None:
        self._session = session
        self._requests = requests
        self._unresponsive = unresponsive

    async def take(self) -> Samples:
        began, ranks = time.monotonic(), self._session.table.live_ranks()
        # A rank says by itself when its wait ends, so some of those that wait are enough.
        waiting = [rank.main for rank in ranks if rank.wait]
        asked = [rank.main for rank in ranks if not rank.wait] + waiting[:_WAITERS_ASKED]
        seconds = _ANSWER_SECONDS + len(asked) / 1000
        positions, usages = await asyncio.gather(
            self._requests.ask(asked, POSITION({}), seconds), self._requests.ask(asked, USAGE({}), seconds)
        )
        silent = [each.thread for each in positions if each.is_silent]
        await self._unresponsive.look_for_mpi_calls(
            [thread for thread in silent if thread.process.wait is None and not thread.stop]
        )
        samples = {
            rank: Sample(began, rank.wait, was_asked=False, wait_number=rank.wait_number) for rank in ranks
        }
        for position, usage in zip(positions, usages, strict=True):
            rank = position.thread.process
            samples[rank] = Sample(
                began, rank.wait, position.result, usage.result, wait_number=rank.wait_number
            )
        return samples
