"""`rankdbg run` on an editor's behalf. The order comes over a socket, so no shell gets to read it."""

from __future__ import annotations

import asyncio
import os

from rankdbg.cli.options import RunOptions
from rankdbg.cli.run import Plan, Run
from rankdbg.errors import RankdbgError
from rankdbg.hub.hub import Hub
from rankdbg.hub.registry import JobFolder
from rankdbg.ide.entry import Order
from rankdbg.wire.link import Link


def run(socket: str) -> int:
    return asyncio.run(_run(socket))


async def _run(socket: str) -> int:
    try:
        adapter = Link(*await asyncio.open_unix_connection(socket))
        messages = aiter(adapter)
        order = (await anext(messages))["order"]
    except (OSError, StopAsyncIteration):
        raise RankdbgError(
            "The editor no longer waits for this job.", "Start it from the editor again."
        ) from None

    async def serve_the_editor(hub: Hub, folder: JobFolder) -> None:
        adapter.send({"folder": str(folder.path)})
        async for _ in messages:
            pass
        hub.release_hold()

    try:
        return await Run(_plan_for(order), serve_the_editor).to_the_end()
    except RankdbgError as error:
        adapter.send({"error": str(error)})
        raise
    finally:
        await adapter.flush_and_close()


def _plan_for(order: Order) -> Plan:
    os.chdir(order["cwd"])
    options = RunOptions.from_words(order["options"])
    if options.commands:
        raise RankdbgError("An editor's entry cannot have -x.", 'Take it out of "options".')
    env = {"PWD": order["cwd"], **order["env"]}
    folders = (env.get("PATH") or os.environ.get("PATH", os.defpath)).split(os.pathsep)
    if order["python_folder"] and order["python_folder"] not in folders:
        # As if the editor's interpreter had been activated, which is how a script finds its torchrun.
        env["PATH"] = os.pathsep.join([order["python_folder"], *folders])
    return Plan(order["command"], options, env, waits_for_editor=order["is_debugged"])
