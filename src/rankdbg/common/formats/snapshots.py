"""One moment of a job, and what was found in it. Reports store these, so keys may only be added."""

from __future__ import annotations

from typing import Literal, TypedDict

from rankdbg.common.domain import libraries
from rankdbg.common.protocol.blockers import Blocker
from rankdbg.common.protocol.checks import CheckName
from rankdbg.common.protocol.crashes import ErrorDetails, LastSamples, Scene, WorkerDeath
from rankdbg.common.protocol.history import History
from rankdbg.common.protocol.memory import MemorySeries
from rankdbg.common.protocol.messages import DeviceProgress, Frame, LoggedOp, NamedStack, Wait
from rankdbg.common.protocol.pace import Pace

FORMAT = 1

Kind = Literal["hang", "crash", "diff", CheckName]
# These codes are stable, and docs/why.md lists them.
Cause = Literal[
    "op-mismatch", "size-mismatch", "root-mismatch", "wait-cycle", "never-joined", "early-exit", "extra-call",
    "stall", "stuck-loader", "stuck-kernel", "gil", "lock", "unfinished-call", "unseen-call",
    "different-calls", "no-rank-missing", "rendezvous",
    "stale-lock", "held-lock", "lock-cycle", "awaited-file", "full-pipe",
    "exception", "device-error", "oom", "signal", "exit-status", "timeout", "lost-peer", "unknown",
    "different-models",
    "non-finite", "no-reduction", "different-rates", "different-start", "changed-later",
    "unreduced-parameter", "unreduced-backward", "different-gradients", "different-optimizer-state",
    "different-hyperparameters", "skipped-step", "local-update",
    "stale-optimizer", "no-optimizer", "no-gradient", "zero-rate", "no-change", "discarded-gradients",
    "uncleared-gradients", "uneven-scaling", "clipped-while-scaled",
    "same-batches", "same-order", "repeated-batches", "same-worker-seeds", "different-inputs",
    "name-mismatch", "reduction-mismatch", "call-site-mismatch",
    "slow-line", "slow-loader", "garbage-collection", "uneven-batches", "recompilation", "busy-host",
    "slow-device", "slow-link",
    "kept-graph", "growing-holder", "unnamed-growth",
    "tied-weight", "different-batches", "different-output", "different-draws", "scaled-gradients",
    "changed-gradients", "different-update", "rounding",
]  # fmt: skip
NoteCode = Literal[
    "slow-rank", "paused-rank", "lost-rank", "slow-call", "busy-device", "nobody-waits", "still-rank",
    "remote-work", "busy-holder", "standstill", "hidden-exception", "unknown",
    "same-random-streams", "sampler-padding", "local-buffer",
    "runs-agree", "resumed-run", "different-draws", "different-setup", "not-compared",
]  # fmt: skip
State = Literal["stopped", "waiting", "running", "exited", "lost"]
How = Literal["exit", "exception", "signal", "timeout", "unknown"]
# Why a snapshot was taken: --hang-after has passed, somebody has asked, or the job's own timeout is near.
Occasion = Literal["overdue", "asked", "timeout"]
Phase = Literal["initial", "input", "forward", "backward", "update"]  # of a step, in the order of cause
Outcome = Literal["agree", "differ", "cannot-compare"]


class Line(TypedDict):
    file: str
    line: int


class _FindingDetails(TypedDict, total=False):
    task: str  # the one of a Slurm array that it concerns
    world: str  # the name of the one that it concerns
    step: int  # of the training, from 0
    first_step: int  # the earliest in which drift may have begun
    phase: Phase  # in which two runs first differ
    name: str  # of the module or parameter in which they do


class Finding(_FindingDetails):
    kind: Kind
    cause: Cause
    ranks: list[int]  # the culprits
    message: str
    where: list[Line]


class _EndingDetails(ErrorDetails, LastSamples, total=False):
    scene: Scene
    worker: WorkerDeath  # of the first of its `workers`
    may_be_owners: bool  # it looks the same when a process is ended on purpose, by whoever started it
    helper: str  # the name of the process, if it was no rank
    world: str  # its name then. One process may run all jobs of a sweep, and go on after a failure
    slurm_job: str  # the plain number of the one that it ran in


class Ending(_EndingDetails):
    how: How
    text: str  # the exception, or the signal's name
    status: int | None
    order: int  # in which the ranks ended
    is_out_of_memory: bool


class _Circumstances(TypedDict, total=False):
    native: list[Frame]  # the innermost frames of C and C++, for a rank that stands still in those
    blocker: Blocker  # for ranks that stand still, and wait for no other rank
    history: History


class Cohort(_Circumstances, DeviceProgress):
    """Ranks that are alike in all of this."""

    ranks: str
    state: State
    is_moving: bool
    holds_gil: bool
    wait: Wait | None
    progress: dict[str, int]  # the calls that it has issued
    ops: list[LoggedOp]
    stack: list[Frame]  # innermost first
    threads: list[NamedStack]
    workers: list[NamedStack]
    ending: Ending | None


class Launcher(TypedDict):
    host: str
    arguments: list[str]
    stack: list[Frame]


class Branches(TypedDict, total=False):
    """The lines that decide whether a line of source is run."""

    guard: int  # a condition that lets only one rank through
    loop: list[int]  # the first and last line of the innermost loop around it
    continues: list[int]  # in that loop
    breaks: list[int]
    outermost: list[int]  # as `loop`, for the outermost in its function
    exits: list[int]  # the `break`s and `return`s that leave that one


class _SnapshotDetails(TypedDict, total=False):
    branches: dict[str, dict[str, Branches]]  # by file and line
    has_job_failed: bool  # True if absent. False also while the job runs
    occasion: Occasion  # "overdue" if absent
    worlds: list[str]  # the ranks of each, in a job that has several
    tasks: dict[str, str]  # the ranks of each task of a Slurm array
    names: dict[str, str]  # the ranks of each of those worlds that has a name
    cancelled: list[str]  # the plain numbers of the Slurm jobs that were


class Snapshot(_SnapshotDetails):
    command: str
    seconds: float  # for how long a rank that is not moving has been watched
    cohorts: list[Cohort]
    hosts: dict[str, str]  # each with its ranks
    launchers: list[Launcher]  # only while there is no rank
    sources: dict[str, dict[str, str]]  # by file and line
    unseen: list[str]


class SetupDifference(TypedDict):
    topic: str
    name: str
    values: list[str | None]  # for each run


class LeftOut(TypedDict):
    reason: str
    names: list[str]


class ErrorRow(TypedDict):
    phase: str
    name: str
    steps: list[int]
    errors: list[float]  # relative, for each of those


class ComparisonSummary(TypedDict):
    runs: list[str]  # the reference, and the other
    outcome: Outcome
    steps: list[int]
    setup: list[SetupDifference]
    not_compared: list[LeftOut]
    errors: list[ErrorRow]


class Measures(TypedDict, total=False):
    comparison: ComparisonSummary
    pace: Pace
    memory: list[MemorySeries]  # of a few ranks


class _ReportDetails(Measures, total=False):
    note_codes: list[NoteCode]  # one for each note


class Report(_ReportDetails):
    format: int
    findings: list[Finding]
    notes: list[str]
    snapshot: Snapshot | None


def cohort(**known: object) -> Cohort:
    """With nothing in all that is not given."""
    lists: dict[str, object] = {name: [] for name in ("ops", "stack", "threads", "workers")}
    blank = {
        "ranks": "",
        "state": "running",
        "is_moving": False,
        "holds_gil": False,
        "wait": None,
        "ending": None,
    }
    return {**blank, **lists, "progress": {}, **known}  # type: ignore[typeddict-item]


def users_frames(stack: list[Frame]) -> list[Frame]:
    return [frame for frame in stack if not frame["library"]]


def frame_at(file: str, line: int, function: str) -> Frame:
    """For a frame that was seen from outside its process."""
    return {"file": file, "line": line, "function": function, "library": libraries.is_library(file)}


def may_have_failed_in_a_call(stack: list[Frame]) -> bool:
    """Whether an exception with this stack can have come from the rank's last collective."""
    places = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/_ops.py")
    return not stack or not stack[0]["library"] or any(each in stack[0]["file"] for each in places)
