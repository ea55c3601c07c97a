"""`ps`, `attach` and `stop`: the commands for a job that is already running."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import BinaryIO

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from rankdbg.api import directory, slurm_tasks
from rankdbg.api.client import Client, check_may_end
from rankdbg.api.deadline import TimedOutError, deadline
from rankdbg.api.results import JobInfo
from rankdbg.api.spec import target_of
from rankdbg.common.domain import slurm_ids
from rankdbg.errors import JobEndedError, RankdbgError, UsageError
from rankdbg.frontends.cli import frontends
from rankdbg.frontends.cli.frontends import FrontEnds
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.cli.silent_jobs import HOW_TO_WAKE_IT, note_if_silent
from rankdbg.frontends.console import script
from rankdbg.frontends.console.breakpoints import as_typed
from rankdbg.frontends.console.reply import short_path, text
from rankdbg.frontends.prompt.screen import Screen

_STOP_SECONDS = 30.0
_OUTPUT_SECONDS = 0.1
_SHORTEST_COMMAND = 24


async def show(options: RunOptions, as_json: bool) -> None:
    found = await directory.read(target_of(options))
    jobs = found.infos()
    if as_json:
        print(json.dumps({"jobs": [dataclasses.asdict(job) for job in jobs]}))
    elif jobs:
        _print_table(jobs)
    else:
        last = found.record_of(None)
        Screen().note("You have no job running." + (f" {found.whereabouts(last)}" if last else ""))


def _print_table(jobs: list[JobInfo]) -> None:
    columns = {
        "ID": [job.id for job in jobs],
        "NAME": [job.name for job in jobs],
        "SLURM": [",".join(slurm_ids.spell(job.slurm)) for job in jobs],
        "STATE": [job.state for job in jobs],
        "RANKS": [str(job.ranks) for job in jobs],
    }
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    taken = sum(max(map(cell_len, [head, *cells])) + 2 for head, cells in columns.items())
    console = Console(width=None if sys.stdout.isatty() else 10_000)  # a pipe gets the whole of each command
    room = max(console.width - taken, _SHORTEST_COMMAND)
    table = Table(*(Column(head, no_wrap=True) for head in [*columns, "COMMAND"]), box=None, pad_edge=False)
    for job, *cells in zip(jobs, *columns.values(), strict=True):
        command = text(" ".join(job.command.split()))
        command.truncate(room, overflow="ellipsis")
        table.add_row(*map(text, cells), command)
    Console(width=taken + room).print(table)


async def stop(wanted: str | None, options: RunOptions) -> None:
    found = await directory.read(target_of(options))
    if tasks := slurm_tasks.named_by(wanted, found):
        ended, left = await tasks.cancel()
        rest = f" Still running or waiting: {', '.join(left)}." if left else ""
        Screen().note(f"Cancelled Slurm job {', '.join(ended)}.{rest}")
        return
    job = found.find(wanted)
    check_may_end(job.summary)
    async with directory.hub_of(job) as address:
        await _stop(job.summary["id"], address)
    ended = slurm_tasks.ended_with(job)
    Screen().note(
        f"Job {job.summary['id']} has ended"
        + f", and Slurm job {', '.join(ended)} with it" * bool(ended)
        + "."
    )


async def _stop(job_id: str, address: directory.Address) -> None:
    try:
        with contextlib.suppress(JobEndedError):
            async with contextlib.AsyncExitStack() as stack:
                with deadline(_STOP_SECONDS, "the job"):  # not for its end, since --grace may be longer
                    client = await stack.enter_async_context(directory.connected(address))
                    await client.terminate()
                await client.ended.wait()
    except TimedOutError:
        raise RankdbgError(f"Job {job_id} does not answer.", HOW_TO_WAKE_IT, code="no-answer") from None


def check_front_ends(options: RunOptions, front_ends: FrontEnds) -> None:
    if options.commands or front_ends.has_prompt:
        return
    if options.listen is None:
        raise UsageError("There is no terminal for the prompt.", "Give commands with -x, or use --listen.")
    if options.breakpoints:
        raise UsageError("-b is for the prompt and for -x.", "With --listen, set breakpoints in the editor.")


def exit_at_sigterm() -> None:
    """Through an exception, so that the terminal and the job are left in order."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit, 128 + signal.SIGTERM)


async def attach(wanted: str | None, options: RunOptions) -> None:
    front_ends = FrontEnds(options)
    job = (await directory.read(target_of(options))).find(wanted)
    check_front_ends(options, front_ends)
    note_if_silent(job)
    screen = Screen()
    async with (
        directory.hub_of(job, screen.job_output) as address,
        frontends.watching(address, screen, front_ends.bind()) as client,
        _following_the_output(job, screen, front_ends.has_prompt),
    ):
        exit_at_sigterm()
        await debug(client, screen, options, job.tasks_named(wanted))
        if client.exit_status is not None:
            screen.note(f"The job has ended, with status {client.exit_status}.")


@contextlib.asynccontextmanager
async def _following_the_output(
    job: directory.LiveJob, screen: Screen, is_wanted: bool
) -> AsyncIterator[None]:
    """That of a job which was detached from its terminal."""

    async def follow(file: BinaryIO) -> None:
        try:
            while True:
                screen.job_output(file.read())
                await asyncio.sleep(_OUTPUT_SECONDS)
        finally:
            screen.job_output(file.read())

    path = job.summary.get("output", "") if is_wanted else ""
    if path:
        screen.note(f"The job's output so far is in {path}.")
    if not os.path.isfile(path) or not isinstance(job.address, directory.LocalHub):
        yield
        return
    with open(path, "rb") as file:
        file.seek(0, os.SEEK_END)
        following = asyncio.create_task(follow(file))
        try:
            yield
        finally:
            following.cancel()
            await asyncio.wait([following])


async def debug(client: Client, screen: Screen, options: RunOptions, tasks: str | None = None) -> None:
    """After `check_front_ends`. Returns when the user has left, or the job has ended."""
    if options.listen is not None and not options.commands:
        await client.ended.wait()
        return
    with contextlib.suppress(JobEndedError):
        await _take_commands(client, screen, options, tasks)


async def _take_commands(client: Client, screen: Screen, options: RunOptions, tasks: str | None) -> None:
    points = [await client.add_breakpoint(await client.locate(each)) for each in options.breakpoints]
    await client.attach(options.gather if options.commands else None)
    if tasks is not None:
        await client.narrow_to_tasks(tasks)
    was_stopped = client.is_stopped
    await client.configure({"awaits_client": False})
    if points:
        screen.note(f"Waiting for a stop at {', '.join(as_typed(each, short_path) for each in points)}.")
    elif not was_stopped:
        await client.pause()
    if options.commands:
        await script.run(client, options.commands, sys.stdout, options.as_json)
    else:
        await frontends.prompt(client, screen)
    await client.leave()
