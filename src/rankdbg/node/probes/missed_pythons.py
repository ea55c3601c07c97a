"""Finds the Pythons of a job that run without an agent on this host."""

from __future__ import annotations

import asyncio
import os
import signal
from itertools import chain
from typing import AsyncIterator, Callable

from rankdbg.common.protocol.messages import CARRIED_PREFIXES, JOB_VARIABLE, job_in
from rankdbg.common.system.missing_agent import why_no_agent
from rankdbg.common.system.processes import stat_fields
from rankdbg.common.system.signals import ignore_the_jobs_signals
from rankdbg.common.system.titles import set_title
from rankdbg.node.command import tree

_DESCRIPTORS_OF_AN_AGENT = range(960, 968)  # see `job/runtime/descriptors.py`
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_OF_A_START = 0.5  # of processor time: by then, an agent that is to come has come


def below_us() -> list[int]:
    return [each.pid for each in tree.descendants()]


def marked(variable: str) -> list[int]:
    """The Pythons that have this `NAME=VALUE`, under any prefix that carries it, or whose ancestor has."""
    name, _, value = variable.partition("=")

    def has_it(pid: int) -> bool:
        environment = tree.launch_details(pid)[1]
        return any(environment.get(prefix + name) == value for prefix in CARRIED_PREFIXES)

    pythons = filter(tree.is_python, tree.all_pids())
    return [pid for pid in pythons if any(map(has_it, chain([pid], tree.ancestors(pid))))]


def of_our_job() -> list[int]:
    """For a relay that an agent has started, and that has its variables."""
    host, shared = job_in(os.environ)
    return marked(f"{JOB_VARIABLE}={host}:{shared}") if host or shared else []


async def causes(candidates: Callable[[], list[int]]) -> AsyncIterator[str]:
    """Each one once, for as long as the caller listens."""
    suspects: set[int] = set()
    told: set[str] = set()
    for delay in tree.ever_longer_delays():
        # Two looks, since a Python that has only just started has no agent yet.
        absent = {
            pid for pid in candidates() if tree.is_python(pid) and _has_started(pid) and not _has_agent(pid)
        }
        for pid in absent & suspects:
            cause = why_no_agent(*tree.launch_details(pid), process=f"/proc/{pid}")
            if cause is not None and cause not in told:
                told.add(cause)
                yield cause
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS if absent - suspects else delay)
        suspects = absent


def _has_started(pid: int) -> bool:
    """On a loaded host or a slow disk, time alone does not say so."""
    try:
        fields = stat_fields(pid)
        return fields[0] == b"S" or int(fields[11]) > _SECONDS_OF_A_START * os.sysconf("SC_CLK_TCK")
    except (OSError, IndexError):
        return False


def _has_agent(pid: int) -> bool:
    return any(os.path.lexists(f"/proc/{pid}/fd/{number}") for number in _DESCRIPTORS_OF_AN_AGENT)


async def _print_causes(variable: str) -> None:
    async def tell() -> None:
        async for cause in causes(lambda: marked(variable)):
            os.write(1, os.fsencode(" ".join(cause.splitlines())) + b"\n")

    loop, telling = asyncio.get_running_loop(), asyncio.ensure_future(tell())
    loop.add_signal_handler(signal.SIGTERM, telling.cancel)
    loop.add_reader(0, telling.cancel)  # nothing comes but its end
    await asyncio.wait([telling])


def main(variable: str) -> None:
    """In a step of its own. It ends with the job, or with its stdin."""
    set_title("search", "looks for Pythons of this job that run without the debugger")
    ignore_the_jobs_signals()
    asyncio.run(_print_causes(variable))
