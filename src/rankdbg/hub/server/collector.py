"""Asks every rank for its evidence, and puts the answers together as a snapshot."""

from __future__ import annotations

import asyncio
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from rankdbg.common.domain import ranksets
from rankdbg.common.domain.launchers import is_notebook
from rankdbg.common.formats import redaction
from rankdbg.common.formats.snapshots import (
    Cohort,
    Launcher,
    Snapshot,
    cohort,
    may_have_failed_in_a_call,
    users_frames,
)
from rankdbg.common.protocol.blockers import Blocker
from rankdbg.common.protocol.messages import Frame, LoggedOp, NamedStack, Wait
from rankdbg.common.protocol.requests import ARGUMENTS, CRASH_BUFFER, EVIDENCE, EvidenceRecord, ExternalStack
from rankdbg.hub.core.model import Process, Role
from rankdbg.hub.core.readings import Reading, Readings
from rankdbg.hub.core.session import Session
from rankdbg.hub.server.blockers import Blockers
from rankdbg.hub.server.requests import Requests, Response
from rankdbg.hub.server.unresponsive import Unresponsive

_ANSWER_SECONDS = 1.5
_OPS_IN_ALL = 16384
_MAX_NATIVE_STACKS, _MAX_NATIVE_FRAMES = 8, 12
_ORDERS_OF_ENDING = 64


@dataclass(frozen=True)
class _Seen:
    """A process's evidence, from its agent or from outside."""

    record: EvidenceRecord
    digest: str
    is_from_outside: bool = False
    holds_gil: bool = False
    error: str = ""  # why it has no stack


class _Cohorts:
    """Groups the ranks that are alike."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], tuple[Cohort, list[int]]] = {}

    def add(self, rank: int, known: Cohort, seen: _Seen | None = None) -> None:
        key = (json.dumps(known), seen.digest if seen else "")
        if key not in self._groups:
            self._groups[key] = ({**known, **seen.record, "holds_gil": seen.holds_gil} if seen else known, [])
        self._groups[key][1].append(rank)

    def add_ended(self, rank: int, record: Cohort) -> None:
        """Only among the first few is the order of ending worth a cohort of its own."""
        ending = record["ending"]
        order = min(ending["order"], _ORDERS_OF_ENDING) if ending else 0
        self.add(rank, {**record, "ending": {**ending, "order": order} if ending else None})

    def all(self) -> list[Cohort]:
        groups = sorted(self._groups.values(), key=lambda group: min(group[1]))
        return [{**alike, "ranks": ranksets.spell(ranks)} for alike, ranks in groups]


class Collector:
    def __init__(
        self, session: Session, requests: Requests, unresponsive: Unresponsive, command: list[str]
    ) -> None:
        self._session = session
        self._requests = requests
        self._unresponsive = unresponsive
        self._command = command
        self._blockers = Blockers(session.table, requests)

    async def of_live_job(self, readings: Readings, exits: dict[int, Cohort], seconds: float) -> Snapshot:
        """A rank counts as still, or as waiting, if it has been so for `seconds`."""
        table = self._session.table
        ranks = table.live_ranks()
        still = {rank for rank in ranks if rank in readings and readings[rank].is_still_for(seconds)}
        quiet = {rank for rank in still if not rank.wait}
        workers = [
            each for each in table.processes.values() if each.role is Role.WORKER and each.owner in quiet
        ]
        seen = await self._look_at([*ranks, *workers], max(4, min(256, _OPS_IN_ALL // (len(ranks) or 1))))
        askable = [rank for rank in quiet if not (seen[rank].is_from_outside or rank.stops)]
        blockers = await self._blockers.of(askable, still, seconds)
        helpers: dict[Process | None, list[NamedStack]] = {}
        for worker in workers:
            helpers.setdefault(worker.owner, []).append(
                {"name": worker.name, "stack": seen[worker].record["stack"]}
            )
        native = await self._native_frames(quiet, seen, blockers)
        cohorts, unseen = _Cohorts(), dict[str, list[int]]()
        for number, rank in table.ranks.items():
            record = exits.get(number)
            if record and (not rank.alive or (record["ending"] and record["ending"]["how"] == "exception")):
                cohorts.add_ended(
                    number, _with_its_past(record, seen[rank].record) if rank in seen else record
                )
            elif rank not in seen:
                cohorts.add(number, cohort(state="lost" if rank.alive else "exited", progress=rank.progress))
            else:
                state = _state_of(rank, seen[rank], readings.get(rank), helpers.get(rank, []), seconds)
                if rank in blockers:
                    state["blocker"] = blockers[rank]
                if rank in native:
                    state["native"] = native[rank]
                cohorts.add(number, state, seen[rank])
                if seen[rank].error:
                    unseen.setdefault(seen[rank].error, []).append(number)
        for number in table.absent() if self._session.options.is_guest else ():
            cohorts.add(number, cohort(state="lost"))  # they may well run, where nobody has attached
        return {
            **self._snapshot(cohorts, exits, seconds),
            "has_job_failed": False,
            "unseen": [f"The stack of {ranksets.describe(each)}: {error}." for error, each in unseen.items()],
            "launchers": [] if ranks else await self._launchers(),
        }

    async def _native_frames(
        self, still: set[Process], seen: dict[Process, _Seen], blockers: Mapping[Process, Blocker]
    ) -> dict[Process, list[Frame]]:
        """The innermost, of a few ranks whose Python frames do not say what they wait for."""
        puzzling = [
            each.main
            for each in still
            if not each.stops
            and (seen[each].holds_gil or (each in blockers and blockers[each]["kind"] == "unknown"))
        ]
        asked = puzzling if len(puzzling) <= _MAX_NATIVE_STACKS else []
        found = {
            each.thread.process: list(
                takewhile(lambda frame: frame.get("role") == "native", each.result or ())
            )
            for each in await self._unresponsive.native_stacks(asked)
        }
        return {rank: frames[:_MAX_NATIVE_FRAMES] for rank, frames in found.items() if frames}

    def of_ended_job(self, exits: dict[int, Cohort]) -> Snapshot:
        cohorts = _Cohorts()
        for number, record in exits.items():
            cohorts.add_ended(number, record)
        return self._snapshot(cohorts, exits, 0)

    def _snapshot(self, cohorts: _Cohorts, exits: dict[int, Cohort], seconds: float) -> Snapshot:
        hosts: dict[str, list[int]] = {}
        for number, rank in self._session.table.ranks.items():
            hosts.setdefault(rank.host, []).append(number)
        worlds = list(map(ranksets.spell, self._session.table.worlds.blocks()))
        snapshot: Snapshot = {
            "command": redaction.scrub(shlex.join(redaction.without_secrets(self._command)), os.environ),
            "seconds": seconds,
            "cohorts": cohorts.all(),
            "hosts": {host: ranksets.spell(ranks) for host, ranks in hosts.items()},
            "launchers": [],
            "sources": {},
            "unseen": [],
        }
        if names := self._session.table.worlds.names(_names_at_failure(exits)):
            snapshot["names"] = {name: ranksets.spell(ranks) for name, ranks in names.items()}
        if tasks := self._session.table.worlds.tasks():
            snapshot["tasks"] = {task: ranksets.spell(ranks) for task, ranks in tasks.items()}
        return {**snapshot, "worlds": worlds} if worlds else snapshot

    async def _look_at(self, processes: list[Process], ops: int) -> dict[Process, _Seen]:
        seconds = _ANSWER_SECONDS + len(processes) / 1000
        responses = await self._requests.ask(
            [each.main for each in processes], EVIDENCE({"ops": ops}), seconds
        )
        nothing = _Seen({"stack": [], "threads": [], "progress": {}, "ops": []}, "")
        seen = {
            each.thread.process: _Seen(each.result["record"], each.result["digest"])
            if each.result
            else nothing
            for each in responses
        }
        silent = [each.thread for each in responses if each.is_silent]
        buffers = await self._requests.ask(silent, CRASH_BUFFER({}), seconds)
        for buffer, stacks in zip(buffers, await self._unresponsive.external_stacks(silent), strict=True):
            seen[stacks.thread.process] = _from_outside(stacks, buffer.result or [])
        return seen

    async def _launchers(self) -> list[Launcher]:
        processes = self._session.table.processes.values()
        launchers = [each for each in processes if each.role is Role.LAUNCHER]
        # Reading a stack from outside stops the process for a moment, and a notebook is idle for hours.
        idle = [each.main for each in launchers if not (each.children or is_notebook(each.command))]
        stacks, arguments = await asyncio.gather(
            self._unresponsive.external_stacks(idle), self._requests.ask(idle, ARGUMENTS({}), _ANSWER_SECONDS)
        )
        return [
            {
                "host": threads.thread.process.host,
                "arguments": redaction.without_secrets(words.result or []),
                "stack": threads.result[0]["stack"],
            }
            for threads, words in zip(stacks, arguments, strict=True)
            if threads.result
        ]


def _names_at_failure(exits: dict[int, Cohort]) -> dict[int, str]:
    endings = [(label, ending) for label, record in exits.items() if (ending := record["ending"])]
    endings.sort(key=lambda each: each[1]["order"])
    return {label: ending["world"] for label, ending in endings if "world" in ending}


def _state_of(
    rank: Process, seen: _Seen, reading: Reading | None, workers: list[NamedStack], seconds: float
) -> Cohort:
    """What a live rank's evidence does not say."""
    latest = None if rank.wait is None or _has_left(rank.wait, seen) else rank.wait
    has_lasted = reading and reading.has_waited_for(seconds) and reading.sample.is_of_the_same_wait(rank)
    wait = latest if has_lasted else None
    is_stopped = rank.stops or any(each.stops for each in rank.children)
    return cohort(
        state="stopped" if is_stopped else "waiting" if wait else "running",
        wait=wait,
        is_moving=not (reading and reading.is_still_for(seconds)) or latest != wait,
        workers=workers,
    )


def _has_left(wait: Wait, seen: _Seen) -> bool:
    """A silent agent cannot say that its wait is over. A call on a device may go on wherever the rank is."""
    place, stack = wait["place"], seen.record["stack"]
    if not (seen.is_from_outside and stack and place) or wait.get("on_device"):
        return False
    return not any((frame["file"], frame["line"]) == (place["file"], place["line"]) for frame in stack)


def _with_its_past(record: Cohort, evidence: EvidenceRecord) -> Cohort:
    """For a rank that has failed and is held. Its last call may be what failed."""
    ops = evidence["ops"]
    if "history" in evidence:
        record = {**record, "history": evidence["history"]}
    if ops and may_have_failed_in_a_call(record["stack"]):
        ops = [*ops[:-1], {**ops[-1], "finished": False}]
    return {**record, "ops": ops} if ops else record


def _from_outside(stacks: Response[list[ExternalStack]], ops: list[LoggedOp]) -> _Seen:
    threads = stacks.result or []
    record: EvidenceRecord = {
        "stack": threads[0]["stack"] if threads else [],
        "threads": [
            {"name": each["name"], "stack": each["stack"]}
            for each in threads[1:]
            if users_frames(each["stack"])
        ],
        "progress": {**stacks.thread.process.progress, **{op["track"]: op["seq"] for op in ops}},
        "ops": [{**op, "finished": True} for op in ops],
    }
    holds_gil = any(each["holds_gil"] for each in threads)
    return _Seen(
        record,
        json.dumps([record, holds_gil]),
        True,
        holds_gil,
        stacks.error["message"] if stacks.error else "",
    )
