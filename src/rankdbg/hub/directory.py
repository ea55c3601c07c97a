"""Lists the user's jobs, and finds the one that they mean."""

from __future__ import annotations

import asyncio

from rankdbg.errors import UsageError
from rankdbg.hub import registry
from rankdbg.hub.api import HELD, JobSummary
from rankdbg.hub.client import Client, JobEndedError

_DESCRIBE_SECONDS = 3.0


async def list_jobs() -> list[JobSummary]:
    found = await asyncio.gather(*map(_describe, registry.folders()))
    return [job for job in found if job is not None]


async def find(wanted: str | None, prefers_held: bool = False) -> registry.JobFolder:
    jobs = await list_jobs()
    matching = [job for job in jobs if wanted in (None, job["id"])]
    if prefers_held:
        matching = [job for job in matching if job["state"] == HELD] or matching
    if len(matching) == 1:
        return registry.JobFolder(registry.root() / matching[0]["id"])
    if not jobs:
        raise UsageError("You have no job running under rankdbg.", "Start one with `rankdbg run -- COMMAND`.")
    ids = ", ".join(job["id"] for job in jobs)
    how = ', as "job" in the entry' if prefers_held else ""
    raise UsageError(
        f"There is no job {wanted}." if wanted else "You have several jobs.", f"Name one of: {ids}{how}."
    )


async def connect(folder: registry.JobFolder) -> Client:
    return await Client.connect(folder)


async def _describe(folder: registry.JobFolder) -> JobSummary | None:
    try:
        client = await Client.connect(folder)
    except ConnectionRefusedError:  # its hub was killed
        folder.remove()
        return None
    except OSError:
        return None
    try:
        return await asyncio.wait_for(client.describe(), _DESCRIBE_SECONDS)
    except JobEndedError:
        return None
    except asyncio.TimeoutError:
        return {"id": folder.id, "command": "", "state": "not answering", "ranks": 0}
    finally:
        await client.close()
