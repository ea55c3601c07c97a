"""`rankdbg why`: of a job, live or ended, a saved report, or a job that was started without us."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import textwrap
import time

from rich.console import Console

from rankdbg.api import directory, external
from rankdbg.api.spec import target_of
from rankdbg.common.domain import slurm_ids
from rankdbg.common.formats.snapshots import NoteCode, Report
from rankdbg.errors import UsageError
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.cli.silent_jobs import note_if_silent
from rankdbg.frontends.console import why
from rankdbg.frontends.prompt.screen import Screen
from rankdbg.report import files

_COMMAND_LENGTH = 60
_SLURM_JOBS = 8
_UNEXPLAINED = "No rank was seen to hang or crash. Look for the cause of that status in the job's output."
_PASSING_STATES = ("", "pending", "configuring", "running", "completing")  # out of date by now


def run(
    wanted: str | None,
    options: RunOptions,
    pid: int | None,
    slurm_job: str | None,
    reports: list[str],
    as_json: bool,
) -> None:
    if sum(each is not None for each in (wanted, pid, slurm_job)) > 1:
        raise UsageError("`why` takes one of JOB, FILE, --pid and --slurm.")
    if target_of(options).is_remote and (pid, slurm_job) != (None, None):
        raise UsageError("--pid and --slurm look at this host.", "Run `rankdbg why` over there.")
    files.check_names(reports)
    if pid is not None:
        report = asyncio.run(external.of_process(pid))
    elif slurm_job is not None:
        report = asyncio.run(external.of_slurm_job(slurm_job))
    elif wanted is not None and _is_a_file(wanted):
        report = files.load(wanted)
    else:
        report = asyncio.run(_of_job(wanted, options))
    show(report, reports, as_json)


def show(report: Report, reports: list[str], as_json: bool) -> None:
    for name in reports:
        files.save(report, name)
    if as_json:
        print(json.dumps(report))
    else:
        console = Console(highlight=False, soft_wrap=True, width=None if sys.stdout.isatty() else 160)
        for item in why.describe(report):
            console.print(item)


def _is_a_file(wanted: str) -> bool:
    """A job's name is often that of its folder of checkpoints too."""
    return os.sep in wanted or wanted.lower().endswith((".json", ".html")) or os.path.isfile(wanted)


async def _of_job(wanted: str | None, options: RunOptions) -> Report:
    found = await directory.read(target_of(options))
    if found.matching(wanted):
        job = found.find(wanted)
        note_if_silent(job)
        async with directory.hub_of(job) as address, directory.connected(address) as client:
            return _about(job.tasks_named(wanted), await client.why())
    record = found.record_of(wanted)
    if wanted and not found.target.is_remote and await _is_best_seen_from_outside(wanted, record):
        Screen().note(f"Slurm job {wanted} has no session of rankdbg's, so it is examined from outside.")
        return await external.of_slurm_job(wanted)
    report = await found.report_of(record) if record else None
    if record is None or report is None or (record["ended"] is None and not report["findings"]):
        raise found.error_for(wanted)
    is_unexplained = record["ended"] and record["status"] and not report["findings"]
    tasks = slurm_ids.as_shown(wanted or "", record.get("slurm_numbers", {}))
    report = _about(tasks if slurm_ids.names_any(tasks, record["slurm"], {}) else None, report)
    Screen().note(_story_of(record) if record["ended"] else found.whereabouts(record))
    if report["findings"]:
        for note in record["notes"]:
            Screen().note(note)
        return report
    # Any snapshot is that of another task's finding.
    notes = record["notes"] or ([_UNEXPLAINED] if is_unexplained else [])
    codes: list[NoteCode] = ["unknown"] * len(notes)
    if report["snapshot"] is None:  # so its notes are those of the checks
        notes, codes = [*notes, *report["notes"]], [*codes, *report.get("note_codes", ())]
    return {**report, "snapshot": None, "notes": notes, "note_codes": codes}


async def _is_best_seen_from_outside(wanted: str, record: directory.JobRecord | None) -> bool:
    has_a_verdict = record is not None and record["ended"] is not None and bool(record["report"])
    return not has_a_verdict and await external.is_a_slurm_job(wanted, running=record is not None)


def _about(tasks: str | None, report: Report) -> Report:
    """Without the findings of an array's other tasks."""
    findings = [
        each
        for each in report["findings"]
        if tasks is None or "task" not in each or slurm_ids.overlap(tasks, each["task"])
    ]
    return {**report, "findings": findings}


def _story_of(record: directory.JobRecord) -> str:
    when = time.strftime("%a %d %b at %H:%M", time.localtime(record["ended"]))
    command = textwrap.shorten(record["command"], _COMMAND_LENGTH, placeholder=" ...")
    sentences = [
        f"Job {record['name'] or record['id']} ({command}) ended on {when}, with status {record['status']}."
    ]
    final = {job: state for job, state in record["slurm"].items() if state not in _PASSING_STATES}
    sentences += [f"Slurm job {job}: {state}." for job, state in final.items()][:_SLURM_JOBS]
    return " ".join(sentences + [f"Its output is in {record['output']}."] * bool(record["output"]))
