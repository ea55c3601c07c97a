"""The things that the rules are about."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from rankdbg.analysis.waits import RankState
from rankdbg.common.protocol.agent import Assign, HubToAgent
from rankdbg.common.protocol.messages import MAIN_THREAD, Claim, Place, StopReason, Wait
from rankdbg.errors import RankdbgError


class RefusedError(RankdbgError):
    """The request makes no sense in the job's present state."""

    code = "refused"


class Role(Enum):
    LAUNCHER = "launcher"  # starts ranks; never traced or paused
    RANK = "rank"
    WORKER = "worker"  # started by a rank, and shown under it
    HELPER = "helper"  # runs the user's code in no world, as an actor does. It has a name and a label


@dataclass(eq=False)
class World:
    """Processes that make one default process group together, or that were launched to."""

    first: int  # the label of its rank 0
    size: int  # 0 if unknown
    launch: str  # what its launcher's variables call it, if anything
    rendezvous: str | None = None  # where it meets, once its members have told torch
    task: str = ""  # of a Slurm array
    address: str = ""  # its rendezvous in full. Only tasks that meet there can share a world
    highest_rank: int = 0
    members: set[Process] = field(default_factory=set)
    launched: set[Process] = field(default_factory=set)  # they began in it, whatever they declared later

    @property
    def labels(self) -> range:
        return range(self.first, self.first + max(self.size, self.highest_rank + 1))

    @property
    def is_declared(self) -> bool:
        return self.rendezvous is not None

    @property
    def is_live(self) -> bool:
        return any(member.is_reachable for member in self.members)


@dataclass(frozen=True)
class Stop:
    reason: StopReason
    place: Place
    thread_name: str = ""
    text: str = ""
    breakpoints: tuple[int, ...] = ()
    fatal: bool = False


@dataclass(eq=False)
class Process:
    id: str
    host: str
    pid: int
    command: str
    name: str
    launch: str
    claim: Claim | None  # its launcher's word
    parent: Process | None
    task: str = ""  # the one of a Slurm array that it runs in
    slurm_job: str = ""  # its plain number
    role: Role = Role.WORKER
    label: int | None = None  # the number that users see, unique in the job
    world: World | None = None
    declared_rank: int | None = None  # in the default process group that it made last
    is_declared: bool = False  # its label comes from that
    alive: bool = True
    is_lost: bool = False  # its host is cut off
    is_listed: bool = False  # for a helper: also while it is not stopped
    was_on_standby: bool = False  # a framework owns it, and has named it
    listens: bool = True  # a known launcher has no agent thread
    world_name: str = ""  # as one job of a sweep
    is_in_a_notebook: bool = False  # it is Jupyter's server or a kernel, or was started by one
    is_cancelled: bool = False  # it is being ended on purpose, so that however it ends is no crash
    claims_made: list[Claim] = field(default_factory=list)  # its children may inherit any of these
    children: set[Process] = field(default_factory=set)
    stops: dict[int, Stop] = field(default_factory=dict)
    wait: Wait | None = None
    wait_number: int = 0  # stays the same if only a wait's place changes, as in a loop that polls
    progress: dict[str, int] = field(default_factory=dict)  # the calls that it has issued
    started: dict[str, int] = field(default_factory=dict)  # where its device has begun fewer

    @property
    def state(self) -> RankState:
        # A stopped rank's device works on unobserved, so there is nothing to catch up on.
        started = {} if MAIN_THREAD in self.stops else self.started
        return RankState(self.wait, self.progress, started, not self.alive)

    @property
    def is_reachable(self) -> bool:
        return self.alive and not self.is_lost

    @property
    def owner(self) -> Process | None:
        """The rank or the helper that this process is, or works for."""
        process: Process | None = self
        while process is not None and process.role is Role.WORKER:
            process = process.parent
        return process if process is not None and process.role is not Role.LAUNCHER else None

    @property
    def rank(self) -> int | None:
        """The label of its owner."""
        owner = self.owner
        return None if owner is None else owner.label

    @property
    def offset(self) -> int:
        """What turns the ranks that its agent speaks of into labels."""
        return (
            0 if self.label is None or self.declared_rank is None else max(self.label - self.declared_rank, 0)
        )

    @property
    def assignment(self) -> Assign:
        message: Assign = {"type": "assign", "rank": self.rank, "worker": self.role is Role.WORKER}
        return {**message, "helper": True} if self.role is Role.HELPER else message

    @property
    def main(self) -> Thread:
        return Thread(self, MAIN_THREAD)


class Thread(NamedTuple):
    process: Process
    number: int

    @property
    def id(self) -> str:
        return f"{self.process.id}/{self.number}"

    @property
    def stop(self) -> Stop | None:
        return self.process.stops.get(self.number)

    @property
    def is_ranks_main(self) -> bool:
        return self.number == MAIN_THREAD and self.process.role is Role.RANK

    @property
    def is_listed(self) -> bool:
        """Whether or not it is stopped."""
        return self.is_ranks_main or (self.number == MAIN_THREAD and self.process.is_listed)

    @property
    def within(self) -> str:
        """`worker 1`, a helper's name, or nothing for a rank's main thread."""
        process_name = self.process.name if self.process.role in (Role.WORKER, Role.HELPER) else ""
        return " / ".join(filter(None, [process_name, self.stop.thread_name if self.stop else ""]))

    @property
    def order(self) -> tuple[int, str, int]:
        return self.process.rank or 0, self.within, self.number


class Send(NamedTuple):
    """A message for agents."""

    processes: list[str]
    message: HubToAgent
