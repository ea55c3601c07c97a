"""The ways to a job or a diagnosis. What is slow to import is loaded by the function that needs it."""

from __future__ import annotations

import asyncio
import os
import subprocess
from typing import Protocol

from rankdbg.api import directory
from rankdbg.api.deadline import deadline
from rankdbg.api.job import Job
from rankdbg.api.results import Diagnosis, JobInfo, diagnosis_of
from rankdbg.api.spec import LaunchSpec
from rankdbg.errors import UsageError
from rankdbg.hub.launch.target import Stdio
from rankdbg.report import files


class OpenFile(Protocol):
    def fileno(self) -> int: ...


async def launch(
    spec: LaunchSpec,
    *,
    stdout: OpenFile | None = None,
    stderr: OpenFile | None = None,
    ends_with_caller: bool = False,
    timeout: float | None = None,
) -> Job:
    """Start a job under the debugger. Closing it ends it.

    It reads no input, and writes to the given files, or else where this process does. Its hub is a part of
    this event loop, so a call that blocks the loop holds up the job's stops and the watch for hangs.

    If this process dies without closing the job, the job runs on without the debugger. With
    `ends_with_caller`, a job on this machine is ended instead, even after a SIGKILL.
    """
    from rankdbg.api.launched import LaunchedJob

    out, err = (None if file is None else file.fileno() for file in (stdout, stderr))
    # To end the job, the relay must outlast a kill of our process group.
    stdio = Stdio(subprocess.DEVNULL, out, err, is_detached=ends_with_caller)
    with deadline(timeout, "the job to start"):
        return await LaunchedJob.start(spec, stdio, ends_with_caller)


async def attach(job_id: str | None = None, *, pid: int | None = None, timeout: float | None = None) -> Job:
    """Join a running job, without pausing it. Closing it leaves it running.

    The id is ours or Slurm's, and with one job none is needed. For a job that was started without rankdbg,
    give the `pid` of its launcher or of a rank.
    """
    if job_id is not None and pid is not None:
        raise UsageError("`attach` takes one of `job_id` and `pid`.")
    with deadline(timeout, "the job to answer"):
        if pid is not None:
            from rankdbg.api.launched import LaunchedJob

            return await LaunchedJob.enter(pid)
        address = await directory.find(job_id)
        client = await directory.connect(address)
        try:
            job = Job(address.id, client)
            await client.attach(LaunchSpec.gather)
            await client.configure({"awaits_client": False})
        except BaseException:
            await client.close()
            raise
        return job


async def jobs(*, timeout: float | None = None) -> list[JobInfo]:
    """This user's jobs, as `rankdbg ps` lists them."""
    with deadline(timeout, "the list of jobs"):
        return (await directory.read()).infos()


async def inspect(
    *, pid: int | None = None, slurm: str | None = None, timeout: float | None = None
) -> Diagnosis:
    """Diagnose a job that was started without rankdbg: by its launcher or a rank here, or by its Slurm id."""
    from rankdbg.api import external

    with deadline(timeout, "the diagnosis"):
        if pid is not None and slurm is None:
            return diagnosis_of(await external.of_process(pid))
        if slurm is not None and pid is None:
            return diagnosis_of(await external.of_slurm_job(slurm))
    raise UsageError("`inspect` takes one of `pid` and `slurm`.")


async def load_report(path: str | os.PathLike[str], *, timeout: float | None = None) -> Diagnosis:
    """Open what `--report` or `Diagnosis.save` has written."""
    with deadline(timeout, os.fspath(path)):
        return diagnosis_of(await asyncio.to_thread(files.load, os.fspath(path)))


async def diff(
    first: str | os.PathLike[str], second: str | os.PathLike[str], *, timeout: float | None = None
) -> Diagnosis:
    """Name the first difference between two runs that had a `trace`. `first` is the trusted one."""
    from rankdbg.api import diffs

    with deadline(timeout, "the comparison"):
        return diagnosis_of(await asyncio.to_thread(diffs.compare, os.fspath(first), os.fspath(second), True))
