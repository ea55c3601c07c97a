"""Makes a snapshot of what was seen of a job from outside. Its waits are read off the stacks."""

from __future__ import annotations

import json
import re

from rankdbg.analysis import movement
from rankdbg.analysis.snapshot_index import top_of
from rankdbg.common.domain import launchers, mpi_calls, ranksets
from rankdbg.common.formats import redaction
from rankdbg.common.formats.snapshots import Cohort, Snapshot, cohort, users_frames
from rankdbg.common.protocol.messages import Claim, Frame, NamedStack, Wait
from rankdbg.common.protocol.survey import SurveyedProcess

_LIMITS = (
    "From outside there is no log of collectives: groups, shapes and counts are not compared, "
    "and a rank that blocks after an asynchronous call does not show as waiting."
)
_NOT_A_WAIT = ("destroy_process_group", "get_rank", "get_world_size")
_BACKWARD = ("_engine_run_backward", "backward")
# These copy from the GPU, or wait for it.
_SYNC_CALL = re.compile(r"\.(item|tolist|cpu|synchronize)\(")
_SYNC_FILES = ("/torch/_tensor_str.py",)


def snapshot_of(processes: list[SurveyedProcess], command: str, seconds: float) -> Snapshot:
    ranks, worlds, tasks = _label_by_task([each for each in processes if not _is_launcher(each)])
    alike: dict[str, list[int]] = {}
    hosts: dict[str, list[int]] = {}
    for rank, process in ranks.items():
        workers = [
            each
            for each in processes
            if each["host"] == process["host"] and process["pid"] in each["ancestors"]
        ]
        alike.setdefault(json.dumps(_cohort_of(process, workers)), []).append(rank)
        hosts.setdefault(process["host"], []).append(rank)
    unseen = [
        f"Rank {rank} (pid {each['pid']}): {each['error']}." for rank, each in ranks.items() if each["error"]
    ]
    if absent := set().union(*worlds) - ranks.keys():
        unseen.append(f"Not found, so exited or on another host: {ranksets.describe(absent)}.")
    snapshot: Snapshot = {
        "command": command,
        "seconds": seconds,
        "cohorts": [
            cohort(**json.loads(text) | {"ranks": ranksets.spell(members)}) for text, members in alike.items()
        ],
        "hosts": {host: ranksets.spell(members) for host, members in hosts.items()},
        "launchers": [
            {
                "host": each["host"],
                "arguments": redaction.without_secrets(each["arguments"]),
                "stack": _stack(each),
            }
            for each in processes
            if not ranks and _is_launcher(each)
        ],
        "sources": {},
        "occasion": "asked",
        "worlds": list(map(ranksets.spell, worlds)) if len(worlds) > 1 else [],
        "unseen": [*unseen[-10:], _LIMITS],
    }
    return {**snapshot, "tasks": tasks} if tasks else snapshot


def _stack(process: SurveyedProcess) -> list[Frame]:
    return process["looks"][-1][0]["stack"] if process["looks"] else []


def _has(process: SurveyedProcess, part: str) -> bool:
    return any(part in f"{frame['file']}:{frame['function']}" for frame in _stack(process))


def _is_launcher(process: SurveyedProcess) -> bool:
    """Or one of multiprocessing's own helpers."""
    program = launchers.program_in(process["arguments"])
    is_named_so = launchers.find(program) is not None or "multiprocessing.resource_tracker" in program
    return is_named_so or any(
        _has(process, part) for part in ("forkserver.py:main", "spawn.py:join", "launcher/api.py")
    )


def _label_by_task(
    processes: list[SurveyedProcess],
) -> tuple[dict[int, SurveyedProcess], list[range], dict[str, str]]:
    """As `_label`, for each task of a Slurm array by itself, and with each task's labels."""
    names = sorted({each.get("task", "") for each in processes}, key=lambda name: (len(name), name))
    if not any(names):
        return (*_label(processes), {})
    ranks: dict[int, SurveyedProcess] = {}
    worlds: list[range] = []
    tasks: dict[str, str] = {}
    for name in names:
        first = worlds[-1].stop if worlds else 0
        its_ranks, its_worlds = _label([each for each in processes if each.get("task", "") == name])
        ranks.update((first + rank, process) for rank, process in its_ranks.items())
        worlds += [
            range(first + each.start, first + each.stop) for each in its_worlds or [range(len(its_ranks))]
        ]
        if name:
            tasks[name] = ranksets.spell(range(first, worlds[-1].stop))
    return ranks, worlds, tasks


def _label(processes: list[SurveyedProcess]) -> tuple[dict[int, SurveyedProcess], list[range]]:
    """The ranks, which are those that no other has started, and the labels of each world.

    Where the variables do not tell the ranks apart, the oldest is rank 0.
    """
    pids = {(each["host"], each["pid"]) for each in processes}
    tops = [each for each in processes if not any((each["host"], pid) in pids for pid in each["ancestors"])]
    tops.sort(key=lambda each: (each["host"], each["pid"]))
    claims = [(claim, each) for each in tops if (claim := each["claim"])]
    are_distinct = len({claim["rank"] for claim, _ in claims}) == len(claims)
    launches: dict[str, list[tuple[Claim, SurveyedProcess]]] = {}
    for claim, process in claims:
        launches.setdefault("" if are_distinct else claim.get("world", ""), []).append((claim, process))
    ranks: dict[int, SurveyedProcess] = {}
    worlds: list[range] = []
    for members in launches.values():
        first = worlds[-1].stop if worlds else 0
        ranks.update((first + claim["rank"], process) for claim, process in members)
        worlds.append(
            range(first, first + max(max(claim["size"], claim["rank"] + 1) for claim, _ in members))
        )
    return (ranks, worlds) if claims and len(ranks) == len(claims) else (dict(enumerate(tops)), [])


def _cohort_of(process: SurveyedProcess, workers: list[SurveyedProcess]) -> Cohort:
    if not process["looks"]:
        return cohort(state="lost")
    stack, (_, *others) = _stack(process), process["looks"][-1]
    has_moved = any(users_frames(look[0]["stack"]) != users_frames(stack) for look in process["looks"])
    on_device = None if has_moved else _wait_for_the_device(process)
    is_moving = has_moved or movement.has_worked(*process["usage"], spins=on_device is not None)
    wait = None if has_moved else on_device or _wait_in(stack, process["source"], is_moving)
    threads: list[NamedStack] = [
        {"name": each["name"], "stack": each["stack"]} for each in others if users_frames(each["stack"])
    ]
    return cohort(
        state="waiting" if wait else "running",
        is_moving=is_moving,
        holds_gil=not is_moving and all(look[0]["holds_gil"] for look in process["looks"]),
        wait=wait,
        stack=stack,
        threads=threads,
        workers=[{"name": "worker", "stack": _stack(each)} for each in workers],
    )


def _wait_for_the_device(process: SurveyedProcess) -> Wait | None:
    """Such a wait spins a core, so only a whole stack that never changes tells it from work."""
    stack = _stack(process)
    if not (process["has_cuda"] and stack) or any(look[0]["stack"] != stack for look in process["looks"]):
        return None
    top = top_of(stack)
    if collective := _collective_in(stack):
        return {**_uncounted(collective, top, top), "on_device": True}
    if stack[0]["function"] in _BACKWARD:
        name = "backward"
    elif call := _SYNC_CALL.search(process["source"]):
        name = f"{call[1]}()"
    elif stack[0]["file"].endswith(_SYNC_FILES) or _is_torchs_synchronize(stack[0]):
        name = f"{stack[0]['function']}()"
    else:
        return None
    return {**_uncounted(name, None, top), "on_device": True}


def _is_torchs_synchronize(frame: Frame) -> bool:
    return "/torch/" in frame["file"] and frame["function"] == "synchronize"


def _wait_in(stack: list[Frame], source: str, is_busy: bool) -> Wait | None:
    top, name = top_of(stack), _collective_in(stack)
    if name is None and not is_busy and stack and stack[0]["function"] in _BACKWARD:
        name = "backward"  # DDP waits there for its all_reduce
    return mpi_calls.wait_in(source, top) if name is None else _uncounted(name, top, top)


def _collective_in(stack: list[Frame]) -> str | None:
    name = None
    for frame in stack:
        if frame["file"].endswith("distributed_c10d.py") and frame["function"] not in _NOT_A_WAIT:
            name = frame["function"]
        elif not frame["library"]:
            break
    return name


def _uncounted(op: str, called_at: Frame | None, place: Frame | None) -> Wait:
    return {"op": op, "group": "", "peers": "", "key": "", "seq": 0, "called_at": called_at, "place": place}
