"""The records that messages are made of. `agent` and `relay` have the messages, and `requests` the table."""

# Annotations are not postponed here: typing would compile each one, at the start of every process.
from typing import Dict, List, Literal, Mapping, Optional, Tuple, TypedDict

# In the job's environment: the relay's socket, the file that starts an agent, and HOST:SHARED_FOLDER.
RELAY_VARIABLE = "RANKDBG_RELAY"
AGENT_VARIABLE = "RANKDBG_AGENT"
JOB_VARIABLE = "RANKDBG_JOB"
RESTORE_VARIABLE = "RANKDBG_RESTORE_PYTHONPATH"  # the user's switch: with 0, an overwritten one stays so
# DeepSpeed and Open MPI carry only variables with their prefix to other nodes.
CARRIED_PREFIXES = ("", "PYTHON_", "OMPI_")
SIGNS_OF_A_JOB = (RELAY_VARIABLE, *(prefix + JOB_VARIABLE for prefix in CARRIED_PREFIXES))
AGENTS_SOCKET = "agents"  # in a relay's folder
SPARE_KEEPER_SUFFIX = ".keeper"  # after the path of the relay's socket: the one that hands out spare keepers
GATEWAYS_SOCKET = "nodes"  # beside the first relay's socket: the one for this host's containers
TICKET_VARIABLE = "RANKDBG_TICKET"  # under `--join`, the ticket's path, for that node's containers
CONTAINER_VARIABLE = "RANKDBG_CONTAINER"  # the same in all processes that one call has started in a container
MOUNTS_VARIABLE = "RANKDBG_MOUNTS"  # as JSON, in a container that has no gateway to tell them
RAY_PACKAGE_VARIABLE = "RANKDBG_RAY_PACKAGE"  # on a Ray cluster: where Ray has unpacked our package
RAY_NODE_VARIABLE = "RANKDBG_RAY_NODE"  # set there too, unless the job has started that cluster itself
RAY_ORIGINALS_VARIABLE = "RANKDBG_RAY_ORIGINALS"  # as JSON: what each of the user's packages was made from

OFFLINE = dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_EVALUATE_OFFLINE"), "1"
)

MAIN_THREAD = 0
AGENT_THREAD = "rankdbg-agent"

StepKind = Literal["over", "into", "out", "until", "catch-up"]
StopReason = Literal["breakpoint", "function breakpoint", "step", "pause", "entry", "exception", "finding"]


def job_in(environment: Mapping[str, str]) -> Tuple[str, str]:
    """The first relay's host, and the job's shared folder. Both are empty outside a job."""
    job = next(filter(None, (environment.get(each + JOB_VARIABLE) for each in CARRIED_PREFIXES)), "")
    host, _, shared = job.partition(":")
    return host, shared


class _PlaceDetails(TypedDict, total=False):
    revision: int  # of its file, if `reload` has brought a later one. Only stacks and stops have it


class Place(_PlaceDetails):
    file: str
    line: int
    function: str


class _FrameDetails(TypedDict, total=False):
    """Only for a stack that somebody looks at."""

    name: str  # as in `layers.1.self_attn (Attention.forward)`
    # What a request calls it. From 0 it counts outwards among the frames that are shown by default, which
    # released scripts rely on. From -1 it counts inwards among all.
    level: int
    # Of a library's frame: a module's method, one that passes a call on, or one of C or C++.
    role: Literal["model", "plumbing", "native"]


class Frame(Place, _FrameDetails):
    library: bool


class _ClaimDetails(TypedDict, total=False):
    world: str  # the same throughout a world: its launcher's name for it or, once declared, where it meets
    address: str  # that place in full, if it is the same from every host


class Claim(_ClaimDetails):
    """The rank that a process believes it has."""

    rank: int
    size: int


class _HelloDetails(TypedDict, total=False):
    was_on_standby: bool  # a framework's daemon has started it, and `name` says what it was given to do
    task: str  # the id of the task of a Slurm array that it runs in
    slurm_job: str  # the plain number of the job or task


class Hello(_HelloDetails):
    host: str
    pid: int
    command: str
    claim: Optional[Claim]
    launcher: bool
    crash_buffer: Optional[int]  # its descriptor in that process
    name: str  # what to call the process if it turns out to be a rank's worker
    launch: str  # the same for ranks that were started together


class BreakpointSpec(TypedDict, total=False):
    id: int
    file: str
    line: int
    end_line: int  # where the statement ends, so that coming back to its first line is no second hit
    scope: int  # first line of the function that holds it; 0 at the top of a module
    function: str
    module: str  # the end of a path in the model
    step: int
    condition: str
    hit_condition: str
    log_message: str
    temporary: bool
    disabled: bool
    revision: int  # a new one counts its hits from 0


class FileState(TypedDict):
    """What a process has made of a file that holds a breakpoint."""

    is_loaded: bool
    has_changed: bool
    namesake: str  # a file of the same name that it has loaded instead
    is_a_copy: bool  # the namesake has much the same text


class Recording(TypedDict):
    folder: str
    ranks: str
    limit: int  # bytes for each rank


LOG_LINES_PER_SECOND = 4096  # from the log points of a whole job


class Tracing(TypedDict):
    steps: str
    is_compared: bool  # with another run's trace, in which no difference has been found yet


class Settings(TypedDict):
    """All that the hub wants of every agent. Each new one replaces the last."""

    has_client: bool  # somebody is there to see a stop
    awaits_client: bool  # new processes wait before their first line
    paused: bool  # the job's deadlines stand still
    epoch: int  # counts the times that the job was let run
    ranks: str  # which ranks may stop
    breakpoints: List[BreakpointSpec]
    loggers: int  # how many processes share `LOG_LINES_PER_SECOND`
    exceptions: List[str]
    catch: List[str]  # names of exception classes to stop at, even if they will be caught
    retry: List[str]  # names of functions
    just_my_code: bool
    stop_on_entry: bool
    keep_timeouts: bool
    checks: List[str]  # those that have found nothing yet
    offline: bool
    recording: Optional[Recording]
    tracing: Optional[Tracing]
    pycharm: str  # the Debug Server that takes the rank in `ranks`
    roots: List[Tuple[str, str]]  # for PyCharm: its folders, and ours


class SlurmJob(TypedDict):
    id: str  # as squeue shows it, such as 15_1
    number: str  # the plain one, which each task of an array has too
    cluster: str  # if it is not the local one
    is_submitted: bool  # by the command. Else the command runs in it, or holds it by srun or salloc
    state: str
    reason: str
    nodes: str
    seconds_left: Optional[int]


class _JobDetails(TypedDict, total=False):
    slurm_jobs: List[SlurmJob]  # more about those in `slurm`
    awaits_editor: bool
    guest_of: str  # such as `--pid 12`, for a job that was started without us
    name: str
    output: str  # the file that takes it, once the session has left its terminal


class JobSummary(_JobDetails):
    id: str
    command: str
    state: str
    ranks: int
    slurm: List[str]


class _WaitDetails(TypedDict, total=False):
    signature: str  # see `collectives.Signature`
    on_device: bool  # the call only enqueued: it is the oldest unfinished one, and the host blocks at `place`
    batch: List["Wait"]  # the further calls that were launched together with this one


class Wait(_WaitDetails):
    """The call that a rank is blocked in.

    It can end once each of `peers` has begun `seq` calls under `key`.
    Where nothing is counted (mpi4py, a store), `key` is empty.
    """

    op: str
    group: str
    peers: str
    key: str
    seq: int
    called_at: Optional[Place]
    place: Optional[Place]  # where the rank stands, which after an asynchronous call is further on


class StepOrder(TypedDict, total=False):
    kind: StepKind
    level: int  # which frame the step is about
    line: int  # for `until`
    key: str  # for `catch-up`: the count to reach, as in Wait
    seq: int


class Value(TypedDict, total=False):
    name: str
    text: str
    type: str
    handle: int  # for asking after its children
    is_summary: bool  # the text leaves something out, so that unequal values may share it
    indexed: int  # how many numbered children it has
    expression: str


class Intent(TypedDict):
    """A call that an expression is about to make. All peers must intend exactly the same."""

    op: str
    peers: str
    key: str
    seq: int
    signature: str  # see `collectives.Signature`


class OpOrigin(TypedDict, total=False):
    """But for the purpose, noted only while somebody is attached."""

    caller: Place  # the library's code that wanted the call
    purpose: str
    mesh_dimension: str


class _OpDetails(OpOrigin, total=False):
    root: int  # as a rank of the world, not of the group
    number: int  # among all of the rank's calls, from 1
    visit: int  # among those from the same place. Ranks that are in step agree on it


class LoggedOp(_OpDetails):
    op: str
    group: str
    track: str  # with `seq`, the same for the calls that belong together
    seq: int
    shapes: List[List[int]]
    dtype: str
    file: str
    line: int
    finished: bool


# A digest starts with this if it leaves something out. It is nothing more if it leaves out all.
UNSURE = "?"


class Fingerprint(TypedDict):
    digest: str
    text: str
    number: Optional[str]
    skipped: List[str]


class OpenedPart(TypedDict):
    digests: Dict[str, str]  # of its parts, by their paths
    in_blocks: bool  # a long container's parts are blocks, and do not match those of a short one


class Leaf(TypedDict, total=False):
    """One part of a compared value. Only an array has more than `text`."""

    text: str
    shape: List[int]
    dtype: str
    is_shard: bool
    chunks: List[str]  # a digest for each


class ChunkDifference(TypedDict):
    elements: int
    largest: str  # as text, since JSON has no infinity
    index: List[int]
    theirs: str
    ours: str


class NamedStack(TypedDict):
    """Of another thread of a rank, or of a worker."""

    name: str
    stack: List[Frame]


class DeviceProgress(TypedDict, total=False):
    started: Dict[str, int]  # for the counts in `progress` of which the device has begun fewer
    device: Literal["idle", "busy"]
