"""`rankdbg run --join`: a node's relay that also runs the node's command."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from typing import NoReturn

from rankdbg.common.protocol.messages import AGENTS_SOCKET, TICKET_VARIABLE
from rankdbg.common.system.processes import first_environment, status_of
from rankdbg.common.system.signals import ASK_TO_END, PASSED_ON, is_second_request
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.common.system.titles import set_title
from rankdbg.errors import RankdbgError
from rankdbg.node.command import injection, tree, witness
from rankdbg.node.command.command import JobCommand
from rankdbg.node.command.forwarding import Forwarder
from rankdbg.node.probes import missed_pythons
from rankdbg.node.relay import tickets
from rankdbg.node.relay.dialer import Dialer
from rankdbg.node.relay.node import NodeRelay

_NAMES = {number: name for name, number in PASSED_ON.items()}


async def _run(ticket: str, words: list[str], signals: int) -> int:
    node, tasks = NodeRelay(Dialer(ticket=tickets.load(ticket))), BackgroundTasks("Joining the job")
    node.runs_a_command = True
    witness.unblock_signals()  # dialling may take a while, and there is no command yet
    link = await node.connect()
    witness.block_signals()
    tasks.start(node.stay_linked(link))
    with tempfile.TemporaryDirectory(prefix="rankdbg-") as folder:
        path = os.path.join(folder, AGENTS_SOCKET)
        await asyncio.start_unix_server(node.agents.accept, path, backlog=1024)
        tree.adopt_orphans()
        watching = witness.Witness()
        environment = injection.environment_with_agent(first_environment(), path, "", words)
        command = JobCommand(injection.through_its_shim(words), {**environment, TICKET_VARIABLE: ticket})
        node.forwarder = Forwarder(command, watching)
        node.look_for_missed_pythons(missed_pythons.below_us)
        _pass_on_signals(signals, node, node.forwarder, tasks)
        status = await command.status
        await command.leftovers(node.agents.has_ranks)
        await node.agents.wait_for_last_messages()
        await node.leave()
    return status


def _pass_on_signals(source: int, node: NodeRelay, forwarder: Forwarder, tasks: BackgroundTasks) -> None:
    loop = asyncio.get_running_loop()
    told_to_end_at: float | None = None

    def read() -> None:
        nonlocal told_to_end_at
        if not (number := os.read(source, 1)):
            loop.remove_reader(source)
            return
        name = _NAMES[number[0]]
        if told_to_end_at is not None and is_second_request(name, time.monotonic() - told_to_end_at):
            tasks.start(tree.end_all([]))
            return
        if name in ASK_TO_END and told_to_end_at is None:
            told_to_end_at = time.monotonic()
            node.agents.cut_off(paused=False)  # a paused rank could not act on it
        forwarder.pass_on(name, to_group=False)

    loop.add_reader(source, read)


def _stand_in_for(relay: int, signals: int) -> NoReturn:
    """The process that the user knows. The relay is another, to see which signals reach the command too."""

    def tell(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            os.write(signals, bytes([number]))

    set_title("join", "passes signals on to this node's command")
    for number in PASSED_ON.values():
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, tell)
    witness.unblock_signals()
    sys.exit(status_of(os.waitpid(relay, 0)[1]))


def main(ticket: str, *command: str) -> None:
    witness.block_signals()
    source, signals = os.pipe()
    if relay := os.fork():
        _stand_in_for(relay, signals)
    os.close(signals)
    set_title("relay", "runs this node's command")
    try:
        sys.exit(asyncio.run(_run(ticket, list(command), source)))
    except RankdbgError as error:
        print(f"rankdbg: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
