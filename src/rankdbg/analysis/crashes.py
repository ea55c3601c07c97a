"""Names the first cause of a crash, and folds the errors that followed from it under that."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from rankdbg.analysis import hangs, mismatch, models
from rankdbg.analysis.findings import Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex, ranks_of, telling_frames, top_of
from rankdbg.analysis.waits import WaitGroup, logged_position
from rankdbg.analysis.wording import crashes as words
from rankdbg.analysis.wording import memory
from rankdbg.common.domain import failures, ranksets
from rankdbg.common.formats.snapshots import Cause, Cohort, Ending, Finding, Snapshot, users_frames
from rankdbg.common.protocol.crashes import EarlierError, Peers, Scene
from rankdbg.common.protocol.messages import Frame, Place, Wait

_FROM_OUTSIDE = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")
_CAUSES: dict[str, Cause] = {"exit": "exit-status", "signal": "signal", "timeout": "timeout"}
_MAX_FINDINGS = 5


class _Failure(NamedTuple):
    cohort: Cohort
    ending: Ending
    cause: Cause


def first_failure(index: SnapshotIndex) -> Results:
    ended = [
        _Failure(each, ending, _cause_of(ending)) for each in index.cohorts if (ending := each["ending"])
    ]
    ended.sort(key=lambda each: each.ending["order"])
    failed = [each for each in ended if _is_a_failure(each.ending)]
    if failed and _if_cancelling_fits(failed[0].ending) in index.snapshot.get("cancelled", ()):
        return
    if not _may_have_done_harm(index, failed):
        failed = [each for each in failed if not each.ending.get("may_be_owners")]
    if not failed:
        return
    victims = [each for each in failed if each.cause == "lost-peer"]
    own = [each for each in failed if each.cause != "lost-peer" and each.ending["text"] not in _FROM_OUTSIDE]
    # After the first failure the launcher ends the other ranks, and some ranks exit when they are told to.
    causes = own[:1] + [each for each in own[1:] if _is_its_own_fault(each.ending)]
    # A backend aborts from a thread of its own, by when the rank may have made further calls.
    last_calls = (each.cohort["ops"][0 if each.ending["text"] == "SIGABRT" else -1 :] for each in failed)
    stopped_in = {logged_position(op) for ops in last_calls for op in ops}
    misfit = next((row for row in mismatch.unfinished(index) if row.position in stopped_in), None)
    if causes and len(_scene_of(causes)["models"]) > 1:
        yield _different_models(causes)
    elif misfit is not None and (not causes or _could_be_torchs(causes[0])):
        yield mismatch.explain(index, misfit, "crash", _aftermath(failed))
    elif causes and (len(index.of_rank) > 1 or causes[0].cause != "exit-status"):
        guilty = _ranks(causes)
        yield from _by_cause(causes, [each for each in failed if guilty.isdisjoint(ranks_of(each.cohort))])
    elif victims:
        yield _with_only_victims(index, victims, failed)


def job_to_ask_about(snapshot: Snapshot) -> str:
    """The Slurm job of the first failure, if cancelling that job would look the same."""
    endings = (each["ending"] for each in snapshot["cohorts"] if each["ending"])
    return _if_cancelling_fits(min(filter(_is_a_failure, endings), key=itemgetter("order"), default=None))


def _if_cancelling_fits(ending: Ending | None) -> str:
    if ending and (ending.get("may_be_owners") or _cause_of(ending) in ("lost-peer", "exit-status")):
        return ending.get("slurm_job", "")
    return ""


def _is_a_failure(ending: Ending) -> bool:
    return ending["how"] != "exit" or bool(ending["status"])


def _may_have_done_harm(index: SnapshotIndex, failed: list[_Failure]) -> bool:
    """Otherwise, a process that was killed was no longer needed, for all that we know."""
    is_missed = any(
        each.cause in ("lost-peer", "timeout") and not each.ending.get("may_be_owners") for each in failed
    )
    is_awaited = any(each["wait"] for each in index.cohorts)
    return index.snapshot.get("has_job_failed", True) or is_missed or is_awaited


def _cause_of(ending: Ending) -> Cause:
    if ending["is_out_of_memory"]:
        return "oom"
    if ending["how"] != "exception":
        return _CAUSES.get(ending["how"], "unknown")
    if failures.means_a_peer_has_gone(ending["text"]):
        return "lost-peer"
    if failures.is_a_device_error(ending["text"]):
        return "device-error"
    return "oom" if failures.is_out_of_memory(ending["text"]) else "exception"


def _is_its_own_fault(ending: Ending) -> bool:
    return ending["how"] == "exception" or ending["text"] == "SIGSEGV" or ending["is_out_of_memory"]


def _could_be_torchs(failure: _Failure) -> bool:
    stack = failure.cohort["stack"]
    return failure.ending["text"] == "SIGABRT" or (bool(stack) and "/torch/" in stack[0]["file"])


def _by_cause(causes: list[_Failure], followers: list[_Failure]) -> Iterator[Finding]:
    alike: dict[object, list[_Failure]] = {}
    for each in causes:
        ending, top = each.ending, top_of(each.cohort["stack"])
        workers_signal = ending["worker"]["signal"] if "worker" in ending else None
        key = ending["how"], ending["text"].partition(":")[0], str(top), workers_signal
        alike.setdefault(key, []).append(each)
    for number, same in enumerate(list(alike.values())[:_MAX_FINDINGS]):
        yield _explain(same, _ranks(causes), "" if number else _aftermath(followers))


def _explain(same: list[_Failure], guilty: frozenset[int], aftermath: str) -> Finding:
    ranks, (cohort, ending, cause) = _ranks(same), same[0]
    frames = _frames_of(cohort)
    is_exact = ending["how"] != "unknown" and ending["text"] not in ("SIGKILL", *_FROM_OUTSIDE)
    # If the job has taken faulthandler over, a signal leaves no stack, but only the last known place.
    is_exact &= ending["how"] != "signal" or len(cohort["stack"]) > 1
    workers = cohort["workers"] if ending["how"] == "exception" else []
    scene, chain = _scene_of(same), _telling_chain(ending)
    peers = _peers_in(scene, guilty, only_in_users_code=bool(users_frames(cohort["stack"])))
    writing = {each.get("rank") for each in scene["writers"]}
    sentences = [
        *words.failure(ranks, cause, ending, next(iter(frames), None), is_exact),
        *words.parameters([(ranks_of(each.cohort), each.ending.get("parameters", {})) for each in same]),
        *memory.failed_allocation(ending["text"], ending.get("memory"), scene.get("memory", [])),
        memory.last_samples(ending.get("last_memory", [])),
        *words.chain(chain),
        words.dead_worker(workers[0], ending.get("worker")) if workers else "",
        *words.writers(scene["writers"]),
        words.peers(peers),
        aftermath,
    ]
    lines = [
        *(top_of(each["stack"]) for each in workers),
        *frames[:1],
        *(each["top"] for each in reversed(chain)),
        *(each["top"] for others, each in peers if others & writing),
        *frames[1:],
    ]
    return finding("crash", cause, ranks, sentences, lines)


def _frames_of(cohort: Cohort) -> list[Frame]:
    return telling_frames(cohort["stack"])[:3] or cohort["stack"][:1]


def _peers_in(
    scene: Scene, guilty: frozenset[int], only_in_users_code: bool
) -> list[tuple[frozenset[int], Peers]]:
    """Without those that have failed by themselves, and those that were starting or ending."""
    groups = ((ranksets.parse(each["ranks"]) - guilty, each) for each in scene["peers"])
    return [
        (ranks, each)
        for ranks, each in groups
        if ranks and not (only_in_users_code and each["top"]["library"])
    ]


def _scene_of(failed: list[_Failure]) -> Scene:
    nothing: Scene = {"peers": [], "writers": [], "models": []}
    return next((each.ending["scene"] for each in failed if "scene" in each.ending), nothing)


def _telling_chain(ending: Ending) -> list[EarlierError]:
    """Without what the error's own text repeats, and a library's bare signals to itself, such as `Empty`."""
    return [
        each
        for each in ending.get("chain", ())
        if (each["top"] or ": " in each["text"]) and not failures.is_quoted_in(ending["text"], each["text"])
    ]


def _different_models(causes: list[_Failure]) -> Finding:
    """DDP fails on the ranks that differ from rank 0, or on all. Those need not be the odd ones."""
    comparison, (cohort, ending, _) = models.compare(_scene_of(causes)["models"]), causes[0]
    frames = _frames_of(cohort)
    sentences = words.different_models(comparison, ending, next(iter(frames), None))
    return finding("crash", "different-models", comparison.culprits, sentences, frames)


def _ranks(failed: list[_Failure]) -> frozenset[int]:
    return ranks_of(*(each.cohort for each in failed))


def _aftermath(followers: list[_Failure]) -> str:
    return words.aftermath([(ranks_of(each.cohort), each.cause, each.ending) for each in followers])


def _with_only_victims(index: SnapshotIndex, victims: list[_Failure], failed: list[_Failure]) -> Finding:
    """gloo raises where NCCL would hang: when a peer has gone in good order."""
    cohort, ending, _ = victims[0]
    if signalled := [each for each in failed if each.ending["order"] < ending["order"]]:
        return next(_by_cause(signalled, victims))
    gone = {rank for rank, each in index.of_rank.items() if each["ending"]} - _ranks(failed)
    if not gone or not cohort["ops"]:
        return finding("crash", "lost-peer", [], words.lost_peer(_ranks(victims), ending), [])
    op = cohort["ops"][-1]
    place: Place = {"file": op["file"], "line": op["line"], "function": ""}
    wait: Wait = {
        "op": op["op"],
        "group": "",
        "peers": "",
        "key": op["track"],
        "seq": op["seq"],
        "called_at": place,
        "place": place,
    }
    return hangs.after_an_exit(index, gone, [WaitGroup(wait, set(_ranks(failed)))], "crash")
