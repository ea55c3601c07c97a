"""The first relay, which runs the user's command. It outlives the hub, as the job must."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys
import time
from typing import cast

from rankdbg.common.protocol.agent import Fault
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import AGENTS_SOCKET, JOB_VARIABLE, SPARE_KEEPER_SUFFIX
from rankdbg.common.protocol.relay import (
    Finished,
    HubToRelay,
    RayCall,
    RayPackage,
    RelayToHub,
    Signal,
    SlurmCall,
    Start,
    Terminate,
)
from rankdbg.common.system import pump
from rankdbg.common.system.faults import faults, guard, keep_locally
from rankdbg.common.system.link import HubLink
from rankdbg.common.system.processes import helper, is_stopped, peer_of
from rankdbg.common.system.signals import ASK_TO_END, PASSED_ON, SECONDS_TO_END, stop_waking_the_loop
from rankdbg.common.system.tasks import BackgroundTasks, report_loop_faults
from rankdbg.common.system.titles import set_title
from rankdbg.node.command import injection, tree, unreached, witness
from rankdbg.node.command.command import CannotStartError, CommandNotFoundError, JobCommand
from rankdbg.node.command.forwarding import Forwarder
from rankdbg.node.command.keeper import Keeper
from rankdbg.node.command.streams import Streams
from rankdbg.node.probes import external_stack, missed_pythons
from rankdbg.node.relay import files, ray_package, shared
from rankdbg.node.relay.agent_router import AgentRouter, NewLink
from rankdbg.node.relay.nodes import Nodes
from rankdbg.node.relay.ray_submissions import Submissions
from rankdbg.node.relay.remote_hub import RemoteHub
from rankdbg.node.slurm import slurm
from rankdbg.node.slurm.batch import Batch
from rankdbg.node.slurm.node_search import NodeSearch

_LINGER_SECONDS = 2.0
_SECONDS_BETWEEN_LOOKS_AT_THE_HUB = 0.25
_SECONDS_FOR_OTHER_HOSTS_TO_END = 7.0


class Relay:
    def __init__(self, hub: HubLink, start: Start, keeper: Keeper | None, far: RemoteHub | None) -> None:
        self._hub: HubLink | None = hub
        self._start = start
        self._keeper = keeper
        self._far = far
        self._folder = far.folder if far else start["folder"]
        self._socket = os.path.join(self._folder, AGENTS_SOCKET)
        self._shared = shared.create(start["id"])
        self._tasks = BackgroundTasks("Obeying the hub")
        py_spy = external_stack.find_py_spy(start["py_spy"])
        self._agents = AgentRouter(self._to_hub, self._on_reconnect, py_spy)
        self._agents.on_slurm_call = self._on_slurm_call
        self._agents.on_ray_call = self._on_ray_call
        self._agents.on_describe = self._describe
        self._streams = Streams(keeper, far.log if far else None, lambda: self._hub)
        self._nodes = Nodes(self._to_hub, self._folder, self._shared)
        self._batch = Batch(self._to_hub, self._streams.show)
        self._ray_jobs = Submissions(self._to_hub)
        self._forwarder: Forwarder | None = None
        self._ending: asyncio.Future[None] | None = None
        self._gives_up_at = float("inf")
        self._is_hub_stopped = False
        self._hubs_pid: int | None = None  # if it is on this host
        faults.deliver = self._report_fault
        report_loop_faults("The first relay")

    async def run(self, hubs_pid: int | None) -> None:
        self._hubs_pid = hubs_pid
        try:
            await self._start_the_command()
            self._tasks.start(self._watch_the_hub())
            finished = await self._wait_for_the_job()
        except CannotStartError as error:
            finished = {"type": "finished", "status": error.exit_status, "error": str(error)}
            if self._far is not None and isinstance(error, CommandNotFoundError):
                finished["error"] = error.for_another_host()
        if self._far is not None:
            self._far.save_the_end(finished)
        await self._disconnect_all()
        shutil.rmtree(self._folder, ignore_errors=True)
        await self._to_hub(finished)
        while self._hub is not None:
            await asyncio.sleep(0.01)  # until it hangs up
        if self._far is not None:
            self._far.keep_a_record_if_unheard(finished["status"])
        while self._streams.pass_through_us and not tree.is_empty():
            await asyncio.sleep(1)  # what the command left behind still writes

    async def _start_the_command(self) -> None:
        start, terminal = self._start, self._streams.terminal
        await asyncio.start_unix_server(self._agents.accept, self._socket, backlog=1024)
        wanted = {name: value for name, value in {**os.environ, **start["env"]}.items() if value is not None}
        tree.adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCONT, self._agents.on_continued)
        environment = injection.environment_with_agent(wanted, self._socket, self._shared, start["command"])
        if self._keeper is not None:
            self._keeper.offer_spares(self._socket + SPARE_KEEPER_SUFFIX)
        if terminal is not None:
            terminal.settle()
            self._agents.on_change = lambda: terminal.on_ranks(self._agents.has_ranks())
        watching = witness.Witness(terminal.on_wanted if terminal else lambda: None)
        if self._hub is not None:
            self._tasks.start(self._listen_to(self._hub))  # from the next await on, when there is a command
        self._command = JobCommand(
            injection.through_its_shim(start["command"]), environment, self._streams.for_the_job
        )
        self._forwarder = Forwarder(self._command, watching)

    async def _wait_for_the_job(self) -> Finished:
        command = self._command
        await self._say_how_to_reach_us()
        searching = asyncio.ensure_future(self._look_for_missed_pythons())
        self._tasks.start(unreached.watch(self._start["command"], self._to_hub))
        status = await command.status
        self._batch.on_command_ended()
        await self._ray_jobs.wait(lambda: time.monotonic() < self._gives_up_at)
        telling = asyncio.ensure_future(self._say_if_lingering())
        while True:
            while (
                self._batch.unfinished or self._nodes.has_ranks()
            ) and time.monotonic() < self._gives_up_at:
                await asyncio.sleep(0.05)
            left = await command.leftovers(self._agents.has_ranks)
            if self._ending is not None or not self._batch.unfinished:
                break
        telling.cancel()
        searching.cancel()
        if self._ending is not None:
            await self._ending
            left = tree.descendants()
        await self._nodes.wait_for_rays_workers()
        await self._agents.wait_for_last_messages()
        if status and self._ending is None:
            await self._batch.tell_how_allocations_ended()
        names = [(each.pid, each.name) for each in left]
        status = status or self._batch.status or self._ray_jobs.status
        return {"type": "finished", "status": status, "left": names}

    async def _say_how_to_reach_us(self) -> None:
        if self._start["ticket"]:
            self._nodes.ticket_files.append(self._start["ticket"])
            self._nodes.want_a_port()
        if self._far is not None:
            await self._to_hub(self._far.reconnect())
        elif self._shared and "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" in os.environ:
            route: shared.Route = {
                "job": os.environ["SLURM_JOB_ID"] + "+0" * ("SLURM_HET_SIZE" in os.environ),
                "node": os.environ["SLURMD_NODENAME"],
                "bridge": helper("node.relay.bridge", os.path.join(self._folder, "hub")),
            }
            with contextlib.suppress(OSError):
                shared.write(os.path.join(self._shared, shared.BATCH_JOB), route)

    async def _listen_to(self, hub: HubLink) -> None:
        async for message in hub:
            with guard("Obeying the hub"):
                self._obey(message)
        hub.close()
        if self._hub is not hub:
            return
        self._hub = None
        self._suspend(False)  # nobody is left to type `fg`
        if hub.error is not None:
            faults.report("Reading the hub's messages", hub.error)
        if self._far is None:
            if self._start["ends_with_hub"]:
                await self._let_the_job_go()  # we keep its nodes and batch jobs, to end them later
            else:
                await self._disconnect_all()
            return
        self._streams.save_what_may_be_lost()
        self._streams.logs_everything = True
        if self._far.grace:
            self._far.hold_until_the_grace_ends(self._let_the_job_go)
            self._agents.hold()
            await self._nodes.tell_all("held")
        else:
            await self._let_the_job_go()

    async def _let_the_job_go(self) -> None:
        self._agents.cut_off(paused=False)
        await self._nodes.tell_all("away")

    def _obey(self, message: HubToRelay) -> None:
        if message["type"] == "to":
            self._agents.deliver(message["processes"], message["message"])
        elif message["type"] == "via":
            self._nodes.deliver(message["node"], message["message"])
        elif message["type"] == "files" and self._hub is not None:
            self._hub.send(files.answer(message))
        elif message["type"] == "certificate":
            self._tasks.start(self._nodes.open_the_port(message["key"], message["certificate"]))
        elif message["type"] == "terminate":
            if self._ending is None or message["seconds"] == 0:
                self._ending = asyncio.ensure_future(self._end(message))
        elif message["type"] == "let-go":
            self._tasks.start(self._disconnect_all())
        elif message["type"] == "heard":
            self._hub = None
            if self._far is not None:
                self._far.on_heard()
        elif message["type"] == "link-grace" and self._far is not None:
            self._far.grace = message["seconds"]
        elif message["type"] == "session" and self._far is not None:
            self._far.session, self._streams.logs_everything = message, False
        elif message["type"] == "detached" and self._far is None:
            self._hubs_pid = message["pid"]
            self._streams.leave_the_terminal(message["output"])
        elif message["type"] == "signal":
            self._pass_on(message)
        elif message["type"] == "suspend":
            self._suspend(message["value"])
        elif message["type"] == "input":
            self._streams.type_in(message["data"].encode("latin-1"))
        elif message["type"] == "resize" and self._streams.terminal is not None:
            self._streams.terminal.resize(*message["size"])

    def _pass_on(self, message: Signal) -> None:
        if self._forwarder is not None:
            self._forwarder.pass_on(message["name"], message["to_group"])
            if message["name"] in ASK_TO_END:
                self._ray_jobs.let_go(128 + PASSED_ON[message["name"]])
            if message["name"] in ("SIGTERM", "SIGHUP"):
                self._tasks.start(self._part_from_batch_jobs(cancels=message["name"] == "SIGTERM"))

    async def _part_from_batch_jobs(self, cancels: bool) -> None:
        """They outlast a logout. The command may submit another before it ends."""
        part = self._batch.cancel if cancels else self._disconnect_all
        if self._batch.unfinished:
            await part()
        if not self._command.status.done():
            await asyncio.shield(self._command.status)
            if self._batch.unfinished:
                await part()

    def _suspend(self, is_wanted: bool) -> None:
        if self._hub is not None:
            self._hub.expects_beats = not is_wanted
        if self._forwarder is not None:
            (self._forwarder.suspend if is_wanted else self._forwarder.resume)()

    async def _watch_the_hub(self) -> None:
        """Of a remote one, we know only what it has said, and whether it says anything."""
        while self._forwarder is not None:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS_AT_THE_HUB)
            pid, is_silent = self._hubs_pid, self._hub is not None and self._hub.is_silent
            now = self._forwarder.is_suspended or is_silent if pid is None else is_stopped(pid)
            if now != self._is_hub_stopped:
                self._is_hub_stopped = now
                self._agents.on_hub_stopped(now)
                self._nodes.on_hub_stopped(now)
            if self._start["ends_with_hub"] and pid is not None and tree.has_ended(pid):
                self._obey({"type": "terminate", "kill": [], "seconds": SECONDS_TO_END})

    async def _end(self, message: Terminate) -> None:
        self._gives_up_at = time.monotonic() + message["seconds"] + _SECONDS_FOR_OTHER_HOSTS_TO_END
        await self._batch.cancel()
        await asyncio.gather(self._ray_jobs.stop(), tree.end_all(message["kill"], seconds=message["seconds"]))
        await self._batch.cancel()  # one that was being submitted just then

    async def _disconnect_all(self) -> None:
        shared.remove(self._shared)
        # Closing the server would leave a caller that it has just accepted with neither answer nor end.
        with contextlib.suppress(OSError):
            os.unlink(self._socket)
        self._agents.on_change = lambda: None  # the ranks run on, and must stay out of a hang-up's reach
        self._agents.hang_up()
        self._batch.let_go()
        self._ray_jobs.let_go()
        await self._nodes.close()

    async def _on_reconnect(self, link: NewLink) -> None:
        hub = cast(HubLink, link)
        earlier, self._hub = self._hub, hub
        if earlier is not None:
            self._streams.save_what_may_be_lost()
            earlier.close()
        self._suspend(False)
        hub.keep_alive()
        for note in self._far.on_back() if self._far else ():
            hub.send(note)
        hub.send(self._agents.list_present())
        await self._nodes.tell_all("back")
        await self._listen_to(hub)

    def _describe(self, caller: NewLink) -> None:
        if description := self._far and self._far.describe(self._hub is not None):
            caller.send_encoded(encode(description))

    def _on_slurm_call(self, call: SlurmCall) -> None:
        self._nodes.want_a_port()
        if call["job"]:
            self._batch.on_submitted(slurm.JobId(call["job"], call["cluster"]))
        else:
            self._batch.has_steps = True

    async def _on_ray_call(self, call: RayCall) -> RayPackage:
        if call["type"] == "ray-job":
            self._ray_jobs.add(call)
            return {}
        if (ticket := await self._nodes.ticket()) is None:
            return {"refusal": "No port could be opened for its nodes."}
        return await ray_package.answer(ticket, call["job"])

    async def _to_hub(self, message: RelayToHub) -> None:
        self._streams.pass_on()  # what a rank printed before it stopped comes first
        hub = self._hub
        if hub is None:
            return
        hub.send(message)
        while hub.is_behind and not self._is_hub_stopped and hub is self._hub:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(hub.drain(), _SECONDS_BETWEEN_LOOKS_AT_THE_HUB)
                break
        if self._is_hub_stopped and hub.is_congested and self._far is None:
            hub.abort()  # the job must not wait for it, and our memory is not endless

    def _report_fault(self, fault: Fault) -> None:
        (keep_locally if self._hub is None else self._hub.send)(fault)

    async def _say_if_lingering(self) -> None:
        if self._batch.unfinished:
            await self._to_hub({"type": "only-batch-jobs"})
        else:
            await asyncio.sleep(_LINGER_SECONDS)
            await self._to_hub({"type": "lingering"})

    async def _look_for_missed_pythons(self) -> None:
        async def tell(cause: str) -> None:
            await self._to_hub({"type": "missed", "text": cause})

        async def look_here() -> None:
            async for cause in missed_pythons.causes(missed_pythons.below_us):
                await tell(cause)

        on_nodes = NodeSearch(
            lambda: self._batch.running(self._command.status.done()),
            lambda: [*self._nodes.occupied_hosts(), *[socket.gethostname()] * self._agents.has_ranks()],
            tell,
            f"{JOB_VARIABLE}={injection.name_of_job(self._shared)}",
        )
        with guard("Looking for Pythons that run without the debugger"):
            await asyncio.gather(look_here(), on_nodes.run())


async def _serve(connection: socket.socket, keeper: Keeper | None, far: RemoteHub | None) -> None:
    set_title("relay", "waits for a command to run")
    hubs_pid = None if far else peer_of(connection)[0]
    hub = await HubLink.over(connection)
    if far:
        hub.keep_alive()
    hub.send({"type": "ready", "python": sys.executable})
    async for message in hub:
        if message["type"] == "files":
            hub.send(files.answer(message))
        elif message["type"] == "start":
            if keeper and keeper.terminal and message["terminal"]:
                keeper.terminal.resize(*message["terminal"])
            set_title("relay", f"runs the command of job {message['id']}")
            await Relay(hub, message, keeper, far).run(hubs_pid)
            stop_waking_the_loop()
            break


def main(descriptor: str, has_own_terminal: str) -> None:
    witness.block_signals()
    keeper = Keeper(True, [int(descriptor)]) if has_own_terminal else None
    hub = socket.socket(fileno=int(descriptor))
    hub.set_inheritable(False)
    asyncio.run(_serve(hub, keeper, None))


def serve_remote_hub(spool_folder: str, job_id: str, has_own_terminal: str) -> None:
    """The hub is at the far end of stdin and stdout."""
    witness.block_signals()
    witness.stop_ignoring_signals()
    far = RemoteHub(spool_folder, job_id)
    folders = [os.path.join(shared.root(), job_id), far.folder]
    keeper = Keeper(bool(has_own_terminal), [0, 1, 2], far.log, folders)
    hub, theirs = socket.socketpair()
    sending = pump.join_stdio(theirs)
    asyncio.run(_serve(hub, keeper, far))
    shutil.rmtree(far.folder, ignore_errors=True)  # also if no command came
    hub.close()
    sending.join(_LINGER_SECONDS)
