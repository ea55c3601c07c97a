"""How the ranks of the present launch have ended."""

from __future__ import annotations

import re
import signal
from collections import deque
from collections.abc import Collection
from itertools import count, takewhile
from typing import NamedTuple

from rankdbg.common.domain import failures
from rankdbg.common.domain.collectives import parse_key
from rankdbg.common.formats.snapshots import (
    Cohort,
    Ending,
    How,
    cohort,
    frame_at,
    may_have_failed_in_a_call,
    users_frames,
)
from rankdbg.common.protocol import agent
from rankdbg.common.protocol.crashes import WorkerDeath
from rankdbg.common.protocol.messages import Frame, LoggedOp, NamedStack
from rankdbg.hub.core import labels
from rankdbg.hub.core.model import Process, Role

_FAULTS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal": "SIGILL",
    "Floating": "SIGFPE",
}
_SIGNALS_THAT_ASK = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGKILL)
_MAX_ENDED_WORKERS = 256
_FAULTS_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')


class _EndedWorker(NamedTuple):
    owner: Process
    pid: int
    worker: NamedStack
    death: WorkerDeath


class ExitLog:
    def __init__(self) -> None:
        self.of_rank: dict[int, Cohort] = {}
        self._open: dict[str, tuple[Process, Cohort]] = {}  # until the relay has sent the post-mortem
        self._crashed_workers: dict[int, list[NamedStack]] = {}
        # Most end on purpose. One matters only if its rank's error names it.
        self._ended_workers: deque[_EndedWorker] = deque(maxlen=_MAX_ENDED_WORKERS)
        self._outlived: set[str] = set()  # processes that go on after their rank
        self._excused: dict[int, Ending] = {}  # by pid: the ranks that their framework may have ended
        self._passed_on: dict[str, Ending] = {}  # by process: exceptions that a caller may have caught
        self._order = count(1)

    def on_ending(self, process: Process, message: agent.Ending) -> None:
        """The first failure stands. An exit may be caught, so the last one does."""
        if process.role not in (Role.RANK, Role.HELPER) or process.is_cancelled:
            return
        record, stack = self._record_of(process, message.get("progress")), message.get("stack", [])
        # A library that only passes an exit on, as multiprocessing does, says nothing new.
        is_an_echo = message["how"] == "exit" and users_frames(record["stack"]) and not users_frames(stack)
        if record["ending"] and record["ending"]["how"] in ("unknown", "exit") and not is_an_echo:
            record["ending"] = self._ending(
                process, message["how"], message.get("text", ""), message.get("status")
            )
            if process.world_name and message["how"] != "exit":
                record["ending"]["world"] = process.world_name
            record["stack"] = stack
            record["ending"].update(message.get("details", {}))  # type: ignore[typeddict-item]
            self._add_dead_worker(process)
            if message.get("is_for_a_signal"):
                record["ending"]["may_be_owners"] = True
        if process.role is Role.HELPER:
            for pid in failures.pids_blamed_in(message.get("text", "")) & self._excused.keys():
                self._excused.pop(pid)["may_be_owners"] = False
            for ending in self._passed_on.values():
                if failures.is_quoted_in(message.get("text", ""), ending["text"]):
                    ending["may_be_owners"] = False

    def on_passed_on(self, process_id: str) -> None:
        if process_id in self._open and (ending := self._open[process_id][1]["ending"]):
            self._passed_on[process_id], ending["may_be_owners"] = ending, True

    def on_recovered(self, process_id: str) -> None:
        self._passed_on.pop(process_id, None)
        if process_id in self._open:
            process, record = self._open.pop(process_id)
            if self.of_rank.get(process.label or 0) is record:
                del self.of_rank[process.label or 0]

    def on_left(self, process_id: str, process: Process | None, message: agent.Left) -> dict[int, Cohort]:
        """Said by the agent if it gets to, and then by the relay, with the post-mortem.

        Returns the record of a helper that has failed by itself. Any other end of one is its owner's affair.
        """
        post_mortem = message.get("post_mortem")
        if message.get("runs_on"):
            self._outlived.add(process_id)
        elif post_mortem and process_id in self._outlived:
            self._outlived.remove(process_id)
            post_mortem = {**post_mortem, "wait_status": None, "fault": "", "oom": False}
        if process is not None and process.role in (Role.RANK, Role.HELPER):
            ending = self._record_of(process, message.get("progress"))["ending"]
            if "progress" in message and ending and ending["how"] == "unknown":
                ending["how"] = "exit"
        elif process is not None and process.owner is not None and post_mortem:
            ended = _ended_worker(process, process.owner, post_mortem)
            if post_mortem.get("fault"):
                self._crashed_workers.setdefault(process.rank or 0, []).append(ended.worker)
            self._ended_workers.append(ended)
            self._add_dead_worker(process.owner)
        if post_mortem and process_id in self._open:
            rank, record = self._open.pop(process_id)
            if rank.is_cancelled and record["ending"] and record["ending"]["how"] in ("unknown", "exit"):
                record["ending"]["how"] = "exit"
                return {}
            _complete(record, post_mortem, labels.of_ops(post_mortem.get("ops", []), rank.offset))
            if "history" in post_mortem:
                record["history"] = labels.of_history(post_mortem["history"], rank.offset)
            if rank.role is Role.RANK and rank.was_on_standby and (ending := record["ending"]):
                self._excuse(rank, ending)
            return _if_a_failed_helper(rank, record)
        return {}

    def first_failure_of(self, process: Process) -> Ending | None:
        """The rank's exception, unless it or another rank of its world has failed before."""
        members = process.world.members if process.world else {process}
        records = filter(None, (self.of_rank.get(each.label or 0) for each in members))
        endings = [ending for each in records if (ending := each["ending"]) and ending["how"] != "exit"]
        own = self._open[process.id][1]["ending"] if process.id in self._open else None
        return own if own and "scene" not in own and all(each is own for each in endings) else None

    def of_failed_helpers(self) -> list[dict[int, Cohort]]:
        """Those that have raised an exception, and are yet to leave."""
        return list(filter(None, (_if_a_failed_helper(*each) for each in self._open.values())))

    def take_all(self) -> dict[int, Cohort]:
        """The records of the ranks, which leave the log."""
        records, self.of_rank, self._crashed_workers = self.of_rank, {}, {}
        return records

    def take_if_complete(self, ranks: Collection[int]) -> dict[int, Cohort]:
        """The records of these ranks, which leave the log; or none, while one is missing or open."""
        if not all(rank in self.of_rank for rank in ranks) or any(
            process.role is Role.RANK and process.label in ranks for process, _ in self._open.values()
        ):
            return {}
        for rank in ranks:
            self._crashed_workers.pop(rank, None)
        return {rank: self.of_rank.pop(rank) for rank in ranks}

    def _add_dead_worker(self, owner: Process) -> None:
        """The first of those that its error names. The worker's end may be heard of before that or after."""
        record = self._open[owner.id][1] if owner.id in self._open else None
        if record is None or not (ending := record["ending"]) or "worker" in ending:
            return
        texts = [ending["text"], *(each["text"] for each in ending.get("chain", ()))]
        named = failures.dead_workers_in("\n".join(texts))
        for each in self._ended_workers if named else ():
            if each.owner is owner and each.pid in named:
                record["workers"], ending["worker"] = [each.worker], each.death
                return

    def _excuse(self, rank: Process, ending: Ending) -> None:
        """A framework ends a group one by one, wherever they are, so the last ones may miss the first."""
        if ending.get("may_be_owners"):
            self._excused[rank.pid] = ending
        elif ending["how"] == "exception" and failures.means_a_peer_has_gone(ending["text"]):
            ending["may_be_owners"] = True

    def _record_of(self, process: Process, progress: dict[str, int] | None) -> Cohort:
        if process.id not in self._open:
            is_a_rank = process.role is Role.RANK
            workers = self._crashed_workers.setdefault(process.label or 0, []) if is_a_rank else []
            self._open[process.id] = (
                process,
                cohort(state="exited", workers=workers, ending=self._ending(process, "unknown")),
            )
        record = self._open[process.id][1]
        if process.role is Role.RANK:
            self.of_rank[process.label or 0] = record
        record["progress"] = progress or record["progress"] or process.progress
        return record

    def _ending(self, process: Process, how: How, text: str = "", status: int | None = None) -> Ending:
        ending: Ending = {
            "how": how,
            "text": text,
            "status": status,
            "order": next(self._order),
            "is_out_of_memory": False,
        }
        return {**ending, "slurm_job": process.slurm_job} if process.slurm_job else ending


def _if_a_failed_helper(process: Process, record: Cohort) -> dict[int, Cohort]:
    ending = record["ending"]
    if process.role is not Role.HELPER or not ending or ending.get("may_be_owners"):
        return {}
    named: Cohort = {**record, "ending": {**ending, "helper": process.name}}
    return {process.label or 0: named} if ending["how"] not in ("exit", "unknown") else {}


def _complete(record: Cohort, post_mortem: agent.PostMortem, ops: list[LoggedOp]) -> None:
    ending, status, fault = record["ending"], post_mortem["wait_status"], post_mortem.get("fault", "")
    assert ending is not None
    record["ops"], progress = ops, record["progress"].copy()
    failed_elsewhere = ending["how"] == "exception" and not may_have_failed_in_a_call(record["stack"])
    for op in ops:
        op["finished"] = ending["how"] == "exit" or failed_elsewhere or op is not ops[-1]
        key = parse_key(op["track"]).of_caller(op["op"])
        progress[key] = max(op["seq"], progress.get(key, 0))
    record["progress"] = progress
    if ending["how"] == "exit" and status is not None and not status & 0x7F:
        ending["status"] = status >> 8
        if ending["status"] - 128 in _SIGNALS_THAT_ASK:  # type: ignore[operator]
            ending["may_be_owners"] = True
    elif ending["how"] in ("unknown", "exit") and fault:
        ending["how"], record["stack"] = "signal", _stack_in(fault)
        ending["text"] = _signal_in(fault)
    elif ending["how"] == "unknown" and post_mortem["runs_on"]:
        ending["how"] = "exit"  # as far as we will ever know
    elif ending["how"] == "unknown":
        number = (status or 0) & 0x7F
        ending["is_out_of_memory"] = post_mortem["oom"] and (status is None or number == signal.SIGKILL)
        if not ending["is_out_of_memory"] and number in (0, *_SIGNALS_THAT_ASK):
            ending["may_be_owners"] = True
        if ending["is_out_of_memory"]:
            ending["last_memory"] = post_mortem.get("last_memory", [])
        if number or ending["is_out_of_memory"]:
            ending["how"], ending["text"] = "signal", _name_of(number or signal.SIGKILL)
        elif status is not None:
            ending["how"], ending["status"] = "exit", status >> 8
        if place := post_mortem.get("place"):
            record["stack"] = [frame_at(place["file"], place["line"], place["function"])]
        elif ops:
            record["stack"] = [frame_at(ops[-1]["file"], ops[-1]["line"], "")]


def _ended_worker(process: Process, owner: Process, post_mortem: agent.PostMortem) -> _EndedWorker:
    status, fault, place = post_mortem["wait_status"], post_mortem.get("fault", ""), post_mortem.get("place")
    number = (status or 0) & 0x7F
    death: WorkerDeath = {
        "signal": _signal_in(fault) if fault else _name_of(number) if number else "",
        "status": None if status is None or number else status >> 8,
        "is_out_of_memory": post_mortem["oom"] and not fault and (status is None or number == signal.SIGKILL),
        "is_exact": bool(fault),
        "memory": post_mortem.get("memory", []),
    }
    if death["is_out_of_memory"]:
        death["last_memory"] = post_mortem.get("last_memory", [])
    last_seen = [frame_at(place["file"], place["line"], place["function"])] if place else []
    inside = takewhile(lambda frame: frame["function"] != "_bootstrap", _stack_in(fault))
    worker: NamedStack = {"name": process.name, "stack": list(inside) if fault else last_seen}
    return _EndedWorker(owner, process.pid, worker, death)


def _signal_in(fault: str) -> str:
    return next((name for words, name in _FAULTS.items() if words in fault[:80]), "SIGABRT")


def _name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _stack_in(fault: str) -> list[Frame]:
    """Of the thread that had the fault or, if that one runs no Python, of the main one, which comes last."""
    threads = re.split(r"(?m)^(?=(?:Current t|T)hread 0x)", fault)
    chosen = next((each for each in threads if each.startswith("Current") and "File" in each), threads[-1])
    frames = [
        frame_at(file.encode().decode("unicode_escape", "replace"), int(line), name)
        for file, line, name in _FAULTS_FRAME.findall(chosen)
    ]
    return [frame for frame in frames if "/rankdbg/job/" not in frame["file"]]
