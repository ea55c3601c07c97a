"""Finds the ranks of a job on this host, and starts an agent in each."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from rankdbg.common.domain import launchers
from rankdbg.common.domain.claims import claim_in
from rankdbg.common.protocol.messages import RELAY_VARIABLE
from rankdbg.common.system import paths
from rankdbg.common.system.titles import set_title
from rankdbg.errors import Failure, RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.entry import gdb
from rankdbg.node.probes import survey

_NO_RANKS = re.compile(r"multiprocessing\.resource_tracker|/compile_worker/|^pt_data_worker$")
_AT_ONCE = 8
_SECONDS_TO_JOIN = 60


class Entered(TypedDict):
    failure: Failure | None


def enter(pids: list[int], variables: dict[str, str]) -> Entered:
    """`variables` tell an agent where the session is."""
    candidates = [pid for pid in survey.pythons_among(pids) if _may_be_a_rank(pid)]
    try:
        if candidates:
            gdb.check()
        with tempfile.TemporaryDirectory(prefix="rankdbg-", dir="/tmp") as folder, ThreadPoolExecutor(
            _AT_ONCE
        ) as pool:
            with open(os.path.join(folder, "orders"), "w") as orders:
                json.dump({"variables": variables, "is_alone": len(candidates) == 1}, orders)
            list(pool.map(lambda pid: _enter(pid, folder), candidates))
    except RankdbgError as error:
        return {"failure": error.as_failure()}
    return {"failure": None}


def _may_be_a_rank(pid: int) -> bool:
    process, (arguments, environment) = tree.read(pid), tree.launch_details(pid)
    if process is None or any(map(_NO_RANKS.search, [process.name, *arguments])):
        return False
    if launchers.find(launchers.program_in(arguments)) is not None:
        return False
    parents_arguments, parents_environment = tree.launch_details(process.parent)
    is_a_fork = (arguments, environment) == (parents_arguments, parents_environment)
    return not (is_a_fork and claim_in(environment) is not None)


def _enter(pid: int, folder: str) -> None:
    """A process that turns out to be no rank gets no agent."""
    for path in (paths.LATE_START_FILE, folder):
        if not os.path.exists(f"/proc/{pid}/root{path}") or os.stat(f"/proc/{pid}").st_uid != os.getuid():
            raise RankdbgError(
                f"Process {pid} is another user's, or runs in a container.",
                "Run `rankdbg attach` as that user, and inside the container.",
            )
    start = (
        f"import importlib.machinery as m; p = {paths.LATE_START_FILE!r}; "
        f"exec(m.SourceFileLoader('late', p).get_code('late'), {{'__file__': p, 'FOLDER': {folder!r}}})"
    )
    text = f"bytes.fromhex('{start.encode().hex()}')"
    gdb.run_in(pid, f"__import__('_thread').start_new_thread(exec, ({text}, {{}}))")
    answer, deadline = os.path.join(folder, str(pid)), time.monotonic() + _SECONDS_TO_JOIN
    while not os.path.exists(answer):
        if tree.has_ended(pid) or time.monotonic() > deadline:
            raise RankdbgError(f"Process {pid} has ended, or the agent in it does not answer.")
        time.sleep(0.02)
    with open(answer) as file:
        if error := json.load(file)["error"]:
            raise RankdbgError(f"The agent cannot start in process {pid}: {error}")


def main(slurm_job: str = "", variables: str = "") -> None:
    """On a node of a Slurm job. With no arguments, it stands in for the command until the session ends."""
    if slurm_job:
        set_title("entry", f"attaches to Slurm job {slurm_job}")
        print(json.dumps(enter(survey.of_slurm_job(slurm_job), json.loads(variables))))
        return
    set_title("guest", "keeps a session open")
    while os.path.exists(os.environ[RELAY_VARIABLE]):
        time.sleep(0.05)
