"""`rankdbg run` on an editor's behalf. The order comes over a socket, so no shell gets to read it."""

from __future__ import annotations

import asyncio
import os
from typing import cast

from rankdbg.api.host import JobHost
from rankdbg.api.spec import target_of
from rankdbg.common.system.link import Link
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.cli.run import Editor, Run
from rankdbg.frontends.ide.entry import Order, OrderResult, SharesTheConsole


def run(socket: str) -> int:
    return asyncio.run(_run(socket))


async def _run(socket: str) -> int:
    try:
        adapter: Link[Order | SharesTheConsole, OrderResult] = Link(
            *await asyncio.open_unix_connection(socket)
        )
        messages = aiter(adapter)
        order = cast(Order, await anext(messages))
    except (OSError, StopAsyncIteration):
        raise RankdbgError(
            "The editor no longer waits for this job.", "Start it from the editor again."
        ) from None

    shares_the_console = asyncio.Event()

    async def serve_the_editor(host: JobHost) -> None:
        adapter.send({"folder": str(host.folder.path)})
        async for _ in messages:
            shares_the_console.set()
        host.stop_awaiting_editor()

    editor = Editor(order["python"], order["is_debugged"], serve_the_editor, shares_the_console.is_set)
    try:
        return await Run(_options_in(order), editor).to_the_end()
    except RankdbgError as error:
        adapter.send({"error": error.as_failure()})
        raise
    finally:
        await adapter.flush_and_close()


def _options_in(order: Order) -> RunOptions:
    os.chdir(order["cwd"])
    options = RunOptions.from_words(order["command"], order["options"])
    if options.commands or options.join:
        raise UsageError("An editor's entry cannot have -x or --join.", 'Take it out of "options".')
    env, folder = order["env"], os.path.dirname(order["python"])
    folders = (env.get("PATH") or os.environ.get("PATH", os.defpath)).split(os.pathsep)
    if (
        folder
        and folder not in folders
        and not (target_of(options).is_remote or options.conda or options.modules)
    ):
        # As if the editor's interpreter had been activated, which is how a script finds its torchrun.
        env["PATH"] = os.pathsep.join([folder, *folders])
    options.env = env
    return options
