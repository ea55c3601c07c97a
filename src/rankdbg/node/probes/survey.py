"""Looks at the Python processes of a job that has no agents. It stops none of them, and sends no signal."""

from __future__ import annotations

import json
import linecache
import os
import time
from concurrent.futures import ThreadPoolExecutor

from rankdbg.common.domain.claims import claim_in, task_in
from rankdbg.common.protocol.survey import SurveyedProcess
from rankdbg.common.system.titles import set_title
from rankdbg.node.command import tree
from rankdbg.node.probes import external_stack, process_stats

SECONDS = 1.5
_LOOKS = 3


def around(pid: int) -> list[int]:
    """The processes of the job that this one belongs to, or has started."""
    top = pid
    for ancestor in tree.ancestors(pid):
        arguments, environment = tree.launch_details(top)
        if claim_in(environment) is None and "multiprocessing" not in " ".join(arguments):
            break
        top = ancestor
    return [process.pid for process in tree.descendants([top])]


def of_slurm_job(job: str) -> list[int]:
    """`job` is a plain number, or several with commas."""
    numbers = job.split(",")
    return [pid for pid in tree.all_pids() if tree.launch_details(pid)[1].get("SLURM_JOB_ID") in numbers]


def pythons_among(pids: list[int]) -> list[int]:
    return [pid for pid in pids if pid != os.getpid() and tree.is_python(pid) and not _is_ours(pid)]


def look(pids: list[int], py_spy: str | None) -> list[SurveyedProcess]:
    pythons = pythons_among(pids)
    before, looks = {pid: process_stats.usage_of([pid])[pid] for pid in pythons}, []
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        for number in range(_LOOKS):
            time.sleep(SECONDS / (_LOOKS - 1) if number else 0)
            looks.append(list(pool.map(lambda pid: external_stack.threads_of(py_spy, pid), pythons)))
    found: list[SurveyedProcess] = []
    for pid, seen in zip(pythons, zip(*looks)):
        read = [threads for threads in seen if not isinstance(threads, str)]
        arguments, environment = tree.launch_details(pid)
        frames = [frame for thread in (read[-1] if read else ()) for frame in thread["stack"]]
        found.append(
            {
                "host": os.uname().nodename,
                "pid": pid,
                "ancestors": list(tree.ancestors(pid)),
                "arguments": arguments,
                "claim": claim_in(environment),
                "task": task_in(environment),
                "looks": read,
                "error": "" if read else str(seen[-1]),
                "usage": (before[pid], process_stats.usage_of([pid])[pid], time.monotonic() - began),
                "source": linecache.getline(frames[0]["file"], frames[0]["line"]) if frames else "",
                "has_cuda": _has_cuda(pid),
            }
        )
    return found


def _has_cuda(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return any(b"/libcuda.so" in line for line in maps)
    except OSError:
        return False


def _is_ours(pid: int) -> bool:
    """A helper, such as a node's relay, which has inherited a rank's variables."""
    process = tree.read(pid)
    return process is not None and process.name.startswith("rankdbg-")


def main(job: str, py_spy: str) -> None:
    set_title("survey", f"reads the stacks of Slurm job {job}")
    print(json.dumps(look(of_slurm_job(job), external_stack.find_py_spy(py_spy))))
