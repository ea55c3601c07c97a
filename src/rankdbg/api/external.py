"""Diagnoses a job that was started without us, from what can be seen outside its processes."""

from __future__ import annotations

import asyncio
import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankdbg.analysis import external_stacks
from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.domain import slurm_ids
from rankdbg.common.formats import redaction
from rankdbg.common.formats.snapshots import Report
from rankdbg.common.protocol.survey import SurveyedProcess
from rankdbg.common.system.paths import Helper
from rankdbg.common.system.processes import helper
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub.server import sources
from rankdbg.node.command import tree
from rankdbg.node.probes import survey
from rankdbg.node.probes.external_stack import find_py_spy
from rankdbg.node.slurm import slurm
from rankdbg.report.excerpts import add_sources

_NODES_AT_ONCE = 32


async def of_process(pid: int) -> Report:
    return await _diagnose(*await asyncio.to_thread(_around, pid))


async def of_slurm_job(job: str) -> Report:
    return await _diagnose(*await asyncio.to_thread(_on_slurms_nodes, job))


async def is_a_slurm_job(job: str, running: bool) -> bool:
    """Whether Slurm knows it or, with `running`, runs it. False where there is no Slurm."""
    if slurm_ids.parse(job) is None:
        return False
    named = _named(job, await slurm.records_of(slurm.JobId(slurm_ids.whole_of(job))) or [])
    return any(each["JobState"] == "RUNNING" or not running for each in named)


def _named(job: str, records: list[slurm.Record]) -> list[slurm.Record]:
    wanted = slurm_ids.as_shown(job, {each["JobId"]: slurm.id_of(each) for each in records})
    return [each for each in records if slurm_ids.overlap(wanted, slurm.id_of(each))]


def arguments_of(pid: int) -> list[str]:
    arguments, environment = tree.launch_details(pid)
    if not environment:
        raise UsageError(
            f"There is no process {pid} of yours on this host.", "`ps -u $USER` lists them.", code="not-found"
        )
    return redaction.without_secrets(arguments)


def _around(pid: int) -> tuple[list[SurveyedProcess], str, list[str]]:
    command = shlex.join(arguments_of(pid))
    return survey.look(survey.around(pid), find_py_spy()), command, []


def _running_parts_of(job: str) -> list[slurm.Record]:
    """The tasks of an array that `job` names, or all components of a heterogeneous job."""
    fix = "`squeue --me` lists yours."
    if slurm_ids.parse(job) is None:
        raise UsageError(f"{job!r} is not the id of a Slurm job.", fix)
    output = slurm.run("scontrol", "show", "job", slurm_ids.whole_of(job))
    records = slurm.parse(output)
    if len(records) == 1 and records[0].get("HetJobOffset", "0") != "0":  # named by its plain number
        return _running_parts_of(records[0]["HetJobId"])
    running = [each for each in records if each["JobState"] == "RUNNING"]
    named = _named(job, records)
    if wanted := [each for each in named if each["JobState"] == "RUNNING"]:
        return running if "HetJobId" in wanted[0] else wanted
    if named:
        cause = f"it is {named[0]['JobState'].lower()}"
    else:
        cause = "it has no such part" if records else output.strip()
    raise UsageError(f"Slurm job {job} is not running: {cause}.", fix, code="not-found")


def _on_slurms_nodes(job: str) -> tuple[list[SurveyedProcess], str, list[str]]:
    answers = on_each_node(job, "node.probes.survey", find_py_spy() or "", 4 * slurm.STEP_SECONDS)
    seen = [process for answer in answers if isinstance(answer, list) for process in answer]
    return seen, f"Slurm job {job}", [answer for answer in answers if isinstance(answer, str)]


def on_each_node(job: str, name: Helper, argument: str, seconds: float) -> list[Any]:
    """The JSON that the helper prints there, or else a sentence."""
    records = sorted(_running_parts_of(job), key=lambda each: int(each["JobId"]))
    numbers = ",".join(each["JobId"] for each in records)
    # One look at a node sees all the tasks that share it.
    steps = {
        node: slurm.id_for_steps(each)
        for each in records
        for node in slurm.run("scontrol", "show", "hostnames", each["NodeList"]).split()
    }

    def look(node: str) -> Any:
        command = slurm.step_on(steps[node], [node], helper(name, numbers, argument))
        try:
            done = subprocess.run(
                command,
                env=slurm.environment_for_steps(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=seconds,
            )
            return json.loads(done.stdout) if done.stdout else f"{node}: {done.stderr.strip()[-300:]}"
        except (subprocess.TimeoutExpired, ValueError):
            return f"{node} does not answer."

    with ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
        return list(pool.map(look, steps))


async def _diagnose(processes: list[SurveyedProcess], command: str, unseen: list[str]) -> Report:
    if not processes:
        raise RankdbgError(
            "That job has no Python process that can be seen.", " ".join(unseen[:1]), code="not-found"
        )
    snapshot = external_stacks.snapshot_of(processes, command, survey.SECONDS)
    snapshot["unseen"] += unseen

    async def read(file: str) -> str:
        return sources.read(file)

    await add_sources(snapshot, read)
    return diagnose(snapshot)
