"""Asks a world's ranks how their steps went. They keep the timings, so the hub holds only its last answer."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from rankdbg.analysis.pace import overview, profiles
from rankdbg.analysis.pace import wording as words
from rankdbg.analysis.pace.causes import LEAST_STEPS, Inquiry
from rankdbg.common.client.calls import Slowness, SlowParams
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.messages import Frame
from rankdbg.common.protocol.pace import FlameBox, SampledStack, Timings
from rankdbg.common.protocol.requests import PROFILE, TIMINGS, WHEREABOUTS
from rankdbg.common.system.faults import Faults
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.hub.core import labels
from rankdbg.hub.core.model import Process, Role
from rankdbg.hub.core.session import Phase, Session
from rankdbg.hub.server.findings import Findings
from rankdbg.hub.server.requests import Requests

_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.1
_SECONDS_OF_A_WATCH, _LONGEST_WATCH = 30.0, 120.0  # the first ends it if there are enough steps for a verdict
_LEAST_STEPS_IF_ASKED = 5
_EAGER_LOOKS, _SECONDS_BETWEEN_LOOKS = 5, 10.0
_LOOKS_AT_WORKERS, _MAX_WORKERS = 8, 8


class PaceWatch:
    def __init__(
        self,
        session: Session,
        requests: Requests,
        findings: Findings,
        advance: Callable[[], None],
        faults: Faults,
    ) -> None:
        self._session = session
        self._requests = requests
        self._findings = findings
        self._advance = advance
        self._tasks = BackgroundTasks("Looking for slow ranks", faults)
        self._looks: Counter[int] = Counter()  # this and the next two by a world's offset
        self._next_look: dict[int, float] = {}
        self._told: set[tuple[int, str]] = set()

    def on_timed(self, first: Process) -> None:
        is_due = time.monotonic() >= self._next_look.get(first.offset, 0)
        if is_due and "slow" in self._session.options.checks:
            self._next_look[first.offset] = float("inf")
            self._tasks.start(self._check(first))

    async def finish(self) -> None:
        await self._tasks.finish()

    async def _check(self, first: Process) -> None:
        offset, began = first.offset, time.monotonic()
        ranks = next((each for each in self._worlds() if first in each), [])
        try:
            slowness = await self._look(ranks, was_asked=False)
        finally:
            self._looks[offset] += 1
            rest = _SECONDS_BETWEEN_LOOKS * (self._looks[offset] >= _EAGER_LOOKS)
            self._next_look[offset] = time.monotonic() + rest + len(ranks) // 64 * (time.monotonic() - began)
        news = [each for each in slowness["findings"] if (offset, each["cause"]) not in self._told]
        if slowness["pace"]["steps"] and (news or not self._told):
            self._findings.measures.set_pace(slowness["pace"])
        for found in news:
            self._told.add((offset, found["cause"]))
            await self._findings.add(found)
            self._session.stop_for_a_finding(found["ranks"])
            self._advance()

    async def slow(self, params: SlowParams) -> list[Slowness]:
        options = self._session.options
        options.timers += 1
        try:
            if params["watches"]:
                self._advance()
                await self._watch(params["steps"])
            answers = [await self._look(ranks, was_asked=True) for ranks in self._worlds()]
        finally:
            options.timers -= 1
        timed = [each for each in answers if each["pace"]["steps"]]
        if timed and not self._told:
            self._findings.measures.set_pace(max(timed, key=lambda each: len(each["findings"]))["pace"])
        return timed

    async def _watch(self, steps: int) -> None:
        began = time.monotonic()
        while self._session.phase is Phase.RUNNING and (worlds := self._worlds()):
            timings = await self._timings([ranks[0] for ranks in worlds])
            timed = max((len(each["steps"]) for each in timings.values()), default=0)
            patience = _SECONDS_OF_A_WATCH if timed > _LEAST_STEPS_IF_ASKED else _LONGEST_WATCH
            if timed > steps or time.monotonic() - began > patience:  # one more, since others may be behind
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _worlds(self) -> list[list[Process]]:
        worlds: dict[object, list[Process]] = {}
        for rank in sorted(self._session.table.live_ranks(), key=lambda each: each.label or 0):
            worlds.setdefault(rank.world, []).append(rank)
        return list(worlds.values())

    async def _timings(self, ranks: list[Process]) -> dict[int, Timings]:
        responses = await self._requests.ask([each.main for each in ranks], TIMINGS({}), _ANSWER_SECONDS)
        return {
            each.thread.process.label or 0: labels.of_timings(each.result, each.thread.process.offset)
            for each in responses
            if each.result and each.result["steps"]
        }

    async def _look(self, ranks: list[Process], was_asked: bool) -> Slowness:
        by_label = {each.label or 0: each for each in ranks}
        inquiry = Inquiry(await self._timings(ranks), {label: each.host for label, each in by_label.items()})
        steps, table = inquiry.steps, inquiry.table
        is_enough = len(steps) >= (_LEAST_STEPS_IF_ASKED if was_asked else LEAST_STEPS)
        found, flame = await self._examine(inquiry, by_label) if is_enough else (None, [])
        if was_asked and steps and not found:
            usual = await self._samples(by_label, {min(table): steps})
            flame = profiles.flame(profiles.subtract(usual or [], []), len(steps))
        remark = words.NO_CAUSE if is_enough and inquiry.is_anybody_late() else words.NOBODY_IS_LATE
        is_relative = (
            found is not None and bool(flame) and bool(inquiry.suspicion and inquiry.suspicion.lateness)
        )
        culprits = set(found["ranks"] if found else ())
        return {
            "pace": {
                "steps": steps,
                "rows": overview.rows_of(table, culprits) if steps else [],
                "late": ranksets.spell(culprits) if is_relative else "",
                "flame": flame,
                "is_on_a_device": inquiry.is_on_a_device,
            },
            "findings": [found] if found else [],
            "remark": "" if found else remark if is_enough else words.too_few_steps(len(steps)),
        }

    async def _examine(
        self, inquiry: Inquiry, ranks: dict[int, Process]
    ) -> tuple[Finding | None, list[FlameBox]]:
        suspicion = inquiry.suspicion
        wanted = suspicion.samples_wanted(inquiry.table) if suspicion else ({}, {})
        late, punctual = await asyncio.gather(*(self._samples(ranks, each) for each in wanted))
        if late is None or punctual is None:
            return None, []
        is_starved = suspicion is not None and suspicion.cause == "slow-loader"
        in_a_worker = await self._workers_line([ranks[each] for each in wanted[0]]) if is_starved else None
        extra = profiles.subtract(late, punctual)
        found = inquiry.conclude(extra, in_a_worker)
        if found is None or found["cause"] == "slow-link":
            return found, []
        return found, profiles.flame(extra, sum(map(len, wanted[0].values())))

    async def _samples(
        self, ranks: dict[int, Process], wanted: dict[int, list[int]]
    ) -> list[SampledStack] | None:
        """None if one is missing, since the difference would then mislead."""
        asked = (
            self._requests.ask([ranks[rank].main], PROFILE({"steps": steps}), _ANSWER_SECONDS)
            for rank, steps in wanted.items()
        )
        results = [response.result for (response,) in await asyncio.gather(*asked)]
        return None if None in results else [stack for each in results for stack in each or ()]

    async def _workers_line(self, ranks: list[Process]) -> Frame | None:
        seen: list[Frame] = []
        for _ in range(_LOOKS_AT_WORKERS):
            workers = [
                each for rank in ranks for each in rank.children if each.role is Role.WORKER and each.alive
            ]
            if not workers:
                break
            asked = [each.main for each in workers[:_MAX_WORKERS]]
            responses = await self._requests.ask(asked, WHEREABOUTS({"with_model": False}), 1.0)
            seen += [
                top
                for each in responses
                if each.result and (top := each.result["top"]) and not top["library"]
            ]
            await asyncio.sleep(0.013)
        return max(seen, key=seen.count, default=None)
