"""The choice of front end, which `run` and `attach` share."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Callable

from rankdbg.api import directory
from rankdbg.api.client import Client
from rankdbg.common.client.events import Event
from rankdbg.errors import UsageError
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.console import notices
from rankdbg.frontends.dap import listener
from rankdbg.frontends.prompt import keyboard
from rankdbg.frontends.prompt.screen import Screen


class FrontEnds:
    def __init__(self, options: RunOptions) -> None:
        if options.as_json and not options.commands:
            raise UsageError("--json is for the answers of -x commands.", "Add one, as in `-x status`.")
        self.has_prompt = (
            not options.commands and options.listen is None and sys.stderr.isatty() and keyboard.is_ours()
        )
        self._port = options.listen

    def bind(self) -> socket.socket | None:
        return None if self._port is None else listener.bind(self._port)


async def prompt(
    client: Client,
    screen: Screen,
    to_job: Callable[[bytes], None] | None = None,
    suspend: Callable[[], None] | None = None,
) -> list[str] | None:
    from rankdbg.frontends.prompt.prompt import Prompt  # prompt_toolkit is slow to import

    return await Prompt(client, screen, to_job, suspend).run()


@contextlib.asynccontextmanager
async def watching(
    job: directory.Address,
    screen: Screen,
    port: socket.socket | None,
    is_muted: Callable[[], bool] | None = None,
) -> AsyncIterator[Client]:
    """A client whose notices go to the terminal, with the editors' port open beside it."""

    def show(event: Event) -> None:
        if is_muted is None or not is_muted():
            screen.show(notices.describe(event))

    async with directory.connected(job) as client, contextlib.AsyncExitStack() as stack:
        client.listeners.append(show)
        if port is not None:
            serving = listener.serving(port, lambda: directory.connect(job), screen.note)
            await stack.enter_async_context(serving)
        yield client
