"""Lists the user's jobs, and finds the one that they mean: here, inside a Slurm job, or on another host."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankdbg.api.client import Client
from rankdbg.api.results import JobInfo
from rankdbg.common.domain import slurm_ids
from rankdbg.common.formats.snapshots import FORMAT, Report
from rankdbg.common.protocol.messages import JobSummary
from rankdbg.common.protocol.relay import RelayDescription
from rankdbg.common.system.link import Link
from rankdbg.errors import JobEndedError, UsageError
from rankdbg.hub.launch.remote import Tunnel
from rankdbg.hub.launch.target import Stdio, Target
from rankdbg.node.directory import history, registry
from rankdbg.node.directory.history import JobRecord as JobRecord
from rankdbg.node.relay import listing, shared
from rankdbg.node.slurm import slurm
from rankdbg.report import files

HERE = Target()

_NAMES_SHOWN = 8


class BatchJob(NamedTuple):
    """A hub on a compute node."""

    id: str
    route: shared.Route


class RemoteHub(NamedTuple):
    id: str
    target: Target
    bridge: list[str]


class RemoteRelay(NamedTuple):
    """It needs a hub before a client can connect: see `hub_of`."""

    id: str
    target: Target
    description: RelayDescription


LocalHub = registry.JobFolder
Address = LocalHub | BatchJob | RemoteHub


class LiveJob(NamedTuple):
    summary: JobSummary
    address: Address | RemoteRelay

    @property
    def slurm_numbers(self) -> dict[str, str]:
        return {job["number"]: job["id"] for job in self.summary.get("slurm_jobs", ())}

    @property
    def shortest_name(self) -> str:
        """A session inside an array's task is best known by that."""
        own = [job["id"] for job in self.summary.get("slurm_jobs", ()) if not job["is_submitted"]]
        return next(filter(slurm_ids.is_in_an_array, own), self.summary["id"])

    @property
    def is_answering(self) -> bool:
        return self.summary["state"] != listing.NOT_ANSWERING

    def is_called(self, wanted: str | None) -> bool:
        job = self.summary
        is_ours = wanted in (None, job["id"], job.get("name", ""))
        return is_ours or slurm_ids.names_any(wanted or "", job["slurm"], self.slurm_numbers)

    def tasks_named(self, wanted: str | None) -> str | None:
        """The id of some of an array's tasks, if this session has submitted the array."""
        shown = slurm_ids.as_shown(wanted or "", self.slurm_numbers)
        ours = (job["id"] for job in self.summary.get("slurm_jobs", ()) if job["is_submitted"])
        return shown if slurm_ids.is_in_an_array(shown) and slurm_ids.names_any(shown, ours, {}) else None


@dataclass(frozen=True)
class Directory:
    """One host's jobs, at one moment."""

    target: Target
    host: str
    live: list[LiveJob]
    history: list[JobRecord]

    def infos(self) -> list[JobInfo]:
        return [msgspec.convert(job.summary, JobInfo) for job in self.live]

    def matching(self, wanted: str | None) -> list[LiveJob]:
        return [job for job in self.live if job.is_called(wanted)]

    def record_of(self, wanted: str | None) -> JobRecord | None:
        """The newest that is not live."""
        live = {job.summary["id"] for job in self.live}
        others = (each for each in self.history if each["id"] not in live)
        return next((each for each in others if is_record_of(wanted, each)), None)

    def find(self, wanted: str | None, for_editor: bool = False) -> LiveJob:
        matching = self.matching(wanted)
        if for_editor:
            matching = [job for job in matching if job.summary.get("awaits_editor")] or matching
        if len(matching) == 1:
            return matching[0]
        raise self.error_for(wanted, matching, for_editor)

    def error_for(
        self, wanted: str | None, matching: Sequence[LiveJob] = (), for_editor: bool = False
    ) -> UsageError:
        names = ", ".join(sorted(job.shortest_name for job in matching or self.live))
        choice = f"Name one of: {names}" + (', as "job" in the entry.' if for_editor else ".")
        if matching:
            return UsageError("You have several jobs.", choice)
        there = f" on {self.target.name}" * self.target.is_remote
        hint = self.whereabouts(record) if (record := self.record_of(wanted)) else ""
        if wanted is None:
            fix = hint or "Start one with `rankdbg run -- COMMAND`."
            return UsageError(f"You have no job running under rankdbg{there}.", fix, code="not-found")
        fixes = [choice] * bool(self.live)
        if past := list(dict.fromkeys(each["name"] for each in self.history if each["name"]))[:_NAMES_SHOWN]:
            fixes.append(f"`why` also knows these names: {', '.join(past)}.")
        if slurm_ids.parse(wanted) is not None:
            fixes.append("For a Slurm job that runs without rankdbg, use `why --slurm` or scancel.")
        fix = hint or " ".join(fixes) or "You have none running."
        return UsageError(f"There is no job {wanted} running under rankdbg{there}.", fix, code="not-found")

    def whereabouts(self, record: JobRecord) -> str:
        """What to type for a job that is not live here."""
        job = record["id"]
        if record["ended"] is not None:
            why = shlex.join(["rankdbg", "why", *self.target.options, job])
            return f"Job {job} has ended, with status {record['status']}, and `{why}` says how."
        place = record["place"] or (["--ssh", record["host"]] if record["host"] != self.host else [])
        if place and place != self.target.options:
            return f"Job {job} may still be running: try `{shlex.join(['rankdbg', 'ps', *place])}`."
        return f"The session of job {job} was killed, and did not see the job's end."

    async def report_of(self, record: JobRecord) -> Report:
        if not record["report"]:
            return {"format": FORMAT, "findings": [], "notes": [], "note_codes": [], "snapshot": None}
        if not self.target.is_remote or record["place"] == self.target.options:  # its hub was here
            return files.load(record["report"])
        with contextlib.closing(Tunnel(self.target, Stdio())) as tunnel:
            link: Link[object, Report] = Link(*await tunnel.run(["cat", record["report"]], may_ask=True))
            return files.checked(await link.receive(), f"{record['report']} on {self.target.name}")


def is_record_of(wanted: str | None, record: JobRecord) -> bool:
    is_ours = wanted in (None, record["id"], record["name"])
    return is_ours or slurm_ids.names_any(wanted or "", record["slurm"], record.get("slurm_numbers", {}))


async def read(target: Target = HERE) -> Directory:
    local = [LiveJob(hub["job"], _address_of(hub)) for hub in await listing.hubs()]
    if not target.is_remote:
        return Directory(target, socket.gethostname(), local, history.records())
    with contextlib.closing(Tunnel(target, Stdio())) as tunnel:
        there = await tunnel.list_jobs()
    jobs = [LiveJob(hub["job"], RemoteHub(hub["job"]["id"], target, hub["bridge"])) for hub in there["hubs"]]
    jobs += [_job_of(relay, target) for relay in there["relays"]]
    # A job whose session is here is best reached through that.
    ours = {job.summary["id"]: job for job in local}
    live = {job.summary["id"]: ours.get(job.summary["id"], job) for job in jobs}
    seen_to_end = [each for each in history.records() if each["place"] == target.options and each["ended"]]
    records = sorted([*seen_to_end, *there["history"]], key=lambda each: each["started"], reverse=True)
    return Directory(target, there["host"], list(live.values()), records)


def _address_of(hub: listing.ListedHub) -> Address:
    return (
        BatchJob(hub["job"]["id"], hub["route"])
        if hub["route"]
        else registry.JobFolder(Path(hub["socket"]).parent)
    )


def _job_of(relay: RelayDescription, target: Target) -> LiveJob:
    session = relay["session"]
    job, state = session["job"], session["job"]["state"]
    if relay["has_hub"]:
        state += f", debugged from {session['host']}"
    else:
        state = f"{'running' if state == 'stopped' and not relay['is_holding'] else state}, no session"
    return LiveJob({**job, "state": state, "output": ""}, RemoteRelay(job["id"], target, relay))


async def find(wanted: str | None, for_editor: bool = False) -> Address:
    """On this host."""
    address = (await read()).find(wanted, for_editor).address
    assert not isinstance(address, RemoteRelay)
    return address


@contextlib.asynccontextmanager
async def hub_of(job: LiveJob, show: Callable[[bytes], None] = lambda data: None) -> AsyncIterator[Address]:
    """If the job has lost its own, one runs here for the length of the block, and `show` gets the output."""
    if not isinstance(job.address, RemoteRelay):
        yield job.address
        return
    from rankdbg.api.adopted import AdoptingHost  # the hub is slow to import

    async with (host := AdoptingHost(job.address.description, job.address.target, show)):
        await host.take_over()
        yield host.folder
        if host.is_over:
            await host.wait()
            host.sum_up()


async def connect(address: Address) -> Client:
    if isinstance(address, RemoteHub):
        return await Client.over(
            Link(*await Tunnel(address.target, Stdio()).run(address.bridge, may_ask=True))
        )
    if isinstance(address, BatchJob):
        route = address.route
        with slurm.StepTunnel(route["job"], route["node"], route["bridge"]) as tunnel:
            return await Client.over(await Link.over(tunnel.socket))
    try:
        streams = await asyncio.open_unix_connection(address.socket)
    except OSError as error:
        raise JobEndedError from error
    return await Client.over(Link(*streams))


@contextlib.asynccontextmanager
async def connected(address: Address) -> AsyncIterator[Client]:
    client = await connect(address)
    try:
        yield client
    finally:
        await client.close()


async def connect_to_folder(path: str) -> Client:
    return await connect(registry.JobFolder(Path(path)))


def private_folder() -> Path:
    """Only this user can enter it, and its path is short enough for a socket."""
    return registry.root()
