"""What a client can ask of a job's hub."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypedDict, TypeVar, get_args, get_type_hints

from rankdbg.common.domain.members import RankThread
from rankdbg.common.formats.snapshots import Finding, Report, State
from rankdbg.common.protocol.edits import Reloaded
from rankdbg.common.protocol.messages import BreakpointSpec, JobSummary, Place, StepOrder
from rankdbg.common.protocol.pace import Pace
from rankdbg.common.protocol.requests import NoParams, Style
from rankdbg.errors import ErrorCode, Failure, RankdbgError

P = TypeVar("P")
R = TypeVar("R")

# A hub may outlive an upgrade. Raise this with any change that the last release would misread.
PROTOCOL = 2


class HubCall(Generic[P, R]):
    """A stable call keeps its shape for good, so that any rankdbg can list, explain and end any job."""

    def __init__(self, name: str, is_stable: bool = False) -> None:
        self.name = name
        self.is_stable = is_stable

    def __call__(self, params: P) -> BoundCall[R]:
        return BoundCall(self.name, self.is_stable, params, self.types[1])

    @property
    def types(self) -> tuple[type[P], type[R]]:
        """As the table below states them, for checking what arrives."""
        return _signatures()[self]  # type: ignore[return-value]


@dataclass
class BoundCall(Generic[R]):
    name: str
    is_stable: bool
    params: object
    result_type: type[R]


def other_release(of_the_hub: str) -> RankdbgError:
    return RankdbgError(
        f"The job was started by another rankdbg ({of_the_hub}), and this one cannot debug it.",
        "Use that one. `ps`, `why` and `stop` work from any.",
        code="refused",
    )


class CallMessage(TypedDict):
    id: int
    method: str
    params: object


class ReplyMessage(TypedDict, total=False):
    id: int
    result: object
    error: Failure | str  # text, to or from a rankdbg that exchanges no versions


class Versions(TypedDict):
    protocol: int
    release: str


class Configuration(TypedDict, total=False):
    """The options that a client may change."""

    awaits_client: bool
    just_my_code: bool
    stop_on_entry: bool
    exceptions: list[str]
    catch: list[str]


class ThreadView(TypedDict):
    id: str
    rank: int
    within: str
    host: str
    pid: int
    state: State
    place: Place | None
    reason: str  # why it stopped
    detail: str  # "waiting in all_reduce for rank 2", or the exception
    breakpoints: list[int]
    fatal: bool
    task: str  # of a Slurm array
    world: str  # its name, in a job that has several


class Status(TypedDict):
    phase: str
    threads: list[ThreadView]
    focus: str | None
    group: list[str]
    narrowed: str | None


class ListedBreakpoint(TypedDict):
    spec: BreakpointSpec
    hits: int


class AskParams(TypedDict):
    threads: list[str]
    request: str  # a name in the table of requests
    params: dict[str, object]


class ThreadAnswer(TypedDict, total=False):
    thread: str
    rank: int
    within: str
    result: object
    error: str
    code: ErrorCode
    output: str


class FrameParams(TypedDict):
    thread: str
    level: int


class CompareParams(FrameParams):
    source: str
    style: Style
    ranks: str


class _ArrayDifference(TypedDict, total=False):
    shape: list[int]
    dtype: str
    elements: int
    largest: float | None
    index: list[int]


class PartDifference(_ArrayDifference):
    path: str
    text: str


class EqualValues(TypedDict):
    """Threads that hold exactly the same value, or that failed alike."""

    members: list[RankThread]
    text: str  # the value, or the error
    code: ErrorCode | None
    number: str | None
    differences: list[PartDifference]  # from the reference, for the first few of `paths`
    paths: list[str]


class ComparedValues(TypedDict):
    groups: list[EqualValues]
    reference: list[RankThread]  # the largest group: the others are the odd ones out
    skipped: list[str]  # parts of the value that cannot be compared
    running: list[RankThread]  # left out for that reason


class ComparedLocals(TypedDict):
    members: list[RankThread]
    differing: dict[str, list[tuple[list[RankThread], str]]]  # by name: who holds what
    skipped: dict[str, str]  # by name: what of it was not compared


class SlowParams(TypedDict):
    steps: int
    watches: bool  # or only say what `--check slow` has timed already


class Slowness(TypedDict):
    """Of one world."""

    pace: Pace
    findings: list[Finding]
    remark: str  # if there is no finding


class SourceParams(TypedDict):
    file: str
    revision: int | None  # None for the latest that the job runs


class ReloadedGroup(TypedDict):
    ranks: list[int]
    files: list[Reloaded]


class Retried(TypedDict):
    ranks: list[int]
    function: str
    message: str


HELLO: HubCall[Versions, Versions] = HubCall("hello", is_stable=True)
DESCRIBE: HubCall[NoParams, JobSummary] = HubCall("describe", is_stable=True)
WHY: HubCall[NoParams, Report] = HubCall("why", is_stable=True)
TERMINATE: HubCall[NoParams, None] = HubCall("terminate", is_stable=True)

ATTACH: HubCall[float | None, None] = HubCall("attach")  # with the seconds of --gather
DETACH: HubCall[NoParams, None] = HubCall("detach")
CONFIGURE: HubCall[Configuration, None] = HubCall("configure")
CAUGHT: HubCall[NoParams, list[str]] = HubCall("caught")
TOUCH: HubCall[NoParams, None] = HubCall("touch")
SYNC: HubCall[NoParams, None] = HubCall("sync")

STATUS: HubCall[NoParams, Status] = HubCall("status")
FOCUSED: HubCall[NoParams, list[ThreadView]] = HubCall("focused")  # one, or none
RESUME: HubCall[NoParams, None] = HubCall("resume")
PAUSE: HubCall[NoParams, None] = HubCall("pause")
STEP: HubCall[StepOrder, None] = HubCall("step")
FOCUS: HubCall[str, None] = HubCall("focus")
NARROW: HubCall[str, None] = HubCall("narrow")

SOURCE: HubCall[str, str] = HubCall("source")
RUNNING_SOURCE: HubCall[SourceParams, str] = HubCall("running_source")
JOBS_PATH: HubCall[str, str] = HubCall("jobs_path")
USERS_PATH: HubCall[str, str | None] = HubCall("users_path")
BREAKPOINTS: HubCall[NoParams, list[ListedBreakpoint]] = HubCall("breakpoints")
ADD_BREAKPOINT: HubCall[BreakpointSpec, BreakpointSpec] = HubCall("add_breakpoint")
CHANGE_BREAKPOINT: HubCall[BreakpointSpec, BreakpointSpec] = HubCall("change_breakpoint")
REMOVE_BREAKPOINTS: HubCall[list[int], None] = HubCall("remove_breakpoints")

RELOAD: HubCall[NoParams, list[ReloadedGroup]] = HubCall("reload")
RETRY: HubCall[bool, Retried] = HubCall("retry")  # with whether to stop at the function's first line

ASK: HubCall[AskParams, list[ThreadAnswer]] = HubCall("ask")
INTERRUPT: HubCall[NoParams, None] = HubCall("interrupt")
SLOW: HubCall[SlowParams, list[Slowness]] = HubCall("slow")
COMPARE: HubCall[CompareParams, ComparedValues] = HubCall("compare")
COMPARE_LOCALS: HubCall[FrameParams, ComparedLocals] = HubCall("compare_locals")


@lru_cache(maxsize=None)
def _signatures() -> dict[object, tuple[object, ...]]:
    return {globals()[name]: get_args(hint) for name, hint in get_type_hints(sys.modules[__name__]).items()}
