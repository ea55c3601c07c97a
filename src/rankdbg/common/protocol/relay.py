"""The messages between the hub, the first relay, and the relays on other nodes."""

from __future__ import annotations

from typing import Literal, TypedDict, Union

from rankdbg.common.protocol.agent import AgentToHub, Fault, HubToAgent, Outcome, Stopped, UserNote
from rankdbg.common.protocol.messages import JobSummary, SlurmJob

# From any relay to the hub


class FromAgent(TypedDict):
    type: Literal["from"]
    process: int  # the relay numbers its agents
    message: AgentToHub


class Present(TypedDict):
    """After a link is made: each live process, with the messages that say what its role is."""

    type: Literal["present"]
    histories: list[tuple[int, list[AgentToHub]]]
    stops: list[tuple[int, Stopped]]  # the threads that a lost link has left stopped


class MissedPython(TypedDict):
    """One that runs without an agent."""

    type: Literal["missed"]
    text: str  # the cause and the fix


class Signalled(TypedDict):
    """A node's relay has got a signal, and so have the ranks in its Slurm step."""

    type: Literal["signalled"]
    name: str


# From the first relay to the hub


class Ready(TypedDict):
    type: Literal["ready"]
    python: str


class NodeJoined(TypedDict):
    type: Literal["joined"]
    host: str


class NodeLost(TypedDict):
    type: Literal["lost"]


class Output(TypedDict):
    type: Literal["output"]
    stream: int
    data: str  # bytes, as Latin-1


class FilesReply(Outcome):
    type: Literal["files"]
    id: int


class InContainer(TypedDict):
    """The relay has files that the first one cannot see, and takes questions about them."""

    type: Literal["container"]


class UnmountedFile(TypedDict):
    """A file of a container's image that the hub is about to need."""

    type: Literal["unmounted"]
    path: str  # as the hub knows it: that of the host's original, if it is a copy
    file: str  # as the container does
    has_a_breakpoint: bool
    data: str  # bytes, as Latin-1


# What a node says, and the first relay passes on as it is.
_PassedOn = Union[
    FromAgent,
    Present,
    Fault,
    Signalled,
    MissedPython,
    UserNote,
    FilesReply,
    InContainer,
    UnmountedFile,
]
NodeToHub = Union[
    _PassedOn,
    NodeJoined,
    NodeLost,
]


class FromNode(TypedDict):
    type: Literal["via"]
    node: str
    message: NodeToHub


class WantCertificate(TypedDict):
    type: Literal["certificate"]


class Reconnect(TypedDict):
    """How a remote hub gets back to this relay, and where the job's output goes until then."""

    type: Literal["reconnect"]
    command: list[str]
    log: str


class SlurmState(TypedDict):
    type: Literal["slurm"]
    job: SlurmJob


class Lingering(TypedDict):
    """The command has ended, and ranks that it left in the background have not."""

    type: Literal["lingering"]


class OnlyBatchJobsLeft(TypedDict):
    """The command has ended, and Slurm jobs that it submitted have not."""

    type: Literal["only-batch-jobs"]


class _FinishedDetails(TypedDict, total=False):
    error: str  # why the command did not start
    left: list[tuple[int, str]]  # the pid and name of each process that still runs


class Finished(_FinishedDetails):
    type: Literal["finished"]
    status: int


class Gone(TypedDict):
    """What a hub that reconnects hears if the relay has died."""

    type: Literal["gone"]


RelayToHub = Union[
    Ready,
    FromAgent,
    Present,
    FromNode,
    Output,
    FilesReply,
    WantCertificate,
    Reconnect,
    SlurmState,
    MissedPython,
    Lingering,
    OnlyBatchJobsLeft,
    Finished,
    Gone,
    UserNote,
    Fault,
]

# From the hub to any relay


class ToAgents(TypedDict):
    type: Literal["to"]
    processes: list[int]
    message: HubToAgent


class Terminate(TypedDict):
    type: Literal["terminate"]
    kill: list[int]  # the pids that get SIGKILL at once
    seconds: float  # between SIGTERM and SIGKILL, for the others


class Signal(TypedDict):
    """One that has reached `run`."""

    type: Literal["signal"]
    name: str
    to_group: bool  # as from a terminal, and not to the command alone


class Resize(TypedDict):
    type: Literal["resize"]
    size: tuple[int, int]  # columns and rows


class AskAboutFiles(TypedDict):
    """One of the file requests in the table. It gets a `FilesReply` with the same `id`."""

    type: Literal["files"]
    id: int
    ask: str
    about: object


HubToAnyRelay = Union[ToAgents, Terminate, Signal, Resize, AskAboutFiles]

# From the hub to the first relay


class Start(TypedDict):
    type: Literal["start"]
    id: str
    command: list[str]
    env: dict[str, str | None]  # None removes a variable
    folder: str  # the hub's own, which a relay on its host shares
    terminal: tuple[int, int] | None  # the size, if the job is to have one of its own
    ticket: str | None
    py_spy: str
    ends_with_hub: bool  # once the hub's process has gone, which only a relay on its host can see


class ToNode(TypedDict):
    type: Literal["via"]
    node: str
    message: HubToAnyRelay


class Certificate(TypedDict):
    type: Literal["certificate"]
    key: str
    certificate: str


class Input(TypedDict):
    type: Literal["input"]
    data: str  # bytes, as Latin-1


class Heard(TypedDict):
    """Answers `Finished`."""

    type: Literal["heard"]


class LetGo(TypedDict):
    """Ends the session, and leaves the job running."""

    type: Literal["let-go"]


class Suspend(TypedDict):
    """Ctrl-Z, or `fg` after it."""

    type: Literal["suspend"]
    value: bool


class LinkGrace(TypedDict):
    """For how long stops and breakpoints outlast the link from now on."""

    type: Literal["link-grace"]
    seconds: float


class Detached(TypedDict):
    """The hub has left its terminal, as another process."""

    type: Literal["detached"]
    pid: int
    output: str


class SessionFacts(TypedDict):
    """What a remote hub leaves with its relay, for `ps` and for another hub if this one dies."""

    type: Literal["session"]
    host: str
    job: JobSummary
    spec: dict[str, object]


HubToRelay = Union[
    HubToAnyRelay,
    Start,
    ToNode,
    Certificate,
    Input,
    Heard,
    LetGo,
    Suspend,
    LinkGrace,
    Detached,
    SessionFacts,
]

# Between another node's relay and the first


class Greeting(TypedDict):
    """A node's first message. Every version must understand it and its answer, so they have no `type`."""

    node: str
    host: str
    secret: str
    version: str


class Admission(TypedDict, total=False):
    welcome: bool
    refusal: str
    mounts: list[tuple[str, str]]  # from a gateway: its host's folders, with their names in the container


class _OccupiedDetails(TypedDict, total=False):
    by_ray: bool  # Ray ends them soon after their job, or else they are meant to outlast it


class Occupied(_OccupiedDetails):
    """Whether the node has processes that the job's end must wait for."""

    type: Literal["occupied"]
    value: bool


class CommandEnded(TypedDict):
    """From a gateway: `docker exec` or its like has returned."""

    type: Literal["command-ended"]


class Ended(TypedDict):
    """To a gateway, after `CommandEnded` or `Terminate`: all processes are gone that the relay can end."""

    type: Literal["ended"]


HubPresence = Literal["held", "away", "back", "bye"]  # "held" is away, within the link's grace


class HubState(TypedDict):
    type: HubPresence


class HubStopped(TypedDict):
    """The hub's process does not run, so nobody may wait for its answer."""

    type: Literal["hub-stopped"]
    value: bool


NodeToRelay = Union[
    _PassedOn,
    Occupied,
    Ended,
]
RelayToNode = Union[HubToAnyRelay, HubState, HubStopped, CommandEnded]

# The first message on a relay's own socket, from a caller that is no agent


class Uplink(TypedDict):
    """What follows is a link towards the hub."""

    type: Literal["uplink"]


class Describe(TypedDict):
    type: Literal["describe"]


class RelayDescription(TypedDict):
    """Answers `Describe`. Every version must understand both."""

    version: str
    session: SessionFacts
    reconnect: Reconnect
    has_hub: bool
    is_holding: bool


class SlurmCall(TypedDict):
    """The job has called `sbatch` or `srun`."""

    type: Literal["slurm"]
    job: str  # the id, if one was submitted
    cluster: str  # if that went to another than the local one


class WantRayPackage(TypedDict):
    """The job is about to go to a Ray cluster that is already up. It gets a `RayPackage`."""

    type: Literal["ray-package"]
    job: str  # the caller's JOB_VARIABLE


class RayPackage(TypedDict, total=False):
    data: str  # a zip file, as Base64
    refusal: str


class RaySubmission(TypedDict):
    """The job has submitted one to Ray's dashboard."""

    type: Literal["ray-job"]
    id: str
    url: str
    headers: dict[str, str]
    certificates: str | None  # the file or folder of those to trust. None trusts any server


RayCall = Union[WantRayPackage, RaySubmission]
