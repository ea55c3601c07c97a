"""Asks the hubs here, and those inside Slurm jobs, what they run. Over ssh it also asks the relays."""

from __future__ import annotations

import asyncio
import glob
import os
import sys
import tempfile
from pathlib import Path
from typing import Mapping, TypedDict, cast

from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import AGENTS_SOCKET, JobSummary
from rankdbg.common.protocol.relay import RelayDescription
from rankdbg.common.system.link import Link
from rankdbg.common.system.processes import helper
from rankdbg.node.directory import history, registry
from rankdbg.node.relay import shared
from rankdbg.node.slurm import slurm

RELAY_FOLDER_PREFIX = "rankdbg-relay-"
NOT_ANSWERING = "not answering"

_DESCRIBE_SECONDS = 3.0

_AnyLink = Link[Mapping[str, object], Mapping[str, object]]


class ListedHub(TypedDict):
    job: JobSummary
    socket: str  # empty for a hub on a compute node
    route: shared.Route | None  # to such a one. `srun` carries the link, so it needs no port
    bridge: list[str]  # a command whose stdin and stdout lead to either


class Listing(TypedDict):
    host: str
    hubs: list[ListedHub]
    relays: list[RelayDescription]  # those whose hub is, or was, on another host
    history: list[history.JobRecord]


async def hubs() -> list[ListedHub]:
    folders = registry.folders()
    asking = [_of_local_hub(folder) for folder in folders]
    for path in sorted(glob.glob(os.path.join(glob.escape(shared.root()), "*", shared.BATCH_JOB))):
        job_id, route = os.path.basename(os.path.dirname(path)), shared.read_route(path)
        if route and all(each.id != job_id for each in folders):
            asking.append(_of_batch_job(job_id, route))
    return list(filter(None, await asyncio.gather(*asking)))


async def _of_local_hub(folder: registry.JobFolder) -> ListedHub | None:
    try:
        link: _AnyLink = Link(*await asyncio.open_unix_connection(folder.socket))
    except OSError as error:
        if isinstance(error, ConnectionRefusedError):  # it was killed
            folder.remove()
            shared.remove(os.path.join(shared.root(), folder.id))
        return None
    if (job := await _describe(folder.id, link, _DESCRIBE_SECONDS)) is None:
        return None
    bridge = helper("node.relay.bridge", folder.socket)
    return {"job": job, "socket": str(folder.socket), "route": None, "bridge": bridge}


async def _of_batch_job(job_id: str, route: shared.Route) -> ListedHub | None:
    try:
        with slurm.StepTunnel(route["job"], route["node"], route["bridge"]) as tunnel:
            job = await _describe(job_id, await Link.over(tunnel.socket), slurm.STEP_SECONDS)
    except OSError:
        return None  # this host has no srun
    if job is not None:
        bridge = slurm.step_on(route["job"], [route["node"]], route["bridge"])
        return {"job": job, "socket": "", "route": route, "bridge": bridge}
    if await slurm.has_ended(slurm.JobId(route["job"])):
        shared.remove(os.path.join(shared.root(), job_id))
    return None


async def _describe(job_id: str, link: _AnyLink, seconds: float) -> JobSummary | None:
    """The hubs of all releases answer this call alike."""
    try:
        answer = await _ask(link, {"id": 1, "method": "describe", "params": {}}, seconds)
    except asyncio.TimeoutError:
        job: JobSummary = {"id": job_id, "command": "", "state": NOT_ANSWERING, "ranks": 0, "slurm": []}
        if record := next((each for each in history.records() if each["id"] == job_id), None):
            job["name"], job["command"] = record["name"], record["command"]
        return job
    return cast("JobSummary | None", answer and answer.get("result"))


async def _of_relay(folder: Path) -> RelayDescription | None:
    try:
        link: _AnyLink = Link(*await asyncio.open_unix_connection(folder / AGENTS_SOCKET))
        return cast("RelayDescription | None", await _ask(link, {"type": "describe"}, _DESCRIBE_SECONDS))
    except (OSError, asyncio.TimeoutError):
        return None


async def _ask(link: _AnyLink, question: Mapping[str, object], seconds: float) -> Mapping[str, object] | None:
    async def answer() -> Mapping[str, object] | None:
        while (message := await link.receive()) is not None and "event" in message:
            pass
        return message

    try:
        link.send(question)
        return await asyncio.wait_for(answer(), seconds)
    finally:
        link.close()


async def _everything() -> Listing:
    folders = filter(registry.is_private, Path(tempfile.gettempdir()).glob(f"{RELAY_FOLDER_PREFIX}*"))
    relays = list(filter(None, await asyncio.gather(*map(_of_relay, folders))))
    return {"host": os.uname().nodename, "hubs": await hubs(), "relays": relays, "history": history.records()}


def main() -> None:
    """For a caller on another host, at the far end of stdout."""
    sys.stdout.buffer.write(encode(asyncio.run(_everything())))
