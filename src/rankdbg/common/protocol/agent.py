"""The messages between an agent and the hub. The agent imports this module only for type checking."""

from __future__ import annotations

from typing import Literal, Mapping, TypedDict, Union

from rankdbg.common.protocol.checks import CheckName
from rankdbg.common.protocol.crashes import ErrorDetails
from rankdbg.common.protocol.drift import ParameterLayout, StepEvidence
from rankdbg.common.protocol.history import History
from rankdbg.common.protocol.memory import MemorySeries
from rankdbg.common.protocol.messages import (
    Claim,
    FileState,
    Frame,
    Hello,
    Intent,
    LoggedOp,
    Place,
    Settings,
    StepOrder,
    StopReason,
    Wait,
)
from rankdbg.common.protocol.pairings import CallBlocks
from rankdbg.common.protocol.trace import Record
from rankdbg.errors import Failure

# From an agent to the hub


class Join(Hello):
    """The first message of every process."""

    type: Literal["hello"]
    parent: int | None  # the relay fills in its number for the nearest ancestor that has an agent


class Declare(TypedDict):
    """The process has made a default process group."""

    type: Literal["declare"]
    claim: Claim


class BecameLauncher(TypedDict):
    type: Literal["launcher"]


class BecameHelper(TypedDict):
    """The process runs the user's code, but as no rank. It says so again whenever this changes."""

    type: Literal["helper"]
    name: str
    is_listed: bool  # else it is seen only while it is stopped


class RankMoved(TypedDict):
    """For the relay, which looks at the rank from outside: its thread is no longer the main one."""

    type: Literal["rank-thread"]
    native_id: int


class WorldName(TypedDict):
    """What to call this process's world, and those of the ranks that it starts."""

    type: Literal["world-name"]
    name: str


class Cancelling(TypedDict):
    """A process on this host is about to be ended on purpose, with those below it and their worlds."""

    type: Literal["cancelling"]
    pid: int


class Cell(TypedDict):
    """A notebook's kernel is about to run this."""

    type: Literal["cell"]
    file: str  # what we call it
    name: str  # what the kernel does
    text: str


class _MaybeStarted(TypedDict, total=False):
    started: dict[str, int]  # like `progress`, for the calls that the device has begun


class Stopped(_MaybeStarted):
    type: Literal["stopped"]
    thread: int
    name: str  # the thread's
    reason: StopReason
    place: Place
    breakpoints: list[int]
    text: str
    fatal: bool
    progress: dict[str, int]


class Running(TypedDict):
    """A stopped or stepping thread runs on or has ended, without being told to."""

    type: Literal["running"]
    thread: int


class Activity(_MaybeStarted):
    type: Literal["activity"]
    wait: Wait | None
    progress: dict[str, int]
    epoch: int  # of the settings that the agent had


class NearlyOverdue(TypedDict):
    """The job's own timeout is about to end this rank."""

    type: Literal["nearly-overdue"]


class _EndingDetails(TypedDict, total=False):
    details: ErrorDetails
    files: list[str]  # that the failing call was given
    waits: bool  # for `Seen`
    status: int
    is_for_a_signal: bool  # a signal's handler has asked for the exit
    stack: list[Frame]
    progress: dict[str, int]


class Ending(_EndingDetails):
    type: Literal["ending"]
    how: Literal["exit", "exception", "timeout"]
    text: str


class PassedOn(TypedDict):
    """The exception of the rank's `Ending` goes to a caller in another process, who may catch it."""

    type: Literal["passed-on"]


class Recovered(TypedDict):
    """The rank has gone on after the exception of its `Ending`, so somebody has caught that."""

    type: Literal["recovered"]


class CrashRecord(TypedDict, total=False):
    """What a crash buffer holds. It is empty if the buffer could not be read."""

    place: Place | None  # None if the last call is more recent
    ops: list[LoggedOp]
    fault: str  # faulthandler's output
    memory: list[int]  # from the relay: the process's own bytes when it began, and the most that were seen
    last_memory: list[tuple[float, int]]  # likewise: seconds before its end, and its bytes then
    history: History


class PostMortem(CrashRecord):
    wait_status: int | None  # None if the parent has reaped the process first
    oom: bool  # the kernel has lately killed a process for lack of memory
    runs_on: bool  # it has only closed its link, or become another program


class _LeftDetails(TypedDict, total=False):
    progress: dict[str, int]  # from the agent
    runs_on: bool  # from the agent: the process outlives its rank, so how it ends says nothing
    post_mortem: PostMortem  # from the relay


class Left(_LeftDetails):
    """The agent sends it if it gets to, and the relay does once the process has gone."""

    type: Literal["left"]


class ConditionFalse(TypedDict):
    """Said once for each breakpoint."""

    type: Literal["condition-false"]
    id: int


class FileStates(TypedDict):
    type: Literal["files"]
    files: dict[str, FileState]


class LoadedFiles(TypedDict):
    """The user's own, since the last such message."""

    type: Literal["loaded"]
    files: list[str]
    edited: list[str]  # those of them whose text may no longer be the one that was loaded


class _ClaimDetails(TypedDict, total=False):
    provisional: bool  # it is only to be weighed against others, and will be sent again
    cause: str  # if it is not the usual one of its check
    details: str  # more sentences, in which ranks that share the finding may differ


class CheckClaim(_ClaimDetails):
    """What a check can tell from one rank. Ranks with the same `story` and `moment` share a finding."""

    type: Literal["check"]
    claim: CheckName
    story: str
    where: list[Place]
    moment: int | None
    step: int


class _Sample(TypedDict):
    type: Literal["check"]
    row: str  # the same for the samples that are compared with each other
    size: int  # how many ranks send one
    waits: bool  # for `Compared`
    step: int


class _DriftDetails(TypedDict, total=False):
    evidence: StepEvidence


class DriftSample(_Sample, _DriftDetails):
    sample: Literal["drift"]
    optimizer: int
    layout: ParameterLayout | None  # only when it has changed
    checksums: list[int]
    rates: list[float]
    has_reduced: bool
    around_ddp: Place | None
    place: Place | None


class SharedInput(TypedDict):
    """What tensor-parallel ranks take to be the same on all of them."""

    ranks: str
    checksum: int


class _DataDetails(TypedDict, total=False):
    shared: SharedInput | None
    drawn: dict[str, int]  # the state of each random generator that the pass has drawn from
    seeded_at: Place | None


class DataSample(_Sample, _DataDetails):
    sample: Literal["data"]
    checksum: int | None
    peers: str
    where: list[Place | None]


class UpdateSample(_Sample):
    sample: Literal["update"]
    # By the ranks that share a gradient and by its name, what this rank's shard was multiplied by.
    factors: dict[str, dict[str, float]]
    where: list[Place | None]


class SamplerPadding(TypedDict):
    """A pass without gradients has had samples twice."""

    type: Literal["check"]
    samples: int
    repeats: int
    ranks: list[int]  # that got those, if that is known
    place: Place | None


CheckSample = Union[DriftSample, DataSample, UpdateSample]
CheckMessage = Union[CheckClaim, CheckSample, CallBlocks, SamplerPadding]


class Traced(TypedDict):
    type: Literal["trace"]
    record: Record
    row: str | None  # given if the rank waits for `Compared`


class Timed(TypedDict):
    """From a world's first rank: it is worth asking the ranks for their timings again."""

    type: Literal["timed"]


class MemoryByStep(TypedDict):
    type: Literal["memory"]
    series: MemorySeries


class CollectiveIntent(TypedDict):
    """An expression is about to call a collective, and waits for a `Verdict`."""

    type: Literal["collective-intent"]
    id: int  # of the request that runs the expression
    intent: Intent


class Outcome(TypedDict, total=False):
    """Has either `result` or `error`."""

    result: object  # of the type that the table of requests gives
    error: Failure
    output: str  # what the user's code printed


class Reply(Outcome):
    type: Literal["reply"]
    id: int


class LogLines(TypedDict):
    type: Literal["log"]
    texts: list[str]
    dropped: int  # since the last of these


class UserNote(TypedDict):
    """Something for the user to read."""

    type: Literal["note"]
    text: str


class Fault(TypedDict):
    """A fault in our own code, which has cost the user `feature`."""

    type: Literal["fault"]
    feature: str
    error: str
    traceback: str


AgentToHub = Union[
    Join,
    Declare,
    BecameLauncher,
    BecameHelper,
    RankMoved,
    WorldName,
    Cancelling,
    Cell,
    Stopped,
    Running,
    Activity,
    NearlyOverdue,
    Ending,
    PassedOn,
    Recovered,
    Left,
    FileStates,
    LoadedFiles,
    ConditionFalse,
    CheckMessage,
    Traced,
    Timed,
    MemoryByStep,
    CollectiveIntent,
    Reply,
    LogLines,
    UserNote,
    Fault,
]

# From the hub to an agent


class _AssignDetails(TypedDict, total=False):
    helper: bool


class Assign(_AssignDetails):
    type: Literal["assign"]
    rank: int | None  # for a worker, its owner's
    worker: bool


class NewSettings(TypedDict):
    type: Literal["settings"]
    settings: Settings


class Resume(TypedDict):
    type: Literal["resume"]
    thread: int
    step: StepOrder | None


class Halt(TypedDict):
    """Stop a running thread at its next line."""

    type: Literal["halt"]
    thread: int


class Cancel(TypedDict):
    """Call off the steps and pauses that have not ended."""

    type: Literal["cancel"]


class Verdict(TypedDict):
    """Answers a `CollectiveIntent`."""

    type: Literal["verdict"]
    id: int
    refusal: str | None


class Compared(TypedDict):
    """Answers a check's sample."""

    type: Literal["compared"]
    row: str
    text: str | None  # the finding, if there is one


class Ask(TypedDict):
    """One of the table of requests. It gets a `Reply` with the same `id`."""

    type: Literal["request"]
    id: int
    thread: int
    method: str
    params: Mapping[str, object]


class Seen(TypedDict):
    """Answers an `Ending`: the other ranks have been looked at, so this one may end."""

    type: Literal["seen"]


class CutOff(TypedDict):
    """The relay sends this for a hub that it cannot reach: let the job run on."""

    type: Literal["cut-off"]
    paused: bool  # a rank elsewhere may be stopped, so deadlines must not pass
    cause: str  # for the job's stderr


class Hold(TypedDict):
    """The relay sends this for a hub that may soon be back: keep the stops, and let no deadline pass."""

    type: Literal["hold"]


HubToAgent = Union[Assign, NewSettings, Resume, Halt, Cancel, Verdict, Compared, Ask, Seen, CutOff, Hold]
