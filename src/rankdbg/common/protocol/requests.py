"""The one table of what the hub can ask of a thread or a host, with each request's parameters and result."""

from __future__ import annotations

from typing import Generic, List, Literal, Mapping, TypedDict, TypeVar

from rankdbg.common.protocol.blockers import Blocker
from rankdbg.common.protocol.edits import Edit, Reloaded, RetryPoint
from rankdbg.common.protocol.history import History
from rankdbg.common.protocol.memory import Census, MemoryUse
from rankdbg.common.protocol.messages import (
    ChunkDifference,
    DeviceProgress,
    Fingerprint,
    Frame,
    Leaf,
    LoggedOp,
    NamedStack,
    OpenedPart,
    Place,
    Value,
)
from rankdbg.common.protocol.pace import SampledStack, Timings

P = TypeVar("P", bound=Mapping[str, object])
A = TypeVar("A")
R = TypeVar("R")

# `glance` and `copy` may neither assign nor call a collective. `glance` and `pretty` choose the layout.
Style = Literal["glance", "copy", "plain", "pretty"]


class Request(Generic[P, R]):
    """A question about a thread. The relay serves those that need no help from the process."""

    def __init__(
        self, name: str, served_by: Literal["agent", "relay"] = "agent", runs_user_code: bool = False
    ) -> None:
        self.name = name
        self.served_by = served_by
        self.runs_user_code = runs_user_code

    def __call__(self, params: P) -> Query[R]:
        return Query(self.name, params)


class Query(Generic[R]):
    """A request with its parameters, such as `STACK({"libraries": False})`."""

    def __init__(self, name: str, params: Mapping[str, object]) -> None:
        self.name = name
        self.params = params


class FileRequest(Generic[A, R]):
    """A question about the files of the first relay's host."""

    def __init__(self, name: str) -> None:
        self.name = name


class NoParams(TypedDict):
    pass


class StackParams(TypedDict):
    libraries: bool
    named: bool  # with each frame's details, and with the model's frames in any case


class FrameFacts(TypedDict):
    arguments: list[str]
    locals: list[str]
    globals: list[str]
    lines: list[int]  # the function's first and last


class SourceParams(TypedDict):
    source: str
    level: int


class Definition(TypedDict):
    file: str
    name: str  # empty for a module
    line: int  # 0 if only the source can tell


class FunctionParams(TypedDict):
    name: str


class Bindings(TypedDict):
    places: list[Place]
    similar: list[str]  # if there is no such function, but its class or module is loaded
    has_owner: bool


class Share(TypedDict):
    """What one rank holds of a tensor."""

    index: int  # ranks with the same one hold the same part
    count: int  # of the parts that make the whole
    squares: float  # the sum over its finite elements
    non_finite: int
    is_sampled: bool


class ParameterRow(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    trainable: bool
    value: Share | str  # or why it cannot be read
    gradient: Share | str | None


class Decoded(TypedDict):
    tokenizer: str
    sequences: list[list[tuple[str, bool]]]  # runs of text, each with whether it is masked out of the loss
    more: int
    has_labels: bool


class JumpParams(TypedDict):
    line: int


class ReloadParams(TypedDict):
    edits: list[Edit]


class RetryParams(TypedDict):
    stops: bool  # at the function's first line


class ScopesParams(TypedDict):
    level: int


class Scopes(TypedDict):
    """Handles for `VARIABLES`."""

    locals: int
    globals: int


class FindFileParams(TypedDict):
    name: str


class CollectivesParams(TypedDict):
    count: int


class EvaluateParams(TypedDict):
    source: str
    level: int
    style: Style


class VariablesParams(TypedDict):
    handle: int
    only: str | None  # "indexed" or "named"
    start: int
    limit: int


class AssignParams(TypedDict):
    handle: int
    name: str
    source: str
    level: int


class CompleteParams(TypedDict):
    text: str
    level: int


class LocalsParams(TypedDict):
    like: Frame  # another rank's frame; this rank uses its own call of that function


class FingerprintParams(LocalsParams):
    source: str
    style: Style


class HeldFingerprint(Fingerprint):
    handle: int  # the agent keeps the value until the job moves


class HandleParams(TypedDict):
    handle: int


class DigestsParams(HandleParams):
    paths: list[str]


class LeafParams(HandleParams):
    path: str


class ChunkParams(LeafParams):
    index: int


class DifferenceParams(ChunkParams):
    theirs: str  # what `CHUNK` gave on another rank


class _PositionDetails(TypedDict, total=False):
    on_device: bool  # the rank waits for a device, and may spin while it does
    on_a_lock: bool  # it waits for a lock file, and may read that or log while it does


class Position(_PositionDetails):
    position: int  # stays the same while the main thread stands still in the user's code


class EvidenceParams(TypedDict):
    ops: int  # how many of the latest


class ExternalStack(NamedStack):
    holds_gil: bool


class _Past(TypedDict, total=False):
    history: History


class EvidenceRecord(DeviceProgress, _Past):
    stack: list[Frame]
    threads: list[NamedStack]
    progress: dict[str, int]
    ops: list[LoggedOp]


class Evidence(TypedDict):
    digest: str  # the same for equal records, so that the hub groups ranks without comparing them
    record: EvidenceRecord


# A rank's CPU seconds and bytes of I/O, with its children's and less our own; and its main thread's bytes.
Usage = List[float]


class WhereaboutsParams(TypedDict):
    with_model: bool


class WrappedModel(TypedDict):
    group: int  # the same on the ranks that must have the same model
    parameters: dict[str, str]


class Whereabouts(TypedDict):
    top: Frame | None
    op: str
    model: WrappedModel | None


class ProfileParams(TypedDict):
    steps: list[int]


class PathsParams(TypedDict):
    paths: list[str]


class FileUser(TypedDict):
    """A process that has a file open."""

    path: str
    pid: int
    ancestors: list[int]
    name: str
    writes: bool
    has_lock: bool
    usage: Usage


PING: Request[NoParams, None] = Request("ping")
POSITION: Request[NoParams, Position] = Request("position")
EVIDENCE: Request[EvidenceParams, Evidence] = Request("evidence")
WHEREABOUTS: Request[WhereaboutsParams, Whereabouts] = Request("whereabouts")
BLOCKER: Request[NoParams, Blocker] = Request("blocker")
STACK: Request[StackParams, list[Frame]] = Request("stack")
SCOPES: Request[ScopesParams, Scopes] = Request("scopes")
FRAME_FACTS: Request[ScopesParams, FrameFacts] = Request("frame_facts")
MODULE_PATHS: Request[NoParams, list[str]] = Request("module_paths")
FIND_FUNCTION: Request[FunctionParams, Bindings] = Request("find_function")
FIND_FILE: Request[FindFileParams, list[str]] = Request("find_file")
COLLECTIVES: Request[CollectivesParams, list[LoggedOp]] = Request("collectives")
INTERRUPT: Request[NoParams, None] = Request("interrupt")
RETRY_POINT: Request[NoParams, RetryPoint | None] = Request("retry_point")
RETRY: Request[RetryParams, None] = Request("retry")
# An integration answers these. Where there is none, the result is None.
TIMINGS: Request[NoParams, Timings | None] = Request("timings")
PROFILE: Request[ProfileParams, list[SampledStack] | None] = Request("profile")
MEMORY_USE: Request[NoParams, MemoryUse | None] = Request("memory_use")

EVALUATE: Request[EvaluateParams, Value | None] = Request("evaluate", runs_user_code=True)
DEFINITION: Request[SourceParams, Definition] = Request("definition", runs_user_code=True)
# With no source, these two look for the model, or the batch, in the thread's frames.
PARAMETERS: Request[SourceParams, list[ParameterRow]] = Request("parameters", runs_user_code=True)
DECODE: Request[SourceParams, Decoded] = Request("decode", runs_user_code=True)
CENSUS: Request[NoParams, Census] = Request("census", runs_user_code=True)
JUMP: Request[JumpParams, None] = Request("jump", runs_user_code=True)
PREPARE_RELOAD: Request[ReloadParams, list[Reloaded]] = Request("prepare_reload", runs_user_code=True)
COMMIT_RELOAD: Request[NoParams, None] = Request("commit_reload", runs_user_code=True)
VARIABLES: Request[VariablesParams, list[Value]] = Request("variables", runs_user_code=True)
ASSIGN: Request[AssignParams, Value] = Request("assign", runs_user_code=True)
# The result is the text that was completed, and the names that it may become.
COMPLETE: Request[CompleteParams, tuple[str, list[str]]] = Request("complete", runs_user_code=True)
FINGERPRINT_LOCALS: Request[LocalsParams, dict[str, Fingerprint]] = Request(
    "fingerprint_locals", runs_user_code=True
)
FINGERPRINT: Request[FingerprintParams, HeldFingerprint] = Request("fingerprint", runs_user_code=True)
DIGESTS: Request[DigestsParams, dict[str, OpenedPart]] = Request("digests", runs_user_code=True)
LEAF: Request[LeafParams, Leaf] = Request("leaf", runs_user_code=True)
CHUNK: Request[ChunkParams, str] = Request("chunk", runs_user_code=True)
DIFFERENCE: Request[DifferenceParams, ChunkDifference] = Request("difference", runs_user_code=True)

USAGE: Request[NoParams, Usage] = Request("usage", served_by="relay")
ARGUMENTS: Request[NoParams, list[str]] = Request("arguments", served_by="relay")
CRASH_BUFFER: Request[NoParams, list[LoggedOp] | None] = Request("crash_buffer", served_by="relay")
FILE_USERS: Request[PathsParams, list[FileUser]] = Request("file_users", served_by="relay")
# The main thread comes first.
EXTERNAL_STACKS: Request[NoParams, list[ExternalStack]] = Request("external_stacks", served_by="relay")
NATIVE_STACKS: Request[NoParams, list[ExternalStack]] = Request("native_stacks", served_by="relay")

BY_NAME = {each.name: each for each in list(globals().values()) if isinstance(each, Request)}

# Each is a function of `node.relay.files`.
ENTER_FOLDER: FileRequest[list[str], str | None] = FileRequest("enter")
REAL_PATHS: FileRequest[list[str], list[str | None]] = FileRequest("real")
READ_FILE: FileRequest[str, str | None] = FileRequest("read")
SEARCH_FILE: FileRequest[str, str | None] = FileRequest("search")
